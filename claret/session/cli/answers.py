"""Prints or writes the answers of `claret run`."""

import csv
import io
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from claret.errors import InputError
from claret.runtime.model.files import replacing
from claret.runtime.model.formats.text_files import as_cell, name_key
from claret.session.cli import reports
from claret.session.data import arrays
from claret.session.tasks.kinds.task import Answers

_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def check_format(output: Path, has_arrays: bool) -> None:
    allowed = [".npz", ".npy", *_DELIMITERS] if has_arrays else list(_DELIMITERS)
    if output.suffix.lower() not in allowed and (output.suffix or not has_arrays):
        raise InputError(f"cannot tell a format from the name {output}: end it in {' or '.join(allowed)}")


def write_answers(answers: Answers, rows: Sequence[Mapping[str, Any]], output: Path) -> None:
    if delimiter := _DELIMITERS.get(output.suffix.lower()):
        table = _make_table(answers, rows, delimiter)
        with replacing(output) as file:
            file.write(table.encode())
    else:
        arrays.write_arrays(output, answers.outputs)
    print(f"wrote {output}")


def print_table(answers: Answers, rows: Sequence[Mapping[str, Any]]) -> None:
    table = _make_table(answers, rows, ",")
    print("\n".join(map(reports.printable, table.splitlines())) if sys.stdout.isatty() else table.rstrip())


def print_lines(answers: Answers, names: Sequence[str], is_written: bool) -> None:
    """A line for each sample, or else the outputs. Rows that go to a file get no lines."""
    if answers.lines is None or (is_written and not names):
        reports.print_outputs(answers.outputs, with_values=not is_written)
        return
    for at, line in enumerate(answers.lines):
        print(reports.printable(f"{names[at] if names else f'row {at + 1}'}: {line}"))


def _make_table(answers: Answers, rows: Sequence[Mapping[str, Any]], delimiter: str) -> str:
    """The rows' own fields come first. One that has a result's name is kept under another."""
    results = answers.columns or _split_columns(answers.outputs)
    taken = set(map(name_key, results))
    own = dict.fromkeys(name for row in rows for name in row)
    columns = [(f"given_{x}" if name_key(x) in taken else x, [row.get(x, "") for row in rows]) for x in own]
    columns += results.items()
    if len({len(values) for _, values in columns}) > 1:
        raise InputError("the outputs do not have one row for each sample, so they make no table; write an .npz")
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter)
    writer.writerow(as_cell(name) for name, _ in columns)
    writer.writerows(map(_format_cell, cells) for cells in zip(*(values for _, values in columns), strict=True))
    return text.getvalue()


def _split_columns(outputs: Mapping[str, Any]) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for name, value in outputs.items():
        if not isinstance(value, np.ndarray) or not value.ndim:
            raise InputError(f"the output {name!r} has no rows, so it makes no table; write an .npz")
        table = value.reshape(len(value), -1).T
        columns |= {name if len(table) == 1 else f"{name}_{at}": column for at, column in enumerate(table)}
    return columns


def _format_cell(value: Any) -> str:
    return as_cell(json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value))
