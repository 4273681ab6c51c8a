"""Reductions and the matrix product."""

import math

import numpy as np

from claret.geometry import FLOAT64, Array, Axes


def reduce_sum(x: Array, axes: Axes) -> Array:
    # numpy adds pairwise only along the innermost axis, and float32 would drift along the others.
    accumulator = FLOAT64 if x.dtype.kind == "f" else x.dtype
    return np.asarray(x.sum(axes, accumulator, keepdims=True), x.dtype)


def reduce_max(x: Array, axes: Axes) -> Array:
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    return np.asarray(np.max(x, axes, keepdims=True, initial=lowest))


def reduce_min(x: Array, axes: Axes) -> Array:
    highest = np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).max
    return np.asarray(np.min(x, axes, keepdims=True, initial=highest))


def matmul(a: Array, b: Array) -> Array:
    if b.ndim > 2:
        return np.asarray(a @ b)
    rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])  # one BLAS call instead of one for each matrix
    return np.asarray(rows @ b).reshape(*a.shape[:-1], b.shape[1])
