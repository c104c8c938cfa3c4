"""Finds the files that paths, folders, globs and URLs name, and reads their bytes."""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

from elastic_gpt import storage
from elastic_gpt.errors import Error, StorageError, UserError

BLOCK_BYTES = 1 << 20

_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd")
_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd starts with a skippable frame
_FEED_BYTES = 2048  # zstd can expand 32,768-fold, and a decompressor returns all it can


@dataclass(frozen=True)
class File:
    filesystem: Any
    path: str
    size: int
    name: str  # for messages: as the user wrote it, without credentials

    @property
    def suffix(self) -> str:
        """The extension in lower case, leaving aside that of the compression."""
        suffixes = PurePosixPath(self.name.lower()).suffixes
        return next((s for s in reversed(suffixes) if s not in _COMPRESSED_SUFFIXES), "")

    @contextlib.contextmanager
    def open(self, *, seekable: bool = True) -> Iterator[IO[bytes]]:
        # fsspec reads HTTP in ranges, which not every server offers, unless it is told to stream.
        options = {"block_size": 0} if _is_web(self.path) and not seekable else {}
        with _reading(self.name), self.filesystem.open(self.path, "rb", **options) as stream:
            yield stream

    def blocks(self, on_read: Callable[[int], None]) -> Iterator[bytes]:
        """The contents, decompressed. Each block but the last has at least `BLOCK_BYTES`."""
        first, blocks = peek(_gathered(self._stored_blocks(on_read)))
        if first.startswith((_GZIP_MAGIC, *_ZSTD_MAGIC)):
            return _gathered(_decompressed(blocks, first.startswith(_GZIP_MAGIC), self.name))
        return blocks

    def _stored_blocks(self, on_read: Callable[[int], None]) -> Iterator[bytes]:
        with self.open(seekable=False) as stream:
            while block := stream.read(BLOCK_BYTES):
                on_read(len(block))
                yield block


def find_files(sources: Sequence[str]) -> list[File]:
    """The sources' files in the order given; those of one folder or glob are sorted by path."""
    files = []
    for source in sources:
        with _reading(storage.redact(source)):
            files += _expand(source)
    return files


def peek(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The first block, and all blocks including it."""
    first = next(blocks, b"")
    return first, itertools.chain([first], blocks)


def _expand(source: str) -> list[File]:
    filesystem, path = storage.resolve(source)
    name = storage.redact(source)
    filesystem.invalidate_cache()
    if _is_web(path):
        return [File(filesystem, path, filesystem.info(path).get("size") or 0, name)]
    if filesystem.exists(path):  # even if its name has a glob's characters
        files = _files_at(filesystem, path, name)
    elif glob.has_magic(source):
        scheme = f"{name.partition('://')[0]}://" if "://" in name else ""
        files = [
            file
            for match in _matches(filesystem, path, source)
            for file in _files_at(filesystem, match, scheme + match)
        ]
        # `**` matches a folder as well as what is in it.
        files = sorted({file.path: file for file in files}.values(), key=lambda file: file.path)
    else:
        raise FileNotFoundError(path)
    if not files:
        raise UserError(f"there are no files in {name}; check the path")
    return files


def _matches(filesystem: Any, path: str, source: str) -> list[str]:
    if "://" in source:
        return [match for match in filesystem.glob(path) if not _is_hidden(match.split("/")[-1])]
    return glob.glob(os.path.expanduser(source), recursive=True)


def _files_at(filesystem: Any, path: str, name: str) -> list[File]:
    if "file" in filesystem.protocol:
        path = os.path.realpath(path)  # so that a file is the same under any of its names
    if filesystem.isfile(path):
        return [File(filesystem, path, filesystem.size(path), name)]
    if not filesystem.isdir(path):
        raise UserError(f"{name} is a pipe, a device or a broken link; save the text in a file")
    files = []
    for child in sorted(filesystem.ls(path, detail=False)):
        leaf = child.rstrip("/").rpartition("/")[2]
        if child.rstrip("/") != path.rstrip("/") and not _is_hidden(leaf):
            files += _files_at(filesystem, child, f"{name.rstrip('/')}/{leaf}")
    return files


def _is_hidden(leaf: str) -> bool:
    """What operating systems and Spark leave in folders."""
    return leaf.startswith(".") or leaf in ("Thumbs.db", "desktop.ini", "__MACOSX", "_SUCCESS")


def _is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except FileNotFoundError:
        raise UserError(f"{name} does not exist or cannot be reached; check the path") from None
    except PermissionError:
        raise UserError(f"no permission to read {name}; check its owner and access") from None
    except Exception as error:  # each store has exceptions of its own
        raise StorageError(storage.redact(f"cannot read {name}: {error}")) from None


def _gathered(pieces: Iterable[bytes]) -> Iterator[bytes]:
    gathered: list[bytes] = []
    size = 0
    for piece in pieces:
        gathered.append(piece)
        size += len(piece)
        if size >= BLOCK_BYTES:
            yield b"".join(gathered)
            gathered, size = [], 0
    if size:
        yield b"".join(gathered)


def _decompressed(blocks: Iterable[bytes], is_gzip: bool, name: str) -> Iterator[bytes]:
    """Reads every frame. zstandard's own reader would end in silence at a cut-off one."""
    import zstandard

    zstd = zstandard.ZstdDecompressor(max_window_size=1 << 31)  # as `zstd --long=31` writes
    frame: Any = None
    try:
        for block in blocks:
            for start in range(0, len(block), _FEED_BYTES):
                data = block[start : start + _FEED_BYTES]
                while data := data if frame else data.lstrip(b"\0"):  # archivers pad with zeros
                    frame = frame or (zlib.decompressobj(31) if is_gzip else zstd.decompressobj())
                    yield frame.decompress(data)
                    data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    except (zlib.error, zstandard.ZstdError) as error:
        raise UserError(f"{name} is damaged ({error}); fetch or compress it again") from None
    if frame:
        raise UserError(f"{name} is cut short; fetch or compress it again")
