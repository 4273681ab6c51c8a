"""Ops that pick elements by index or by position."""

import numpy as np

from claret.geometry import INT64
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.ir.leaves import CONSTANT
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.registry import lowers


@lowers("Gather")
def gather(context: Context, x: Node, indices: Node, *, axis: int = 0) -> Node:
    axis = ir.axis_of(axis, x.ndim)
    size = x.shape[axis]
    if indices.op is CONSTANT and indices.ndim == 0 and -size <= (index := int(context.value(indices))) < size:
        return ir.select(x, axis, index % size)
    wide = ir.cast(indices, INT64)
    context.refuse_where((wide < -size) | (wide >= size), indices, f"indices must be from {-size} to {size - 1}")
    return ir.gather(x, indices, axis)


@lowers("OneHot")
def one_hot(context: Context, indices: Node, depth: Node, values: Node, *, axis: int = -1) -> Node:
    axis, (size,) = ir.axis_of(axis, indices.ndim + 1), context.ints(depth)
    chosen = ir.cast(ir.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:])), INT64)
    hits = ir.equal(ir.where(chosen < 0, chosen + size, chosen), ir.cast(ir.positions(size, axis, chosen.ndim), INT64))
    return ir.where(hits, ir.select(values, 0, 1), ir.select(values, 0, 0))


@lowers("Trilu")
def triangle(context: Context, x: Node, k: Node | None = None, *, upper: int = 1) -> Node:
    shift = 0 if k is None else int(np.clip(context.value(k).item(), -x.shape[-2], x.shape[-1]))
    diagonal = ir.positions(x.shape[-1], 1, 2) - ir.positions(x.shape[-2], 0, 2)
    return ir.where(diagonal >= shift if upper else diagonal <= shift, x, 0)
