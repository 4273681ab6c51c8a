"""Weights alone, as safetensors."""

import os
from collections.abc import Mapping

import ml_dtypes
import numpy as np
import safetensors
from safetensors.numpy import save

from claret.errors import InputError
from claret.geometry import Array
from claret.runtime.model.files import FilePath

_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


def to_bytes(weights: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> bytes:
    return save({name: np.asarray(x, order="C") for name, x in weights.items()}, dict(metadata) if metadata else None)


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
