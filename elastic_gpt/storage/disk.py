"""A disk of this machine, or a network drive that is mounted on it."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import IO

from elastic_gpt.storage.redaction import PRIVATE_SUFFIX
from elastic_gpt.storage.store import Buffer, Store, parent, unfinished_name


class Disk(Store):
    def names(self, path: str, start: str) -> list[str]:
        return os.listdir(path or "/")

    def size(self, path: str) -> int:
        return os.path.getsize(path)

    def read(self, path: str, start: int | None, end: int | None) -> bytes:
        with open(path, "rb") as file:
            if start is None and end is None:
                return file.read()
            start, end, _ = slice(start, end).indices(os.fstat(file.fileno()).st_size)
            file.seek(start)
            return file.read(max(0, end - start))

    def download(self, path: str, target: Path) -> None:
        shutil.copyfile(path, target)

    def upload(self, source: Path, path: str) -> None:
        _make_folder_for(path)
        shutil.copyfile(source, path)

    def write(self, path: str, pieces: Sequence[Buffer], durable: bool) -> None:
        _make_folder_for(path)
        unfinished = Path(unfinished_name(path, secrets.token_hex(4)))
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
            for folder in Path(path).parents[:2]:  # the file's folder may be new as well
                _sync_folder(folder)

    def create(self, path: str, data: bytes) -> None:
        """By a hard link, so that a crash or a full disk leaves no empty file under that name."""
        is_new = not os.path.isdir(parent(path))
        _make_folder_for(path)
        opener = partial(os.open, mode=0o600 if path.endswith(PRIVATE_SUFFIX) else 0o666)
        unfinished = Path(unfinished_name(path, secrets.token_hex(4)))
        try:
            with open(unfinished, "xb", opener=opener) as file:
                _write_through(file, [data])
            with contextlib.suppress(FileExistsError):
                try:
                    os.link(unfinished, path)
                except OSError:  # it exists, or this drive has no links
                    with open(path, "xb", opener=opener) as file:
                        _write_through(file, [data])
        finally:
            unfinished.unlink(missing_ok=True)
            if is_new:
                with contextlib.suppress(OSError):  # unless it has stayed empty
                    os.rmdir(parent(path))

    def append(self, path: str, data: bytes) -> None:
        _make_folder_for(path)
        with open(path, "ab", buffering=0) as file:
            before = file.tell()
            if file.write(data) != len(data):
                file.truncate(before)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def delete(self, path: str) -> None:
        while os.path.isdir(path) and not os.path.islink(path):
            with contextlib.suppress(FileNotFoundError):  # another machine is deleting it too
                shutil.rmtree(path)
                return
        os.unlink(path)


def _make_folder_for(path: str) -> None:
    os.makedirs(parent(path) or "/", exist_ok=True)


def _write_through(file: IO[bytes], pieces: Sequence[Buffer]) -> None:
    file.writelines(pieces)
    file.flush()
    os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # some network file systems cannot do it
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
