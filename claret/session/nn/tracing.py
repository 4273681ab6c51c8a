"""Tensors over the IR nodes of a step, which is how a loss, an update and a custom gradient are written in `nn`."""

from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from claret.errors import InputError, ModelError
from claret.geometry import Shape
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.ir.evaluate import Probe
from claret.runtime.ir.node import current_origin
from claret.runtime.lowering.context import Context
from claret.session.nn.expression import IR_NODE, Expression, Trace
from claret.session.nn.lowering import lower
from claret.session.nn.tensor import Operand, Tensor, constant, expression_of


def new_trace(shapes: Mapping[str, Shape] | None = None) -> Trace:
    """`shapes` has those of the step's inputs that are symbolic."""
    return Trace(Context(Probe(_refuse, _refuse, shapes or {}), origin=current_origin()))


def wrap(trace: Trace, node: Node, sources: Sequence[Tensor] = ()) -> Tensor:
    expression = Expression(IR_NODE, tuple(map(expression_of, sources)), {}, node.shape, node.dtype, trace=trace)
    trace.nodes[expression] = [node]
    return Tensor(expression)


def unwrap(trace: Trace, x: Operand) -> Node:
    return lower(trace, expression_of(constant(x)))[0]


def trace_of(*tensors: Tensor) -> Trace:
    for x in tensors:
        if trace := expression_of(x).trace:
            return trace
    raise InputError("this can be called only inside a loss, an optimizer's update or a kernel's gradient")


def node_of(x: Tensor) -> Node:
    """The node of a tensor in a step, which shows how the model has made it."""
    return unwrap(trace_of(x), x)


def apply(function: Callable[..., Node], *tensors: Tensor) -> Tensor:
    """Apply a function of the IR that ONNX has no op for."""
    trace = trace_of(*tensors)
    return wrap(trace, function(*(unwrap(trace, x) for x in tensors)), tensors)


def positions(x: Tensor, axis: int) -> Tensor:
    """0, 1, 2 ... as int32 along one axis of `x`. On a device they take no memory."""
    return wrap(trace_of(x), ir.positions(x.shape[axis], axis, x.ndim))


def reject(failed: Tensor, values: Tensor, problem: str) -> None:
    """In a loss, make the step raise an `InputError` and change nothing if any element of `failed` is true.

    The message is `problem`, and the first such element of `values`.
    """
    trace = trace_of(failed, values)
    flags = unwrap(trace, failed.astype(bool))
    trace.context.checks.append(ir.reject(flags, ir.broadcast(unwrap(trace, values), flags.shape), problem))


def _refuse(_: Node) -> NoReturn:
    raise ModelError("the shapes in a loss or an update cannot depend on its data")
