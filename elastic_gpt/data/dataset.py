"""A prepared data set, as training reads it."""

from __future__ import annotations

import functools
import itertools
import os
import tempfile
from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from elastic_gpt.data.manifest import (
    MANIFEST_FILE,
    TOKENIZER_FILE,
    DamagedDataError,
    Manifest,
    Shard,
    sha256,
)
from elastic_gpt.data.shards import ShardReader, check_present
from elastic_gpt.errors import UserError
from elastic_gpt.machine import cache_folder
from elastic_gpt.storage import Folder

VERIFY_AT_OPEN_BYTES = 256 << 20  # up to here, checking everything takes under a tenth of a second
_MAPPED_SHARDS = 96  # a mapping holds a file descriptor, and macOS allows 256


class Tokens:
    """One split: its documents end to end, each followed by end of text."""

    def __init__(self, folder: Path, shards: Sequence[Shard], dtype: np.dtype) -> None:
        self._starts = [0, *itertools.accumulate(shard.tokens for shard in shards)]
        self._reader = functools.lru_cache(_MAPPED_SHARDS)(
            lambda index: ShardReader(folder, shards[index], dtype)
        )

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, count: int) -> np.ndarray:
        """`count` ids as int64. Raises `UserError` rather than return damaged ones."""
        if not 0 <= start <= start + count <= len(self):
            raise IndexError(f"tokens {start} to {start + count} are not within {len(self)}")
        ids = np.empty(count, np.int64)
        unread = ids
        while len(unread):
            index = bisect_right(self._starts, start) - 1
            part = unread[: self._starts[index + 1] - start]
            self._reader(index).read_into(part, start - self._starts[index])
            start, unread = start + len(part), unread[len(part) :]
        return ids


class Dataset:
    def __init__(self, folder: Path, manifest: Manifest, tokenizer_json: bytes) -> None:
        self.fingerprint = manifest.fingerprint
        self.tokenizer_json = tokenizer_json
        self.vocab_size = manifest.vocab_size
        self.train = Tokens(folder, manifest.train.shards, manifest.dtype)
        self.valid = Tokens(folder, manifest.valid.shards, manifest.dtype)
        self.valid_bytes = manifest.valid.bytes
        self.valid_characters = manifest.valid_characters

    @classmethod
    def open(cls, url: str | os.PathLike[str]) -> Dataset:
        """Open a data set at any fsspec URL. A remote one is copied to this node first, once."""
        folder = Folder(url)
        manifest = _read_manifest(folder)
        tokenizer_json = _read_tokenizer(folder, manifest)
        try:
            local = folder.local_path or _local_copy(folder, manifest)
            for shard in manifest.shards:
                _check(local, shard, manifest)
        except OSError as error:
            raise UserError(f"cannot open the data set at {folder}: {error}") from None
        return cls(local, manifest, tokenizer_json)


def _read_manifest(folder: Folder) -> Manifest:
    make = f"make one with `elastic-gpt prepare SOURCE --out {folder}`"
    if folder.local_path and folder.local_path.is_file():
        raise UserError(
            f"{folder} is a file, and a data set is a folder; "
            f"make one with `elastic-gpt prepare {folder} --out DATA`"
        )
    try:
        return Manifest.read(folder)
    except FileNotFoundError:
        if not folder.names():
            raise UserError(f"there is no data set at {folder}; {make}") from None
        raise UserError(
            f"{folder} has no {MANIFEST_FILE}, so it is not a data set or its `prepare` did not "
            f"finish; {make}"
        ) from None


def _read_tokenizer(folder: Folder, manifest: Manifest) -> bytes:
    try:
        data = folder.read(TOKENIZER_FILE)
    except FileNotFoundError:
        raise DamagedDataError(folder, TOKENIZER_FILE, "is missing") from None
    if sha256(data) != manifest.tokenizer_sha256:
        raise DamagedDataError(folder, TOKENIZER_FILE, "is not the one that made the shards")
    return data


def _check(folder: Path, shard: Shard, manifest: Manifest) -> None:
    size = (manifest.train.tokens + manifest.valid.tokens) * manifest.token_bytes
    if size <= VERIFY_AT_OPEN_BYTES:
        ShardReader(folder, shard, manifest.dtype).verify()
    else:
        check_present(folder, shard, manifest.dtype)


def _local_copy(remote: Folder, manifest: Manifest) -> Path:
    from filelock import FileLock

    local = cache_folder("datasets", manifest.fingerprint)
    with FileLock(local / ".lock"):  # the node's other workers wait here, then find it all
        for shard in manifest.shards:
            try:
                _check(local, shard, manifest)
            except DamagedDataError:
                _fetch(remote, shard, manifest, local)
    return local


def _fetch(remote: Folder, shard: Shard, manifest: Manifest, local: Path) -> None:
    names = (shard.checksums_name, shard.name)
    with tempfile.TemporaryDirectory(prefix=".", dir=local) as scratch:
        for name in names:
            try:
                remote.download(name, Path(scratch, name))
            except FileNotFoundError:
                raise DamagedDataError(remote, name, "is missing") from None
        try:
            ShardReader(Path(scratch), shard, manifest.dtype).verify()
        except DamagedDataError:
            raise DamagedDataError(remote, shard.name, "is short or fails its checksum") from None
        for name in names:
            os.replace(Path(scratch, name), local / name)
