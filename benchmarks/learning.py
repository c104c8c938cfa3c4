"""The time that the dial takes to reach the peer's bits per character, and what earns it.

A time is steps times seconds a step. The steps come from whole runs, which a busy machine cannot
change, and which are kept in OUT/learning-runs.jsonl: delete that file after a change to the code.
The seconds come from short rounds in which all contenders take turns. Starting, compiling and
evaluating are left out on both sides.

Steps are interpolated between a budget that misses the target and one a quarter larger that reaches
it. The manual's two MALLOC variables make glibc keep the peer's freed memory, as the trainer does
by itself. The dial's tuned values were chosen with `d4` on seed 7, in runs of 150 steps. A longer
cooldown, output projections that begin at zero and larger first weights gained nothing.
"""

import argparse
import functools
import math
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import peer, report, rig
from benchmarks.throughput import race
from benchmarks.trials import Recipe, Trials
from benchmarks.workers import Row
from elastic_gpt.data.prepare import prepare
from elastic_gpt.gpt.config import dial

PARTS = ("contest", "tuning", "ablations", "sweep", "timing")
REFERENCE, REFERENCE_STEPS = Recipe("tiny", {"compile": False}, is_peer=True), 800
PEER_RATES, PEER_STEPS = (4e-3, 8e-3, 1.6e-2), 400
DIAL, DIAL_STEPS = Recipe("d4"), 160
# The values that d8 and deeper have in place of those tuned for the shallow depths.
UNTUNED = {name: Recipe("d8").config.flat()[name] for name in dial.TUNED} | {"attention": "fused"}
TUNING_STEPS = [("d4", DIAL_STEPS), ("d4", 600), ("d6", 60)]
ABLATIONS: dict[str, dict[str, Any]] = {
    "as it is": {},
    **{f"with {name} untuned": {name: UNTUNED[name]} for name in dial.TUNED},
    "with twice the batch": {"global_batch": 16},
    "with the default momentum and beta1": {"optimizer.momentum": 0.95, "optimizer.beta1": 0.9},
    "with a tied head": {"model.tied": True},
    "as a gpt": {"model.family": "gpt"},
    "with AdamW at 3e-3": {"optimizer.name": "adamw", "optimizer.lr": 3e-3},
}
SWEEP_STEPS = {"d2": 120, "d4": DIAL_STEPS, "d6": 30}
LADDER = 1.25  # between two budgets that are tried
MAX_RUNGS = 12


def steps_to_reach(target: float, bits: Callable[[int], float], guess: int) -> float:
    """The budget at whose end a run has `target`, interpolated between a miss and a hit.

    Every budget is a run of its own, since the schedule depends on it.
    """
    factor = LADDER if bits(guess) > target else 1 / LADDER
    for rung in range(MAX_RUNGS):
        near, far = (round(guess * factor**power) for power in (rung, rung + 1))
        if (bits(near) > target) != (bits(far) > target):
            return near * (far / near) ** ((bits(near) - target) / (bits(near) - bits(far)))
    raise SystemExit(f"no budget from {guess} to {far} steps ends at {target:.3f} bits a character")


def sweep(bits: Callable[[float], float]) -> dict[float, float]:
    """By multiple of the rule's rate. It widens until the best has a worse one on each side."""
    found = {factor: bits(factor) for factor in (0.5, 1.0, 2.0)}
    while (best := min(found, key=found.__getitem__)) in (min(found), max(found)):
        if abs(math.log2(best)) > MAX_RUNGS:
            break
        further = best * (2 if best > 1 else 0.5)
        found[further] = bits(further)
    return dict(sorted(found.items()))


def reach(trials: Trials, recipe: Recipe, target: float, guess: int, seeds: Sequence[int]) -> Row:
    """For each seed, the bits per character at `guess` steps, and the steps to the target."""
    row: Row = {"budget": guess, "bits": [], "steps": []}
    for seed in seeds:
        bits = functools.partial(trials.bits_per_character, recipe, seed=seed)
        row["bits"].append(bits(guess))
        row["steps"].append(
            steps_to_reach(target, bits, guess) + trials.skipped(recipe, guess, seed)
        )
    return row


def contest(trials: Trials, arguments: argparse.Namespace) -> dict[str, Row]:
    """The target is the reference's mean. The peer is tuned on its first seed."""
    seeds = arguments.peer_seeds or arguments.seeds
    bits = [trials.bits_per_character(REFERENCE, REFERENCE_STEPS, seed) for seed in seeds]
    target = statistics.mean(bits)
    tuned = min(
        (REFERENCE.but({"optimizer.lr": rate}) for rate in arguments.peer_rates),
        key=lambda recipe: trials.bits_per_character(recipe, PEER_STEPS, seeds[0]),
    )
    reference = {"budget": REFERENCE_STEPS, "bits": bits, "steps": [REFERENCE_STEPS]}
    return {
        "the peer, on the reference recipe": reference,
        f"the peer at {tuned.config.optimizer.lr:g}": reach(
            trials, tuned, target, PEER_STEPS, seeds
        ),
        DIAL.preset: reach(trials, DIAL, target, DIAL_STEPS, arguments.seeds),
    }


def tuning(trials: Trials, seeds: Sequence[int]) -> dict[str, Row]:
    rows = {}
    for preset, steps in TUNING_STEPS:
        for name, options in ("tuned", {}), ("untuned", UNTUNED):
            bits = [trials.bits_per_character(Recipe(preset, options), steps, s) for s in seeds]
            rows[f"{preset} for {steps} steps, {name}"] = {"budget": steps, "bits": bits}
    return rows


