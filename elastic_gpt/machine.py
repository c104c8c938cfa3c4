"""What this machine gives a process: cores, memory, a name, and folders for cache and state."""

import contextlib
import os
import resource
import socket
import sys
from pathlib import Path

from elastic_gpt.errors import UserError

LOOPBACK = "127.0.0.1"


def available_cores() -> int:
    """The cores that this process may use, which a scheduler can make fewer than the machine's."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def available_memory_bytes() -> int:
    """Within the limit of this process's container, if it has one."""
    import psutil

    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # the limit reads "max" if there is none
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        in_use = int(Path("/sys/fs/cgroup/memory.stat").read_text().split()[1])  # not the cache
        available = min(available, limit - in_use)
    return available


def machine_name() -> str:
    """What a node's name begins with."""
    return os.environ.get("ELASTIC_GPT_NODE") or socket.gethostname()


def peak_resident_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def cache_path(*names: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "elastic-gpt"
    return Path(os.environ.get("ELASTIC_GPT_CACHE") or default).expanduser().joinpath(*names)


def state_path(*names: str) -> Path:
    """For what, unlike the cache, cannot be made again."""
    default = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "elastic-gpt"
    return default.expanduser().joinpath(*names)


def cache_folder(*names: str) -> Path:
    """A folder in the cache, made if need be."""
    folder = cache_path(*names)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot make the cache folder {folder}: {error.strerror}; "
            "set ELASTIC_GPT_CACHE to a folder that you can write to"
        ) from None
    return folder.absolute()
