"""Our byte-level BPE: the wrapper of the C++ core in ext/."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from elastic_gpt.errors import UserError
from elastic_gpt.machine import available_cores
from elastic_gpt.tokenizer import _bpe, json_format
from elastic_gpt.tokenizer.base import Tokenizer
from elastic_gpt.tokenizer.reference import Merge, token_bytes

MIN_VOCAB_SIZE = 256 + len(json_format.SPECIAL_TOKENS)
MAX_VOCAB_SIZE = 1 << 20
MAX_DISTINCT_BYTES = 8 << 20


class BytePairTokenizer(Tokenizer):
    """Ids are the 256 bytes, then one for each merge, then padding and end of text."""

    def __init__(self, merges: Sequence[Merge]) -> None:
        self.merges = list(merges)
        self.vocab_size = MIN_VOCAB_SIZE + len(merges)
        self.padding = self.vocab_size - 2
        self.end_of_text = self.vocab_size - 1
        self._encoder = (_bpe.Encoder16 if self.dtype.itemsize == 2 else _bpe.Encoder32)(merges)

    @classmethod
    def learn(
        cls, batches: Iterable[Sequence[bytes]], vocab_size: int, threads: int | None = None
    ) -> BytePairTokenizer:
        """Learn from batches of texts. A small corpus runs out of pairs, and yields fewer ids.

        Memory follows the size of the distinct chunks, so no more batches are taken once those
        exceed `MAX_DISTINCT_BYTES`.
        """
        if not MIN_VOCAB_SIZE <= vocab_size <= MAX_VOCAB_SIZE:
            raise UserError(
                f"--vocab-size must be from {MIN_VOCAB_SIZE} (the bytes, padding and end of text) "
                f"to {MAX_VOCAB_SIZE}, not {vocab_size}"
            )
        learner = _bpe.Learner()
        for texts in batches:
            learner.count(texts, threads or available_cores())
            if learner.distinct_bytes > MAX_DISTINCT_BYTES:
                break
        return cls(learner.learn(vocab_size - MIN_VOCAB_SIZE))

    def to_json(self) -> bytes:
        return json_format.write(self.merges)

    def encode_documents(
        self, documents: Sequence[bytes], threads: int | None = None
    ) -> np.ndarray:
        return self._encoder.encode(documents, self.end_of_text, threads or available_cores())

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        return b"".join([self._tokens[token] for token in ids])

    @cached_property
    def _tokens(self) -> list[bytes]:
        return token_bytes(self.merges) + [name.encode() for name in json_format.SPECIAL_TOKENS]
