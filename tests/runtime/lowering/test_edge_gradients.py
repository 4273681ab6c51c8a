"""Gradients at zeros, bounds and large inputs, where the chain rule through an exporter's steps fails."""

import numpy as np
import pytest

import claret
from claret import losses
from tests.support.models import model, on_every_target

LITERALS = {"zero": 0, "one": 1, "two": 2, "three": 3, "six": 6, "third": 1 / 3, "eps": 1e-3}
LARGE, ROWS = [-1000, -100, 100, 1000], [[0, 0], [3, 4]]
SQUARES = "q = Mul(a, a) s = ReduceSum(q, last)"

# Each is a graph from a to b, a's value, and the gradient of b's sum as PyTorch 2.13 gives it for the named function.
CASES = {
    "gelu-tanh": ('b = Gelu<approximate = "tanh">(a)', LARGE, [0, 0, 1, 1]),
    "norm": ("b = ReduceL2(a, last)", ROWS, [[0, 0], [0.6, 0.8]]),
    "norm-spelled-out": (f"{SQUARES} b = Sqrt(s)", ROWS, [[0, 0], [0.6, 0.8]]),
    "norm-3": (
        "m = Abs(a) q = Pow(m, three) s = ReduceSum(q, last) b = Pow(s, third)",
        ROWS,
        [[0, 0], [0.444851, 0.790847]],
    ),
    "normalize": (f"{SQUARES} n = Sqrt(s) m = Max(n, eps) b = Div(a, m)", ROWS, [[1000, 1000], [0.032, -0.024]]),
    "std": (
        "m = ReduceMean(a, last) c = Sub(a, m) q = Pow(c, two) v = ReduceMean(q, last) b = Sqrt(v)",
        [[2, 2], [3, 4]],
        [[0, 0], [-0.5, 0.5]],
    ),
    "logsigmoid": ("s = Sigmoid(a) b = Log(s)", LARGE, [1, 1, 0, 0]),
    "logsigmoid-of-negative": ("s = Sigmoid(a) r = Sub(one, s) b = Log(r)", LARGE, [0, 0, -1, -1]),
    "log_softmax": ("s = Softmax(a) b = Log(s)", LARGE, [1, 1, 1, -3]),
    "logaddexp": ("n = Neg(a) e = Exp(a) f = Exp(n) s = Add(e, f) b = Log(s)", LARGE, [-1, -1, 1, 1]),
    "atan2": ("q = Div(two, a) b = Atan(q)", [0, 1, 4], [-0.5, -0.4, -0.1]),
    "sinc-of-radians": ("z = Equal(a, zero) s = Sin(a) q = Div(s, a) b = Where(z, one, q)", [0, 1], [0, -0.301169]),
    "relu6": ("b = Clip(a, zero, six)", [-1, 0, 3, 6], [0, 0, 1, 0]),
    "clamp": ("b = Clip(a, one, three)", [0, 1, 2, 3], [0, 1, 1, 1]),
    "hardsigmoid": ("b = HardSigmoid<alpha = 0.16666667>(a)", [-3, 0, 3], [0, 1 / 6, 0]),
}


@on_every_target
@pytest.mark.parametrize(("text", "values", "want"), CASES.values(), ids=CASES)
def test_the_gradient_is_pytorchs(text, values, want, target):
    literals = " ".join(f"{name} = Constant<value_float = {float(x)}>()" for name, x in LITERALS.items())
    graph = f"(float x) => (float y) {{ {literals} a = Add(x, w) {text} y = ReduceSum<keepdims = 0>(b) }}"
    proto = model(graph, opset=20, w=np.float32(values), last=[-1])
    session = claret.TrainSession(proto, losses.ModelOutput(), trainable=["w"], **target)
    np.testing.assert_allclose(session.gradients(0)["w"], want, rtol=1e-5, atol=1e-6)
