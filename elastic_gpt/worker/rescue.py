"""A worker that holds the state does not exit until that state is safe.

It is safe when other nodes have gone on with it, or when it is in a snapshot. If nobody goes on,
one worker saves and the others stand by, in case it is lost too or cannot write. Where that takes
long, each node also saves to its own disk. Of the workers that share a sharded state, the first
does all this, and its partners only help it to write.
"""

import sys
import time
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from elastic_gpt import deadlines
from elastic_gpt.distributed.messages import ExitReason, Phase, Status
from elastic_gpt.distributed.peers import Peers
from elastic_gpt.distributed.rules import View
from elastic_gpt.distributed.stall_timer import PATIENCE_S, REGROUP_S
from elastic_gpt.distributed.watchdog import Signals
from elastic_gpt.errors import Error, StorageError, warn, write_line
from elastic_gpt.run.generations import Replaced
from elastic_gpt.storage import first_line
from elastic_gpt.storage.threads import in_background
from elastic_gpt.worker.local_copy import LocalCopy
from elastic_gpt.worker.partners import Partners
from elastic_gpt.worker.replica import Replica

LOCAL_COPY_AFTER_S = 1.0
_RETRY_S = 1.0


class Rescue:
    _partners: Partners  # once there is something to rescue

    def __init__(self, replica: Replica, peers: Peers, signals: Signals) -> None:
        self._replica, self._peers, self._signals = replica, peers, signals
        self._health = replica.recorder.health
        self._patience_s = replica.state.config.storage_timeout

    def prepare(self) -> dict[str, object]:
        """Stop the state from changing, and return what the others need to know of it."""
        replica = self._replica
        is_whole = replica.state.block_updates(deadlines.END_OF_UPDATE_S)
        replica.metrics.close()
        shards = replica.state.layout.shards
        is_helper = shards is not None and shards.rank > 0
        able = is_whole and replica.recorder.term and not (is_helper or self._peers.me.fenced)
        progress = None if is_helper and not is_whole else replica.progress
        return {"rescue": "able" if able else "unable", "progress": progress}

    def run(self, reason: ExitReason) -> ExitReason:
        """Returns the reason, or a failure if the job's last step could not be saved."""
        replica = self._replica
        try:
            if replica.recorder.term is None:
                return reason
            if self._peers.me.fenced:
                return _not_over(reason) if self._peers.me.orderly else reason
            self._partners = Partners(replica.state, replica.recorder.term, self._peers)
            local = LocalCopy(replica.run_id, self._peers.me.node_size)
            helped = self._help(reason, local) if self._partners.is_helper else None
            return helped or self._relay(reason, local)
        finally:
            replica.recorder.close()
            replica.events.close()

    def _help(self, reason: ExitReason, local: LocalCopy) -> ExitReason | None:
        """Stay for as long as the first partner does. None if it is lost without a word."""
        peers, began = self._peers, time.monotonic()
        places = {"run": self._replica.saver.destination, "local": local.destination}
        while self._partners.first_is_there(view := peers.view):
            if _has_successor(view) or time.monotonic() - began > 2 * PATIENCE_S:
                return reason
            self._partners.answer(view, places)
            peers.wait_for_news(view)
        first = self._partners.first(view)
        if _is_saved(view) or _has_successor(view):
            return reason
        if first is None or first.exit_reason is None or first.rescue == "able":
            return None
        if first.fenced:
            return _not_over(reason)
        if reason.outcome in ("finished", "stopped"):
            return ExitReason("failed", f"the last snapshot was not written; {first.name} says why")
        return reason

    def _relay(self, reason: ExitReason, local: LocalCopy) -> ExitReason:
        peers, began = self._peers, time.monotonic()
        attempt: Future[None] | None = None
        alone_since, problem = None, "no worker could write it"
        while time.monotonic() - began < PATIENCE_S:
            self._replica.saver.check_pace()
            peers.update(storage_trouble=self._health.is_troubled(deadlines.STAND_BY_S))
            view = peers.view
            if _has_successor(view):
                return reason
            if _is_saved(view):
                local.delete()
                return reason
            if view.me.rescue == "able" and self._lacks_a_shard(view):
                peers.update(rescue="unable")
                continue
            if not self._others_may_go_on(view, time.monotonic() - began):
                alone_since = alone_since or time.monotonic()
                if not any(status.rescue == "able" for status in view.heard):
                    break
                if attempt is None and _has_the_turn(view):
                    attempt = in_background(
                        partial(self._save, _most_telling(reason, view)), "rescue"
                    )
                if self._needs_local_copy(reason, view, time.monotonic() - alone_since):
                    self._copy_locally(local)
            if attempt and attempt.done() and isinstance(attempt.exception(), Replaced):
                warn(f"not saving: {attempt.exception()}")
                peers.update(rescue="unable", fenced=view.me.group.id if view.me.group else "")
                return _not_over(reason)
            if attempt and view.me.rescue == "able":
                problem = self._follow(attempt) or problem
            peers.wait_for_news(view, 0.02)
        return self._give_up(_most_telling(reason, peers.view), reason, local, problem)

    def _lacks_a_shard(self, view: View) -> bool:
        is_lacking = self._partners.is_helper or self._partners.lack_a_shard(view)
        return is_lacking and not self._replica.saver.is_saved

    def _others_may_go_on(self, view: View, waited_s: float) -> bool:
        limit_s = deadlines.SUCCESSOR_S if self._signals.first else REGROUP_S
        staying = (s for s in view.peers.values() if s.is_current and s.phase is not Phase.LEAVING)
        return waited_s < limit_s and any(staying)

    def _needs_local_copy(self, reason: ExitReason, view: View, waited_s: float) -> bool:
        able = [status for status in view.heard if status.rescue == "able"]
        own = [status.local_rank for status in able if status.node == view.me.node]
        if view.me.local_rank != min(own, default=None) or self._replica.saver.is_saved:
            return False
        has_time = reason.outcome in ("finished", "stopped") and not self._signals.first
        is_slow = waited_s > (deadlines.KILL_AFTER_S if has_time else LOCAL_COPY_AFTER_S)
        return is_slow or all(status.storage_trouble for status in able)

    def _copy_locally(self, local: LocalCopy) -> None:
        replica = self._replica
        assert replica.recorder.term
        invite = partial(self._partners.invite, "local")
        local.start(replica.state, replica.lineage.generation, replica.recorder.term.rank, invite)

    def _save(self, reason: ExitReason) -> None:
        replica, deadline = self._replica, time.monotonic() + self._patience_s
        assert replica.recorder.term
        invite = partial(self._partners.invite, "run")
        while True:
            try:
                replica.recorder.take_charge()
                replica.saver.save_now(replica.recorder.term.rank, invite)
                break
            except StorageError as error:
                self._health.note_failed_snapshot()
                if time.monotonic() >= deadline:
                    raise
                warn(f"snapshot failed, trying again: {error}")
                time.sleep(_RETRY_S)
        self._record_end(reason)
        if reason.outcome != "failed":
            write_line(sys.stdout, replica.metrics.summary(reason.outcome))

    def _follow(self, attempt: Future[None]) -> str | None:
        """Tell the others once the attempt is over. Returns why it failed, if it has."""
        problem = None
        if attempt.done() and (error := attempt.exception()):
            problem = first_line(error)  # a broken GPU, say; another worker may do better
        elif attempt.done():
            self._peers.update(rescue="done")
        elif self._health.hanging_for_s > max(self._patience_s, deadlines.KILL_AFTER_S):
            problem = f"the storage has not answered for {self._health.hanging_for_s:.0f} s"
        if problem:
            self._peers.update(rescue="unable")
        return problem

    def _record_end(self, reason: ExitReason) -> None:
        try:
            self._replica.recorder.end(reason, self._replica.state.progress.step)
        except Error as error:
            warn(f"cannot record how this generation ended: {error}")

    def _give_up(
        self, recorded: ExitReason, reason: ExitReason, local: LocalCopy, problem: str
    ) -> ExitReason:
        """Nobody can save. Only now is the end recorded, since it lets the next generation in."""
        replica, state = self._replica, self._replica.state
        if replica.saver.is_saved:
            problem = ""
        elif self._lacks_a_shard(self._peers.view):
            problem = "sharded state cannot be saved without all its workers"
        elif state.label is None:
            problem = "this worker stopped in the middle of an update"
        elif self._peers.me.local_rank == 0:
            self._copy_locally(local)
        local.wait(PATIENCE_S)
        if problem:
            back = max(0, replica.saver.saved.step)
            fate = f"so {state.progress.step - back} steps are lost, back to step {back}"
            if local.is_written:
                fate = f"but it is in {local.path}, from where this node resumes"
            step = state.progress.step
            cause = f"the snapshot of step {step} could not be written ({problem}), {fate}"
            if reason.outcome in ("finished", "stopped"):
                recorded = reason = ExitReason("failed", cause)
            elif self._peers.me.local_rank == 0:
                warn(cause)
        if not self._health.is_troubled(0):
            self._record_end(recorded)
        return reason


