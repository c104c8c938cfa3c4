"""Bringing replicas up to date from a peer: a newcomer, or a survivor that is a step behind."""

import itertools
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from elastic_gpt.distributed.stall_timer import REGROUP_S, StallTimer
from elastic_gpt.distributed.world import Wait, World
from elastic_gpt.training.schedule import Progress
from elastic_gpt.training.state import State

PIECE_BYTES = 4 * 2**20


def catch_up(state: State, world: World, timer: StallTimer, donor: int, behind: list[int]) -> None:
    """Every rank calls this. The ranks that are `behind` get the tensors of the donor's replica.

    The tensors go down a chain, a piece at a time, so that they cross each link once however many
    workers need them. A worker that has a state keeps it until the new one has arrived whole: the
    donor may die on the way.
    """
    own = {"progress": state.progress.to_json(), "label": state.label}
    theirs = world.broadcast_json(own, donor)
    chain, staged = list(dict.fromkeys(rank // world.shards for rank in (donor, *behind))), []
    timer.note("catching up", REGROUP_S)
    if behind and world.replicas.rank in chain:
        staged = _relay(state, world.replicas, timer, chain)
    with state.changing(Progress.from_json(theirs["progress"]), theirs["label"]):
        for target, received in staged:
            target.copy_(received)


def heal(state: State, world: World, timer: StallTimer) -> list[int]:
    """Every rank calls this. Replicas whose bits differ from the majority's are given its bits.

    Returns their ranks.
    """
    if world.replicas.size == 1:
        return []
    own, count = world.all_gather_json(state.checksum()), world.shards
    checksums = [tuple(own[rank - rank % count :][:count]) for rank in range(world.size)]
    ((usual, _),) = Counter(checksums).most_common(1)  # of equally common ones, the leader's
    if strays := [rank for rank, checksum in enumerate(checksums) if checksum != usual]:
        if world.rank in strays:
            with state.changing(state.progress, f"{state.label} on replica {world.replicas.rank}"):
                pass
        catch_up(state, world, timer, checksums.index(usual), strays)
    return strays


def _relay(
    state: State, world: World, timer: StallTimer, chain: list[int]
) -> list[tuple[Tensor, Tensor]]:
    """Returns what has been received and is not in its place yet."""
    place = chain.index(world.rank)
    is_empty, staged = state.label is None, []
    sending: list[Wait] = []
    tags = itertools.count()
    for pieces in _rounds(state):
        timer.note("sending the state" if place == 0 else "receiving the state", REGROUP_S)
        tagged = [(next(tags), piece) for piece in pieces]
        if place == 0:
            buffers = [piece.cpu() for piece in pieces]
        else:
            buffers = [torch.empty(len(piece)) for piece in pieces]
            receiving = [
                world.start_receive(buffer, chain[place - 1], tag)
                for (tag, _), buffer in zip(tagged, buffers, strict=True)
            ]
            for wait, piece, buffer in zip(receiving, pieces, buffers, strict=True):
                wait()
                if is_empty:
                    piece.copy_(buffer)
                else:
                    staged.append((piece, buffer))
        if place + 1 < len(chain):
            earlier, sending = (
                sending,
                [
                    world.start_send(buffer, chain[place + 1], tag)
                    for (tag, _), buffer in zip(tagged, buffers, strict=True)
                ],
            )
            for wait in earlier:
                wait()
    for wait in sending:
        wait()
    return staged


def _rounds(state: State) -> Iterator[list[Tensor]]:
    """Flat views of the whole state, in lists of about `PIECE_BYTES`."""
    pieces: list[Tensor] = []
    size = 0
    for tensor in filter(Tensor.numel, state.tensors()):
        for piece in tensor.view(-1).split(PIECE_BYTES // tensor.element_size()):
            pieces.append(piece)
            size += piece.nbytes
            if size >= PIECE_BYTES:
                yield pieces
                pieces, size = [], 0
    if pieces:
        yield pieces
