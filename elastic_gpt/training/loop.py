"""The training loop of one group. Faults are handled around it, in worker/."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from elastic_gpt.distributed.stall_timer import PATIENCE_S, StallTimer
from elastic_gpt.distributed.world import World
from elastic_gpt.errors import Error
from elastic_gpt.training.catch_up import heal
from elastic_gpt.training.metrics import Metrics
from elastic_gpt.training.pace import Pace
from elastic_gpt.training.saver import Saver
from elastic_gpt.training.state import State
from elastic_gpt.training.step import Stepper, Votes

MAX_SKIPPED_IN_A_ROW = 10
IDLE_S = 0.1


class Ballot(Protocol):
    def cast(self) -> Votes: ...

    def count(self, votes: Votes) -> None: ...


@dataclass(frozen=True)
class Loop:
    state: State
    world: World
    nodes: list[str]  # by rank
    stepper: Stepper
    evaluate: Callable[[], None]
    saver: Saver
    metrics: Metrics
    pace: Pace
    ballot: Ballot
    timer: StallTimer

    def run(self) -> Votes:
        """Every rank calls this. All return at one step: the budget's last, or one that a vote
        made the group's last. It raises `GroupLost` if a peer goes first."""
        votes = Votes()
        self._evaluate_if_due()  # the last group may have ended before it could
        while not (self.budget_is_spent() or votes.regroup or votes.stop):
            result = self.stepper.train_step(self.ballot.cast)
            self.ballot.count(votes := result.votes)
            self.metrics.step(result)
            if result.has_new_speeds:
                self.pace.report()
            self._check_for_divergence()
            if votes.snapshot:
                self._snapshot()
            if self.budget_is_spent() or not votes.regroup:
                self._evaluate_if_due()
        return votes

    def idle(self) -> Votes:
        """In place of `run`, for a group with too few nodes: it saves, and waits for more."""
        votes = Votes()
        while not (votes.regroup or votes.stop):
            self.timer.note("waiting for more nodes")
            time.sleep(IDLE_S)
            self.ballot.count(votes := Votes.combine(self.world.all_gather(self.ballot.cast())))
            if votes.snapshot:
                self._snapshot()
        return votes

    def budget_is_spent(self) -> bool:
        return self.stepper.schedule.spent(self.state.progress) >= 1

    def _evaluate_if_due(self) -> None:
        every, step = self.state.config.eval_every, self.state.progress.step
        is_due = (every > 0 and step % every == 0) or self.budget_is_spent()
        if is_due and self.metrics.evaluated_step != step:
            self.evaluate()

    def _snapshot(self) -> None:
        if self.world.broadcast_json(self.saver.is_saved):  # as when the batch was skipped
            return
        self.timer.note("saving", PATIENCE_S)
        if strays := heal(self.state, self.world, self.timer):
            self.metrics.healed(sorted({self.nodes[rank] for rank in strays}))
        self.saver.start(self.world)

    def _check_for_divergence(self) -> None:
        progress = self.state.progress
        if progress.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise Error(
                f"the run has diverged: {progress.skipped_in_a_row} batches in a row after step "
                f"{progress.step} had a loss or gradient that is not finite; go back with "
                "`elastic-gpt snapshots RUN --rollback STEP` and lower --optimizer.lr"
            )
