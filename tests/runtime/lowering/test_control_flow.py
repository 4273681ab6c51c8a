"""Graphs whose shape depends on their data, and weights inside subgraphs and functions."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

import claret
from claret import losses, optim
from tests.support.models import model, normal, on_numpy_and_opencl, serve


def branching():
    proto = model(
        """(float[N, 3] x) => (float[N, 3] y) {
            h = MatMul(x, shared)
            total = ReduceSum<keepdims = 0>(x)
            zero = Constant<value = float {0}>()
            positive = Greater(total, zero)
            y = If(positive) <
                then_branch = up () => (float[N, 3] a) { a = MatMul(h, w) },
                else_branch = down () => (float[N, 3] b) { t = Tanh(h)  b = Add(t, w) }
            >
        }""",
        shared=(3, 3),
    )
    for attribute in proto.graph.node[-1].attribute:
        shape = (3, 3) if attribute.name == "then_branch" else (3,)
        attribute.g.initializer.append(numpy_helper.from_array(normal(*shape), "w"))
    return proto


def looping():
    """Steps until the state's norm passes a limit."""
    text = """(float[1, 3] x, int64 most) => (float[1, 3] y, float[T, 1, 3] trail) {
        yes = Constant<value = bool {1}>()
        y, trail = Loop(most, yes, x) <body = step (int64 i, bool c, float[1, 3] h)
            => (bool go, float[1, 3] n, float[1, 3] out) {
            m = MatMul(h, w)
            t = Tanh(m)
            n = Add(h, t)
            size = ReduceL2<keepdims = 0>(n)
            limit = Constant<value = float {4}>()
            go = Less(size, limit)
            out = Identity(n)
        }>
    }"""
    return model(text, w=np.eye(3, dtype=np.float32) + normal(3, 3) / 9)


@on_numpy_and_opencl
def test_each_run_takes_its_own_branch(device):
    proto, x = branching(), np.abs(normal(2, 3))
    session = claret.Session(proto, device, fallback=False)
    for batch in x, -x, 2 * x, -3 * x:
        np.testing.assert_allclose(session.run(batch)["y"], serve(proto, {"x": batch})[0], atol=1e-5)


@on_numpy_and_opencl
def test_weights_in_branches_train_and_are_written_back(device):
    session, x = claret.TrainSession(branching(), losses.MSE(), optim.SGD(lr=0.01), device=device), np.abs(normal(2, 3))
    before = session.weights()
    assert sorted(before) == ["shared", "w", "w#2"]
    for batch in x, -x:
        with pytest.warns(UserWarning, match="no gradient reaches"):
            session.step(batch, batch)
    assert all(not np.array_equal(before[name], weight) for name, weight in session.weights().items())
    onnx.checker.check_model(session.export())
    for batch in x, -x:
        np.testing.assert_allclose(session.run(batch)["y"], serve(session.export(), {"x": batch})[0], atol=1e-5)


@on_numpy_and_opencl
def test_a_loop_runs_as_long_as_its_data_says(device):
    proto, lengths = looping(), set()
    session = claret.Session(proto, device)
    for scale, most in (1, 50), (0.01, 50), (1, 50), (0.01, 2), (1, 0):
        inputs = {"x": normal(1, 3) * scale, "most": np.array(most)}
        y, trail = session.run(inputs).values()
        want = serve(proto, inputs)
        np.testing.assert_allclose(y, want[0], atol=1e-5)
        np.testing.assert_allclose(trail.ravel(), want[1].ravel(), atol=1e-5)
        lengths.add(len(trail))
    assert len(lengths) == 4


def test_the_gradient_through_a_loop_matches_differences_of_onnxruntime():
    proto, inputs = looping(), {"x": normal(1, 3) / 5, "most": np.array(3)}
    session = claret.TrainSession(proto, losses.MSE(), device="cpu")
    gradient, start = session.gradients(inputs, np.zeros((1, 3)))["w"], session.weights()["w"]

    def loss(step):
        session.update_weights({"w": start + step * normal(3, 3, seed=5)})
        return (serve(session.export(), inputs)[0].astype(float) ** 2).mean()

    assert (gradient * normal(3, 3, seed=5)).sum() == pytest.approx((loss(1e-3) - loss(-1e-3)) / 2e-3, rel=2e-3)


@on_numpy_and_opencl
def test_a_shape_may_depend_on_the_data(device):
    proto = model("(float[N] x) => (float[1, M] y) { r = Relu(x)  at = NonZero(r)  y = Gather(x, at) }")
    session = claret.Session(proto, device, fallback=False)
    for x in [1, -2, 3], [-1, -2, -3], [4, 5, -6], [-1, 7, -1]:
        assert session.run(x)["y"].tolist() == [[value for value in x if value > 0]]


def test_local_functions_run_and_train():
    proto = parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17, "local": 1]>
        graph (float[N, 2] x) => (float[N, 2] y) <float[2] a = {1, 2}, float[2] b = {3, -1}> {
            h = local.Layer<slope = 0.5>(x, a)
            y = local.Layer(h, b)
        }
        <domain: "local", opset_import: ["": 17]>
        Layer <slope> (v, w) => (out) { p = Mul(v, w)  out = LeakyRelu<alpha: float = @slope>(p) }
    """)
    session, x = claret.TrainSession(proto, losses.MSE(), optim.SGD(lr=0.01), device="cpu"), normal(6, 2)
    assert session.step(x, x) > session.step(x, x)
    np.testing.assert_allclose(session.run(x)["y"], serve(session.export(), {"x": x})[0], atol=1e-6)
    assert len(onnx.load_from_string(session.export()).functions) == 1


def test_a_fully_masked_row_of_attention_has_finite_gradients():
    text = """(float[2, 3] x, float[2, 3] mask) => (float[2, 3] y) {
        s = MatMul(x, w)  m = Add(s, mask)  p = Softmax(m)  bad = IsNaN(p)
        zero = Constant<value = float {0}>()
        y = Where(bad, zero, p)
    }"""
    session, x = claret.TrainSession(model(text, w=(3, 3)), losses.MSE(), device="cpu"), normal(2, 3)
    gradient = session.gradients({"x": x, "mask": [[0] * 3, [-np.inf] * 3]}, np.eye(2, 3))["w"]
    alone = session.gradients({"x": x * [[1], [0]], "mask": np.zeros((2, 3))}, np.eye(2, 3))["w"]
    np.testing.assert_allclose(gradient, alone, atol=1e-7)
