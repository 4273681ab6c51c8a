"""Each loss against its formula in scipy and numpy, and its gradient against finite differences of that formula."""

import numpy as np
import pytest
from scipy import special

import claret
from claret import losses
from tests.support.models import model, normal, on_numpy_and_opencl, serve

Y, TARGETS = normal(5, 4), normal(5, 4, seed=1)
PROBABILITIES, SHARES = special.expit(Y), special.softmax(TARGETS, 1)
INDICES, IGNORING, CLASS_WEIGHTS = np.array([0, 3, 1, 1, 2]), np.array([0, -100, 1, 3, -100]), np.array([1, 2, 0.5, 3])


def picked(log_p, labels):
    return -np.take_along_axis(log_p, np.expand_dims(labels, 1), 1)[:, 0]


def smoothed_and_weighted(y, labels):
    log_p, labels = special.log_softmax(y, 1)[labels >= 0], labels[labels >= 0]
    each = 0.8 * picked(log_p, labels) * CLASS_WEIGHTS[labels] - 0.2 * (log_p * CLASS_WEIGHTS).mean(1)
    return each.sum() / CLASS_WEIGHTS[labels].sum()


def binary(p, t, pos_weight=1):
    return -(pos_weight * t * np.log(p) + (1 - t) * np.log(1 - p))


CASES = {
    "mse": (losses.MSE(), Y, TARGETS, lambda y, t: ((y - t) ** 2).mean()),
    "mse-one-column": (losses.MSE(), Y[:, :1], TARGETS[:, 0], lambda y, t: ((y[:, 0] - t) ** 2).mean()),
    "l1-sum": (losses.L1(reduction="sum"), Y, TARGETS, lambda y, t: np.abs(y - t).sum()),
    "smooth-l1": (losses.SmoothL1(beta=0.7), Y, TARGETS, lambda y, t: special.huber(0.7, y - t).mean() / 0.7),
    "bce": (
        losses.BinaryCrossEntropy(CLASS_WEIGHTS),
        PROBABILITIES,
        SHARES,
        lambda y, t: (binary(y, t) * CLASS_WEIGHTS).mean(),
    ),
    "bce-logits": (
        losses.BCEWithLogits(pos_weight=CLASS_WEIGHTS),
        Y * (Y > 0),
        TARGETS > 0,
        lambda y, t: binary(special.expit(y), t, CLASS_WEIGHTS).mean(),
    ),
    "nll": (losses.NLL(), Y, INDICES, lambda y, t: picked(y, t).mean()),
    "ce": (losses.CrossEntropy(), Y * 30, INDICES, lambda y, t: picked(special.log_softmax(y, 1), t).mean()),
    "ce-options": (losses.CrossEntropy(CLASS_WEIGHTS, label_smoothing=0.2), Y, IGNORING, smoothed_and_weighted),
    "ce-probabilities": (losses.CrossEntropy(), Y, SHARES, lambda y, t: -(special.log_softmax(y, 1) * t).sum(1).mean()),
    "ce-per-pixel": (
        losses.CrossEntropy(),
        normal(2, 4, 3, 5),
        np.arange(30).reshape(2, 3, 5) % 4,
        lambda y, t: picked(special.log_softmax(y, 1), t).mean(),
    ),
    "ce-per-token": (
        losses.CrossEntropy(),
        normal(2, 3, 7),
        np.arange(6).reshape(2, 3),
        lambda y, t: picked(special.log_softmax(y, 2).swapaxes(1, 2), t).mean(),
    ),
}


def session_for(loss, y, device="cpu", ending="Identity"):
    """The output is a weight, so that the weight's gradient is the loss's own."""
    shape = ", ".join(map(str, y.shape))
    proto = model(f"(float x) => (float[{shape}] y) {{ s = Add(x, w)\ny = {ending}(s) }}", w=np.float32(y))
    return claret.TrainSession(proto, loss, device=device, fallback=False)


@on_numpy_and_opencl
@pytest.mark.parametrize(("loss", "y", "labels", "formula"), CASES.values(), ids=CASES)
def test_value_and_gradient(loss, y, labels, formula, device):
    session, wide = session_for(loss, y, device), y.astype(np.float64)
    nudges = 1e-6 * np.eye(y.size).reshape(-1, *y.shape)
    slopes = [(formula(wide + nudge, labels) - formula(wide - nudge, labels)) / 2e-6 for nudge in nudges]
    np.testing.assert_allclose(session.gradients(0, labels)["w"].ravel(), slopes, atol=2e-6, rtol=1e-5)
    assert session.step(0, labels) == pytest.approx(formula(wide, labels), rel=1e-5)


def test_binary_cross_entropy_is_finite_at_zero_and_one():
    session = session_for(losses.BinaryCrossEntropy(), np.float32([[0, 1, 0, 1]]))
    assert session.step(0, [[0, 1, 1, 0]]) == 50


def test_cross_entropy_looks_behind_a_final_softmax():
    plain, ending = (session_for(losses.CrossEntropy(), Y, ending=op) for op in ("Identity", "Softmax"))
    assert ending.step(0, INDICES) == pytest.approx(plain.step(0, INDICES))


