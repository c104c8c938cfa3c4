"""Our model in transformers' terms: a GPT-NeoX with rotary positions, a GPT-2 with learned ones.

Exporting and importing read the same tables, so the two directions cannot drift apart.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from elastic_gpt.config import ModelConfig
from elastic_gpt.config.model import ROTARY_BASE
from elastic_gpt.errors import UserError
from elastic_gpt.model.gpt import GPT

NORM_EPSILON = 1e-5  # nn.LayerNorm's default

_THEIR_ACTIVATION = {"gelu": "gelu", "gelu_tanh": "gelu_new"}
_OUR_ACTIVATION = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    class_name: str
    positions: str
    prefix: str  # of every tensor's name; a checkpoint without a head leaves it out
    names: Mapping[str, str]  # the parts of our tensors' names, in their words
    options: Mapping[str, str]  # the fields of ModelConfig, in their words
    mlp_width: str
    dropouts: tuple[str, ...]
    # What transformers can vary and we cannot: our value, and theirs where a file is silent.
    fixed: Mapping[str, tuple[object, object]]

    def tensor_name(self, name: str) -> str:
        """Their name for one of our tensors, without the prefix."""
        for ours, theirs in self.names.items():
            if ours in name:
                return name.replace(ours, theirs).replace("blocks.", self.names["blocks."])
        raise KeyError(name)

    def to_theirs(self, name: str, tensor: Tensor, heads: int) -> Tensor:
        return self._rearrange(name, tensor, (3, heads))

    def to_ours(self, name: str, tensor: Tensor, heads: int) -> Tensor:
        return self._rearrange(name, tensor, (heads, 3))

    def _rearrange(self, name: str, tensor: Tensor, qkv_rows: tuple[int, int]) -> Tensor:
        if self.model_type == "gpt2" and name.startswith("blocks.") and tensor.ndim == 2:
            tensor = tensor.T  # its Conv1D is a Linear, transposed
        if self.model_type == "gpt_neox" and ".qkv." in name:
            # It keeps each head's query, key and value together, and we keep all queries together.
            tensor = tensor.unflatten(0, (*qkv_rows, -1)).transpose(0, 1).flatten(0, 2)
        return tensor.contiguous()


GPT_NEOX = Architecture(
    model_type="gpt_neox",
    class_name="GPTNeoXForCausalLM",
    positions="rotary",
    prefix="gpt_neox.",
    names={
        "embedding": "embed_in.weight",
        "attention_norm": "input_layernorm",
        "attention.qkv": "attention.query_key_value",
        "attention.out": "attention.dense",
        "mlp_norm": "post_attention_layernorm",
        "mlp_in": "mlp.dense_h_to_4h",
        "mlp_out": "mlp.dense_4h_to_h",
        "norm": "final_layer_norm",
        "blocks.": "layers.",
    },
    options={
        "layers": "num_hidden_layers",
        "heads": "num_attention_heads",
        "width": "hidden_size",
        "context": "max_position_embeddings",
        "activation": "hidden_act",
    },
    mlp_width="intermediate_size",
    dropouts=("attention_dropout", "hidden_dropout"),
    fixed={
        "use_parallel_residual": (False, True),
        "tie_word_embeddings": (True, False),
        "attention_bias": (True, True),
        "layer_norm_eps": (NORM_EPSILON, 1e-5),
        # Version 4's spelling, which 5 reads too. Version 4 ignores `rope_parameters`, and would
        # silently rotate a quarter of the channels.
        "rotary_pct": (1.0, 0.25),
        "rotary_emb_base": (ROTARY_BASE, 10_000),
        "rope_scaling": (None, None),
    },
)

GPT2 = Architecture(
    model_type="gpt2",
    class_name="GPT2LMHeadModel",
    positions="learned",
    prefix="transformer.",
    names={
        "embedding": "wte.weight",
        "positions": "wpe.weight",
        "attention_norm": "ln_1",
        "attention.qkv": "attn.c_attn",
        "attention.out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp_in": "mlp.c_fc",
        "mlp_out": "mlp.c_proj",
        "norm": "ln_f",
        "blocks.": "h.",
    },
    options={
        "layers": "n_layer",
        "heads": "n_head",
        "width": "n_embd",
        "context": "n_positions",
        "activation": "activation_function",
    },
    mlp_width="n_inner",
    dropouts=("attn_pdrop", "embd_pdrop", "resid_pdrop"),
    fixed={
        "tie_word_embeddings": (True, True),
        "layer_norm_epsilon": (NORM_EPSILON, 1e-5),
        "scale_attn_weights": (True, True),
        "scale_attn_by_inverse_layer_idx": (False, False),
        "add_cross_attention": (False, False),
    },
)


def architecture_of(config: ModelConfig) -> Architecture:
    return GPT_NEOX if config.positions == "rotary" else GPT2


def to_their_tensors(model: GPT) -> dict[str, Tensor]:
    """Without the head, which is tied."""
    theirs, heads = architecture_of(model.config), model.config.heads
    return {
        theirs.prefix + theirs.tensor_name(name): theirs.to_theirs(name, tensor, heads)
        for name, tensor in model.state_dict().items()
    }


def to_their_config(config: ModelConfig, vocab_size: int) -> dict[str, Any]:
    """The model's part of a config.json."""
    architecture = architecture_of(config)
    values = {**vars(config), "activation": _THEIR_ACTIVATION[config.activation]}
    return {
        "model_type": architecture.model_type,
        "architectures": [architecture.class_name],
        "vocab_size": vocab_size,
        **{theirs: values[ours] for ours, theirs in architecture.options.items()},
        architecture.mlp_width: 4 * config.width,
        **dict.fromkeys(architecture.dropouts, float(config.dropout)),
        **{key: ours for key, (ours, _) in architecture.fixed.items()},
    }


