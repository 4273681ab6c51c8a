"""Reductions and matmul."""

import math

import numpy as np

from claret.geometry import FLOAT64, Array, Axes, identity_of


def reduce_sum(x: Array, axes: Axes) -> Array:
    # numpy adds pairwise only along the innermost axis, and float32 would drift along the others.
    accumulator = FLOAT64 if x.dtype.kind == "f" else x.dtype
    return np.asarray(np.add.reduce(x, axes, accumulator, keepdims=True), x.dtype)


def reduce_max(x: Array, axes: Axes) -> Array:
    return np.asarray(np.maximum.reduce(x, axes, keepdims=True, initial=identity_of("max", x.dtype)))


def reduce_min(x: Array, axes: Axes) -> Array:
    return np.asarray(np.minimum.reduce(x, axes, keepdims=True, initial=identity_of("min", x.dtype)))


def matmul(a: Array, b: Array) -> Array:
    if b.ndim > 2:
        return np.asarray(a @ b)
    rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])  # one BLAS call instead of one for each matrix
    return np.asarray(rows @ b).reshape(*a.shape[:-1], b.shape[1])
