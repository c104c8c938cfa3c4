"""Tokens on their way from the shards to the device."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from elastic_gpt.training.device import Device


class TokenSource(Protocol):
    def __len__(self) -> int: ...

    def read(self, start: int, count: int) -> np.ndarray: ...


def read_batch(
    tokens: TokenSource, starts: Iterable[int], length: int, device: Device
) -> tuple[Tensor, Tensor]:
    """Inputs and targets, (B, T) each. With no starts, one row that the caller must weigh at 0."""
    rows = np.stack([tokens.read(start, length + 1) for start in list(starts) or [0]])
    windows = device.send(torch.from_numpy(rows))
    return windows[:, :-1], windows[:, 1:]