def to_our_config(theirs: Mapping[str, Any], source: str) -> ModelConfig:
    """Read a config.json, refusing any model that ours would compute differently."""

    def refuse(reason: str) -> UserError:
        return UserError(
            f"cannot start from {source}: {reason}; "
            "--init-from takes a run, an export of one, or a GPT-2"
        )

    kind = theirs.get("model_type")
    architecture = next((a for a in (GPT_NEOX, GPT2) if a.model_type == kind), None)
    if architecture is None:
        raise refuse(f"its model_type is {kind!r}")
    theirs = _in_version_4_spelling(theirs)
    values: dict[str, Any] = {ours: theirs.get(key) for ours, key in architecture.options.items()}
    values["activation"] = _OUR_ACTIVATION.get(str(values["activation"]))
    for ours, key in architecture.options.items():
        if not isinstance(values[ours], str if ours == "activation" else int):
            raise refuse(f"its {key} is {theirs.get(key)!r}")
    mlp_width = 4 * values["width"]
    if theirs.get(architecture.mlp_width) not in (None, mlp_width):
        raise refuse(f"its {architecture.mlp_width} is not {mlp_width}")
    for key, (needed, default) in architecture.fixed.items():
        if theirs.get(key, default) != needed:
            raise refuse(f"its {key} is {theirs.get(key, default)}, and ours is always {needed}")
    return ModelConfig(**{**values, "positions": architecture.positions})


def _in_version_4_spelling(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """An export that transformers 5 has saved again has `rope_parameters`."""
    rope = config.get("rope_parameters")
    if not isinstance(rope, dict):
        return config
    renamed = {"partial_rotary_factor": "rotary_pct", "rope_theta": "rotary_emb_base"}
    scaling = None if rope.get("rope_type", "default") == "default" else rope["rope_type"]
    return {
        **config,
        **{renamed[k]: rope[k] for k in renamed if k in rope},
        "rope_scaling": scaling,
    }
