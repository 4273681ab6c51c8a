import numpy as np
import pytest

import claret
from claret import callbacks, losses
from tests.support.models import assert_weights_equal, model, normal

X = normal(8, 256)


class Rigged(callbacks.Callback):
    """The second epoch is the best."""

    def __init__(self):
        self.weights = {}

    def on_epoch_end(self, progress):
        progress.logs["loss"] = abs(progress.epoch - 2)
        self.weights[progress.epoch] = progress.session.weights()


@pytest.mark.parametrize("epoch", [2, 3])
@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_a_resumed_run_ends_with_the_best_weights(tmp_path, epoch, dtype):
    weights = {"w": normal(256, 256), "b": normal(256)}
    text = f"({dtype}[n, 256] x) => ({dtype}[n, 256] y) {{ h = MatMul(x, w)  y = Add(h, b) }}"
    base = tmp_path / "base.onnx"
    claret.load(model(text, **{k: x.astype("f4" if dtype == "float" else "f2") for k, x in weights.items()})).save(base)

    def fit(session, *more):
        session.fit(X, np.tanh(X), 9, callbacks=[*more, callbacks.EarlyStopping(patience=2, restore_best=True)])

    whole = claret.TrainSession(base, losses.MSE(), trainable=["b"], device="cpu")
    fit(whole, rigged := Rigged(), callbacks.Checkpoint(tmp_path / "{epoch}.claret", base=base))
    assert (tmp_path / f"{epoch}.claret").stat().st_size < base.stat().st_size / 4
    saved_again = claret.TrainSession.load(tmp_path / f"{epoch}.claret", "cpu").save()
    fit(resumed := claret.TrainSession.load(saved_again, "cpu"), Rigged())
    assert_weights_equal(resumed.weights(), rigged.weights[2])
