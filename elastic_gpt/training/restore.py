"""Where the state comes from when no worker has it: a snapshot, --init-from, or the seed.

A job reads a snapshot once. One replica does that, and sends it on to the others. If the state is
sharded, the replica's workers read a part each at a time, and pass each other their rows.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from elastic_gpt.config import Config, ModelConfig
from elastic_gpt.data.dataset import Dataset
from elastic_gpt.distributed.world import World
from elastic_gpt.errors import Error, StorageError, UserError, warn
from elastic_gpt.model.gpt import initial_weights
from elastic_gpt.model.pretrained import Pretrained, load_pretrained
from elastic_gpt.run.folder import Run
from elastic_gpt.run.snapshots import (
    TENSOR_KINDS,
    Damaged,
    Snapshot,
    SnapshotName,
    Snapshots,
    TensorKind,
)
from elastic_gpt.storage import redact
from elastic_gpt.training.optimizer import Named
from elastic_gpt.training.schedule import Plan, Progress
from elastic_gpt.training.state import State

MAX_READERS = 3  # a snapshot is damaged only if it is so for each of them; one mount may lag


@dataclass
class Restored:
    snapshot: SnapshotName | None = None
    is_local: bool = False  # it came from a node's own disk, and the run folder lacks it
    kept_memory: bool = False  # no snapshot was newer than what a worker already held
    damaged: list[SnapshotName] = field(default_factory=list)


def settle_model(run: Run, config: Config, dataset: Dataset, speaks: bool = False) -> ModelConfig:
    """--init-from decides the shape. A run that exists remembers it, and needs no source.

    If it `speaks`, it says when that overrides the context, and for a new run checks the weights.
    """
    if not config.init_from:
        return config.model
    existing, wanted = run.read_description(), config.model.context
    if existing and existing.config.init_from:
        model = existing.config.model
        context = min(wanted, model.context) if model.positions == "learned" else wanted
        if context < wanted and speaks:
            warn(f"--model.context {wanted} has no effect: {run} began with {context} positions")
        return dataclasses.replace(model, dropout=config.model.dropout, context=context)
    source = _pretrained(config.init_from, config, dataset)
    if speaks:
        name, context = redact(config.init_from), source.config.context
        if context < wanted:
            warn(f"--model.context {wanted} is cut to {context}, the positions that {name} has")
        elif context < source.full_context:
            warn(
                f"the context of {name} is cut from {source.full_context:,} to {context:,} tokens, "
                f"for good; to keep it, begin with --model.context {source.full_context}"
            )
        for tensor_name, tensor in source.weights():
            if not tensor.isfinite().all():
                raise UserError(f"cannot start from {name}: its {tensor_name} is not finite")
    return source.config


def restore(
    state: State,
    world: World,
    run: Run,
    dataset: Dataset,
    nodes: list[str],
    local: Snapshots,
    step_in_memory: int | None = None,
) -> Restored:
    """Every rank calls this. `nodes` has each rank's node, and `local` is this node's own disk.

    `step_in_memory` is that of a state that a worker still holds, and that no snapshot may undo.
    """
    restored = Restored()
    for name, is_local, holders in _candidates(world, run, nodes, local):
        if step_in_memory is not None and step_in_memory >= name.step:
            break
        source, problems = local if is_local else run.snapshots, []
        for readers in _teams(world, nodes, holders)[:MAX_READERS]:
            try:
                if load_snapshot(state, world, readers, source, name):
                    return dataclasses.replace(restored, snapshot=name, is_local=is_local)
            except (Damaged, StorageError) as error:
                step_in_memory = None  # the attempt has overwritten it
                problems.append(error)
        damage = [problem for problem in problems if isinstance(problem, Damaged)]
        if problems and not damage and not is_local:
            raise problems[0]
        restored.damaged += [name] * bool(damage)
        if world.rank == 0:
            why = next(iter(damage or problems), "it was never committed")
            warn(f"passing over snapshot {name}: {why}")
    if step_in_memory is not None:
        return dataclasses.replace(restored, kept_memory=True)
    if world.run_on_leader(lambda: _has_ever_saved(run, restored.damaged)):
        raise Error(
            f"none of the snapshots of {run} can be loaded, and starting again would discard the "
            "training so far; restore one from a copy, or choose another --out"
        )
    _start_afresh(state, world, run, dataset)
    return restored


def _candidates(
    world: World, run: Run, nodes: list[str], local: Snapshots
) -> list[tuple[SnapshotName, bool, list[str]]]:
    """Newest first, each with whether it is local and the nodes that can see it."""
    own: list[list[str]] = [[], []]
    if world.rank == nodes.index(nodes[world.rank]):
        own = [[str(name) for name in source.names()] for source in (run.snapshots, local)]
    seen: dict[tuple[SnapshotName, bool], list[str]] = {}
    for rank, listings in enumerate(world.all_gather_json(own)):
        for is_local, listing in enumerate(listings):
            for name in filter(None, map(SnapshotName.parse, listing)):
                seen.setdefault((name, bool(is_local)), []).append(nodes[rank])
    order = sorted(seen, key=lambda k: (k[0].generation, k[0].step, not k[1], k[0]), reverse=True)
    return [(name, is_local, seen[name, is_local]) for name, is_local in order]


def _teams(world: World, nodes: list[str], holders: list[str]) -> list[list[int]]:
    """The ranks that may read a snapshot together, in the order in which they try."""
    teams = [[r for r, node in enumerate(nodes) if node == own][: world.shards] for own in holders]
    if world.replicas.size == 1 and len(teams) > 1:  # one replica spans them all
        return [[rank for team in teams for rank in team], *teams]
    return teams


def load_snapshot(
    state: State, world: World, readers: list[int], source: Snapshots, name: SnapshotName
) -> bool:
    """False if it was never committed. After an error, the state is empty.

    The `readers` are ranks of one replica.
    """
    opened: list[Snapshot] = []

    def read_progress() -> dict[str, Any] | None:
        opened.extend(filter(None, [source.open(name)]))
        return opened[0].progress if opened else None

    def own_parts(kind: TensorKind) -> Iterator[Named]:
        for part in opened[0].read_parts(
            kind, slice(readers.index(world.rank), None, len(readers))
        ):
            yield {name: torch.from_numpy(array) for name, array in part.items()}

    progress = world.run_on_each(readers, read_progress)
    if not progress[0] or not all(progress):
        return False
    state.forget()
    for kind in TENSOR_KINDS:
        _spread(state, world, readers, kind, own_parts(kind))
    with state.changing(Progress.from_json(progress[0]), str(name)):
        return True


def _spread(
    state: State, world: World, readers: list[int], kind: TensorKind, source: Iterator[Named]
) -> None:
    """`source` runs on the readers alone, and gives each some of the full tensors."""
    layout, unfilled, replica = state.layout, state.local(kind), readers[0] // world.shards
    drawn: Named = {}

    def draw() -> dict[str, Any]:
        drawn.clear()
        drawn.update(next(source, {}))
        return {name: tensor.shape for name, tensor in drawn.items()}

    while any(headers := world.run_on_each(readers, draw)):
        targets, shapes, owners = [], [], []
        for reader, header in zip(readers, headers, strict=True):
            for name, shape in header.items():
                if name not in unfilled or shape != list(layout.full_shape(name)):
                    raise Damaged(f"{name} with shape {shape} is not part of this model")
                targets.append(unfilled.pop(name))
                shapes.append(shape)
                owners.append(reader % world.shards)
        if world.replicas.rank == replica:
            pieces = layout.scatter([t.contiguous() for t in drawn.values()], shapes, owners)
        else:
            pieces = [torch.empty(target.shape) for target in targets]
        for target, piece in zip(targets, pieces, strict=True):
            target.copy_(world.replicas.broadcast(piece, replica))
    if unfilled:
        raise Damaged(f"{next(iter(unfilled))} is missing")


def load_weights(state: State, world: World, source: Iterator[tuple[str, Tensor]]) -> None:
    """Every rank calls this, and rank 0 runs `source`. The state is left without a label."""
    state.forget()
    _spread(state, world, [0], "weights", ({name: tensor} for name, tensor in source))
    for moment in state.local("optimizer").values():
        moment.zero_()


def _has_ever_saved(run: Run, damaged: list[SnapshotName]) -> bool:
    beats = (beat for g in run.generations.newest_first() for beat in g.heartbeats())
    return bool({*damaged} & {*run.snapshots.names()}) or any("snapshot_step" in b for b in beats)


def _start_afresh(state: State, world: World, run: Run, dataset: Dataset) -> None:
    """Rank 0's weights go to all: other CPUs may draw other numbers, and a source may move on."""
    config = state.config

    def first_weights() -> Iterator[tuple[str, Tensor]]:
        if source := config.init_from or run.description.config.init_from:
            yield from _pretrained(source, config, dataset).weights()
        else:
            yield from initial_weights(state.model, config.seed)

    load_weights(state, world, first_weights())
    budget = config.budget or run.description.config.budget or state.progress.plans[0].budget
    with state.changing(Progress((Plan(budget),)), "the first weights"):
        pass


def _pretrained(source: str, config: Config, dataset: Dataset) -> Pretrained:
    model = config.model
    return load_pretrained(
        source, dataset.tokenizer_json, dropout=model.dropout, context=model.context
    )
