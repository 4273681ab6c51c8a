"""Reads a CSV file as spreadsheets save it. Rows and columns in messages count from 1, as in the spreadsheet."""

import contextlib
import csv
import functools
import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from claret.errors import InputError, suggest, warn
from claret.geometry import Array
from claret.runtime.model.formats.text_files import name_key, read_text
from claret.session.data import numerals
from claret.session.data.arrow import from_texts, to_numpy
from claret.session.data.csv_layout import Layout, allow_long_cells, find_layout, lines_of

_BLOCK_BYTES = 2**22
_BLOCK_BYTES_PER_COLUMN = 2**10  # each column of each block has a fixed cost, and a block must hold a whole row
_BLOCK_CELLS = 2**16


@dataclass(frozen=True, eq=False)
class Table:
    path: Path
    header: list[str]  # empty if the file has none
    cells: pa.Table  # as text, with any indentation
    delimiter: str
    row_numbers: Array  # in the spreadsheet, where there may be titles and margins too
    column_numbers: list[int]

    @property
    def width(self) -> int:
        return len(self.column_numbers)

    def has(self, name: str) -> bool:
        return name_key(name) in self._columns_by_name

    def column(self, name: str) -> int:
        found = self._columns_by_name.get(name_key(name), [])
        if len(found) > 1:
            first, second = (self.column_numbers[at] for at in found[:2])
            raise InputError(f"{self.path}: the columns {first} and {second} are both called {name!r}")
        if not found:
            raise InputError(f"{self.path} has no column {name!r}; {suggest(name, self.header)}")
        return found[0]

    def texts(self, column: int) -> list[str]:
        return list(self._filled_cells(column).to_pylist())

    def labels(self, column: int) -> Array:
        """The column as numbers if all its cells are, else as text."""
        cells = self._filled_cells(column)
        if (numeric := numerals.are_numbers(cells)).all():
            return self.numbers([column])[:, 0]
        if numeric.mean() > 0.5:
            row = int(numeric.argmin())
            reason = f"holds {cells[row].as_py()!r}, which is not a number"
            if (np.nan_to_num(numerals.values(cells, self._decimal_mark)) % 1).any():  # no classes, but measurements
                raise self.problem(self.row_numbers[row], column, reason)
            warn(f"{self.problem(self.row_numbers[row], column, reason)}, so all labels are read as names of classes")
        return np.array(self.texts(column))

    def numbers(self, columns: list[int]) -> Array:
        """The values in these columns, which must all be finite."""
        values = np.empty((len(self.row_numbers), len(columns)))
        for at, column in enumerate(columns):
            cells = self._filled_cells(column)
            values[:, at] = found = numerals.values(cells, self._decimal_mark)
            if not (finite := np.isfinite(found)).all():
                row = int(finite.argmin())
                reason = numerals.describe_problem(cells.slice(row, 1), self._decimal_mark)
                raise self.problem(self.row_numbers[row], column, f"holds {cells[row].as_py()!r}, which {reason}")
        return values

    def problem(self, row: int, column: int, text: str) -> InputError:
        title = f" ({self.header[column]!r})" if self.header else ""
        return InputError(f"{self.path}: row {row}, column {self.column_numbers[column]}{title} {text}")

    @functools.cached_property
    def _columns_by_name(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for at, title in enumerate(self.header):
            found.setdefault(name_key(title), []).append(at)
        return found

    @functools.cached_property
    def _decimal_mark(self) -> str:
        return numerals.decimal_mark(self.cells.columns, self.delimiter)

    def _filled_cells(self, column: int) -> pa.ChunkedArray:
        """The cells without surrounding spaces. None may be empty."""
        cells = pc.utf8_trim_whitespace(self.cells.column(column))
        if not (filled := to_numpy(_are_filled(cells))).all():
            raise self.problem(self.row_numbers[filled.argmin()], column, "is empty")
        return cells


def read_table(path: Path, encoding: str | None = None) -> Table:
    contents = read_text(path, encoding, "name its encoding with --encoding").encode()
    with allow_long_cells():
        layout = find_layout(contents, path)
        cells = _read_plain_rows(contents, layout) or _read_rows(contents, layout, path)
    del contents
    pa.default_memory_pool().release_unused()
    return _without_margins(path, layout.header, cells, layout.delimiter, layout.first_row)


def _read_plain_rows(contents: bytes, layout: Layout) -> pa.Table | None:
    """The cells, read by Arrow. It is faster than `csv`, but needs rows of one width and passes over bad quotes."""
    if layout.is_padded or contents.find(b'"', layout.start) >= 0:
        return None
    names = [str(at) for at in range(layout.width)]
    block_size = min(max(_BLOCK_BYTES, layout.width * _BLOCK_BYTES_PER_COLUMN), 2**30)
    with contextlib.suppress(pa.ArrowInvalid):
        return pyarrow.csv.read_csv(
            pa.py_buffer(contents).slice(layout.start),
            pyarrow.csv.ReadOptions(column_names=names, block_size=block_size, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=layout.delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
        )
    return None


def _read_rows(contents: bytes, layout: Layout, path: Path, quote: str | None = '"') -> pa.Table:
    """The cells, read with `csv`. Short rows are filled up. An extra column has what long ones hold past the width."""
    lines = lines_of(contents, layout.start)
    width = layout.width
    reader = csv.reader(
        lines, delimiter=layout.delimiter, quotechar=quote, skipinitialspace=layout.is_padded, strict=True
    )
    numbers = itertools.count(layout.first_row)
    rows = (
        [*cells[:width], *[""] * (width - len(cells)), "".join(cells[width:])]
        for cells, _ in zip(reader, numbers, strict=False)
    )
    batches = []
    try:
        while block := list(itertools.islice(rows, 1 + _BLOCK_CELLS // width)):
            columns = map(from_texts, zip(*block, strict=True))
            trimmed = map(pc.utf8_rtrim_whitespace, columns) if layout.is_padded else columns
            batches.append(pa.record_batch(list(trimmed), [str(at) for at in range(width + 1)]))
    except csv.Error as error:
        if quote and layout.delimiter == "\t":  # many TSV files quote nothing, so their quotes are text
            return _read_rows(contents, layout, path, None)
        raise InputError(
            f"{path}: row {next(numbers)} opens a quote that is never closed, or that ends before its cell does; "
            'write a quote within a quoted cell twice, as in "a ""b"" c"'
        ) from error
    return pa.Table.from_batches(batches)


def _without_margins(path: Path, header: list[str], cells: pa.Table, delimiter: str, first_row: int) -> Table:
    """Drops the empty rows, and the columns without a name that are empty or, as row numbers do, come first."""
    filled = list(map(_are_filled, cells.columns))
    width = len(header) or cells.num_columns
    if filled[width:] and (strays := to_numpy(functools.reduce(pc.or_, filled[width:]))).any():
        row = first_row + strays.argmax()
        raise InputError(f"{path}: row {row} has a value past column {width}, the last that has a name")
    titles = header or [""] * width
    kept = [at for at in range(width) if titles[at] or (pc.any(filled[at]).as_py() and (at or not header))]
    filled_rows = functools.reduce(pc.or_, filled)
    rows = np.flatnonzero(to_numpy(filled_rows))
    cells = cells.select(kept)
    cells = cells.slice(0, len(rows)) if rows[-1] < len(rows) else cells.filter(filled_rows)  # a slice is no copy
    titles = [header[at] for at in kept] if header else []
    return Table(path, titles, cells, delimiter, first_row + rows, [at + 1 for at in kept])


def _are_filled(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.and_not(pc.binary_length(cells).cast(pa.bool_()), pc.utf8_is_space(cells))
