"""Primitives that rearrange elements: views, which cost nothing on a device, and pad and concat, which copy."""

import itertools
import math
from collections.abc import Container, Sequence

import numpy as np

from claret.cpu_kernels import movement
from claret.geometry import Axes, DType, Padding, Shape, inverse
from claret.runtime.ir.leaves import CONSTANT, constant, iota, tensor_of_sizes
from claret.runtime.ir.node import BUILDERS, Kind, Node, Primitive, ShapeError
from claret.symbolic import SymInt, arange, counted_range, length, same


class JoinError(ShapeError):
    def __init__(self, first: Node, other: Node, axis: int) -> None:
        super().__init__(
            f"cannot join {first.dtype}{list(first.shape)} and {other.dtype}{list(other.shape)} along axis {axis}"
        )
        self.shapes = (first.shape, other.shape)
        self.axis = axis


def axis_of(axis: int, rank: int) -> int:
    """An axis that may count from the end, as one that counts from the start."""
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def reshape(x: Node, shape: Sequence[int]) -> Node:
    target = tuple(shape)
    if math.prod(target) != x.size or any(extent < 0 for extent in target):
        raise ShapeError(f"cannot reshape {list(x.shape)} to {list(target)}")
    if x.op is RESHAPE:
        x = x.inputs[0]
    return x if same(target, x.shape) else Node(RESHAPE, (x,), target, x.dtype, {"shape": target})


def permute(x: Node, axes: Sequence[int]) -> Node:
    order = tuple(axes)
    if sorted(order) != list(range(x.ndim)):
        raise ShapeError(f"{list(order)} is not a permutation of the axes of {list(x.shape)}")
    if x.op is PERMUTE:
        x, order = x.inputs[0], tuple(x.attrs["axes"][axis] for axis in order)
    if order == tuple(range(x.ndim)):
        return x
    return Node(PERMUTE, (x,), tuple(x.shape[axis] for axis in order), x.dtype, {"axes": order})


def move_axis(x: Node, source: int, target: int) -> Node:
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(target % x.ndim, source % x.ndim)
    return permute(x, order)


def unsqueeze(x: Node, axis: int) -> Node:
    at = axis % (x.ndim + 1)
    return reshape(x, (*x.shape[:at], 1, *x.shape[at:]))


def squeeze(x: Node, axes: Container[int]) -> Node:
    return reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


def merge_axes(x: Node, start: int, stop: int | None = None) -> Node:
    """The axes from `start` up to `stop`, as one."""
    return reshape(x, (*x.shape[:start], math.prod(x.shape[start:stop]), *(() if stop is None else x.shape[stop:])))


def along(vector: Node, axis: int, rank: int) -> Node:
    """A vector shaped to broadcast along one axis of a tensor of this rank."""
    return reshape(vector, with_extent((1,) * rank, axis, vector.size))


def positions(extent: int, axis: int, rank: int) -> Node:
    """0, 1, 2 ... as int32, shaped to broadcast along one axis."""
    return iota(with_extent((1,) * rank, axis, extent))


def broadcast(x: Node, shape: Sequence[int]) -> Node:
    target = tuple(shape)
    if len(target) == x.ndim and target == x.shape:
        return x
    aligned = (1,) * (len(target) - x.ndim) + x.shape
    if len(aligned) != len(target) or any(have not in (1, want) for have, want in zip(aligned, target, strict=True)):
        raise ShapeError(f"cannot broadcast {list(x.shape)} to {list(target)}")
    if x.op is BROADCAST:
        x = x.inputs[0]
    x = reshape(x, (1,) * (len(target) - x.ndim) + x.shape)
    return x if target == x.shape else Node(BROADCAST, (x,), target, x.dtype, {"shape": target})


