"""What shares by speed gain on unequal nodes, and what they cost on equal ones. Linux, two cores.

Each of two real nodes has a core. The slow one shares its core with two busy loops, which leaves it
a third. In one job the fast node trains alone, the slow one joins, and then the fast one is killed.
Those three figures lie a minute apart, so a second measurement lets them take turns.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import report, rig, set_ups
from benchmarks.workers import Row, measure
from elastic_gpt.distributed.world import World
from elastic_gpt.engine.shares import Shares
from elastic_gpt.engine.step import Stepper
from elastic_gpt.report.status import read_status
from elastic_gpt.run.folder import Run
from elastic_gpt.testbed.etcd import Etcd
from elastic_gpt.testbed.job import TRAINER, LocalJob, Step, elastic_flags

SETTLING_STEPS = 40  # after the join, in which the shares are chosen and then adjusted once
STEPS = 20


@contextlib.contextmanager
def on_core(index: int) -> Iterator[None]:
    """For the processes that are started inside."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {sorted(cores)[index]})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def steps_per_s(job: LocalJob, world: int, skipped: int, count: int) -> float:
    """Of the next group with so many workers, after its first steps."""
    job.wait_for_steps(world, 1)
    earlier = max(i for i, step in enumerate(job.steps) if step.world != world)
    job.wait_for(lambda: len(job.steps) > earlier + skipped + count, f"steps on {world} workers")
    return rate(job.steps[earlier + skipped :][: count + 1])


def rate(steps: list[Step]) -> float:
    return (len(steps) - 1) / (steps[-1].time - steps[0].time)


def throttle(stack: contextlib.ExitStack) -> None:
    """Take two thirds of the second core."""
    with on_core(1):
        for _ in range(2):
            loop = [sys.executable, "-c", "while True: pass"]
            stack.callback(stack.enter_context(subprocess.Popen(loop, start_new_session=True)).kill)


