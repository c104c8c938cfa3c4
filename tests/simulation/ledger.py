"""What must hold at every moment. It looks on from outside, and takes no time."""

import json
import math
from typing import NamedTuple

from elastic_gpt.distributed.messages import Phase
from elastic_gpt.run import parts
from elastic_gpt.run.folder import Run
from tests.simulation.training import LINE, weight_at

OUT = "sim://bucket/run"
NEWS_S = 3.0  # for word of a death to get round


class Violation(AssertionError):
    pass


class Held(NamedTuple):
    seed: int  # of its run
    line: int
    step: int
    weight: float

    @classmethod
    def of(cls, weight, step, position):
        return cls(int(weight[1]), position // LINE, step, weight[0])

    @property
    def is_sound(self):
        return self.weight == weight_at(self.step)

    def covers(self, other):
        return self.is_sound and self[:2] == other[:2] and self.step >= other.step


class Ledger:
    def __init__(self, cluster):
        self._cluster, self._scheduler = cluster, cluster.scheduler
        self.seed, self.line = 0, 0
        self.stored = {}  # every whole snapshot, by its store and its folder
        self.milestones = set()
        self.may_go_back = False  # a fault has struck for which steps may rightly be done again
        self.may_be_corrupt = False
        self._newest, self._losses, self._ever_saved = None, [], set()
        self._outvoted = set()

    def note_change(self, process):
        state, before = process.state, process.held
        progress = state.progress
        now = state.label and Held.of(state.model.weight.tolist(), progress.step, progress.position)
        process.held = now
        is_training = process.worker._peers.me.phase is Phase.TRAINING
        if before and before.is_sound and is_training and not now:
            self._outvoted.add(process)
        elif now:  # a replica that is outvoted drops its state before it gets the other
            was_sound = process in self._outvoted or (before and before.is_sound)
            self._outvoted.discard(process)
            if was_sound and not now.is_sound and is_training:
                self._fail(f"{process.name}'s sound state was replaced by a corrupt one")
        if before and not (now and now.covers(before)):
            self._require_kept(before, f"{process.name} dropped")

    def note_step(self, process):
        saved, held = process.replica.saver.saved.step, process.held
        if saved > held.step and (held.seed, held.line, saved) not in self._ever_saved:
            self._fail(
                f"{process.name} takes no snapshot until step {saved}, which it thinks saved"
            )

    def note_exit(self, process, reason):
        if process.held:
            self._require_kept(process.held, f"{process.name} left with", process.last_sure_at)
        if reason.outcome == "finished":
            self._require_finished(f"{process.name} exited as finished", process.seed)
        elif reason.outcome == "stopped" and not self._cluster.was_stopped:
            self._require_finished(f"{process.name} exited as if it was over", process.seed)

    def note_kill(self, process):
        if process.held:
            self._losses.append((self._scheduler.now, process.held))

    def note_damage(self, key):
        self._losses.append((math.inf, self.stored.pop(key)))
        self._newest, self.milestones = None, set()

    def note_new_run(self, seed):
        self.seed, self.line, self._newest, self.milestones = seed, 0, None, set()

    def note_file(self, store, path, data):
        folder, _, name = path.rpartition("/")
        is_in_run = store is self._cluster.bucket
        if name.startswith("end-") and data and json.loads(data)["outcome"] == "finished":
            # A write that was under way as the run was deleted lands where there is no run.
            if "bucket/run/run.json" in store.files:
                self._require_finished(f"{path} says finished", self.seed)
        elif name == "manifest.json" and data and (held := _read(store, folder, data)):
            self.stored[store, folder] = held
            if is_in_run:
                self._note_commit(held)
        elif data is None and name != "begun" and name != "keep" and (store, folder) in self.stored:
            self._require_kept(self.stored.pop((store, folder)), f"{folder} was deleted with")
        else:
            return
        if is_in_run:
            self._scheduler.at(0, self._check_newest)

    def in_run(self):
        return [held for (store, _), held in self.stored.items() if store is self._cluster.bucket]

    def _note_commit(self, held):
        every = self._cluster.config.keep_every
        reached = {step // every for seed, _, step in self._ever_saved if seed == held.seed}
        self._ever_saved.add(held[:3])
        if held.seed != self.seed:
            self._fail(f"another run's step {held.step} became a snapshot of this one")
        if math.isnan(held.weight):
            self._fail(f"weights that are not finite were saved at step {held.step}")
        if held.line > self.line:
            self.line, self.milestones = held.line, set()
        if held.line == self.line == 0 and held.step // every not in reached:
            self.milestones.add(held.step // every)

    def _check_newest(self):
        bucket = self._cluster.bucket
        folders = (f"bucket/run/snapshots/{name}" for name in Run(OUT).snapshots.names())
        newest = next(filter(None, (self.stored.get((bucket, each)) for each in folders)), None)
        if self._newest and not self.may_go_back and (newest or ())[:3] < self._newest[:3]:
            self._fail(f"the newest snapshot went back from {self._newest} to {newest}")
        self._newest = newest

    def _require_kept(self, held, what, since=None):
        """Unless the last that it knew was of another holder, which has since been killed."""
        if held[:2] != (self.seed, self.line) or not held.is_sound or held.step == 0:
            return
        since = (since or self._scheduler.now) - NEWS_S
        others = [process.held for process in self._cluster.live() if process.held]
        lost = [state for at, state in self._losses if at >= since]
        is_kept = any(other.covers(held) for other in (*others, *self.stored.values(), *lost))
        if not (is_kept or self.may_go_back or self.may_be_corrupt):
            self._fail(f"{what} step {held.step}, which nobody else has")

    def _require_finished(self, what, seed):
        steps = self._cluster.config.steps
        ever = [*self.in_run(), *(state for at, state in self._losses if at == math.inf)]
        is_moot = seed != self.seed or self.line > 0
        if not is_moot and not any(held.step == steps for held in ever):
            self._fail(f"{what}, but the run has no snapshot of its last step")

    def _fail(self, message):
        self._scheduler.fail(Violation(message))


def _read(store, folder, data):
    """None if it has been pruned before its manifest came."""
    manifest, files = json.loads(data), store.files
    paths = [f"{folder}/{manifest[kind][0]['file']}" for kind in ("weights", "optimizer")]
    if not all(path in files for path in (*paths, f"{folder}/begun")):
        return None
    weight, progress = parts.decode(files[paths[0]])["weight"].tolist(), manifest["progress"]
    return Held.of(weight, progress["step"], progress["position"])
