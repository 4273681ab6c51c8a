"""The Model: the source of truth that sessions read from and export writes back into."""

import os
from collections.abc import Mapping
from dataclasses import replace

import onnx

from claret.errors import InputError, ModelError
from claret.geometry import Array
from claret.runtime.model import files
from claret.runtime.model.files import FilePath
from claret.runtime.model.structure import Structure, opsets_of
from claret.runtime.model.tensors import TensorSpec, overwrite, spec_of
from claret.runtime.model.weights import find_weights


class Model:
    """An ONNX graph with its named weights. It never changes; training makes a new one on export."""

    def __init__(self, proto: onnx.ModelProto, name: str = "the model") -> None:
        """The model keeps `proto` itself. `load` makes a copy."""
        graph = proto.graph
        if not graph.output:
            raise ModelError(f"{name} is not a whole ONNX model: it has no graph with outputs")
        if not proto.opset_import:
            raise ModelError(f"{name} is not a whole ONNX model: it names no opset, so it may be cut short")
        self.proto = proto
        self.opsets = opsets_of(proto.opset_import)
        self.structure = Structure(graph, self.opsets, proto.functions)
        if outside := [label for label, stored in self.structure.stored.items() if stored.tensor.external_data]:
            raise ModelError(f"{name} keeps {outside[0]!r} in an external file; load it by its path")
        self.weights = find_weights(self.structure)
        needed = set(self.structure.main.inputs)
        self.inputs: list[TensorSpec] = [spec_of(value) for value in graph.input if value.name in needed]
        # Initializers that are listed as inputs too. A run may pass other values for them.
        self.overridable = [replace(spec_of(value), optional=True) for value in graph.input if value.name not in needed]
        self.outputs: list[TensorSpec] = [spec_of(value) for value in graph.output]

    def __repr__(self) -> str:
        inputs, outputs = ([spec.name + spec.shape_text for spec in specs] for specs in (self.inputs, self.outputs))
        return f"<Model {', '.join(inputs)} -> {', '.join(outputs)}>"

    def copy_proto(self) -> onnx.ModelProto:
        return _copied(self.proto)

    def with_weights(self, values: Mapping[str, Array]) -> "Model":
        """The same graph with other values for these weights."""
        model = Model(self.copy_proto())
        for name, value in values.items():
            overwrite(model.weights[name].tensor, value)
        return model

    def to_bytes(self) -> bytes:
        return files.serialize(self.proto)

    def save(self, path: FilePath, format: str | None = None) -> None:
        """Write an ONNX file. If that fails, a file that was there stays as it was."""
        files.check_format(path, format)
        with files.replacing(path) as file:
            file.write(self.to_bytes())


ModelSource = Model | FilePath | bytes | bytearray | memoryview | onnx.ModelProto


def load(source: ModelSource) -> Model:
    """A model from a path, from a file's bytes or from an `onnx.ModelProto`."""
    if isinstance(source, Model):
        return source
    if isinstance(source, onnx.ModelProto):
        return Model(_copied(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return Model(files.parse_model(bytes(source), "the model"))
    if isinstance(source, str | os.PathLike):
        return Model(files.read_model(source), os.fspath(source))
    raise InputError(
        f"a model must be a path, bytes, an onnx.ModelProto or a claret.Model, not {type(source).__name__}"
    )


def _copied(proto: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    return copy