@pytest.mark.parametrize(
    ("loss", "labels", "message"),
    [
        (losses.CrossEntropy(), [0, 1, 2, 3, 4], "from 0 to 3, but one is 4"),
        (losses.CrossEntropy(), [0, 1, -1, 3, 0], "but one is -1"),
        (losses.CrossEntropy(), [0, 1, 1.5, 3, 0], r"but one is 1\.5"),
        (losses.CrossEntropy(), [0, 1, 2**40, 3, 0], "cannot hold its value"),
        (losses.CrossEntropy(), [0, 1], r"indices of shape \[5\].* have the shape \[2\]"),
        (losses.CrossEntropy(), ["cat"] * 5, "array of numbers"),
        (losses.CrossEntropy(), [], "at least one label"),
        (losses.CrossEntropy([1, 2]), INDICES, "each of 4 classes"),
        (losses.MSE(), [1, 2, 3, 4], r"\[5, 4\], but have \[4\]"),
        (losses.BinaryCrossEntropy(), SHARES, "use BCEWithLogits"),
    ],
)
def test_bad_labels_are_named(loss, labels, message):
    with pytest.raises(claret.InputError, match=message):
        session_for(loss, Y).step(0, labels)


@pytest.mark.parametrize("options", [{"reduction": "none"}, {"label_smoothing": 2}])
def test_bad_options_are_named(options):
    with pytest.raises(claret.InputError, match=next(iter(options))):
        losses.CrossEntropy(**options)


CHANNELS_LAST = "t = Transpose<perm = [0, 2, 3, 1]>(s)"
CHANNELS_FIRST = "Transpose<perm = [0, 3, 1, 2]>"
# Each is the end of a model, from the logits s to the output y, and the axis of y that holds the classes.
ENDINGS = {
    "opset-11": (f"{CHANNELS_LAST} p = Softmax(t) y = {CHANNELS_FIRST}(p)", 1),
    "as-many-rows-as-classes": (f"{CHANNELS_LAST} y = Softmax(t)", 3),
    "flattened": (f"{CHANNELS_LAST} f = Flatten<axis = 3>(t) p = Softmax(f) n = Shape(t) y = Reshape(p, n)", 3),
    "exp-of-log": (f"{CHANNELS_LAST} l = LogSoftmax(t) b = {CHANNELS_FIRST}(l) y = Exp(b)", 1),
    "spelled-out": ("e = Exp(s) total = ReduceSum(e, ones) y = Div(e, total)", 1),
    "cast": ("p = Softmax<axis = 1>(s) d = Cast<to = 11>(p) y = Cast<to = 1>(d)", 1),
    "one-row": ("p = Softmax<axis = 1>(s) y = Gather<axis = 2>(p, one)", 1),
    "nearest": ("p = Softmax<axis = 1>(s) y = Resize(p, , scales)", 1),
    "bilinear": ('p = Softmax<axis = 1>(s) y = Resize<mode = "linear">(p, , scales)', 1),
    "mean": ("p = Softmax<axis = 1>(s) y = ReduceMean<axes = [2, 3], keepdims = 0>(p)", 1),
    "pooled": ("p = Softmax<axis = 1>(s) y = AveragePool<kernel_shape = [2, 2]>(p)", 1),
    "clipped": ("p = Softmax<axis = 1>(s) y = Clip(p, tiny)", 1),
    "ensemble": ("p = Softmax<axis = 1>(s) n = Neg(s) q = Softmax<axis = 1>(n) b = Add(p, q) y = Div(b, two)", 1),
}


def ending_in(text):
    stored = {"ones": [1], "one": 1, "scales": np.float32([1, 1, 2, 2]), "tiny": np.float32(1e-7), "two": np.float32(2)}
    used = {name: value for name, value in stored.items() if f" {name})" in text}
    return model(f"(float[2, 4, 4, 3] x) => (float[] y) {{ s = Add(x, w) {text} }}", w=(4, 1, 1), **used)


@on_numpy_and_opencl
@pytest.mark.parametrize(("text", "axis"), ENDINGS.values(), ids=ENDINGS)
def test_a_softmax_is_not_applied_twice(text, axis, device):
    proto, x = ending_in(text), 2 * normal(2, 4, 4, 3)
    probabilities = np.moveaxis(serve(proto, {"x": x})[0], axis, 1)
    labels = probabilities.argmin(1)
    loss = claret.TrainSession(proto, losses.CrossEntropy(), device=device, trainable=["w"]).step(x, labels)
    assert loss == pytest.approx(picked(np.log(probabilities), labels).mean(), rel=1e-4)


def test_a_transposed_softmax_keeps_what_underflows():
    proto, x = ending_in(ENDINGS["opset-11"][0]), 300 * normal(2, 4, 4, 3)
    session = claret.TrainSession(proto, losses.CrossEntropy(), device="cpu", trainable=["w"])
    want = picked(special.log_softmax(x + session.weights()["w"], 1), x.argmin(1)).mean()
    assert session.step(x, x.argmin(1)) == pytest.approx(want, rel=1e-5)


@pytest.mark.parametrize("text", ["y = Softmax<axis = 2>(s)", "p = Softmax<axis = 1>(s) y = Mul(p, x)"])
def test_other_uses_of_a_softmax_give_logits(text):
    proto, x = ending_in(text), normal(2, 4, 4, 3)
    want = picked(special.log_softmax(serve(proto, {"x": x})[0], 1), x.argmin(1)).mean()
    session = claret.TrainSession(proto, losses.CrossEntropy(), device="cpu", trainable=["w"])
    assert session.step(x, x.argmin(1)) == pytest.approx(want, rel=1e-5)


def test_a_sigmoid_is_not_applied_twice():
    session = session_for(losses.BCEWithLogits(), Y, ending="Sigmoid")
    assert session.step(0, SHARES) == pytest.approx(binary(PROBABILITIES, SHARES).mean(), rel=1e-5)
