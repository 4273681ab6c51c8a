"""A table as spreadsheets save it. Rows and columns in messages count from 1, as in the spreadsheet."""

import contextlib
import functools
import itertools
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from claret.errors import InputError, suggest, warn
from claret.geometry import Array
from claret.runtime.model.formats.text_files import name_key
from claret.session.data import numerals
from claret.session.data.csv_layout import BETWEEN_CELLS, CsvFile

_BLOCK_CELLS = 2**16
_CELLS_TO_VOTE = 10_000  # on the decimal mark


@dataclass(frozen=True, eq=False)
class Table:
    path: Path
    header: list[str]  # empty if the file has none
    records: list[str]  # each row's cells in one string, which numpy parses quickly and which takes little memory
    delimiter: str
    row_numbers: Sequence[int]  # in the spreadsheet, where there may be titles and margins too
    places: list[int]  # of the columns among a record's cells
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by column, where the file lists them

    @property
    def width(self) -> int:
        return len(self.places)

    def has(self, name: str) -> bool:
        return name_key(name) in self._columns_by_name

    def column(self, name: str) -> int:
        found = self._columns_by_name.get(name_key(name), [])
        if len(found) > 1:
            first, second = (self.places[at] + 1 for at in found[:2])
            raise InputError(f"{self.path}: the columns {first} and {second} are both called {name!r}")
        if not found:
            raise InputError(f"{self.path} has no column {name!r}; {suggest(name, self.header)}")
        return found[0]

    def texts(self, column: int) -> list[str]:
        """The cells without surrounding spaces. None may be empty."""
        place = self.places[column]
        cells = [record.split(BETWEEN_CELLS, place + 1)[place].strip() for record in self.records]
        if "" in cells:
            raise self.problem(cells.index(""), column, "is empty")
        return cells

    def labels(self, column: int) -> Array:
        """The column as numbers if all its cells are, else as text."""
        cells = self.texts(column)
        if all(numeric := numerals.are_numbers(cells)):
            return self.numbers([column])[:, 0]
        if 2 * sum(numeric) > len(cells):
            row = numeric.index(False)
            problem = self.problem(row, column, f"holds {cells[row]!r}, which is not a number")
            if any(numerals.value(cell, self._decimal_mark) % 1 > 0 for cell in set(cells)):
                raise problem  # no classes, but measurements
            warn(f"{problem}, so all labels are read as names of classes")
        return np.array(cells)

    def numbers(self, columns: list[int]) -> Array:
        """The values in these columns, which must all be finite."""
        values = np.empty((len(self.records), len(columns)))
        step = 1 + _BLOCK_CELLS // self.width
        first = self.records[0].split(BETWEEN_CELLS)
        is_plain = np.array([first[self.places[column]].rstrip()[-1:].isdigit() for column in columns], bool)
        for group in filter(np.any, (is_plain, ~is_plain)):  # a column of TRUE or 5% does not slow the others
            own = list(itertools.compress(columns, group))
            for start in range(0, len(values), step):
                values[start : start + step, group] = self._parse_block(start, self.records[start : start + step], own)
        return values

    def problem(self, row: int, column: int, text: str) -> InputError:
        title = f" ({self.header[column]!r})" if self.header else ""
        return InputError(f"{self.path}: row {self.row_numbers[row]}, column {self.places[column] + 1}{title} {text}")

    def _parse_block(self, start: int, records: list[str], columns: list[int]) -> Array:
        """numpy parses plain numbers quickly. Where it fails, each spelling in the block is parsed once."""
        mark = self._decimal_mark
        places = [self.places[column] for column in columns]
        plain = [record.replace(".", "?").replace(",", ".") for record in records] if mark == "," else records
        with contextlib.suppress(ValueError):
            values = np.loadtxt(plain, comments=None, delimiter=BETWEEN_CELLS, usecols=places, ndmin=2)
            if np.isfinite(values).all():
                return values
        parse = functools.cache(functools.partial(numerals.value, mark=mark))
        rows = [record.split(BETWEEN_CELLS) for record in records]
        values = np.array([[parse(cells[place]) for place in places] for cells in rows])
        for row, at in np.argwhere(~np.isfinite(values)).tolist():
            cell = rows[row][places[at]].strip()
            reason = f"holds {cell!r}, which {numerals.describe_problem(cell, mark)}" if cell else "is empty"
            raise self.problem(start + row, columns[at], reason)
        return values

    @functools.cached_property
    def _columns_by_name(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for at, title in enumerate(self.header):
            found.setdefault(name_key(title), []).append(at)
        return found

    @functools.cached_property
    def _decimal_mark(self) -> str:
        if not any("," in record for record in self.records):
            return "."
        cells = (cell for record in self.records for cell in record.split(BETWEEN_CELLS) if "," in cell or "." in cell)
        return numerals.decimal_mark(itertools.islice(cells, _CELLS_TO_VOTE), self.delimiter)


def read_table(path: Path, encoding: str | None = None) -> Table:
    """Drops the columns without a name that are empty or, as row numbers do, come first."""
    file = CsvFile(path, encoding)
    numbers = array("q")
    records = []
    titles = file.header or [""] * file.width
    unused = {at for at, title in enumerate(titles) if not title}
    index = unused & {0} if file.header else set()
    for number, record in file.records():
        numbers.append(number)
        records.append(record)
        if unused > index:
            cells = record.split(BETWEEN_CELLS)
            unused = index | {at for at in unused if not cells[at].strip()}
    places = [at for at in range(file.width) if at not in unused]
    return Table(path, [titles[at] for at in places] if file.header else [], records, file.delimiter, numbers, places)
