"""The Model: the source of truth that sessions read from and export writes back into."""

from __future__ import annotations

import functools
import io
import math
import os
import pkgutil
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from claret.errors import InputError, ModelError
from claret.geometry import Array
from claret.runtime.model import files, sources
from claret.runtime.model import payloads as stores
from claret.runtime.model.declarations import Role, declared_caches, property_of, set_property
from claret.runtime.model.extras import Extras
from claret.runtime.model.files import Contents, FilePath
from claret.runtime.model.formats import pretrained
from claret.runtime.model.origins import origin_at
from claret.runtime.model.payloads import Payloads
from claret.runtime.model.tensors import TensorSpec, spec_of
from claret.storage import STORAGE_TYPES, Quantized

if TYPE_CHECKING:  # a model from the cache may never need onnx, so what imports that is imported at its use
    import onnx

_IMAGE_SETTINGS = "preprocessor_config.json", "processor_config.json", "config.json"
_PUBLISHED_METADATA = "claret.session.tasks.pipelines.network:published_metadata"  # a floor up, so it is bound late


class Model:
    """An ONNX graph with its named weights, from `load`. It never changes; training makes a new one on export.

    Attributes:
        inputs: A `TensorSpec` for each. Weights are not among them.
        outputs: The same for the outputs.

    Example:
        >>> claret.load("model.onnx").with_metadata({"author": "me"}).save("signed.onnx")
    """

    is_saved = False  # whether the cache has it

    def __init__(
        self, skeleton: onnx.ModelProto, payloads: Payloads, name: str = "the model", extras: Extras | None = None
    ) -> None:
        """Use `load`. The model keeps `skeleton` itself; payloads.py explains the two parts."""
        from claret.runtime.model.analysis.roles import find_weights
        from claret.runtime.model.structure import Structure, opsets_of

        graph = skeleton.graph
        if not graph.output:
            raise ModelError(f"{name} is not a whole ONNX model: it has no graph with outputs")
        if not skeleton.opset_import:
            raise ModelError(f"{name} is not a whole ONNX model: it names no opset, so it may be cut short")
        self.skeleton = skeleton
        self.payloads = payloads
        self.extras = extras or Extras()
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
        count = sum(math.prod(x.shape) for x in self.weights.values() if x.role is Role.PARAMETER)
        return f"<Model {_some(inputs)} -> {_some(outputs)}, {count:,} parameters>"

    @property
    def metadata(self) -> dict[str, str]:
        """The file's metadata properties."""
        return {entry.key: entry.value for entry in self.skeleton.metadata_props}

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the graph and the weights."""
        return xxhash.xxh3_128_hexdigest(self.skeleton.SerializeToString(deterministic=True))

    @functools.cached_property
    def op_types(self) -> frozenset[str]:
        """Those of its nodes, with their domains left out."""
        return frozenset(op.proto.op_type for op in self.structure.ops)

    @property
    def is_quantized(self) -> bool:
        """Whether some layer has its weights in integers or in blocks."""
        storages = (STORAGE_TYPES.get(weight.storage) for weight in self.weights.values())
        has_ops = any(re.search("NBits|Integer|Quantize|QLinear|Bnb4", op_type) for op_type in self.op_types)
        return has_ops or any(storage and storage.is_quantized for storage in storages)

    @functools.cached_property
    def caches(self) -> dict[str, str]:
        """The inputs that the graph declares as KV caches, each with its output."""
        return declared_caches(self.skeleton.graph.input)

    def values(self, name: str) -> Array:
        """An initializer or a Constant, in its working type. The array must not be changed."""
        return stores.values_of(self.structure.stored[name].tensor, self.payloads)

    def stored_values(self, name: str) -> Array | Quantized:
        """The same in the storage type that holds it, without a copy."""
        return stores.stored_values_of(self.structure.stored[name].tensor, self.payloads)

    def with_weights(self, values: Mapping[str, Array]) -> Model:
        """The same graph with other values for these weights. It keeps no array of a `Fetched`; see `in_memory`."""
        from claret.runtime.model.structure import Structure

        skeleton = stores.copy_proto(self.skeleton)
        stored = Structure(skeleton.graph, self.opsets, skeleton.functions).stored
        payloads: dict[str, Any] = dict(self.payloads)
        for name in values:
            if isinstance(values, stores.Fetched):
                payloads |= stores.defer(stored[name].tensor, functools.partial(values.__getitem__, name))
            else:
                stores.overwrite(stored[name].tensor, values[name], payloads)
        return derive(self, skeleton, stores.used_by(skeleton, payloads))

    def in_memory(self) -> Model:
        """The model with every weight fetched, so that its source is free to change."""
        return derive(self, self.skeleton, {key: np.asarray(raw) for key, raw in self.payloads.items()})

    def with_metadata(self, entries: Mapping[str, str]) -> Model:
        """The same model, with these metadata properties added or replaced."""
        from onnx import helper

        helper.set_model_props(skeleton := stores.copy_proto(self.skeleton), self.metadata | dict(entries))
        return Model(skeleton, self.payloads, extras=self.extras.source_only())

    def cut(self, outputs: str | Sequence[str]) -> Model:
        """The part that computes these tensors, which become its outputs. The rest is dropped."""
        from claret.runtime.model import cutting

        skeleton = cutting.cut(self.skeleton, [outputs] if isinstance(outputs, str) else list(outputs))
        return derive(self, skeleton, stores.used_by(skeleton, self.payloads))

    def to_proto(self) -> onnx.ModelProto:
        """The model as one message, with its weights inside."""
        return stores.join(self.skeleton, self.payloads)

    def to_bytes(self, format: str = "onnx") -> bytes:
        """The contents of an "onnx" or a "claret" file."""
        from claret.runtime.model.formats import claret_file, onnx_file

        skeleton = self._skeleton_to_write()
        if files.format_for(None, format) == "onnx":
            return onnx_file.to_bytes(skeleton, self.payloads)
        claret_file.write(buffer := io.BytesIO(), skeleton, self.payloads, self.extras)
        return buffer.getvalue()

    def save(self, path: FilePath, format: str | None = None) -> None:
        """Write an .onnx or .claret file. If that fails, a file that was there stays as it was."""
        from claret.runtime.model.formats import claret_file, onnx_file

        self.extras.origin.check_unneeded(path)
        skeleton = self._skeleton_to_write()
        if files.format_for(path, format) == "onnx":
            onnx_file.write(path, skeleton, self.payloads)
            return
        with files.replacing(path) as file:
            claret_file.write(file, skeleton, self.payloads, self.extras)

    def _skeleton_to_write(self) -> onnx.ModelProto:
        """A file that leaves its folder records what the folder's settings say of its images."""
        has_settings = any(map(self.extras.origin.settings_file, _IMAGE_SETTINGS))
        if not has_settings or [len(spec.shape or ()) for spec in self.inputs] != [4]:
            return self.skeleton
        entries = pkgutil.resolve_name(_PUBLISHED_METADATA)(self, with_head=False)
        return self.with_metadata(entries).skeleton if entries else self.skeleton


