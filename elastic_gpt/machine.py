"""What this machine gives a process: cores, memory and a cache folder."""

import os
import resource
import sys
from pathlib import Path

from elastic_gpt.errors import UserError


def available_cores() -> int:
    """The cores that this process may use, which a scheduler can make fewer than the machine's."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def peak_resident_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def cache_folder(*names: str) -> Path:
    """A folder in the cache, made if need be. Everything in the cache can be made again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "elastic-gpt"
    folder = Path(os.environ.get("ELASTIC_GPT_CACHE") or default).expanduser().joinpath(*names)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot make the cache folder {folder}: {error.strerror}; "
            "set ELASTIC_GPT_CACHE to a folder that you can write to"
        ) from None
    return folder.absolute()
