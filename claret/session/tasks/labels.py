"""Reads the labels of rows of text as they are written: names, numbers, or lists of either."""

import ast
import functools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from claret.geometry import Array
from claret.runtime.model.formats.text_files import folded
from claret.session.data.rows import Row

_SEPARATOR = re.compile("[,;|]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_TRUTH = {"false": 0.0, "true": 1.0}


def class_key(name: str) -> str:
    """Equal for the spellings of one class. pandas writes 1.0 for 1 once a column has held a blank."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", folded(name))


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text)) and math.isfinite(float(text))


def class_names(texts: Iterable[str]) -> list[str]:
    """Each class in its first spelling. They are sorted, and numbers by their values."""
    first = {class_key(text): text for text in reversed(list(texts))}
    if all(map(is_number, first)):
        return sorted(first, key=float)
    return [first[key] for key in sorted(first)]


def split_cell(text: str) -> list[str]:
    """The names in a cell such as "news|sport"."""
    return [part.strip() for part in _SEPARATOR.split(text) if part.strip()]


class Labels:
    """The labels in one column, or in several that hold a number each.

    Attributes:
        items: The texts of each row's labels. A blank cell has none.
        are_lists: Whether they are written as lists, or in several columns.
    """

    def __init__(self, rows: list[Row], columns: Sequence[str]) -> None:
        self.rows = rows
        self.columns = list(columns)
        if len(columns) > 1:
            cells: list[Any] = [[_number_in(row, column) for column in columns] for row in rows]
        else:
            cells = [_cell(row, columns[0]) for row in rows]
        self.are_lists = any(isinstance(cell, list) for cell in cells)
        self.items: list[list[str]] = [cell if isinstance(cell, list) else [cell] if cell else [] for cell in cells]

    def __str__(self) -> str:
        return f"the labels in {', '.join(map(repr, self.columns))}"

    @functools.cached_property
    def table(self) -> Array | None:
        """A row of numbers for each; None unless all have equally many numbers, and nothing else."""
        numbers = [[float(x) if is_number(x) else _TRUTH.get(folded(x)) for x in row] for row in self.items]
        if len({len(row) for row in numbers}) > 1 or not numbers[0] or any(None in row for row in numbers):
            return None
        return np.array(numbers)

    def table_for(self, names: Sequence[str]) -> Array | None:
        """The table, if it has a column for each of a head's outputs. Named columns are put in their order."""
        if self.table is None or self.table.shape[1] != len(names):
            return None
        if len(self.columns) == 1:
            return self.table
        places = {class_key(column): at for at, column in enumerate(self.columns)}
        order = [places.get(class_key(name), -1) for name in names]
        return None if -1 in order else self.table[:, order]

    def output_names(self) -> list[str]:
        """For a head with an output for each column of the table."""
        assert self.table is not None
        width = self.table.shape[1]
        return self.columns if width == len(self.columns) else [str(at) for at in range(width)]

    def sets(self, known: Sequence[str] = ()) -> list[list[str]]:
        """Each row's labels. A cell is split, unless it is the name of a known class."""
        if self.are_lists:
            return self.items
        keys = set(map(class_key, known))
        return [row if not row or class_key(row[0]) in keys else split_cell(row[0]) for row in self.items]

    def singles(self) -> list[str]:
        """Each row's one label."""
        for row, items in zip(self.rows, self.items, strict=True):
            if len(items) != 1:
                problem = f"{len(items)} labels where one is needed," if items else "nothing"
                raise row.problem(f"has {problem} in {', '.join(map(repr, self.columns))}")
        return [items[0] for items in self.items]


def _cell(row: Row, column: str) -> str | list[str]:
    value = row.get(column)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, str) and value.strip().startswith("["):
        value = _parse_list(value.strip())
    if isinstance(value, list | tuple | set):
        return [_text(item, row, column) for item in value]
    return row.text(column) if value is None else _text(value, row, column)


def _parse_list(text: str) -> Any:
    """As JSON or pandas writes a list into a CSV file. Any other text is a name."""
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text


def _text(value: Any, row: Row, column: str) -> str:
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, str | int | float) or (isinstance(value, float) and not math.isfinite(value)):
        raise row.problem(f"has {value!r:.40} in {column!r}, which is no name and no finite number")
    return str(value).lower() if isinstance(value, bool) else str(value).strip()


def _number_in(row: Row, column: str) -> str:
    cell = _cell(row, column)
    if not isinstance(cell, str) or not (is_number(cell) or folded(cell) in _TRUTH):
        raise row.problem(f"has {cell!r:.40} in {column!r}, but each of several columns of labels holds a number")
    return cell
