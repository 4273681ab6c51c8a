"""The array files that the commands read and write."""

import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from claret.errors import InputError
from claret.geometry import Array, Shape
from claret.runtime.model.files import replacing
from claret.runtime.model.model import Model
from claret.session.samples import sample_inputs

LABELS = "labels"


def read_inputs(path: Path, model: Model) -> dict[str, Array]:
    return _inputs_among(_read_arrays(path), path, model)


def read_labelled(path: Path, model: Model) -> tuple[dict[str, Array], Array]:
    arrays = _read_arrays(path)
    if LABELS not in arrays:
        raise InputError(f"{path} must be an .npz with an array called {LABELS!r}, but holds {list(arrays)}")
    return _inputs_among(arrays, path, model), arrays[LABELS]


def read_or_make_inputs(path: Path | None, shapes: Sequence[str] | None, model: Model) -> dict[str, Any]:
    """From --input, or else made up to fit the --shape options."""
    if path is not None and shapes:
        raise InputError("give --input or --shape, not both")
    return read_inputs(path, model) if path else sample_inputs(model, dict(map(_parse_shape, shapes or ())))


def _parse_shape(option: str) -> tuple[str, Shape]:
    if not (found := re.fullmatch(r"(.+)=(\d+(?:[,x]\d+)*)", option)):
        raise InputError(f"--shape must be like image=1,3,224,224 or, for a named axis, batch=8, but is {option!r}")
    return found[1], tuple(map(int, re.split("[,x]", found[2])))


def write_arrays(path: Path, outputs: Mapping[str, Any]) -> None:
    """An .npz, entry by entry: `np.savez` would take an output called "file" for its own argument."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in (entry for item in outputs.items() for entry in _plain_arrays(*item)):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)


def _plain_arrays(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    """What an .npz can hold without pickle. Maps become their keys and values, and a sequence its items."""
    if isinstance(value, np.ndarray):
        exotic = value.dtype.type.__module__ == "ml_dtypes"
        yield name, value.astype(str if value.dtype.hasobject else np.float32 if exotic else value.dtype, copy=False)
    elif value and isinstance(value[0], dict):
        yield f"{name}.keys", np.array(list(value[0]))
        yield name, np.array([list(row.values()) for row in value])
    else:
        for at, item in enumerate(value or ()):
            yield from _plain_arrays(f"{name}.{at}", item)


def check_writable(path: Path) -> None:
    """Fail before the work, not after it."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: the folder {path.parent} is read-only")


def _read_arrays(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            if not file.read(6).startswith((b"PK", b"\x93NUMPY")):
                raise InputError(f"{path} is not an .npz or .npy file")
            file.seek(0)
            loaded = np.load(file)
            return {path.stem: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged, or holds something other than arrays of numbers: {error}") from error


def _inputs_among(arrays: dict[str, Array], path: Path, model: Model) -> dict[str, Array]:
    """By name; but where the model has one input and the file one candidate, the name does not matter."""
    names, candidates = [spec.name for spec in model.inputs], [name for name in arrays if name != LABELS]
    if len(names) == len(candidates) == 1:
        return {names[0]: arrays[candidates[0]]}
    if missing := [name for name in names if name not in arrays]:
        raise InputError(f"{path} has no array for the model's input {missing[0]!r}; it holds {list(arrays)}")
    return {name: arrays[name] for name in names}
