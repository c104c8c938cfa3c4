"""The C++ core's passes over raw text, for those who feed it. _bpe.pyi says what each does."""

from elastic_gpt.tokenizer._bpe import count_clean_lines, next_cut, split_stripped

__all__ = ["count_clean_lines", "next_cut", "split_stripped"]
