"""Events as a Weights & Biases run: one run for all generations, and never in training's way."""

import contextlib
import importlib.util
import os
import threading
from collections import deque
from typing import Any

from elastic_gpt import deadlines
from elastic_gpt.errors import UserError, warn
from elastic_gpt.machine import cache_folder
from elastic_gpt.run.folder import Run
from elastic_gpt.run.generations import Record
from elastic_gpt.storage import first_line, last_name

MAX_PENDING_EVENTS = 20_000


def require_wandb() -> None:
    if importlib.util.find_spec("wandb") is None:
        raise UserError(
            "--wandb needs the wandb extra: run `pip install '.[wandb]'` in elastic-gpt's folder"
        )


class Tracker:
    """Only its own thread touches wandb. After a failure it warns once and drops what follows."""

    def __init__(self, run: Run, project: str) -> None:
        self._run, self._project = run, project
        self._pending: deque[Record] = deque(maxlen=MAX_PENDING_EVENTS)
        self._wake = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._track, name="tracker", daemon=True)
        with contextlib.suppress(RuntimeError):  # the system has no thread to spare
            self._thread.start()

    def write(self, events: list[Record]) -> None:
        self._pending.extend(events)
        self._wake.set()

    def close(self, wait: bool = True) -> None:
        self._closed = True
        self._wake.set()
        if wait and self._thread.is_alive():
            self._thread.join(deadlines.CLOSE_TRACKER_S)

    def _track(self) -> None:
        try:
            tracked = self._open()
            failed = self._forward(tracked)
            tracked.finish(exit_code=int(failed))
        except BaseException as error:  # wandb raises SystemExit and KeyboardInterrupt too
            cause = first_line(error)
            warn(f"Weights & Biases is off while this worker leads, training goes on: {cause}")

    def _open(self) -> Any:
        import wandb

        description = self._run.description
        tracked = wandb.init(
            project=self._project,
            id=description.run_id,
            resume="allow",
            name=os.environ.get("WANDB_NAME") or last_name(str(self._run)),
            dir=os.environ.get("WANDB_DIR") or cache_folder(),
            settings=wandb.Settings(
                console="off",
                quiet=True,
                login_timeout=1,  # nobody is there to answer a prompt
                x_disable_meta=True,  # it holds the command line, whose URLs may hold credentials
                disable_git=True,
            ),
        )
        tracked.config.update(description.options, allow_val_change=True)
        # wandb's own step cannot go back, and ours does when a run resumes from an older snapshot.
        tracked.define_metric("*", step_metric="step")
        return tracked

    def _forward(self, tracked: Any) -> bool:
        """Log until closed. Returns whether the generation failed."""
        from elastic_gpt.telemetry.tensorboard import scalars  # the same names as in TensorBoard

        failed = closed = False
        while not closed:
            self._wake.wait()
            self._wake.clear()
            closed = self._closed  # read first, so that no event can slip in after the last look
            while self._pending:
                event = self._pending.popleft()
                row: dict[str, Any] = scalars(event)
                if event["kind"] == "sample":
                    row["sample"] = event["text"]
                if row:
                    tracked.log({"step": event["step"], **row})
                failed |= event.get("outcome") == "failed"
        return failed
