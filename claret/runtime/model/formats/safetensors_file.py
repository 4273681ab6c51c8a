"""Weights alone, as safetensors."""

import io
import json
import math
import os
from collections.abc import Mapping
from typing import BinaryIO

import ml_dtypes
import numpy as np
import safetensors

from claret.errors import InputError
from claret.geometry import Array
from claret.runtime.model.files import FilePath
from claret.runtime.model.payloads import bytes_of

_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_CODES = {np.dtype(kind).name: code for code, kind in _TYPES.items()}


def to_bytes(weights: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> bytes:
    write(buffer := io.BytesIO(), weights, metadata)
    return buffer.getvalue()


def write(file: BinaryIO, weights: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> None:
    """One tensor at a time, where the library wants all at once. The widest types go first, which aligns them all."""
    kinds = {name: (x.dtype, x.shape) for name, x in weights.items()}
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
        file.write(bytes_of(weights[name]).data)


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


def metadata(source: FilePath | bytes) -> dict[str, str]:
    """The metadata of a file that `read` has accepted."""
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        return json.loads(file.read(int.from_bytes(file.read(8), "little"))).get("__metadata__") or {}
