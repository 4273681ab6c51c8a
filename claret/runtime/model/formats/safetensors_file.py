"""Weights alone, as safetensors."""

import io
import json
import math
import os
from collections.abc import Mapping
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
import safetensors

from claret.errors import InputError, ModelError
from claret.geometry import Array, DType, Shape
from claret.runtime.model.files import FilePath, map_file
from claret.runtime.model.mapping import release_pages
from claret.runtime.model.payloads import bytes_of

_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_OTHER_TYPES = {
    "I64": np.int64, "I32": np.int32, "I16": np.int16, "I8": np.int8, "U64": np.uint64, "U32": np.uint32,
    "U16": np.uint16, "U8": np.uint8, "BOOL": np.bool_,
}  # fmt: skip
_CODES = {np.dtype(kind).name: code for code, kind in (_TYPES | _OTHER_TYPES).items()}
_LONGEST_HEADER = 100_000_000  # the format's own limit


def to_bytes(weights: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> bytes:
    write(buffer := io.BytesIO(), weights, metadata)
    return buffer.getvalue()


def write(
    file: BinaryIO,
    weights: Mapping[str, Array],
    metadata: Mapping[str, str] | None = None,
    kinds: Mapping[str, tuple[DType, Shape]] | None = None,
) -> None:
    """One tensor at a time, where the library wants all at once. The widest types go first, which aligns them all.

    `kinds` has their types and shapes, which spares a lazy mapping from making each tensor twice.
    """
    kinds = kinds or {name: (x.dtype, x.shape) for name, x in weights.items()}
    names = sorted(kinds, key=lambda name: (-kinds[name][0].itemsize, name))
    header = dict[str, object]({"__metadata__": dict(metadata)} if metadata else {})
    end = 0
    for name in names:
        dtype, shape = kinds[name]
        if dtype.name not in _CODES:
            raise InputError(f"the weight {name!r} is {dtype}, which claret does not write as safetensors")
        start = end
        end = end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _CODES[dtype.name], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        file.write(bytes_of(values := weights[name]).data)
        release_pages(values)


def read(source: FilePath | bytes) -> dict[str, Array]:
    label = "the weights" if isinstance(source, bytes) else os.fspath(source)
    try:
        if not isinstance(source, bytes):
            with open(source, "rb") as file:
                source = file.read()
        entries = dict(safetensors.deserialize(source))  # type: ignore[no-untyped-call]
    except OSError as error:
        raise InputError(f"cannot read {label}: {error.strerror}") from error
    except safetensors.SafetensorError as error:
        raise InputError(f"{label} is not a whole safetensors file: {error}") from error
    for name, entry in entries.items():
        if entry["dtype"] not in _TYPES:
            raise InputError(f"{name!r} in {label} must be floats, but is {entry['dtype']}")
    return {name: np.frombuffer(x["data"], _TYPES[x["dtype"]]).reshape(x["shape"]) for name, x in entries.items()}


def map_tensors(path: FilePath) -> dict[str, Array]:
    """The tensors as views of the mapped file, where the library would copy them."""
    contents = map_file(path)
    if contents[:23] == b"version https://git-lfs":
        raise ModelError(f"{path} is a Git LFS pointer; run `git lfs pull` to fetch the model")
    length = int.from_bytes(contents[:8], "little")
    if length > min(len(contents) - 8, _LONGEST_HEADER):
        raise ModelError(
            f"{path} is no whole safetensors file: it has {len(contents):,} bytes, and its header claims {length:,}"
        )
    try:
        header = json.loads(contents[8 : 8 + length])
        header.pop("__metadata__", None)
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise ModelError(f"{path} is no whole safetensors file: its header is damaged ({error})") from error
    data = np.frombuffer(contents, np.uint8)[8 + length :]
    tensors = {name: _view(data, entry, f"the tensor {name!r} in {path}") for name, entry in header.items()}
    end = 0
    for (start, stop), name in sorted((entry["data_offsets"], name) for name, entry in header.items()):
        if start < end:
            raise ModelError(f"{path} is damaged: the tensor {name!r} overlaps another")
        end = stop
    return tensors


def _view(data: Array, entry: Any, label: str) -> Array:
    try:
        code, shape, (start, end) = str(entry["dtype"]), list(entry["shape"]), entry["data_offsets"]
    except (LookupError, TypeError, ValueError) as error:
        raise ModelError(f"{label} is damaged: it needs a dtype, a shape and two offsets") from error
    if code not in (types := _TYPES | _OTHER_TYPES):
        raise ModelError(f"{label} is of the type {code}, which claret does not read")
    dtype = np.dtype(types[code])
    are_counts = len(shape) <= 32 and all(type(n) is int and 0 <= n < 2**60 for n in (*shape, start, end))
    if not are_counts or math.prod(shape) * dtype.itemsize != end - start:
        raise ModelError(f"{label} is damaged: the bytes from {start} to {end} cannot hold {code}{shape!r:.80}")
    if end > len(data):
        raise ModelError(f"{label} ends {end - len(data):,} bytes after the file, which may be cut short")
    return data[start:end].view(dtype).reshape(shape)


def metadata(source: FilePath | bytes) -> dict[str, str]:
    """The metadata of a file that `read` has accepted."""
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        return json.loads(file.read(int.from_bytes(file.read(8), "little"))).get("__metadata__") or {}
