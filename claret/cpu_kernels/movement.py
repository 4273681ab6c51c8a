"""Kernels that move values and compute nothing new."""

import math

import numpy as np

from claret.geometry import Array, Padding, Shape, as_slice


def iota(shape: Shape) -> Array:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def reshape(x: Array, shape: Shape) -> Array:
    return x.reshape(shape)


def take_ranges(x: Array, ranges: tuple[range, ...]) -> Array:
    return x[tuple(map(as_slice, ranges))]


def pad(x: Array, pads: Padding) -> Array:
    return np.pad(x, pads)


def concat(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


def gather(x: Array, indices: Array, axis: int) -> Array:
    return np.take(x, _clamped(indices, x.shape[axis]), axis)


def scatter_add(updates: Array, indices: Array, axis: int, size: int) -> Array:
    total = np.zeros((*updates.shape[:axis], size, *updates.shape[axis + indices.ndim :]), updates.dtype)
    index_axes = range(axis, axis + indices.ndim)
    np.add.at(
        np.moveaxis(total, axis, 0), _clamped(indices, size), np.moveaxis(updates, index_axes, range(indices.ndim))
    )
    return total


def _clamped(indices: Array, size: int) -> Array:
    """Negative indices count from the end. A separate check reports those out of range; here they only do no harm."""
    wide = indices.astype(np.int64, copy=False)
    return np.asarray(np.clip(np.where(wide < 0, wide + size, wide), 0, size - 1))
