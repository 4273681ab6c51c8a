"""Quantized values of 2, 4 or 8 bits that share bytes, with a scale for each block of them."""

import functools

import numpy as np

from claret.geometry import Array
from claret.storage import STORAGE_TYPES


def pack(quantized: Array, bits: int) -> Array:
    """Along the last axis, low bits first."""
    each = 8 // bits
    return functools.reduce(
        np.bitwise_or, (quantized[..., at::each].astype(np.uint8) << at * bits for at in range(each))
    )


def dequantize(
    packed: Array, scales: Array | None = None, extra: Array | None = None, *, bits: int, block_size: int,
    zero: float | None, storage: str = "",
) -> Array:  # fmt: skip
    """`extra` holds the blocks' zeros if `zero` is None, and otherwise the float for each quantized value."""
    if scales is None:
        return STORAGE_TYPES[storage].decode(packed)
    quantized = np.arange(256)[:, None] >> np.arange(0, 8, bits) & 2**bits - 1
    by_byte = quantized if zero is None else quantized - zero if extra is None else extra[quantized]
    values = by_byte.astype(scales.dtype).take(packed, 0).reshape(-1, block_size)
    if zero is None and extra is not None:
        values -= extra[:, None]
    values *= scales[:, None]
    return np.ravel(values)
