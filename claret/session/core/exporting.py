"""Writes a session's model with its current weights."""

from collections.abc import Mapping, Sequence

import numpy as np

from claret.errors import InputError
from claret.geometry import Array
from claret.runtime.model import files, payloads
from claret.runtime.model.files import FilePath
from claret.runtime.model.formats import safetensors_file
from claret.runtime.model.formats.claret_file import Extras
from claret.runtime.model.model import Model
from claret.runtime.model.transforms.weight_storage import stored_as

FORMATS = (*files.FORMATS, "safetensors", "ms")


def export(
    model: Model,
    values: Mapping[str, Array],
    path: FilePath | None,
    format: str,
    outputs: Sequence[str] | str | None,
    storage: str | None,
) -> bytes | None:
    """`values` are the model's weights before its types round them."""
    if outputs is not None:
        model = model.cut(outputs)
    storage = storage.lower() if isinstance(storage, str) else storage
    if format == "safetensors":
        if storage not in (None, "float32", "float16"):
            raise InputError(f"safetensors holds weights as 'float32' or 'float16', not {storage!r}")

        def stored(name: str) -> Array:
            """What float16 cannot hold, such as a mask, keeps its type."""
            with np.errstate(over="ignore"):
                narrowed = (x := values[name]).astype(storage or x.dtype, copy=False)
            return x if narrowed is x or (np.isinf(narrowed) != np.isinf(x)).any() else narrowed

        kept = payloads.Fetched.by(stored, (name for name in values if name in model.weights))
        if path is None:
            return safetensors_file.to_bytes(kept)
        with files.replacing(path) as file:
            safetensors_file.write(file, kept)
        return None
    if storage is not None:
        model = stored_as(model, storage, values)
    if path is None:
        return model.to_bytes(format)
    model.save(path, format)
    return None


def export_mindspore(source: Extras, values: Mapping[str, Array], path: FilePath | None) -> bytes | None:
    from claret.runtime.model.formats.mindspore.patching import with_weights

    if not source.mindspore:
        raise InputError("only a model that was read from an .ms file can be exported as one")
    return deliver(with_weights(*source.mindspore, values), path)


def deliver(contents: bytes, path: FilePath | None) -> bytes | None:
    if path is None:
        return contents
    with files.replacing(path) as file:
        file.write(contents)
    return None
