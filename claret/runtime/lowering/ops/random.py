"""Dropout and the random ops. Their numbers depend on the node and on the step or run, never on the device."""

import math
from collections.abc import Sequence

from claret.geometry import BOOL, FLOAT32, INT32, DType, Shape
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.ops.casts import convert
from claret.runtime.lowering.ops.reductions import first_extremum
from claret.runtime.lowering.registry import UnsupportedError, lowers
from claret.runtime.model.tensors import dtype_of, working_dtype

_MARGIN = 2.0**-24


@lowers("Dropout")
def dropout(
    context: Context, x: Node, ratio: Node | float | None = None, training_mode: Node | None = None, *, seed: int = 0
) -> list[Node]:
    """In a training step, the step decides whether it drops. Elsewhere the file does."""
    rate = 0.0
    if context.training.drops if context.training else training_mode is not None and context.value(training_mode).any():
        rate = context.value(ratio).item() if isinstance(ratio, Node) else 0.5 if ratio is None else ratio
    check_ratio(rate)
    kept = ir.random_uniform(x.shape, context.random_key(seed), x.dtype) >= rate if rate else ir.full(x.shape, 1, BOOL)
    y = ir.where(kept, x * (1 / (1 - rate)), 0) if rate else x
    return [y, kept if context.opset >= 10 else ir.cast(kept, x.dtype)]


def check_ratio(rate: float) -> float:
    if not 0 <= rate < 1:
        raise UnsupportedError(f"the ratio {rate}, which must be at least 0 and below 1")
    return rate


def _uniform(context: Context, shape: Shape, seed: float | None) -> Node:
    """Never 0 or 1, so that a logarithm is finite."""
    return ir.clip(ir.random_uniform(shape, context.random_key(seed), FLOAT32), _MARGIN, 1 - _MARGIN)


def _form(like: Node | None, shape: Sequence[int], dtype: int | None) -> tuple[Shape, DType]:
    chosen = working_dtype(dtype_of(dtype)) if dtype else like.dtype if like else FLOAT32
    return like.shape if like else tuple(shape), chosen


@lowers("RandomUniform", "RandomUniformLike", gradient=False)
def random_uniform(
    context: Context,
    like: Node | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Node:
    extents, result_type = _form(like, shape, dtype)
    return ir.cast(_uniform(context, extents, seed), result_type) * (high - low) + low


@lowers("RandomNormal", "RandomNormalLike", gradient=False)
def random_normal(
    context: Context,
    like: Node | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Node:
    """Normal random numbers, by the Box-Muller transform."""
    extents, result_type = _form(like, shape, dtype)
    radius = ir.sqrt(ir.log(_uniform(context, extents, seed)) * -2)
    angle = _uniform(context, extents, seed) * math.tau
    return ir.cast(radius * ir.cos(angle), result_type) * scale + mean


@lowers("Bernoulli", gradient=False)
def bernoulli(context: Context, chance: Node, *, dtype: int | None = None, seed: float | None = None) -> Node:
    drawn = ir.cast(_uniform(context, chance.shape, seed), chance.dtype) < chance
    return convert(drawn, dtype_of(dtype) if dtype else chance.dtype)


@lowers("Multinomial", gradient=False)
def multinomial(
    context: Context, logits: Node, *, sample_size: int = 1, dtype: int | None = None, seed: float | None = None
) -> Node:
    """The largest logit after Gumbel noise."""
    batch, classes = logits.shape
    noise = ir.log(-ir.log(_uniform(context, (batch, sample_size, classes), seed)))
    drawn = first_extremum(ir.reduce_max, ir.unsqueeze(logits, 1) - ir.cast(noise, logits.dtype), 2)
    return ir.cast(ir.squeeze(drawn, [2]), dtype_of(dtype) if dtype else INT32)
