"""How a run is doing, from its folder alone."""

import time
from dataclasses import dataclass, field
from typing import Literal

from elastic_gpt.options import BUDGET_UNITS, Budget
from elastic_gpt.report import islands
from elastic_gpt.run.folder import Run
from elastic_gpt.run.generations import FINAL_OUTCOMES, VANISHED, Record
from elastic_gpt.run.launches import Launches
from elastic_gpt.run.pulse import Pulse

# A generation has a heartbeat, or only nodes that wait to begin one have, or nothing has.
Life = Literal["training", "waiting", "silent"]
RunState = Literal["running", "stopped", "finished", "failed", "lost"]


@dataclass(frozen=True)
class Status:
    state: RunState
    cause: str | None  # why the latest generation ended, if it has
    step: int
    generation: int
    world_size: int
    members: list[str]
    loss: float | None
    held_out_loss: float | None
    tokens_per_s: float | None
    seconds_left: float | None
    snapshot_step: int | None
    snapshot_age_s: float | None
    weights_sha256: str | None
    mfu: float | None = None  # model FLOPs utilisation, on GPUs that are known
    waiting_for_nodes: bool = False
    dropped_lines: int = 0  # of the leader's log
    budget: str | None = None  # as in "1,000 steps"
    learning_rate: float | None = None
    blow_up: Record | None = None  # `after_step`, and the loss that it went `from` and `to`
    # While it runs: each `node`, its `tokens_per_s` while it works, its `share` and its `waiting`.
    nodes: list[Record] = field(default_factory=list)
    lost_since: float | None = None  # its last sign of life, by the clock of the worker that led
    best_held_out: Record | None = None  # its `step` and its `loss`
    skipped_batches: int = 0
    samples_per_s: float | None = None  # of a script, in place of tokens
    logged: Record = field(default_factory=dict)  # the latest of each value that a script logs
    spares: dict[str, str] = field(default_factory=dict)  # nodes that would slow it, and why
    islands: list[Record] = field(default_factory=list)  # each one's row in `status`


def watch_for_life(run: Run) -> Life:
    """Takes up to one heartbeat if the run trains, and several if it does not."""
    pulse, launches = Pulse(run, extra_s=run.generations.heartbeat_interval_s), Launches(run)
    while not _is_done(pulse.end) and (
        (nodes := launches.beats()) or (pulse.start and not pulse.end)
    ):
        if not pulse.moves():
            is_new = (beat != nodes.get(name) for name, beat in launches.beats().items())
            return "waiting" if any(is_new) else "silent"
        if not pulse.end:
            return "training"
    return "silent"


def read_status(run: Run, life: Life | None = None) -> Status:
    """Without `life`, a generation that has recorded no end is taken to be training."""
    now = time.time()
    generation = run.generations[run.generations.latest_number()]
    start, beats, end = generation.start(), generation.heartbeats(), generation.end()
    beat, listed = islands.furthest(beats), islands.read_islands(beats)
    members = islands.members(listed) or start.get("members", [])
    snapshot = next(run.snapshots.committed(run.resumable()), None)
    snapshot_step = snapshot.name.step if snapshot else None
    progress = snapshot.progress if snapshot else {}
    life = life or ("training" if start and not end else "silent")
    state, cause = _state(start, end, life), end["cause"] if end else None
    running = state == "running" and life == "training"
    steps = ((end or {}).get("step"), beat.get("step"), start.get("step"), snapshot_step, 0)
    step = next(step for step in steps if step is not None)
    last_sign = max(record.get("time", 0) for record in (start, beat, end or {}))
    # The figures of a group died with its workers. Islands replay their rounds.
    if state == "lost" and step != (snapshot_step or 0) and not listed:
        cause, step = f"{cause or VANISHED} at step {step:,}", snapshot_step or 0
        beat = {"budget": beat.get("budget")}
    latest = (progress if snapshot_step == step else {}) | beat  # a rollback has no heartbeat
    best = beat.get("best_held_out") or progress.get("best_held_out")
    return Status(
        state=state,
        cause=cause or (VANISHED if state == "lost" else None),
        step=step,
        generation=generation.number,
        world_size=len(members),
        members=members,
        loss=latest.get("loss"),
        held_out_loss=beat.get("held_out_loss"),
        tokens_per_s=beat.get("tokens_per_s") if running else None,
        seconds_left=beat.get("seconds_left") if running else None,
        snapshot_step=snapshot_step,
        snapshot_age_s=max(0.0, now - snapshot.manifest["written"]) if snapshot else None,
        weights_sha256=snapshot.weights_sha256 if snapshot else None,
        mfu=beat.get("mfu") if running else None,
        waiting_for_nodes=state == "running" and beat.get("waiting_for_nodes", not running),
        dropped_lines=beat.get("dropped_lines", 0),
        budget=_budget(start, beat, progress),
        learning_rate=beat.get("learning_rate"),
        blow_up=latest.get("blow_up"),
        spares=beat.get("spares", {}) if running else {},
        nodes=beat.get("nodes", []) if running else [],
        lost_since=last_sign if state == "lost" else None,
        best_held_out=best and {"step": best["step"], "loss": best["loss"]},
        samples_per_s=beat.get("samples_per_s") if running else None,
        logged=beat.get("logged", {}),
        skipped_batches=beat.get("skipped_batches") or _skipped(run, progress),
        islands=listed,
    )


def _skipped(run: Run, progress: Record) -> int:
    if "position" not in progress:
        return 0
    return max(
        0, progress["position"] // run.description.options["global_batch"] - progress["step"]
    )


def _is_done(end: Record | None) -> bool:
    """A failure is not the last word, since `launch` may have restarts left."""
    return end is not None and end["outcome"] in ("finished", "stopped")


def _state(start: Record, end: Record | None, life: Life) -> RunState:
    if life != "silent" and not _is_done(end):
        return "running"
    if end and end["outcome"] in FINAL_OUTCOMES:
        return end["outcome"]
    is_signalled = end and end["outcome"] == "signalled"
    return "lost" if start.get("members") and not is_signalled else "stopped"


def _budget(start: Record, beat: Record, progress: Record) -> str | None:
    """Options that name no budget leave the run the one that it has."""
    options = start.get("options", {})
    asked = (Budget(unit, options[unit]) for unit in BUDGET_UNITS if options.get(unit))
    saved = (plan["budget"] for plan in progress.get("plans", [])[-1:])
    budget = beat.get("budget") or next(asked, None) or next(saved, None)
    return str(Budget(**budget) if isinstance(budget, dict) else budget) if budget else None
