"""Compilation and activation checkpointing, applied to each block from outside.

All blocks share one compiled graph, so compiling takes as long for 24 layers as for one, and
gradients still leave the model block by block, for the all-reduce to overlap.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from elastic_gpt.config import Config
from elastic_gpt.errors import warn
from elastic_gpt.machine import cache_folder
from elastic_gpt.model.gpt import GPT, Block
from elastic_gpt.storage import first_line

Forward = Callable[..., Tensor]


def adapt_blocks(model: GPT, config: Config) -> None:
    forward: Forward = Block.forward
    if config.compile:
        forward = _Compiled(forward)
    if config.checkpoint_activations:
        from torch.utils.checkpoint import checkpoint

        forward = partial(checkpoint, forward, use_reentrant=False)
    if forward is not Block.forward:
        for block in model.blocks:
            block.forward = partial(_while_training, forward, block)


def _while_training(forward: Forward, block: Any, *arguments: Any) -> Tensor:
    """Evaluations and samples have other shapes, and are too short to repay a compilation."""
    return (forward if block.training else Block.forward)(block, *arguments)


class _Compiled:
    def __init__(self, forward: Forward) -> None:
        # torch's own choice is a temporary folder, which a machine that reboots has lost.
        if "TORCHINDUCTOR_CACHE_DIR" not in os.environ:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder("compiled"))
        self._eager = forward
        self._compiled: Forward | None = torch.compile(forward)

    def __call__(self, block: Block, x: Tensor, *rest: Any) -> Tensor:
        if self._compiled:
            torch._dynamo.maybe_mark_dynamic(x, 0)  # the share changes with the number of workers
            try:
                return self._compiled(block, x, *rest)
            except torch._dynamo.exc.TorchDynamoException as error:
                warn(f"--compile does not work here, so training without it: {first_line(error)}")
                self._compiled = None
        return self._eager(block, x, *rest)
