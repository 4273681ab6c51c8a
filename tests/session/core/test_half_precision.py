"""Values that float16 or int8 cannot hold: large activations, and the fill of a mask."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import claret
from tests.support.models import model, normal, on_every_target, on_numpy_and_opencl, serve

LOWEST = np.finfo(np.float32).min


def assert_close(got, want, share=0.01):
    assert np.isfinite(want).all()
    np.testing.assert_allclose(got, want, rtol=0, atol=share * np.abs(want).max())


def residual():
    text = """(float[N, 64] x) => (float[N, 8] y) {
        wide = MatMul(x, up)
        sum = Add(x, wide)
        normed = LayerNormalization(sum, scale)
        y = MatMul(normed, down)
    }"""
    return model(text, up=100 * normal(64, 64), scale=np.ones(64, np.float32), down=(64, 8))


def dense(middle, rows=5, **weights):
    """`middle` makes b from the product a, which is about 3,000 in size."""
    text = f"(float[{rows}, 64] x) => (float[] y) {{ a = MatMul(x, up) {middle} y = MatMul(b, down) }}"
    return model(text, up=400 * normal(64, 64), down=(64, 8), **weights), normal(rows, 64)


def convolutional(middle, **weights):
    text = f"(float[1, 3, 8, 8] x) => (float[] y) {{ a = Conv(x, first) {middle} y = Conv(b, last) }}"
    return model(text, first=2000 * normal(16, 3, 1, 1), last=(2, 16, 1, 1), **weights), normal(1, 3, 8, 8)


BIG = np.float32(1000)
OVERFLOWS = {
    "product": dense("b = MatMul(a, w)", w=30 * normal(64, 64)),
    "one-row": dense("b = MatMul(a, w)", rows=1, w=30 * normal(64, 64)),
    "gate": dense("c = MatMul(x, w) b = Mul(a, c)", w=30 * normal(64, 64)),
    "after-a-norm": dense("b = LayerNormalization(a, w)", w=1e5 * normal(64)),
    "gather": dense("g = Gather(a, rows_) b = Mul(g, big)", rows_=np.int64([2, 0]), big=BIG),
    "concat": dense("b = Concat<axis = 0>(a, w)", w=1e6 * normal(2, 64)),
    "pad": dense("b = Pad(a, pads, fill)", pads=np.int64([1, 0, 0, 0]), fill=np.float32(-1e9)),
    "mask": dense("m = Add(a, mask) b = Softmax(m)", mask=np.where(normal(5, 64) > 0, LOWEST, np.float32(0))),
    "conv": convolutional("b = Conv(a, w)", w=30 * normal(16, 16, 3, 3)),
    "depthwise": convolutional("b = Conv<group = 16>(a, w)", w=30 * normal(16, 1, 3, 3)),
    "pool": convolutional("p = MaxPool<kernel_shape = [2, 2]>(a) b = Mul(p, big)", big=BIG),
    "column-mean": convolutional("m = GlobalAveragePool(a) s = Mul(m, big) b = Add(a, s)", big=BIG),
}


@on_every_target
@pytest.mark.parametrize("name", OVERFLOWS)
def test_what_overflows_is_kept_in_float32(name, target):
    proto, x = OVERFLOWS[name]
    assert_close(claret.Session(proto, precision="float16", **target).run(x)["y"], serve(proto, {"x": x})[0])


@on_every_target
def test_an_overflow_may_come_in_a_later_run(target):
    session = claret.Session(residual(), precision="float16", **target)
    for size in (1, 50, 1):
        x = size * normal(32, 64) * 2
        assert_close(session.run(x)["y"], serve(residual(), {"x": x})[0])


def test_the_rest_stays_float16():
    layers = " ".join(f"p{at} = MatMul(h{at}, w) h{at + 1} = Tanh(p{at})" for at in range(2))
    text = f"""(float[N, 8] x) => (float[N, 8] y) {{
        big = MatMul(x, up) small = MatMul(big, down) h0 = MatMul(small, widen) {layers} y = MatMul(h2, last)
    }}"""
    weights = {"up": 1e5 * normal(8, 8), "down": 1e-5 * normal(8, 8), "widen": (8, 128), "last": (128, 8)}
    proto, used = model(text, w=normal(128, 128) / 12, **weights), {}
    for precision in ("float32", "float16"):
        session = claret.Session(proto, "opencl", precision=precision)
        assert np.isfinite(session.run(normal(2048, 8))["y"]).all()
        used[precision] = session.memory().live
    assert used["float16"] < 0.65 * used["float32"]


@on_numpy_and_opencl
def test_a_repeated_run_advances_the_state_once(device):
    text = """(float[1, 64] x, float[1, 8] total) => (float[1, 8] y, float[1, 8] next) {
        a = MatMul(x, up) y = MatMul(a, down) next = Add(total, y)
    }"""
    proto, x = model(text, up=3e4 * normal(64, 64), down=(64, 8)), normal(1, 64)
    session = claret.Session(proto, device, precision="float16", state={"total": "next"})
    session.run(x)
    assert_close(session.state()["total"], serve(proto, {"x": x, "total": np.zeros((1, 8), np.float32)})[1])


@on_every_target
def test_mixed_precision_trains_through_an_overflow(target):
    batch = 100 * normal(32, 64), np.arange(32) % 8
    mixed, plain = claret.TrainSession(residual(), precision="mixed", **target), claret.TrainSession(residual())
    for _ in range(3):
        assert mixed.step(*batch) == pytest.approx(plain.step(*batch), rel=0.01)


def masked(fill):
    text = """(float[32, 64] x) => (float[32, 32] y) {
        scores = MatMul(x, w) hidden = Add(scores, mask) y = Softmax(hidden)
    }"""
    mask = np.where(np.tri(32, dtype=bool), normal(32, 32), np.float32(fill))  # with a bias for each position
    return model(text, w=normal(64, 32) / 8, mask=mask)


@pytest.mark.parametrize("fill", [-1e4, -1e9, LOWEST, -np.inf])
@pytest.mark.parametrize("storage", ["float16", "int8"])
def test_a_mask_does_not_stop_a_small_export(storage, fill):
    small, x = claret.Session(masked(fill), "cpu").export(weights=storage), {"x": normal(32, 64)}
    assert_close(serve(small, x)[0], serve(masked(fill), x)[0], 0.02)
    stored = {numpy_helper.to_array(x).shape: x.data_type for x in onnx.load_from_string(small).graph.initializer}
    assert onnx.helper.tensor_dtype_to_np_dtype(stored[64, 32]) == storage


@pytest.mark.parametrize("fill", [-1e4, LOWEST, -np.inf])
def test_a_mask_does_not_spoil_quantization(fill):
    proto, x = masked(fill), {"x": normal(32, 64)}
    quantized = claret.quantize(proto, claret.calibrate(proto, [x], "cpu"))
    assert_close(serve(quantized.to_proto(), x)[0], serve(proto, x)[0], 0.05)


def test_large_weights_are_not_taken_for_a_mask():
    proto = model("(float[4, 64] x) => (float[4, 32] y) { y = MatMul(x, w) }", w=1e5 * normal(64, 32))
    assert len(claret.Session(proto, "cpu").export(weights="int8")) < 0.4 * proto.ByteSize()


def test_a_weight_that_would_underflow_stays_float32():
    proto = model("(float[4, 64] x) => (float[4, 64] y) { y = MatMul(x, w) }", w=1e-9 * normal(64, 64))
    x, session = {"x": normal(4, 64)}, claret.Session(proto, "cpu", precision="float16")
    assert_close(session.run(x)["y"], serve(proto, x)[0])
    assert_close(serve(session.export(weights="float16"), x)[0], serve(proto, x)[0])


@pytest.mark.parametrize(("channels", "filters", "width"), [(16, 9, 8), (16, 20, 16), (5, 20, 4), (16, 40, 16)])
def test_a_cpu_widens_narrow_windows_in_each_layout(channels, filters, width, vector_width):
    """float16 holds these small whole numbers and their sums, so the gradients must be numpy's exactly."""
    text = f"""(float[N, 2, 7, 6] x) => (float[N, {filters}, 7, 6] y) {{
        a = Conv(x, first)
        b = Conv<pads = [1, 1, 1, 1]>(a, second)
        y = Conv(b, third)
    }}"""
    vector_width(width)
    shapes = {"first": (channels, 2, 1, 1), "second": (filters, channels, 3, 3), "third": (filters, filters, 1, 1)}
    proto = model(text, **{name: np.rint(normal(*shape) / 2) for name, shape in shapes.items()})
    loss = claret.losses.Custom(lambda y, labels: y * labels, reduction="sum")
    x, labels = np.rint(normal(3, 2, 7, 6)), np.rint(normal(3, filters, 7, 6) / 2)
    want = claret.TrainSession(proto, loss, device="cpu").gradients(x, labels)
    session = claret.TrainSession(proto, loss, device="opencl", kernels="cpu", precision="mixed", loss_scale=1)
    for name, got in session.gradients(x, labels).items():
        np.testing.assert_allclose(got, want[name], atol=1e-5 * abs(want[name]).max(), err_msg=name)
