"""Ops that pick elements by index or by position."""

from collections.abc import Sequence

from claret.geometry import INT32, INT64, Shape
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.ops.casts import convert
from claret.runtime.lowering.registry import lowers
from claret.runtime.model.tensors import dtype_of


def flat_position(coordinates: Sequence[Node], extents: Shape) -> Node:
    """The row-major position of int32 coordinates, which broadcast together."""
    ir.check_indexable(extents)
    position = ir.constant(0, INT32)
    for coordinate, extent in zip(coordinates, extents, strict=True):
        position = position * extent + coordinate
    return position


def element_positions(shape: Shape, indices: Node, axis: int) -> Node:
    """Flat positions in a tensor of this shape: each index's own place, but along one axis the place that it names."""
    if indices.ndim != len(shape) or any(n > shape[at] for at, n in enumerate(indices.shape) if at != axis):
        raise ir.ShapeError(f"the indices {list(indices.shape)} do not fit {list(shape)}")
    coordinates = [indices if at == axis else ir.positions(n, at, len(shape)) for at, n in enumerate(indices.shape)]
    return flat_position(coordinates, shape)


def take_along(x: Node, indices: Node, axis: int) -> Node:
    """numpy's take_along_axis, for int32 indices that count from the start."""
    return ir.gather(ir.merge_axes(x, 0), element_positions(x.shape, indices, axis), 0)


def tuple_positions(context: Context, shape: Shape, indices: Node, batch_dims: int = 0) -> tuple[Node, int]:
    """The last axis of `indices` holds coordinates. Gives their position among the leading axes, and their number."""
    depth = batch_dims + indices.shape[-1]
    rank = indices.ndim - 1
    if depth > len(shape) or indices.shape[:batch_dims] != shape[:batch_dims]:
        raise ir.ShapeError(f"the indices {list(indices.shape)} do not fit {list(shape)}")
    coordinates = [ir.positions(extent, axis, rank) for axis, extent in enumerate(shape[:batch_dims])]
    for at, extent in enumerate(shape[batch_dims:depth]):
        coordinates.append(context.checked_indices(ir.select(indices, rank, at), extent))
    return ir.broadcast(flat_position(coordinates, shape[:depth]), indices.shape[:-1]), depth


@lowers("Gather")
def gather(context: Context, x: Node, indices: Node, *, axis: int = 0) -> Node:
    axis = ir.axis_of(axis, x.ndim)
    size = x.shape[axis]
    if indices.ndim == 0 and context.is_fixed(indices) and -size <= (index := context.number(indices)) < size:
        return ir.select(x, axis, index % size)
    context.checked_indices(indices, size)
    return ir.gather(x, indices, axis)


@lowers("GatherElements")
def gather_elements(context: Context, x: Node, indices: Node, *, axis: int = 0) -> Node:
    axis = ir.axis_of(axis, x.ndim)
    return take_along(x, context.checked_indices(indices, x.shape[axis]), axis)


@lowers("GatherND")
def gather_nd(context: Context, x: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    positions, depth = tuple_positions(context, x.shape, indices, batch_dims)
    return ir.gather(ir.merge_axes(x, 0, depth), positions, 0)


@lowers("ReverseSequence")
def reverse_sequence(context: Context, x: Node, lengths: Node, *, batch_axis: int = 1, time_axis: int = 0) -> Node:
    steps = x.shape[time_axis]
    context.refuse_where((lengths < 0) | (lengths > steps), lengths, lambda: f"lengths must be from 0 to {steps}")
    ends = ir.along(ir.cast(lengths, INT32), batch_axis, 2)
    times = ir.positions(steps, time_axis, 2)
    sources = ir.broadcast(ir.where(times < ends, ends - 1 - times, times), x.shape[:2])
    return ir.gather(ir.merge_axes(x, 0, 2), element_positions(x.shape[:2], sources, time_axis), 0)


@lowers("OneHot")
def one_hot(context: Context, indices: Node, depth: Node, values: Node, *, axis: int = -1) -> Node:
    axis = ir.axis_of(axis, indices.ndim + 1)
    (size,) = context.ints(depth)
    chosen = ir.cast(ir.unsqueeze(indices, axis), INT64)
    hits = ir.equal(ir.where(chosen < 0, chosen + size, chosen), ir.cast(ir.positions(size, axis, chosen.ndim), INT64))
    return ir.where(hits, ir.select(values, 0, 1), ir.select(values, 0, 0))


@lowers("Trilu")
def triangle(_: Context, x: Node, k: Node | None = None, *, upper: int = 1) -> Node:
    shift = 0 if k is None else ir.cast(ir.clip(ir.reshape(k, ()), -x.shape[-2], x.shape[-1]), INT32)
    return ir.where(_diagonals(x) >= shift if upper else _diagonals(x) <= shift, x, 0)


@lowers("EyeLike", gradient=False)
def eye_like(_: Context, x: Node, *, dtype: int | None = None, k: int = 0) -> Node:
    return convert(ir.equal(_diagonals(x), k), x.dtype if dtype is None else dtype_of(dtype))


def _diagonals(x: Node) -> Node:
    return ir.positions(x.shape[-1], 1, 2) - ir.positions(x.shape[-2], 0, 2)
