"""Any other Hugging Face tokenizer, run by the tokenizers library."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from elastic_gpt.errors import UserError
from elastic_gpt.tokenizer.base import Tokenizer
from elastic_gpt.tokenizer.json_format import BYTE_ALPHABET, END_OF_TEXT, PADDING

# tokenizer.json does not say which token plays which part, so they are known by their spellings.
_END_OF_TEXT_NAMES = (
    END_OF_TEXT,
    "<|end_of_text|>",
    "<｜end▁of▁sentence｜>",
    "<eos>",
    "</s>",
    "[EOS]",
    "[SEP]",
)
_PADDING_NAMES = (PADDING, "<|pad|>", "<pad>", "[PAD]")
_BYTE_OF = {character: byte for byte, character in enumerate(BYTE_ALPHABET)}
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")


class LibraryTokenizer(Tokenizer):
    """A tokenizer that has no end-of-text token gets one, as its last id."""

    def __init__(self, data: bytes) -> None:
        import tokenizers

        try:
            self._inner = tokenizers.Tokenizer.from_str(data.decode("utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"not a tokenizer.json in Hugging Face's format: {error}") from None
        # Left on, these would drop text, pad it, or encode it differently each time.
        self._inner.no_truncation()
        self._inner.no_padding()
        if getattr(self._inner.model, "dropout", None):
            self._inner.model.dropout = None

        end = self._first_known(_END_OF_TEXT_NAMES) or END_OF_TEXT
        added = self._inner.get_added_tokens_decoder().values()
        if not any(token.special and token.content == end for token in added):
            self._inner.add_special_tokens([end])
        self._inner.encode_special_tokens = True

        vocab = self._inner.get_vocab()
        self.vocab_size = max(vocab.values()) + 1
        self.end_of_text = vocab[end]
        padding = self._first_known(_PADDING_NAMES)
        self.padding = vocab[padding] if padding else None

    def to_json(self) -> bytes:
        return self._inner.to_str().encode()

    def encode_documents(
        self, documents: Sequence[bytes], threads: int | None = None
    ) -> np.ndarray:
        """The library has one pool of threads, whose size is $RAYON_NUM_THREADS."""
        texts = [document.decode() for document in documents]
        try:
            encodings = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # such as a word that it has no token for
            raise UserError(f"the tokenizer cannot encode this text: {error}") from None
        ids = []
        for encoding in encodings:
            ids += encoding.ids
            ids.append(self.end_of_text)
        return np.array(ids, self.dtype)

    def decode(self, ids: Iterable[int]) -> str:
        return self._inner.decode([int(token) for token in ids], skip_special_tokens=False)

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        return b"".join([self._bytes_of(int(token)) for token in ids])

    def _bytes_of(self, token: int) -> bytes:
        """What a token adds to the text before it. The library itself decodes only to `str`."""
        name = self._inner.id_to_token(token) or ""
        if token in self._added:
            return name.encode()
        if '"ByteLevel"' in self._decoder and _BYTE_OF.keys() >= set(name):
            return bytes(_BYTE_OF[character] for character in name)
        if '"ByteFallback"' in self._decoder and (match := _FALLBACK_BYTE.fullmatch(name)):
            return bytes.fromhex(match[1])
        # Decoders drop the space before a text's first word, so let something else come first.
        first = self.decode([self.end_of_text])
        return self.decode([self.end_of_text, token]).removeprefix(first).encode()

    @cached_property
    def _added(self) -> set[int]:
        return set(self._inner.get_added_tokens_decoder())

    @cached_property
    def _decoder(self) -> str:
        return json.dumps(json.loads(self.to_json())["decoder"])

    def _first_known(self, names: Sequence[str]) -> str | None:
        return next((name for name in names if self._inner.token_to_id(name) is not None), None)
