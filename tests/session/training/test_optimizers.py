"""Each optimizer against the algorithm in PyTorch's documentation, written out in float64."""

import numpy as np
import pytest

import claret
from claret import optim
from tests.support.models import model, normal, on_every_target


def sgd(w, g, memory, step, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False, maximize=False):
    g = (-g if maximize else g) + weight_decay * w
    if momentum:
        memory["b"] = g if step == 1 else momentum * memory["b"] + (1 - dampening) * g
        g = g + momentum * memory["b"] if nesterov else memory["b"]
    return w - lr * g


def adam(w, g, memory, step, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False):
    g = g + weight_decay * w
    memory["m"] = betas[0] * memory.get("m", 0) + (1 - betas[0]) * g
    memory["v"] = betas[1] * memory.get("v", 0) + (1 - betas[1]) * g * g
    memory["peak"] = np.maximum(memory.get("peak", 0), memory["v"])
    spread = np.sqrt(memory["peak" if amsgrad else "v"] / (1 - betas[1] ** step)) + eps
    return w - lr * memory["m"] / (1 - betas[0] ** step) / spread


def adamw(w, g, memory, step, lr, weight_decay=0.01):
    return adam(w * (1 - lr * weight_decay), g, memory, step, lr)


@on_every_target
@pytest.mark.parametrize(
    ("kind", "reference", "options"),
    [
        (optim.SGD, sgd, {"maximize": True}),
        (optim.SGD, sgd, {"momentum": 0.9, "dampening": 0.3}),
        (optim.SGD, sgd, {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
        (optim.Adam, adam, {}),
        (optim.Adam, adam, {"betas": (0.0, 0.5), "eps": 1e-2, "weight_decay": 0.1, "amsgrad": True}),
        (optim.AdamW, adamw, {}),
    ],
)
def test_follows_the_published_algorithm(kind, reference, options, target):
    proto = model(
        "(float[3, 7] x) => (float[3, 7] y) { a = Mul(x, w)\ny = Mul(a, gain) }", w=(3, 7), gain=np.float32(1.5)
    )
    session = claret.TrainSession(proto, claret.losses.MSE(), kind(lr=0.05, **options), ["*"], **target)
    weights = {name: weight.astype(np.float64) for name, weight in session.weights().items()}
    memories = {name: {} for name in weights}
    for step in range(1, 7):
        session.optimizer.lr = lr = 0.05 / step
        x, labels = normal(3, 7, seed=step), normal(3, 7, seed=9)
        session.step(x, labels)
        by_output = 2 * (x * weights["w"] * weights["gain"] - labels) / x.size
        slopes = {"w": by_output * x * weights["gain"], "gain": (by_output * x * weights["w"]).sum()}
        weights = {
            name: reference(weights[name], slopes[name], memories[name], step, lr, **options) for name in weights
        }
    for name, got in session.weights().items():
        np.testing.assert_allclose(got, weights[name], atol=2e-6)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {"lr": -1}),
        (optim.SGD, {"nesterov": True}),
        (optim.Adam, {"lr": np.nan}),
        (optim.Adam, {"betas": (0.9, 1)}),
    ],
)
def test_bad_settings_are_named(kind, options):
    with pytest.raises(claret.InputError, match=next(iter(options))):
        kind(**options)
