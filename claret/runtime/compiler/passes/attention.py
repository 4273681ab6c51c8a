"""Finds attention where it is spelled out in matmuls and a softmax."""

import math
from typing import NamedTuple

from claret.runtime import ir
from claret.runtime.compiler.rewrite import Rules, op, value
from claret.runtime.ir.attention import attention
from claret.runtime.ir.matmuls import MATMUL
from claret.runtime.ir.node import Node
from claret.runtime.ir.rows import SOFTMAX
from claret.runtime.ir.views import BROADCAST, RESHAPE, before_views, uniform_value
from claret.symbolic import same

_MOST_STEPS = 8  # between the scores' matmul and the softmax


class _Scores(NamedTuple):
    matmul: Node
    scale: float = 1.0
    bias: Node | None = None  # not yet broadcast
    bias_masks: bool = False


def _attention(probabilities: Node, values: Node) -> Node | None:
    guarded = _without_nan_guard(probabilities)
    softmax = guarded or probabilities
    if softmax.op is not SOFTMAX or softmax.attrs["axes"] != (softmax.ndim - 1,) or softmax.ndim not in (3, 4):
        return None
    if values.ndim != softmax.ndim or not (parts := _match_scores(softmax.inputs[0], _MOST_STEPS)):
        return None
    matmul, scale, bias, bias_masks = parts
    query, key, values = map(_with_heads, (matmul.inputs[0], ir.transpose(matmul.inputs[1]), values))
    if _undo_repeat(key).shape[1] == _undo_repeat(values).shape[1]:
        key, values = _undo_repeat(key), _undo_repeat(values)
    bias = bias and _with_heads(bias)
    result = attention(
        query, key, values, scale, bias, zero_if_fully_masked=bool(guarded), bias_masks=bias_masks
    ).values
    return result if softmax.ndim == 4 else ir.squeeze(result, [1])


def _with_heads(x: Node) -> Node:
    return x if x.ndim == 4 else ir.unsqueeze(x, 1)


def _without_nan_guard(probabilities: Node) -> Node | None:
    """Exporters put zeros for the NaN of a row that is wholly masked."""
    if probabilities.op.name != "where" or _number(probabilities.inputs[1]) != 0:
        return None
    condition, _, source = probabilities.inputs
    is_guard = condition.op.name == "not" and condition.inputs[0].op.name == "equal"
    return source if is_guard and condition.inputs[0].inputs == (source, source) else None


def _match_scores(scores: Node, steps: int) -> _Scores | None:
    if scores.op is MATMUL:
        return _Scores(scores) if scores.inputs[1].ndim == scores.ndim else None
    name = scores.op.name
    inputs = scores.inputs
    for at in {"add": (0, 1), "multiply": (0, 1), "divide": (0,), "where": (1, 2)}.get(name, ()) if steps else ():
        if not (parts := _match_scores(inputs[at], steps - 1)):
            continue
        other = _before_broadcast(inputs[3 - at if name == "where" else 1 - at])
        if name == "add":
            return parts._replace(bias=parts.bias + other if parts.bias else other)
        if name == "where" and _number(other) == -math.inf:
            branches = (other, parts.bias or 0) if at == 2 else (parts.bias or 0, other)
            return parts._replace(bias=ir.where(_before_broadcast(inputs[0]), *branches), bias_masks=True)
        if name != "where" and not parts.bias and (factor := _number(other)) and math.isfinite(factor):
            return parts._replace(scale=parts.scale * factor if name == "multiply" else parts.scale / factor)
    return None


def _before_broadcast(x: Node) -> Node:
    return x.inputs[0] if x.op is BROADCAST else x


def _number(x: Node) -> float | None:
    return None if (number := uniform_value(before_views(x))) is None else float(number)


def _undo_repeat(heads: Node) -> Node:
    """Exporters repeat each head of keys and values for the query heads that share it."""
    if heads.op is RESHAPE and (spread := heads.inputs[0]).op is BROADCAST and spread.ndim == 5:
        source = spread.inputs[0]
        if same(source.shape, (heads.shape[0], spread.shape[1], 1, *heads.shape[2:])):
            return ir.squeeze(source, [2])
    return heads


recognize = Rules((op("matmul", op("softmax where", name="probabilities"), value("values")), _attention))
