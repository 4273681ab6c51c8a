"""Ops that write elements by index."""

import operator
from collections.abc import Callable

from claret.geometry import BOOL, INT32, INT64, Combine
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.ops.indexing import element_positions, take_along, tuple_positions
from claret.runtime.lowering.registry import lowers

_REDUCTIONS: dict[str, tuple[Combine, Callable[[Node, Node], Node]]] = {
    "add": ("sum", operator.add),
    "mul": ("product", operator.mul),
    "max": ("max", ir.maximum),
    "min": ("min", ir.minimum),
}


def write_rows(rows: Node, targets: Node, updates: Node, reduction: str = "none") -> Node:
    """`rows` with each row of `updates` at its target. Without a reduction, the last of several wins."""
    size = rows.shape[0]
    if not updates.size:
        return rows
    if reduction == "none":
        writers = ir.scatter(ir.iota(targets.shape), targets, 0, size, "max")
        return ir.where(ir.along(writers, 0, rows.ndim) >= 0, ir.gather(updates, writers, 0), rows)
    if reduction == "mean":
        return _average_rows(rows, targets, updates)
    if rows.dtype == BOOL:
        return write_rows(ir.cast(rows, INT32), targets, ir.cast(updates, INT32), reduction) > 0
    combine, merge = _REDUCTIONS[reduction]
    return merge(rows, ir.scatter(updates, targets, 0, size, combine))


def _average_rows(rows: Node, targets: Node, updates: Node) -> Node:
    """Integers round down. Their quotients and remainders are added apart, so that no sum leaves its type."""
    counts = ir.along(ir.scatter(ir.full(targets.shape, 1, INT32), targets, 0, rows.shape[0]), 0, rows.ndim) + 1
    if rows.dtype.kind == "f":
        return write_rows(rows, targets, updates, "add") / ir.cast(counts, rows.dtype)
    wide = rows.dtype if rows.dtype.itemsize == INT64.itemsize else INT64
    counts = ir.cast(counts, wide)
    operands = (ir.cast(rows, wide), counts), (ir.cast(updates, wide), ir.gather(counts, targets, 0))
    quotients, remainders = zip(*(_divmod(x, divisor) for x, divisor in operands), strict=True)
    whole, rest = (write_rows(own, targets, others, "add") for own, others in (quotients, remainders))
    return ir.cast(whole + rest / counts, rows.dtype)


def _divmod(x: Node, divisor: Node) -> tuple[Node, Node]:
    """Python's divmod, for a positive divisor. The division of integers truncates."""
    truncated = x / divisor
    return truncated - ir.cast(x < truncated * divisor, x.dtype), ir.modulo(x, divisor)


@lowers("ScatterElements", "Scatter")
def scatter_elements(
    context: Context, x: Node, indices: Node, updates: Node, *, axis: int = 0, reduction: str = "none"
) -> Node:
    if indices.shape != updates.shape:
        raise ir.ShapeError(f"the indices {list(indices.shape)} and updates {list(updates.shape)} differ in shape")
    axis = ir.axis_of(axis, x.ndim)
    targets = element_positions(x.shape, context.checked_indices(indices, x.shape[axis]), axis)
    rows, targets, entries = (ir.merge_axes(tensor, 0) for tensor in (x, targets, updates))
    return ir.reshape(write_rows(rows, targets, entries, reduction), x.shape)


@lowers("ScatterND")
def scatter_nd(context: Context, x: Node, indices: Node, updates: Node, *, reduction: str = "none") -> Node:
    targets, depth = tuple_positions(context, x.shape, indices)
    if updates.shape != targets.shape + x.shape[depth:]:
        raise ir.ShapeError(f"the updates {list(updates.shape)} must be {list(targets.shape + x.shape[depth:])}")
    rows, entries = ir.merge_axes(x, 0, depth), ir.merge_axes(updates, 0, targets.ndim)
    return ir.reshape(write_rows(rows, ir.merge_axes(targets, 0), entries, reduction), x.shape)


@lowers("TensorScatter")
def tensor_scatter(
    context: Context, cache: Node, update: Node, starts: Node | None = None, *, axis: int = -2, mode: str = "linear"
) -> Node:
    axis = ir.axis_of(axis, cache.ndim)
    capacity = cache.shape[axis]
    length = update.shape[axis]
    if length > capacity or ir.with_extent(update.shape, axis, capacity) != cache.shape:
        raise ir.ShapeError(f"the update {list(update.shape)} does not fit the cache {list(cache.shape)}")
    offsets = ir.positions(capacity, axis, cache.ndim)
    if starts is not None and mode == "circular":
        offsets = ir.modulo(offsets - ir.along(ir.cast(ir.modulo(starts, capacity), INT32), 0, cache.ndim), capacity)
    elif starts is not None:
        room = capacity - length
        context.refuse_where((starts < 0) | (starts > room), starts, lambda: f"write indices must be from 0 to {room}")
        offsets = offsets - ir.along(ir.cast(starts, INT32), 0, cache.ndim)
    if not update.size:
        return cache
    sources = ir.broadcast(ir.clip(offsets, 0, length - 1), cache.shape)
    return ir.where((offsets >= 0) & (offsets < length), take_along(update, sources, axis), cache)
