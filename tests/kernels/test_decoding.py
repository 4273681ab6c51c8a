"""The GPU's kernels for a decoder's token, and how few launches and transfers that takes."""

import numpy as np
import pytest

import claret
from claret import nn
from claret.cl_kernels.gpu.backend import GpuBackend
from claret.cl_kernels.gpu.decoding import Decoding
from claret.runtime import ir
from claret.runtime.execution import self_test_graphs, self_tests
from tests.support import decoding, graphs
from tests.support.models import normal


def compare(build, runs, simulate="nvidia-rtx-3090", tolerance=1e-5):
    """Returns the kinds of the first run's launches."""
    engine = graphs.open_engine("gpu", simulate=simulate)
    launches = graphs.planned(engine, build, runs[0])
    for arrays in runs:
        want = graphs.run_once(None, build, graphs.widened(arrays))
        graphs.assert_same(graphs.run(engine, build, arrays), want, tolerance)
    engine.close()
    return [launch.name.split("_", 1)[1].rsplit("_", 2)[0] for launch in launches]


@pytest.mark.parametrize("device", ["nvidia-rtx-3090", "intel-iris-xe"])
def test_one_row_times_each_format(device):
    """The longer row takes two chunks of local memory."""
    kinds = compare(decoding.projections(decoding.FORMATS, 70), [[normal(1, 4352)], [normal(1, 1, 256)]], device)
    assert kinds == ["matvec"] * len(decoding.FORMATS)


def test_a_few_rows_without_prmt():
    build = decoding.projections(["Q6_K", "4 bits", "bfloat16", "float16 by rows"], 36)
    assert compare(build, [[normal(6, 1, 1280)], [normal(2, 256)]], "apple-m4") == ["matvec"] * 4


@pytest.mark.parametrize(
    ("rows", "name", "norm"),
    [(1, "Q4_0", decoding.rms_norm), (5, "float32 by rows", lambda x: ir.normalize(x, [2], 1e-5))],
)
def test_norms_and_a_gate_join_the_matmul(rows, name, norm):
    arrays = [normal(rows, 1, 96) + 1, normal(rows, 1, 96, seed=1)]
    assert compare(decoding.gated_block(name, 300, norm), [arrays]) == ["matvec"]


def test_a_norm_that_something_else_reads_is_stored():
    def build(x):
        rows = decoding.rms_norm(x)
        return ir.matmul(rows, decoding.matrix("Q8_0", 64, 64, x.dtype)) + rows

    assert compare(build, [[normal(1, 64)]]) == ["rows", "matvec"]


def attention_inputs(batch, heads, shared, keys, size, value_size):
    shapes = (batch, heads, 1, size), (batch, shared, keys, size), (batch, shared, keys, value_size)
    return [normal(*shape, seed=at) for at, shape in enumerate([*shapes, (batch, 1, 1, keys)])]


@pytest.mark.parametrize(
    ("sizes", "settings"),
    [
        ((1, 14, 2, 700, 64, 64), {}),
        ((2, 12, 1, 45, 20, 96), {"first": [30, -5], "end": [41, 99], "softcap": 2.0}),
        ((3, 2, 2, 1, 8, 8), {"first": [0, 1, 0], "zero_if_fully_masked": True}),
    ],
)
def test_attention_with_one_query(sizes, settings):
    kinds = compare(decoding.one_query(**settings), [attention_inputs(*sizes)])
    assert kinds == ["attention_row", "merged"]


def test_a_masked_key_may_hold_anything_and_a_fully_masked_query_is_nan():
    query, key, value, bias = attention_inputs(2, 2, 1, 300, 8, 8)
    key[0, :, 7] = np.nan
    bias[0, ..., :200] = bias[1] = -np.inf
    compare(decoding.one_query(bias_masks=True), [[query, key, value, bias]])


def test_merged_launches_keep_their_order():
    """A pad clears what it then copies into, and the parts of a concat share its memory."""

    def build(query, key, value, bias):
        padded = ir.pad_axis(ir.take_range(query, 3, range(4)) * 2, 3, 1, 3)
        joined = ir.concat([ir.flip(padded, 1) + 1, decoding.rms_norm(padded)], 1)
        return decoding.one_query()(joined, key, value, bias)[0]

    assert compare(build, [attention_inputs(1, 2, 1, 9, 8, 8)]) == ["merged", "attention_row", "rows"]


def test_packed_uploads_follow_the_sizes_and_take_arrays_on_the_device(monkeypatch):
    monkeypatch.setattr(self_tests, "_self_test", lambda *_: "")
    monkeypatch.setattr(self_tests, "_failures", {})
    query, keys = nn.Input("query", (1, 2, 1, 8)), nn.Input("keys", (1, 1, "length", 8))
    network = nn.build([query, keys], nn.attention(query, keys, keys))
    device, host = claret.Session(network, "opencl", kernels="gpu", fallback=False), claret.Session(network, "cpu")
    on_device = normal(1, 2, 1, 8)
    for length in 9, 300, 20, 301:
        inputs = {"query": np.array(on_device), "keys": normal(1, 1, length, 8, seed=length)}
        with device.trace() as timeline:
            (on_device,) = device.run(inputs | {"query": on_device}, on_device=True).values()
        graphs.assert_same([np.array(on_device)], list(host.run(inputs).values()))
        assert [span.name for span in timeline.spans].count("upload") == 1


def test_the_self_test_runs_each_kernel():
    runtime = graphs.open_engine("gpu", simulate="nvidia-t4").runtime
    intrinsic = runtime.backend.usable_intrinsic(Decoding)
    launches = graphs.launches_of(lambda: self_test_graphs.run_self_test(runtime, intrinsic))
    kinds = {launch.name.rsplit("_", 2)[0] for launch in launches}
    assert kinds >= {"gpu_matvec", "gpu_merged_matvec", "gpu_merged", "gpu_attention_row"}
    self_test_graphs.run_self_test(runtime, intrinsic)


def test_the_general_kernels_stand_behind_them(monkeypatch):
    monkeypatch.setattr(GpuBackend, "intrinsics", lambda _: ())
    assert compare(decoding.projections(["Q4_K", "4 bits, float16 scales"], 256), [[normal(1, 256)]]) == ["rows"] * 2
    launches = graphs.planned(graphs.open_engine("gpu"), decoding.one_query(), attention_inputs(1, 2, 1, 9, 8, 8))
    assert not any("attention_row" in launch.name for launch in launches)
