"""Reads a CSV file as spreadsheets save it. Rows and columns in messages count from 1, as in the spreadsheet.

The first rows show the delimiter, the titles and the header. Arrow reads the rest, and keeps the cells as text.
"""

import contextlib
import csv
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from claret.errors import InputError, suggest, warn
from claret.geometry import Array
from claret.session.core.text_files import folded, read_text
from claret.session.datasets import numerals
from claret.session.datasets.arrow import from_texts, to_numpy

_DELIMITERS = "\t;,|"
_ROWS_TO_SNIFF = 200
_BYTES_TO_SNIFF, _FEWEST_TO_SNIFF = 2**20, 8
_BLOCK_BYTES = 2**22
_BLOCK_BYTES_PER_COLUMN = 2**10  # each column of each block has a fixed cost, and a block must hold a whole row


class _Row(NamedTuple):
    number: int
    start: int  # in the file's bytes
    cells: list[str]


@dataclass(frozen=True, eq=False)
class Table:
    path: Path
    header: list[str]  # empty if the file has none
    cells: pa.Table
    delimiter: str
    row_numbers: Array  # in the spreadsheet, where there may be titles and margins too
    column_numbers: list[int]

    @property
    def width(self) -> int:
        return len(self.column_numbers)

    def has(self, name: str) -> bool:
        return folded(name) in self._columns_by_name

    def column(self, name: str) -> int:
        found = self._columns_by_name.get(folded(name), [])
        if len(found) > 1:
            first, second = (self.column_numbers[at] for at in found[:2])
            raise InputError(f"{self.path}: the columns {first} and {second} are both called {name!r}")
        if not found:
            raise InputError(f"{self.path} has no column {name!r}; {suggest(name, self.header)}")
        return found[0]

    def texts(self, column: int) -> list[str]:
        return list(self._filled(column).to_pylist())

    def labels(self, column: int) -> Array:
        """Numbers if all are, else text."""
        cells = self._filled(column)
        if (numeric := numerals.are_numbers(cells)).all():
            return self.numbers([column])[:, 0]
        if numeric.mean() > 0.5:
            row = int(numeric.argmin())
            fault = f"holds {cells[row].as_py()!r}, which is not a number, so all labels are read as names of classes"
            warn(str(self.problem(self.row_numbers[row], column, fault)))
        return np.array(self.texts(column))

    def numbers(self, columns: list[int]) -> Array:
        """All are finite."""
        values = np.empty((len(self.row_numbers), len(columns)))
        for at, column in enumerate(columns):
            cells = self._filled(column)
            values[:, at] = found = numerals.values(cells, self._decimal_mark)
            if not (finite := np.isfinite(found)).all():
                row = int(finite.argmin())
                fault = numerals.fault(cells.slice(row, 1), self._decimal_mark)
                raise self.problem(self.row_numbers[row], column, f"holds {cells[row].as_py()!r}, which {fault}")
        return values

    def problem(self, row: int, column: int, text: str) -> InputError:
        title = f" ({self.header[column]!r})" if self.header else ""
        return InputError(f"{self.path}: row {row}, column {self.column_numbers[column]}{title} {text}")

    @functools.cached_property
    def _columns_by_name(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for at, title in enumerate(self.header):
            found.setdefault(folded(title), []).append(at)
        return found

    @functools.cached_property
    def _decimal_mark(self) -> str:
        return numerals.decimal_mark(self.cells.to_batches(), self.delimiter)

    def _filled(self, column: int) -> pa.ChunkedArray:
        cells = self.cells.column(column)
        if not (filled := to_numpy(_are_filled(cells))).all():
            raise self.problem(self.row_numbers[filled.argmin()], column, "is empty")
        return cells


def read_table(path: Path, encoding: str | None = None) -> Table:
    contents = read_text(path, encoding, "name its encoding with --encoding").encode()
    try:
        declared = re.match(rb'"?sep=([^\r\n"\x80-\xff])"?[ \t]*[\r\n]', contents, re.IGNORECASE)
        delimiter = declared[1].decode() if declared else max(_DELIMITERS, key=functools.partial(_regularity, contents))
        first_rows = _first_rows(contents, delimiter)[bool(declared) :]
        if not first_rows:
            raise InputError(f"{path} holds no rows")
        header, body = _header_and_body(first_rows)
        if not body:
            hint = f"; is its encoding really {encoding}?" if encoding else ""
            raise InputError(f"{path} has a header, but no rows{hint}")
        cells = _read_cells(contents, delimiter, body[0], max(len(header), *(len(row.cells) for row in body)))
    except (csv.Error, pa.ArrowInvalid) as error:
        raise InputError(f"{path} is not a CSV file: {error}") from error
    last_cell = next(filter(None, (column[-1].as_py() for column in reversed(cells.columns))), "")
    if re.search("[\r\n]", last_cell) and not contents.rstrip(b" \t\r\n" + delimiter.encode()).endswith(b'"'):
        raise InputError(f"{path}: row {body[0].number + len(cells) - 1} opens a quote that is never closed")
    del contents
    pa.default_memory_pool().release_unused()
    return _without_margins(path, header, cells, delimiter, body[0].number)


def _lines(contents: bytes, start: int = 0) -> Iterator[str]:
    (file := io.BytesIO(contents)).seek(start)
    return io.TextIOWrapper(file, "utf-8", newline="")


def _records(lines: Iterator[str], delimiter: str, first_row: int = 1) -> Iterator[tuple[list[str], int]]:
    """Each row's cells, with the count of lines read so far."""
    reader, row = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), first_row
    try:
        for cells in reader:
            yield cells, reader.line_num
            row += 1
    except csv.Error as error:
        raise csv.Error(f"row {row} may open a quote that is never closed ({error})") from error


