"""Show how a run is doing, from any machine that can read its folder."""

import dataclasses
import json
from datetime import timedelta

from elastic_gpt.cli.arguments import Parser
from elastic_gpt.run.folder import Run
from elastic_gpt.run.status import Status, read_status


def main(argv: list[str]) -> int:
    parser = Parser("status", __doc__)
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args(argv)
    status = read_status(Run.open(arguments.run))
    print(json.dumps(dataclasses.asdict(status)) if arguments.json else _text(status))
    return 0


def _text(status: Status) -> str:
    rows = {
        "state": status.state + (f" ({status.cause})" if status.cause else ""),
        "step": status.step,
        "loss": status.loss and f"{status.loss:.4f}",
        "held-out loss": status.held_out_loss and f"{status.held_out_loss:.4f}",
        "tokens/s": status.tokens_per_s and f"{status.tokens_per_s:,.0f}",
        "time left": status.seconds_left and timedelta(seconds=round(status.seconds_left)),
        "generation": status.generation,
        "workers": f"{status.world_size} ({', '.join(dict.fromkeys(status.members))})",
        "snapshot": status.snapshot_age_s
        and f"step {status.snapshot_step}, {timedelta(seconds=round(status.snapshot_age_s))} ago",
    }
    return "\n".join(f"{name:<14}{value}" for name, value in rows.items() if value is not None)
