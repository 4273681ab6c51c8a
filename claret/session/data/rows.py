"""Rows of text, from a file, a split's files or a list."""

import bisect
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from claret.errors import InputError, suggest
from claret.runtime.model.files import FilePath
from claret.session.data.row import Columns, Row, name_key
from claret.session.data.row_files import Item, read_items
from claret.session.data.split_files import Split, SplitFolder
from claret.session.data.spool import Spool

Data = FilePath | Iterable[Mapping[str, Any] | str]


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


class RowFields(Sequence[Mapping[str, Any]]):
    """Each row's fields, which are read only when they are asked for."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return [row.fields for row in self._rows[index]] if isinstance(index, slice) else self._rows[index].fields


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
