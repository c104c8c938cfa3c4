"""One launch for each job on a node, in the foreground or detached."""

import fcntl
import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from elastic_gpt.distributed.worker_env import VETTED_FILE_VARIABLE
from elastic_gpt.errors import UserError
from elastic_gpt.launch.plan import LaunchPlan, safe_path
from elastic_gpt.machine import cache_folder
from elastic_gpt.waiting import wait_for


class LaunchLock:
    """A lock that the kernel holds for us, so that neither a kill nor a reboot leaves it stale."""

    def __init__(self, plan: LaunchPlan) -> None:
        # A home folder may be shared between nodes, and containers may share a host name.
        self.node = quote(f"{plan.job}-{socket.gethostname()}-{plan.address or 'local'}", safe="")
        self._path = cache_folder("launch") / f"{self.node}.lock"
        self.default_log = self._path.with_suffix(".log")

    @contextmanager
    def take(self, request: dict[str, Any]) -> Iterator[int | None]:
        """The lock's descriptor, or None if it is taken. A child that inherits it holds it too."""
        with self._path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield None
                return
            file.truncate(0)
            print(os.getpid(), json.dumps(request), sep="\n", file=file, flush=True)
            yield file.fileno()

    def holder(self) -> str:
        """The id of the process that took the lock last."""
        return self._path.read_text().partition("\n")[0]

    def request(self) -> dict[str, Any] | None:
        """What that process was asked for. None if it has yet to say."""
        try:
            return json.loads(self._path.read_text().partition("\n")[2])
        except ValueError:
            return None

    def detach(
        self, arguments: Sequence[str], variables: dict[str, str], log: Path, joins: bool
    ) -> int:
        """Run `launch ARGUMENTS` in a session of its own, and return once it has the lock.

        A node that `joins` a live job has also to be accepted by it.
        """
        vetted = self._path.with_suffix(".vetted")
        vetted.unlink(missing_ok=True)
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
            output = log.open("ab")
        except OSError as error:
            raise UserError(f"cannot write {log}: {error.strerror}; choose another --log") from None
        with output:
            start = output.tell()
            child = subprocess.Popen(
                [sys.executable, "-m", "elastic_gpt", "launch", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **variables, **safe_path(), VETTED_FILE_VARIABLE: str(vetted)},
                start_new_session=True,
            )

        def has_started() -> bool:
            return self.holder() == str(child.pid) and (not joins or vetted.exists())

        wait_for(
            lambda: has_started() or child.poll() is not None,
            f"the detached launch to start (see {log})",
            timeout=600,
        )
        if child.returncode is None:
            print(f"launched as process {child.pid}; the log is {log.absolute()}")
        else:
            sys.stderr.write(log.read_bytes()[start:].decode(errors="replace"))
        return child.returncode or 0
