"""What a model's trace shows about the axis of its output that holds the classes."""

import functools

from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.ir.indexing import GATHER
from claret.runtime.ir.leaves import INPUT, STATE
from claret.runtime.ir.matmuls import MATMUL
from claret.runtime.ir.node import Kind, in_order
from claret.runtime.ir.probabilities import moved_axes, softmax_axes
from claret.runtime.ir.windows import CONV, CONV_INPUT_GRADIENT
from claret.symbolic import is_symbolic

_FARTHEST_LAYER = 64  # nodes before the output


def likely_class_axis(output: Node) -> int | None:
    """Axis 1 or the last: that of a final softmax, or else the only fixed one, or else that of the last layer."""
    if output.ndim < 3:
        return None
    candidates = {1, output.ndim - 1}
    for evidence in _normalized_axes, _fixed_axes, _feature_axes:
        if len(axes := candidates & evidence(output)) == 1:
            return axes.pop()
    return None


def _normalized_axes(output: Node) -> set[int]:
    axes = softmax_axes(output) or softmax_axes(ir.exp(output))
    return axes if len(axes) == 1 else set()


def _fixed_axes(output: Node) -> set[int]:
    return {axis for axis, extent in enumerate(output.shape) if not is_symbolic(extent)}


def _feature_axes(output: Node) -> set[int]:
    """The axes that run along the features of the last layer with weights."""

    @functools.cache
    def search(x: Node, depth: int) -> set[int]:
        if (axis := _own_features(x)) is not None:
            return {axis}
        if not depth or x.op is MATMUL:
            return set()
        if x.op.kind is Kind.VIEW or x.op is GATHER:
            return {moved for axis in search(x.inputs[0], depth - 1) for moved in moved_axes(x, axis)}
        sources = (source for source in x.inputs if source.ndim == x.ndim)
        return {axis for source in sources for axis in search(source, depth - 1)}

    return search(output, _FARTHEST_LAYER)


def _own_features(x: Node) -> int | None:
    """The axis of its features, if `x` is the result of a layer."""
    if x.op not in (CONV, CONV_INPUT_GRADIENT, GATHER, MATMUL):
        return None
    if x.op is GATHER:
        is_embedding = x.attrs["axis"] == 0 and x.inputs[0].ndim == 2 and _is_weight(x.inputs[0])
        return x.ndim - 1 if is_embedding else None
    if _is_weight(x.inputs[1]):
        return x.ndim - 1 if x.op is MATMUL else 1
    return x.ndim - 2 if x.op is MATMUL and _is_weight(x.inputs[0]) else None


def _is_weight(x: Node) -> bool:
    ops = {node.op for node in in_order([x])}
    return STATE in ops and INPUT not in ops
