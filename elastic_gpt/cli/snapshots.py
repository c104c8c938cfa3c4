"""List a run's snapshots, newest first; verify them; or roll back to one."""

from datetime import datetime

from elastic_gpt.cli.arguments import Parser, positive_int
from elastic_gpt.run.folder import Run
from elastic_gpt.run.rollback import roll_back
from elastic_gpt.run.snapshots import Damaged, SnapshotName


def main(argv: list[str]) -> int:
    parser = Parser("snapshots", __doc__)
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--verify", action="store_true", help="read every byte; exit 1 on damage")
    parser.add_argument(
        "--rollback", metavar="STEP", type=positive_int, help="resume from this step next time"
    )
    arguments = parser.parse_args(argv)
    run = Run.open(arguments.run)
    if arguments.rollback:
        roll_back(run, arguments.rollback)
        print(f"rolled back: training will resume from step {arguments.rollback}")
    names = run.snapshots.names()
    if not names:
        print(f"{run} has no snapshots yet")
    damaged = False
    for name in names:
        try:
            condition = _describe(run, name, arguments.verify)
        except Damaged as error:
            condition, damaged = f"DAMAGED: {error}", True
        print(f"{name}  step {name.step:<7} {condition}", flush=True)
    return int(damaged and arguments.verify)


def _describe(run: Run, name: SnapshotName, verify: bool) -> str:
    snapshot = run.snapshots.open(name)
    if snapshot and verify:
        try:
            snapshot.verify()
        except Damaged:
            if snapshot := run.snapshots.open(name):  # or else it was pruned as we read
                raise
    if snapshot is None:
        return "incomplete"
    written = datetime.fromtimestamp(snapshot.manifest["written"]).strftime("%Y-%m-%d %H:%M:%S")
    return (
        f"{snapshot.size_bytes / 1e6:,.1f} MB  {written}  {'verified' if verify else 'committed'}"
    )
