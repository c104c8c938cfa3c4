"""Reads documents from files of any supported form."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from elastic_gpt.data import rows
from elastic_gpt.data.batches import Batch, cut_long_documents, regroup
from elastic_gpt.data.decoding import check_encoding, utf8_blocks
from elastic_gpt.data.files import File, find_files, peek
from elastic_gpt.data.plain_text import read_plain_text
from elastic_gpt.errors import UserError, warn

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TEXT_SUFFIXES = (".txt", ".md")
_TABLE_SUFFIXES = (".csv", ".tsv")
_PARQUET_MAGIC = b"PAR1\x15"  # with the first byte of a page header, which no text has


def read_documents(
    sources: Sequence[str], *, field: str = "text", encoding: str | None = None
) -> Iterator[str]:
    """The documents of paths, folders, globs and URLs, as `prepare` sees them, each one whole."""
    pieces: list[bytes] = []
    for texts, unfinished in Corpus(find_files(sources), field, encoding).batches():
        for number, text in enumerate(texts, 1):
            pieces.append(text)
            if not (unfinished and number == len(texts)):
                yield b"".join(pieces).decode()
                pieces = []


class Corpus:
    """Files and the way to read them. It can be read several times, and warns of a thing once."""

    def __init__(self, files: Sequence[File], field: str, encoding: str | None) -> None:
        self.files = files
        self.bytes_read = 0  # as stored, in the latest pass
        self._field = field
        self._encoding = check_encoding(encoding) if encoding else None
        self._warned: set[str] = set()

    def batches(self) -> Iterator[Batch]:
        """Every document that is not empty. Raises `UserError` if there is none."""
        self.bytes_read = 0
        empty = True
        for batch in regroup(self._read_files()):
            empty = False
            yield batch
        if empty:
            more = f" or the {len(self.files) - 1} after it" if len(self.files) > 1 else ""
            raise UserError(
                f"the corpus is empty: there is no text in {self.files[0].name}{more}; "
                "name files that have some"
            )

    def _read_files(self) -> Iterator[Batch]:
        for file in self.files:
            before = self.bytes_read
            yield from cut_long_documents(self._read(file), file.name)
            self.bytes_read = max(self.bytes_read, before + file.size)

    def _read(self, file: File) -> Iterator[Batch]:
        if file.suffix in _TABLE_SUFFIXES:
            raise UserError(
                f"{file.name} is a table, which would be read commas and all; save it as JSON "
                "Lines or Parquet, or rename it to .txt if that is what you want"
            )
        first, blocks = peek(file.blocks(self._count))
        if file.suffix == ".parquet" or first.startswith(_PARQUET_MAGIC):
            return self._with_text(rows.read_parquet(file, self._field), file)
        first, blocks = peek(utf8_blocks(blocks, file.name, self._encoding, self._warn_once))
        looks_like_rows = rows.begins_with_a_row(first)
        if file.suffix in _JSON_SUFFIXES or (looks_like_rows and file.suffix not in _TEXT_SUFFIXES):
            return self._with_text(rows.read_json_lines(blocks, file.name, self._field), file)
        if looks_like_rows:
            self._warn_once(f"{file.name} is read as plain text; if it is rows, name it .jsonl")
        return read_plain_text(blocks, file.name)

    def _with_text(self, groups: Iterable[rows.Rows], file: File) -> Iterator[Batch]:
        skipped = 0
        for group in groups:
            texts = [text for text in group if text]
            skipped += len(group) - len(texts)
            if texts:
                yield Batch(texts)
        if skipped:
            self._warn_once(f"{file.name}: skipped {skipped:,} empty or null row(s)")

    def _count(self, size: int) -> None:
        self.bytes_read += size

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)
