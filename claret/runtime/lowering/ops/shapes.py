"""Constants, and the ops that read or change a tensor's shape."""

import math
from typing import Any

import numpy as np

from claret.cpu_kernels import index_tables
from claret.geometry import BOOL, FLOAT32, INT32, INT64, OBJECT, Array, ceil_div
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context, Ints
from claret.runtime.lowering.registry import UnsupportedError, lower_directly, lower_without_gradient, lowers
from claret.runtime.model.tensors import densify
from claret.symbolic import arange, counted_range, is_symbolic, length, slice_range

lower_directly(
    Identity=lambda x: x,
    Transpose=lambda x, perm=None: ir.permute(x, range(x.ndim)[::-1] if perm is None else perm),
    Concat=lambda *parts, axis: ir.concat(parts, ir.axis_of(axis, parts[0].ndim)),
)
lower_without_gradient(
    Size=lambda x: ir.constant(x.size, INT64),
    Shape=lambda x, start=0, end=None: ir.constant(x.shape[start:end], INT64),
)


@lowers("Constant")
def constant(_: Context, **attribute: Any) -> Node:
    """The usual form, a tensor, is one of the model's stored tensors and does not come here."""
    ((form, value),) = attribute.items()
    if form == "sparse_value":
        return ir.constant(densify(value))
    return ir.constant(value, {"value_float": FLOAT32, "value_int": INT64, "value_string": OBJECT}[form.rstrip("s")])


@lowers("ConstantOfShape", gradient=False)
def constant_of_shape(context: Context, shape: Node, *, value: Array | None = None) -> Node:
    fill = np.zeros((), FLOAT32) if value is None else value.reshape(())
    return ir.broadcast(ir.constant(fill), context.ints(shape))


@lowers("Range")
def range_(context: Context, start: Node, limit: Node, delta: Node, *, stash_type: int = 1) -> Node:
    """Range. Only its count shapes the plan, so positions that start further on at each call are not traced again."""
    if start.dtype.kind == "i":
        count = ceil_div(context.number(limit - start), context.number(delta))
    elif is_symbolic(exact := context.symbolic_ints(limit - start)) and context.value(delta) == 1:
        (count,) = exact
    else:
        count = math.ceil(start.dtype.type(context.value(limit - start).item() / context.value(delta).item()))
    steps = ir.from_sizes((count := max(count, 0),), start.dtype, np.arange, count)
    return ir.reshape(start, ()) + steps * ir.reshape(delta, ())


@lowers("Reshape")
def reshape(context: Context, x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    target = [x.shape[axis] if not (extent or allowzero) else extent for axis, extent in enumerate(context.ints(shape))]
    if target.count(-1) == 1 and (known := -math.prod(target)) and x.size % known == 0:
        target[target.index(-1)] = x.size // known
    return ir.reshape(x, target)


@lowers("Flatten")
def flatten(_: Context, x: Node, *, axis: int = 1) -> Node:
    return ir.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@lowers("Squeeze")
def squeeze(context: Context, x: Node, axes: Ints | None = None) -> Node:
    dropped = [axis for axis, n in enumerate(x.shape) if n == 1] if axes is None else context.axes(axes, x.ndim)
    return ir.squeeze(x, dropped)


@lowers("Unsqueeze")
def unsqueeze(context: Context, x: Node, axes: Ints) -> Node:
    shape = list(x.shape)
    for axis in sorted(context.axes(axes, x.ndim + len(context.ints(axes)))):
        shape.insert(axis, 1)
    return ir.reshape(x, shape)


@lowers("Expand")
def expand(context: Context, x: Node, shape: Node) -> Node:
    return ir.broadcast(x, ir.common_shape(x.shape, tuple(context.ints(shape))))


@lowers("Tile")
def tile(context: Context, x: Node, repeats: Node) -> Node:
    pairs = list(zip(context.ints(repeats), x.shape, strict=True))
    spaced = ir.reshape(x, [size for _, extent in pairs for size in (1, extent)])
    return ir.reshape(ir.broadcast(spaced, [size for pair in pairs for size in pair]), [a * b for a, b in pairs])


@lowers("DepthToSpace")
def depth_to_space(_: Context, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    block = (blocksize, blocksize)
    parts, order = {"DCR": ((*block, channels), (0, 3, 4, 1, 5, 2)), "CRD": ((channels, *block), (0, 1, 4, 2, 5, 3))}[
        mode
    ]
    spread = ir.permute(ir.reshape(x, (batch, *parts, height, width)), order)
    return ir.reshape(spread, (batch, channels, height * blocksize, width * blocksize))


@lowers("SpaceToDepth")
def space_to_depth(_: Context, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    batch, channels, height, width = x.shape
    blocks = ir.reshape(x, (batch, channels, height // blocksize, blocksize, width // blocksize, blocksize))
    return ir.merge_axes(ir.permute(blocks, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]), 1, 4)


@lowers("Split")
def split(
    context: Context, x: Node, split: Ints | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> list[Node]:
    axis = ir.axis_of(axis, x.ndim)
    parts = num_outputs or len(context.node.outputs)
    if split is not None:
        return ir.split(x, axis, context.ints(split))
    size = ceil_div(x.shape[axis], parts)
    return ir.split(x, axis, [max(0, min(size, x.shape[axis] - part * size)) for part in range(parts)])


@lowers("Slice")
def slice_(
    context: Context, x: Node, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Node | None = None
) -> Node:
    firsts = context.ints(starts)
    chosen = range(len(firsts)) if axes is None else context.axes(axes, x.ndim)
    strides = [1] * len(firsts) if steps is None else context.ints(steps)
    ranges = list(map(arange, x.shape))
    for axis, start, end, step in zip(chosen, firsts, context.ints(ends), strides, strict=True):
        kept = slice_range(ranges[axis], slice(max(start, -x.shape[axis]), end, step))
        ranges[axis] = kept if kept.step == 1 or length(kept) > 1 else counted_range(kept.start, length(kept))
    return ir.take_ranges(x, ranges)


@lowers("Pad")
def pad(
    context: Context,
    x: Node,
    pads: Ints,
    value: Node | float | None = None,
    axes: Node | None = None,
    *,
    mode: str = "constant",
) -> Node:
    amounts = context.ints(pads)
    chosen = range(x.ndim) if axes is None else context.axes(axes, x.ndim)
    sides = [(0, 0)] * x.ndim
    for axis, before, after in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        kept = arange(max(0, -before), x.shape[axis] - max(0, -after))
        added = x.shape[axis] + before + after - length(kept)  # a crop past the far end eats into that side's padding
        if added < 0:
            raise ir.ShapeError(f"the pads {amounts} remove more than {list(x.shape)} holds")
        x = ir.take_range(x, axis, kept)
        first = min(max(0, before), added)
        sides[axis] = (first, added - first)
    if mode == "constant":
        fill = (ir.reshape(value, ()) if value.size else 0) if isinstance(value, Node) else value or 0
        if not (context.value(fill) if isinstance(fill, Node) and context.is_fixed(fill) else fill):
            return ir.pad(x, sides)
        return ir.where(ir.pad(ir.full(x.shape, 1, BOOL), sides), ir.pad(x, sides), fill)
    if mode not in ("reflect", "edge", "wrap"):
        raise UnsupportedError(f"the mode {mode!r}")
    for axis, side in enumerate(sides):
        if any(side):
            extent = x.shape[axis]
            x = ir.gather(
                x, ir.from_sizes((extent + sum(side),), INT32, index_tables.padded_positions, extent, side, mode), axis
            )
    return x
