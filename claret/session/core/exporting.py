"""Writes a session's model with its current weights."""

import pkgutil
from collections.abc import Mapping, Sequence

from claret.errors import InputError
from claret.geometry import Array
from claret.runtime.model import files, payloads
from claret.runtime.model.extras import Extras
from claret.runtime.model.files import FilePath
from claret.runtime.model.formats import safetensors_file
from claret.runtime.model.model import Model
from claret.runtime.model.transforms.storage import Storage
from claret.runtime.model.transforms.transform import Snapshot

FORMATS = (*files.FORMATS, "safetensors", "ms", "gguf", files.FOLDER_FORMAT)

# They need the families and the tasks' settings, which are built on sessions, and so are bound late.
_FOLDER_WRITER = "claret.session.tasks.pipelines.checkpoint_folder:write"
_GGUF_WRITER = "claret.session.tasks.pipelines.gguf_output:write"


def export(
    model: Model,
    values: Mapping[str, Array],
    path: FilePath | None,
    format: str,
    outputs: Sequence[str] | str | None,
    storage: str | None,
) -> bytes | None:
    """`values` are the model's weights before its types round them."""
    part = model if outputs is None else model.cut(outputs)
    kept = payloads.Fetched.by(values.__getitem__, (name for name in values if name in part.weights))
    snapshot = Snapshot(kept, lambda: part)
    storage = storage.lower() if isinstance(storage, str) else storage
    if format in (files.FOLDER_FORMAT, "gguf"):
        if path is None or outputs:
            what = "a GGUF file" if format == "gguf" else "a folder for transformers"
            raise InputError(f"{what} needs a path, and holds the whole model")
        pkgutil.resolve_name(_GGUF_WRITER if format == "gguf" else _FOLDER_WRITER)(model, path, storage=storage)
        return None
    if format == "safetensors" and storage not in (None, "float32", "float16"):
        raise InputError(f"safetensors holds weights as 'float32' or 'float16', not {storage!r}")
    if storage is not None:
        snapshot = Storage(storage).to_file(snapshot)
    if path is None:
        return (
            safetensors_file.to_bytes(snapshot.values) if format == "safetensors" else snapshot.model.to_bytes(format)
        )
    if format == "safetensors":
        with files.replacing(path) as file:
            safetensors_file.write(file, snapshot.values)
    else:
        snapshot.model.save(path, format)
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
