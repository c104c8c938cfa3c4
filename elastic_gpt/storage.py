"""Folders at fsspec URLs. This is the only module that calls fsspec.

A missing file raises `FileNotFoundError`. Every other failure is retried briefly and then raises
`StorageError`, so that callers can tell "it is not there" from "we could not look".
"""

from __future__ import annotations

import contextlib
import copy
import errno
import json
import os
import re
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from elastic_gpt.errors import StorageError, UserError, warn

T = TypeVar("T")
Buffer = bytes | bytearray | memoryview

RETRY_DELAYS_S = (0.1, 0.4, 1.5)
UNFINISHED_SUFFIX = ".unfinished"
_LASTING = (PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError, ValueError)
_SECRET_VARIABLE = re.compile("SECRET|TOKEN|PASSWORD|_KEY")


def redact(text: str) -> str:
    """Remove credentials from text that is about to be printed or stored."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    text = re.sub(r"(://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*", r"\1", text)
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_VARIABLE.search(name):
            text = text.replace(value, f"${name}")
    return text


def first_line(error: BaseException) -> str:
    """A library's error, made fit for a message of ours."""
    return redact(str(error)).strip().partition("\n")[0][:300]


def resolve(url: str | os.PathLike[str]) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system behind a path or URL, and the path within it."""
    url = os.fspath(url)
    if not url:
        raise UserError("a path or URL is empty; check the variable that should hold it")
    if "://" not in url:  # fsspec would read "::" in a plain path as a chain of protocols
        return LocalFileSystem(), os.path.abspath(os.path.expanduser(url))
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
    except ImportError as error:
        raise UserError(f"cannot open {redact(url)}: {error}") from error
    except Exception as error:
        raise UserError(redact(f"cannot open {url}: {error}")) from None
    return filesystem, path


class Folder:
    """A folder, which need not exist yet. `str(folder)` is its URL without credentials."""

    def __init__(self, url: str | os.PathLike[str], patience_s: float = 0.0) -> None:
        """With patience, an outage is waited out for that long, with a warning."""
        self._patience_s = patience_s
        self._fs, path = resolve(url)
        self._path = path.rstrip("/")
        self._shown = redact(os.fspath(url)).rstrip("/")

    def __str__(self) -> str:
        return self._shown or "/"

    def __truediv__(self, name: str) -> Folder:
        child = copy.copy(self)
        child._path = self._at(name)
        child._shown = f"{self._shown}/{name}"
        return child

    @property
    def local_path(self) -> Path | None:
        """Where the folder is on this machine, or None if it is in a remote store."""
        return Path(self._path or "/") if isinstance(self._fs, LocalFileSystem) else None

    def names(self) -> list[str]:
        """The sorted names of the files and folders inside; none if the folder is missing."""

        def look() -> list[str]:
            if self.local_path:  # fsspec stats each entry, and trips over one that just went away
                return os.listdir(self.local_path)
            self._fs.invalidate_cache()  # other machines write here too
            paths = (path.rstrip("/") for path in self._fs.ls(self._path, detail=False))
            return [path.rpartition("/")[2] for path in paths if path != self._path]

        try:
            return sorted(self._attempt("list", "", look))
        except FileNotFoundError:
            return []

    def size(self, name: str) -> int:
        self._fs.invalidate_cache()
        return self._attempt("read", name, lambda: self._fs.size(self._at(name)))

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        """A file's bytes, or a range of them."""
        return self._attempt(
            "read", name, lambda: self._fs.cat_file(self._at(name), start=start, end=end)
        )

    def read_json(self, name: str) -> dict[str, Any] | None:
        """A JSON object, or None if the file is missing or holds anything else."""
        try:
            value = json.loads(self.read(name))
        except (FileNotFoundError, ValueError):
            return None
        return value if isinstance(value, dict) else None

    def download(self, name: str, target: Path) -> None:
        self._attempt("download", name, lambda: self._fs.get_file(self._at(name), str(target)))

    def upload(self, source: Path, name: str) -> None:
        def put() -> None:
            self._make()
            self._fs.put_file(str(source), self._at(name))

        self._attempt("write", name, put)

    def publish(self, name: str, data: Buffer | Sequence[Buffer], *, durable: bool = True) -> None:
        """Write a file from one buffer or several.

        On disks and in object stores it appears whole or not at all. Other stores may show a part
        of it, so whatever matters carries a checksum. `durable` waits until it is on the disk.
        """
        pieces = [data] if isinstance(data, bytes | bytearray | memoryview) else data

        def write() -> None:
            self._make()
            if self.local_path:
                _publish_on_disk(self.local_path / name, pieces, durable)
            else:
                self._fs.pipe_file(self._at(name), b"".join(pieces))

        self._attempt("write", name, write, missing_is_failure=True)

    def publish_json(self, name: str, value: object, *, durable: bool = True) -> None:
        self.publish(name, (json.dumps(value, indent=1) + "\n").encode(), durable=durable)

    def claim(self, name: str, data: bytes) -> bool:
        """Create a file unless it exists. Of several callers with different data, one gets True."""

        def create() -> None:
            self._make()
            with contextlib.suppress(FileExistsError):
                if self.local_path:
                    with open(self.local_path / name, "xb") as file:
                        _write_through(file, [data])
                else:
                    self._fs.pipe_file(self._at(name), data, mode="create")

        self._attempt("write", name, create, missing_is_failure=True)
        return self.read(name) == data

    def append(self, name: str, data: bytes) -> None:
        """Add to a file on a disk, all or nothing. Object stores cannot do this."""
        path = self.local_path
        assert path is not None

        def write() -> None:
            self._make()
            with open(path / name, "ab", buffering=0) as file:
                before = file.tell()
                if file.write(data) != len(data):
                    file.truncate(before)
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        self._attempt("write", name, write, missing_is_failure=True)

    def delete(self, name: str) -> None:
        """Remove a file, or a folder with all that is in it, if it is there."""
        self._fs.invalidate_cache()
        with contextlib.suppress(FileNotFoundError):
            self._attempt("delete", name, lambda: self._fs.rm(self._at(name), recursive=True))

    def check_writable(self, flag: str) -> None:
        """For before the long part of a command. On a disk or in a bucket it leaves no trace."""
        folder, probe = self, f".probe-{secrets.token_hex(8)}"
        if path := self.local_path:
            folder = Folder(next(p for p in (path, *path.parents) if os.path.exists(p)))
        try:
            folder.publish(probe, b"", durable=False)
            folder.delete(probe)
        except StorageError as error:
            raise UserError(f"{error}; {flag} must be a place that can be written to") from None

    def _at(self, name: str) -> str:
        return f"{self._path}/{name}"

    def _make(self) -> None:
        # For s3fs, making a folder means making its bucket, which a typing error should not do.
        if not {"s3", "gs", "gcs", "abfs"} & {*_protocols(self._fs)}:
            self._fs.makedirs(self._path, exist_ok=True)

    def _attempt(
        self, verb: str, name: str, action: Callable[[], T], *, missing_is_failure: bool = False
    ) -> T:
        deadline = time.monotonic() + self._patience_s
        tries = 0
        while True:
            try:
                return action()
            except Exception as error:  # each store has exceptions of its own
                if isinstance(error, FileNotFoundError) and not missing_is_failure:
                    raise
                cause = getattr(error, "strerror", None) or str(error) or repr(error)
                message = redact(f"cannot {verb} {self / name if name else self}: {cause}")
                if _will_last(error) or (
                    tries >= len(RETRY_DELAYS_S) and time.monotonic() >= deadline
                ):
                    raise StorageError(message) from None
            if tries == len(RETRY_DELAYS_S):
                warn(f"{message}; trying for up to {self._patience_s:g} s")
            time.sleep(RETRY_DELAYS_S[min(tries, len(RETRY_DELAYS_S) - 1)])
            tries += 1


def _will_last(error: Exception) -> bool:
    if type(error).__name__ == "NoCredentialsError" or getattr(error, "errno", 0) == errno.EROFS:
        return True
    return isinstance(error, _LASTING) or "bucket does not exist" in str(error)


def _protocols(filesystem: fsspec.AbstractFileSystem) -> Sequence[str]:
    protocol = filesystem.protocol
    return [protocol] if isinstance(protocol, str) else protocol


def _write_through(file: IO[bytes], pieces: Sequence[Buffer]) -> None:
    file.writelines(pieces)
    file.flush()
    os.fsync(file.fileno())


def _publish_on_disk(path: Path, pieces: Sequence[Buffer], durable: bool) -> None:
    unfinished = path.with_name(f".{path.name}.{secrets.token_hex(4)}{UNFINISHED_SUFFIX}")
    try:
        with open(unfinished, "wb") as file:
            if durable:
                _write_through(file, pieces)
            else:
                file.writelines(pieces)
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)
    if durable:
        for folder in (path.parent, path.parent.parent):  # the file's folder may be new as well
            with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
                descriptor = os.open(folder, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
