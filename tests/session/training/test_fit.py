import numpy as np
import pytest
from scipy import special

import claret
from claret import callbacks, metrics, optim
from tests.support.models import mlp, normal, on_numpy_and_opencl, serve

X = normal(150, 5)
LABELS = X[:, :3].argmax(1)


@on_numpy_and_opencl
def test_fit_learns_and_reports_each_epoch(device):
    session = claret.TrainSession(mlp(), optimizer=optim.Adam(0.03), device=device)
    history = session.fit(
        {"x": X[:110]}, LABELS[:110], 12, validation=({"x": X[110:]}, LABELS[110:]), metrics=[metrics.Accuracy()]
    )
    assert {name: len(values) for name, values in history.items()} == dict.fromkeys(
        ["loss", "accuracy", "val_loss", "val_accuracy"], 12
    )
    assert history["loss"][-1] < history["loss"][0] / 3
    assert (
        history["val_accuracy"][-1]
        == (serve(session.export(), {"x": X[110:]})[0].argmax(1) == LABELS[110:]).mean()
        > 0.8
    )


def test_a_short_last_batch_and_ignored_labels_weigh_what_they_hold():
    session, labels = claret.TrainSession(mlp(), optimizer=optim.SGD(0), device="cpu"), LABELS.copy()
    labels[:20] = -100
    logits = serve(mlp(), {"x": X})[0][20:]
    want = {
        "loss": -special.log_softmax(logits, 1)[range(130), labels[20:]].mean(),
        "accuracy": (logits.argmax(1) == labels[20:]).mean(),
    }
    assert session.evaluate(X, labels, [metrics.Accuracy()], batch_size=16) == pytest.approx(want, rel=1e-5)
    history = session.fit(X, labels, 1, 64, metrics=[metrics.Accuracy()])
    assert {name: values[0] for name, values in history.items()} == pytest.approx(want, rel=1e-5)


def test_callbacks_hear_every_event_and_can_stop_the_run():
    heard = []

    class Listener(callbacks.Callback):
        def on_step_end(self, progress):
            heard.append((progress.epoch, progress.step))
            progress.stop = progress.epoch == 2

        def on_train_end(self, progress):
            heard.append("end")

    history = claret.TrainSession(mlp(), device="cpu").fit(X, LABELS, 5, 100, callbacks=[Listener()])
    assert heard == [(1, 1), (1, 2), (2, 1), "end"]
    assert len(history["loss"]) == 2


@pytest.mark.parametrize(
    ("metric", "output", "labels", "expected"),
    [
        (metrics.Accuracy(), [[0.1, 0.9], [0.8, 0.2]], [[0, 1], [0, 1]], (1, 2)),
        (metrics.Accuracy(), [[0.6], [0.4], [0.7]], [1, 0, 0], (2, 3)),
        (metrics.Accuracy(threshold=0), [[2, -1], [1, 1]], [[1, 0], [0, 1]], (3, 4)),
    ],
    ids=["one-hot", "binary", "multi-label"],
)
def test_accuracy(metric, output, labels, expected):
    assert metric.measure(np.array(output), np.array(labels)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": LABELS[:-1]}, "150 samples, but there are 149 labels"),
        ({"batch_size": 0}, "batch_size"),
        ({"epochs": 1.5}, "epochs"),
        ({"validation": X}, "a pair"),
        ({"validation": (X[:, :4], LABELS)}, r"\[N, 5\]"),
        ({"metrics": ["accuracy"]}, "metrics must be"),
        ({"callbacks": [print]}, "callbacks must"),
    ],
)
def test_mistakes_show_before_the_first_step(options, message):
    session = claret.TrainSession(mlp(), device="cpu")
    before = session.export()
    with pytest.raises(claret.InputError, match=message):
        session.fit(X, **{"labels": LABELS, **options})
    assert session.export() == before
