"""ONNX's tensors and types as numpy's."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from claret.errors import ModelError
from claret.geometry import FLOAT32, OBJECT, Array, DType

if TYPE_CHECKING:  # a session that replays saved plans needs the specs, and must not wait for this import
    import onnx

_WIDENED = {"float16", "bfloat16"}


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. A dimension is a number, the name of a dynamic axis, or None; so is an unknown shape.

    For a sequence, `shape` and `dtype` are those of its items; for a map, of its values. Strings are `object`.
    """

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: DType
    kind: Literal["tensor", "sequence", "map", "sequence of maps"] = "tensor"
    optional: bool = False

    @property
    def shape_text(self) -> str:
        """The shape as messages show it, such as "[batch, 4]"."""
        if self.shape is None:
            return "[any shape]"
        return f"[{', '.join('?' if extent is None else str(extent) for extent in self.shape)}]"

    @property
    def type_text(self) -> str:
        """The tensor's type, as messages show it."""
        tensor = f"{'string' if self.dtype == OBJECT else self.dtype}{self.shape_text}"
        text = {"tensor": tensor, "sequence": f"sequence of {tensor}"}.get(self.kind, self.kind)
        return f"optional {text}" if self.optional else text


def dtype_of(element_type: int) -> DType:
    from onnx import helper

    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(element_type))
    except KeyError:
        raise ModelError(f"the element type {element_type} is unknown") from None


@functools.cache  # numpy works out a name anew each time
def working_dtype(dtype: DType) -> DType:
    """16-bit floats are computed, and trained, as float32."""
    return FLOAT32 if dtype.name in _WIDENED else dtype


def is_float(tensor: onnx.TensorProto) -> bool:
    return working_dtype(dtype_of(tensor.data_type)).name in ("float32", "float64")


def stored_array(tensor: onnx.TensorProto) -> Array:
    """The values that the tensor itself holds."""
    from onnx import numpy_helper

    if tensor.data_location == tensor.EXTERNAL:
        raise ModelError(f"the tensor {tensor.name!r} is in an external file; load the model by its path")
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise ModelError(f"the tensor {tensor.name!r} of shape {list(tensor.dims)} is damaged: {error}") from error


def to_array(tensor: onnx.TensorProto) -> Array:
    """The same, in their working type."""
    array = stored_array(tensor)
    return array.astype(working_dtype(array.dtype), copy=False)


def spec_of(value: onnx.ValueInfoProto) -> TensorSpec:
    return spec_of_type(value.name, value.type)


def spec_of_type(name: str, declared: onnx.TypeProto) -> TensorSpec:
    if declared.HasField("optional_type"):
        return replace(spec_of_type(name, declared.optional_type.elem_type), optional=True)
    if declared.HasField("map_type"):
        return TensorSpec(name, None, spec_of_type(name, declared.map_type.value_type).dtype, "map")
    if declared.HasField("sequence_type"):
        item = spec_of_type(name, declared.sequence_type.elem_type)
        return replace(item, kind="sequence of maps" if item.kind == "map" else "sequence")
    tensor = declared.tensor_type
    shape = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return TensorSpec(name, shape, dtype_of(tensor.elem_type) if tensor.elem_type else OBJECT)


def densify(sparse: onnx.SparseTensorProto) -> Array:
    values, indices = to_array(sparse.values), to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense[np.unravel_index(indices, dense.shape) if indices.ndim == 1 else tuple(indices.T)] = values
    return dense


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return int(dimension.dim_value)
    return dimension.dim_param if dimension.dim_param not in ("", "?", "-1") else None
