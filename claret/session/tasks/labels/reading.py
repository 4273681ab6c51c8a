"""Reads labels as they are written: names, numbers, or lists of either."""

import ast
import contextlib
import functools
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from claret.errors import InputError
from claret.geometry import Array
from claret.runtime.model.formats.text_files import name_key
from claret.session.data.classes import class_key, class_names, is_number
from claret.session.data.dataset import Dataset
from claret.session.data.row import Row

IGNORED = -100  # the class index of a sample that does not count

_MOST_UNUSED_OUTPUTS = 100  # class numbers that would leave more, such as years, are names
_SEPARATOR = re.compile("[,;|]")
_LITERAL = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[-+.\de]++""")
_TRUTH = {"false": 0.0, "true": 1.0}


def numbered_names(count: int) -> list[str]:
    return [str(at) for at in range(count)]


def split_cell(text: str) -> list[str]:
    """The names in a cell such as "news|sport"."""
    return [part.strip() for part in _SEPARATOR.split(text) if part.strip()]


class Labels(ABC):
    """The labels in one column, or in several that hold a number each.

    Attributes:
        are_lists: Whether they are written as lists, or in several columns.
        are_arrays: Whether they come with a network's arrays, tables or images, rather than with texts.
        are_indices: Whether they are numbers in an array, so that a class's number is that of its output.
        listed_classes: The classes in the order of their numbers, where the file has one.
    """

    columns: list[str]
    are_lists: bool
    are_arrays = False
    are_indices = False
    listed_classes: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.items if self.table is None else self.table)

    def __str__(self) -> str:
        return f"the labels in {', '.join(map(repr, self.columns))}" if self.columns else "the labels"

    @functools.cached_property
    @abstractmethod
    def items(self) -> list[list[str]]:
        """The texts of each sample's labels. A blank cell has none."""

    @abstractmethod
    def problem(self, at: int, text: str) -> InputError:
        """An error about the sample at this place."""

    @functools.cached_property
    def table(self) -> Array | None:
        """A row of numbers for each sample; None unless all have equally many numbers, and nothing else."""
        numbers = [[float(x) if is_number(x) else _TRUTH.get(name_key(x)) for x in row] for row in self.items]
        if len({len(row) for row in numbers}) > 1 or not numbers[0] or any(None in row for row in numbers):
            return None
        return np.array(numbers)

    def table_for(self, names: Sequence[str]) -> Array | None:
        """The table, if it has a column for each of a head's outputs. Named columns are put in their order."""
        if self.table is None or self.table.shape[1] != len(names):
            return None
        if len(self.columns) <= 1 or list(names) == numbered_names(len(names)):
            return self.table
        places = {class_key(column): at for at, column in enumerate(self.columns)}
        order = [places.get(class_key(name), -1) for name in names]
        return None if -1 in order else self.table[:, order]

    def output_names(self) -> list[str]:
        """For a head with an output for each column of the table."""
        assert self.table is not None
        width = self.table.shape[1]
        return self.columns if width == len(self.columns) else numbered_names(width)

    def sets(self, known: Sequence[str] = ()) -> list[list[str]]:
        """Each row's labels. A cell is split, unless it is the name of a known class."""
        if self.are_lists:
            return self.items
        keys = set(map(class_key, known))
        return [row if not row or class_key(row[0]) in keys else split_cell(row[0]) for row in self.items]

    def singles(self) -> list[str]:
        """Each row's one label."""
        for at, items in enumerate(self.items):
            if len(items) != 1:
                problem = f"{len(items)} labels where one is needed," if items else "nothing"
                raise self.problem(at, f"has {problem} in {', '.join(map(repr, self.columns)) or 'its labels'}")
        return [items[0] for items in self.items]

    def classes(self) -> list[str]:
        """The names that a new head needs, for one label a sample."""
        if not self.are_indices or self.table is None or self.are_lists:
            names = class_names(self.singles())
            is_listed = set(map(class_key, names)) <= set(map(class_key, self.listed_classes))
            return list(self.listed_classes) if is_listed else names
        values = np.unique(self.table[self.table != IGNORED]).tolist() or [0]
        are_small = values[0] >= 0 and values[-1] < max(2 * len(values), _MOST_UNUSED_OUTPUTS)
        if are_small and not any(x % 1 for x in values):
            return numbered_names(int(values[-1]) + 1)
        return class_names(map(str, values))


