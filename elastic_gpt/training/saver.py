"""When and how the state becomes a snapshot: in the background, or with the loop standing still."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from elastic_gpt import deadlines
from elastic_gpt.config import Interval
from elastic_gpt.distributed.world import World
from elastic_gpt.errors import StorageError, warn
from elastic_gpt.run.generations import Replaced
from elastic_gpt.run.lineage import Lineage
from elastic_gpt.run.parts import Tensors
from elastic_gpt.run.snapshots import TENSOR_KINDS, Pruned, SnapshotName, Snapshots
from elastic_gpt.storage import first_line
from elastic_gpt.training.joint_write import Destination, help_to_write, write_snapshot
from elastic_gpt.training.optimizer import Named
from elastic_gpt.training.schedule import Progress
from elastic_gpt.training.state import State

RETRY_S = 5.0
HANGING_S = 300.0  # without a part being written


class Saved(NamedTuple):
    """Where training stood at the newest snapshot."""

    step: int = 0  # -1 if the state came from a node's own disk
    seconds: float = 0.0


class Saver:
    """Every worker has one. The leader's writes the regular snapshots.

    If the state is sharded, the savers of the leader's replica each stage their own shard, and
    write it together.
    """

    def __init__(
        self,
        state: State,
        snapshots: Snapshots,
        lineage: Lineage,
        on_saved: Callable[[int, float], None] = lambda step, seconds: None,
        on_failed: Callable[[], None] = lambda: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.saved, self.destination = Saved(), Destination(snapshots)
        self.damaged: Collection[SnapshotName] = ()
        self._state, self._config = state, state.config
        self._snapshots, self._lineage = snapshots, lineage
        self._on_saved, self._on_failed, self._clock = on_saved, on_failed, clock
        self._every = Interval.parse(self._config.snapshot_every)
        self._failed_at: float | None = None
        self._in_flight = threading.Lock()
        self._began_at = self._moved_at = clock()
        self._staged: list[Named] = []
        self._warned_of_slowness = False

    @property
    def is_saved(self) -> bool:
        return self.saved.step == self._state.progress.step

    def learn(self, saved: Saved) -> None:
        self.saved = max(self.saved, saved)

    def is_due(self, step: int, at_once: bool = False) -> bool:
        """Whether a snapshot of `step` is wanted. One that falls due during another waits."""
        if self._in_flight.locked():
            self.check_pace()
            return False
        if self._failed_at is not None:
            return self._clock() - self._failed_at >= RETRY_S
        if at_once or self.saved.step < 0 or self._is_milestone(step):
            return True
        if steps := self._every.steps:
            return step // steps > self.saved.step // steps
        return self._state.progress.seconds - self.saved.seconds >= (self._every.seconds or 0)

    def check_pace(self) -> None:
        """A snapshot that hangs counts as one that failed, so that another worker takes over."""
        if self._in_flight.locked():
            self._warn_if_slow(self._clock() - self._began_at, "has taken")
            if self._clock() - self._moved_at > HANGING_S:
                self._on_failed()

    def start(self, world: World) -> None:
        """Every rank calls this. A failure is a warning, and another try soon after."""
        if world.rank >= world.shards:
            return
        channel = self._state.layout.agree()
        # A helper may be a moment behind the leader in ending the last one.
        if not self._in_flight.acquire(timeout=1.0 if world.rank else 0):
            return
        try:
            arguments = (channel, self._state.progress, *self._stage())
            self._began_at = self._moved_at = self._clock()
            write = self._help if world.rank else self._write_staged
            threading.Thread(None, write, "snapshot", arguments, daemon=True).start()
        except BaseException as error:
            self._in_flight.release()
            if not isinstance(error, RuntimeError | MemoryError):
                raise
            self._fail(error)  # there is no memory for the copy, or no thread to spare

    def wait(self) -> None:
        """Until no snapshot is in flight."""
        with self._in_flight:
            pass

    def save_now(self, rank: int, invite: Callable[[], str] = str) -> None:
        """With no copy of the state, which must not change, and with no group.

        `invite` calls the holders of any other shards, and returns the channel that they will use.
        """
        if not self._in_flight.locked():
            self._began_at = self._moved_at = self._clock()
        with self._in_flight:
            if not self.is_saved and not self._was_saved_by_a_peer():
                tensors = map(self._state.on_host, TENSOR_KINDS)
                self._write(rank, invite(), self._state.progress, *tensors)

    def _was_saved_by_a_peer(self) -> bool:
        """As by a leader that died before it could say so."""
        newest = next(self._snapshots.committed(), None)
        if newest is None or newest.name in self.damaged:
            return False
        return newest.name.generation >= self._lineage.generation and (
            newest.progress["position"] == self._state.progress.position
        )

    def _stage(self) -> list[Tensors]:
        """Copy the state to host memory that is kept for the purpose: the loop's only stall."""
        local = [self._state.local(kind) for kind in TENSOR_KINDS]
        self._staged = self._staged or [self._room_for(tensors) for tensors in local]
        for copies, tensors in zip(self._staged, local, strict=True):
            for name, tensor in tensors.items():
                copies[name].copy_(tensor, non_blocking=True)
        self._state.device.wait()
        return [[(name, t.numpy()) for name, t in copies.items()] for copies in self._staged]

    def _room_for(self, tensors: Named) -> Named:
        sizes = [tensor.numel() for tensor in tensors.values()]
        pieces = iter(self._state.device.host_buffer(sum(sizes)).split(sizes))
        return {name: next(pieces).view(tensor.shape) for name, tensor in tensors.items()}

    def _help(self, channel: str, progress: Progress, *tensors: Tensors) -> None:
        try:
            help_to_write(self._state.layout, channel, self.destination, progress, *tensors)
        finally:
            self._in_flight.release()

    def _write_staged(self, channel: str, progress: Progress, *tensors: Tensors) -> None:
        try:
            self._write(0, channel, progress, *tensors)
        except (Replaced, Pruned):
            pass  # a later generation has the run, or a newer snapshot
        except Exception as error:
            self._fail(error)
        finally:
            self._in_flight.release()

    def _fail(self, error: BaseException) -> None:
        self._failed_at = self._clock()
        self._on_failed()
        warn(f"snapshot failed, training goes on and will try again: {first_line(error)}")

    def _write(
        self, rank: int, channel: str, progress: Progress, weights: Tensors, optimizer: Tensors
    ) -> None:
        began, check = self._clock(), self._lineage.check_is_latest
        is_milestone = self._is_milestone(progress.step)
        name = SnapshotName(self._lineage.generation, progress.step, rank)
        try:
            weights, optimizer = map(self._timed, (weights, self._projecting(optimizer, began)))
            layout, to = self._state.layout, self.destination
            write_snapshot(layout, channel, to, name, progress, weights, optimizer, check)
        except (StorageError, Replaced):
            with contextlib.suppress(StorageError):
                self._snapshots.discard(name)  # on a full disk, the next try needs the room
            raise
        self.learn(Saved(progress.step, progress.seconds))
        self._failed_at = None
        self._on_saved(progress.step, self._clock() - began)
        self._warn_if_slow(self._clock() - began, "takes")
        try:
            if is_milestone:
                self._snapshots.pin(name, f"--keep-every {self._config.keep_every}")
            self._prune(name, progress)
        except StorageError as error:
            warn(f"old snapshots stay for now: {error}")

    def _is_milestone(self, step: int) -> bool:
        """The first snapshot at or after a multiple of --keep-every is one."""
        every = self._config.keep_every
        return every > 0 and step // every > max(0, self.saved.step) // every

    def _prune(self, own: SnapshotName, progress: Progress) -> None:
        if progress.blow_up:
            before = progress.blow_up["after_step"]
            good = (s.name for s in self._snapshots.committed() if s.name not in self.damaged)
            last = next((name for name in good if name.step <= before), None)
            if last and self._snapshots.pin_reason(last) is None:
                self._snapshots.pin(last, "the last before a blow-up")
        elif progress.unwell_since:  # it is too early to say whether this is one
            return
        self._snapshots.prune(own, self._config.keep_snapshots, self.damaged)

    def _timed(self, tensors: Tensors) -> Tensors:
        for tensor in tensors:
            self._moved_at = self._clock()
            yield tensor

    def _projecting(self, optimizer: Tensors, began: float) -> Tensors:
        """The optimizer's tensors are drawn once the weights are written, which shows the pace."""
        sizes = [sum(t.nbytes for t in self._state.local(kind).values()) for kind in TENSOR_KINDS]
        self._warn_if_slow((self._clock() - began) * sum(sizes) / sizes[0], "will take about")
        yield from optimizer

    def _warn_if_slow(self, seconds: float, verb: str) -> None:
        if seconds > deadlines.SNAPSHOT_S and not self._warned_of_slowness:
            self._warned_of_slowness = True
            warn(
                f"a snapshot {verb} {seconds:.0f} s, and a worker that is told to stop may have "
                f"only {deadlines.KILL_AFTER_S:g} s. The last node saves to its own disk as well, "
                "but if that goes too, so do the steps since the last snapshot; use faster storage"
            )
