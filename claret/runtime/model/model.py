"""The Model: the source of truth that sessions read from and export writes back into."""

import functools
import io
import os
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from claret.errors import InputError, ModelError
from claret.geometry import Array
from claret.runtime.model import cutting, files
from claret.runtime.model import payloads as stores
from claret.runtime.model.files import Contents, FilePath
from claret.runtime.model.formats import claret_file, onnx_file
from claret.runtime.model.formats.claret_file import Extras
from claret.runtime.model.payloads import Payloads
from claret.runtime.model.roles import find_weights
from claret.runtime.model.structure import Structure, opsets_of
from claret.runtime.model.tensors import TensorSpec, spec_of


class Model:
    """An ONNX graph with its named weights. It never changes; training makes a new one on export."""

    def __init__(
        self, skeleton: onnx.ModelProto, payloads: Payloads, name: str = "the model", extras: Extras | None = None
    ) -> None:
        """Use `load`. The model keeps `skeleton` itself; payloads.py explains the two parts."""
        graph = skeleton.graph
        if not graph.output:
            raise ModelError(f"{name} is not a whole ONNX model: it has no graph with outputs")
        if not skeleton.opset_import:
            raise ModelError(f"{name} is not a whole ONNX model: it names no opset, so it may be cut short")
        self.skeleton, self.payloads, self.extras = skeleton, payloads, extras or Extras()
        self.opsets = opsets_of(skeleton.opset_import)
        self.structure = Structure(graph, self.opsets, skeleton.functions, payloads)
        self.weights = find_weights(skeleton, self.structure)
        needed = set(self.structure.main.inputs)
        self.inputs: list[TensorSpec] = [spec_of(value) for value in graph.input if value.name in needed]
        # Initializers that are listed as inputs too. A run may pass other values for them.
        self.overridable = [replace(spec_of(value), optional=True) for value in graph.input if value.name not in needed]
        self.outputs: list[TensorSpec] = [spec_of(value) for value in graph.output]

    def __repr__(self) -> str:
        inputs, outputs = ([spec.name + spec.shape_text for spec in specs] for specs in (self.inputs, self.outputs))
        return f"<Model {', '.join(inputs)} -> {', '.join(outputs)}>"

    @property
    def metadata(self) -> dict[str, str]:
        return {entry.key: entry.value for entry in self.skeleton.metadata_props}

    def values(self, name: str) -> Array:
        """An initializer or a Constant, in its working type. The array must not be changed."""
        return stores.values_of(self.structure.stored[name].tensor, self.payloads)

    def draft(self) -> "Model":
        """A copy whose skeleton may be edited, and then be made a model again by `rebuilt`."""
        return Model(stores.copied(self.skeleton), self.payloads)

    def rebuilt(self) -> "Model":
        added: dict[str, Array] = {}
        skeleton = stores.split(self.skeleton, added)
        return Model(skeleton, stores.used_by(skeleton, ChainMap(added, self.payloads)))  # type: ignore[arg-type]

    def with_weights(self, values: Mapping[str, Array]) -> "Model":
        """The same graph with other values for these weights. It keeps no array of a `Fetched`; see `in_memory`."""
        draft, added, deferred = self.draft(), dict[str, Array](), dict[str, stores.Deferred]()
        for name in values:
            if isinstance(values, stores.Fetched):
                deferred |= stores.defer(draft.weights[name].tensor, functools.partial(values.__getitem__, name))
            else:
                stores.overwrite(draft.weights[name].tensor, values[name], added)
        return Model(draft.skeleton, stores.used_by(draft.skeleton, ChainMap(added, deferred, self.payloads)))  # type: ignore[arg-type]

    def in_memory(self) -> "Model":
        """With every weight fetched, so that its source is free to change."""
        return Model(self.skeleton, {key: np.asarray(raw) for key, raw in self.payloads.items()})

    def with_metadata(self, entries: Mapping[str, str]) -> "Model":
        onnx.helper.set_model_props(skeleton := stores.copied(self.skeleton), self.metadata | dict(entries))
        return Model(skeleton, self.payloads)

    def cut(self, outputs: str | Sequence[str]) -> "Model":
        """The part that computes these tensors, which become its outputs. The rest is dropped."""
        skeleton = cutting.cut(self.skeleton, [outputs] if isinstance(outputs, str) else list(outputs))
        return Model(skeleton, stores.used_by(skeleton, self.payloads))

    def to_proto(self) -> onnx.ModelProto:
        return stores.joined(self.skeleton, self.payloads)

    def to_bytes(self, format: str = "onnx") -> bytes:
        if files.format_for(None, format) == "onnx":
            return onnx_file.to_bytes(self.skeleton, self.payloads)
        claret_file.write(buffer := io.BytesIO(), self.skeleton, self.payloads, self.extras)
        return buffer.getvalue()

    def save(self, path: FilePath, format: str | None = None) -> None:
        """Write an .onnx or .claret file. If that fails, a file that was there stays as it was."""
        if files.format_for(path, format) == "onnx":
            onnx_file.write(path, self.skeleton, self.payloads)
            return
        with files.replacing(path) as file:
            claret_file.write(file, self.skeleton, self.payloads, self.extras)


ModelSource = Model | FilePath | bytes | bytearray | memoryview | onnx.ModelProto


def load(source: ModelSource) -> Model:
    """A model from a path, from a file's bytes or from an `onnx.ModelProto`. The contents tell the format."""
    if isinstance(source, Model):
        return source
    if isinstance(source, onnx.ModelProto):
        payloads: dict[str, Array] = {}
        return _checked(stores.split(stores.copied(source), payloads), payloads, "the model")
    contents, name, folder = contents_of(source)
    if contents[: len(claret_file.MAGIC)] == claret_file.MAGIC:
        skeleton, mapped, extras = claret_file.read(contents, name)
        return _checked(skeleton, mapped, name, extras)
    if contents[4:8] == b"MSL2":
        from claret.runtime.model.formats.mindspore.graph import read_network

        return load(read_network(contents[:], name))
    files.refuse_other_formats(contents, name)
    return _checked(*onnx_file.read(contents, name, folder), name)


def contents_of(source: object) -> tuple[Contents, str, Path | None]:
    """With the name for messages, and the folder for external data."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source), "the model", None
    if isinstance(source, str | os.PathLike):
        return files.mapped(source), os.fspath(source), Path(source).parent
    raise InputError(
        f"a model must be a path, bytes, an onnx.ModelProto or a claret.Model, not {type(source).__name__}"
    )


def _checked(skeleton: onnx.ModelProto, payloads: Payloads, name: str, extras: Extras | None = None) -> Model:
    try:
        model = Model(skeleton, payloads, name, extras)
    except (TypeError, UnicodeDecodeError) as error:  # protobuf gives bytes for a name that is not UTF-8
        raise ModelError(f"{name} is damaged: {error}") from error
    for label, stored in model.structure.stored.items():
        if stored.tensor.external_data and stores.key_of(stored.tensor) not in payloads:
            raise ModelError(f"{name} keeps {label!r} in an external file; load it by its path")
    return model
