"""The projections of a long source's keys and values move onto the side of its few queries."""

import functools

import numpy as np
import pytest
from scipy import special

from claret.runtime import ir
from claret.runtime.compiler import pipeline
from claret.runtime.ir.attention import attention
from claret.runtime.ir.work import flops
from tests.support import graphs
from tests.support.models import normal

LENGTH, FEATURES, HEADS, SIZE = 450, 264, 2, 24


def operands(queries=3, sharing=1):
    width = HEADS * SIZE
    shapes = [(2, HEADS * sharing, queries, SIZE), (2, LENGTH, FEATURES), (FEATURES, width), (FEATURES, width)]
    shapes += [(width,), (width,), (FEATURES, 4), (4, width)]
    return [normal(*shape, seed=seed) * (1 if seed < 2 else 0.1) for seed, shape in enumerate(shapes)]


def attend(query, source, to_keys, to_values, key_bias, value_bias, down, up, keep=False, biased=True, **options):
    """With `keep`, the keys are a result too, and so are computed."""

    def heads(x):
        return ir.permute(ir.reshape(x, (2, LENGTH, HEADS, SIZE)), (0, 2, 1, 3))

    keys = heads(ir.matmul(source, to_keys) + key_bias) * 0.7
    values = ir.matmul(source, to_values) + ir.matmul(ir.matmul(source, down) * 2.0, up)
    values = heads(value_bias + values if biased else values)
    options = {name: ir.constant(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
    return [attention(query, keys, values, 0.3, **options).values, *([keys * 0.0] if keep else [])]


def is_absorbed(arrays, precision="float32", **options):
    leaves = [ir.placeholder(str(at), x.shape, x.dtype) for at, x in enumerate(arrays)]
    graph = ir.Graph({str(at): x for at, x in enumerate(attend(*leaves, **options))}, precision=precision)
    return not any(flops(x) and x.shape == (2, LENGTH, HEADS * SIZE) for x in pipeline.simplify_graph(graph).nodes())


def test_it_gives_attention_as_defined():
    arrays = graphs.widened(operands())
    query, source, to_keys, to_values, key_bias, value_bias, down, up = arrays
    keys, values = (
        x.reshape(2, LENGTH, HEADS, SIZE).swapaxes(1, 2)
        for x in ((source @ to_keys + key_bias) * 0.7, source @ (to_values + 2 * down @ up) + value_bias)
    )
    assert is_absorbed(arrays)
    expected = special.softmax(query @ keys.swapaxes(2, 3) * 0.3, -1) @ values
    graphs.assert_same(graphs.run_once(None, attend, arrays), [expected], 1e-12, 0)


ENDS = np.int32([[0], [5], [LENGTH]])
MASKED = {"end": ENDS, "zero_if_fully_masked": True}
DROPPING = {"dropout": 0.3, "random_key": np.array(5, np.int32)}


@pytest.mark.parametrize(
    ("backend", "sharing", "options"),
    [(None, 1, {}), (None, 2, DROPPING | {"biased": False}), *((x, 2, MASKED) for x in (None, *graphs.BACKENDS))],
)
def test_results_and_gradients_are_those_of_the_projected_keys(backend, sharing, options):
    arrays = operands(sharing=sharing)
    assert is_absorbed(arrays, **options)
    assert not is_absorbed(arrays, keep=True, **options)
    result, _, *gradients = graphs.run_once(
        None, functools.partial(attend, keep=True, **options), graphs.widened(arrays), backward=True
    )
    got = graphs.run_once(backend, functools.partial(attend, **options), arrays, backward=True)
    graphs.assert_same(got, [result, *gradients], floor=1e-5)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_in_16_bits_the_projections_stay(precision):
    assert not is_absorbed(operands(), precision)


def test_many_queries_or_a_bias_under_dropout_keep_their_projections():
    assert not is_absorbed(operands(queries=40))
    assert not is_absorbed(operands(), **DROPPING)
