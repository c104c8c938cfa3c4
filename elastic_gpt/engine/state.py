"""All that a run is at one step: the weights, the update's state and the counters."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from elastic_gpt.distributed.messages import Exit, ExitReason
from elastic_gpt.distributed.shard_group import ShardGroup
from elastic_gpt.engine.device import SideStream
from elastic_gpt.engine.schedule import Progress
from elastic_gpt.engine.tensors import Named, to_array
from elastic_gpt.engine.unfinished import Work
from elastic_gpt.engine.workload import Workload
from elastic_gpt.run.snapshots import TENSOR_KINDS, TensorKind


class State:
    """It outlives every group. A new one is empty, until it is restored or caught up."""

    def __init__(self, workload: Workload, shards: ShardGroup | None = None) -> None:
        self.workload, self.config, self.device = workload, workload.options, workload.device
        self.layout, self.update = workload.build(shards)
        self.model = self.layout.model
        self.progress = Progress.at_start(self.config)
        # Workers with the same label hold the same bits. None while the tensors are not whole.
        self.label: str | None = None
        self.unfinished: Work | None = None  # of the next step, from a group that was lost
        self.largest_even_share = 0  # of this worker, in any group so far
        self._lock, self._is_final = threading.Lock(), False
        self._side_stream = SideStream(self.device.torch_device) if self.device.is_gpu else None

    @contextlib.contextmanager
    def changing(self, progress: Progress, label: str | None) -> Iterator[None]:
        """The one place where the state changes. An error inside leaves it empty, never torn.

        The workers that share a sharded state must all call this. It changes on all or on none.
        """
        with self._lock:
            if self._is_final:
                raise Exit(ExitReason("interrupted", "the worker is leaving"))
            self.layout.agree()
            self.label = None
            yield
            if label:
                self.update.settle()
            self.layout.buffers.restore()
            if self._side_stream:
                self._side_stream.mark()
            self.progress, self.label = dataclasses.replace(progress, values=None), label

    def note_callers_changes(self) -> None:
        """Between two steps the caller of the loop may change anything, alike on all workers."""
        with self._lock:
            if not self._is_final:
                self.layout.buffers.keep()
                if self._side_stream:
                    self._side_stream.mark()

    def forget(self) -> None:
        """After this the tensors may be filled at leisure, since nothing will save them."""
        with self.changing(self.progress, None):
            pass

    def block_updates(self, timeout_s: float) -> bool:
        """Let a change that is under way end, and allow no other. True if the state is whole."""
        self._is_final = True
        if not self._lock.acquire(timeout=timeout_s):
            return False
        self._lock.release()
        return self.label is not None

    def stored_progress(self) -> Progress:
        """All that is not in a tensor."""
        return dataclasses.replace(self.progress, values=self.update.values())

    def local(self, kind: TensorKind) -> Named:
        """This worker's tensors, sorted by name."""
        tensors = self.layout.weights() if kind == "weights" else self.update.tensors()
        return dict(sorted(tensors.items()))

    def tensors(self) -> list[Tensor]:
        return [tensor for kind in TENSOR_KINDS for tensor in self.local(kind).values()]

    def on_host(self, kind: TensorKind) -> Iterator[tuple[str, np.ndarray]]:
        """This worker's tensors, in turn. On a CPU they are views, so they must not change."""
        for name, tensor in self.local(kind).items():
            with self._beside_the_step():
                array = to_array(tensor)
            yield name, array

    def _beside_the_step(self) -> contextlib.AbstractContextManager[object]:
        """Wait for the last update, but not for an all-reduce that is stuck behind it."""
        if self._side_stream is None:
            return contextlib.nullcontext()
        return self._side_stream.after_the_mark()
