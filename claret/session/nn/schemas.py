"""What ONNX's schemas tell about an op: the opsets that have it, its form in each, and the types of its results."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper, shape_inference

from claret.errors import InputError, suggest
from claret.geometry import FLOAT32, Array, DType
from claret.runtime.lowering.registry import LOWERINGS
from claret.runtime.model.tensors import spec_of_type
from claret.session.nn.expression import Dims, Expression, shape_text, unknown_size
from claret.symbolic import is_symbolic

OPSET = 17  # a model gets a later one only if an op needs it

_LARGEST_SETTING = 64  # elements of a constant that shape inference may read


def least_opset(expression: Expression) -> int:
    return _least_opset(expression.op_type, len(expression.sources), tuple(expression.attributes))


@functools.cache
def _least_opset(op_type: str, input_count: int, keywords: tuple[str, ...]) -> int:
    if not defs.has(op_type):
        if "." not in op_type and op_type not in LOWERINGS:
            raise InputError(f"there is no op {op_type!r}; {suggest(op_type, LOWERINGS)}")
        return OPSET
    for opset in range(OPSET, defs.onnx_opset_version() + 1):
        if _places(op_type, input_count, keywords, opset) is not None:
            return opset
    schema = defs.get_schema(op_type)
    raise InputError(
        f"{op_type} takes the inputs {[x.name for x in schema.inputs]} and the attributes {sorted(schema.attributes)}, "
        f"but gets {input_count} inputs and {list(keywords)}"
    )


@functools.cache
def _places(op_type: str, input_count: int, keywords: tuple[str, ...], opset: int) -> dict[str, int] | None:
    """The position of each keyword that is an input in this opset. None if the opset has no such op."""
    if not defs.has(op_type, opset):
        return None if defs.has(op_type) else {}
    schema = defs.get_schema(op_type, opset)
    positions = {x.name: at for at, x in enumerate(schema.inputs) if at >= input_count}
    moved = [name for name in keywords if name not in schema.attributes]
    if not positions.keys() >= set(moved) or not schema.min_input <= input_count + len(moved) <= schema.max_input:
        return None
    return {name: positions[name] for name in moved}


def form_in(opset: int, expression: Expression) -> tuple[list[Array | None], dict[str, Any]]:
    """The op's further inputs and its attributes. Many an attribute, such as `axes`, later became an input."""
    count = len(expression.sources)
    attributes = dict(expression.attributes)
    if (places := _places(expression.op_type, count, tuple(attributes), opset)) is None:
        raise InputError(f"{expression.op_type} needs a later opset than the model's, which is {opset}")
    constants: list[Array | None] = [None] * (max(places.values(), default=0) + 1 - count) if places else []
    for name, position in places.items():
        value = np.asarray(attributes.pop(name))
        constants[position - count] = value.astype(FLOAT32) if value.dtype.kind == "f" else value
    return constants, attributes


def make_node(
    op_type: str, inputs: Sequence[str], outputs: Sequence[str], attributes: Mapping[str, Any]
) -> onnx.NodeProto:
    """`op_type` has its domain in front, unless that is the default one."""
    domain, _, name = op_type.rpartition(".")
    settings = {key: numpy_helper.from_array(x) if isinstance(x, np.ndarray) else x for key, x in attributes.items()}
    return helper.make_node(name, inputs, outputs, domain=domain or None, **settings)


def infer_types(expression: Expression) -> list[tuple[Dims, DType]]:
    """The shape and type of each output. An op of another domain is taken to give what its first input is."""
    opset = least_opset(expression)
    if not defs.has(expression.op_type):
        return [(expression.dims, expression.dtype)] * expression.output_count
    constants, attributes = form_in(opset, expression)
    sizes: dict[str, int | str] = {}  # by the names that ONNX knows them by
    types: dict[str, onnx.TypeProto] = {}
    values: dict[str, onnx.TensorProto] = {}
    inputs = []
    for at, source in enumerate([*expression.sources, *constants]):
        inputs.append(name := "" if source is None else f"input{at}")
        if source is None:
            continue
        dims, value = (source.dims, _value_of(source)) if isinstance(source, Expression) else (source.shape, source)
        names = [n if isinstance(n, int) else n if isinstance(n, str) else f"#{id(n)}" for n in dims]
        sizes |= {key: n for key, n in zip(names, dims, strict=True) if isinstance(key, str)}
        types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(source.dtype), names)
        if value is not None and value.size <= _LARGEST_SETTING:
            values[name] = numpy_helper.from_array(value)
    outputs = [f"output{at}" for at in range(expression.output_count)]
    node = make_node(expression.op_type, inputs, outputs, attributes)
    schema = defs.get_schema(expression.op_type, opset)
    try:
        found = shape_inference.infer_node_outputs(
            schema, node, types, values, opset_imports=[helper.make_opsetid("", opset)]
        )
    except (shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise misfit(expression, error) from error
    results = []
    for name in outputs:
        spec = spec_of_type(name, found.get(name, onnx.TypeProto()))
        if spec.shape is None or spec.kind != "tensor":
            raise InputError(f"ONNX cannot tell the shape of what {expression.op_type} gives here; pass `shape=`")
        shape = tuple(n if isinstance(n, int) else sizes[n] if n in sizes else unknown_size() for n in spec.shape)
        results.append((shape, spec.dtype))
    return results


def misfit(expression: Expression, cause: Exception) -> InputError:
    given = ", ".join(f"{x.dtype}{shape_text(x.dims)}" for x in expression.sources if x)
    return InputError(f"{expression.op_type} cannot take {given}: {cause}")


def _value_of(source: Expression) -> Array | None:
    value = source.attributes.get("value") if source.op_type == "Constant" else None
    return None if is_symbolic(value) else value
