from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

class Encoder16:
    def __init__(self, merges: Sequence[tuple[int, int]]) -> None: ...
    def encode(
        self, texts: Sequence[bytes], end: int | None, threads: int
    ) -> NDArray[np.uint16]: ...

class Encoder32:
    def __init__(self, merges: Sequence[tuple[int, int]]) -> None: ...
    def encode(
        self, texts: Sequence[bytes], end: int | None, threads: int
    ) -> NDArray[np.uint32]: ...

class Learner:
    def count(self, texts: Sequence[bytes], threads: int) -> None: ...
    def learn(self, limit: int) -> list[tuple[int, int]]: ...
    @property
    def distinct_bytes(self) -> int: ...

def next_cut(text: bytes, start: int) -> int:
    """The first place from `start` on where a cut changes no chunk, or else the text's size."""

def count_clean_lines(text: bytes) -> int | None:
    """The line feeds, if the text is whole UTF-8 with no zero byte and no carriage return."""

def split_stripped(text: bytes, separator: bytes) -> list[bytes]:
    """The parts between separators, stripped, without the empty ones."""
