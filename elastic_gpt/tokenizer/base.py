"""What every tokenizer offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np

from elastic_gpt.errors import UserError


class Tokenizer(ABC):
    """Turns text into ids and back. The spelling of a special token is text like any other."""

    vocab_size: int
    end_of_text: int
    padding: int | None

    @staticmethod
    def from_json(data: bytes) -> Tokenizer:
        """Read a `tokenizer.json`: ours with the C++ core, any other with `tokenizers`."""
        from elastic_gpt.tokenizer import bpe, json_format, library  # they import this module

        merges = json_format.read_merges(data)
        return library.LibraryTokenizer(data) if merges is None else bpe.BytePairTokenizer(merges)

    @abstractmethod
    def to_json(self) -> bytes:
        """A `tokenizer.json` in Hugging Face's format, which is all that `from_json` needs."""

    @abstractmethod
    def encode_documents(
        self, documents: Sequence[bytes], threads: int | None = None
    ) -> np.ndarray:
        """The ids of UTF-8 documents in one array of `dtype`, with end of text after each."""

    @abstractmethod
    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        """The bytes that ids stand for. They may begin or end inside a character."""

    @property
    def dtype(self) -> np.dtype:
        """The narrowest type that holds every id."""
        return np.dtype("<u2" if self.vocab_size <= 1 << 16 else "<u4")

    def encode(self, text: str) -> list[int]:
        try:
            data = text.encode()
        except UnicodeEncodeError as error:  # how Python hands over a mis-encoded argument
            raise UserError(
                f"the text is not valid Unicode at character {error.start + 1}; pass it as UTF-8"
            ) from None
        return self.encode_documents([data])[:-1].tolist()

    def decode(self, ids: Iterable[int]) -> str:
        """The text that ids stand for, with U+FFFD for bytes that form no character."""
        return self.decode_bytes(ids).decode(errors="replace")
