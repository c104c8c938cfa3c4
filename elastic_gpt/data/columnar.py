"""Parquet and Arrow files. Only the columns that the text is made from are decoded."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from elastic_gpt.data import files
from elastic_gpt.data.batches import BATCH_BYTES, Batch
from elastic_gpt.data.fields import RowError, not_text
from elastic_gpt.data.rows import Rows
from elastic_gpt.errors import UserError

PARQUET_MAGIC = b"PAR1\x15"  # with the first byte of a page header, which no text has
ARROW_FILE_MAGIC = b"ARROW1\0\0"
ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"

_ROWS_IN_A_BATCH = 256


def read_parquet(rows: Rows, first_group: int) -> Iterator[tuple[int, float, Iterator[Batch]]]:
    """For each row group its number, the part of the file before it, and its documents."""
    with _opened(rows, "Parquet") as stream:
        import pyarrow.parquet as pq

        table = pq.ParquetFile(
            stream, buffer_size=files.BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        names = _columns(table.schema_arrow, rows)
        before = 0
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            if index >= first_group:
                # Repeated rows are stored once, so the stored size can be far too low.
                count = BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
                size = min(max(count, 1), _ROWS_IN_A_BATCH)
                records = table.iter_batches(size, [index], names, use_threads=False)
                yield index, index / table.num_row_groups, _read(records, before, rows, "Parquet")
            before += group.num_rows


def read_arrow(rows: Rows, first: bytes) -> Iterator[Batch]:
    """The stream format, which the datasets library saves, or the file format (Feather 2)."""
    with _opened(rows, "Arrow") as stream:
        import pyarrow as pa

        if first.startswith(ARROW_FILE_MAGIC):
            reader = pa.ipc.open_file(stream)
            records = map(reader.get_batch, range(reader.num_record_batches))
        else:
            records = reader = pa.ipc.open_stream(stream)
        names = _columns(reader.schema, rows)
        slices = (
            record.select(names).slice(start, _ROWS_IN_A_BATCH)
            for record in records
            for start in range(0, len(record), _ROWS_IN_A_BATCH)
        )
        yield from _read(slices, 0, rows, "Arrow")


@contextlib.contextmanager
def _opened(rows: Rows, form: str) -> Iterator[Any]:
    try:
        import pyarrow  # noqa: F401
    except ImportError:
        raise UserError(
            f"{rows.file.name} is {form}, which needs one more package: pip install pyarrow"
        ) from None
    failure = None
    with rows.file.seekable()() as stream:
        try:
            with _parsing(rows, form):
                yield stream
        except Exception as error:  # kept from the file's context, which would blame the storage
            failure = error
    if failure:
        raise failure


@contextlib.contextmanager
def _parsing(rows: Rows, form: str, before: int = 0) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except RowError as error:
        raise rows.bad_file(f": {error}") from None
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise rows.bad_file(
            f" cannot be read as {form} from row {before + 1} on ({error}); fetch or write it again"
        ) from None


def _columns(schema: Any, rows: Rows) -> list[str]:
    import pyarrow as pa

    names = rows.wanted.columns(schema.names)
    kind = schema.field(names[0]).type
    if rows.wanted.is_one_field and not (_is_text(kind) or pa.types.is_nested(kind)):
        raise not_text(rows.wanted.fields[0], str(kind))
    return names


def _is_text(kind: Any) -> bool:
    import pyarrow as pa

    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return str(kind).removeprefix("large_").startswith(("string", "binary", "null"))


def _read(records: Iterable[Any], before: int, rows: Rows, form: str) -> Iterator[Batch]:
    records = iter(records)
    while True:
        with _parsing(rows, form, before):
            if (record := next(records, None)) is None:
                return
            _add(record, before, rows)
        before += len(record)
        yield from rows.take()


def _add(record: Any, before: int, rows: Rows) -> None:
    import pyarrow as pa

    name = record.schema.names[0].strip().casefold()
    is_whole_column = rows.wanted.is_one_field and rows.wanted.fields[0].casefold() == name
    try:
        if is_whole_column and _is_text(record.column(0).type):
            column = record.column(0).cast(pa.large_string())
            column.validate(full=True)  # nothing else checks that it is UTF-8
            rows.add_texts(column.cast(pa.large_binary()).to_pylist())
            return
        record.validate(full=True)
        values = record.to_pylist()
    except (pa.ArrowInvalid, RowError) as error:
        if len(record) == 1:
            problem = error if isinstance(error, RowError) else f"{error}; mend or remove it"
            rows.bad_row(f"row {before + 1}", problem)
        else:  # find the rows that are to blame
            for at in range(len(record)):
                _add(record.slice(at, 1), before + at, rows)
        return
    for number, row in enumerate(values, before + 1):
        rows.add(row, "row", number)
