"""Accuracy of the inline functions, and NaN and infinity, against numpy and scipy directly."""

import numpy as np
import pytest
from scipy import signal, special

from claret.runtime import ir
from claret.runtime.compiler import pipeline
from claret.runtime.ir.attention import attention
from tests.kernels.cases import channels_last, window
from tests.support import graphs
from tests.support.models import normal

everywhere = pytest.mark.parametrize("backend", [None, *graphs.BACKENDS])
FUNCTIONS = {ir.exp: np.exp, ir.expm1: np.expm1, ir.tanh: np.tanh, ir.erf: special.erf, ir.sigmoid: special.expit}


@everywhere
def test_transcendentals_are_within_a_few_units_in_the_last_place(backend):
    sizes = np.concatenate([np.geomspace(1e-20, 85, 20000), np.linspace(0, 6, 20000), [200, 1e30, np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    results = graphs.run_once(backend, lambda x: [function(x) for function in FUNCTIONS], [x])
    for got, oracle in zip(results, FUNCTIONS.values(), strict=True):
        with np.errstate(over="ignore"):
            np.testing.assert_allclose(got, oracle(x.astype(np.float64)).astype(np.float32), rtol=5e-7, atol=1e-37)


@everywhere
def test_erf_stays_within_one_and_reaches_it(backend):
    """GELU multiplies what is missing by x."""
    x = np.linspace(3, 9, 50000, dtype=np.float32)
    [got] = graphs.run_once(backend, lambda x: ir.erf(-x), [x])
    assert got.min() == -1
    assert (got[x > 4.1] == -1).all()


@everywhere
def test_nan_is_never_dropped(backend):
    x = normal(1, 19, 4, 4)
    x[0, 17, 1, 2] = np.nan

    def build(x):
        ops = [ir.relu(x), ir.maximum(x, 0), ir.maximum(0, x), ir.minimum(0, x), ir.clip(x, 0, 6), ir.absolute(x)]
        return [*ops, ir.reduce_max(x, [2, 3]), ir.reduce_min(x, [1]), ir.max_pool(x, window((2, 2), (2, 2)))]

    assert [np.isnan(result).sum() for result in graphs.run_once(backend, build, [x])] == [1] * 9


@everywhere
def test_a_long_sum_does_not_drift(backend):
    x = np.full((500_000, 3), 0.1, np.float32)
    columns, everything = graphs.run_once(backend, lambda x: [ir.reduce_sum(x, [0]), ir.total(x)], [x])
    np.testing.assert_allclose(columns, [[50_000] * 3], rtol=2e-5)
    np.testing.assert_allclose(everything, 150_000, rtol=2e-5)


@everywhere
def test_normalization_survives_a_large_mean(backend):
    x = normal(3, 64) + 1000
    (got,) = graphs.run_once(backend, lambda x: ir.normalize(x, [1], 1e-5), [x])
    wide = x.astype(np.float64)
    np.testing.assert_allclose(got, (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True), atol=1e-3)


@everywhere
@pytest.mark.parametrize("groups", [1, 19])
def test_moments_after_a_convolution_survive_a_large_mean_and_an_outlier(backend, groups):
    x, weight = normal(5, 23, 21, 19), normal(19, 19 // groups, 1, 1)
    x[0, 0, 0] = 40

    def build(x, weight):
        y = ir.conv(channels_last(x), weight, window((1, 1)), groups) + 3000
        return [y, *ir.moments(y, (0, 2, 3))]

    y, mean, variance = graphs.run_once(backend, build, [x, weight])
    np.testing.assert_allclose(mean.ravel(), y.mean((0, 2, 3), np.float64), rtol=1e-5)
    # About the mean that was found, since float32 cannot hold the true one.
    np.testing.assert_allclose(variance.ravel(), np.square(y.astype(np.float64) - mean).mean((0, 2, 3)), rtol=5e-5)


@everywhere
def test_max_pool_gives_a_tie_to_the_first_pixel(backend):
    x = np.zeros((1, 2, 2, 2), np.float32)
    result, gradient = graphs.run_once(backend, lambda x: ir.max_pool(x, window((2, 2))), [x], backward=True)
    x[:, :, :1, :1] = graphs.weights_for(result)
    np.testing.assert_array_equal(gradient, x)


def test_the_reference_convolution_is_scipys_correlation():
    x, w = normal(1, 3, 8, 7).astype(np.float64), normal(2, 3, 3, 2).astype(np.float64)
    (got,) = graphs.run_once(None, lambda x, w: ir.conv(x, w, window((3, 2)), 1), [x, w])
    np.testing.assert_allclose(got[0], [signal.correlate(x[0], one, "valid")[0] for one in w], atol=1e-12)


def test_random_numbers_are_uniform_and_differ_by_key():
    first, second = (
        graphs.run_once(
            None, lambda key: ir.random_uniform((200_000,), key, np.dtype("float64")), [np.array(key, np.int32)]
        )[0]
        for key in (1, 2)
    )
    assert np.abs(np.histogram(first, 20, (0, 1))[0] - 10_000).max() < 450  # 4.6 standard deviations
    for a, b in (first, second), (first[1:], first[:-1]), (first[1:], second[:-1]):
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.01


@everywhere
def test_attention_drops_its_share_of_the_probabilities_independently(backend):
    def attend(zeros, identity):
        return [attention(zeros, zeros, identity, 1, dropout=0.25, random_key=ir.constant(x)).values for x in keys]

    keys, identity = np.int32([1, 2]), np.tile(np.eye(96, dtype=np.float32), (2, 2, 1, 1))
    kept = np.array(graphs.run_once(backend, attend, [0 * identity, identity])) * 96 * 0.75
    np.testing.assert_allclose(kept, kept.round(), atol=1e-5)
    assert kept.mean() == pytest.approx(0.75, abs=0.01)
    for axis in range(kept.ndim):
        assert (kept * np.roll(kept, 1, axis)).mean() == pytest.approx(0.75**2, abs=0.01)


@pytest.mark.parametrize("backend", graphs.BACKENDS)
@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 2)], ids=str)
def test_attention_makes_any_of_its_gradients_without_the_others(backend, wanted):
    def gradients(*operands):
        y = attention(*operands, 0.4).values
        return pipeline.differentiate(ir.total(y * y), [operands[at] for at in wanted])

    arrays = [normal(2, 2, 37, 19), normal(2, 2, 70, 19, seed=1), normal(2, 2, 70, 5, seed=2)]
    expected = graphs.run_once(None, gradients, graphs.widened(arrays))
    graphs.assert_same(graphs.run_once(backend, gradients, arrays), expected)


@pytest.mark.parametrize("backend", graphs.BACKENDS)
@pytest.mark.parametrize("keys", [1, 7, 49, 50])
def test_attention_is_right_where_every_score_is_far_below_zero(backend, keys):
    query, key, value = normal(1, 2, 37, 19), normal(1, 2, keys, 19, seed=1), normal(1, 2, keys, 5, seed=2)
    query[..., 0], key[..., 0] = 16, -16
    [got] = graphs.run_once(backend, lambda *operands: [attention(*operands, 0.4).values], [query, key, value])
    expected = special.softmax(query.astype(float) @ key.swapaxes(2, 3) * 0.4, -1) @ value
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_on_a_cpu_a_nan_value_does_not_reach_queries_far_before_it():
    def attend(query, key, value):
        return attention(query, key, value, 0.4, end=ir.reshape(ir.iota((96,)) + 1, (96, 1))).values

    arrays = [normal(1, 2, 96, 16, seed=seed) for seed in range(3)]
    arrays[2][:, :, 49] = np.nan
    [got] = graphs.run_once("cpu", attend, arrays)
    assert np.isfinite(got[:, :, :32]).all()
    assert np.isnan(got[:, :, 49:]).all()
