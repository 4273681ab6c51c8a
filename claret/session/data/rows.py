"""Rows of text, from a file, a split's files or a list."""

import bisect
import functools
import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from claret.errors import InputError, suggest
from claret.runtime.model.files import FilePath
from claret.runtime.model.formats import text_files
from claret.session.data.row_files import Item, read_items
from claret.session.data.split_files import Split, SplitFolder
from claret.session.data.spool import Spool

Data = FilePath | Iterable[Mapping[str, Any] | str]

name_key = functools.lru_cache(1024)(text_files.name_key)  # every row has the same few names


@dataclass(frozen=True)
class Columns:
    """The user's choice among the columns of rows.

    Attributes:
        renamed: For each new name, the columns that it replaces. The texts of several are joined by empty lines.
    """

    renamed: Mapping[str, Sequence[str]] = field(default_factory=dict)
    ignored: Sequence[str] = ()

    @classmethod
    def parse(cls, pairs: Iterable[str], ignored: Sequence[str] = ()) -> "Columns":
        """From texts like "prompt=question"."""
        renamed = {}
        for pair in pairs:
            name, _, sources = map(str.strip, pair.partition("="))
            if not name or not sources:
                raise InputError(f"--column takes a field and its column, as in prompt=question, not {pair!r}")
            renamed[name_key(name)] = [source.strip() for source in sources.split("+")]
        return cls(renamed, ignored)

    @functools.cached_property
    def hidden(self) -> set[str]:
        return set(map(name_key, itertools.chain(self.renamed, self.ignored, *self.renamed.values())))


@dataclass(frozen=True)
class Row:
    """A row of the data, and its place for messages. Its fields are found in any letter case.

    Attributes:
        fields: As the data has them. `names`, `get` and `text` see them as `columns` says.
        classes: For each column whose file names its classes, those names in their order.
    """

    place: str
    fields: Mapping[str, Any]
    columns: Columns = Columns()
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        own = (name for name in map(str, self.fields) if name_key(name) not in self.columns.hidden)
        return [*self.columns.renamed, *own]

    def has(self, name: str) -> bool:
        value = self.get(name)
        return bool(value.strip()) if isinstance(value, str) else value is not None

    def get(self, name: str) -> Any:
        if not (sources := self.columns.renamed.get(key := name_key(name))):
            return None if key in self.columns.hidden else self._read_field(name)
        if len(sources) == 1:
            return self._read_field(sources[0])
        original = Row(self.place, self.fields)
        return "\n\n".join(original.text(source) for source in sources if original.has(source))

    def text(self, name: str) -> str:
        if (value := self.get(name)) is None and name_key(name) not in map(name_key, self.names):
            raise self.problem(f"has no {name!r}; {suggest(name, self.names)}")
        source = "+".join(self.columns.renamed.get(name_key(name), [name]))
        if isinstance(value, dict | list | bytes):
            raise self.problem(f"has a {type(value).__name__} in {source!r}, which must be text")
        if value is None or not str(value).strip():
            raise self.problem(f"has nothing in {source!r}")
        return value if isinstance(value, str) else json.dumps(value, default=str)

    def class_names(self, name: str) -> Sequence[str]:
        """The classes that the file lists for a field, in its own order. Empty if it lists none."""
        source = name_key(self.columns.renamed.get(name_key(name), [name])[0])
        return next((names for column, names in self.classes.items() if name_key(column) == source), ())

    def problem(self, text: str) -> InputError:
        return InputError(f"{self.place} {text}")

    def _read_field(self, name: str) -> Any:
        found = self._by_name.get(name_key(name), [])
        if len(found) > 1:
            raise self.problem(f"has several fields called {name!r}")
        return found[0] if found else None

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Any]]:
        values: dict[str, list[Any]] = {}
        for key, value in self.fields.items():
            try:
                values.setdefault(name_key(str(key)), []).append(_plain_value(value))
            except RecursionError:
                raise self.problem(f"is nested too deeply in {key!r}") from None
        return values


