"""Ops that ONNX defines in terms of other ops. Each one that has no lowering of its own is traced through that body."""

import functools
from typing import Any

import onnx
from onnx import defs, helper

from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.registry import LOWERINGS, UnsupportedError, lowers
from claret.runtime.lowering.tracer import Tracer
from claret.runtime.lowering.values import Value
from claret.runtime.model.structure import Structure

_WITHOUT_GRADIENT = ("BlackmanWindow", "HammingWindow", "HannWindow", "Pack", "Unpack")


def register_function_ops() -> None:
    for schema in defs.get_all_schemas():
        is_function = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
        if is_function and not schema.domain and schema.name not in LOWERINGS:
            lowers(schema.name, route="function", gradient=schema.name not in _WITHOUT_GRADIENT)(through_body)


def through_body(context: Context, *inputs: Node | None, **_: Any) -> list[Value]:
    node = context.node.standalone()
    del node.input[len(inputs) :]
    types = (
        helper.make_tensor_type_proto(
            helper.np_dtype_to_tensor_dtype(x.dtype), [n if type(n) is int else None for n in x.shape]
        )
        if x
        else onnx.TypeProto()
        for x in inputs
    )
    structure = _body(node.SerializeToString(), context.opset, *(declared.SerializeToString() for declared in types))
    given = {name: x for name, x in zip(node.input, inputs, strict=True) if name}
    results = iter(Tracer(structure, context, origin=context.origin).run(structure.main, given))
    return [next(results) if name else None for name in node.output]


@functools.lru_cache(256)
def _body(serialized: bytes, opset: int, *types: bytes) -> Structure:
    """A graph of one call, which the structure inlines."""
    node = onnx.NodeProto.FromString(serialized)
    if not defs.has(node.op_type, opset):
        raise UnsupportedError(f"it in opset {opset}, which does not have it")
    schema: Any = defs.get_schema(node.op_type, opset)
    if schema.has_context_dependent_function:
        version = max(v for v in schema.context_dependent_function_opset_versions if v <= opset)
        text = schema.get_context_dependent_function_with_opset_version(version, serialized, list(types))
    else:
        text = schema.get_function_with_opset_version(opset)
    function = onnx.FunctionProto.FromString(text)
    if not function.node:
        raise ValueError("onnx cannot expand it")
    defaults = (attribute.default_value for attribute in schema.attributes.values() if attribute.default_value.type)
    function.attribute_proto.extend(defaults)
    inputs, outputs = (
        [helper.make_empty_tensor_value_info(x) for x in names if x] for names in (node.input, node.output)
    )
    return Structure(helper.make_graph([node], "", inputs, outputs), {"": opset}, [function])
