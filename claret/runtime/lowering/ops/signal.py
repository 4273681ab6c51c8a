"""Fourier transforms, as matmuls. A complex tensor has its real and imaginary parts on the last axis."""

import math

import numpy as np

from claret.geometry import INT32, Array, DType
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.registry import lowers

_LONGEST_DIRECT = 512  # a longer transform is cut into two shorter ones, if its length has factors


@lowers("DFT")
def dft(
    context: Context,
    x: Node,
    length: Node | None = None,
    axis: Node | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Node:
    if axis is None:
        axis = 1 if context.opset < 20 else -2
    along = ir.axis_of(context.number(axis) if isinstance(axis, Node) else axis, x.ndim)
    to_real = inverse and onesided
    x = ir.move_axis(x, along, -2)
    size = context.number(length) if length else 2 * (x.shape[-2] - 1) if to_real else x.shape[-2]
    x = ir.take_range(x, x.ndim - 2, range(min(x.shape[-2], size // 2 + 1 if to_real else size)))
    if to_real:  # each frequency stands for its mirror image too
        x = x * ir.constant(np.where(2 * np.arange(x.shape[-2]) % size, 2, 1)[:, None], x.dtype)
    x = ir.pad_axis(x, x.ndim - 2, 0, size - x.shape[-2])
    y = _transform(x, 1) / size if inverse else _transform(x, -1)
    if onesided:
        y = ir.take_range(y, y.ndim - 1, range(1)) if inverse else ir.take_range(y, y.ndim - 2, range(size // 2 + 1))
    return ir.move_axis(y, -2, along)


@lowers("STFT")
def stft(
    context: Context, x: Node, step: Node, window: Node | None = None, length: Node | None = None, *, onesided: int = 1
) -> Node:
    x = ir.unsqueeze(x, -1) if x.ndim == 2 else x
    size = context.number(length) if length else window.size if window else x.shape[1]
    if size > x.shape[1]:
        raise ir.ShapeError(f"a frame of {size} does not fit in the signal {list(x.shape)}")
    starts = np.arange(0, x.shape[1] - size + 1, context.number(step))
    frames = ir.gather(x, ir.constant(np.add.outer(starts, np.arange(size)), INT32), 1)
    y = _transform(frames * ir.unsqueeze(window, -1) if window else frames, -1)
    return ir.take_range(y, 2, range(size // 2 + 1)) if onesided else y


def _transform(x: Node, sign: int) -> Node:
    """Along the last axis but one, of real or complex values."""
    *batch, size, parts = x.shape
    rows = next(factor for factor in range(math.isqrt(size), 0, -1) if size % factor == 0)
    if size <= _LONGEST_DIRECT or rows == 1:
        roots = _roots(size, size, sign * size)
        as_reals = np.stack([roots, 1j * roots][:parts], 1).view(np.float64).reshape(size * parts, 2 * size)
        return ir.reshape(ir.matmul(ir.merge_axes(x, -2), ir.constant(as_reals, x.dtype)), (*batch, size, 2))
    # Cooley and Tukey: down the columns, a twist, then along the rows.
    columns = _transform(ir.move_axis(ir.reshape(x, (*batch, rows, size // rows, parts)), -3, -2), sign)
    twisted = _times(columns, _roots(size // rows, rows, sign * size), x.dtype)
    return ir.reshape(ir.move_axis(_transform(ir.move_axis(twisted, -3, -2), sign), -3, -2), (*batch, size, 2))


def _roots(rows: int, columns: int, turn: int) -> Array:
    """exp(2 pi i row column / turn), with its zeros exact."""
    return np.round(np.exp(2j * np.pi * (np.outer(np.arange(rows), np.arange(columns)) % turn) / turn), 15)


def _times(x: Node, factors: Array, dtype: DType) -> Node:
    real, imaginary = factors.real[..., None], factors.imag[..., None]
    return x * ir.constant(real, dtype) + ir.flip(x, x.ndim - 1) * ir.constant(imaginary * [-1, 1], dtype)
