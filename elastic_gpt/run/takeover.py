"""When a group that starts from storage may begin the next generation."""

import math
import time
from collections.abc import Callable
from contextlib import suppress

from elastic_gpt.errors import Error, StorageError, UserError, warn
from elastic_gpt.run import rules
from elastic_gpt.run.folder import Run
from elastic_gpt.run.generations import (
    FINAL_OUTCOMES,
    HEARTBEAT_INTERVAL_S,
    VANISHED,
    Generation,
    Record,
)
from elastic_gpt.run.rules import Turn

LONE_JOB = "process-"  # begins the id of a job that has no launcher
# Workers that may be cut off from a live group outwait its hand-over to a leader that can write.
CUT_OFF_PATIENCE_S = 15.0
MAX_HAND_OVER_S = 120.0
MAX_GENERATIONS_WITHOUT_A_STEP = 5
_POLLS_PER_HEARTBEAT = 10

Pause = Callable[[float], None]


class Taken(UserError):
    def __init__(self, run: Run, job: str | None) -> None:
        super().__init__(f"another job began to train {run} just now; choose another --out")
        self.job = job


class _Heartbeat:
    """Watches for a change, not for a recent time: the machines' clocks need not agree."""

    def __init__(self, run: Run, pause: Pause, extra_s: float) -> None:
        self._generations, self._pause, self._extra_s = run.generations, pause, extra_s
        self._look()

    def moves(self) -> bool:
        """Wait until the run shows a sign of life, or its generation ends or stays quiet."""
        seen = self.generation.number, self.beats
        poll_s = self._generations.heartbeat_interval_s / _POLLS_PER_HEARTBEAT
        # Time spent in a slow read does not count: the storage may have held the leader up too.
        for _ in range(math.ceil(self.quiet_s / poll_s)):
            self._pause(poll_s)
            had_ended = self.end is not None
            self._look()
            if (self.generation.number, self.beats) != seen or (self.end and not had_ended):
                return True
        return False

    def _look(self) -> None:
        self.latest = self._generations.latest_number()  # whose claim may have been cut short
        self.generation, self.start = self._generations.last_claim(self.latest)
        self.beats, self.end = self.generation.heartbeats(), self.generation.end()
        # Survivors take one peer timeout to notice that their leader, who beats, is gone.
        interval_s = self.start.get("heartbeat_interval", HEARTBEAT_INTERVAL_S)
        self.quiet_s = self.start.get("peer_timeout", 0) + 2 * interval_s + self._extra_s


def wait_for_turn(
    run: Run,
    job: str,
    launch: str = "",
    pause: Pause = time.sleep,
    *,
    can_train: bool = True,
    may_be_cut_off: bool = False,
) -> int:
    """Wait until the latest generation is done with the run, and return the next one's number."""
    heartbeat = _Heartbeat(run, pause, CUT_OFF_PATIENCE_S * may_be_cut_off)
    match rules.turn(job, launch, heartbeat.start) if heartbeat.latest else None:
        case Turn.REFUSE_IF_LIVE:
            _refuse_if_live(run, heartbeat, can_join=not job.startswith(LONE_JOB))
        case Turn.WAIT_WHILE_LIVE:
            _wait_while_live(run, heartbeat, can_train)
        case Turn.ASK_FOR_HAND_OVER:
            _ask_for_hand_over(heartbeat)
    return heartbeat.latest + 1


def begin(run: Run, number: int, record: Record) -> Generation:
    """Claim that generation or a later one, and fill in the era of a `record` that has facts."""
    previous, start = run.generations.last_claim(number - 1)
    copied = max((name.generation for name in run.snapshots.names()), default=0)
    if copied >= number:  # it came without its generation's folder, and must not outrank our own
        number, start = copied + 1, {}
    while True:
        if "facts" in record:
            record["era"] = rules.next_era(number, record["facts"], previous.number, start)
        if generation := run.generations.claim(number, record):
            break
        if run.generations.owner(number) is not None:
            raise Taken(run, run.generations[number].start().get("job"))
        number += 1
    if previous.number and not previous.end():
        with suppress(StorageError):  # its leader may be alive, and looks only at its own folder
            previous.request("hand-over")
    return generation


def check_for_progress(run: Run, current: Generation, job: str) -> None:
    """Restarts are free, so a fault that strikes before every first step would go on for ever."""
    causes = []
    for number in range(current.number - 1, 0, -1):
        generation = run.generations[number]
        start = generation.start()
        end = generation.end() or {"outcome": "interrupted", "cause": VANISHED}
        trained = any(beat.get("steps_taken") for beat in generation.heartbeats())
        if trained or end["outcome"] != "interrupted" or start.get("job") != job:
            return
        if not start.get("in_place"):
            causes.append(end["cause"])
        if len(causes) == MAX_GENERATIONS_WITHOUT_A_STEP:
            raise Error(
                f"{len(causes)} generations in a row ended without a step; "
                f"the last because {causes[0]}"
            )


def _ask_for_hand_over(heartbeat: _Heartbeat) -> None:
    """Our own job's last group may still hold steps that no snapshot has."""
    deadline, asked = time.monotonic() + MAX_HAND_OVER_S, None
    while not heartbeat.end:
        if asked != heartbeat.generation.number:
            asked = heartbeat.generation.number
            heartbeat.generation.request("hand-over")
        if not heartbeat.moves():
            return
        if time.monotonic() > deadline:
            warn(f"generation {asked} is still saving; going on without its last steps")
            return


def _wait_while_live(run: Run, heartbeat: _Heartbeat, can_train: bool) -> None:
    signs = 0
    while not heartbeat.end and heartbeat.moves():
        if can_train and heartbeat.beats and heartbeat.beats[0].get("waiting_for_nodes"):
            return  # it has too few nodes to train
        signs += 1
        if signs == 3:
            warn(f"other nodes of this job are at work on {run}; waiting to hear from them")


def _refuse_if_live(run: Run, heartbeat: _Heartbeat, can_join: bool) -> None:
    if heartbeat.end and heartbeat.end["outcome"] in FINAL_OUTCOMES:
        return
    job = heartbeat.start.get("job")
    warn(f"another job last trained {run}; watching its heartbeat for {heartbeat.quiet_s:g} s")
    if heartbeat.moves() and not heartbeat.end:
        join = "join it with the same --rdzv-id, " if can_join else ""
        raise UserError(
            f"{run} is being trained by another job (id {job}); {join}"
            "end it with `elastic-gpt stop`, or choose another --out"
        )
