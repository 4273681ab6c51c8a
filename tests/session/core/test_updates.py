"""What an update does, and what `fit` leaves behind. The oracles are the formulas in numpy, and one large batch."""

import os
import signal
from dataclasses import replace

import numpy as np
import pytest

import claret
from claret import callbacks, losses, metrics, optim
from claret.runtime.execution.state import StateStore
from claret.runtime.model.extras import Extras
from claret.session.core.core import SessionCore
from claret.session.training.fit.loop import Means
from tests.support.models import assert_weights_equal, mlp, model, normal, on_numpy_and_opencl

X, LABELS = normal(20, 5), np.arange(20) % 3


def session_of(device="cpu", optimizer=None, **options):
    return claret.TrainSession(mlp(), optimizer=optimizer or optim.SGD(0.1), device=device, **options)


def assert_close(first, second):
    for name, weight in first.weights().items():
        np.testing.assert_allclose(second.weights()[name], weight, atol=1e-6, err_msg=name)


def adam(weight, gradients, lr=0.01):
    mean = square = 0
    for step, gradient in enumerate(gradients, 1):
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        weight = weight - lr * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    return weight


@on_numpy_and_opencl
@pytest.mark.parametrize("saved_after", [None, 2, 4])
def test_adam_counts_the_steps_of_each_weight(device, saved_after):
    session, shapes = session_of(device, optim.Adam(0.01)), {"fc1.bias": 7, "fc2.bias": 3}
    before, seen = session.weights(), {name: [] for name in shapes}
    turns = [["fc1.bias"], ["fc1.bias"], ["fc2.bias"], shapes, ["fc1.bias"], ["fc1.bias"], shapes, ["fc2.bias"]]
    for at, names in enumerate(turns):
        session = claret.TrainSession.load(session.save(), device) if at == saved_after else session
        session.apply_gradients(gradients := {name: normal(shapes[name], seed=at) for name in names})
        for name, gradient in gradients.items():
            seen[name].append(gradient)
    for name in shapes:
        np.testing.assert_allclose(session.weights()[name], adam(before[name], seen[name]), atol=1e-6)


@on_numpy_and_opencl
@pytest.mark.parametrize(
    "loss", [losses.CrossEntropy(), losses.CrossEntropy(reduction="sum"), losses.CrossEntropy(weight=[1, 5, 0.2])]
)
def test_accumulated_batches_of_any_size_equal_one_batch(device, loss):
    labels = np.where(np.arange(20) % 4 == 1, -100, LABELS)
    whole, parts = session_of(device, loss=loss), session_of(device, loss=loss, accumulate=4)
    for _ in range(2):
        whole.step(X, labels)
        for rows in np.split(np.arange(20), [1, 2, 9]):  # the second has only an ignored label
            parts.step(X[rows], labels[rows])
    assert_close(whole, parts)


@pytest.mark.parametrize("sized", [True, False])
def test_an_epochs_last_batches_make_an_update_too(sized):
    class Batches:
        def __iter__(self):
            return ((X[at : at + 4], LABELS[at : at + 4]) for at in range(0, 20, 4))

    whole, parts = session_of(), session_of(accumulate=3)
    whole.fit(X, LABELS, 2, 12, shuffle=False)
    parts.fit(list(Batches()) if sized else Batches(), epochs=2)
    assert_close(whole, parts)


def test_a_checkpoint_between_accumulated_batches_keeps_their_weights():
    whole, parts = session_of(), session_of(accumulate=2)
    whole.step(X, LABELS)
    parts.step(X[:3], LABELS[:3])
    parts = claret.TrainSession.load(parts.save(), "cpu")
    parts.step(X[3:], LABELS[3:])
    assert_close(whole, parts)


def test_an_older_checkpoint_between_accumulated_batches_counts_them_alike():
    whole, parts = session_of(), session_of(accumulate=3)
    whole.step(X[:12], LABELS[:12])
    for at in 0, 4:
        parts.step(X[at : at + 4], LABELS[at : at + 4])
    saved = claret.load(parts.save())
    state = saved.extras.training
    older = replace(state, tensors={name: x for name, x in state.tensors.items() if "accumulated_" not in name})
    assert len(older.tensors) == len(state.tensors) - 2
    parts = claret.TrainSession.load(claret.Model(saved.skeleton, saved.payloads, extras=Extras(older)), "cpu")
    parts.step(X[8:12], LABELS[8:12])
    assert_close(whole, parts)


