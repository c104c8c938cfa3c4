"""One step: micro-batches, one all-reduce, and an update that commits or leaves no trace."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from elastic_gpt.distributed.messages import GroupLost
from elastic_gpt.distributed.stall_timer import PATIENCE_S, StallTimer
from elastic_gpt.engine import loss_scale, stability, unfinished
from elastic_gpt.engine.parallel.layout import Reducer
from elastic_gpt.engine.schedule import Progress
from elastic_gpt.engine.shares import Shares, split
from elastic_gpt.engine.state import State
from elastic_gpt.engine.stopwatch import Stopwatch
from elastic_gpt.engine.tensors import Named
from elastic_gpt.engine.unfinished import Claim, Work
from elastic_gpt.engine.workload import Loss
from elastic_gpt.order import derive


class Votes(NamedTuple):
    """What is exchanged together with the loss. All ranks get the largest of each, at one step."""

    regroup: float = False
    hand_over: float = False
    stop: float = False
    snapshot: float = False
    # What the leader has done in the run folder, so that its successor knows.
    generation: float = 0
    saved_step: float = 0
    saved_seconds: float = 0
    logged_step: float = 0

    @classmethod
    def combine(cls, rows: list[list[float]]) -> "Votes":
        return cls(*map(max, zip(*rows, strict=True)))


# A spike is skipped. So is a batch that is not finite, unless a lower loss scale may mend it.
Outcome = Literal["committed", "skipped", "overflowed"]


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    loss: float
    gradient_norm: float
    learning_rate: float
    votes: Votes
    has_new_speeds: bool = field(default=False, compare=False)  # it depends on the clock


@dataclass(frozen=True)
class StepSettings:
    """What one group's steps depend on, beyond the configuration."""

    micro_batch: int
    group_id: str = ""
    scales_loss: bool = False  # some worker computes in fp16
    has_mixed_hardware: bool = False
    speeds: tuple[float | None, ...] = ()  # by replica, as far as an earlier group went by them
    claims: tuple[Claim | None, ...] = ()  # by rank, what an earlier group did of the first step
    batch: int | None = None  # an island's share of the global batch
    end: int | None = None  # the position at which its part ends, which may cut a step short


class _Report(NamedTuple):
    """What each worker tells the others at the end of a step."""

    loss: float
    weight: float
    norm: float
    has_new_buffers: float
    step_s: float
    busy_s: float
    update_s: float  # of the step before


