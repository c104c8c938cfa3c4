"""The worker's CPU or GPU, set up for speed or, under --exact, for the same bits every time."""

import contextlib
import ctypes
import os
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from elastic_gpt.config import Config
from elastic_gpt.errors import Error, UserError, warn
from elastic_gpt.machine import peak_resident_bytes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h


@dataclass(frozen=True)
class Device:
    place: torch.device
    bf16: bool

    @classmethod
    def choose(cls, config: Config, local_rank: int) -> "Device":
        if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
            device = _set_up_cpu(config)
        else:
            device = _set_up_gpu(config, local_rank)
        bf16 = config.precision != "fp32" and has_native_bf16(device)
        if config.precision == "bf16" and not bf16 and local_rank == 0:
            warn(f"this {device.type.upper()} device has no native bf16; computing in fp32")
        return cls(device, bf16)

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.place) if self.is_gpu else "CPU"
        return f"{name}, {'bf16' if self.bf16 else 'fp32'}"

    @property
    def is_gpu(self) -> bool:
        return self.place.type == "cuda"

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        return torch.autocast(self.place.type, torch.bfloat16, enabled=self.bf16)

    def send(self, tensor: Tensor) -> Tensor:
        """Copy from the host without waiting for the work that the GPU has queued."""
        return tensor.pin_memory().to(self.place, non_blocking=True) if self.is_gpu else tensor

    def fetch(self, tensor: Tensor) -> list[float]:
        """Wait on the stream and not inside a copy, which a rescue's copies might queue behind."""
        self.wait()
        return tensor.tolist()

    def wait(self) -> None:
        if self.is_gpu:
            torch.cuda.current_stream(self.place).synchronize()

    def host_buffer(self, elements: int) -> Tensor:
        """Memory that this device can copy to at full speed."""
        buffer = torch.empty(elements)
        if self.is_gpu:  # pin_memory=True would round the size up to a power of two
            runtime = torch.cuda.cudart()
            if code := int(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)):
                raise Error(f"cannot pin {buffer.nbytes:,} bytes of memory (CUDA error {code})")
            weakref.finalize(buffer, runtime.cudaHostUnregister, buffer.data_ptr())
        return buffer

    def seed_dropout(self, seed: int) -> None:
        if self.is_gpu:
            torch.cuda.default_generators[self.place.index].manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

    def peak_memory_bytes(self) -> int:
        if self.is_gpu:
            return torch.cuda.max_memory_allocated(self.place)
        return peak_resident_bytes()


class SideStream:
    """A way to read a GPU's memory while its main stream waits for a peer that is gone."""

    def __init__(self, place: torch.device) -> None:
        self._place = place
        # torch deals streams out in turn from a pool of 32, so asking for one each time would
        # sooner or later yield NCCL's. Those of high priority come from another pool.
        self._stream = torch.cuda.Stream(place, priority=-1)
        self._mark = torch.cuda.Event()

    def mark(self) -> None:
        """Note how far the main stream has been filled."""
        self._mark.record()

    def after_the_mark(self) -> contextlib.AbstractContextManager[object]:
        """Any thread may work inside."""
        torch.cuda.set_device(self._place)  # a new thread is on GPU 0, which is another worker's
        self._stream.wait_event(self._mark)
        return torch.cuda.stream(self._stream)


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 works nearly everywhere, and is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def share_cores(config: Config, workers_on_this_host: int) -> None:
    """torchrun divides the cores among one node's workers, but not among nodes on one machine."""
    if config.exact:
        torch.set_num_threads(1)  # the number of threads changes the order of sums
    elif "OMP_NUM_THREADS" not in os.environ and workers_on_this_host > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // workers_on_this_host))


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        "DefaultCPUAllocator" in str(error)
    )


def _set_up_cpu(config: Config) -> torch.device:
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda option, value: None)
    if config.parallel == "ddp":
        # glibc hands large tensors back to the system, and the next step faults them in again.
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
    else:
        # It keeps those of up to 32 MiB, whose holes would take all that sharding saves.
        mallopt(_M_MMAP_THRESHOLD, 2**18)
    return torch.device("cpu")


def _set_up_gpu(config: Config, local_rank: int) -> torch.device:
    if local_rank >= (count := torch.cuda.device_count()):
        raise UserError(
            f"worker {local_rank} of this node needs a GPU of its own, but torch sees {count}; "
            "lower --nproc-per-node, or give --device cpu"
        )
    torch.cuda.set_device(local_rank)
    torch.set_float32_matmul_precision("high")  # TF32
    if config.exact:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
    return torch.device("cuda", local_rank)
