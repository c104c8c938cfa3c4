"""Muon's directions, when the workers compute them together."""

import torch
from torch import Tensor

from elastic_gpt.distributed.world import World
from elastic_gpt.training.optimizer import Named, Optimizer, orthogonalize


def share_directions(optimizer: Optimizer, gradients: Named, world: World) -> list[Tensor]:
    """Each direction is computed by one rank and sent to all. It changes no state.

    Matrix products give other bits on other hardware, and the replicas would drift apart.
    """
    shared, turn = [], 0
    for shape, names in optimizer.matrices.items():
        directions = gradients[names[0]].new_zeros(len(names), *shape, dtype=torch.bfloat16)
        own = slice((world.rank - turn) % world.size, None, world.size)
        turn += len(names)
        if names[own]:
            directions[own] = orthogonalize(optimizer.look_ahead(names[own], gradients))
        shared.append(directions)
    return [world.all_reduce(directions) for directions in shared]
