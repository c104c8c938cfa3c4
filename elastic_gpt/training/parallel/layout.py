"""What the state and the step ask of any form of parallelism."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from elastic_gpt.distributed.world import World
from elastic_gpt.model.gpt import GPT
from elastic_gpt.training.optimizer import Named


class Reducer(ABC):
    """Divides a step among the workers of one group, and sums their gradients."""

    def __init__(self, world: World) -> None:
        self.world = world

    def micro_batches(self, sequences: int, limit: int) -> list[range]:
        """This worker's share of so many sequences, in micro-batches of at most `limit`."""
        share = split(range(sequences), self.world.size)[self.world.rank]
        return split(share, -(-len(share) // limit))

    @abstractmethod
    def begin(self, loss_scale: float) -> None:
        """Forget the last step's gradients."""

    @abstractmethod
    def backward(self, loss: Tensor, last: bool) -> None:
        """Add one micro-batch's gradients. The loss comes multiplied by the loss scale."""

    @abstractmethod
    def gradients(self) -> Named:
        """The sum over all workers, still scaled. Every rank calls it, with or without a share."""

    def local_norm(self, gradients: Named) -> Tensor:
        return torch.stack(torch._foreach_norm(list(gradients.values()))).norm()

    def global_norm(self, local_norms: list[float]) -> float:
        """The leader's counts for all, since other hardware may round differently."""
        return local_norms[0]

    def close(self) -> None:  # noqa: B027
        """Take all hooks off the model."""


class Layout(ABC):
    sharded = False

    def __init__(self, model: GPT) -> None:
        self.model = model
        self.shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    @abstractmethod
    def reducer(self, world: World) -> Reducer: ...

    @abstractmethod
    def weights(self) -> Named:
        """What this worker holds of each parameter."""

    def local_shard(self, full: Tensor) -> Tensor:
        """What this worker holds of a tensor in the shape of a parameter."""
        return full

    def full_tensor(self, parameter: str, shard: Tensor) -> Tensor:
        """The inverse of `local_shard`. If the state is sharded, every rank must call it."""
        return shard


def split(items: range, count: int) -> list[range]:
    """Consecutive pieces whose lengths differ by one at most. The last are the longer ones, since
    the leader has chores of its own."""
    return [items[len(items) * i // count : len(items) * (i + 1) // count] for i in range(count)]
