"""Finds a CSV file's header, below any titles, and reads its rows.

The separator is the header's, whatever the texts under it hold.
"""

import csv
import itertools
import re
import threading
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from claret.errors import InputError
from claret.runtime.model.formats.text_files import TextFile, name_key
from claret.session.data import numerals

BETWEEN_CELLS = "\0"  # in a record; no text file holds it

_DELIMITERS = "\t;|,"  # where several fit, the comma is the likeliest to be part of a cell
_NO_DELIMITER = "\x1f"  # for a single column
_TEXT_COLUMNS = ("text", "prompt")
_ROWS_TO_LOOK_AT = 50
_TOP_ROWS = 6  # where titles may stand
_LIMIT_LOCK = threading.Lock()
_FILLED = re.compile(r"[^\s\0]")


class CsvFile:
    """A file's header, which may be empty, and the rows under it."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._text = text = TextFile(path, encoding, "name its encoding with --encoding")
        if declared := re.fullmatch(r'(?ia)"?sep=([^\r\n"])"?\s+', next(text.lines(), "")):
            self.delimiter = declared[1]
            rows = _drop_titles(_first_rows(text, self.delimiter)[1:])
        else:
            self.delimiter, rows = _split_like_the_header(text)
        if not rows:
            raise InputError(f"{path} holds no rows")
        self._is_padded = rows[0].is_padded or self.delimiter == " "  # spaces are then no part of a cell
        if self._is_padded:
            rows = [row for row in _first_rows(text, self.delimiter, True) if row.number >= rows[0].number]
        if self.delimiter == " " and rows[0].cells[0] == "#" and rows[0].extent > 1:  # as np.savetxt writes a header
            del rows[0].cells[0]
        self.header = [] if _is_data(rows) else [cell.strip() for cell in rows[0].cells[: rows[0].extent]]
        if not (body := rows[1:] if self.header else rows):
            raise InputError(f"{path} has a header, but no rows")
        self.width = len(self.header) or max(len(row.cells) for row in rows)
        self._first = body[0]
        self._has_quotes = True
        if self.delimiter == "\t":
            try:
                deque(self._split(), 0)
            except InputError:  # many TSV files quote nothing, so their quotes are text
                self._has_quotes = False

    def records(self) -> Iterator[tuple[int, str]]:
        """Each filled row's number, and its cells with `BETWEEN_CELLS`. Short rows are filled up."""
        for number, record in self._split():
            missing = self.width - 1 - record.count(BETWEEN_CELLS)
            if missing < 0 and _FILLED.search(record.split(BETWEEN_CELLS, self.width)[-1]):
                raise InputError(f"{self._text.path}: row {number} has a value past column {self.width}, the last")
            if _FILLED.search(record):
                yield number, record + BETWEEN_CELLS * missing

    def _split(self) -> Iterator[tuple[int, str]]:
        lines = itertools.islice(self._text.lines(), self._first.lines_above, None)
        for number, line in enumerate(lines, self._first.number):
            if not (self._is_padded or (self._has_quotes and '"' in line)):
                yield number, line.rstrip("\r\n").replace(self.delimiter, BETWEEN_CELLS)
                continue
            reader = csv.reader(
                itertools.chain([line], lines), delimiter=self.delimiter, quotechar='"' if self._has_quotes else None,
                skipinitialspace=self._is_padded, strict=True,
            )  # fmt: skip
            try:
                with _allow_long_cells():
                    cells = next(reader)
            except csv.Error as error:
                raise InputError(
                    f"{self._text.path}: row {number} opens a quote that is never closed, or that ends before its "
                    'cell does; write a quote within a quoted cell twice, as in "a ""b"" c"'
                ) from error
            yield number, BETWEEN_CELLS.join(map(str.rstrip, cells) if self._is_padded else cells)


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
def _allow_long_cells() -> Iterator[None]:
    """Lifts the `csv` module's limit on a cell, which is one setting for the whole process."""
    with _LIMIT_LOCK:
        before = csv.field_size_limit(2**31 - 1)
        try:
            yield
        finally:
            csv.field_size_limit(before)


@_allow_long_cells()
def _first_rows(text: TextFile, delimiter: str, is_padded: bool = False) -> list[_Row]:
    """The file's first rows that are not empty."""
    reader = csv.reader(text.lines(), delimiter=delimiter, skipinitialspace=is_padded)
    rows = list[_Row]()
    lines_above = 0
    for number, cells in enumerate(reader, 1):
        if any(map(str.strip, cells)):
            rows.append(_Row(number, lines_above, cells))
        if len(rows) == _ROWS_TO_LOOK_AT:
            break
        lines_above = reader.line_num
    return rows


def _split_like_the_header(text: TextFile) -> tuple[str, list[_Row]]:
    """The delimiter whose table starts highest in the file, and the first rows of that table."""
    tables = {delimiter: _drop_titles(_first_rows(text, delimiter)) for delimiter in _DELIMITERS}
    tables = {delimiter: rows for delimiter, rows in tables.items() if rows and len(rows[0].cells) > 1}
    lines = _first_rows(text, _NO_DELIMITER)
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
    if best is None and _is_spaced(spaced := _drop_titles(_first_rows(text, " ", True))):
        return " ", spaced
    return (_NO_DELIMITER, lines) if best is None else (best, tables[best])


def _is_spaced(rows: list[_Row]) -> bool:
    """Whether rows that were split at spaces are a table, as `np.savetxt` and R write one, rather than sentences."""
    tabular = [row.extent for row in rows if 2 * sum(_are_numbers(row)) >= row.extent > 1]
    return bool(tabular) and rows[0].extent > 1 and 2 * Counter(tabular).most_common(1)[0][1] >= len(rows)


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
    return numerals.are_numbers(row.cells, with_gaps)
