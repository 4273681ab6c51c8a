"""The array files that the commands read and write."""

import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from claret.errors import InputError
from claret.geometry import Array
from claret.runtime.model.files import replacing
from claret.runtime.model.model import Model

LABELS = "labels"


def read_inputs(path: Path, model: Model) -> dict[str, Array]:
    return _inputs_among(_read_arrays(path), path, model)


def read_labelled(path: Path, model: Model) -> tuple[dict[str, Array], Array]:
    arrays = _read_arrays(path)
    if LABELS not in arrays:
        raise InputError(f"{path} must be an .npz with an array called {LABELS!r}, but holds {list(arrays)}")
    return _inputs_among(arrays, path, model), arrays[LABELS]


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """An .npz, entry by entry: `np.savez` would take an output called "file" for its own argument."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)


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
