"""The attention ops' inputs and attributes, against onnxruntime."""

import numpy as np
import pytest

import claret
from claret.runtime import ir
from claret.runtime.compiler import pipeline
from claret.runtime.ir.attention import attention
from tests.runtime.lowering.test_conventions import assert_like_onnxruntime, one_node
from tests.support import graphs, language
from tests.support.models import model, normal, on_every_target, serve

HEADS, SHARED_HEADS, HEAD = 4, 2, 16
INPUTS = ["query", "key", "value", "past_key", "past_value", "seqlens_k", "total", "cos", "sin", "position_ids", "bias"]
INPUTS += ["sinks", "k_scale", "v_scale", "q_norm", "k_norm", "query_seqlens"]
ANGLES = np.outer(np.arange(32), 100.0 ** -(np.arange(8) / 8)).astype(np.float32)
ROTARY = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}


def grouped(ends, length, capacity=0, **given):
    """GroupQueryAttention's inputs for `length` new tokens, after which each sample has `ends` of them."""
    batch = len(ends)
    inputs = {"query": normal(batch, length, HEADS * HEAD, seed=max(ends))}
    for seed, name in enumerate(["key", "value"]):
        inputs[name] = normal(batch, length, SHARED_HEADS * HEAD, seed=2 * max(ends) + seed)
        inputs[f"past_{name}"] = normal(batch, SHARED_HEADS, capacity, HEAD, seed=seed)
    return inputs | {"seqlens_k": np.int32(ends) - 1, "total": np.array(max(ends), np.int32)} | given


def grouped_node(inputs, **attributes):
    operands = [inputs.get(name) for name in INPUTS]
    while operands[-1] is None:
        operands.pop()
    heads = {"num_heads": HEADS, "kv_num_heads": SHARED_HEADS}
    return one_node("com.microsoft.GroupQueryAttention", operands, 3, **heads, **attributes)


def run(proto, feeds, **target):
    return list(claret.Session(proto, **target or {"device": "cpu"}).run(feeds).values())


def assert_close(got, want):
    np.testing.assert_allclose(got, want, 1e-4, 2e-5, strict=True)


DEFAULTS = {"causal": 1, "k_quant_type": "NONE", "v_quant_type": "NONE", "qk_norm_epsilon": 1e-6, "qk_output": 0}
DEFAULTS |= {"sliding_window_cache": 0, "local_window_size": -1, "smooth_softmax": -1, "softcap": 0.0, "scale": 0.0}


@pytest.mark.parametrize(
    "attributes",
    [DEFAULTS, {"causal": 0}, {"softcap": 1.5}, {"local_window_size": 2}, {"smooth_softmax": 1, "scale": 0.1},
     {"do_rotary": 1}, {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 2.0, "local_window_size": 3}],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize(("ends", "length", "capacity"), [([5, 3], 5, 0), ([7], 3, 4), ([6, 4], 1, 5), ([6, 4], 1, 9)])
def test_grouped_attention(attributes, ends, length, capacity):
    more = {"bias": normal(len(ends), 1, length, max(ends))} | (ROTARY if "do_rotary" in attributes else {})
    proto, feeds = grouped_node(grouped(ends, length, capacity, **more), **attributes)
    got, want = run(proto, feeds), serve(proto, feeds)
    for sample, end in enumerate(ends):
        assert_close(got[0][sample, :end], want[0][sample, :end])
        assert_close(got[1][sample, :, :end], want[1][sample, :, :end])


@pytest.mark.parametrize(("ends", "capacity"), [([3, 3], 0), ([7], 4)], ids=["first", "later"])
def test_a_first_prompt_reads_only_the_first_position_id(ends, capacity):
    ids = np.int64([[2, 2, 9], [5, 0, 1]])[: len(ends)]
    proto, feeds = grouped_node(grouped(ends, 3, capacity, position_ids=ids, **ROTARY), do_rotary=1)
    for got, want in zip(run(proto, feeds), serve(proto, feeds), strict=True):
        assert_close(got, want)


def test_padded_chunks_of_queries():
    counts, ends = np.int32([3, 1, 0]), [7, 3, 4]
    inputs = grouped(ends, 3, 10, query_seqlens=counts, total=np.array(10, np.int32), **ROTARY)
    proto, feeds = grouped_node(inputs, do_rotary=1)
    got, want = run(proto, feeds), serve(proto, feeds)
    for sample, (count, end) in enumerate(zip(counts, ends, strict=True)):
        assert_close(got[0][sample, :count], want[0][sample, :count])
        assert_close(got[2][sample, :, :end], want[2][sample, :, :end])


@pytest.mark.parametrize("capacity", [3, 5])
def test_a_windowed_cache_evicts_as_onnxruntimes_does(capacity):
    window, end, caches = 3, 0, {}
    for length in 2, 1, 1, 1, 1, 7, 1, 2:
        end += length
        inputs = grouped([end], length, capacity, bias=normal(1, HEADS, length, end), **ROTARY, **caches)
        proto, feeds = grouped_node(inputs, sliding_window_cache=1, local_window_size=window, do_rotary=1)
        got, want = run(proto, feeds), serve(proto, feeds)
        step = capacity - window + 1
        resident = end + step * min(0, (capacity - end) // step)
        assert_close(got[0], want[0])
        assert got[1].shape == want[1].shape
        assert_close(got[1][:, :, :resident], want[1][:, :, :resident])
        caches = {"past_key": got[1], "past_value": got[2]}


def test_a_windowed_cache_that_the_session_holds():
    """It passes the window's size while it is written in place."""
    plain, windowed = (
        language.fused_decoder(f", local_window_size = 4, sliding_window_cache = {flag}") for flag in (0, 1)
    )
    ids = np.arange(3, 12).reshape(1, -1)
    empty = np.zeros((1, language.SHARED_HEADS, 0, language.HEAD), np.float32)
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)} | dict.fromkeys(language.CACHES, empty)
    want = serve(plain, feeds)[0]
    session = claret.Session(windowed, "cpu", state=language.CACHES)
    for start, end in (0, 2), *((at, at + 1) for at in range(2, 9)):
        got = session.run({"input_ids": ids[:, start:end], "attention_mask": np.ones((1, end), np.int64)})
        assert_close(got["logits"], want[:, start:end])
    assert {x.shape[2] for x in session.state().values()} == {9}


