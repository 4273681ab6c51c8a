"""Accumulation, clipping, hooks, composed losses, schedules, callbacks and sources of data."""

import itertools

import numpy as np
import pytest
from scipy import special

import claret
from claret import callbacks, losses, metrics, nn, optim
from tests.support.models import assert_weights_equal, cnn, mlp, model, normal, on_numpy_and_opencl, serve

X = normal(24, 5)
LABELS = X[:, :3].argmax(1)


def trainer(device="cpu", loss=None, optimizer=None, network=None, **options):
    return claret.TrainSession(network or mlp(), loss, optimizer or optim.SGD(0.1, 0.9), device=device, **options)


def assert_close(first, second):
    for name, weight in first.weights().items():
        np.testing.assert_allclose(weight, second.weights()[name], atol=2e-6, err_msg=name)


@on_numpy_and_opencl
def test_accumulation_equals_one_large_batch(device):
    small, large = trainer(device, accumulate=3), trainer(device)
    for _ in range(2):
        for at in range(3):
            assert_close(small, large)
            small.step(X[at::3], LABELS[at::3])
        large.step(X, LABELS)
    assert_close(small, large)


@on_numpy_and_opencl
def test_clipping_bounds_the_global_norm_and_apply_gradients_is_a_step(device):
    stepped, applied = (trainer(device, optimizer=optim.SGD(1), clip_norm=0.01) for _ in range(2))
    before, gradients = stepped.weights(), applied.gradients(X, LABELS)
    norm = np.sqrt(sum((x**2).sum() for x in gradients.values()))
    stepped.step(X, LABELS)
    applied.apply_gradients(gradients)
    assert_close(stepped, applied)
    for name, weight in stepped.weights().items():
        np.testing.assert_allclose(before[name] - weight, gradients[name] * 0.01 / norm, atol=1e-7)
    with pytest.raises(claret.NonFiniteError, match=r"fc2\.bias"):
        applied.apply_gradients(gradients | {"fc2.bias": [0, np.nan, 0]})
    assert_close(stepped, applied)


def test_input_gradients_match_differences_of_onnxruntime():
    def loss(x):
        return -special.log_softmax(serve(mlp(), {"x": x})[0].astype(float), 1)[range(24), LABELS].mean()

    direction = normal(24, 5, seed=3)
    slope = (loss(X + 1e-2 * direction) - loss(X - 1e-2 * direction)) / 2e-2
    assert (trainer().input_gradients(X, LABELS)["x"] * direction).sum() == pytest.approx(slope, rel=5e-3)


@on_numpy_and_opencl
def test_hooks_run_in_order_replace_the_gradient_and_can_be_removed(device):
    session, seen = trainer(device, fallback=False), []
    plain = session.gradients(X, LABELS)
    handles = [
        session.register_hook("a", lambda g: 2 * g),
        session.register_hook("y", seen.append),
        session.register_hook("fc2.bias", lambda g: g + 1),
        session.register_hook("fc2.bias", lambda g: g * 3),
    ]
    hooked = session.gradients(X, LABELS)
    np.testing.assert_allclose(
        seen, [(special.softmax(serve(mlp(), {"x": X})[0], 1) - np.eye(3)[LABELS]) / 24], atol=1e-6
    )
    np.testing.assert_allclose(hooked["fc1.weight"], 2 * plain["fc1.weight"], atol=1e-6)
    np.testing.assert_allclose(hooked["fc2.bias"], (plain["fc2.bias"] + 1) * 3, atol=1e-6)
    for handle in handles:
        handle.remove()
    with session.trace() as timeline:
        assert_weights_equal(session.gradients(X, LABELS), plain)
    assert "host_call" not in {span.name for span in timeline.spans}


def test_a_hook_is_called_in_a_frozen_part_and_its_failure_changes_nothing():
    session, seen = trainer("opencl", frozen=["fc1.*"]), []
    session.register_hook("h", seen.append)
    session.step(X, LABELS)
    assert [x.shape for x in seen] == [(24, 7)]
    before = session.weights()
    session.register_hook("fc2.weight", lambda g: g[0])
    with pytest.raises(claret.InputError, match="must give the shape"):
        session.step(X, LABELS)
    assert_weights_equal(session.weights(), before)