def common_shape(*shapes: Shape) -> Shape:
    if all(same(shape, shapes[0]) for shape in shapes[1:]):
        return shapes[0]
    common = []
    for extents in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        first, *others = [extent for extent in extents if extent != 1] or [1]
        if first < 0 or any(extent != first for extent in others):
            raise ShapeError(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
        common.append(first)
    return tuple(common[::-1])


def full(shape: Shape, value: float, dtype: DType) -> Node:
    ones = (1,) * len(shape)
    return broadcast(
        tensor_of_sizes((value,), ones, dtype) if isinstance(value, SymInt) else constant(np.full(ones, value, dtype)),
        shape,
    )


def before_views(x: Node) -> Node:
    while x.op.kind is Kind.VIEW:
        x = x.inputs[0]
    return x


def uniform_value(x: Node) -> np.generic | None:
    """The one value that a constant holds in every element, if it is stored as one."""
    source = x.inputs[0] if x.op is BROADCAST else x
    if source.op is not CONSTANT or source.size != 1:
        return None
    value: np.generic = source.attrs["value"].flat[0]
    return value


def take_ranges(x: Node, ranges: Sequence[range]) -> Node:
    """A strided slice, given as the positions to keep along each axis."""
    kept = tuple(ranges)
    if same(kept, tuple(map(arange, x.shape))):
        return x
    return Node(SLICE, (x,), tuple(map(length, kept)), x.dtype, {"ranges": kept})


def take_range(x: Node, axis: int, kept: range) -> Node:
    return take_ranges(x, [kept if at == axis else arange(extent) for at, extent in enumerate(x.shape)])


def take_before_broadcast(x: Node, axis: int, kept: range) -> Node:
    """`take_range`, which leaves a broadcast a broadcast."""
    if x.op is not BROADCAST:
        return take_range(x, axis, kept)
    source = x.inputs[0] if same(x.inputs[0].shape[axis], 1) else take_range(x.inputs[0], axis, kept)
    return broadcast(source, with_extent(x.shape, axis, length(kept)))


def equal_parts(extent: int, count: int) -> list[range]:
    return [arange(extent * at // count, extent * (at + 1) // count) for at in range(count)]


def flip(x: Node, axis: int) -> Node:
    return take_range(x, axis, arange(x.shape[axis])[::-1])


def select(x: Node, axis: int, position: int) -> Node:
    """One position along an axis, without that axis."""
    return squeeze(take_range(x, axis, counted_range(position, 1)), [axis])


def split(x: Node, axis: int, sizes: Sequence[int]) -> list[Node]:
    if sum(sizes) != x.shape[axis] or any(size < 0 for size in sizes):
        raise ShapeError(f"cannot split axis {axis} of {list(x.shape)} into {list(sizes)}")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [take_range(x, axis, arange(start, stop)) for start, stop in bounds]


def pad(x: Node, pads: Sequence[tuple[int, int]]) -> Node:
    """Zeros before and after each axis."""
    if not any(map(any, pads)):
        return x
    shape = tuple(extent + sum(sides) for extent, sides in zip(x.shape, pads, strict=True))
    return Node(PAD, (x,), shape, x.dtype, {"pads": tuple(pads)})


def pad_axis(x: Node, axis: int, before: int, after: int) -> Node:
    return pad(x, [(before, after) if at == axis else (0, 0) for at in range(x.ndim)])


def concat(parts: Sequence[Node], axis: int) -> Node:
    first = parts[0]
    for part in parts:
        if (part.ndim, part.dtype, with_extent(part.shape, axis, 0)) != (
            first.ndim,
            first.dtype,
            with_extent(first.shape, axis, 0),
        ):
            raise JoinError(first, part, axis)
    if len(parts) == 1:
        return first
    shape = with_extent(first.shape, axis, sum(part.shape[axis] for part in parts))
    return Node(CONCAT, tuple(parts), shape, first.dtype, {"axis": axis})


def stack(parts: Sequence[Node], axis: int) -> Node:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def _broadcast_derivative(gradient: Node, _: Node, x: Node, shape: Shape) -> list[Node]:
    return [BUILDERS["sum"](gradient, [axis for axis, extent in enumerate(shape) if extent != x.shape[axis]])]


def _permute_derivative(gradient: Node, _: Node, __: Node, axes: Axes) -> list[Node]:
    return [permute(gradient, inverse(axes))]


def _slice_derivative(gradient: Node, _: Node, x: Node, ranges: tuple[range, ...]) -> list[Node]:
    if gradient.size == 0:
        return [full(x.shape, 0, x.dtype)]
    pads = []
    for axis, kept in enumerate(ranges):
        if kept.step < 0:
            gradient = flip(gradient, axis)
            kept = kept[::-1]
        if kept.step > 1 and length(kept) > 1:
            gradient = _spread(gradient, axis, kept.step)
        pads.append((kept[0], x.shape[axis] - 1 - kept[-1]))
    return [pad(gradient, pads)]


def _spread(x: Node, axis: int, step: int) -> Node:
    """`step - 1` zeros between neighbours along an axis."""
    count = x.shape[axis]
    runs = pad_axis(unsqueeze(x, axis + 1), axis + 1, 0, step - 1)
    return take_range(reshape(runs, with_extent(x.shape, axis, count * step)), axis, arange((count - 1) * step + 1))


def _pad_derivative(gradient: Node, _: Node, x: Node, pads: Padding) -> list[Node]:
    inside = [counted_range(before, extent) for extent, (before, _) in zip(x.shape, pads, strict=True)]
    return [take_ranges(gradient, inside)]


def _concat_derivative(gradient: Node, _: Node, *parts: Node, axis: int) -> list[Node]:
    return split(gradient, axis, [part.shape[axis] for part in parts])


RESHAPE = Primitive("reshape", Kind.VIEW, movement.reshape, lambda g, _, x, shape: [reshape(g, x.shape)])
PERMUTE = Primitive("permute", Kind.VIEW, np.transpose, _permute_derivative)
BROADCAST = Primitive("broadcast", Kind.VIEW, np.broadcast_to, _broadcast_derivative)
SLICE = Primitive("slice", Kind.VIEW, movement.take_ranges, _slice_derivative)
PAD = Primitive("pad", Kind.OPAQUE, movement.pad, _pad_derivative)
CONCAT = Primitive("concat", Kind.OPAQUE, movement.concat, _concat_derivative)
