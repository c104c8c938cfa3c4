"""Show how a run is doing, from any machine that can read its folder."""

import argparse
import json
import math
import sys
import time
from pathlib import Path

from elastic_gpt.cli.arguments import Parser
from elastic_gpt.errors import StorageError, UserError, warn
from elastic_gpt.run.folder import Run
from elastic_gpt.run.overview import RESTART_COLUMNS, Overview
from elastic_gpt.run.page import render_page
from elastic_gpt.run.status import read_status
from elastic_gpt.run.timeline import TimelineReader
from elastic_gpt.storage import Folder

_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def main(argv: list[str]) -> int:
    options = _parse(argv)
    run = Run.open(options.run)
    timeline = TimelineReader(run)
    while True:
        try:
            overview = Overview(read_status(run), timeline.read(), options.price)
            _show(run, overview, options)
            if not options.watch or _is_over(overview):
                return 0
        except StorageError as error:
            if not options.watch:
                raise
            warn(str(error))
        time.sleep(options.interval)


def non_negative(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number, 0 or more, not {text!r}")


def printable(text: str) -> str:
    """A run's texts come from other machines, and must not steer this one's terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser("status", __doc__)
    add = parser.add_argument
    add("run", metavar="RUN")
    add("--json", action="store_true", help="print one JSON object; with --watch, one a line")
    add("--watch", action="store_true", help="follow the run until it finishes, stops or fails")
    add("--interval", type=non_negative, default=2, metavar="SECONDS", help="default: 2")
    add("--price", type=non_negative, help="of one worker (one GPU) for an hour, to show the cost")
    add("--html", type=Path, metavar="FILE", help="also write a page with charts and samples")
    return parser.parse_args(argv)


def _is_over(overview: Overview) -> bool:
    """A run that has only fallen silent may be between two generations."""
    spans = overview.timeline.spans
    return overview.status.state != "running" and bool(spans) and spans[-1].is_final


def _show(run: Run, overview: Overview, options: argparse.Namespace) -> None:
    if options.html:
        refresh_s = max(5, options.interval) if options.watch and not _is_over(overview) else None
        _write(options.html, render_page(run, overview, refresh_s))
    if options.json:
        print(json.dumps(overview.fields()), flush=True)
    elif options.watch and sys.stdout.isatty():
        print(_CLEAR_SCREEN + _text(overview), flush=True)
    else:
        print(_text(overview) + "\n" * options.watch, flush=True)


def _write(path: Path, page: str) -> None:
    try:
        Folder(path.parent).publish(path.name, page.encode(errors="replace"), durable=False)
    except StorageError as error:
        raise UserError(f"{error}; give --html a file that can be written") from None


def _text(overview: Overview) -> str:
    lines = [f"{name:<15}{value}" for name, value in overview.rows().items()]
    if restarts := overview.restart_rows():
        table = [RESTART_COLUMNS, *restarts]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]
    return "\n".join(map(printable, lines))
