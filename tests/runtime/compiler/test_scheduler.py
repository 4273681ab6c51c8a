import numpy as np
import pytest

import claret
from claret.runtime import ir
from tests.support import graphs
from tests.support.models import TARGETS, assert_weights_equal, cnn, mlp, model, normal, serve


def partly_double():
    text = """(float[N, 5] x) => (float[N, 3] y) {
        a = MatMul(x, first)
        wide = Cast<to = 11>(a)
        b = MatMul(wide, middle)
        narrow = Cast<to = 1>(b)
        y = MatMul(narrow, last)
    }"""
    return model(text, first=(5, 4), middle=normal(4, 6).astype(np.float64), last=(6, 3))


def places(session):
    return {record.node: record.device for record in session.placement()}


def test_one_graph_runs_on_both_and_says_why():
    session, x = claret.Session(partly_double(), device="opencl"), normal(3, 5)
    assert session.placement() == []
    np.testing.assert_allclose(session.run(x)["y"], serve(partly_double(), {"x": x})[0], atol=1e-5)
    assert places(session) == {"a": "opencl", "wide": "cpu", "b": "cpu", "narrow": "cpu", "y": "opencl"}
    assert claret.Placement("b", "MatMul", "cpu", "the OpenCL kernels have no float64") in session.placement()
    assert all(record.reason for record in session.placement())


def test_a_split_graph_trains_as_on_numpy_and_commits_all_or_nothing():
    split, host = (claret.TrainSession(partly_double(), device=device) for device in ("opencl", "cpu"))
    x, labels = normal(4, 5), [0, 1, 2, 1]
    for _ in range(3):
        assert split.step(x, labels) == pytest.approx(host.step(x, labels), rel=1e-5)
    before = split.weights()
    for name, weight in host.weights().items():
        np.testing.assert_allclose(before[name], weight, atol=1e-5, strict=True)
    with pytest.raises(claret.InputError):
        split.step(x, [0, 1, 2, 3])
    with pytest.raises(claret.NonFiniteError):
        split.step(x * np.nan, labels)
    assert_weights_equal(split.weights(), before)


def test_without_fallback_the_op_is_named():
    with pytest.raises(claret.DeviceError, match=r"MatMul node 'b' \(the OpenCL kernels have no float64\)"):
        claret.Session(partly_double(), device="opencl", fallback=False).run(normal(3, 5))


@pytest.mark.parametrize(("size", "expected"), [(8, "cpu"), (100_000, "opencl")])
def test_light_work_between_numpy_ops_stays_with_them(size, expected):
    chain = "\n".join(f"t{at + 1} = Tanh(t{at})" for at in range(9))
    text = f"(double[N] x) => (double[N] y) {{ t0 = Cast<to = 1>(x)\n{chain}\ny = Cast<to = 11>(t9) }}"
    session, x = claret.Session(model(text), device="opencl"), normal(size).astype(np.float64)
    np.testing.assert_allclose(session.run(x)["y"], serve(model(text), {"x": x})[0], atol=1e-5)
    (record,) = (record for record in session.placement() if record.node == "t5")
    assert record.device == expected
    assert ("copying" in record.reason) == (expected == "cpu")


def test_a_tensor_too_large_for_the_device_goes_to_numpy(simulate):
    simulate(largest_buffer=4096)
    proto = model("(float[N, 5] x) => (float[N, 500] y) { a = Relu(x)\ny = MatMul(a, w) }", w=(5, 500))
    session, x = claret.Session(proto, "opencl"), normal(3, 5)
    np.testing.assert_allclose(session.run(x)["y"], serve(proto, {"x": x})[0], atol=1e-5)
    assert places(session) == {"a": "opencl", "y": "cpu"}
    assert "larger than one device buffer" in session.placement()[1].reason


def test_a_python_function_runs_between_kernels():
    def build(x):
        return ir.exp(ir.host_call(np.sort, [ir.transpose(x * 2)], x.shape[::-1], x.dtype))

    x = normal(300, 200)
    (got,) = graphs.run(graphs.open_engine("cpu", fallback=True), build, [x])
    np.testing.assert_allclose(got, np.exp(np.sort(2 * x.T)), rtol=1e-5)


def test_loss_and_optimizer_are_placed_too():
    session = claret.TrainSession(cnn(), **TARGETS["cpu-backend"])
    session.step(normal(4, 2, 6, 5), [0, 1, 2, 0])
    assert {record.device for record in session.placement()} == {"opencl"}
    assert {"Conv", "BatchNormalization", "CrossEntropy", "Adam"} <= {record.op for record in session.placement()}


def test_nodes_and_op_types_can_be_pinned():
    x = normal(3, 5)
    session = claret.Session(mlp(), "opencl", fallback=False, pin={"Gemm": "cpu", "y": "opencl"})
    np.testing.assert_allclose(session.run(x)["y"], serve(mlp(), {"x": x})[0], atol=1e-5)
    assert places(session) == {"h": "cpu", "a": "opencl", "y": "opencl"}
    assert claret.Placement("h", "Gemm", "cpu", "it is pinned there") in session.placement()


def test_a_pin_that_cannot_hold_is_refused():
    with pytest.raises(claret.InputError, match="did you mean 'Gemm'"):
        claret.Session(mlp(), pin={"Gem": "cpu"})
    with pytest.raises(claret.DeviceError, match=r"pinned to OpenCL.*'b'.*float64"):
        claret.Session(partly_double(), "opencl", pin={"b": "opencl"}).run(normal(3, 5))