class RowLabels(Labels):
    """The labels of rows of text."""

    def __init__(self, rows: Sequence[Row], columns: Sequence[str]) -> None:
        self._rows = rows
        self.columns = list(columns)
        self.listed_classes = rows[0].class_names(columns[0])
        if len(columns) > 1:
            self._cells: list[Any] = [[_number_in(row, column) for column in columns] for row in rows]
        else:
            self._cells = [_cell(row, columns[0]) for row in rows]
        self.are_lists = any(isinstance(cell, list) for cell in self._cells)

    @functools.cached_property
    def items(self) -> list[list[str]]:
        return [cell if isinstance(cell, list) else [cell] if cell else [] for cell in self._cells]

    def problem(self, at: int, text: str) -> InputError:
        return self._rows[at].problem(text)


class ArrayLabels(Labels):
    """The labels of data sets, one after another: numbers, or the names in a column or of folders."""

    are_arrays = True

    def __init__(self, parts: Sequence[Dataset]) -> None:
        self._parts = parts
        arrays = [np.asarray(part.labels) for part in parts]
        if not all(x.size for x in arrays):
            raise InputError("the data holds no labelled samples")
        arrays = [x.reshape(len(x), -1) for x in arrays]
        if len(widths := {x.shape[1] for x in arrays}) > 1:
            raise InputError(
                f"the training and the validation data have {' and '.join(map(str, widths))} labels a sample"
            )
        self.columns = list(parts[0].label_names)
        self.listed_classes = parts[0].listed_classes
        self.are_lists = widths != {1}
        self.are_indices = all(x.dtype.kind in "biuf" for x in arrays)
        self._values = np.concatenate([x.astype(float if self.are_indices else str) for x in arrays])
        if self.are_indices:
            self.table = self._values
            if not (finite := np.isfinite(self._values).all(1)).all():
                raise self.problem(int(finite.argmin()), "has a label that is NaN or infinite")

    @functools.cached_property
    def items(self) -> list[list[str]]:
        values, places = np.unique(self._values, return_inverse=True)
        texts = np.array([class_key(str(x)) if self.are_indices else x.strip() for x in values.tolist()], object)
        return list(texts[places.reshape(self._values.shape)].tolist())

    def problem(self, at: int, text: str) -> InputError:
        part = self._parts[0]
        place = at
        source = "the data"
        if at >= len(part):
            place -= len(part)
            part = self._parts[1]
            source = "the validation data"
        return InputError(f"{part.names[place] if part.names else f'sample {place + 1} of {source}'} {text}")


def _cell(row: Row, column: str) -> str | list[str]:
    value = row.get(column)
    if isinstance(value, str) and value.strip().startswith("["):
        value = parse_list(value.strip())
    if isinstance(value, list | tuple | set):
        return [_text(item, row, column) for item in value]
    return row.text(column) if value is None else _text(value, row, column)


def parse_list(text: str) -> Any:
    """As JSON, pandas or numpy writes a list into a CSV file. Any other text is a name."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    is_numpys = text.endswith("]") and not _LITERAL.sub("", text[1:-1]).strip()  # which has no commas
    try:
        return list(map(ast.literal_eval, _LITERAL.findall(text))) if is_numpys else ast.literal_eval(text)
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
    if not isinstance(cell, str) or not (is_number(cell) or name_key(cell) in _TRUTH):
        raise row.problem(f"has {cell!r:.40} in {column!r}, but each of several columns of labels holds a number")
    return cell