def unequal_nodes(preset: str, global_batch: int, data: str, shares: str) -> Row:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        etcd = stack.enter_context(Etcd(folder / "etcd"))
        flags = [f"--data={data}", f"--out={folder}/run", f"--config={preset}", "--device=cpu"]
        flags += ["--steps=1000000", "--log-every=1", "--eval-every=0", f"--shares={shares}"]
        flags += [f"--global-batch={global_batch}"]
        launch = elastic_flags("etcd3", etcd.endpoint, "1:2")
        job = stack.enter_context(LocalJob(folder, launch, [*TRAINER, *flags]))
        with on_core(0):
            fast = job.add_node(env={"OMP_NUM_THREADS": "1"})
        throttle(stack)
        job.wait_for_steps(1, STEPS)
        with on_core(1):
            job.add_node(env={"OMP_NUM_THREADS": "1"})
        job.wait_for_steps(2, 1)
        row = {"fast": rate([step for step in job.steps if step.world == 1][-STEPS - 1 :])}
        row["both"] = steps_per_s(job, 2, SETTLING_STEPS, STEPS)
        nodes = read_status(Run(f"{folder}/run")).nodes
        fast.kill()
        row["slow"] = steps_per_s(job, 1, 1, STEPS // 4)
        ratio, gain = row["both"] / (row["fast"] + row["slow"]), row["both"] / row["fast"]
        return row | {"ratio": ratio, "gain": gain, "nodes": nodes}


def unequal_in_turns(preset: str, global_batch: int, shares: str) -> Row:
    """Before each timed step of the pair, both workers train a model of their own, side by side."""
    os.setsid()  # as under torchrun; Linux may divide a core among sessions
    core = sorted(os.sched_getaffinity(0))[int(os.environ["RANK"])]
    os.sched_setaffinity(0, {core})
    config, device, world = rig.set_up(preset, {"global_batch": global_batch, "shares": shares})
    alone = rig.build(config, device, World())[1]
    state, first = rig.build(config, device, World())
    first.train_step()  # as before a join
    together = rig.build_stepper(state, state.layout.reducer(world))

    def speeds(stepper: Stepper, steps: int) -> list[float]:
        world.barrier()
        began = time.perf_counter()
        for _ in range(steps):
            stepper.train_step()
        return world.all_gather_json(steps / (time.perf_counter() - began))

    alone.train_step()
    speeds(together, SETTLING_STEPS)
    steps = 1 if world.rank else 3
    turns = [(speeds(alone, steps), min(speeds(together, 1))) for _ in range(STEPS)]
    ratios = [both / sum(apart) for apart, both in turns]
    return {
        "ratio": statistics.fmean(ratios),
        "error": statistics.stdev(ratios) / STEPS**0.5,
        "gain": statistics.fmean(both / apart[0] for apart, both in turns),
    }


def equal_nodes(preset: str, pairs: int) -> Row:
    """The two settings take turns, step by step on one state, so that drift meets both alike."""
    config, device, world = rig.set_up(preset, {})
    _, stepper = rig.build(config, device, world)
    shares = {True: stepper.shares, False: Shares(world.size, config.global_batch, 1, False)}
    seconds: dict[bool, list[float]] = {True: [], False: []}
    uneven_steps = 0
    for follows in itertools.islice(itertools.cycle([True, False, False, True]), 2 * pairs + 4):
        stepper.shares, began = shares[follows], time.perf_counter()
        stepper.train_step()
        seconds[follows].append(time.perf_counter() - began)
        uneven_steps += not stepper.shares.is_even
    ratios = [b / a for a, b in zip(seconds[True][2:], seconds[False][2:], strict=True)]
    return {
        "ratio": sum(seconds[False][2:]) / sum(seconds[True][2:]),
        "error": statistics.stdev(ratios) / len(ratios) ** 0.5,
        "uneven_steps": uneven_steps,
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--config", default="tiny")
    add("--global-batch", type=int, default=16, help="of the unequal nodes")
    add("--shares", nargs="+", choices=["speed", "even"], default=["speed", "even"])
    add("--rounds", type=int, default=3, help="of the real job; 0 for none")
    add("--pairs", type=int, default=100, help="of steps on the equal nodes; 0 for none")
    add("--out", type=Path, default=report.RESULTS)
    arguments = parser.parse_args(argv)
    report.print_hardware(found := report.hardware())
    rounds: dict[str, list[Row]] = {shares: [] for shares in arguments.shares}
    with tempfile.TemporaryDirectory() as folder:
        data = set_ups.prepare_data(Path(folder))
        for _, shares in itertools.product(range(arguments.rounds), rounds):
            rounds[shares].append(
                unequal_nodes(arguments.config, arguments.global_batch, data, shares)
            )
    report.print_table(
        "Steps a second, as medians of the rounds",
        ["--shares", "fast alone", "slow alone", "both", "of their sum", "of the fast one's"],
        [
            [
                shares,
                *(f"{statistics.median(r[k] for r in rows):.2f}" for k in ("fast", "slow", "both")),
                f"{statistics.median(row['ratio'] for row in rows):.0%}",
                ", ".join(f"{row['gain']:.2f}" for row in rows),
            ]
            for shares, rows in rounds.items()
            if rows
        ],
    )
    turns = {}
    with contextlib.ExitStack() as stack:
        throttle(stack)
        for shares in arguments.shares:
            options = {"preset": arguments.config, "global_batch": arguments.global_batch}
            turns[shares] = row = measure(unequal_in_turns, 2, shares=shares, **options)
            figure = row.get("failure") or (
                f"{row['ratio']:.1%} ± {row['error']:.1%} of their sum, and {row['gain']:.2f} "
                "times the fast one alone"
            )
            print(f"\nIn turns, with --shares {shares}: {figure}.")
    equal = {}
    if arguments.pairs:
        equal = measure(equal_nodes, 2, preset=arguments.config, pairs=arguments.pairs)
        print(
            equal.get("failure")
            or f"\nEqual workers make {equal['ratio']:.1%} ± {equal['error']:.1%} of the speed of "
            f"--shares even; {equal['uneven_steps']} of {arguments.pairs} steps were not even."
        )
    report.write_json(
        arguments.out, "unequal", {"hardware": found, **rounds, "turns": turns, "equal": equal}
    )


if __name__ == "__main__":
    main()
