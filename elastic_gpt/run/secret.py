"""The run's secret, by which its workers know each other. Only its owner can read the file."""

import re
import secrets
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path

from elastic_gpt.errors import StorageError, UserError, warn
from elastic_gpt.run.folder import Run
from elastic_gpt.storage.redaction import PRIVATE_SUFFIX

SECRET = f"peers{PRIVATE_SUFFIX}"
RENEWAL = "delete it while no job is running, and the next job makes a new one"
_warn_once = cache(warn)


def has_secret(run: Run) -> bool:
    """By a listing, since a network drive remembers for a minute that a name was missing."""
    return SECRET in run.folder.names()


def read_secret(run: Run) -> bytes | None:
    """None if it is missing or not whole: some stores show a file while it is being written."""
    if not has_secret(run):
        return None
    try:
        text = run.folder.read(SECRET).strip()
    except FileNotFoundError:
        return None
    except StorageError as error:
        if not re.search("denied|forbidden", str(error), re.IGNORECASE):
            raise
        raise UserError(
            f"{error}. Only the user who made that file can add nodes to this run; have them share "
            f"it with your group, or {RENEWAL}"
        ) from None
    if folder := run.folder.local_path:
        _keep_from_others(folder / SECRET)
    return text if re.fullmatch(rb"[0-9a-f]{64}", text) else None


def make_secret(run: Run) -> bool:
    """Whether this caller's is the one. Of several at once, all then read the same."""
    return run.folder.claim(SECRET, f"{secrets.token_hex(32)}\n".encode())


def _keep_from_others(path: Path) -> None:
    """As after a download from a bucket, or on a drive that has no modes."""
    with suppress(OSError):
        if path.stat().st_mode & stat.S_IROTH:
            _warn_once(f"every user has been able to read {path}; {RENEWAL}")
            path.chmod(0o600)
