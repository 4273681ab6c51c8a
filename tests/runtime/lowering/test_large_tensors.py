"""Past 2^31 elements, an op either works or is refused by name. The inputs are broadcast, and take no memory."""

import numpy as np
import pytest

import claret
from claret import limits
from claret.runtime import ir
from claret.runtime.ir.attention import attention
from tests.support import graphs
from tests.support.models import model, normal, serve

SPELLED_OUT = """(float[N, H, T, 4] x, float[N, 1, 1, T] mask) => (float[N, H, T, 4] y) {
    keys = Transpose<perm = [0, 1, 3, 2]>(x)
    products = MatMul(x, keys)
    scores = Add(products, mask)
    probabilities = Softmax(scores)
    y = MatMul(probabilities, x)
}"""


def windowed(query, key, value):
    end = ir.positions(query.shape[2], 2, 4) + 1
    return attention(query, key, value, 0.5, first=end - 2, end=end).values


def test_attention_over_more_than_2_to_the_31_scores():
    """Each query sees two keys, so the kernel skips nearly all the work."""
    query, key, value = normal(1, 32, 8200, 4), normal(1, 1, 8200, 4), normal(1, 1, 8200, 4, seed=1)
    (got,) = graphs.run_once("cpu", windowed, [query, key, value])
    share = 1 / (1 + np.exp(0.5 * (query[:, :, 1:] * -np.diff(key, axis=2)).sum(-1, keepdims=True)))
    np.testing.assert_allclose(got[:, :, 1:], value[:, :, :-1] + share * np.diff(value, axis=2), atol=1e-4)


@pytest.mark.parametrize("backend", graphs.BACKENDS)
@pytest.mark.parametrize("softcap", [0.0, 30.0], ids=["fused", "in blocks"])
def test_a_gradient_over_more_than_2_to_the_31_scores_stays_on_the_device(backend, softcap):
    def build(x, mask):
        return attention(x, x, x, 0.5, ir.where(mask, 0, ir.constant(-np.inf, x.dtype)), softcap=softcap).values

    arrays = [normal(600, 16, 500, 4), np.ones((600, 1, 1, 500), bool)]
    launches = graphs.planned(graphs.open_engine(backend), build, arrays, backward=True)
    assert max(storage.size for launch in launches for storage in launch.storages) <= 2**27


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_scores_that_are_never_stored_do_not_count_against_the_limit(device, monkeypatch):
    feeds = {"x": normal(1, 2, 1100, 4), "mask": normal(1, 1, 1, 1100)}
    monkeypatch.setattr(limits, "max_tensor_bytes", 4 * 1100**2)
    got = claret.Session(model(SPELLED_OUT), device).run(feeds)["y"]
    np.testing.assert_allclose(got, serve(model(SPELLED_OUT), feeds)[0], atol=1e-4)
    with pytest.raises(claret.InputError, match=r"MatMul node 'products'.*max_tensor_bytes"):
        claret.Session(model(SPELLED_OUT.replace("Softmax", "Sigmoid")), device).run(feeds)


@pytest.mark.parametrize(
    "call", ["ArgMax(long)", "NonZero(long)", "TopK(long, one)", "Gather(long, one)", "GatherElements(long, one)"]
)
def test_positions_past_2_to_the_31_are_refused(call, monkeypatch):
    monkeypatch.setattr(limits, "max_tensor_bytes", 2**40)
    results = "_, y" if call.startswith("TopK") else "y"
    text = f"(int64[1] x) => (int64[?] y) {{ long = Expand(x, count)  {results} = {call} }}"
    with pytest.raises(claret.ClaretError, match=r"node.*2\^31"):
        claret.Session(model(text, count=np.int64([2**31 + 5]), one=np.int64([1])), "cpu").run(np.int64([3]))