def test_the_norms_of_queries_and_keys():
    """onnxruntime has them only on GPUs, so it gets heads that numpy has normalized."""
    inputs, weights = grouped([5], 2, 3, **ROTARY), {"q_norm": normal(HEAD), "k_norm": normal(HEAD, seed=1)}
    got = run(*grouped_node(inputs | weights, do_rotary=1, qk_norm_epsilon=0.5, k_norm_epsilon=0.1))
    for name, epsilon in ("query", 0.5), ("key", 0.1):
        heads = inputs[name].reshape(1, 2, -1, HEAD)
        heads = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon) * weights[f"{name[0]}_norm"]
        inputs[name] = heads.reshape(1, 2, -1)
    for mine, theirs in zip(got, serve(*grouped_node(inputs, do_rotary=1)), strict=True):
        assert_close(mine, theirs)


def test_a_quantized_cache_is_refused_by_name():
    with pytest.raises(claret.ModelError, match="k_quant_type"):
        run(*grouped_node(grouped([3], 3), k_quant_type="PER_TENSOR"))


def test_rotary_embedding_has_a_scale_that_changes_nothing():
    inputs = [normal(1, 3, 32), np.int64([[4, 5, 6]]), *ROTARY.values()]
    assert_like_onnxruntime("com.microsoft.RotaryEmbedding", inputs, scale=2.0, is_packed_batching=0)


@pytest.mark.parametrize(
    "mask", [np.ones((4, 1), bool), normal(2, 1, 1, 1), np.array(True)], ids=lambda x: str(x.shape)
)
def test_in_opset_23_a_masks_last_axis_broadcasts(mask):
    """One number for a whole row changes no probability."""
    operands = [normal(2, 2, 4, 8, seed=at) for at in range(3)]
    (got,) = run(*one_node("Attention", [*operands, mask], opset=23))
    assert_close(got, serve(*one_node("Attention", operands, opset=23))[0])


def test_the_gradient_of_a_softcap_matches_differences():
    proto, feeds = one_node("Attention", [normal(1, 2, 3, 4, seed=at) for at in range(3)], opset=23, softcap=0.7)
    target, direction = normal(1, 2, 3, 4, seed=3), normal(1, 2, 3, 4, seed=4)

    def loss(name, step):
        return np.mean((serve(proto, feeds | {name: feeds[name] + step * direction})[0] - target) ** 2)

    def build(query, key, value):
        y = attention(query, key, value, 0.5, softcap=0.7).values - ir.constant(target)
        return pipeline.differentiate(ir.total(y * y) / target.size, [query, key, value])

    for name, gradient in zip(feeds, graphs.run_once(None, build, list(feeds.values())), strict=True):
        assert np.sum(gradient * direction) == pytest.approx((loss(name, 0.01) - loss(name, -0.01)) / 0.02, abs=1e-4)


@on_every_target
@pytest.mark.parametrize("queries", [1, 5], ids=["by key", "by pair"])
def test_a_key_that_where_masks_may_be_nan(queries, target):
    text = """(float[2, 5, 8] x, float[2, 8, 6] keys, float[2, 6, 8] values, bool[2, Q, 6] seen) => (float[2, 5, 8] y) {
        products = MatMul(x, keys)
        hidden = Constant<value = float {-inf}>()
        scores = Where(seen, products, hidden)
        probabilities = Softmax(scores)
        y = MatMul(probabilities, values)
    }"""
    feeds = {"x": normal(2, 5, 8), "keys": normal(2, 8, 6), "values": normal(2, 6, 8)}
    feeds["keys"][1, :, 4:] = np.nan, np.inf
    feeds["seen"] = np.isfinite(feeds["keys"][:, :1]) & (np.arange(6) != np.arange(queries)[:, None])
    assert_close(run(model(text), feeds, **target)[0], serve(model(text), feeds)[0])


def test_a_first_cache_takes_its_head_size_from_the_new_keys():
    proto, feeds = grouped_node(grouped([3], 3))
    want = serve(proto, feeds)[0]
    pasts = [value for value in proto.graph.input if value.name in feeds and not feeds[value.name].size]
    for past in pasts:
        for axis, name in (2, "past"), (3, "head_size"):
            past.type.tensor_type.shape.dim[axis].dim_param = name
        del feeds[past.name]
    for present in proto.graph.output[1:]:
        present.type.tensor_type.ClearField("shape")
    state = {past.name: present.name for past, present in zip(pasts, proto.graph.output[1:], strict=True)}
    assert_close(run(proto, feeds, device="cpu", state=state)[0], want)
