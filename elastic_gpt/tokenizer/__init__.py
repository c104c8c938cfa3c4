"""Byte-level BPE in C++, and any Hugging Face tokenizer behind the same interface."""

from elastic_gpt.tokenizer.base import Tokenizer
from elastic_gpt.tokenizer.bpe import BytePairTokenizer

__all__ = ["BytePairTokenizer", "Tokenizer"]
