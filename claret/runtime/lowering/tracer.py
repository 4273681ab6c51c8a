"""Walks a model's graph with concrete input shapes, and lowers node after node."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import onnx
from onnx import AttributeProto, helper

from claret.errors import InputError, ModelError
from claret.runtime import ir
from claret.runtime.ir import Node, Origin
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.registry import LOWERINGS, UnsupportedError
from claret.runtime.model.model import Model
from claret.runtime.model.tensors import TensorSpec, to_array

OLDEST_OPSET = 7


def check_supported(model: Model) -> None:
    """Raise one error that lists every op without a lowering."""
    missing: dict[str, list[str]] = defaultdict(list)
    for node in _needed_nodes(model.proto.graph):
        if _op_name(node) not in LOWERINGS:
            missing[_op_name(node)].append(repr(_origin(node).node))
    if missing:
        listed = (f"{op} ({', '.join(nodes[:3])}{', ...' * (len(nodes) > 3)})" for op, nodes in missing.items())
        raise ModelError(f"the model uses ops that claret does not support: {'; '.join(listed)}")
    opset, newest = model.opsets.get("", OLDEST_OPSET), onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opset <= newest:
        raise ModelError(f"the model has opset {opset}, but claret reads opsets {OLDEST_OPSET} to {newest}")


def trace(model: Model, context: Context, inputs: Mapping[str, Node], weights: Mapping[str, Node]) -> dict[str, Node]:
    """The model's outputs by name. Stored tensors that are not among `weights` become constants."""
    graph = model.proto.graph
    tensors = {tensor.name: ir.constant(to_array(tensor)) for tensor in graph.initializer if tensor.name not in weights}
    tensors |= {**weights, **inputs}
    try:
        for node in _needed_nodes(graph):
            if node.op_type != "Constant" or node.output[0] not in weights:
                tensors.update(_lower(node, context, tensors))
    except ir.ShapeError as error:
        raise _blame(f"{context.origin}: {error}", model.inputs, inputs) from error
    if absent := [spec.name for spec in model.outputs if spec.name not in tensors]:
        raise ModelError(f"no node of the model makes its output {absent[0]!r}")
    outputs = {spec.name: tensors[spec.name] for spec in model.outputs}
    _check_batch_survived(model, inputs, outputs)
    return outputs


def _needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    makers = {name: (position, node) for position, node in enumerate(graph.node) for name in node.output if name}
    needed: dict[int, onnx.NodeProto] = {}
    pending = [value.name for value in graph.output]
    while pending:
        position, node = makers.get(pending.pop(), (-1, None))
        if node is not None and position not in needed:
            needed[position] = node
            pending += node.input
    return [needed[position] for position in sorted(needed)]


def _op_name(node: onnx.NodeProto) -> str:
    return str(node.op_type) if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _origin(node: onnx.NodeProto) -> Origin:
    return Origin(node.name or next(filter(None, node.output), ""), node.op_type)


def _lower(node: onnx.NodeProto, context: Context, tensors: Mapping[str, Node]) -> dict[str, Node]:
    context.origin = origin = _origin(node)
    context.output_count = len(node.output)
    if absent := [name for name in node.input if name and name not in tensors]:
        raise ModelError(f"{origin} reads {absent[0]!r}, which no input, weight or earlier node provides")
    inputs = [tensors[name] if name else None for name in node.input]
    while inputs and inputs[-1] is None:
        inputs.pop()
    try:
        with ir.originating(origin):
            attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
            result = LOWERINGS[_op_name(node)](context, *inputs, **attributes)
    except UnsupportedError as error:
        raise ModelError(f"{origin}: claret does not support {error}") from error
    except ir.ShapeError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ZeroDivisionError) as error:
        raise ModelError(f"{origin} has inputs or attributes that do not fit its op: {error}") from error
    results = [result] if isinstance(result, Node) else result
    if any(node.output[len(results) :]):
        raise ModelError(f"{origin}: claret does not support its output {node.output[len(results)]!r}")
    return dict(zip(node.output, results, strict=False))


def _attribute(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRING:
        return value.decode()
    if attribute.type == AttributeProto.STRINGS:
        return [item.decode() for item in value]
    return to_array(value) if attribute.type == AttributeProto.TENSOR else value


def _blame(problem: str, specs: list[TensorSpec], inputs: Mapping[str, Node]) -> Exception:
    """With inputs of exactly the declared shapes, the model is at fault. Otherwise those shapes may be."""
    chosen = [spec for spec in specs if spec.shape != inputs[spec.name].shape]
    if not chosen:
        return ModelError(problem)
    given = ", ".join(
        f"{spec.name!r} of shape {list(inputs[spec.name].shape)} (declared {spec.shape_text})" for spec in chosen
    )
    return InputError(f"the model cannot take {given}: {problem}")


def _check_batch_survived(model: Model, inputs: Mapping[str, Node], outputs: Mapping[str, Node]) -> None:
    """A Reshape to [1, -1] takes any batch, and would silently run its samples together."""
    batches = {(spec.shape[0], inputs[spec.name].shape[0]) for spec in model.inputs if spec.shape}
    if all(not isinstance(declared, int) or declared == given for declared, given in batches):
        return
    for spec in model.outputs:
        shape = outputs[spec.name].shape
        for declared, extent in zip((spec.shape or ())[1:], shape[1:], strict=False):
            if (
                isinstance(declared, int)
                and declared != extent
                and ((declared, extent) not in batches or len(shape) == 2)
            ):
                problem = f"its output {spec.name!r} would have the shape {list(shape)}, not {spec.shape_text}"
                raise _blame(problem, model.inputs, inputs)
