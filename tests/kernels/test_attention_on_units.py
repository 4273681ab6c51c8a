"""Fused attention on simulated matrix units, against numpy in float64."""

import numpy as np
import pytest

import claret
from claret.geometry import INT32
from claret.runtime import ir
from claret.runtime.ir.attention import attention
from tests.support import graphs
from tests.support.models import model, normal, serve

TOLERANCES = {"float16": 3e-3, "bfloat16": 3e-2}
OTHER_UNITS = [
    ("nvidia-t4", "float16", 24, 40),
    ("amd-rdna3-windows", "float16", 128, 128),
    ("amd-rdna4", "bfloat16", 72, 16),
    ("amd-mi250x", "float16", 32, 32),
    ("intel-arc-a580", "float16", 128, 128),
    ("intel-arc-b580", "bfloat16", 48, 48),
]


def templates(launches):
    return {launch.name.rsplit("_", 2)[0] for launch in launches}


def masked(query, key, value, padding, end):
    """A window, a padding mask and queries that see nothing. The queries and the result are stored in 16 bits."""
    query = ir.matmul(query, ir.constant(np.eye(query.shape[3], dtype=query.dtype)))
    bias = ir.where(padding, ir.full((), -np.inf, query.dtype), 0)
    scale = query.shape[3] ** -0.5
    values = attention(query, key, value, scale, bias, end - 70, end, zero_if_fully_masked=True, bias_masks=True).values
    return ir.matmul(values, ir.constant(np.eye(value.shape[3], dtype=query.dtype)))


def inputs(head, value_head, queries=75, keys=140):
    random = np.random.default_rng(3)
    shapes = (2, 2, queries, head), (2, 1, keys, head), (2, 1, keys, value_head)
    ends = np.sort(random.integers(-9, keys + 20, (2, 1, queries, 1), INT32), 2)
    return [*(normal(*x, seed=at) for at, x in enumerate(shapes)), random.random((2, 1, 1, keys)) < 0.2, ends]


def compare(device, precision, arrays, backward=True):
    engine = graphs.open_engine("gpu", simulate=device)
    got = graphs.run(engine, masked, arrays, backward, precision=precision)
    graphs.assert_same(got, graphs.run_once(None, masked, graphs.widened(arrays), backward), TOLERANCES[precision])
    return templates(engine.launches())


@pytest.mark.parametrize(
    ("device", "precision", "head", "value_head"),
    [
        ("nvidia-rtx-3090", "float16", 64, 64),
        *(pytest.param(*row, marks=pytest.mark.slow) for row in OTHER_UNITS),
    ],
)
def test_attention_and_its_gradients(device, precision, head, value_head):
    assert {"gpu_attention_mma", "gpu_attention_gradient_mma"} <= compare(device, precision, inputs(head, value_head))


def test_intels_wider_groups_in_float32():
    """With heads this wide, the gradients by the keys and by the values have a launch each."""
    arrays = inputs(72, 72)
    got = graphs.run_once("gpu", masked, arrays, True, simulate="intel-iris-xe")
    graphs.assert_same(got, graphs.run_once(None, masked, graphs.widened(arrays), True))


def test_heads_that_are_not_whole_pieces_are_matmuls():
    engine = graphs.open_engine("gpu", simulate="nvidia-h100")
    launches = graphs.planned(engine, masked, inputs(20, 20), precision="float16")
    assert not any("attention" in name for name in templates(launches))


@pytest.mark.parametrize("device", ["nvidia-t4", "nvidia-h100", "amd-rdna3-windows", "amd-mi100", "intel-arc-a580"])
@pytest.mark.parametrize("head", [64, 96, 128])
def test_no_buffer_has_the_size_of_the_scores(device, head):
    engine = graphs.open_engine("gpu", simulate=device)
    launches = graphs.planned(engine, masked, inputs(head, head, 2048, 2048), backward=True, precision="float16")
    assert max(storage.size for launch in launches for storage in launch.storages) <= 2 * 2 * 2048 * head


CAUSAL = """(float[1, N, 64] q, float[1, N, 32] k, float[1, N, 32] v) => (float[1, N, 64] y) {
    y = Attention<is_causal = 1, q_num_heads = 4, kv_num_heads = 2>(q, k, v)
}"""


def test_one_plan_serves_each_length_until_an_operand_overflows(monkeypatch):
    monkeypatch.setenv("CLARET_SIMULATE", "nvidia-rtx-3090")
    network = model(CAUSAL, opset=23)
    with claret.Session(network, "opencl", precision="float16") as session:
        for length, size, kernel in (37, 1, "attention_mma"), (130, 1, "attention_mma"), (37, 1e6, "attention_128"):
            feeds = {"q": normal(1, length, 64) / size, "k": normal(1, length, 32, seed=1) * size}
            feeds["v"] = normal(1, length, 32, seed=2)
            with session.trace() as timeline:
                graphs.assert_same([session.run(feeds)["y"]], serve(network, feeds), 3e-3)
            assert kernel in [span.name for span in timeline.spans if "attention" in span.name][-1]


def test_a_concat_in_float16_gets_no_check_of_its_own():
    def joined(x):
        product = ir.matmul(x, x)
        return ir.matmul(ir.concat([product, product], 0), x)

    launches = graphs.planned(graphs.open_engine("gpu"), joined, [normal(24, 24)], precision="float16")
    assert any(storage.stored_as == np.float16 and storage.size == 48 * 24 for x in launches for storage in x.writes)
