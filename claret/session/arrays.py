"""Checks and converts the arrays that callers hand over."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from claret.errors import InputError, suggest
from claret.geometry import Array, DType, Shape
from claret.runtime.model.tensors import TensorSpec, working_dtype

Inputs = Mapping[str, ArrayLike] | ArrayLike  # a bare array serves for a model with one input


def as_array(value: Any, what: str) -> Array:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} must be an array of numbers: {error}") from error
    if working_dtype(array.dtype).kind not in "biuf":
        found = f"has the type {array.dtype}" if array.ndim else f"is {type(value).__name__}"
        raise InputError(f"{what} must be an array of numbers, but {found}")
    return array


def convert(array: Array, dtype: DType, what: str) -> Array:
    """Floats may lose precision. Any other change of a value is an error."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        lost = np.isfinite(array) != np.isfinite(converted) if dtype.kind == "f" else converted != array
    if lost.any():
        raise InputError(f"{what} must be {dtype}, which cannot hold its value {array[lost].flat[0]}")
    return converted


def by_name(specs: Sequence[TensorSpec], inputs: Inputs) -> dict[str, Array]:
    """One array for each input of the model, in the model's order, still of the caller's type."""
    names = [spec.name for spec in specs]
    if not isinstance(inputs, Mapping):
        if len(names) != 1:
            raise InputError(f"the model has the inputs {names}; pass them in a dict, by name")
        inputs = {names[0]: inputs}
    for name in inputs:
        if name not in names:
            raise InputError(f"the model has no input {name!r}; {suggest(str(name), names)}")
    for spec in specs:
        if spec.name not in inputs:
            raise InputError(f"the input {spec.name!r}, {spec.dtype}{spec.shape_text}, is missing")
    return {name: as_array(inputs[name], f"the input {name!r}") for name in names}


def prepare_inputs(specs: Sequence[TensorSpec], inputs: Inputs) -> dict[str, Array]:
    arrays = by_name(specs, inputs)
    for spec in specs:
        array = arrays[spec.name]
        if not _fits(spec, array.shape):
            problem = f"the input {spec.name!r} must have the shape {spec.shape_text}, but has {list(array.shape)}"
            raise InputError(problem + _hint(spec, array.shape))
        arrays[spec.name] = convert(array, working_dtype(spec.dtype), f"the input {spec.name!r}")
    return arrays


def _fits(spec: TensorSpec, shape: Shape) -> bool:
    """The first axis may differ: tracing finds out whether the graph can take another batch size."""
    if spec.shape is None:
        return True
    pairs = zip(spec.shape[1:], shape[1:], strict=False)
    return len(shape) == len(spec.shape) and all(want == have for want, have in pairs if isinstance(want, int))


def _hint(spec: TensorSpec, shape: Shape) -> str:
    if _fits(spec, (1, *shape)):
        return "; add a batch axis in front"
    if len(shape) == 4 and _fits(spec, (shape[0], shape[3], *shape[1:3])):
        return "; it looks like NHWC where NCHW is expected: try .transpose(0, 3, 1, 2)"
    if len(shape) == 4 and _fits(spec, (shape[0], *shape[2:], shape[1])):
        return "; it looks like NCHW where NHWC is expected: try .transpose(0, 2, 3, 1)"
    return ""
