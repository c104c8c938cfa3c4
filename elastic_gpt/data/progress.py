"""How long work says where it stands."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

Progress = Callable[[str, int, int], None]  # what is being done, bytes done, bytes in all

LINE_EVERY_S = 10


def no_progress(task: str, done: int, total: int) -> None:
    pass


@contextlib.contextmanager
def shown_progress() -> Iterator[Progress]:
    """Progress on standard error: bars on a terminal, and elsewhere a line now and then."""
    if not sys.stderr.isatty():
        yield _lines()
        return
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bars:
        bar = bars.add_task("", visible=False)

        def update(task: str, done: int, total: int) -> None:
            if bars.tasks[0].description != task:
                bars.reset(bar, description=task, completed=done, visible=True)
            bars.update(bar, completed=done, total=max(done, total))

        yield update


def _lines() -> Progress:
    due = time.monotonic() + LINE_EVERY_S

    def update(task: str, done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + LINE_EVERY_S
            print(
                f"{task}: {done / 1e6:,.0f} of {total / 1e6:,.0f} MB", file=sys.stderr, flush=True
            )

    return update
