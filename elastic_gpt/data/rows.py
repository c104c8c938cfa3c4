"""JSON Lines and Parquet: one document a row, taken exactly as it is written."""

from __future__ import annotations

import codecs
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from elastic_gpt.data.batches import BATCH_BYTES
from elastic_gpt.data.files import BLOCK_BYTES, File
from elastic_gpt.errors import UserError

MAX_ROW_BYTES = 64 << 20

Rows = list[bytes | None]  # None where the field is null

_DECODER = json.JSONDecoder(object_pairs_hook=tuple)  # a dict would hide a repeated field
_ROW = re.compile(rb'\s*\{ *"(.*\} *\n|.*\Z)')


def begins_with_a_row(block: bytes) -> bool:
    """Whether the first line looks like a JSON object, as far as the block shows it."""
    return _ROW.match(block) is not None


def read_json_lines(blocks: Iterable[bytes], name: str, field: str) -> Iterator[Rows]:
    first_line = 1
    rest = bytearray()
    for block in itertools.chain(blocks, [b"\n"]):
        head, *lines = block.split(b"\n")
        rest += head
        if len(rest) > MAX_ROW_BYTES:
            raise _row_too_long(f"{name}, line {first_line}")
        if lines:
            lines, rest = [bytes(rest), *lines[:-1]], bytearray(lines[-1])
            yield _parse_lines(lines, first_line, name, field)
            first_line += len(lines)


def _parse_lines(lines: list[bytes], first_line: int, name: str, field: str) -> Rows:
    rows: Rows = []
    for number, line in enumerate(lines, first_line):
        line = line.removeprefix(codecs.BOM_UTF8)  # as left by joining files with `cat`
        if line and not line.isspace():
            try:
                rows.append(_parse_row(line, field))
            except UserError as error:
                raise UserError(f"{name}, line {number}: {error}") from None
    return rows


def _parse_row(line: bytes, field: str) -> bytes | None:
    fix = "JSON Lines has one whole object on each line (`jq -c '.[]'` makes that of an array)"
    try:
        row = _DECODER.decode(line.decode())
    except json.JSONDecodeError as error:
        raise UserError(f"broken JSON ({error.msg}: column {error.colno}); {fix}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"unreadable JSON ({error}); mend or remove the row") from None
    if not isinstance(row, tuple):
        raise UserError(f"not a JSON object; {fix}")
    value = row[_find_field(field, [name for name, _ in row])][1]
    if value is not None and not isinstance(value, str):
        raise _not_text(field, "object" if isinstance(value, tuple) else type(value).__name__)
    try:
        return None if value is None else value.encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise UserError(f"{half} is half of a character; mend or remove the row") from None


def read_parquet(file: File, field: str) -> Iterator[Rows]:
    try:
        import pyarrow as pa
    except ImportError:
        raise UserError(
            f"{file.name} is Parquet, which needs one more package: pip install pyarrow"
        ) from None
    with file.open() as stream:
        done = 0
        try:
            for column in _text_columns(stream, field):
                rows = column.cast(pa.large_binary()).to_pylist()
                for number, row in enumerate(rows, done + 1):
                    if row and len(row) > MAX_ROW_BYTES:
                        raise _row_too_long(f"row {number}")
                done += len(rows)
                yield rows
        except UserError as error:
            raise UserError(f"{file.name}: {error}") from None
        except (pa.ArrowException, OSError) as error:
            raise UserError(
                f"{file.name} cannot be read as Parquet from row {done + 1} on ({error}); "
                "fetch or write it again"
            ) from None


def _text_columns(stream: Any, field: str) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pq.ParquetFile(
        stream, buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True
    )
    chosen = table.schema_arrow.field(_find_field(field, table.schema_arrow.names))
    name = chosen.name
    kind = chosen.type.value_type if pa.types.is_dictionary(chosen.type) else chosen.type
    if not str(kind).removeprefix("large_").startswith(("string", "binary", "null")):
        raise _not_text(field, str(kind))
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        rows = BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
        # Repeated rows are stored once, so the stored size can be far too low.
        for batch in table.iter_batches(min(max(rows, 1), 256), [index], [name], use_threads=False):
            column = batch.column(0).cast(pa.large_string())
            column.validate(full=True)  # nothing else checks that it is UTF-8
            yield column


def _find_field(field: str, found: list[str]) -> int:
    if found.count(field) > 1:
        raise UserError(f"the field {field!r} appears twice; remove or rename one")
    if field in found:
        return found.index(field)
    close = [at for at, name in enumerate(found) if name.strip().casefold() == field.casefold()]
    if len(close) == 1:
        return close[0]
    listed = ", ".join(map(repr, found[:20])) or "none"
    raise UserError(f"there is no field {field!r} (found: {listed}); choose one with --field")


def _not_text(field: str, kind: str) -> UserError:
    return UserError(f"the field {field!r} holds {kind} and not text; choose another with --field")


def _row_too_long(where: str) -> UserError:
    return UserError(
        f"{where}: a row may have at most {MAX_ROW_BYTES >> 20} MiB; split it, or save the "
        "document as plain text, which has no such limit"
    )
