"""Our merges as a `tokenizer.json`, from which the tokenizers library computes the same ids."""

import json
from collections.abc import Sequence
from typing import Any

from elastic_gpt.tokenizer.reference import Merge

PADDING = "<|padding|>"
END_OF_TEXT = "<|endoftext|>"
SPECIAL_TOKENS = (PADDING, END_OF_TEXT)

# `reference.CHUNK`, over characters instead of bytes.
CHUNK_PATTERN = (
    r" ?[^\x00-\x2F\x3A-\x40\x5B-\x60\x7B-\x7F]+"
    r"| ?[\x00-\x08\x0E-\x1F\x21-\x2F\x3A-\x40\x5B-\x60\x7B-\x7F]+"
    r"|[\x09-\x0D ]+"
)


def _byte_alphabet() -> list[str]:
    """GPT-2's printable stand-in for each byte."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    spare = iter(range(0x100, 0x200))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


BYTE_ALPHABET = _byte_alphabet()


def write(merges: Sequence[Merge]) -> bytes:
    return json.dumps(_document(merges), ensure_ascii=False, separators=(",", ":")).encode()


def read_merges(data: bytes) -> list[Merge] | None:
    """The merges, or None unless the file says exactly what `write` would say of them."""
    try:
        document = json.loads(data)
        vocab = document["model"]["vocab"]
        merges = [(vocab[left], vocab[right]) for left, right in document["model"]["merges"]]
        return merges if document == _document(merges) else None
    except (ValueError, LookupError, TypeError):
        return None


def _document(merges: Sequence[Merge]) -> dict[str, Any]:
    names = list(BYTE_ALPHABET)
    for left, right in merges:
        names.append(names[left] + names[right])
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    split = {
        "type": "Split",
        "pattern": {"Regex": CHUNK_PATTERN},
        "behavior": "Isolated",
        "invert": False,
    }
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [_special(*entry) for entry in enumerate(SPECIAL_TOKENS, len(names))],
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "post_processor": None,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "dropout": None,
            "unk_token": None,
            "continuing_subword_prefix": None,
            "end_of_word_suffix": None,
            "fuse_unk": False,
            "byte_fallback": False,
            "ignore_merges": False,
            "vocab": {name: token for token, name in enumerate([*names, *SPECIAL_TOKENS])},
            "merges": [[names[left], names[right]] for left, right in merges],
        },
    }


def _special(token: int, name: str) -> dict[str, Any]:
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token, "content": name, **plain, "special": True}
