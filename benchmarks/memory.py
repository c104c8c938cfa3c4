"""This process's peak memory over a stretch of work. Linux only."""

import re
from pathlib import Path


def resident_bytes() -> int:
    return _status("VmRSS")


def restart_peak() -> int:
    """Measure the peak from now on, and return what is resident now."""
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes()


def peak_bytes() -> int:
    return _status("VmHWM")


def _status(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return 1024 * int(match[1])