def derive(source: Model, skeleton: onnx.ModelProto, payloads: Payloads) -> Model:
    """A model that was made from `source`, and may read the same files."""
    return Model(skeleton, payloads, extras=Extras(origin=source.extras.origin))


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


ModelSource: TypeAlias = Union[Model, FilePath, bytes, bytearray, memoryview, "onnx.ModelProto"]


def load(source: ModelSource, weights: Mapping[str, ArrayLike] | None = None) -> Model:
    """Read a model. Its contents tell the format: ONNX, .claret, MindSpore Lite, or a checkpoint of transformers.

    Args:
        source: A file, a folder with one or with config.json and safetensors, `hf://OWNER/REPO[/PATH]`, a file's bytes
            or an `onnx.ModelProto`.
        weights: Values for initializers, by name. Those that an ONNX file keeps as external data are then not read.

    Raises:
        ModelError: The file is missing, damaged or of another kind.
        InputError: One of `weights` has an unknown name or a wrong shape.

    Example:
        >>> claret.load("model.onnx")
        <Model x[batch, 4] -> output[batch, 3], 67 parameters>
    """
    if isinstance(source, Model) and not weights:
        return source
    import onnx

    from claret.runtime.model.formats import claret_file, onnx_file

    if isinstance(source, Model | onnx.ModelProto):
        proto = stores.copy_proto(source.skeleton if isinstance(source, Model) else source)
        payloads = dict(source.payloads) if isinstance(source, Model) else {}
        stores.supply(proto, weights or {}, added := dict[str, Array]())
        skeleton = stores.split(proto, added)
        extras = Extras(origin=source.extras.origin) if isinstance(source, Model) else None
        return _make_model(skeleton, stores.used_by(skeleton, payloads | added), "the model", extras)
    contents, name, path = contents_of(source)
    if path and (checkpoint := sources.read_pretrained(path)):
        return load(pretrained.architectures().build(checkpoint), weights)
    if contents[: len(claret_file.MAGIC)] == claret_file.MAGIC:
        return load(_read_claret(contents, name, path), weights)
    if contents[4:8] == b"MSL2":
        from claret.runtime.model.formats.mindspore.graph import read_network

        model = load(read_network(contents := contents[:], name), weights)
        return Model(model.skeleton, model.payloads, extras=Extras(mindspore=(contents, None), origin=origin_at(path)))
    files.refuse_other_formats(contents, name)
    skeleton, stored, origin = onnx_file.read(contents, name, path, weights or {})
    set_property(skeleton, pretrained.METADATA, None)  # an export is an ONNX model like any other
    return _make_model(skeleton, stored, name, Extras(origin=origin))


