"""Losses and optimizers that users write in nn."""

import numpy as np
import pytest
from scipy import ndimage, special

import claret
from claret import losses, nn, optim
from tests.support.models import mlp, model, normal, serve


def count_plans(timeline):
    return sum(span.name == "plan and compile" for span in timeline.spans)


def tokens(width):
    return model(f"(float[N, T, 4] x) => (float[N, T, {width}] y) {{ y = MatMul(x, w) }}", w=(4, width))


def log_likelihood(y, labels):
    return np.take_along_axis(special.log_softmax(y, -1), labels[..., None], -1)[..., 0]


FUNCTIONS = {
    "repaired-labels": (1, lambda y, t: (y - t) ** 2, lambda y, t: ((y[..., 0] - t) ** 2).mean()),
    "by-size": (1, lambda y, t: nn.sum(abs(y[..., 0] - t)) / y.shape[1], lambda y, t: abs(y[..., 0] - t).mean(1).sum()),
    "shifted": (
        3,
        lambda y, t: losses.CrossEntropy()(y[:, :-1], t[:, 1:]),
        lambda y, t: -log_likelihood(y[:, :-1], t[:, 1:]).mean(),
    ),
    "by-position": (
        3,
        lambda y, t: nn.gather(nn.log_softmax(y), 2, t[..., None])[..., 0] * nn.arange(y.shape[1]),
        lambda y, t: (log_likelihood(y, t) * np.arange(t.shape[1])).mean(),
    ),
}


@pytest.mark.parametrize(("width", "function", "want"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_custom_loss_is_planned_once_for_all_sizes(width, function, want):
    session = claret.TrainSession(tokens(width), losses.Custom(function), optim.SGD(0), device="cpu")
    with session.trace() as timeline:
        for shape in (2, 5), (3, 9), (4, 17), (2, 6):
            x, labels = normal(*shape, 4), np.random.default_rng(0).integers(3, size=shape)
            assert session.step(x, labels) == pytest.approx(want(serve(tokens(width), {"x": x})[0], labels), 1e-5)
    assert count_plans(timeline) == 1


def test_a_loss_resizes_logits_to_the_mask():
    proto = model("(float[N, 2, H, W] x) => (float[N, 3, H, W] y) { y = Conv(x, w) }", w=(3, 2, 1, 1))
    loss = losses.Custom(lambda y, mask: losses.CrossEntropy(ignore_index=255)(nn.resize(y, mask.shape[1:]), mask))
    session = claret.TrainSession(proto, loss, optim.SGD(0), device="cpu")
    with session.trace() as timeline:
        for height, width in (4, 5), (6, 7):
            x, mask = normal(2, 2, height, width), np.random.default_rng(0).integers(3, size=(2, 2 * height, 2 * width))
            logits = ndimage.zoom(serve(proto, {"x": x})[0], (1, 1, 2, 2), order=1, mode="nearest", grid_mode=True)
            assert session.step(x, mask) == pytest.approx(
                -log_likelihood(np.moveaxis(logits, 1, -1), mask).mean(), 1e-5
            )
    assert count_plans(timeline) == 1


def test_a_loss_reads_all_outputs_and_inputs():
    proto = model(
        "(float[N, 4] x) => (float[N, 4] a, float[N, 4] b) { a = MatMul(x, v)  b = MatMul(x, w) }", v=(4, 4), w=(4, 4)
    )
    loss = losses.Custom(lambda a, *, outputs, inputs: (a * outputs["b"] - inputs["x"]) ** 2)
    session, x = claret.TrainSession(proto, loss, device="cpu"), normal(6, 4)
    a, b = serve(proto, {"x": x})
    np.testing.assert_allclose(session.gradients(x)["w"], x.T @ (2 * (a * b - x) * a) / x.size, 1e-4, 1e-6)


def test_preferences_take_several_arrays_of_labels():
    def dpo(logits, labels):
        likelihoods = nn.sum(nn.gather(nn.log_softmax(logits), 2, labels["tokens"][..., None]), (1, 2))
        ratios, half = likelihoods - labels["reference"], logits.shape[0] // 2
        return nn.softplus(-0.1 * (ratios[:half] - ratios[half:]))

    session = claret.TrainSession(tokens(3), losses.Custom(dpo, labels=["tokens", "reference"]), device="cpu")
    x, labels = normal(4, 5, 4), {"tokens": np.arange(20).reshape(4, 5) % 3, "reference": normal(4)}
    ratios = log_likelihood(serve(tokens(3), {"x": x})[0], labels["tokens"]).sum(1) - labels["reference"]
    want = -special.log_expit(0.1 * (ratios[:2] - ratios[2:])).mean()
    assert session.step(x, labels) == pytest.approx(want, 1e-5)
    assert session.evaluate(x, labels)["loss"] < want


def test_a_subclass_gives_its_terms_and_checks_its_labels():
    class Hinge(losses.Loss):
        def terms(self, output, labels):
            losses.reject(abs(labels) > 1, labels, "labels must be -1, 0 or 1")
            return losses.Terms(nn.sum(nn.relu(1 - output * labels) * (labels != 0)), nn.sum(labels != 0))

    session, x, labels = (
        claret.TrainSession(mlp(), Hinge(), device="cpu"),
        normal(8, 5),
        np.arange(24).reshape(8, 3) % 3 - 1,
    )
    want = np.maximum(1 - serve(mlp(), {"x": x})[0] * labels, 0)[labels != 0].mean()
    assert session.evaluate(x, labels, batch_size=3)["loss"] == pytest.approx(want, 1e-5)
    with pytest.raises(claret.InputError, match="must be -1, 0 or 1, but one is -2"):
        session.step(x, 2 * labels)


def test_an_update_has_all_of_nn():
    class Cautious(optim.Optimizer):
        lr = 0.5

        def update(self, weight, gradient, moments, settings, step):
            change = gradient @ nn.tanh(weight.T @ weight) if weight.ndim == 2 else gradient
            return weight - change * (nn.sign(gradient) == nn.sign(weight)), {}

    session, x, labels = claret.TrainSession(mlp(), optimizer=Cautious(), device="cpu"), normal(8, 5), np.arange(8) % 3
    weight, gradient = session.weights()["fc1.weight"], session.gradients(x, labels)["fc1.weight"]
    session.step(x, labels)
    want = weight - gradient @ np.tanh(weight.T @ weight) * (np.sign(gradient) == np.sign(weight))
    np.testing.assert_allclose(session.weights()["fc1.weight"], want, atol=1e-6)
