"""Kernels that move values, or say where they go."""

import math

import numpy as np

from claret.geometry import Array, Combine, Padding, Shape, as_slice, identity_of

_UFUNCS: dict[Combine, np.ufunc] = {"sum": np.add, "product": np.multiply, "max": np.maximum, "min": np.minimum}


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
    wide = indices.astype(np.int64, copy=False)
    return np.asarray(x.take(np.where(wide < 0, wide + x.shape[axis], wide), axis, mode="clip"))


def scatter(updates: Array, indices: Array, axis: int, size: int, combine: Combine) -> Array:
    shape = (*updates.shape[:axis], size, *updates.shape[axis + indices.ndim :])
    total = np.full(shape, identity_of(combine, updates.dtype), updates.dtype)
    entries = np.moveaxis(updates, range(axis, axis + indices.ndim), range(indices.ndim))
    _UFUNCS[combine].at(np.moveaxis(total, axis, 0), _clamp(indices, size), entries)
    return total


def argsort(x: Array, descending: bool) -> Array:
    if descending:  # reversed twice, so that equal values keep their order
        return np.asarray(x.shape[-1] - 1 - argsort(x[..., ::-1], False)[..., ::-1])
    return np.argsort(x, stable=True).astype(np.int32)


def _clamp(indices: Array, size: int) -> Array:
    """Negative indices count from the end. A separate check reports those out of range; here they only do no harm."""
    wide = indices.astype(np.int64, copy=False)
    return np.asarray(np.clip(np.where(wide < 0, wide + size, wide), 0, size - 1))


def append(cache: Array, new: Array, starts: Array, axis: int) -> Array:
    places: list[Array] = list(np.indices(new.shape, sparse=True))
    places[axis] = places[axis] + starts
    cache[tuple(places)] = new
    return cache


def to_dicts(keys: tuple[object, ...], rows: Array) -> Array:
    return np.array([dict(zip(keys, row, strict=True)) for row in rows.tolist()], object)