def _read_claret(contents: Contents, name: str, path: Path | None) -> Model:
    from claret.runtime.model import bases
    from claret.runtime.model.formats import claret_file

    skeleton, payloads, extras = claret_file.read(contents, name)
    needed = []
    if base_path := bases.path_of(skeleton, path):
        base = _base_at(base_path, name, is_pretrained=bool(property_of(skeleton, pretrained.METADATA)))
        payloads = bases.restore(skeleton, payloads, base.payloads, name)
        needed = base.extras.origin.files
    return _make_model(skeleton, payloads, name, replace(extras, origin=origin_at(path, needed)))


def _base_at(path: str, checkpoint: str, is_pretrained: bool) -> Model:
    try:
        return load(sources.locate(path, prefers_onnx=not is_pretrained))
    except (ModelError, RecursionError) as error:
        raise ModelError(f"{checkpoint} takes its frozen weights from {path}: {error}") from error


def contents_of(source: object) -> tuple[Contents, str, Path | None]:
    """A source's bytes, its name for messages, and its path."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source), "the model", None
    if isinstance(source, str | os.PathLike):
        return files.map_file(path := sources.locate(source)), os.fspath(path), path
    raise InputError(
        f"a model must be a path, bytes, an onnx.ModelProto or a claret.Model, not {type(source).__name__}"
    )


def _make_model(skeleton: onnx.ModelProto, payloads: Payloads, name: str, extras: Extras | None = None) -> Model:
    try:
        model = Model(skeleton, payloads, name, extras)
    except (TypeError, UnicodeDecodeError) as error:  # protobuf gives bytes for a name that is not UTF-8
        raise ModelError(f"{name} is damaged: {error}") from error
    for label, stored in model.structure.stored.items():
        if stored.tensor.external_data and stores.key_of(stored.tensor) not in payloads:
            raise ModelError(f"{name} keeps {label!r} in an external file; load it by its path, or pass `weights=`")
    return model
