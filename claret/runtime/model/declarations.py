"""What a model states about itself. Each fact is a metadata property of its subject, so edits and files carry it.

analysis/ guesses only what is not declared. Readers of an IR version below 10 skip these properties.
"""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, auto
from typing import TYPE_CHECKING

from claret.errors import ModelError
from claret.storage import STORAGE_TYPES, StorageType

if TYPE_CHECKING:
    import onnx

    Described = onnx.ModelProto | onnx.GraphProto | onnx.NodeProto | onnx.TensorProto | onnx.ValueInfoProto

_ROLE = "claret.role"
_MODULE = "claret.module"
_CACHE = "claret.cache"
_STORAGE = "claret.storage"
_SOURCE_STORAGE = "claret.source_storage"
PADDING_ROW = "claret.padding_row"  # of a Gather: the row that gets no gradient from it
DROPOUT = "claret.dropout"  # of an Attention: the share of its probabilities that a training step drops


class Role(Enum):
    PARAMETER = auto()  # trains by default
    STATISTIC = auto()  # BatchNorm's running mean or variance
    BUFFER = auto()  # data that the model does not learn: a mask, a table of sines, pixel statistics
    SETTING = auto()  # a literal, or what configures an op: a Clip bound, an epsilon, a quantization scale
    CONSTANT = auto()  # a Constant node that counts as a weight only if `trainable` names it


def declare_role(tensor: onnx.TensorProto, role: Role) -> None:
    set_property(tensor, _ROLE, role.name.lower())


def declared_role(tensor: onnx.TensorProto) -> Role | None:
    text = property_of(tensor, _ROLE)
    if text and text.upper() not in Role.__members__:
        roles = ", ".join(Role.__members__).lower()
        raise ModelError(f"the {_ROLE} of {tensor.name!r} must be one of {roles}, but is {text!r}")
    return Role[text.upper()] if text else None


def declare_module(node: onnx.NodeProto, path: str) -> None:
    """`path` is the innermost module that the node belongs to, such as "model.layers.0.mlp.up_proj"."""
    set_property(node, _MODULE, path)


def declared_module(node: onnx.NodeProto) -> str:
    return property_of(node, _MODULE)


def declare_cache(value: onnx.ValueInfoProto, output: str) -> None:
    """The input `value` takes what `output` gave in the run before."""
    set_property(value, _CACHE, output)


def declared_caches(inputs: Iterable[onnx.ValueInfoProto]) -> dict[str, str]:
    """The output for each of these inputs that is a cache."""
    return {value.name: output for value in inputs if (output := property_of(value, _CACHE))}


def declared_number(node: onnx.NodeProto, key: str) -> float | None:
    if not (text := property_of(node, key)):
        return None
    try:
        return float(text)
    except ValueError:
        raise ModelError(f"the {key} of the node {node.name!r} must be a number, but is {text!r:.80}") from None


def declare_storage(tensor: onnx.TensorProto, storage: StorageType | None, is_transposed: bool = False) -> None:
    """The tensor's payload is in this type, and not in the tensor's own. An ONNX file never says so."""
    order = " transposed" if is_transposed else ""
    set_property(tensor, _STORAGE, storage.name + order if storage else None)


def declared_storage(tensor: onnx.TensorProto) -> tuple[StorageType | None, bool]:
    """The type of the tensor's payload, and whether that holds its transpose."""
    name, _, order = property_of(tensor, _STORAGE).partition(" ")
    if name and name not in STORAGE_TYPES:
        raise ModelError(f"the tensor {tensor.name!r} is stored as {name!r}, which this claret cannot read")
    return STORAGE_TYPES.get(name), bool(order)


def declare_source_storage(tensor: onnx.TensorProto, name: str | None) -> None:
    """The checkpoint had the tensor in this storage type."""
    set_property(tensor, _SOURCE_STORAGE, name)


def declared_source_storage(tensor: onnx.TensorProto) -> str:
    return property_of(tensor, _SOURCE_STORAGE)


def property_of(item: Described, key: str) -> str:
    return next((entry.value for entry in item.metadata_props if entry.key == key), "")


def set_property(item: Described, key: str, value: str | None) -> None:
    """An empty value removes the property."""
    for position in reversed(range(len(item.metadata_props))):
        if item.metadata_props[position].key == key:
            del item.metadata_props[position]
    if value:
        item.metadata_props.add(key=key, value=value)
