"""Downloads that resume, and that are checked before anything can use them."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path

import requests
from filelock import FileLock

from elastic_gpt.data.progress import Progress
from elastic_gpt.errors import Error
from elastic_gpt.storage import redact

TIMEOUT_S = (3, 10)  # to connect, and to wait for the next bytes
_READ_BYTES = 64 << 10


class DownloadError(Error):
    """The file cannot be reached, or is not the file that was expected."""


@dataclass(frozen=True)
class RemoteFile:
    url: str
    size: int
    sha256: str


def download(file: RemoteFile, target: Path, progress: Progress, first: int | None = None) -> Path:
    """Fetch a file unless `target` has it, or only its `first` bytes, which no hash can check."""
    size = min(file.size, first or file.size)
    partial = target.with_name(f"{target.name}.part")
    try:
        with FileLock(target.with_name(f".{target.name}.lock")):
            if _size_of(target) != size:
                _complete(file, partial, size, progress)
                if size == file.size:
                    _verify(file, partial)
                partial.replace(target)
    except OSError as error:
        raise DownloadError(
            f"cannot write {target}: {error.strerror}; set ELASTIC_GPT_CACHE to another folder"
        ) from None
    return target


def _complete(file: RemoteFile, partial: Path, size: int, progress: Progress) -> None:
    """Try again for as long as each try gets further, so a dead server fails at once."""
    if _size_of(partial) > size:
        partial.unlink()
    while (before := _size_of(partial)) < size:
        cause = "the connection closed early"
        try:
            _append(file, partial, size, progress)
        except requests.HTTPError as error:
            cause = f"HTTP status {getattr(error.response, 'status_code', '')}"
        except requests.RequestException as error:
            cause = "no answer in time" if isinstance(error, requests.Timeout) else "no connection"
        if _size_of(partial) <= before:
            raise DownloadError(
                f"cannot download {redact(file.url)}: {cause}; check the network or HF_ENDPOINT "
                "and run the command again, which keeps what has arrived"
            )


def _append(file: RemoteFile, partial: Path, size: int, progress: Progress) -> None:
    done = _size_of(partial)
    headers = {"Range": f"bytes={done}-{size - 1}", "Accept-Encoding": "identity"}
    with requests.get(file.url, headers=headers, stream=True, timeout=TIMEOUT_S) as response:
        response.raise_for_status()
        if response.status_code == 206:
            total = response.headers.get("Content-Range", "").rpartition("/")[2]
        else:  # the server knows no ranges, and starts from the beginning
            total, done = response.headers.get("Content-Length", ""), 0
        if total.isdecimal() and int(total) != file.size:
            raise DownloadError(
                f"{redact(file.url)} has {int(total):,} bytes instead of {file.size:,}, so it is "
                "not the expected file; check HF_ENDPOINT and any proxy"
            )
        with partial.open("ab" if done else "wb") as stream:
            for piece in response.iter_content(_READ_BYTES):
                done += stream.write(piece[: size - done])
                progress(f"downloading {file.url.rpartition('/')[2]}", done, size)
                if done == size:
                    return


def _verify(file: RemoteFile, partial: Path) -> None:
    with partial.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    if digest != file.sha256:
        partial.unlink()
        raise DownloadError(
            f"{redact(file.url)} arrived with the wrong SHA-256 and was discarded; "
            "run the command again"
        )


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