@on_numpy_and_opencl
def test_a_batch_with_only_ignored_labels_has_no_loss_and_no_gradient(device):
    session, ignored = session_of(device), np.full(20, -100)
    before = session.weights()
    assert session.step(X, ignored) == 0
    assert_weights_equal(session.weights(), before)
    mixed = session.evaluate(np.concatenate([X, X]), np.concatenate([ignored, LABELS]), batch_size=20)
    assert mixed == pytest.approx(session.evaluate(X, LABELS))


def test_a_schedule_gives_the_rate_back():
    class Saver(callbacks.Callback):
        def on_step_end(self, progress):
            self.saved = progress.session.save()

    session, saver = session_of(), Saver()
    session.fit(X, LABELS, 3, callbacks=[callbacks.StepLR(1, 0.001), saver])
    assert session.optimizer.lr == claret.TrainSession.load(saver.saved, "cpu").optimizer.lr == 0.1
    with pytest.raises(claret.InputError):
        session.fit([(X, LABELS), (X, LABELS + 9)], callbacks=[callbacks.StepLR(1, 0.001, unit="step")])
    assert session.optimizer.lr == 0.1


@pytest.mark.parametrize(("kind", "method"), [(StateStore, "assign"), (Means, "measure"), (SessionCore, "replay")])
@pytest.mark.parametrize("call", [7, 8, 9])
def test_ctrl_c_anywhere_in_fit_resumes_to_the_same_bits(monkeypatch, kind, method, call):
    whole, cut = (session_of(optimizer=optim.Adam(0.01), accumulate=2) for _ in range(2))
    expected, original, calls = whole.fit(X, LABELS, 4, 4), getattr(kind, method), iter(range(1000))

    def interrupted(*arguments, **keywords):
        result = original(*arguments, **keywords)
        if next(calls) == call:
            os.kill(os.getpid(), signal.SIGINT)
        return result

    monkeypatch.setattr(kind, method, interrupted)
    with pytest.raises(KeyboardInterrupt):
        cut.fit(X, LABELS, 4, 4)
    resumed = claret.TrainSession.load(cut.save(), "cpu")
    assert resumed.fit(X, LABELS, 4, 4) == expected
    assert_weights_equal(resumed.weights(), whole.weights())


def test_nan_in_the_validation_data_loses_no_checkpoint_and_stops_nothing(tmp_path):
    session, spoiled = session_of(), np.where(np.arange(20)[:, None] == 3, np.nan, X)
    watchers = [callbacks.Checkpoint(tmp_path / "best.claret", keep_best=True), callbacks.EarlyStopping(patience=1)]
    with pytest.warns(UserWarning, match="val_loss is NaN"):
        history = session.fit(X, LABELS, 3, validation=(spoiled, LABELS), callbacks=watchers)
    assert len(history["loss"]) == 3
    assert_weights_equal(claret.Session(tmp_path / "best.claret", "cpu").weights(), session.weights())


@pytest.mark.parametrize("metric", [metrics.Accuracy(), metrics.TopKAccuracy(2)])
def test_scores_with_a_nan_are_a_wrong_answer(metric):
    assert metric.measure(np.float32([[np.nan, np.nan, np.nan], [3, 2, 1]]), np.array([0, 0])) == (1, 2)


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
@pytest.mark.parametrize("clip_norm", [None, 1e9])
def test_an_embedding_is_updated_without_a_gradient_of_its_size(kernels, clip_norm):
    table = normal(4099, 67)
    lookup = model("(int64[N, 3] ids) => (float[N, 3, 67] y) { y = Gather(table, ids) }", table=table)
    options = {"device": "opencl", "kernels": kernels, "clip_norm": clip_norm}
    with claret.TrainSession(lookup, losses.MSE(), optim.SGD(50, momentum=0.5), **options) as session:
        expected, velocity = table.astype(np.float64), 0
        for ids in [[0, 7, 7], [4098, -1, 0]], [[5, 7, -4099], [9, 9, 9], [1, 2, 3]]:
            targets, gradient = normal(len(ids), 3, 67), np.zeros_like(expected)
            np.add.at(gradient, np.array(ids), 2 * (expected[ids] - targets) / targets.size)
            velocity = 0.5 * velocity + gradient
            expected -= 50 * velocity
            session.step(np.array(ids), targets)
        assert (session.memory().peak < 2.5 * table.nbytes) == (clip_norm is None)
        np.testing.assert_allclose(session.weights()["table"], expected, atol=1e-5)