def _not_over(reason: ExitReason) -> ExitReason:
    """Another group has the run, so this one's end is not the job's."""
    if reason.outcome not in ("finished", "stopped"):
        return reason
    return ExitReason("interrupted", "the job has gone on without this node", asks_restart=True)


def _has_successor(view: View) -> bool:
    groups = (s.group for s in view.peers.values() if s.phase is Phase.TRAINING and s.group)
    return any(view.me.worker not in group.workers for group in groups)


def _is_saved(view: View) -> bool:
    me = view.me
    return any(
        status.rescue == "done" and (status.group == me.group or _position(status) >= _position(me))
        for status in view.known
    )


def _has_the_turn(view: View) -> bool:
    """The first in line saves. If every worker's storage is in trouble, all of them try."""
    able = [status for status in view.heard if status.rescue == "able"]

    def place_in_line(status: Status) -> tuple[object, ...]:
        rank = status.group.workers.index(status.worker) if status.group else 0
        return status.storage_trouble, -_position(status), rank, status.worker

    first = min(able, key=place_in_line)
    return view.me in able and (first is view.me or first.storage_trouble)


def _most_telling(own: ExitReason, view: View) -> ExitReason:
    """If a failure in the last group is why nobody goes on, then the run has failed."""
    if own.outcome != "interrupted":
        return own
    for status in view.known:
        reason = status.exit_reason
        if reason and reason.outcome == "failed" and status.group == view.me.group:
            return replace(reason, traceback="")
    return own


def _position(status: Status) -> int:
    return status.progress[1] if status.progress else -1
