"""Ops that choose elements by their values. Most learn their result's shape only from the data."""

import functools
import math

import numpy as np

from claret.cpu_kernels import boxes as box_kernels
from claret.geometry import BOOL, FLOAT32, INT32, INT64, Array
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.ops.indexing import take_along
from claret.runtime.lowering.registry import lowers

_NO_KERNEL = "it has only a numpy kernel"


@lowers("TopK")
def top_k(context: Context, x: Node, k: Node | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Node]:
    axis = ir.axis_of(axis, x.ndim)
    count = context.number(k) if isinstance(k, Node) else k
    if not 0 <= count <= x.shape[axis]:
        raise ir.ShapeError(f"cannot take {count} elements along axis {axis} of {list(x.shape)}")
    order = ir.move_axis(ir.argsort(ir.move_axis(x, axis, -1), bool(largest)), -1, axis)
    best = ir.take_range(order, axis, range(count))
    return [take_along(x, best, axis), ir.cast(best, INT64)]


def _true_positions(context: Context, flags: Node) -> Node:
    """The positions of a vector's true flags. Only their number shapes the plan."""
    ones = ir.cast(flags, INT32)
    return ir.take_range(ir.argsort(ones, descending=True), 0, range(context.number(ir.total(ones))))


@lowers("NonZero", gradient=False)
def non_zero(context: Context, x: Node) -> Node:
    positions = _true_positions(context, ir.cast(ir.merge_axes(x, 0), BOOL))
    pitches = [[max(1, math.prod(x.shape[axis + 1 :]))] for axis in range(x.ndim)]
    per_axis = (ir.constant(np.reshape(values, (-1, 1)), INT32) for values in (pitches, x.shape))
    return ir.cast(ir.remainder(positions / next(per_axis), next(per_axis)), INT64)


@lowers("Compress")
def compress(context: Context, x: Node, condition: Node, *, axis: int | None = None) -> Node:
    x, axis = (ir.merge_axes(x, 0), 0) if axis is None else (x, ir.axis_of(axis, x.ndim))
    flags = ir.take_range(condition, 0, range(min(condition.size, x.shape[axis])))
    return ir.gather(x, _true_positions(context, flags), axis)


@lowers("Unique", route="numpy")
def unique(context: Context, x: Node, *, axis: int | None = None, sorted: int = 1) -> list[Node]:
    x, axis = (ir.merge_axes(x, 0), 0) if axis is None else (x, ir.axis_of(axis, x.ndim))
    find = functools.partial(_first_occurrences, axis=axis, by_value=bool(sorted))
    firsts, inverse, counts = ir.host_results(find, [x], context.value, _NO_KERNEL)
    return [ir.gather(x, firsts, axis), firsts, inverse, counts]


def _first_occurrences(x: Array, axis: int, by_value: bool) -> list[Array]:
    values = x.astype(str) if x.dtype.hasobject else x
    _, firsts, inverse, counts = np.unique(values, True, True, True, axis if x.ndim > 1 else None)
    order = np.arange(len(firsts)) if by_value else np.argsort(firsts)
    return [array.astype(INT64) for array in (firsts[order], np.argsort(order)[inverse.ravel()], counts[order])]


@lowers("NonMaxSuppression", route="numpy", gradient=False)
def non_max_suppression(
    context: Context,
    boxes: Node,
    scores: Node,
    most: Node | None = None,
    overlap: Node | None = None,
    least_score: Node | None = None,
    *,
    center_point_box: int = 0,
) -> list[Node]:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ir.ShapeError(f"the boxes {list(boxes.shape)} do not fit the scores {list(scores.shape)}")
    limits = [most or ir.constant(0), overlap or ir.constant(0, FLOAT32), least_score or ir.constant(-np.inf, FLOAT32)]

    def suppress(boxes: Array, scores: Array, *limits: Array) -> list[Array]:
        return [box_kernels.suppress(boxes, scores, bool(center_point_box), *(limit.item() for limit in limits))]

    return ir.host_results(suppress, [boxes, scores, *limits], context.value, _NO_KERNEL)
