"""Checks and converts the arrays that callers hand over."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from claret.errors import InputError, suggest
from claret.geometry import BOOL, OBJECT, Array, DType, Shape
from claret.runtime import ir
from claret.runtime.ir.flattening import TypedMap, flatten, unflatten
from claret.runtime.model.tensors import TensorSpec, working_dtype
from claret.runtime.opencl.resident import DeviceArray

# A sequence is a list of arrays, a map a dict, and an empty optional None.
Inputs = Mapping[str, Any] | ArrayLike  # a bare array serves for a model with one input
Outputs = dict[str, Any]

_MARKER = np.zeros(0, BOOL)
_IMMUTABLE = (float, int, str, bytes, np.generic, DeviceArray, type(None))


class Interface(Protocol):
    """A Model, or a session's view of one."""

    @property
    def inputs(self) -> list[TensorSpec]: ...

    @property
    def overridable(self) -> list[TensorSpec]: ...

    @property
    def outputs(self) -> list[TensorSpec]: ...


class SessionInterface:
    """A session's inputs and outputs. Arrays that need no conversion, as most do, take a short way."""

    def __init__(self, inputs: list[TensorSpec], overridable: list[TensorSpec], outputs: list[TensorSpec]) -> None:
        self.inputs = inputs
        self.overridable = overridable
        self.outputs = outputs
        self.input_names = [spec.name for spec in inputs]
        self._plain_inputs = [(x.name, working_dtype(x.dtype), x) for x in inputs if _is_plain(x) and x.dtype != OBJECT]
        self._plain_outputs = [x.name for x in outputs if _is_plain(x) and x.dtype == working_dtype(x.dtype)]

    def prepare(self, inputs: Inputs, known_shapes: Mapping[str, Shape]) -> dict[str, Array]:
        """`prepare_inputs`. The known shapes have passed it before."""
        names = self.input_names
        given = {names[0]: inputs} if type(inputs) is np.ndarray and len(names) == 1 else inputs
        if type(given) is dict and len(given) == len(names) == len(self._plain_inputs):
            arrays = {}
            for name, dtype, spec in self._plain_inputs:
                arrays[name] = x = given.get(name, NotImplemented)
                is_ready = type(x) is np.ndarray and x.dtype == dtype
                if not (is_ready and (x.shape == known_shapes.get(name) or _fits(spec, x.shape))):
                    break
            else:
                return arrays
        return prepare_inputs(self, inputs)

    def present(self, results: dict[str, Array]) -> Outputs:
        if len(self._plain_outputs) == len(self.outputs):
            try:
                return {name: results[name] for name in self._plain_outputs}
            except KeyError:  # an output that declares no type is a sequence
                pass
        return present_outputs(self, results)


def _is_plain(spec: TensorSpec) -> bool:
    return spec.kind == "tensor" and not spec.optional


def as_array(value: Any, what: str) -> Array:
    array = _convert_values(value, what)
    if array.dtype.kind not in "biuf" and array.dtype.type.__module__ != "ml_dtypes":
        found = f"has the type {array.dtype}" if array.ndim else f"is {type(value).__name__}"
        raise InputError(f"{what} must be an array of numbers, but {found}")
    return array


