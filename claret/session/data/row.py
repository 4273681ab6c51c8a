"""A row of the user's data, whose fields are found as people spell them."""

import functools
import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from claret.errors import InputError, suggest
from claret.runtime.model.formats import text_files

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


def _plain_value(value: Any) -> Any:
    """pandas gives NaN for an empty cell, and arrays for lists."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [_plain_value(x) for x in value]
    if isinstance(value, dict):
        return {key: _plain_value(x) for key, x in value.items()}
    return None if isinstance(value, float) and math.isnan(value) else value
