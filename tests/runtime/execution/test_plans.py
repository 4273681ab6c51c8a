"""What a plan costs, counted in launches, transfers and compiles rather than timed."""

import collections
import gc
import linecache
import re
import sys

import numpy as np
import pytest

import claret
from claret.cl_kernels.backends import BACKENDS
from claret.cl_kernels.codegen.body import Apply, Body, Scalar, Store, load
from claret.cl_kernels.codegen.view import View
from claret.runtime.execution.scratch import Scratch
from claret.runtime.opencl import devices
from claret.runtime.opencl.programs import programs_for
from claret.runtime.opencl.runtime import Runtime
from tests.support.models import cnn, mlp, model, normal, on_numpy_and_opencl, serve

backends = pytest.mark.parametrize("kernels", ["cpu", "gpu"])


@pytest.fixture
def traffic(monkeypatch):
    """Launches, and bytes written to and read from the device."""
    counts = collections.Counter()
    measures = {
        "enqueue": lambda launches: len(launches.calls),
        "write": lambda _, x: x.nbytes,
        "read": lambda _, dtype, count, into=None: count * dtype.itemsize,
    }
    for name, measure in measures.items():

        def counted(self, *arguments, name=name, measure=measure, method=getattr(Runtime, name)):  # noqa: B008
            counts[name] += measure(*arguments)
            return method(self, *arguments)

        monkeypatch.setattr(Runtime, name, counted)
    return counts


def attention():
    text = """(float[N, T, 8] x) => (float[N, T, 8] y) {
        n = LayerNormalization(x, scale, bias)
        q = MatMul(n, w)
        k = Transpose<perm = [0, 2, 1]>(n)
        s = MatMul(q, k)
        p = Softmax(s)
        y = MatMul(p, x)
    }"""
    return model(text, scale=(8,), bias=(8,), w=(8, 8))


def second_run(session, x, traffic):
    session.run(x)
    traffic.clear()
    return session.run(x)["y"]


@backends
def test_work_after_a_convolution_joins_its_kernel(kernels, traffic):
    text = """(float[N, 4, 6, 5] x) => (float[N, 4, 6, 5] y) {
        c = Conv(x, w, b)
        n = BatchNormalization(c, scale, bias, mean, var)
        s = Add(n, x)
        y = Relu(s)
    }"""
    proto = model(text, w=(4, 4, 1, 1), b=(4,), scale=(4,), bias=(4,), mean=(4,), var=np.full(4, 2, np.float32))
    x = normal(2, 4, 6, 5)
    got = second_run(claret.Session(proto, "opencl", kernels), x, traffic)
    np.testing.assert_allclose(got, serve(proto, {"x": x})[0], atol=1e-5)
    assert traffic["enqueue"] == 1


@backends
def test_softmax_and_layer_norm_are_one_kernel_each_and_views_are_free(kernels, traffic):
    second_run(claret.Session(attention(), "opencl", kernels), normal(2, 5, 8), traffic)
    assert traffic["enqueue"] == 3


def test_a_step_copies_in_the_batch_and_reads_back_the_loss(traffic):
    session, x, labels = claret.TrainSession(cnn(), device="opencl"), normal(4, 2, 6, 5), np.int32([0, 1, 2, 0])
    session.step(x, labels)
    traffic.clear()
    session.step(x, labels)
    assert traffic["write"] == x.nbytes + labels.nbytes + 4  # and the status word
    assert traffic["read"] == 3 * 4  # the loss, its weight in a mean, and the status word


@backends
def test_new_lengths_compile_nothing(kernels):
    session = claret.Session(attention(), "opencl", kernels)
    session.run(normal(2, 5, 8))
    builds = programs_for(session.device).builds
    for batch, length in (3, 7), (2, 40), (9, 131):
        x = normal(batch, length, 8)
        np.testing.assert_allclose(session.run(x)["y"], serve(attention(), {"x": x})[0], atol=1e-4)
    assert programs_for(session.device).builds == builds


def test_new_batch_sizes_and_learning_rates_compile_nothing():
    session = claret.TrainSession(cnn(), device="opencl")
    session.step(normal(4, 2, 6, 5), [0, 1, 2, 0])
    builds = programs_for(session.device).builds
    for batch in 2, 33, 700:
        session.optimizer.lr /= 2
        session.step(normal(batch, 2, 6, 5), np.arange(batch) % 3)
    assert programs_for(session.device).builds == builds


