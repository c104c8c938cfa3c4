"""Ask a run to save and stop, and wait until it has. The training command resumes it."""

import time

from elastic_gpt.cli.arguments import Parser
from elastic_gpt.errors import Error
from elastic_gpt.run.folder import Run
from elastic_gpt.run.status import read_status


def main(argv: list[str]) -> int:
    parser = Parser("stop", __doc__)
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--timeout", type=float, default=600, help="seconds to wait (default: 600)")
    arguments = parser.parse_args(argv)
    run = Run.open(arguments.run)
    deadline = time.monotonic() + arguments.timeout
    asked = None
    while (status := read_status(run)).state == "running":
        if status.generation != asked:  # the job may regroup before it sees the request
            asked = status.generation
            run.generations[asked].request("stop")
        if time.monotonic() > deadline:
            raise Error(f"{run} has been asked to stop, but is still running at step {status.step}")
        time.sleep(0.5)
    saved = "no snapshot" if status.snapshot_step is None else f"step {status.snapshot_step} saved"
    print(f"{status.state} at step {status.step}, with {saved}")
    return 0
