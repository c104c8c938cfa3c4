"""Turns a text file's bytes into clean UTF-8: no byte order mark, and LF for every line end."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterator

from elastic_gpt.data.files import peek
from elastic_gpt.errors import UserError
from elastic_gpt.tokenizer.scanning import count_clean_lines

_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


def check_encoding(encoding: str) -> str:
    """Python's own name for an encoding."""
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except (LookupError, ValueError):
        raise UserError(
            f"--encoding {encoding} is not known; use a name such as cp1252, cp1251 or utf-16-le"
        ) from None


def utf8_blocks(
    blocks: Iterator[bytes], name: str, encoding: str | None, warn: Callable[[str], None]
) -> Iterator[bytes]:
    """Refuses, with the line, a file that is binary or not in its encoding."""
    first, blocks = peek(blocks)
    mark, chosen = next((entry for entry in _MARKS if first.startswith(entry[0])), (b"", None))
    if not chosen and encoding not in (None, "utf-8") and _is_surely_utf8(first):
        warn(f"{name} is UTF-8, so --encoding {encoding} is not applied to it")
        chosen = "utf-8"
    decoder = _Decoder(name, chosen or encoding or "utf-8")
    yield decoder.decode(next(blocks)[len(mark) :])
    yield from map(decoder.decode, blocks)
    yield decoder.decode(b"", final=True)


def _is_surely_utf8(block: bytes) -> bool:
    """Text in another encoding is almost never valid UTF-8 by chance, unless it is plain ASCII."""
    try:
        return not codecs.utf_8_decode(block)[0].isascii() and b"\0" not in block
    except UnicodeDecodeError:
        return False


class _Decoder:
    def __init__(self, name: str, encoding: str) -> None:
        self._name = name
        self._encoding = encoding
        self._codec = codecs.getincrementaldecoder(encoding)()
        self._line = 1
        self._after_return = False

    def decode(self, block: bytes, *, final: bool = False) -> bytes:
        nothing_carried = not self._after_return and not self._codec.getstate()[0]
        if self._encoding == "utf-8" and nothing_carried:
            lines = count_clean_lines(block)
            if lines is not None:  # the usual case, in which there is nothing to change
                self._line += lines
                return block
        try:
            text = self._codec.decode(block, final)
            data = block if self._encoding == "utf-8" else text.encode()
        except UnicodeError as error:
            raise self._undecodable(block, error) from None
        data = self._with_line_feeds(data)
        if (at := data.find(b"\0")) >= 0:
            raise self._binary(self._line + data.count(b"\n", 0, at))
        self._line += data.count(b"\n")
        return data

    def _with_line_feeds(self, data: bytes) -> bytes:
        split_pair = self._after_return and data.startswith(b"\n")
        self._after_return = data.endswith(b"\r") if data else self._after_return
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        return data[1:] if split_pair else data

    def _undecodable(self, block: bytes, error: UnicodeError) -> UserError:
        before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
        lines = self._with_line_feeds(before.decode(self._encoding, "ignore").encode())
        line = self._line + lines.count(b"\n")
        if self._encoding == "utf-8" and b"\0" in block:
            return self._binary(line)
        return UserError(
            f"{self._name}, line {line}: not valid {self._encoding.upper()}; name the file's "
            "encoding with --encoding (such as cp1252 or cp1251), or save it as UTF-8"
        )

    def _binary(self, line: int) -> UserError:
        return UserError(
            f"{self._name}, line {line}: a zero byte, so this is a binary file and not text; leave "
            "it out or unpack it (for UTF-16 without a byte order mark, pass --encoding utf-16-le)"
        )
