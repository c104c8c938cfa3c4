"""CSV and TSV. The header is the first line that has the wanted columns, whatever divides them."""

from __future__ import annotations

import csv
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from elastic_gpt.data import fields
from elastic_gpt.data.batches import Batch
from elastic_gpt.data.fields import Pairs, RowError
from elastic_gpt.data.rows import Rows

_HEADER_WITHIN = 20  # lines, for a spreadsheet may have a title above it
_TRIAL_LINES = 1000
_ROWS_IN_A_BATCH = 256


def read_table(blocks: Iterable[bytes], rows: Rows) -> Iterator[Batch]:
    csv.field_size_limit(fields.MAX_ROW_BYTES)
    lines = _lines(blocks, rows)
    start = list(itertools.islice(lines, _TRIAL_LINES))
    if not any(map(str.strip, start)):
        return
    above, dialect = _find_header(start, rows)
    if any(line.strip(",;\t|\n ") and not line.startswith("sep=") for line in start[:above]):
        rows.account.warn_once(f"{rows.file.name}: left out the {above} line(s) above the header")
    if dialect["delimiter"] == "\t" and not _quotes_are_markup(start[above:], dialect):
        dialect["quoting"] = csv.QUOTE_NONE
    reader = csv.reader(itertools.chain(start[above:], lines), strict=True, **dialect)
    header = next(reader)
    for count in itertools.count(1):
        line = above + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            rows.bad_row(f"line {line}", f"broken CSV ({error}); mend its quotes")
            continue
        if cells is None:
            return
        # Joining files with `cat` repeats their header.
        if any(map(str.strip, cells)) and [cells[0].lstrip("\ufeff"), *cells[1:]] != header:
            _add(header, cells, line, rows)
        if count % _ROWS_IN_A_BATCH == 0:
            yield from rows.take()


def _add(header: list[str], cells: list[str], line: int, rows: Rows) -> None:
    # A divider at the end of every line adds a cell, but in a table of one column it may be text.
    extra = cells[len(header) :]
    missing = header[len(cells) :]
    if any(extra) or (extra and len(header) == 1) or any(missing):
        problem = f"{len(cells)} cell(s) under a header of {len(header)}"
        rows.bad_row(f"line {line}", f"{problem}; put text that has dividers or lines in quotes")
    else:
        rows.add(Pairs(zip(header, cells, strict=False)), "line", line)


def _lines(blocks: Iterable[bytes], rows: Rows) -> Iterator[str]:
    rest = bytearray()
    for block in blocks:
        whole, newline, tail = block.rpartition(b"\n")
        if newline:
            yield from io.StringIO((rest + whole + newline).decode(), newline="\n")
            rest.clear()
        rest += tail
        if len(rest) > fields.MAX_ROW_BYTES:
            raise rows.bad_file(f": {fields.too_long()}")
    if rest:
        yield rest.decode()


def _find_header(lines: list[str], rows: Rows) -> tuple[int, dict[str, Any]]:
    """The number of lines above the header, and the options of `csv.reader`."""
    dividers = "\t,;|" if rows.file.suffix == ".tsv" else ",;\t|"
    problems = []
    for above, line in enumerate(lines[:_HEADER_WITHIN]):
        for divider in dividers:
            spaced = divider in line and line.count(divider) == line.count(f"{divider} ")
            dialect = {"delimiter": divider, "skipinitialspace": spaced}
            names: list[str] = []
            try:
                names = next(csv.reader([line], strict=True, **dialect))  # type: ignore[arg-type]
                rows.wanted.columns(names)
            except csv.Error:
                continue
            except RowError as error:
                if names:
                    problems.append((above, -len(names), str(error)))
            else:
                if not _is_data(names, lines[:above], divider):
                    return above, dialect
    above, _, problem = min(problems, default=(0, 0, "there is no header; add one"))
    raise rows.bad_file(f", line {above + 1}: {problem}")


def _is_data(cells: list[str], above: list[str], divider: str) -> bool:
    """A row may hold the word `text` too. Then a line above it, the header, is as full as it is."""

    def filled(row: list[str]) -> int:
        return sum(bool(cell.strip()) for cell in row)

    rows = [line.split(divider) for line in above if not line.startswith(("#", "sep="))]
    has_a_number = bool(rows) and any(cell.strip().isdecimal() for cell in cells)
    return has_a_number or any(filled(row) >= max(filled(cells), 2) for row in rows)


def _quotes_are_markup(lines: list[str], dialect: dict[str, Any]) -> bool:
    """Spreadsheets quote cells in TSV as in CSV. Most programs write a quote as it is."""
    reader = csv.reader(lines, strict=True, **dialect)
    try:
        for _ in reader:
            pass
    except csv.Error:
        return reader.line_num == _TRIAL_LINES  # the trial may have ended inside a cell
    return True