def copy_of(value: Any, what: str) -> Any:
    """The same input or inputs, sharing no memory that the caller can change. Wrong types stay as they are."""
    if isinstance(value, _IMMUTABLE):
        return value
    if isinstance(value, Mapping):
        return {key: copy_of(item, f"the input {key!r}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [copy_of(item, what) for item in value]
    array = _convert_values(value, what)
    return value if array.dtype.hasobject and not array.ndim and array.item() is value else array.copy()


def _convert_values(value: Any, what: str) -> Array:
    try:
        if hasattr(value, "detach"):  # a PyTorch tensor, which numpy refuses if it needs a gradient or is bfloat16
            value = value.detach().float() if "bfloat16" in str(value.dtype) else value.detach()
            value = value.cpu() if hasattr(value, "cpu") else value
        elif hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            value = np.from_dlpack(value) if value.__dlpack_device__()[0] == 1 else np.from_dlpack(value, device="cpu")
        if type(value) is not np.ndarray and np.ma.is_masked(value):  # np.ma is slow to import
            raise ValueError("some of its values are masked")
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InputError(f"{what} must be an array of numbers: {error}") from error


def _as_strings(value: Any, what: str) -> Array:
    array = np.array(value, OBJECT)
    for at, text in np.ndenumerate(array):
        if not isinstance(text, str | bytes):
            raise InputError(f"{what} must be an array of strings, but holds {type(text).__name__}")
        try:
            array[at] = str(text) if isinstance(text, str) else text.decode()
        except UnicodeDecodeError as error:
            raise InputError(f"{what} holds bytes that are not UTF-8: {error}") from error
    return array


def convert(array: Array, dtype: DType, what: str) -> Array:
    """Floats may lose precision. Any other change of a value is an error."""
    if array.dtype == dtype:
        return array
    if {array.dtype.kind, dtype.kind} <= set("biuf") and np.can_cast(array.dtype, dtype):
        return array.astype(dtype)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        lost = np.isfinite(array) != np.isfinite(converted) if dtype.kind == "f" else converted != array
    if lost.any():
        raise InputError(f"{what} must be {dtype}, which cannot hold its value {array[lost].flat[0]}")
    return converted


def by_name(model: Interface, inputs: Inputs) -> dict[TensorSpec, Any]:
    """What the caller gave for each input, in the model's order; None for an optional that was left out."""
    names = [spec.name for spec in model.inputs]
    if not isinstance(inputs, Mapping):
        if len(names) != 1:
            raise InputError(f"the model has the inputs {names}; pass them in a dict, by name")
        inputs = {names[0]: inputs}
    specs = model.inputs + [spec for spec in model.overridable if spec.name in inputs]
    if len(inputs) > sum(spec.name in inputs for spec in specs):
        name = next(name for name in inputs if all(name != spec.name for spec in specs))
        raise InputError(f"the model has no input {name!r}; {suggest(str(name), names)}")
    for spec in specs:
        if spec.name not in inputs and not spec.optional:
            raise InputError(f"the input {spec.name!r}, {spec.type_text}, is missing")
    return {spec: inputs.get(spec.name) for spec in specs}


def as_tensor(spec: TensorSpec, value: Any) -> Array:
    """Still of the caller's type."""
    return (_as_strings if spec.dtype == OBJECT else as_array)(value, f"the input {spec.name!r}")


def prepare_inputs(model: Interface, inputs: Inputs) -> dict[str, Array]:
    """The tensors that a plan takes."""
    return flatten({spec.name: _prepare_input(spec, value) for spec, value in by_name(model, inputs).items()}, _MARKER)


def present_outputs(model: Interface, results: Mapping[str, Array]) -> Outputs:
    """From the tensors that a plan gives to the types that the model declares."""

    def narrow(spec: TensorSpec, array: Array) -> Array:
        if isinstance(array, DeviceArray) or array.dtype == spec.dtype or array.dtype != working_dtype(spec.dtype):
            return array
        with np.errstate(over="ignore"):
            return array.astype(spec.dtype)

    values = unflatten((spec.name for spec in model.outputs), results)
    outputs = dict[str, Any]()
    for spec in model.outputs:
        value = values[spec.name]
        if isinstance(value, tuple):
            outputs[spec.name] = [narrow(spec, item) for item in value]
        elif value is not None and spec.kind in ("map", "sequence of maps"):
            outputs[spec.name] = value.tolist()
        else:
            outputs[spec.name] = None if value is None else narrow(spec, value)
    return outputs


def _prepare_input(spec: TensorSpec, value: Any) -> Array | tuple[Array, ...] | None:
    what = f"the input {spec.name!r}"
    if value is None and spec.optional:
        return None
    if spec.kind == "map":
        if not isinstance(value, Mapping):
            raise InputError(f"{what} must be a dict, but is {type(value).__name__}")
        entries = convert(as_tensor(spec, list(value.values())), spec.dtype, what)
        return ir.box(TypedMap(dict(zip(value, entries.tolist(), strict=True)), spec.dtype))
    if spec.kind != "tensor":
        if not isinstance(value, list | tuple):
            raise InputError(f"{what} must be a list of arrays, but is {type(value).__name__}")
        return tuple(convert(as_tensor(spec, item), working_dtype(spec.dtype), what) for item in value)
    resident = isinstance(value, DeviceArray) and value.dtype == working_dtype(spec.dtype)
    array: Array = value if resident else as_tensor(spec, value)
    if not _fits(spec, array.shape):
        problem = f"{what} must have the shape {spec.shape_text}, but has {list(array.shape)}"
        raise InputError(problem + _hint(spec, array.shape))
    return convert(array, working_dtype(spec.dtype), what)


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
