"""Attention and its gradient. A back end may run each as one kernel, which never stores the scores.

Heads have the axes (batch, head, position, feature), and consecutive query heads may share one head of keys and values.
Both primitives take the query, key and value; each query's first visible key and the one past its last, as int32 of
shape (batch, 1, position, 1); and a bias of the scores' shape. The gradient takes more. With dropout, the last
input of each has a random key for each query.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from claret.geometry import INT32
from claret.runtime.ir.elementwise import equal, exp, mix, tanh, where
from claret.runtime.ir.leaves import iota
from claret.runtime.ir.matmuls import matmul, transpose
from claret.runtime.ir.node import Kind, Node, Primitive, ShapeError, several_results
from claret.runtime.ir.reductions import reduce_max, reduce_sum
from claret.runtime.ir.views import before_views, broadcast, full, positions, reshape, uniform_value


class AttentionResults(NamedTuple):
    values: Node
    row_max: Node  # each query's largest score, which carries no gradient
    total: Node  # its sum of exp(score - row_max)


def attention(
    query: Node, key: Node, value: Node, scale: float, bias: Node | None = None, first: Node | None = None,
    end: Node | None = None, zero_if_fully_masked: bool = False, softcap: float = 0.0, bias_masks: bool = False,
    dropout: float = 0.0, random_key: Node | None = None,
) -> AttentionResults:  # fmt: skip
    """A fully masked query gives NaN, as a softmax does, unless `zero_if_fully_masked`.

    `softcap` bounds the scores by a tanh before the bias is added. With `bias_masks`, a bias of -inf replaces its
    score, which may then be NaN or infinite. `dropout` is the share of the probabilities to drop, by `random_key`.
    """
    batch, heads, length, head_size = query.shape
    keys = key.shape[2]
    fits = key.shape[:3] == value.shape[:3] and (batch, head_size) == (key.shape[0], key.shape[3])
    if not fits or heads % key.shape[1] or len({query.dtype, key.dtype, value.dtype}) > 1:
        raise ShapeError(f"the query, key and value {[list(x.shape) for x in (query, key, value)]} do not fit together")
    bounds = (
        broadcast(x or full((), default, INT32), (batch, 1, length, 1)) for x, default in ((first, 0), (end, _ALL))
    )
    inputs = [query, key, value, *bounds, broadcast(bias or full((), 0, query.dtype), (batch, heads, length, keys))]
    if dropout and random_key:
        inputs.append(mix(iota((batch, heads, length, 1)), random_key))
    scoring = {"scale": scale, "softcap": softcap, "bias_masks": bias_masks, "dropout": dropout}
    return _results(inputs, zero_if_fully_masked=zero_if_fully_masked, **scoring)


def _results(inputs: Sequence[Node], **attrs: Any) -> AttentionResults:
    query, _, value = inputs[:3]
    types = [((*query.shape[:3], size), query.dtype) for size in (value.shape[3], 1, 1)]
    return AttentionResults(*several_results(ATTENTION, inputs, *types, **attrs))


def by_group(a: Node, b: Node) -> Node:
    """A matmul in which consecutive heads of `a` may share one head of `b`."""
    if a.shape[1] == b.shape[1]:
        return matmul(a, b)
    return reshape(matmul(_stack_heads(a, b.shape[1]), b), (*a.shape[:3], b.shape[-1]))


def _stack_heads(x: Node, groups: int) -> Node:
    """The rows of each group's heads, one head after the other."""
    batch, heads, rows, head_size = x.shape
    return x if heads == groups else reshape(x, (batch, groups, heads // groups * rows, head_size))


def _products(query: Node, key: Node, scale: float, softcap: float) -> Node:
    products = by_group(query, transpose(key))
    return tanh(products * (scale / softcap)) * softcap if softcap else products * scale


def _scores(products: Node, first: Node, end: Node, bias: Node, bias_masks: bool) -> Node:
    scores = where(equal(bias, -math.inf), -math.inf, products + bias) if bias_masks else products + bias
    keys = positions(scores.shape[3], 3, 4)
    if uniform_value(before_views(first)) != 0:
        scores = where(keys >= first, scores, -math.inf)
    return scores if uniform_value(before_views(end)) == _ALL else where(keys < end, scores, -math.inf)


def _weights(scores: Node, row_max: Node) -> Node:
    return exp(scores - where(equal(row_max, -math.inf), 0, row_max))


def _probabilities(scores: Node, row_max: Node, total: Node) -> Node:
    return _weights(scores, row_max) * where(equal(total, 0), 0, 1 / total)


def _dropped(x: Node, rate: float, random_keys: Sequence[Node]) -> Node:
    """Dropout, for what has the scores' shape."""
    if not rate:
        return x
    draws = mix(positions(x.shape[3], 3, 4), random_keys[0])
    return where(draws >= int(rate * 2**31), x * (1 / (1 - rate)), 0)


def _attention(
    query: Node, key: Node, value: Node, first: Node, end: Node, bias: Node, *random_keys: Node, scale: float,
    softcap: float, bias_masks: bool, dropout: float, zero_if_fully_masked: bool, result: int,
) -> Node:  # fmt: skip
    scores = _scores(_products(query, key, scale, softcap), first, end, bias, bias_masks)
    total = reduce_sum(_weights(scores, row_max := reduce_max(scores, [3])), [3])
    values = by_group(_dropped(_probabilities(scores, row_max, total), dropout, random_keys), value)
    return (values if zero_if_fully_masked else where(equal(total, 0), math.nan, values), row_max, total)[result]


def _by_scores(
    inputs: tuple[Node, ...], scale: float, softcap: float, bias_masks: bool, dropout: float
) -> tuple[Node, Node, Node]:
    """The probabilities after dropout, and the gradients of the scores after and before the softcap."""
    query, key, value, first, end, bias, row_max, total, g, offset, *random_keys = inputs
    products = _products(query, key, scale, softcap)
    probabilities = _probabilities(_scores(products, first, end, bias, bias_masks), row_max, total)
    by_scores = probabilities * (_dropped(by_group(g, transpose(value)), dropout, random_keys) - offset)
    by_products = by_scores * (1 - products * products / softcap**2) if softcap else by_scores
    return _dropped(probabilities, dropout, random_keys), by_scores, by_products


def _attention_gradient(*inputs: Node, scale: float, result: int, **scoring: Any) -> Node:
    """Attention's gradient by the query, the key or the value."""
    query, key, *_, g, _offset = inputs[:10]
    probabilities, _by_bias, by_scores = _by_scores(inputs, scale, **scoring)
    if result == 0:
        return by_group(by_scores, key) * scale
    weights, rows = (_stack_heads(x, key.shape[1]) for x in ((by_scores, query) if result == 1 else (probabilities, g)))
    sums = matmul(transpose(weights), rows)
    return sums * scale if result == 1 else sums


def _attention_derivative(
    g: Node, y: Node, *inputs: Node, zero_if_fully_masked: bool, result: int, **scoring: Any
) -> list[Node | None]:
    if result == 1:
        return [None] * len(inputs)
    values, row_max, total = _results(inputs, zero_if_fully_masked=zero_if_fully_masked, **scoring)
    if result:
        g, offset = full(values.shape, 0, g.dtype), -g * total
    else:
        offset = where(equal(total, 0), 0, reduce_sum(g * y, [3]))
    random_keys = inputs[6:]
    operands = (*inputs[:6], row_max, total, g, offset, *random_keys)
    types = [(x.shape, x.dtype) for x in inputs[:3]]
    gradients = several_results(ATTENTION_GRADIENT, operands, *types, **scoring)
    return [*gradients, None, None, _by_scores(operands, **scoring)[1], *(None for _ in random_keys)]


_ALL = 2**31 - 1
ATTENTION = Primitive("attention", Kind.OPAQUE, derivative=_attention_derivative, expand=_attention)
ATTENTION_GRADIENT = Primitive("attention_gradient", Kind.OPAQUE, expand=_attention_gradient)