@on_numpy_and_opencl
def test_a_shape_that_depends_on_an_input_is_traced_again(device):
    proto = model("(float[12] x, int64[2] shape) => (float[A, B] y) { r = Reshape(x, shape)\ny = Softmax(r) }")
    session = claret.Session(proto, device)
    for shape in [3, 4], [2, 6], [3, 4]:
        inputs = {"x": normal(12), "shape": np.array(shape)}
        np.testing.assert_allclose(session.run(inputs)["y"], serve(proto, inputs)[0], atol=1e-6, strict=True)


def test_binding_known_kernels_again_leaves_no_generated_code_behind():
    def generated_modules():
        with claret.Session(mlp(), "opencl") as session:
            session.run(normal(3, 5))
        return sum(name.startswith("<generated") for name in linecache.cache)

    assert generated_modules() == generated_modules()
    assert gc.isenabled()


def test_a_deep_graph_needs_no_recursion():
    chain = "\n".join(f"t{at + 1} = Add(t{at}, w)" for at in range(2000))
    proto = model(f"(float[N, 3] t0) => (float[N, 3] t2000) {{ {chain} }}", w=np.full(3, 0.5, np.float32))
    session = claret.TrainSession(proto, claret.losses.L1(reduction="sum"), device="opencl")
    assert session.gradients(np.zeros((2, 3)), np.zeros((2, 3)))["w"].tolist() == [4000] * 3


@backends
def test_the_same_seed_gives_the_same_bits(kernels):
    x, labels, results = normal(64, 5), np.arange(64) % 3, []
    for _ in range(2):
        session = claret.TrainSession(mlp(), device="opencl", kernels=kernels, seed=3)
        session.fit(x, labels, epochs=2)
        results.append(session.export())
    assert results[0] == results[1]


@backends
def test_parts_are_written_straight_into_their_concat(kernels, traffic):
    text = """(float[N, 4, 6, 5] x) => (float[N, 8, 6, 5] y) {
        a = Conv(x, wa)
        b = Conv(x, wb)
        both = Concat<axis = 1>(a, b)
        y = Conv(both, w)
    }"""
    proto, x = model(text, wa=(3, 4, 1, 1), wb=(5, 4, 1, 1), w=(8, 8, 1, 1)), normal(2, 4, 6, 5)
    with claret.Session(proto, "opencl", kernels) as session:
        np.testing.assert_allclose(second_run(session, x, traffic), serve(proto, {"x": x})[0], 1e-4, 1e-5)
    assert traffic["enqueue"] == 3


@pytest.mark.parametrize(("outputs", "launches"), [("", 1), (", float[N, 16, 6, 5] wide", 2)])
def test_a_depthwise_convolution_joins_the_one_before_it_unless_that_has_another_reader(outputs, launches, traffic):
    text = f"""(float[N, 4, 6, 5] x) => (float[N, 16, 6, 5] y {outputs}) {{
        c = Conv(x, w, b)
        s = Sigmoid(c)
        wide = Mul(c, s)
        y = Conv<group = 16, pads = [1, 1, 1, 1]>(wide, depthwise)
    }}"""
    proto, x = model(text, w=(16, 4, 1, 1), b=(16,), depthwise=(16, 1, 3, 3)), normal(2, 4, 6, 5)
    with claret.Session(proto, "opencl", "cpu") as session:
        np.testing.assert_allclose(second_run(session, x, traffic), serve(proto, {"x": x})[0], 1e-4, 1e-5)
    assert traffic["enqueue"] == launches


