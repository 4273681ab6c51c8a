"""Writes answers as JSONL, as a table, as arrays, or into a folder."""

import csv
import io
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from claret.errors import InputError
from claret.runtime.model.files import check_writable, make_folder, replacing
from claret.runtime.model.formats.text_files import as_cell
from claret.session.data import arrays
from claret.session.data.image_files import is_hidden
from claret.session.data.split_files import PARTIAL_SUFFIX
from claret.session.tasks.answers import Answers

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_ARRAYS = ".npz", ".npy"
_JSONL = ".jsonl"
_LISTING = "answers.jsonl"  # in an output folder
_PARTIAL_LISTING = _LISTING + PARTIAL_SUFFIX


def is_folder(output: Path) -> bool:
    """Whether a task that gives files takes the name for that of a folder."""
    return output.is_dir() or not output.suffix


def partial_files(output: Path) -> tuple[Path | None, Path | None]:
    """Where a run keeps its rows, and where its batches, until it writes the output. Rows make no arrays."""
    is_file = output.is_file() or not output.exists()  # unlike a device
    beside = Path(f"{output}{PARTIAL_SUFFIX}") if is_file else None
    if is_folder(output):
        return output / _PARTIAL_LISTING, beside
    return None if output.suffix.lower() in _ARRAYS else beside, beside


def check_target(output: Path, gives_arrays: bool, gives_files: Sequence[str]) -> None:
    """A folder of other files is refused, since it may hold the user's own masks or images."""
    if gives_files and is_folder(output):
        names = {x.name for x in output.glob("*") if not is_hidden(x.name)}
        listings = {_LISTING, _PARTIAL_LISTING}
        if output.is_file() or (names and names.isdisjoint(listings)):
            raise InputError(f"cannot write the folder {output}: it exists, and holds no earlier answers")
        if others := sorted(names - {*listings, *gives_files}):
            raise InputError(f"cannot write the folder {output}: it holds {others[0]} beside the earlier answers")
        return
    check_writable(output)
    allowed = [_JSONL, *_DELIMITERS, *(_ARRAYS if gives_arrays else ())]
    if output.suffix.lower() not in allowed and (output.suffix or not gives_arrays):
        folder = ", or name a folder" if gives_files else ""
        raise InputError(f"cannot tell a format from the name {output}: end it in {' or '.join(allowed)}{folder}")


def check_apart(folder: Path, inputs: Iterable[str]) -> None:
    """Refuse an output folder that holds an input, which one of its files could replace."""
    own = folder.resolve()
    if inside := next((name for name in inputs if Path(name).resolve().is_relative_to(own)), None):
        raise InputError(f"cannot write the folder {folder}: the input {inside} is in it; choose another, or move it")


def write_file(answers: Answers, output: Path) -> None:
    suffix = output.suffix.lower()
    if suffix == _JSONL:
        with replacing(output) as file:
            for row in answers.iter_records():
                file.write(f"{to_json(row)}\n".encode(errors="backslashreplace"))
    elif suffix in _DELIMITERS:
        with replacing(output) as file:
            file.writelines(x.encode(errors="backslashreplace") for x in format_table(answers, _DELIMITERS[suffix]))
    else:
        arrays.write_arrays(output, answers.outputs)


def write_folder(answers: Answers, folder: Path) -> None:
    """The listing comes first, so that a run that was stopped can be repeated into the same folder."""
    make_folder(folder)
    with replacing(folder / _LISTING) as file:
        file.writelines(f"{to_json(row)}\n".encode(errors="backslashreplace") for row in answers.join(answers.columns))
    for name, contents in answers.files:
        make_folder((folder / name).parent)
        with replacing(folder / name) as file:
            file.write(contents)


def format_table(answers: Answers, delimiter: str) -> Iterator[str]:
    """The text of each row. An output gets a column for each of a row's numbers."""
    results = answers.columns or _split_columns(answers.check_arrays())
    names = [*dict.fromkeys(name for row in answers.join(results) for name in row if name not in results), *results]
    rows = ([_format_cell(row.get(name, "")) for name in names] for row in answers.join(results))
    for cells in itertools.chain([list(map(as_cell, names))], rows):
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerow(cells)
        yield text.getvalue()


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has null for NaN and infinity."""
    return json.dumps(_plain(value), ensure_ascii=False, default=str, indent=indent)


def _plain(value: Any) -> Any:
    if isinstance(value, np.float32):
        value = float(str(value))  # with no more digits than it has
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping):
        return {key: _plain(x) for key, x in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_plain(x) for x in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _split_columns(outputs: Mapping[str, Any]) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for name, value in outputs.items():
        table = value.reshape(len(value), -1).T
        columns |= {name if len(table) == 1 else f"{name}_{at}": column for at, column in enumerate(table)}
    return columns


def _format_cell(value: Any) -> str:
    return as_cell(to_json(value) if isinstance(value, list | dict) else str(value))