class Stepper:
    def __init__(
        self, state: State, reducer: Reducer, timer: StallTimer, settings: StepSettings
    ) -> None:
        self._state, self._reducer, self._world = state, reducer, reducer.world
        self._workload, self._timer, self._settings = state.workload, timer, settings
        self._config, self._device = state.config, state.device
        self._size = settings.batch or self._config.global_batch
        # The noise of a smaller batch calls for smaller steps.
        state.update.rate_factor = math.sqrt(self._size / self._config.global_batch)
        # The true weight is known only after the step, so the backward passes go by this one.
        self._usual_weight = self._size * self._workload.units_per_sample
        config, world, least = self._config, self._world, self._workload.least_batch
        state.largest_even_share = max(state.largest_even_share, -(-self._size // world.size))
        grain = settings.micro_batch if config.exact else world.shards * least
        self.shares = Shares(
            world.replicas.size,
            self._without_remainder(self._size),
            grain,
            config.shares == "speed",
            settings.speeds,
        )
        self._busy, self._updating = Stopwatch(self._device.is_gpu), Stopwatch(self._device.is_gpu)
        self._clock: float | None = None
        self._workload.seek(state.progress)

    def train_step(self, vote: Callable[[], Votes] = Votes) -> Result:
        """Every rank must call this. It returns the same on all of them."""
        progress, began = self._state.progress, self._clock or self._timer.running_s()
        is_first = self._clock is None  # of the group; it may compile, so its time says nothing
        scale = loss_scale.current(progress) if self._settings.scales_loss else 1.0
        self._timer.note("computing", PATIENCE_S if is_first else None)
        work, micro_batches = self._take_up(scale, self._settings.claims if is_first else ())
        try:
            has_new_buffers = self._accumulate(work, micro_batches, scale)
            self._read_ahead(dataclasses.replace(progress, position=self._after(progress)))
            self._timer.note("waiting for the all-reduce")
            gradients = self._reducer.gradients()
        except GroupLost:
            is_divisible = not self._state.layout.buffers.kept and self._workload.least_batch == 1
            if self._reducer.is_intact and is_divisible:
                self._state.unfinished = work
            raise
        # The host's only wait for the device. The norm needs every gradient, so the all-reduce
        # has ended by then, and the update cannot be queued behind one that never will.
        local_norm = self._reducer.local_norm(gradients).float()
        on_device = [work.loss, local_norm, has_new_buffers, *work.weights]
        own_loss, own_norm, is_new, *own_weights = self._device.fetch(torch.stack(on_device))
        self._clock = self._timer.running_s()
        own = (own_loss, math.fsum(own_weights), own_norm, is_new, self._clock - began)
        # This exchange on the host decides the step. A rank whose all-reduce was aborted, and may
        # have sent anything, never takes part in it.
        report = _Report(*own, self._busy.take(), self._updating.take())
        reports, votes, unused = self._exchange(report, vote())

        weight = sum(report.weight for report in reports)
        actual = weight / self._usual_weight or math.nan  # a step with no weight is skipped
        scale *= actual
        mean = sum(report.loss for report in reports) / actual
        norm = self._reducer.global_norm([report.norm for report in reports]) / scale
        lr = self._state.update.learning_rate(progress)
        progress = dataclasses.replace(progress, seconds=progress.seconds + reports[0].step_s)
        outcome, after = self._judge(progress, mean, norm)
        if outcome == "committed":
            self._commit(after, self._reducer.used(gradients, unused), norm, scale, reports)
        else:
            with self._state.changing(after, self._state.label):
                pass
        has_new_speeds = not is_first and self._record_times(reports)
        return Result(outcome, mean, norm, lr, votes, has_new_speeds)

    def _exchange(
        self, own: _Report, votes: Votes
    ) -> tuple[list[_Report], Votes, list[list[float]]]:
        rows = self._world.all_gather([*own, *votes, *self._reducer.unused()])
        first, second = len(own), len(own) + len(votes)
        reports = [_Report(*row[:first]) for row in rows]
        return reports, Votes.combine([r[first:second] for r in rows]), [r[second:] for r in rows]

    def _record_times(self, reports: list[_Report]) -> bool:
        """A replica is as slow as its slowest worker."""
        count = self._world.shards
        replicas = (reports[i : i + count] for i in range(0, len(reports), count))
        slowest = [max(each, key=lambda r: r.busy_s + r.update_s) for each in replicas]
        busy_s = [report.busy_s + report.update_s for report in slowest]
        return self.shares.record(reports[0].step_s, busy_s, [r.update_s for r in slowest])

    def _after(self, progress: Progress) -> int:
        """The position after the step that begins at `progress`."""
        position, end = progress.position + self._size, self._settings.end
        return end if end and end - position < self._workload.least_batch else position

    def _shares(self, progress: Progress) -> list[range]:
        size = self._after(progress) - progress.position
        whole = self._without_remainder(size)
        shares = self.shares.of_step() if size == self._size else self.shares.divide(whole)
        edges = {whole: size}  # the remainder goes with the last samples
        return [range(edges.get(s.start, s.start), edges.get(s.stop, s.stop)) for s in shares]

    def _without_remainder(self, size: int) -> int:
        """What is less than the least batch must not become a share of its own."""
        return size if self._config.exact else size - size % self._workload.least_batch or size

    def _take_up(self, scale: float, claims: Sequence[Claim | None]) -> tuple[Work, list[range]]:
        """What this worker has of the step already, and the micro-batches that are left for it."""
        state, world = self._state, self._world
        earlier, state.unfinished = state.unfinished, None
        step = state.label, state.progress.position, scale
        fresh = Work(step, torch.zeros((), device=self._device.torch_device))
        if not any(kept := unfinished.keep(claims, step)):
            return fresh, self._micro_batches(self._shares(state.progress)[world.replicas.rank])
        gaps = unfinished.gaps(kept, self._after(state.progress) - state.progress.position)
        parts = unfinished.take(gaps, self.shares.divide(sum(map(len, gaps)))[world.rank])
        left = [each for part in parts for each in self._micro_batches(part)]
        return earlier if earlier and kept[world.rank] else fresh, left

    def _micro_batches(self, share: range) -> list[range]:
        config, limit, least = self._config, self._settings.micro_batch, self._workload.least_batch
        if config.batch != "auto" and not config.exact:
            # Shares by speed must not make a micro-batch larger than any that has had to fit.
            limit = min(limit, max(self._state.largest_even_share, 2 * least - 1))
        if not config.exact and 1 < least == limit < len(share):
            return split(share, len(share) // least)  # one is too large rather than too small
        return self._reducer.micro_batches(share, limit)

    def _judge(self, now: Progress, loss: float, norm: float) -> tuple[Outcome, Progress]:
        position = self._after(now)
        is_finite = math.isfinite(loss) and math.isfinite(norm)
        is_spike = is_finite and self._config.skip_spikes and stability.is_spike(now, norm)
        if is_finite and not is_spike:
            after = dataclasses.replace(
                now, step=now.step + 1, position=position, skipped_in_a_row=0
            )
            after = loss_scale.after_step(after) if self._settings.scales_loss else after
            after = stability.after_step(after, loss, norm, self._workload.can_blow_up)
            return "committed", self._workload.schedule.after_step(after)
        may_be_overflow = self._settings.scales_loss and math.isfinite(loss) and not is_spike
        if may_be_overflow and (retry := loss_scale.after_overflow(now)):
            return "overflowed", retry
        count = now.skipped_in_a_row + 1
        return "skipped", dataclasses.replace(now, position=position, skipped_in_a_row=count)

    def _commit(
        self, after: Progress, gradients: Named, norm: float, scale: float, reports: list[_Report]
    ) -> None:
        state, clip, buffers = self._state, self._state.update.clip, self._state.layout.buffers
        if (factor := (clip / norm if 0 < clip < norm else 1.0) / scale) != 1:
            torch._foreach_mul_(list(gradients.values()), factor)
        prepared = self._prepare(gradients)
        # The buffers that count are those of the replica which had the step's first samples.
        first = next(replica for replica, share in enumerate(self._shares(state.progress)) if share)
        if has_new_buffers := reports[first * self._world.shards].has_new_buffers:
            self._world.replicas.broadcast(buffers.offer, first)
            if self._device.is_gpu:
                self._confirm()
        self._timer.note("updating")
        label = f"{self._settings.group_id}:{after.step}"
        with state.changing(after, label), self._updating.running():
            if has_new_buffers:
                buffers.keep_offer()
            state.update.apply(gradients, prepared, state.progress)

    def _prepare(self, gradients: Named) -> Any:
        update, replicas = self._state.update, self._world.replicas
        if not (self._settings.has_mixed_hardware and replicas.size > 1):
            with self._updating.running():
                return update.prepare(gradients, None)
        if (prepared := update.prepare(gradients, replicas)) is not None:
            self._confirm()
        return prepared

    def _confirm(self) -> None:
        """A collective on the device counts only once all ranks have said so on the host."""
        self._device.wait()
        self._world.barrier()

    def _accumulate(self, work: Work, micro_batches: list[range], scale: float) -> Tensor:
        """Adds their losses and gradients. Returns whether that has changed the buffers."""
        has_new_buffers = zero = torch.zeros((), device=self._device.torch_device)
        progress, buffers = self._state.progress, self._state.layout.buffers
        with self._busy.running():
            self._reducer.begin(scale, goes_on=bool(work.samples))
            for share in micro_batches:
                # The first step of a group may compile, and shows how long a micro-batch takes.
                self._timer.note("computing", None if self._clock else PATIENCE_S)
                self._world.check()
                self._state.layout.agree()
                summed, weight = self._forward(progress.samples(share))
                loss = summed * (1 / self._usual_weight if share else 0.0)
                self._reducer.backward(loss * scale, last=share is micro_batches[-1])
                work.loss += loss.detach()
                work.weights += [(zero + weight).float()] * bool(share)
                work.samples.append(share)
                # Under --exact no micro-batch sees what another did, since that follows the split.
                if buffers.kept and share is micro_batches[0 if self._config.exact else -1]:
                    has_new_buffers = buffers.read().float()
                if self._config.exact:
                    buffers.restore()
        return has_new_buffers

    def _forward(self, positions: Sequence[int]) -> Loss:
        batch = self._workload.batch(positions)
        self._device.seed_dropout(derive(self._config.seed, next(iter(positions), 0)))
        with self._device.autocast():
            return self._workload.loss(self._state, batch)

    def _read_ahead(self, progress: Progress) -> None:
        """The next step's batches, read while the device and the network are still busy."""
        own = self._micro_batches(self._shares(progress)[self._world.replicas.rank])
        self._workload.expect([*map(progress.samples, own)])
