"""Gather, scatter and sort, and counter-based random numbers."""

import numpy as np

from claret.cpu_kernels import movement
from claret.geometry import INT32, Combine, DType, Shape
from claret.runtime.ir.elementwise import cast, equal, maximum, mix, where
from claret.runtime.ir.leaves import check_indexable, iota
from claret.runtime.ir.node import Kind, Node, Primitive, ShapeError


def gather(x: Node, indices: Node, axis: int) -> Node:
    """numpy's take. Negative indices count from the end; those out of range are clamped, so pair it with a check."""
    if indices.dtype.kind not in "iu":
        raise ShapeError(f"indices must be integers, but are {indices.dtype}")
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if x.shape[axis] == 0 and indices.size:
        raise ShapeError(f"cannot gather from the empty axis {axis} of {list(x.shape)}")
    return Node(GATHER, (x, indices), shape, x.dtype, {"axis": axis})


def scatter(updates: Node, indices: Node, axis: int, size: int, combine: Combine = "sum") -> Node:
    """The transpose of `gather`: at each of `size` positions along the axis, the updates with that index, combined."""
    shape = (*updates.shape[:axis], size, *updates.shape[axis + indices.ndim :])
    return Node(SCATTER, (updates, indices), shape, updates.dtype, {"axis": axis, "size": size, "combine": combine})


def argsort(x: Node, descending: bool = False) -> Node:
    """The int32 positions that order the last axis. Equal values keep their order, and NaN is the largest."""
    check_indexable(x.shape[-1:])
    return Node(ARGSORT, (x,), x.shape, INT32, {"descending": descending})


def random_uniform(shape: Shape, key: Node, dtype: DType) -> Node:
    """Numbers in [0, 1] that depend only on an int32 key and their position, so every device draws the same."""
    return cast(mix(iota(shape), key), dtype) * (1 / np.iinfo(np.int32).max)


def _scatter_derivative(
    g: Node, y: Node, updates: Node, indices: Node, axis: int, size: int, combine: Combine
) -> list[Node | None]:
    def among_peers(values: Node, how: Combine = "sum") -> Node:
        return gather(scatter(values, indices, axis, size, how), indices, axis)

    arriving = gather(g, indices, axis)
    if combine == "sum":
        return [arriving, None]
    if combine == "product":  # the product of the other updates, without dividing by zero
        is_zero = equal(updates, 0)
        zeros = cast(is_zero, updates.dtype)
        factors = where(is_zero, 1, updates)
        return [where(among_peers(zeros) > zeros, 0, arriving * among_peers(factors, "product") / factors), None]
    wins = cast(equal(updates, gather(y, indices, axis)), updates.dtype)
    return [arriving * wins / maximum(among_peers(wins), 1), None]


GATHER = Primitive(
    "gather",
    Kind.FUSION_ROOT,
    movement.gather,
    lambda g, y, x, indices, axis: [scatter(g, indices, axis, x.shape[axis]), None],
)
SCATTER = Primitive("scatter", Kind.OPAQUE, movement.scatter, _scatter_derivative)
ARGSORT = Primitive("argsort", Kind.OPAQUE, movement.argsort)
