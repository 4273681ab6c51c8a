"""The elementwise functions that numpy has no ufunc for."""

import numpy as np

from claret.geometry import Array, DType


def divide(dividend: Array, divisor: Array) -> Array:
    """True division for floats. Integers round towards zero, as in C, and a zero divisor counts as one."""
    if dividend.dtype.kind == "f":
        return np.asarray(dividend / divisor)
    divisor = np.where(divisor == 0, divisor.dtype.type(1), divisor)
    return np.asarray((dividend - np.fmod(dividend, divisor)) // divisor)


def relu(x: Array) -> Array:
    return np.asarray(np.maximum(x, 0))


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def erf(x: Array) -> Array:
    from scipy import special  # slow to import, and most models never need it

    return np.asarray(special.erf(x), x.dtype)


def non_finite(x: Array) -> Array:
    return np.asarray(~np.isfinite(x))


def cast(x: Array, dtype: DType) -> Array:
    return x.astype(dtype)


def bitcast(x: Array, dtype: DType) -> Array:
    return x.view(dtype)


def mix(counter: Array, key: Array) -> Array:
    """31 random bits for each pair of int32 values; `mix_bits` in math.cl gives the same ones."""
    secret = key.astype(np.uint32)
    bits = _scramble(counter.astype(np.uint32) * np.uint32(0x9E3779B9) + secret)
    return np.asarray(_scramble(bits ^ secret) >> 1, np.int32)


def _scramble(bits: Array) -> Array:
    """An avalanche step, with the multipliers of MurmurHash3's finalizer."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return np.asarray(bits ^ (bits >> 16))
