"""Gather and scatter, and counter-based random numbers."""

import numpy as np

from claret.cpu_kernels import movement
from claret.geometry import DType, Shape
from claret.runtime.ir.elementwise import cast, mix
from claret.runtime.ir.leaves import iota
from claret.runtime.ir.node import Kind, Node, Primitive, ShapeError


def gather(x: Node, indices: Node, axis: int) -> Node:
    """numpy's take. Negative indices count from the end; those out of range are clamped, so pair it with a check."""
    if indices.dtype.kind not in "iu":
        raise ShapeError(f"indices must be integers, but are {indices.dtype}")
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if x.shape[axis] == 0 and indices.size:
        raise ShapeError(f"cannot gather from the empty axis {axis} of {list(x.shape)}")
    return Node(GATHER, (x, indices), shape, x.dtype, {"axis": axis})


def scatter_add(updates: Node, indices: Node, axis: int, size: int) -> Node:
    """The transpose of `gather`: zeros with `size` positions along the axis, plus each update at its index."""
    shape = (*updates.shape[:axis], size, *updates.shape[axis + indices.ndim :])
    return Node(SCATTER_ADD, (updates, indices), shape, updates.dtype, {"axis": axis, "size": size})


def random_uniform(shape: Shape, key: Node, dtype: DType) -> Node:
    """Numbers in [0, 1] that depend only on an int32 key and their position, so every device draws the same."""
    return cast(mix(iota(shape), key), dtype) * (1 / np.iinfo(np.int32).max)


GATHER = Primitive(
    "gather",
    Kind.ANCHOR,
    movement.gather,
    lambda g, y, x, indices, axis: [scatter_add(g, indices, axis, x.shape[axis]), None],
)
SCATTER_ADD = Primitive(
    "scatter_add",
    Kind.ASSEMBLY,
    movement.scatter_add,
    lambda g, y, updates, indices, axis, size: [gather(g, indices, axis), None],
)
