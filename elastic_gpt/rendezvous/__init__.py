"""The `etcd3` rendezvous backend for torchrun, and a worker's way to ask for a new round.

Every torchrun in the environment imports this module while torch's own rendezvous package is only
half initialised, so it must import nothing.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousParameters


def etcd3_backend() -> Callable[[RendezvousParameters], RendezvousHandler]:
    """The `torchrun.handlers` entry point: return the factory of `etcd3` handlers."""
    return _create_handler


def _create_handler(parameters: RendezvousParameters) -> RendezvousHandler:
    from elastic_gpt.rendezvous.handler import Etcd3Handler

    return Etcd3Handler(parameters)
