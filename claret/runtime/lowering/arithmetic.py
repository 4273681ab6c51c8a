"""Arithmetic, comparisons, casts and matrix products."""

import functools
import operator
from collections.abc import Callable

from claret.geometry import FLOAT16, FLOAT32, FLOAT64
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.registry import UnsupportedError, lower_directly, lowers
from claret.runtime.model.tensors import dtype_of


def _folding(combine: Callable[[Node, Node], Node]) -> Callable[..., Node]:
    return lambda *operands: functools.reduce(combine, operands)


def _in_floats(function: Callable[[Node], Node]) -> Callable[[Node], Node]:
    return lambda x: function(x) if x.dtype.kind == "f" else ir.cast(function(ir.cast(x, FLOAT32)), x.dtype)


lower_directly(
    Add=operator.add,
    Sub=operator.sub,
    Mul=operator.mul,
    Div=operator.truediv,
    Neg=operator.neg,
    Reciprocal=lambda x: 1 / x,
    Abs=ir.absolute,
    Sign=ir.sign,
    Floor=_in_floats(ir.floor),
    Ceil=_in_floats(ir.ceil),
    Round=_in_floats(ir.rint),
    Sqrt=_in_floats(ir.sqrt),
    Exp=_in_floats(ir.exp),
    Log=_in_floats(ir.log),
    Sin=_in_floats(ir.sin),
    Cos=_in_floats(ir.cos),
    Erf=_in_floats(ir.erf),
    Sum=_folding(operator.add),
    Mean=lambda *operands: functools.reduce(operator.add, operands) / len(operands),
    Max=_folding(ir.maximum),
    Min=_folding(ir.minimum),
    Less=operator.lt,
    LessOrEqual=operator.le,
    Greater=operator.gt,
    GreaterOrEqual=operator.ge,
    Equal=ir.equal,
    And=operator.and_,
    Or=operator.or_,
    Xor=lambda a, b: ~ir.equal(a, b),
    Not=operator.invert,
    IsNaN=lambda x: ~ir.equal(x, x),
    Where=ir.where,
    MatMul=ir.matmul,
)


@lowers("Pow")
def power(_: Context, base: Node, exponent: Node) -> Node:
    dtype = base.dtype if base.dtype.kind == "f" else FLOAT64  # float32 would round large integers
    return ir.cast(ir.power(ir.cast(base, dtype), ir.cast(exponent, dtype)), base.dtype)


@lowers("Cast")
def cast(_: Context, x: Node, *, to: int, saturate: int = 1, round_mode: str = "up") -> Node:
    dtype = dtype_of(to)
    if not dtype.isbuiltin == x.dtype.isbuiltin == 1 or not {dtype.kind, x.dtype.kind} <= set("biuf"):
        raise UnsupportedError(f"a cast from {x.dtype} to {dtype}")
    return ir.cast(ir.cast(x, dtype), FLOAT32) if dtype == FLOAT16 else ir.cast(x, dtype)


@lowers("CastLike")
def cast_like(_: Context, x: Node, like: Node, *, saturate: int = 1, round_mode: str = "up") -> Node:
    return ir.cast(x, like.dtype)


@lowers("Clip")
def clip(_: Context, x: Node, min: Node | float | None = None, max: Node | float | None = None) -> Node:
    return ir.clip(x, min, max)


@lowers("Gemm")
def gemm(
    _: Context,
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    if a.ndim != 2 or b.ndim != 2:
        raise ir.ShapeError(f"it needs two matrices, but got {list(a.shape)} and {list(b.shape)}")
    product = ir.matmul(ir.transposed(a) if transA else a, ir.transposed(b) if transB else b) * alpha
    return product if c is None else product + ir.broadcast(c * beta, product.shape)
