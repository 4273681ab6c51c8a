"""Weights in ggml's types, and inputs that lose nothing when a kernel rounds them."""

import numpy as np

from claret.cl_kernels.backend import IntegerDot

# Plain C in place of the dot product instruction, for vectors of any width.
_PRODUCTS = " + ".join(f"(AS_INT(a) >> {at} & 255) * (AS_INT(b) << {24 - at} >> 24)" for at in range(0, 32, 8))
PLAIN_DOT = IntegerDot(
    "plain", "float32", np.dtype("u1"), np.dtype("i1"), f"sum = AS_FLOAT(AS_INT(sum) + {_PRODUCTS});"
)


def random_blocks(storage, rows, k, seed=0):
    """Any bytes are valid, given finite scales. These make values of about 1."""
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 256, (rows * k // storage.block_size, storage.block_bytes), np.uint8)
    size = 2.0**-storage.bits / (1 if storage.can_encode else 32)
    for at in {storage.scale_at, storage.offset_at} - {None}:
        blocks.view(np.float16)[:, at // 2] = random.uniform(-2, 2, len(blocks)) * size
    return blocks.reshape(rows, -1)


def rounding_exactly(rows, k):
    """Each 32 values are bytes times a power of two, and each 16 of them reach 127."""
    random = np.random.default_rng(3)
    values = random.integers(-127, 128, (rows, k // 32, 32))
    values[..., 3::16] = 127
    return np.float32(values * 2.0 ** random.integers(-8, -5, (rows, k // 32, 1))).reshape(rows, k)