def ablations(trials: Trials, seed: int) -> dict[str, Row]:
    """Each sees as many tokens as the dial does."""
    rows = {}
    for name, options in ABLATIONS.items():
        recipe = DIAL.but(options)
        steps = DIAL_STEPS * DIAL.config.tokens_per_step // recipe.config.tokens_per_step
        bits = trials.bits_per_character(recipe, steps, seed)
        rows[f"{DIAL.preset} {name}"] = {"budget": steps, "bits": [bits]}
    return rows


def sweep_depth(trials: Trials, preset: str, seed: int) -> dict[float, float]:
    rate = Recipe(preset).config.optimizer.lr

    def bits(factor: float) -> float:
        recipe = Recipe(preset, {"optimizer.lr": factor * rate})
        return trials.bits_per_character(recipe, SWEEP_STEPS[preset], seed)

    return sweep(bits)


def recipe_speed(options: Row, seconds: float) -> Row:
    recipe = Recipe(**options)
    speed = peer.peer_speed if recipe.is_peer else rig.our_speed
    return speed(recipe.preset, dict(recipe.options), seconds)


def seconds_a_step(arguments: argparse.Namespace, env: dict[str, str]) -> dict[str, float]:
    """The dial gets no flag. The peer may compile."""
    recipes = {DIAL.preset: DIAL, "the peer, eager": REFERENCE}
    if arguments.compile:
        recipes["the peer, compiled"] = REFERENCE.but({"compile": True})
    contenders = {name: (recipe_speed, recipe._asdict()) for name, recipe in recipes.items()}
    rows = race(contenders, arguments, workers=1, env=env)
    for name, row in rows.items():
        if "failure" in row:
            raise SystemExit(f"{name}: {row['failure']}")
    return {name: row["step_s"] for name, row in rows.items()}


def print_rows(rows: dict[str, Row], step_s: dict[str, float]) -> None:
    """The first two rows are the peer's, in its faster form. Times are of the median seed."""
    peer_s = min((s for name, s in step_s.items() if name != DIAL.preset), default=0)
    seconds = {
        name: statistics.median(row["steps"]) * step_s.get(name, peer_s)
        for name, row in rows.items()
        if step_s and "steps" in row
    }
    table = []
    for name, row in rows.items():
        cells = [name, row["budget"], ", ".join(f"{bits:.3f}" for bits in row["bits"])]
        cells.append(", ".join(f"{steps:.0f}" for steps in row.get("steps", [])))
        if name in seconds:
            ratios = (f"{seconds[name] / theirs:.2f}" for theirs in [*seconds.values()][:2])
            cells += [f"{seconds[name]:.0f}", *ratios]
        table.append(cells)
    header = ["", "steps", "bits per character", "steps to the target", "seconds"]
    report.print_table("Time to a loss", [*header, "of the peer's", "of the tuned peer's"], table)


def print_sweeps(sweeps: dict[str, dict[float, float]]) -> None:
    factors = sorted({factor for found in sweeps.values() for factor in found})
    report.print_table(
        "Bits per character at multiples of the rule's learning rate",
        ["", "steps", *(f"{factor:g}" for factor in factors)],
        [
            [preset, SWEEP_STEPS[preset], *(f"{bits[f]:.3f}" if f in bits else "" for f in factors)]
            for preset, bits in sweeps.items()
        ],
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", required=True, help="training text")
    add("--valid", required=True, help="held-out text")
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    add("--seeds", nargs="+", type=int, default=[0, 1, 2], help="ablations and sweeps: the first")
    add("--peer-seeds", nargs="+", type=int, help="default: --seeds")
    add("--peer-rates", nargs="+", type=float, default=PEER_RATES, help="to tune the peer among")
    add("--threads", type=int, help="default: every core")
    add("--seconds", type=float, default=4, help="of timed steps in each round")
    add("--rounds", type=int, default=3, help="new processes for each contender")
    add("--compile", action=argparse.BooleanOptionalAction, default=True, help="the peer")
    add("--out", type=Path, default=report.RESULTS)
    arguments = parser.parse_args(argv)
    env = {"OMP_NUM_THREADS": str(arguments.threads)} if arguments.threads else {}
    hardware, parts, seed = report.hardware(), arguments.only, arguments.seeds[0]
    report.print_hardware(hardware)
    with tempfile.TemporaryDirectory() as scratch:
        prepare([arguments.text], data := f"{scratch}/data", valid=[arguments.valid])
        trials = Trials(data, arguments.out / "learning-runs.jsonl", env)
        rows = contest(trials, arguments) if "contest" in parts else {}
        rows |= tuning(trials, arguments.seeds) if "tuning" in parts else {}
        rows |= ablations(trials, seed) if "ablations" in parts else {}
        sweeps = {d: sweep_depth(trials, d, seed) for d in SWEEP_STEPS if "sweep" in parts}
    step_s = seconds_a_step(arguments, env) if "timing" in parts else {}
    if rows:
        print_rows(rows, step_s)
    if sweeps:
        print_sweeps(sweeps)
    results = {"hardware": hardware, "rows": rows, "step_s": step_s, "sweeps": sweeps}
    report.write_json(arguments.out, "learning", results)


if __name__ == "__main__":
    main()
