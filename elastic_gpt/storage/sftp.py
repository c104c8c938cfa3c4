"""A folder on a machine that is reached by SSH."""

import contextlib
import secrets
import stat
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from elastic_gpt.errors import UserError
from elastic_gpt.storage.redaction import PRIVATE_SUFFIX
from elastic_gpt.storage.store import STALL_S, Buffer, Stalled, Store, parent, unfinished_name
from elastic_gpt.storage.urls import resolve

# SSH sends 2 MB ahead, and on a slow link nothing comes back until much of that has arrived.
TIMEOUT_S = 3 * STALL_S
_BLOCK_BYTES = 2**20


@cache
def open_sftp(url: str) -> tuple["Sftp", str]:
    def connect() -> tuple[Any, str]:
        limits = dict.fromkeys(("timeout", "banner_timeout", "auth_timeout"), TIMEOUT_S)
        return resolve(url, skip_instance_cache=True, **limits)

    first, path = connect()
    return Sftp(first, lambda: connect()[0]), path


class Sftp(Store):
    """Threads that share one of paramiko's connections take each other's answers and wait for
    ever. So each request has a connection to itself, and one that has failed is not used again."""

    def __init__(self, first: Any, connect: Callable[[], Any]) -> None:
        self._idle = [first]
        self._connect = connect

    def names(self, path: str, start: str) -> list[str]:
        with self._connection() as filesystem:
            return filesystem.ftp.listdir(path or "/")

    def size(self, path: str) -> int:
        with self._connection() as filesystem:
            return filesystem.ftp.stat(path).st_size

    def read(self, path: str, start: int | None, end: int | None) -> bytes:
        with self._connection() as filesystem, filesystem.ftp.open(path, "rb") as file:
            start, end, _ = slice(start, end).indices(file.stat().st_size)
            blocks = [(at, min(_BLOCK_BYTES, end - at)) for at in range(start, end, _BLOCK_BYTES)]
            return b"".join(file.readv(blocks)) if blocks else b""

    def download(self, path: str, target: Path) -> None:
        with self._connection() as filesystem:
            filesystem.ftp.get(path, str(target))

    def upload(self, source: Path, path: str) -> None:
        with self._connection() as filesystem:
            _make_folder(filesystem.ftp, parent(path))
            filesystem.ftp.put(str(source), path)

    def write(self, path: str, pieces: Sequence[Buffer], durable: bool) -> None:
        unfinished = unfinished_name(path, secrets.token_hex(4))
        with self._connection() as filesystem:
            _make_folder(filesystem.ftp, parent(path))
            with filesystem.ftp.open(unfinished, "wb") as file:
                file.set_pipelined()
                for piece in pieces:
                    for at in range(0, len(piece), _BLOCK_BYTES):
                        file.write(bytes(piece[at : at + _BLOCK_BYTES]))
            if filesystem.ftp.stat(unfinished).st_size != sum(map(len, pieces)):
                filesystem.ftp.remove(unfinished)  # paramiko drops the errors of pipelined writes
                raise OSError("only a part of it arrived; the server's disk may be full")
            filesystem.ftp.posix_rename(unfinished, path)

    def create(self, path: str, data: bytes) -> None:
        with self._connection() as filesystem:
            _make_folder(filesystem.ftp, parent(path))
            try:
                file = _open_new(filesystem.ftp, path)
            except OSError:  # the protocol has no word for "it exists"
                if not _exists(filesystem.ftp, path):
                    raise
                return
            with file:
                file.write(data)

    def delete(self, path: str) -> None:
        with self._connection() as filesystem:
            _remove(filesystem.ftp, path, filesystem.ftp.lstat(path).st_mode)

    @contextlib.contextmanager
    def _connection(self) -> Iterator[Any]:
        try:
            filesystem = self._idle.pop()
        except IndexError:
            try:
                filesystem = self._connect()
            except UserError as error:  # it has worked before, so this is an outage
                raise OSError(str(error)) from None
        try:
            filesystem.ftp.get_channel().settimeout(TIMEOUT_S)
            yield filesystem
        except FileNotFoundError:
            self._idle.append(filesystem)
            raise
        except BaseException as error:
            filesystem.client.close()
            if isinstance(error, TimeoutError):
                raise Stalled(f"the link to the store moved nothing for {TIMEOUT_S:g} s") from None
            raise
        self._idle.append(filesystem)


def _open_new(client: Any, path: str) -> Any:
    """paramiko's `open` takes no mode, and after a chmod another user might have the file open."""
    from paramiko import SFTPAttributes, SFTPFile, sftp

    attributes = SFTPAttributes()
    attributes.st_mode = 0o600 if path.endswith(PRIVATE_SUFFIX) else None
    flags = sftp.SFTP_FLAG_WRITE | sftp.SFTP_FLAG_CREATE | sftp.SFTP_FLAG_EXCL
    _, reply = client._request(sftp.CMD_OPEN, path, flags, attributes)
    return SFTPFile(client, reply.get_binary(), "wb")


def _exists(client: Any, path: str) -> bool:
    try:
        client.stat(path)
    except FileNotFoundError:
        return False
    return True


def _make_folder(client: Any, path: str) -> None:
    if path and not _exists(client, path):
        _make_folder(client, parent(path))
        try:
            client.mkdir(path)
        except OSError:
            if not _exists(client, path):  # or else another writer was quicker
                raise


def _remove(client: Any, path: str, mode: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISDIR(mode):
            for entry in client.listdir_attr(path):
                _remove(client, f"{path}/{entry.filename}", entry.st_mode)
            client.rmdir(path)
        else:
            client.remove(path)
