"""Graphs for the GPU's decoding kernels. Each takes its inputs, and works in float32 or float64."""

import numpy as np

from claret.geometry import BFLOAT16, FLOAT16, FLOAT32, INT32
from claret.runtime import ir
from claret.runtime.ir.attention import attention
from claret.runtime.ir.quantized import dequantize_blocks, widen
from claret.storage import STORAGE_TYPES

# Bits, block size, whether each block has a zero, and the scales' type.
ONNX_BLOCKS = {
    "4 bits": (4, 32, False, FLOAT32),
    "4 bits, float16 scales": (4, 16, False, FLOAT16),
    "4 bits, zeros": (4, 128, True, FLOAT32),
    "8 bits": (8, 32, True, BFLOAT16),
    "2 bits": (2, 32, False, FLOAT32),
}
FORMATS = [*STORAGE_TYPES, *ONNX_BLOCKS, "float32 by rows", "float16 by rows"]


def matrix(name, k, cols, dtype, seed=0):
    """Random weights of shape (k, cols) in a format, with values of about 1 at most."""
    random = np.random.default_rng(seed)
    if name in ONNX_BLOCKS:
        bits, block_size, has_zeros, scale_type = ONNX_BLOCKS[name]
        packed = ir.constant(random.integers(0, 256, k * cols * bits // 8, np.uint8))
        count = k * cols // block_size
        scales = ir.cast(ir.constant((random.normal(size=count) / 2**bits).astype(scale_type)), FLOAT32)
        zeros = ir.constant(random.integers(0, 2**bits, count), FLOAT32) if has_zeros else 2 ** (bits - 1)
        rows = ir.reshape(dequantize_blocks(packed, scales, bits, block_size, zeros), (cols, k))
    elif (storage := STORAGE_TYPES[name.split()[0]]).is_quantized:
        raw = random.integers(0, 256, storage.raw_shape((cols, k)), np.uint8)
        halves = raw.reshape(-1, storage.block_bytes).view(FLOAT16)
        places = [at // 2 for at in (storage.scale_at, storage.offset_at) if at is not None]
        halves[:, places] = random.normal(size=(len(halves), len(places))) / 2**storage.bits / 8
        rows = widen(ir.constant(raw), storage)
    elif name.endswith("by rows"):
        return ir.cast(ir.cast(ir.constant(random.normal(size=(k, cols)).astype(storage.dtype)), FLOAT32), dtype)
    else:
        rows = ir.cast(ir.constant(random.normal(size=(cols, k)).astype(storage.dtype)), FLOAT32)
    return ir.cast(ir.transpose(rows), dtype)


def projections(names, cols):
    return lambda x: [ir.matmul(x, matrix(name, x.shape[-1], cols, x.dtype)) for name in names]


def rms_norm(x):
    return x / ir.sqrt(ir.reduce_mean(x * x, [x.ndim - 1]) + 1e-6)


def gated_block(name, cols, norm=rms_norm):
    """Gemma's: the sum that the norm reads is a result too."""

    def build(x, branch):
        total = x + norm(branch)
        rows = norm(total) * ir.constant(np.linspace(0.5, 1.5, x.shape[-1]), x.dtype)
        gate, up = (ir.matmul(rows, matrix(name, x.shape[-1], cols, x.dtype, seed)) for seed in (1, 2))
        return [ir.sigmoid(gate / 8) * up, total]

    return build


def one_query(first=None, end=None, **settings):
    """Its inputs are the query, the keys, the values and a bias. The bounds have a number for each sample."""

    def build(query, key, value, bias):
        low, high = (x and ir.along(ir.constant(x, INT32), 0, 4) for x in (first, end))
        return list(attention(query, key, value, 0.3, bias, low, high, **settings))

    return build
