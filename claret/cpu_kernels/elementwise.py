"""The elementwise functions that numpy has no ufunc for."""

import functools
import math

import numpy as np

from claret.geometry import Array, DType

_ERF_LIMIT = 6  # from here on it is 1, even in float64
_ERF_STEPS = 1024  # of its table, for each unit
_ERF_BLOCK = 2**13  # elements, whose temporaries stay in the cache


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
    """Taylor's series about the nearest point of a table, in float64, with as many terms as the result's type needs."""
    *lower, highest = _erf_coefficients()[: 6 if x.dtype == np.float64 else 4]
    flat = x.ravel()
    result = np.empty_like(flat)
    for start in range(0, flat.size, _ERF_BLOCK):
        block = slice(start, start + _ERF_BLOCK)
        place = np.minimum(np.abs(flat[block], dtype=np.float64), _ERF_LIMIT) * _ERF_STEPS
        nearest = np.rint(np.fmax(place, 0))  # which is 0 for NaN
        distance = place - nearest
        points = nearest.astype(np.intp)
        total = highest[points]
        for coefficients in reversed(lower):
            total *= distance
            total += coefficients[points]
        result[block] = np.copysign(total, flat[block])
    return result.reshape(x.shape)


@functools.cache
def _erf_coefficients() -> list[Array]:
    """For each power of the distance in steps. The derivatives are Hermite's polynomials times the first."""
    x = np.arange(_ERF_LIMIT * _ERF_STEPS + 1) / _ERF_STEPS
    slope = 2 / math.sqrt(math.pi) * np.exp(-x * x)
    coefficients = [np.array(list(map(math.erf, x)))]
    for power in range(1, 6):
        derivative = np.polynomial.Hermite.basis(power - 1)(-x) * slope
        coefficients.append(derivative / math.factorial(power) / _ERF_STEPS**power)
    return coefficients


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
