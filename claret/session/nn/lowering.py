"""Turns expressions into IR nodes, by the lowerings that a model's own ops get."""

import functools
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from claret.errors import InputError
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.registry import LOWERINGS, UnsupportedError
from claret.runtime.model.structure import Op
from claret.session.nn.expression import INPUT, IR_NODE, LATER_OUTPUT, WEIGHT, Expression, Trace
from claret.session.nn.schemas import form_in, least_opset, make_node, misfit


def lower(trace: Trace, expression: Expression) -> list[Node]:
    """A node for each output of the expression."""
    if expression not in trace.nodes:
        trace.nodes[expression] = _lower(trace, expression)
    return trace.nodes[expression]


def _lower(trace: Trace, expression: Expression) -> list[Node]:
    op_type = expression.op_type
    if op_type == "Constant":
        return [ir.constant(expression.attributes["value"], expression.dtype)]
    if op_type == WEIGHT:  # it does not train
        trace.random = trace.random or np.random.default_rng(0)
        return [ir.constant(expression.attributes["initialize"](trace.random), expression.dtype)]
    if op_type == LATER_OUTPUT:
        return [lower(trace, cast(Expression, expression.sources[0]))[expression.attributes["position"]]]
    if op_type in (INPUT, IR_NODE):
        raise InputError("a loss or an update may use only the tensors that this call has given it, and constants")
    if op_type not in LOWERINGS:
        raise InputError(f"claret does not support the op {op_type}")
    opset = least_opset(expression)
    constants, attributes = form_in(opset, expression)
    inputs = [source and lower(trace, source)[0] for source in expression.sources]
    inputs += [None if value is None else ir.constant(value) for value in constants]
    form = op_type, opset, tuple(x is not None for x in inputs), expression.output_count
    trace.context.op = _op(*form, attributes) if attributes else _plain_op(*form)
    try:
        result = LOWERINGS[op_type].lower(trace.context, *inputs, **attributes)
    except (UnsupportedError, TypeError, ValueError) as error:
        raise misfit(expression, error) from error
    return cast(list[Node], result if isinstance(result, list) else [result])


def _op(op_type: str, opset: int, is_given: tuple[bool, ...], output_count: int, attributes: Mapping[str, Any]) -> Op:
    """The node as a lowering expects to find it in its context."""
    inputs = tuple(f"input{at}" if given else "" for at, given in enumerate(is_given))
    outputs = tuple(f"output{at}" for at in range(output_count))
    node = make_node(op_type, inputs, outputs, attributes)
    return Op(op_type, op_type, opset, inputs, outputs, node, {x.name: x for x in node.attribute})


@functools.cache  # an optimizer repeats its few ops for every weight
def _plain_op(op_type: str, opset: int, is_given: tuple[bool, ...], output_count: int) -> Op:
    return _op(op_type, opset, is_given, output_count, {})
