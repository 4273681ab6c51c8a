"""Recurrent models whose zero state was exported for one batch size."""

import numpy as np
import pytest

import claret
from claret import losses, optim
from tests.support.models import model, normal, on_numpy_and_opencl, serve

pytestmark = pytest.mark.filterwarnings("error:.*in parts")

FOLLOWING = "n = Shape<end = 1>(x) shape = Concat<axis = 0>(directions, n, width) state = Expand(h0, shape)"
BODIES = {
    "LSTM": ("all, last = LSTM<hidden_size = 4>(t, w, r, , , h0, h0)", 4),
    "GRU": ("all, last = GRU<hidden_size = 4>(t, w, r, , , h0)", 3),
    "RNN": ("all, last = RNN<hidden_size = 4>(t, w, r, , , h0)", 1),
    "expanded": (f"{FOLLOWING} all, last = GRU<hidden_size = 4>(t, w, r, , , state)", 3),
    "unrolled": (
        "now = Gather(t, directions) u = Transpose<perm = [0, 2, 1]>(w) a = MatMul(now, u) b = MatMul(h0, r) "
        "sum = Add(b, a) last = Tanh(sum)",
        1,
    ),
}


def recurrent(name, batch):
    body, gates = BODIES[name]
    text = f"""(float[{batch}, 5, 3] x) => (float[{batch}, 4] y) {{
        t = Transpose<perm = [1, 0, 2]>(x) {body} y = Squeeze(last, first)
    }}"""
    shapes = {"first": [0], "directions": [1], "width": [4]}
    return model(text, w=(1, 4 * gates, 3), r=(1, 4 * gates, 4), h0=np.zeros((1, batch, 4), np.float32), **shapes)


@on_numpy_and_opencl
@pytest.mark.parametrize(("exported", "size"), [(1, 3), (2, 1), (2, 3), (4, 6)])
@pytest.mark.parametrize("name", BODIES)
def test_it_takes_another_batch(name, exported, size, device):
    x = normal(size, 5, 3)
    got = claret.Session(recurrent(name, exported), device).run(x)["y"]
    np.testing.assert_allclose(got, serve(recurrent(name, size), {"x": x})[0], atol=1e-5)


@pytest.mark.parametrize("name", BODIES)
def test_a_state_that_trains_stays_the_same_for_every_sample(name):
    session = claret.TrainSession(recurrent(name, 2), losses.MSE(), optim.SGD(0.5), trainable=["h0"], device="cpu")
    x = normal(3, 5, 3)
    session.step(x, normal(3, 4))
    state = session.weights()["h0"]
    assert state.any()
    np.testing.assert_array_equal(state[:, 0], state[:, 1])
    np.testing.assert_allclose(session.run(x)["y"][:2], serve(session.export(), {"x": x[:2]})[0], atol=1e-5)
