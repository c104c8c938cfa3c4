"""The manifest, whose presence makes a folder a data set. docs/data.md describes the format."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from elastic_gpt.errors import UserError
from elastic_gpt.storage import Folder

FORMAT = "elastic-gpt-data"
VERSION = 1
MANIFEST_FILE = "manifest.json"
TOKENIZER_FILE = "tokenizer.json"

BLOCK_BYTES = 64 << 10  # each has a checksum, so a read verifies little more than it returns
SHARD_BYTES = 256 << 20


class DamagedDataError(UserError):
    def __init__(self, folder: object, name: str, problem: str) -> None:
        super().__init__(
            f"the data set at {folder} is damaged: {name} {problem}; copy it again, or run the "
            "same `elastic-gpt prepare` again, which mends it"
        )


@dataclass(frozen=True)
class Shard:
    name: str
    tokens: int
    checksums_sha256: str

    @property
    def checksums_name(self) -> str:
        return self.name.removesuffix(".bin") + ".xxh3"


@dataclass(frozen=True)
class Split:
    documents: int
    bytes: int
    shards: tuple[Shard, ...]

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)


@dataclass(frozen=True)
class Manifest:
    """Says nothing of where, when or how the data set was made, so its hash names the content."""

    token_bytes: int
    vocab_size: int
    end_of_text: int
    tokenizer_sha256: str
    valid_characters: int
    train: Split
    valid: Split

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"<u{self.token_bytes}")

    @property
    def shards(self) -> tuple[Shard, ...]:
        return self.train.shards + self.valid.shards

    @cached_property
    def fingerprint(self) -> str:
        fields = json.dumps(dataclasses.asdict(self), sort_keys=True, separators=(",", ":"))
        return sha256(fields.encode())

    def publish(self, folder: Folder) -> None:
        header = {"format": FORMAT, "version": VERSION, "fingerprint": self.fingerprint}
        folder.publish_json(MANIFEST_FILE, header | dataclasses.asdict(self))

    @classmethod
    def read(cls, folder: Folder) -> Manifest:
        """Raises `FileNotFoundError` if there is none, and `UserError` if it cannot be used."""
        try:
            fields = json.loads(folder.read(MANIFEST_FILE))
            _check_format(fields, folder)
            values = {field.name: fields[field.name] for field in dataclasses.fields(cls)}
            values.update(train=_split(fields["train"]), valid=_split(fields["valid"]))
            manifest = cls(**values)
            if manifest.fingerprint == fields["fingerprint"]:
                return manifest
        except (ValueError, KeyError, TypeError):
            pass
        raise DamagedDataError(folder, MANIFEST_FILE, "has been changed or cut short")


def sha256(data: bytes | bytearray) -> str:
    return hashlib.sha256(data).hexdigest()


def _check_format(fields: Any, folder: Folder) -> None:
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise UserError(
            f"{folder} is not a data set: its {MANIFEST_FILE} belongs to something else; "
            "check the path"
        )
    if fields["version"] != VERSION:
        raise UserError(
            f"the data set at {folder} has format version {fields['version']}, and this program "
            f"reads version {VERSION}; upgrade elastic-gpt, or prepare the data in a new folder"
        )


def _split(fields: dict[str, Any]) -> Split:
    shards = tuple(Shard(**shard) for shard in fields["shards"])
    return Split(fields["documents"], fields["bytes"], shards)