def test_a_weighted_sum_over_two_outputs():
    proto = model(
        "(float[N, 5] x) => (float[N, 3] a, float[N, 5] b) { a = MatMul(x, v)  b = Mul(x, w) }", v=(5, 3), w=(5,)
    )
    session = trainer(
        network=proto, loss=losses.WeightedSum({"a": losses.CrossEntropy(), "b": losses.MSE()}, {"b": 0.25})
    )
    a, b = serve(proto, {"x": X})
    want = -special.log_softmax(a, 1)[range(24), LABELS].mean() + 0.25 * ((b - X) ** 2).mean()
    assert session.step(X, {"a": LABELS, "b": X}) == pytest.approx(want, rel=1e-5)
    with pytest.raises(claret.InputError, match="'b' are missing"):
        session.step(X, {"a": LABELS})


@on_numpy_and_opencl
def test_a_custom_loss_and_a_model_that_is_its_own_loss(device):
    custom = trainer(device, losses.Custom(lambda y, t: -nn.sum(nn.log_softmax(y) * nn.one_hot(t, 3), 1)))
    plain = trainer(device)
    assert custom.step(X, LABELS) == pytest.approx(plain.step(X, LABELS), rel=1e-5)
    assert_close(custom, plain)
    proto = model(
        "(float[N, 5] x, float[N, 5] t) => (float[N, 5] e) { y = Mul(x, w)  d = Sub(y, t)  e = Mul(d, d) }", w=(5,)
    )
    session = trainer(device, losses.ModelOutput(), network=proto)
    assert session.fit({"x": X, "t": 2 * X}, epochs=30, batch_size=8)["loss"][-1] < 1e-3
    with pytest.raises(claret.InputError, match="broadcast"):
        trainer(loss=losses.Custom(lambda y, t: nn.mean(y, 1, True) * nn.unsqueeze(t, 0))).step(X, X[:, 0])


def test_every_kind_of_data_trains_alike(tmp_path):
    np.save(tmp_path / "x.npy", X)
    pairs = [(X[at : at + 10], LABELS[at : at + 10]) for at in (0, 10, 20)]
    sources = [
        (np.load(tmp_path / "x.npy", "r"), LABELS),
        (pairs,),
        ([[*x] for x in pairs],),
        ([{"x": x, "labels": t} for x, t in pairs],),
    ]
    want = trainer().fit(X, LABELS, 2, 10, (X, LABELS), shuffle=False)
    for source in sources:
        assert trainer().fit(*source, epochs=2, batch_size=10, validation=pairs, shuffle=False) == want
    with pytest.raises(claret.InputError, match="only one epoch"):
        trainer().fit(iter(pairs), epochs=2)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (callbacks.StepLR(2, 0.5), [1, 1, 1, 1, 0.5, 0.5]),
        (callbacks.MultiplicativeLR(0.5), [1, 1, 0.5, 0.5, 0.25, 0.25]),
        (callbacks.CosineLR(warmup_steps=2), [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
        (callbacks.LambdaLR(lambda step: 1 / (1 + step), "step"), [1, 1 / 2, 1 / 3, 1 / 4, 1 / 5, 1 / 6]),
    ],
)
def test_schedules(schedule, rates):
    scheduled, by_hand = trainer(), trainer()
    scheduled.fit(X, LABELS, 3, 12, callbacks=[schedule], shuffle=False)
    for rate, rows in zip(rates, itertools.cycle([slice(12), slice(12, 24)])):
        by_hand.optimizer.lr = 0.1 * rate
        by_hand.step(X[rows], LABELS[rows])
    assert_close(scheduled, by_hand)


