"""Answers: what a task makes of a model's outputs."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from claret.errors import InputError
from claret.runtime.model.formats.text_files import name_key


@dataclass(frozen=True)
class Answers:
    """The answers of a model. It reads as a list with a dict for each input: a row of `answers.jsonl`.

    Attributes:
        outputs: The model's arrays, for an .npz or .npy file.
        columns: A value for each input, such as its `label`. Without any, the rows hold the outputs.
        lines: A short answer for each input, for a terminal.
        rows: Each input's own fields.
        names: Each input's file. Without `rows`, it is the field `file`.
        files: The path and the contents of each file that goes into an output folder.
        notes: Lines for the user.
        read_table: Gives the rows of a network's table. They are the input's fields everywhere but in a CSV file.

    Example:
        >>> list(claret.run("model.onnx", "data.npz")[0])
        ['output']
    """

    outputs: Mapping[str, Any]
    columns: Mapping[str, Any] = field(default_factory=dict)
    lines: Iterable[str] | None = None
    rows: Sequence[Mapping[str, Any]] = ()
    names: Sequence[str] = ()
    files: Iterable[tuple[str, bytes]] = ()
    notes: Sequence[str] = ()
    read_table: Callable[[], Sequence[Mapping[str, Any]]] = tuple

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self._records)

    def __getitem__(self, at: int) -> dict[str, Any]:
        return self._records[at]

    def __repr__(self) -> str:
        return f"<Answers with {', '.join(self.columns or self.outputs)}>"

    def join(self, results: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Each input's own fields, and then its results. A field that has a result's name is kept under another."""
        rows = self.rows or [{"file": name} for name in self.names]
        counts = {len(values) for values in results.values()} | ({len(rows)} if rows else set())
        if len(counts) > 1:
            raise InputError("the outputs do not have one row for each sample, so they make no table; write an .npz")
        taken = set(map(name_key, results))
        for at in range(max(counts, default=0)):
            own = rows[at] if rows else {}
            renamed = {f"given_{name}" if name_key(str(name)) in taken else name: x for name, x in own.items()}
            yield renamed | {name: values[at] for name, values in results.items()}

    def iter_records(self) -> Iterator[dict[str, Any]]:
        """The rows of `answers.jsonl`, with numpy's types."""
        return replace(self, rows=self.rows or self.read_table()).join(self.columns or self.check_arrays())

    def check_arrays(self) -> Mapping[str, Any]:
        """The outputs, each of which must have rows."""
        for name, value in self.outputs.items():
            if not isinstance(value, np.ndarray) or not value.ndim:
                raise InputError(f"the output {name!r} has no rows, so it makes no table; write an .npz")
        return self.outputs

    @functools.cached_property
    def _records(self) -> list[dict[str, Any]]:
        rows = self.iter_records()
        return [{name: x.item() if isinstance(x, np.generic) else x for name, x in row.items()} for row in rows]