def _first_rows(contents: bytes, delimiter: str) -> list[_Row]:
    """Without the empty ones."""
    lines, passed = itertools.tee(_lines(contents))
    rows, start, line_count = list[_Row](), 0, 0
    for number, (cells, end) in enumerate(_records(lines, delimiter), 1):
        if any(cells := [cell.strip() for cell in cells]):
            rows.append(_Row(number, start, cells))
        if len(rows) >= (_ROWS_TO_SNIFF if start < _BYTES_TO_SNIFF else _FEWEST_TO_SNIFF):
            break
        start += len("".join(itertools.islice(passed, end - line_count)).encode())
        line_count = end
    return rows


def _regularity(contents: bytes, delimiter: str) -> int:
    """How many of the first rows have the commonest width. A comma counts for less, since it may be decimal."""
    try:
        widths = Counter(len(row.cells) for row in _first_rows(contents, delimiter))
    except csv.Error:
        return 0
    if widths[1] > widths.total() / 2:
        return 0
    return max((count for width, count in widths.items() if width > 1), default=0) * (1 if delimiter == "," else 2)


def _header_and_body(rows: list[_Row]) -> tuple[list[str], list[_Row]]:
    """The header is empty if there is none. Titles above it are dropped."""
    usual = Counter(sum(map(bool, row.cells)) for row in rows).most_common(1)[0][0]
    while len(rows) > 1 and _is_title(rows[0].cells, rows[1].cells, usual):
        rows = rows[1:]
    first = rows[0].cells
    if _are_all_numbers(first) or (len(rows) > 1 and _is_like(first, rows[1].cells)):
        return [], rows
    return first[: max(at + 1 for at, title in enumerate(first) if title)], rows[1:]


def _is_title(cells: list[str], below: list[str], usual: int) -> bool:
    count = sum(map(bool, cells))
    return count < usual and not _are_all_numbers(cells) and (not any(_are_numbers(below)) or count == 1 < usual - 1)


def _is_like(first: list[str], second: list[str]) -> bool:
    """Whether two rows have their numbers in the same columns, and so are both data."""
    return any(_are_numbers(first)) and any(
        _are_numbers(first, with_gaps) == _are_numbers(second, with_gaps) for with_gaps in (True, False)
    )


def _are_all_numbers(cells: list[str]) -> bool:
    return all(_are_numbers([cell for cell in cells if cell]))


def _are_numbers(cells: list[str], with_gaps: bool = True) -> list[bool]:
    return list(numerals.are_numbers(from_texts(cells), with_gaps).tolist())


def _read_cells(contents: bytes, delimiter: str, first: _Row, width: int) -> pa.Table:
    """Arrow needs rows of one width, and no space before an opening quote. Other files are written again to suit it."""
    if not re.search(rb' "(?<=[\r\n %b] ")' % re.escape(delimiter.encode()), contents):
        with contextlib.suppress(pa.ArrowInvalid):
            return _parsed(memoryview(contents)[first.start :], delimiter, width)
    with io.TextIOWrapper(even := io.BytesIO(), "utf-8", newline="") as file:
        writer = csv.writer(file)
        for cells, _ in _records(_lines(contents, first.start), delimiter, first.number):
            writer.writerow([*cells[:width], *[""] * (width - len(cells)), "".join(cells[width:])])
        file.flush()
        return _parsed(even.getvalue(), ",", width + 1)


def _parsed(contents: bytes | memoryview, delimiter: str, width: int) -> pa.Table:
    names = [str(at) for at in range(width)]
    block_size = min(max(_BLOCK_BYTES, width * _BLOCK_BYTES_PER_COLUMN), 2**30)
    batches = pyarrow.csv.open_csv(
        pa.py_buffer(contents),
        pyarrow.csv.ReadOptions(column_names=names, block_size=block_size, use_threads=False),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False),
        pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
    )
    return pa.Table.from_batches(
        [pa.record_batch(list(map(pc.utf8_trim_whitespace, batch.columns)), names) for batch in batches]
    )


def _without_margins(path: Path, header: list[str], cells: pa.Table, delimiter: str, first_row: int) -> Table:
    """Drops the empty rows, and the columns without a name that are empty or, as row numbers do, come first."""
    filled, width = list(map(_are_filled, cells.columns)), len(header) or cells.num_columns
    if filled[width:] and (strays := to_numpy(functools.reduce(pc.or_, filled[width:]))).any():
        row = first_row + strays.argmax()
        raise InputError(f"{path}: row {row} has a value past column {width}, the last that has a name")
    titles = header or [""] * width
    kept = [at for at in range(width) if titles[at] or (pc.any(filled[at]).as_py() and (at or not header))]
    filled_rows = functools.reduce(pc.or_, filled)
    rows, cells = np.flatnonzero(to_numpy(filled_rows)), cells.select(kept)
    cells = cells.slice(0, len(rows)) if rows[-1] < len(rows) else cells.filter(filled_rows)  # a slice is no copy
    titles = [header[at] for at in kept] if header else []
    return Table(path, titles, cells, delimiter, first_row + rows, [at + 1 for at in kept])


def _are_filled(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.binary_length(cells).cast(pa.bool_())