class Rows(Sequence[Row]):
    """Sequences of rows, one after another. Unlike a list, it reads a row only when that is asked for."""

    def __init__(self, *parts: Sequence[Row]) -> None:
        self._parts = parts
        self._starts = list(itertools.accumulate(map(len, parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(at := range(len(self))[index], range):
            return [self[x] for x in at]
        part = bisect.bisect_right(self._starts, at) - 1
        return self._parts[part][at - self._starts[part]]

    def __iter__(self) -> Iterator[Row]:
        return itertools.chain(*self._parts)

    def __add__(self, other: Sequence[Row]) -> "Rows":
        return Rows(self, other)

    def __radd__(self, other: Sequence[Row]) -> "Rows":
        return Rows(other, self)


class _SpooledRows(Sequence[Row]):
    """The rows of a stream. What they share is kept once."""

    def __init__(self, items: Iterable[Item], columns: Columns) -> None:
        self._columns = columns
        self._classes: list[Mapping[str, Sequence[str]]] = [{}]
        self._spool = Spool[tuple[str, Mapping[str, Any], int]]()
        for item in items:
            if item.classes != self._classes[-1]:
                self._classes.append(item.classes)
            try:
                self._spool.append((item.place, dict(_fields_of(item)), len(self._classes) - 1))
            except RecursionError:
                raise InputError(f"{item.place} is nested too deeply") from None

    def __len__(self) -> int:
        return len(self._spool)

    def __getitem__(self, index: Any) -> Any:
        place, fields, classes = self._spool[index]
        return Row(place, fields, self._columns, self._classes[classes])


def read_rows(
    data: Data | Split | Sequence[Row], encoding: str | None = None, columns: Columns | None = None,
    watch: Callable[[Iterator[Item]], Iterable[Item]] = iter,
) -> Rows:  # fmt: skip
    """Reads all the data once, so that a fault is found at once. Of a folder, it reads the training split.

    `watch` passes the items on as they are read, and may show progress.
    """
    if isinstance(data, Rows):
        return data
    columns = columns or Columns()
    if isinstance(data, str | os.PathLike) and Path(data).is_dir():
        data = SplitFolder(Path(data)).choose(None, "train")
    if isinstance(data, Split | str | os.PathLike):
        files = data.files if isinstance(data, Split) else [Path(data)]
        items = itertools.chain.from_iterable(read_items(file, encoding) for file in files)
        rows = Rows(_SpooledRows(watch(items), columns))
    elif isinstance(data, list | tuple):
        rows = Rows([Row(item.place, _fields_of(item), columns) for item in _list_items(data)])
    else:
        rows = Rows(_SpooledRows(watch(_list_items(data)), columns))
    if not rows:
        raise InputError(f"{data if isinstance(data, Split | str | os.PathLike) else 'the data'} holds no rows")
    for source in itertools.chain(*columns.renamed.values()):
        if not any(name_key(source) in map(name_key, map(str, row.fields)) for row in rows):
            raise rows[0].problem(f"has no column {source!r}; {suggest(source, map(str, rows[0].fields))}")
    return rows


def text_fields(row: Row, named: Sequence[str], count: int, ignored: Sequence[str] = ()) -> list[str]:
    """The fields that hold `count` texts, unless some are `named`."""
    if named or (count == 1 and row.has("text")):
        return list(named) or ["text"]
    others = [name for name in row.names if name_key(name) not in map(name_key, ignored)]
    if len(others) != count:
        raise InputError(
            f"name the {'column' if count == 1 else 'two columns'} of text with --text; {suggest('', others)}"
        )
    return others


def _plain_value(value: Any) -> Any:
    """pandas gives NaN for an empty cell, and arrays for lists."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [_plain_value(x) for x in value]
    if isinstance(value, dict):
        return {key: _plain_value(x) for key, x in value.items()}
    return None if isinstance(value, float) and math.isnan(value) else value


def _list_items(data: Any) -> Iterator[Item]:
    """Iterating over a data frame or a mapping would give its names as if they were texts."""
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise InputError(f"the data must be a file or a list of rows, but is a {type(data).__name__}")
    values = data.to_dict("records") if hasattr(data, "itertuples") and hasattr(data, "to_dict") else data
    return (Item(f"row {at}", value) for at, value in enumerate(values, 1))


def _fields_of(item: Item) -> Mapping[str, Any]:
    if not isinstance(item.value, Mapping | str):
        raise InputError(f"{item.place} must be an object with named fields, but is a {type(item.value).__name__}")
    return {"text": item.value} if isinstance(item.value, str) else item.value
