"""The options that describe the model: --model.*."""

from dataclasses import dataclass
from typing import Literal

from elastic_gpt.config.fields import check_bounds, option
from elastic_gpt.errors import UserError

# What --init-from takes from its source.
SHAPE = ("model.layers", "model.heads", "model.width", "model.positions", "model.activation")

# These catch a slip of the keyboard. They lie far beyond anything that has been trained.
MAX_LAYERS = 10**6
MAX_CONTEXT = 10**8
MAX_PARAMETERS = 10**13


@dataclass(frozen=True)
class ModelConfig:
    layers: int = option(4, "transformer blocks", least=1, most=MAX_LAYERS)
    heads: int = option(4, "attention heads", least=1)
    width: int = option(128, "channels of the residual stream", least=1)
    context: int = option(128, "tokens in a sequence", least=1, most=MAX_CONTEXT)
    dropout: float = option(0.0, "dropout probability", least=0, below=1)
    positions: Literal["rotary", "learned"] = option("rotary", "how positions are encoded")
    activation: Literal["gelu", "gelu_tanh"] = option("gelu", "exact GELU, or GPT-2's form")

    def __post_init__(self) -> None:
        check_bounds(self, "model.")
        if self.matrix_parameters > MAX_PARAMETERS:
            raise UserError(
                f"--model.layers {self.layers:,} with --model.width {self.width:,} makes more than "
                f"{MAX_PARAMETERS:,} parameters, which no cluster can hold; check both numbers"
            )
        if self.width % self.heads:
            raise UserError(f"--model.heads {self.heads} must divide --model.width {self.width}")
        if self.positions == "rotary" and self.width // self.heads % 2:
            raise UserError(
                "rotary positions turn pairs of channels, so --model.width / --model.heads must "
                f"be even, not {self.width // self.heads}"
            )

    @property
    def matrix_parameters(self) -> int:
        """The weights of all blocks' attention and MLP matrices."""
        return 12 * self.layers * self.width**2
