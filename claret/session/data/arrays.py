"""Reads and writes .npz and .npy files, without pickle."""

import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from claret.errors import InputError
from claret.geometry import Array
from claret.runtime.model.files import replacing
from claret.runtime.model.mapping import MappedFile

_DAMAGE = (
    ValueError,
    EOFError,
    SyntaxError,
    TypeError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
)


def read_arrays(path: Path) -> dict[str, Array]:
    """The arrays by name. An .npy is mapped, and is called by its file's name."""
    try:
        with path.open("rb") as file:
            if (start := file.read(6)) == b"\x93NUMPY":
                return {path.stem: _map_array(path, file)}
            if not start.startswith(b"PK"):
                raise InputError(f"{path} is not an .npz, .npy, .csv or .parquet file, an image or a folder of images")
            file.seek(0)
            arrays = dict(np.load(file))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged, or holds something other than plain arrays: {error}") from error
    if not all(isinstance(x, np.ndarray) for x in arrays.values()):
        raise InputError(f"{path} is a zip archive, but not an .npz; if it is a spreadsheet, save it as CSV")
    return arrays


def _map_array(path: Path, file: BinaryIO) -> Array:
    """The array, over a mapping of claret's own, which can tell whether the file has been overwritten."""
    layout = np.load(path, mmap_mode="r")
    return np.ndarray(layout.shape, layout.dtype, MappedFile(file.fileno(), str(path)), layout.offset, layout.strides)


def write_arrays(path: Path, outputs: Mapping[str, Any]) -> None:
    """Writes an .npz entry by entry: `np.savez` would take an output called "file" for its own argument."""
    entries = dict(entry for item in outputs.items() for entry in _plain_arrays(*item))
    if path.suffix.lower() == ".npy" and len(entries) != 1:
        raise InputError(f"an .npy holds one array, but the outputs are {list(entries)}; write an .npz")
    with replacing(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, next(iter(entries.values())), allow_pickle=False)
            return
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in entries.items():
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