def test_early_stopping_monitors_and_the_history(tmp_path, capsys):
    stopper, loss, accuracy = (
        callbacks.EarlyStopping(patience=2, restore_best=True),
        callbacks.LossMonitor(),
        callbacks.AccuracyMonitor(X, LABELS),
    )
    session, wrong = trainer(), (X, (LABELS + 1) % 3)
    history = session.fit(X, LABELS, 50, validation=wrong, callbacks=[stopper, loss, accuracy, callbacks.TimeMonitor()])
    assert len(history["loss"]) == stopper.best_epoch + 2 == len(accuracy.accuracies)
    assert session.evaluate(*wrong)["loss"] == min(history["val_loss"])
    assert loss.losses == pytest.approx(history["loss"])
    assert "ms for each step" in capsys.readouterr().out
    history.to_csv(tmp_path / "history.csv")
    assert (
        np.genfromtxt(tmp_path / "history.csv", delimiter=",", names=True)["val_loss"].tolist() == history["val_loss"]
    )
    assert history.plot(tmp_path / "history.png").axes[0].lines[1].get_ydata().tolist() == history["val_loss"]


def test_top_k_and_custom_metrics():
    logits = serve(mlp(), {"x": X})[0]
    found = trainer().evaluate(X, LABELS, [metrics.TopKAccuracy(2), metrics.Custom(lambda y, _: y.max(1), "peak")], 10)
    assert found["top2_accuracy"] == (logits.argmin(1) != LABELS).mean()
    assert found["peak"] == pytest.approx(logits.max(1).mean())


IMAGES = normal(6, 2, 6, 5), [0, 1, 2] * 2


@pytest.mark.parametrize("target", [{"device": "cpu"}, {"kernels": "cpu"}, {"kernels": "gpu"}], ids=str)
def test_mixed_precision_has_the_gradients_of_float32(target):
    want, got = (
        claret.TrainSession(cnn(), device="cpu").gradients(*IMAGES),
        claret.TrainSession(cnn(), precision="mixed", **target).gradients(*IMAGES),
    )
    errors = [np.abs(got[name] - x).max() / np.abs(x).max() for name, x in want.items()]
    assert 1e-6 < max(errors) < 1e-2


@on_numpy_and_opencl
def test_the_loss_scale_halves_on_overflow_and_doubles_after_1000_clean_steps(device):
    session = trainer(device, losses.MSE(), optim.SGD(1e-6), precision="mixed")
    before = session.weights()
    assert np.isfinite(session.step(X, np.full((24, 3), 200)))
    assert (session.loss_scale, session.skipped_steps) == (2**15, 1)
    assert_weights_equal(session.weights(), before)
    for _ in range(1000):
        assert session.loss_scale == 2**15
        session.step(X, np.zeros((24, 3)))
    assert (session.loss_scale, session.skipped_steps) == (2**16, 1)


def test_mixed_precision_saves_40_percent_of_the_activations_memory():
    x = nn.Input("x", (None, 1, 12, 12))
    blocks = [layer for _ in range(3) for layer in (nn.Conv2d(16, 3, padding=1), nn.BatchNorm(), nn.relu)]
    network, memory = nn.build(x, nn.Sequential(*blocks, nn.global_avg_pool, nn.Dense(3))(x)), {}
    for precision in "float32", "mixed":
        with claret.TrainSession(network, device="opencl", precision=precision) as session:
            session.step(normal(256, 1, 12, 12), np.arange(256) % 3)
            memory[precision] = session.memory().peak
    assert memory["mixed"] < 0.6 * memory["float32"]


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm()], ids=["dropout", "batch-norm"])
def test_input_gradients_are_those_of_the_served_model(layer):
    x = nn.Input("x", (None, 5))
    network = nn.build(x, nn.Sequential(nn.Dense(8), layer, nn.tanh, nn.Dense(1))(x))
    session = claret.TrainSession(network, losses.ModelOutput(reduction="sum"), device="cpu")
    above, below = (serve(session.export(), {"x": X + step})[0] for step in (0.01, -0.01))
    np.testing.assert_allclose(session.input_gradients(X)["x"].sum(1), (above - below)[:, 0] / 0.02, atol=1e-3)
