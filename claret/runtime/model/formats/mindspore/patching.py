"""Writes trained weights back into the .ms file that a model was read from. Every other byte stays."""

from collections.abc import Mapping, Sequence

import numpy as np

from claret.errors import ModelError
from claret.geometry import Array
from claret.runtime.model.formats.mindspore import tables
from claret.runtime.model.formats.mindspore.graph import LOSS_NAMES, find_parts, network_of


def with_weights(contents: bytes, loss_names: Sequence[str] | None, values: Mapping[str, Array]) -> bytes:
    file = tables.parse(patched := bytearray(contents), "the model")  # type: ignore[arg-type]
    places = {name: at for at, name in network_of(file, find_parts(file, loss_names or LOSS_NAMES))[1].items()}
    for name, value in values.items():
        tensor = file.tensors[places[name]] if name in places else None
        if not tensor or tensor.values is None or tensor.values.shape != value.shape:
            raise ModelError(
                f"the .ms file has no weight {name!r} of shape {list(value.shape)}; export as ONNX instead"
            )
        if np.array_equal(tensor.values, value):
            continue
        with np.errstate(over="ignore"):
            if tensor.dtype.kind != "f" or (np.isfinite(value) != np.isfinite(value.astype(tensor.dtype))).any():
                raise ModelError(f"the .ms file stores {name!r} as {tensor.dtype}, which cannot hold its new values")
        tensor.values[...] = value
    return bytes(patched)
