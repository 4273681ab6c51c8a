import contextlib
import random

import numpy as np
import onnx
import pytest

import claret
from claret.session.core.samples import sample_inputs
from tests.support import TRIALS
from tests.support.models import SHARED, needs_shared, serve

FOLDER = SHARED / "ms"
TRAINING = ["lenet_train", "lenet_tod", "mix_lenet_tod", "conv_train_model", "xiaoyi_train_codegen"]


@needs_shared
@pytest.mark.parametrize("name", [*TRAINING, "lenet_tod_infer", "ml_face_isface"])
def test_a_file_runs_and_converts_to_what_onnxruntime_serves(name, command):
    loaded = claret.load(FOLDER / f"{name}.ms")
    inputs = sample_inputs(loaded)
    assert command(f"convert {FOLDER / name}.ms out.onnx")[0] == 0
    onnx.checker.check_model("out.onnx")
    for got, want in zip(claret.Session(loaded, "cpu").run(inputs).values(), serve("out.onnx", inputs), strict=True):
        np.testing.assert_allclose(got, want, 1e-4, 1e-5)


@needs_shared
@pytest.mark.parametrize("name", TRAINING)
def test_a_training_file_lowers_its_loss(name):
    session = claret.TrainSession.load(FOLDER / f"{name}.ms", "cpu")
    inputs = sample_inputs(session.model)
    shape = next(iter(session.run(inputs).values())).shape
    labels = np.arange(shape[0]) % 10 if "tod" in name else np.eye(*shape).clip(0 if "conv" in name else 0.3)
    history = [session.step(inputs, labels) for _ in range(12)]
    assert history[-1] < history[0]
    assert claret.TrainSession.load(session.save(), "cpu").step(inputs, labels) == session.step(inputs, labels)


@needs_shared
def test_the_published_results_hold():
    data = np.load(FOLDER / "ml_face_isface.npz")
    np.testing.assert_allclose(
        *claret.Session(FOLDER / "ml_face_isface.ms").run(data["x"]).values(), data["output"], 0, 1e-6
    )
    data, session = np.load(FOLDER / "lenet_train.npz"), claret.TrainSession.load(FOLDER / "lenet_train.ms", "cpu")
    session.step(data["train_x"], data["train_labels"])
    np.testing.assert_allclose(*session.run(data["x"]).values(), data["output_after_one_step"], 0, 2e-6)
    with pytest.raises(claret.ModelError, match="no loss node"):
        claret.TrainSession.load(FOLDER / "lenet_train.ms", loss_names=["nothing"])


@needs_shared
def test_damage_is_a_model_error_or_a_load():
    whole, choose, refused = (FOLDER / "conv_train_model.ms").read_bytes(), random.Random(0), 4 * TRIALS
    for trial in range(4 * TRIALS):
        damaged = bytearray(whole[: choose.randrange(len(whole))] if trial % 8 == 0 else whole)
        damaged[choose.randrange(len(damaged))] ^= 1 << choose.randrange(8)
        with contextlib.suppress(claret.ModelError):
            claret.load(damaged)
            refused -= 1
    assert 50 < refused < 4 * TRIALS


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"\x18\0\0\0MSL1", "1.1 and older"),
        (b"\xd8\x5e\x3a\x7f", "encrypted"),
        (b"\x18\0\0\0TFL3", "TFLite"),
        (b"\xff\0\0\0MSL2", "cut short"),
    ],
)
def test_other_files_say_what_they_are(start, message):
    with pytest.raises(claret.ModelError, match=message):
        claret.load(start + bytes(40))
