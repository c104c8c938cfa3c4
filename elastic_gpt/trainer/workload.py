"""A script's model, data set and loss, as the engine trains them."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from elastic_gpt.distributed.shard_group import ShardGroup
from elastic_gpt.distributed.world import World
from elastic_gpt.engine.device import Device
from elastic_gpt.engine.parallel.layout import Layout
from elastic_gpt.engine.parallel.replicated import Replicated
from elastic_gpt.engine.schedule import Progress, Schedule
from elastic_gpt.engine.state import State
from elastic_gpt.engine.tensors import from_array
from elastic_gpt.engine.workload import Loss, Update, Workload
from elastic_gpt.errors import Error, UserError
from elastic_gpt.order import derive
from elastic_gpt.run.folder import Description, Run
from elastic_gpt.run.generations import Record
from elastic_gpt.run.recipe import conflicts
from elastic_gpt.run.snapshots import Snapshot
from elastic_gpt.trainer.loader import Loader, seed_host, to_device
from elastic_gpt.trainer.options import ScriptOptions
from elastic_gpt.trainer.update import TorchUpdate
from elastic_gpt.trainer.weights import Weights

SCRIPT_WORKLOAD = "script"


@dataclass(frozen=True)
class Script:
    """What the user has given."""

    model: nn.Module
    weights: Weights
    update: TorchUpdate
    loss: Callable[[Any], Any]
    samples: int
    kinds: Record  # the names of the classes of the optimizer and of the data set

    @torch.no_grad()
    def fill_from(self, snapshot: Snapshot) -> None:
        """Without the engine, which has ended."""
        update, own = self.update, self.model.state_dict()
        update.allocate(snapshot.progress["values"])
        for kind, targets in (("weights", own), ("optimizer", update.tensors())):
            for name, array in snapshot.tensors(kind):
                targets[name].copy_(from_array(array))
        update.settle()


@dataclass(frozen=True)
class Batch:
    content: Any
    positions: Sequence[int]


class ScriptWorkload(Workload):
    options: ScriptOptions

    def __init__(
        self, script: Script, options: ScriptOptions, loader: Loader, device: Device
    ) -> None:
        self.options, self.device, self.schedule = (
            options,
            device,
            Schedule(options, script.samples),
        )
        self.layout: Replicated | None = None
        self.script, self._loader = script, loader
        norms = (isinstance(m, nn.modules.batchnorm._BatchNorm) for m in script.model.modules())
        self.least_batch = 2 if any(norms) else 1

    def describe(self, run: Run) -> Description:
        script, options = self.script, self.options
        details = {"identity": self.identity(), "tensors": script.weights.forms}
        wanted = Description(
            SCRIPT_WORKLOAD,
            options.flat(),
            list(options.fixed()),
            data_url=script.kinds["data"],
            data_fingerprint=_digest(script.samples),
            details=details | {"tied": script.weights.tied},
        )
        run.folder.check_fit_for_training()
        if (existing := run.read_description()) and existing.workload != SCRIPT_WORKLOAD:
            raise UserError(f"{run} is a GPT's run, and not this script's; choose another `out`")
        if existing and (
            found := conflicts(existing, wanted, ScriptOptions) or _differ(existing, wanted)
        ):
            raise UserError(
                f"cannot resume {run}: {found[0]}. Change it back, or choose another `out`"
            )
        return wanted

    def identity(self) -> Record:
        script = self.script
        return {
            "the model's tensors": _digest(script.weights.forms),
            "the hash of the frozen weights": script.weights.frozen_digest,
            "the optimizer": script.kinds["optimizer"],
            "what is kept beside the model": ", ".join(sorted(script.update.parts)),
            "the data set's length": script.samples,
        }

    def introduce(self, state: State) -> str:
        script = self.script
        total, trained = script.weights.count(), script.weights.count(trained_only=True)
        size = f"{total:,} parameters" + f" ({trained:,} trained)" * (trained < total)
        return f"{type(script.model).__name__} with {size} on {script.samples:,} samples"

    def add_files(self, run: Run) -> None:
        if self.options.keep_frozen:
            self.script.weights.store_frozen(run)

    def build(self, shards: ShardGroup | None) -> tuple[Layout, Update]:
        self.layout = Replicated(self.script.model, self.options, self.device)
        return self.layout, self.script.update

    def start(self, state: State, world: World, run: Run) -> bool:
        """The leader's weights are the first, as the script made them."""
        update = self.script.update
        if not world.broadcast_json(update.is_untouched):
            raise Error(
                "the workers have lost or disputed their state before the first snapshot. If the "
                "loop's body changes the model or the optimizer, it must do so alike on every "
                "worker; `elastic-gpt drill SCRIPT` finds what does not"
            )
        if world.rank == 0:
            update.is_untouched = False
            state.layout.buffers.keep()
        return world.rank == 0

    def seek(self, progress: Progress) -> None:
        self._loader.step = (progress.island or {}).get("batch", self.options.global_batch)

    def expect(self, batches: list[Sequence[int]]) -> None:
        self._loader.expect(batches)

    def batch(self, positions: Sequence[int]) -> Batch:
        content = self._loader.take(positions)
        seed_host(derive(self.options.seed, positions[0]))  # for whatever the loss draws
        return Batch(to_device(content, self.device), positions)

    def loss(self, state: State, batch: Batch) -> Loss:
        try:
            return read_loss(self.script.loss(batch.content), len(batch.positions))
        except ValueError as error:
            if len(batch.positions) > 1 or "more than 1 value per channel" not in str(error):
                raise
            raise UserError(
                "BatchNorm cannot train on a micro-batch of one sample; choose a `batch` of two or "
                "more, and with `exact` one that does not leave a single sample of `global_batch`"
            ) from error

    def trial(self, state: State, samples: int, may_compile: bool) -> None:
        super().trial(state, max(samples, self.least_batch), may_compile)

    def close(self) -> None:
        """Leave the model as the last step made it, without hooks."""
        if self.layout:
            self.layout.gradients.close()
            self.layout.buffers.restore()  # from a step that has failed
            self.script.model.zero_grad()


def read_loss(result: Any, samples: int) -> Loss:
    total, weight = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(total, Tensor) or total.numel() != 1:
        raise UserError(
            "the loss must return a tensor with the mean over the batch, or (sum, count), and "
            f"not {_describe(total)}"
        )
    total = total.reshape(()).to(torch.promote_types(total.dtype, torch.float32))
    if weight is None:
        return Loss(total * samples, samples)
    if isinstance(weight, Real):
        return Loss(total, float(weight))
    if isinstance(weight, Tensor) and weight.numel() == 1 and not weight.requires_grad:
        return Loss(total, weight.reshape(()))
    raise UserError(
        "a loss that returns two values must return (sum, count), where the count is one number "
        f"without a gradient; this one has {_describe(weight)}. Add a second loss to the first, "
        "and return no outputs or metrics"
    )


def _describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"type {type(value).__name__}"
    return f"shape {list(value.shape)}" if value.numel() != 1 else "a gradient"


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _differ(run: Description, wanted: Description) -> list[str]:
    found = []
    for key, prefix in (("tensors", "the model's "), ("identity", "")):
        old, new = run.details[key], wanted.details[key]
        found += [
            f"{prefix}{name} is {new.get(name, 'missing')}, but the run has {old.get(name, 'none')}"
            for name in old | new
            if old.get(name) != new.get(name)
        ]
    return found
