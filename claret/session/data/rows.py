"""Reads rows of text from a JSON, CSV, Parquet or plain text file, or from a list."""

import functools
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from claret.errors import InputError, suggest
from claret.runtime.model.files import FilePath
from claret.runtime.model.formats.text_files import name_key, read_text

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".txt", ".parquet")

Data = FilePath | Iterable[Mapping[str, Any] | str]


@dataclass(frozen=True)
class Row:
    """A row of the data, and its place for messages. Its fields are found in any letter case."""

    place: str
    fields: Mapping[str, Any]

    def has(self, name: str) -> bool:
        value = self.get(name)
        return bool(value.strip()) if isinstance(value, str) else value is not None

    def get(self, name: str) -> Any:
        found = self._by_name.get(name_key(name), [])
        if len(found) > 1:
            raise self.problem(f"has several fields called {name!r}")
        return found[0] if found else None

    def text(self, name: str) -> str:
        if (value := self.get(name)) is None and name_key(name) not in self._by_name:
            raise self.problem(f"has no {name!r}; {suggest(name, map(str, self.fields))}")
        if isinstance(value, dict | list):
            raise self.problem(f"has a {type(value).__name__} in {name!r}, which must be text")
        if value is None or not str(value).strip():
            raise self.problem(f"has nothing in {name!r}")
        return value if isinstance(value, str) else json.dumps(value, default=str)

    def problem(self, text: str) -> InputError:
        return InputError(f"{self.place} {text}")

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Any]]:
        values: dict[str, list[Any]] = {}
        for key, value in self.fields.items():
            try:
                values.setdefault(name_key(str(key)), []).append(_plain_value(value))
            except RecursionError:
                raise self.problem(f"is nested too deeply in {key!r}") from None
        return values


def read_rows(data: Data, encoding: str | None = None) -> list[Row]:
    if not isinstance(data, str | os.PathLike):
        rows = [_row(f"row {at}", item) for at, item in enumerate(data, 1)]
    elif (suffix := (path := Path(data)).suffix.lower()) not in SUFFIXES:
        raise InputError(f"cannot tell the format of {path}: end its name in .jsonl, .csv, .tsv, .parquet or .txt")
    elif suffix in (".csv", ".tsv"):
        rows = _from_table(path, encoding)
    elif suffix == ".parquet":
        rows = _from_parquet(path)
    else:
        rows = _from_lines(
            path, read_text(path, encoding, "name its encoding with --encoding"), suffix in JSON_SUFFIXES
        )
    if not rows:
        raise InputError(f"{data if isinstance(data, str | os.PathLike) else 'the data'} holds no rows")
    return rows


def text_fields(row: Row, named: Sequence[str], count: int, ignored: Sequence[str] = ()) -> list[str]:
    """The fields that hold `count` texts, unless some are `named`."""
    if named or (count == 1 and row.has("text")):
        return list(named) or ["text"]
    others = [str(name) for name in row.fields if name_key(str(name)) not in map(name_key, ignored)]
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


def _row(place: str, item: Any) -> Row:
    if not isinstance(item, Mapping | str):
        raise InputError(f"{place} must be an object with named fields, but is a {type(item).__name__}")
    return Row(place, {"text": item} if isinstance(item, str) else item)


def _from_lines(path: Path, text: str, is_json: bool) -> list[Row]:
    lines = [
        (at, line)
        for at, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1)
        if line.strip()
    ]
    if not is_json:
        return [_row(f"{path}: line {at}", line) for at, line in lines]
    if text.lstrip().startswith("["):
        return [_row(f"{path}: item {at}", item) for at, item in enumerate(_parse_json(path, text, 1), 1)]
    return [_row(f"{path}: line {at}", _parse_json(path, line, at)) for at, line in lines]


def _parse_json(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}: line {first_line + error.lineno - 1} is not JSON: {error.msg}, at column {error.colno}"
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: line {first_line} cannot be read: {error}") from error


def _from_parquet(path: Path) -> list[Row]:
    from claret.session.data.parquet import read_parquet  # pyarrow takes 0.2 s to import

    return [Row(f"{path}: row {at}", fields) for at, fields in enumerate(read_parquet(path).to_pylist(), 1)]


def _from_table(path: Path, encoding: str | None) -> list[Row]:
    from claret.session.data.csv_table import read_table

    table = read_table(path, encoding)
    if not table.header:
        raise InputError(f"{path} needs a first row that names its columns, such as text,label")
    columns = {title: table.cells.column(table.column(title)).to_pylist() for title in table.header if title}
    return [
        Row(f"{path}: row {number}", {title: cells[at] or "" for title, cells in columns.items()})
        for at, number in enumerate(table.row_numbers)
    ]
