"""Train `d4` on two local nodes, kill one and bring it back. It takes about three minutes."""

import tempfile
from pathlib import Path

from elastic_gpt.cli.arguments import Parser
from elastic_gpt.testbed.demo import run_demo
from elastic_gpt.testbed.job import cleaning_up_on_signals

# Less would not leave a node the time to come back.
MIN_MINUTES = 0.5


def main(argv: list[str]) -> int:
    parser = Parser("demo", __doc__)
    parser.add_argument("--text", metavar="FILE", help="default: TinyStories' validation file")
    parser.add_argument("--minutes", type=float, default=2.0, help="of training (default: 2)")
    arguments = parser.parse_args(argv)
    if not arguments.minutes >= MIN_MINUTES:
        parser.error(f"--minutes must be at least {MIN_MINUTES}")
    with cleaning_up_on_signals():
        run_demo(
            Path(tempfile.mkdtemp(prefix="elastic-gpt-demo-")), arguments.text, arguments.minutes
        )
    return 0