@pytest.mark.parametrize(("groups", "taps"), [(1, 1), (21, 3)])
def test_a_convolution_leaves_the_moments_for_the_mean_and_variance_after_it(groups, taps):
    """`wide` has a second reader, so that the two convolutions are not fused."""
    text = f"""(float[N, 4, H, 30] x) => (float[N, 21, H, 30] y) {{
        wide = Conv(x, first)
        c = Conv<group = {groups}, auto_pad = "SAME_UPPER">(wide, w, b)
        mean = ReduceMean<axes = [0, 2, 3]>(c)
        centred = Sub(c, mean)
        squares = Mul(centred, centred)
        variance = ReduceMean<axes = [0, 2, 3]>(squares)
        scaled = Div(centred, variance)
        y = Add(scaled, wide)
    }}"""
    proto = model(text, first=(21, 4, 1, 1), w=(21, 21 // groups, taps, taps), b=(21,))
    session = claret.Session(proto, "opencl", "cpu")
    for x in normal(3, 4, 11, 30), normal(2, 4, 2, 30), normal(5, 4, 40, 30):
        with session.trace() as timeline:
            np.testing.assert_allclose(session.run(x)["y"], serve(proto, {"x": x})[0], atol=1e-5)
    assert [span.buffer_bytes < x.nbytes for span in timeline.spans if "columns" in span.name] == [True, True]


def test_outputs_are_downloaded_after_the_last_launch(monkeypatch):
    text = """(float[N, 8] x) => (float[N, 8] early, float[8, N] turned, float[N, 8] y) {
        early = MatMul(x, w)
        turned = Transpose(early)
        y = MatMul(early, w)
    }"""
    proto, x, calls = model(text, w=(8, 8)), normal(3, 8), []
    for name in "enqueue", "read":
        method = getattr(Runtime, name)
        monkeypatch.setattr(
            Runtime, name, lambda *given, method=method: calls.append(method.__name__) or method(*given)
        )
    (session := claret.Session(proto, "opencl")).run(x)
    calls.clear()
    for got, expected in zip(session.run(x).values(), serve(proto, {"x": x}), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)
    assert calls == ["enqueue"] + ["read"] * calls.count("read")


@backends
@pytest.mark.parametrize("rows", ["N", 700])
def test_a_large_output_belongs_to_its_caller(kernels, rows, monkeypatch):
    text = f"""(float[{rows}, 8] x) => (float[{rows}, 515] y, float[{rows}, 515] z, float[515, {rows}] turned) {{
        y = MatMul(x, w)
        z = Relu(y)
        turned = Transpose(z)
    }}"""
    proto, written, read = model(text, w=(8, 515)), [], Runtime.read
    monkeypatch.setattr(Runtime, "read", lambda *given: written.append(given[-1]) or read(*given))
    batches = [normal(size, 8) + at for at, size in enumerate([3, 700, 900, 3, 700] if rows == "N" else [700] * 3)]
    with claret.Session(proto, "opencl", kernels) as session:
        results = [session.run(x) for x in batches]
        session.run(batches[-1])["y"][:] = 0
        np.testing.assert_array_equal(session.run(batches[-1], on_device=True)["y"], results[-1]["y"])
    for x, got in zip(batches, results, strict=True):
        assert not np.shares_memory(got["z"], got["turned"])
        for mine, theirs in zip(got.values(), serve(proto, {"x": x}), strict=True):
            np.testing.assert_allclose(mine, theirs, atol=1e-4)
    is_written_directly = any(np.shares_memory(results[-1]["y"], x) for x in written if isinstance(x, np.ndarray))
    assert is_written_directly == (devices.choose("opencl").type == "cpu")


def python_calls(work):
    calls = []
    sys.setprofile(lambda _, event, __: event == "call" and calls.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
    return len(calls)


@on_numpy_and_opencl
def test_a_known_call_takes_few_python_calls(device):
    proto = model("(float[N, 4] x) => (float[N, 3] y) { m = MatMul(x, w)  y = Relu(m) }", w=(4, 3))
    session, inputs = claret.Session(proto, device), {"x": normal(2, 4)}
    for _ in range(2):
        session.run(inputs)
    assert python_calls(lambda: session.run(inputs)) < (25 if device == "cpu" else 45)


def test_the_default_device_leaves_a_small_graph_to_numpy_by_its_size():
    def places(session, rows):
        x = normal(rows, 5)
        np.testing.assert_allclose(session.run(x)["y"], serve(mlp(), {"x": x})[0], atol=1e-5)
        return {(record.device, "too small" in record.reason) for record in session.placement()}

    session = claret.Session(mlp())
    assert [places(session, rows) for rows in (3, 50_000, 4)] == [{("cpu", True)}, {("opencl", False)}, {("cpu", True)}]
    assert session.preview(normal(4, 5)) == session.placement()
    for options in {"device": "opencl"}, {"kernels": "cpu"}, {"fallback": False}:
        assert places(claret.Session(mlp(), **options), 3) == {("opencl", False)}


def test_plans_for_growing_sizes_share_their_temporaries():
    text = """(float[N, 16] x) => (float[M] y) {
        h = MatMul(x, a)  r = Relu(h)  o = MatMul(r, b)  s = Reshape(o, flat)  kept = Greater(s, zero)
        y = Compress(s, kept)
    }"""
    proto = model(text, a=(16, 256), b=(256, 1), flat=np.int64([-1]), zero=np.float32(0))
    used, fresh, x = claret.Session(proto, "opencl"), claret.Session(proto, "opencl"), normal(4000, 16)
    for rows in 500, 1000, 2000, 3000, 4000, 500:
        np.testing.assert_allclose(used.run(x[:rows])["y"].sum(), serve(proto, {"x": x[:rows]})[0].sum(), 1e-4)
    fresh.run(x)
    assert used.memory().live < 1.3 * fresh.memory().live


@backends
def test_repeated_launches_run_as_often_as_a_size_says(kernels, monkeypatch):
    """The back end turns a sum over rows into a loop that adds one for each."""

    def count_rows(backend, recorder, body, operand, axes):
        (total,) = (sink.view.without_repeats() for sink in body.sinks)
        counter = View.fresh(total.shape, total.dtype)
        backend.launch_elementwise(recorder, Body((Store(Scalar(total.dtype, np.float32(0)), total),)), total.shape)
        with recorder.repeating(operand.shape[0]):
            more = Apply(total.dtype, "{0} + 1", operands=(load(total),))
            backend.launch_elementwise(recorder, Body((Store(more, counter),)), total.shape)
            backend.launch_elementwise(recorder, Body((Store(load(counter), total),)), total.shape)

    monkeypatch.setattr(BACKENDS[kernels], "launch_reduction", count_rows)
    proto = model("(float[N, 3] x) => (float[1, 3] y) { y = ReduceSum(x, axes) }", axes=np.int64([0]))
    session = claret.Session(proto, "opencl", kernels)
    assert [session.run(normal(rows, 3))["y"].tolist() for rows in (4, 9)] == [[[4] * 3], [[9] * 3]]


def test_a_plan_can_be_printed(monkeypatch, capsys):
    monkeypatch.setenv("CLARET_PRINT_IR", "plan")
    proto = model("(float[N, 4] x) => (float[N, 3] y) { m = MatMul(x, w)  y = Relu(m) }", w=(4, 3))
    claret.Session(proto, "opencl").run(normal(8, 4))
    text = capsys.readouterr().err
    for line in r"b1 = state 'w', 48 bytes", r"upload %0 to b\d", r"launch \w+\(b", r"download b\d as float32\[~8, 3\]":
        assert re.search(line, text), text


def test_a_callback_cannot_run_a_session_that_shares_its_temporaries():
    group, x = claret.Group("opencl"), normal(3, 5)
    outer, inner, apart = claret.Session(mlp(), group=group), claret.Session(mlp(), group=group), claret.Session(mlp())
    callback = outer.add_node_callback(after=lambda _: inner.run(normal(900, 5)))
    with callback, pytest.raises(claret.ClaretError, match="a callback cannot run"):
        outer.run(x)
    with outer.add_node_callback(after=lambda _: apart.run(normal(900, 5))):
        np.testing.assert_allclose(outer.run(x)["y"], serve(mlp(), {"x": x})[0], atol=1e-5)


def test_a_temporary_that_grows_again_keeps_its_pages():
    device = devices.choose("opencl")
    if not device.is_coherent:
        pytest.skip("only a CPU's buffers are the host's memory")
    allocator = Runtime(device, lambda: None).allocator
    scratch = Scratch(allocator)
    _, grown, again = (scratch.reserve("plan", [size])[0] for size in (2**16, 2**17, 2**19))
    assert again.memory.ctypes.data == grown.memory.ctypes.data
    assert 2**19 <= allocator.use.live == again.nbytes < 1.2 * 2**19
