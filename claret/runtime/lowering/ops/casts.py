"""Changes of type. 16-bit floats are held as float32, so a cast to one only rounds."""

import functools

import numpy as np
from onnx import numpy_helper

from claret.errors import InputError
from claret.geometry import FLOAT16, FLOAT32, INT32, OBJECT, Array, DType
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.registry import lowers
from claret.runtime.model.tensors import dtype_of, working_dtype


@lowers("Cast")
def cast(_: Context, x: Node, *, to: int, saturate: int = 1, round_mode: str = "up") -> Node:
    return convert(x, dtype_of(to), saturate, round_mode)


@lowers("CastLike")
def cast_like(_: Context, x: Node, like: Node, *, saturate: int = 1, round_mode: str = "up") -> Node:
    return convert(x, like.dtype, saturate, round_mode)


@lowers("BitCast", gradient=False)
def bit_cast(_: Context, x: Node, *, to: int) -> Node:
    dtype = dtype_of(to)
    if _is_plain(x.dtype, "iuf") and _is_plain(dtype, "iuf") and dtype.itemsize == x.dtype.itemsize:
        return ir.bitcast(x, dtype)
    source = FLOAT16 if x.dtype == FLOAT32 and dtype.itemsize == 2 else x.dtype
    if source.itemsize != dtype.itemsize:
        raise ValueError(f"the bits of {source} do not make a {dtype}")
    return ir.host_call(lambda a: a.astype(source).view(dtype), [x], x.shape, working_dtype(dtype), _reason(x, dtype))


def convert(x: Node, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Node:
    if x.dtype == dtype:
        return x
    if not _is_plain(x.dtype) or not _is_plain(working_dtype(dtype)):
        on_host = functools.partial(_convert, dtype=dtype, saturate=bool(saturate), round_mode=round_mode)
        return ir.host_call(on_host, [x], x.shape, working_dtype(dtype), _reason(x, dtype))
    if dtype == working_dtype(dtype):
        return ir.cast(x, dtype)
    # The gradient stays in float32, where small values survive.
    wide = ir.cast(x, FLOAT32)
    return ir.straight_through(wide, ir.cast(ir.cast(x, FLOAT16), FLOAT32) if dtype == FLOAT16 else _to_bfloat(wide))


def _is_plain(dtype: DType, kinds: str = "biuf") -> bool:
    return dtype.isbuiltin == 1 and dtype.kind in kinds and dtype != FLOAT16


def _reason(x: Node, dtype: DType) -> str:
    source, target = ("string" if item == OBJECT else item for item in (x.dtype, dtype))
    return f"the OpenCL kernels cannot convert {source} to {target}"


def _to_bfloat(x: Node) -> Node:
    """To the nearest value with 16 low bits of zero, and to the even one in a tie."""
    bits = ir.bitcast(x, INT32)
    rounded = ir.bit_and(bits + 0x7FFF + ir.bit_and(ir.shift_right(bits, 16), 1), -0x10000)
    return ir.where(ir.non_finite(x), x, ir.bitcast(rounded, FLOAT32))


def _convert(x: Array, dtype: DType, saturate: bool, round_mode: str) -> Array:
    """To or from strings and the narrow types of ml_dtypes."""
    if dtype == OBJECT:
        return x.astype(np.uint8 if x.dtype.kind == "b" else x.dtype).astype(str).astype(OBJECT)
    if x.dtype == OBJECT:
        x = _parse(x, dtype)
    elif not _is_plain(x.dtype):
        x = x.astype(FLOAT32)
    if dtype.name == "float8_e8m0fnu":
        return np.asarray(numpy_helper.to_float8e8m0(x, saturate, round_mode)).astype(dtype)
    if dtype.name.startswith("float8") and saturate:
        return np.asarray(numpy_helper.saturate_cast(x, dtype))
    return x.astype(dtype)


def _parse(texts: Array, dtype: DType) -> Array:
    try:
        is_integer = dtype.kind in "iu" and all(text.lstrip("+-").isdigit() for text in texts.flat)
        return texts.astype(str).astype(dtype if is_integer else np.float64)
    except (ValueError, OverflowError) as error:
        raise InputError(f"a string cannot be cast to {dtype}: {error}") from error
