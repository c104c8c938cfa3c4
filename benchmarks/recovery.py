"""What each fault costs us, torchft and a textbook worker, on two CPU nodes of one core each.

A fault strikes at a random point of a step, so a pause includes the part of a step that it wasted.
Ours run with every default. torchft has the lighthouse flags of its README, and sums gradients
through its `Manager`, because its `DistributedDataParallel` fails an assertion when a peer is lost.
With `--config base --storage-mb-per-s 25`, a snapshot is always being written.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import report
from benchmarks.set_ups import SET_UPS, add_job_flags, prepare_data, running
from benchmarks.workers import Row
from elastic_gpt.testbed.hosts import namespaces_allowed
from elastic_gpt.testbed.job import JobEnded, LocalJob, Step, cleaning_up_on_signals
from elastic_gpt.testbed.nodes import Node
from elastic_gpt.waiting import WaitTimeout

# A node is brought back after each loss, so the joins come by themselves.
FAULTS = ("terminate", "kill", "freeze", "cut", "restart-etcd")
EVENTS = ("kill", "terminate", "freeze", "cut", "join", "thaw", "mend", "restart-etcd")
SLOW_JOIN = "slow-join"


def one_job(
    name: str, faults: list[str], arguments: argparse.Namespace, data: str, result: Row
) -> None:
    """Apply faults from the list until it is empty or one of them ends the job."""
    with running(name, arguments, data, on_hosts="cut" in faults) as (job, saboteur):
        job.wait_for_steps(2, arguments.calm)
        while faults:
            fault, last = faults.pop(0), None
            try:
                for recovery in saboteur.apply(fault):
                    last = recovery.event
                    row = {"event": last, "time": recovery.time, "pause_s": recovery.pause_s}
                    result["rows"].append(row | {"steps_redone": recovery.steps_redone})
                    job.wait_for_steps(recovery.nodes, arguments.calm)
            except (JobEnded, WaitTimeout) as error:
                why = "the job ends" if isinstance(error, JobEnded) else "still hung"
                event = {"freeze": "thaw", "cut": "mend"}.get(fault) if last == fault else fault
                result["rows"].append({"event": event, "failure": why, "time": time.time()})
                faults[:] = [other for other in faults if other != fault]
                break
        result["jobs"].append([(step.time, step.step) for step in job.steps])


def slow_joins(name: str, arguments: argparse.Namespace, data: str, result: Row) -> None:
    """One node trains, and the other comes again and again over a slow link."""
    with running(name, arguments, data, on_hosts=True) as (job, _saboteur):
        newcomer = next(node for node in job.nodes if node is not job.leader())
        assert newcomer.host
        try:
            for _ in range(arguments.repeats):
                newcomer.kill()
                newcomer.host.shape(arguments.link)
                row = {"event": SLOW_JOIN, "time": time.time(), "steps_redone": 0}
                result["rows"].append(row | slow_join(job, newcomer, name == "torchft"))
        except (JobEnded, WaitTimeout):
            result["rows"].append({"event": SLOW_JOIN, "failure": "hung", "time": time.time()})
        result["jobs"].append([(step.time, step.step) for step in job.steps])


def slow_join(job: LocalJob, newcomer: Node, batch_grows: bool) -> Row:
    job.wait_for_steps(1, count=5)
    first, said = len(job.steps) - 4, len(newcomer.output())
    newcomer.start()
    job.wait_for(
        lambda: job.steps[-1].world == 2 or "is a spare" in newcomer.output()[said:], "its turn"
    )
    turn = len(job.steps)
    job.wait_for(lambda: len(job.steps) >= turn + 5, "further steps")
    return compare(job.steps[first:], batch_grows)


def compare(steps: list[Step], batch_grows: bool) -> Row:
    """The longest gap less a step from before, and the speed at the end against that before."""
    gaps = [later.time - earlier.time for earlier, later in itertools.pairwise(steps)]
    before_s, after_s = statistics.median(gaps[:3]), statistics.median(gaps[-3:])
    speed = before_s / after_s * (steps[-1].world if batch_grows else 1)
    return {"pause_s": max(gaps) - before_s, "speed": speed}


def cell(rows: list[Row]) -> str:
    """The median pause, its range, and the most steps that were redone."""
    if not rows or any("failure" in row for row in rows):
        return next((row["failure"] for row in rows if "failure" in row), "")
    pauses, redone = sorted(row["pause_s"] for row in rows), max(r["steps_redone"] for r in rows)
    spread = f" ({pauses[0]:.2f} to {pauses[-1]:.2f}, {len(rows)} times)" * (len(rows) > 1)
    text = f"{statistics.median(pauses):.2f}{spread}"
    if "speed" in rows[0]:
        text += f", then {statistics.median(row['speed'] for row in rows):.2f} of the speed"
    return text + f", up to {redone} steps redone" * bool(redone)


def plot(results: dict[str, Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 2.3 * len(results) + 0.6), layout="constrained")
    panels = figure.subplots(len(results), sharex=True, sharey=True, squeeze=False)[:, 0]
    for axes, (name, result) in zip(panels, results.items(), strict=True):
        zero = result["jobs"][0][0][0]
        for steps in result["jobs"]:
            axes.step([t - zero for t, _ in steps], [n for _, n in steps], "C0", where="post")
        for row in result["rows"]:
            colour = "C3" if "failure" in row else "0.45"
            label = row["event"] + (f": {row['failure']}" if "failure" in row else "")
            axes.axvline(row["time"] - zero, color=colour, linewidth=0.6)
            style = {"rotation": 90, "ha": "right", "va": "top", "size": 7, "color": colour}
            axes.text(
                row["time"] - zero, 0.98, label, transform=axes.get_xaxis_transform(), **style
            )
        axes.set_ylabel("step")
        axes.set_title(SET_UPS[name].title, loc="left")
    panels[-1].set(xlabel="seconds", ylim=(0, 1.3 * panels[-1].get_ylim()[1]))  # room for labels
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
    print(f"wrote {path}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_job_flags(parser)
    parser.add_argument("--set-ups", nargs="+", choices=SET_UPS)
    parser.add_argument("--faults", nargs="+", choices=(*FAULTS, SLOW_JOIN), default=FAULTS)
    parser.add_argument("--repeats", type=int, default=5, help="of each fault but etcd's outage")
    parser.add_argument("--link", default="25mbit", help=f"of {SLOW_JOIN}, in tc's notation")
    parser.add_argument("--calm", type=int, default=12, help="steps between faults")
    parser.add_argument("--out", type=Path, default=report.RESULTS)
    arguments = parser.parse_args(argv)
    found = report.hardware() | {"kind": "CPU"}
    report.print_hardware(found)
    names = arguments.set_ups or [n for n in SET_UPS if n != "torchft" or arguments.torchft]
    faults = [
        fault
        for fault in arguments.faults
        if fault not in ("cut", SLOW_JOIN) or namespaces_allowed()
    ]
    results: dict[str, Row] = {name: {"rows": [], "jobs": []} for name in names}
    with cleaning_up_on_signals(), tempfile.TemporaryDirectory() as scratch:
        data = prepare_data(Path(scratch))
        for name, result in results.items():
            remaining = [
                f for f in faults if f not in ("restart-etcd", SLOW_JOIN)
            ] * arguments.repeats
            remaining += ["join"] * (remaining[-1:] in (["kill"], ["terminate"]))
            remaining += ["restart-etcd"] * ("restart-etcd" in faults and name != "torchft")
            while remaining:
                one_job(name, remaining, arguments, data, result)
            if SLOW_JOIN in faults:
                slow_joins(name, arguments, data, result)
    table = [
        [
            event,
            *(cell([r for r in own["rows"] if r["event"] == event]) for own in results.values()),
        ]
        for event in (*EVENTS, SLOW_JOIN)
    ]
    title = f"The pause beyond one step in seconds, `{arguments.config}`"
    report.print_table(title, ["event", *names], [row for row in table if any(row[1:])])
    report.write_json(arguments.out, "recovery", {"hardware": found, **results})
    title = f"The {arguments.config} preset on two CPU nodes, through the same faults"
    plot(results, title, arguments.out / "recovery.png")


if __name__ == "__main__":
    main()
