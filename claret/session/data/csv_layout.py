"""Finds a CSV file's header, below any titles. The separator is the header's, whatever the texts under it hold."""

import csv
import io
import itertools
import re
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from claret.errors import InputError
from claret.runtime.model.formats.text_files import name_key
from claret.session.data import numerals
from claret.session.data.arrow import from_texts

_DELIMITERS = "\t;|,"  # where several fit, the comma is the likeliest to be part of a cell
_NO_DELIMITER = "\x1f"  # for a single column
_TEXT_COLUMNS = ("text", "prompt")
_ROWS_TO_LOOK_AT = 50
_TOP_ROWS = 6  # where titles may stand
_LIMIT_LOCK = threading.Lock()


@dataclass(frozen=True)
class Layout:
    """The header, which may be empty, and where and how the rows under it are written."""

    header: list[str]
    delimiter: str
    is_padded: bool  # with spaces after each delimiter, which are then no part of a cell
    width: int
    first_row: int
    start: int  # in the file's bytes


class _Row(NamedTuple):
    number: int
    lines_above: int
    cells: list[str]

    @property
    def extent(self) -> int:
        """How many cells it has, up to the last filled one."""
        return max(at + 1 for at, cell in enumerate(self.cells) if cell.strip())

    @property
    def is_padded(self) -> bool:
        return any(cell.startswith(" ") for cell in self.cells[1:])


@contextmanager
def allow_long_cells() -> Iterator[None]:
    """Lifts the `csv` module's limit on a cell, which is one setting for the whole process."""
    with _LIMIT_LOCK:
        before = csv.field_size_limit(2**31 - 1)
        try:
            yield
        finally:
            csv.field_size_limit(before)


def lines_of(contents: bytes, start: int = 0) -> Iterator[str]:
    file = io.BytesIO(contents)
    file.seek(start)
    return io.TextIOWrapper(file, "utf-8", newline="")


def find_layout(contents: bytes, path: Path) -> Layout:
    if declared := re.match(rb'"?sep=([^\r\n"\x80-\xff])"?[ \t]*[\r\n]', contents, re.IGNORECASE):
        delimiter = declared[1].decode()
        rows = _drop_titles(_first_rows(contents, delimiter)[1:])
    else:
        delimiter, rows = _split_like_the_header(contents)
    if not rows:
        raise InputError(f"{path} holds no rows")
    is_padded = rows[0].is_padded
    if is_padded:
        rows = [row for row in _first_rows(contents, delimiter, is_padded) if row.number >= rows[0].number]
    header = [] if _is_data(rows) else [cell.strip() for cell in rows[0].cells[: rows[0].extent]]
    if not (body := rows[1:] if header else rows):
        raise InputError(f"{path} has a header, but no rows")
    start = sum(len(line.encode()) for line in itertools.islice(lines_of(contents), body[0].lines_above))
    return Layout(header, delimiter, is_padded, max(len(row.cells) for row in rows), body[0].number, start)


def _first_rows(contents: bytes, delimiter: str, is_padded: bool = False) -> list[_Row]:
    """The file's first rows that are not empty."""
    reader = csv.reader(lines_of(contents), delimiter=delimiter, skipinitialspace=is_padded)
    rows = list[_Row]()
    lines_above = 0
    for number, cells in enumerate(reader, 1):
        if any(map(str.strip, cells)):
            rows.append(_Row(number, lines_above, cells))
        if len(rows) == _ROWS_TO_LOOK_AT:
            break
        lines_above = reader.line_num
    return rows


def _split_like_the_header(contents: bytes) -> tuple[str, list[_Row]]:
    """The delimiter whose table starts highest in the file, and the first rows of that table."""
    tables = {delimiter: _drop_titles(_first_rows(contents, delimiter)) for delimiter in _DELIMITERS}
    tables = {delimiter: rows for delimiter, rows in tables.items() if rows and len(rows[0].cells) > 1}
    lines = _first_rows(contents, _NO_DELIMITER)
    if named := next(
        (lines[at:] for at, row in enumerate(lines[:_TOP_ROWS]) if name_key(row.cells[0]) in _TEXT_COLUMNS), None
    ):
        tables[_NO_DELIMITER] = named

    def rank(delimiter: str) -> tuple[bool, int, int]:
        rows = tables[delimiter]
        widths = [len(row.cells) for row in rows]
        may_be_title = widths[0] > 1 and 1 in widths[:_TOP_ROWS]
        return may_be_title, rows[0].lines_above, -widths.count(widths[0])

    best = min(tables, key=rank, default=None)
    return (_NO_DELIMITER, lines) if best is None else (best, tables[best])


def _drop_titles(rows: list[_Row]) -> list[_Row]:
    usual = Counter(row.extent for row in rows).most_common(1)[0][0] if rows else 0
    while len(rows) > 1 and _is_title(rows, usual):
        rows = rows[1:]
    return rows


def _is_title(rows: list[_Row], usual_extent: int) -> bool:
    """Whether the first row is narrower than the table, and neither data nor a header."""
    first, second = rows[:2]
    if first.extent >= usual_extent or _are_all_numbers(first):
        return False
    if any(_are_numbers(second)):  # no header follows
        return first.extent == 1 and usual_extent > 2
    is_name = len(first.cells) == 1 and first.cells[0].isidentifier() and second.number == first.number + 1
    return not (is_name and second.is_padded and not any(_are_numbers(rows[-1])))  # that of a column of sentences


def _is_data(rows: list[_Row]) -> bool:
    """Whether the first row is no header: it has only numbers, or has them in the same columns as the second."""
    first = rows[0]
    if _are_all_numbers(first):
        return True
    return (
        len(rows) > 1
        and any(_are_numbers(first))
        and any(_are_numbers(first, with_gaps) == _are_numbers(rows[1], with_gaps) for with_gaps in (True, False))
    )


def _are_all_numbers(row: _Row) -> bool:
    return all(is_number or not cell.strip() for cell, is_number in zip(row.cells, _are_numbers(row), strict=True))


def _are_numbers(row: _Row, with_gaps: bool = True) -> list[bool]:
    return list(numerals.are_numbers(from_texts([cell.strip() for cell in row.cells]), with_gaps).tolist())
