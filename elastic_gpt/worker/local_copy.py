"""A snapshot on the node's own disk, for when the run's storage is too slow or is failing.

The next generation takes the state from it if it is newer than all the run's snapshots. It is
deleted once the run has a later one.
"""

import shutil
import threading
from collections.abc import Callable, Iterator

import numpy as np

from elastic_gpt.errors import Error, warn
from elastic_gpt.machine import cache_path
from elastic_gpt.run.snapshots import SnapshotName, Snapshots, TensorKind
from elastic_gpt.storage import Folder, first_line
from elastic_gpt.training.joint_write import Destination, write_snapshot
from elastic_gpt.training.state import State


class LocalCopy:
    def __init__(self, run_id: str, node_size: int = 1) -> None:
        self.path = cache_path("rescued", run_id).absolute()
        self.snapshots = Snapshots(Folder(self.path))
        self.destination = Destination(self.snapshots, writers=node_size)
        self.is_written = False
        self._cancelled = False
        self._writer: threading.Thread | None = None

    def start(
        self, state: State, generation: int, rank: int, invite: Callable[[], str] = str
    ) -> None:
        """As `Saver.save_now`, but in a thread. Later calls do nothing."""
        if self._writer is None:
            arguments = (state, SnapshotName(generation, state.progress.step, rank), invite())
            self._writer = threading.Thread(None, self._write, "local", arguments, daemon=True)
            self._writer.start()

    def wait(self, timeout_s: float) -> None:
        if self._writer:
            self._writer.join(timeout_s)

    def delete(self) -> None:
        self._cancelled = True
        self.wait(1.0)
        shutil.rmtree(self.path, ignore_errors=True)

    def _write(self, state: State, name: SnapshotName, channel: str) -> None:
        def tensors(kind: TensorKind) -> Iterator[tuple[str, np.ndarray]]:
            for named in state.on_host(kind):
                if self._cancelled:
                    raise Error("it is not needed")
                yield named

        try:
            both = tensors("weights"), tensors("optimizer")
            write_snapshot(state.layout, channel, self.destination, name, state.progress, *both)
            self.is_written = True
            self.snapshots.prune(name, keep=1)
        except Exception as error:
            if not self._cancelled:
                warn(f"cannot save to this node's own disk either: {first_line(error)}")
