"""What `claret train` chooses, says and saves."""

import json
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import claret
from tests.support.models import assert_weights_equal, folded_cnn, mlp, normal

X = normal(200, 5)
TABLE = "train mlp.onnx --data data.npz --device cpu"
IMAGES = "train deep.onnx --data images --device cpu --epochs 1"


@pytest.fixture(autouse=True)
def _files(tmp_path):
    onnx.save(mlp(), tmp_path / "mlp.onnx")
    onnx.save(folded_cnn(8), tmp_path / "deep.onnx")
    np.savez(tmp_path / "data.npz", x=X, labels=X[:, :3].argmax(1))
    for at in range(30):
        pixels = np.random.default_rng(at).integers(0, 80, (9, 9, 3), np.uint8)
        pixels[..., at % 3] += 170
        (folder := tmp_path / "images" / "rgb"[at % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{at}.png")


def weights_in(path):
    return claret.Session(path, "cpu").weights()


def test_a_deep_folded_network_gets_its_layers_back_unless_options_say_otherwise(command):
    runs = {
        "": "chose --restore-batch-norm --lr 0.0003, for a deep convolutional",
        "--lr 0.0003": "chose --restore-batch-norm, for",
        "--no-restore-batch-norm": "chose --lr 0.0001, for",
        "--batch-size 2": "chose --lr 0.0001, for",
        "--optimizer sgd": "chose --restore-batch-norm, for",
    }
    for at, (options, said) in enumerate(runs.items()):
        code, printed = command(f"{IMAGES} {options} --output {at}.onnx")
        assert (code, said in printed) == (0, True), printed
    assert_weights_equal(weights_in("0.onnx"), weights_in("1.onnx"))
    assert onnx.load("0.onnx").graph.node == folded_cnn(8).graph.node
    assert "chose" not in command(f"{IMAGES} --trainable fc.*")[1]
    assert "chose" not in command(f"{IMAGES} --no-restore-batch-norm --lr 0.01")[1]


@pytest.mark.parametrize(
    ("options", "cause"), [("--lr 1e-9", "too low; try --lr 0.001"), ("--lr 0.05 --epochs 9", None)]
)
def test_a_run_that_ends_at_chance_says_so(tmp_path, options, cause):
    np.savez(tmp_path / "data.npz", x=X, labels=(claret.Session(mlp(), "cpu").run(X)["y"].argmax(1) + 1) % 3)
    line = [sys.executable, "-m", "claret", *f"{TABLE} {options}".split()]
    result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert ("no better than chance" in result.stderr and cause in result.stderr) if cause else not result.stderr


@pytest.mark.parametrize(("steps", "advice"), [(4, "It had only 4 update(s)"), (40, "Check that the labels fit")])
def test_the_advice_counts_the_updates_that_were_made(tmp_path, capsys, steps, advice):
    np.savez(data := tmp_path / "alike.npz", x=np.zeros((30, 5), np.float32), labels=np.arange(30) % 3)
    options = {"output": tmp_path / "tuned.onnx", "validation_share": 0, "device": "cpu"}
    claret.train(tmp_path / "mlp.onnx", data, max_steps=steps, **options)
    assert advice in capsys.readouterr().err


def test_augmentation_changes_the_result_and_repeats(command):
    for name, options in {"plain": "", "a": "--augment", "b": "--augment", "flipped": "--flip"}.items():
        assert command(f"{IMAGES} {options} --output {name}.onnx")[0] == 0
    assert_weights_equal(weights_in("a.onnx"), weights_in("b.onnx"))
    assert len({weights_in(f"{name}.onnx")["fc.weight"].tobytes() for name in ("plain", "a", "flipped")}) == 3
    assert "are for a folder of images" in command(f"{TABLE} --augment")[0]


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ("--schedule linear", [1, 0.75, 0.5, 0.25]),
        ("--schedule cosine", [1, 0.853553, 0.5, 0.146447]),
        ("--schedule linear --warmup-steps 2", [0.5, 1, 1, 0.5]),
    ],
)
def test_a_schedule_gives_these_rates(command, options, rates):
    command(f"{TABLE} --optimizer sgd --lr 0.5 --epochs 4 --batch-size 200 --validation-share 0 {options}")
    session = claret.TrainSession(mlp(), optimizer=claret.optim.SGD(), device="cpu")
    for rate in rates:
        session.optimizer.lr = rate / 2
        session.step(X, X[:, :3].argmax(1))
    np.testing.assert_allclose(weights_in("tuned.onnx")["fc1.weight"], session.weights()["fc1.weight"], atol=1e-5)


def test_patience_stops_early_and_keeps_the_best_epoch(command, tmp_path):
    np.savez(tmp_path / "opposite.npz", x=X, labels=X[:, :3].argmin(1))
    line = f"{TABLE} --validation-data opposite.npz --lr 0.02"
    _, printed = command(f"{line} --epochs 30 --patience 2")
    assert ("epoch 3/30" in printed, "epoch 4/30" in printed, "weights of epoch 1," in printed) == (True, False, True)
    command(f"{line} --epochs 1 --output one.onnx")
    assert_weights_equal(weights_in("tuned.onnx"), weights_in("one.onnx"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_resumes_with_its_seed_to_the_same_bits(command, monkeypatch, tmp_path, number):
    command(f"{TABLE} --seed 5 --schedule cosine --output whole.onnx")
    step, calls = claret.TrainSession._step, iter(range(1000))

    def stopped(*arguments):
        if next(calls) == 8:
            signal.raise_signal(number)
        return step(*arguments)

    monkeypatch.setattr(claret.TrainSession, "_step", stopped)
    assert command(f"{TABLE} --seed 5 --schedule cosine")[0] == 128 + number
    assert "checkpoint's seed, 5" in command(f"{TABLE} --schedule cosine --resume tuned.checkpoint.claret")[1]
    assert_weights_equal(weights_in("tuned.onnx"), weights_in("whole.onnx"))
    assert not list(tmp_path.glob("*.part")) + list(tmp_path.glob(".*.part"))


def test_sigterm_during_a_write_leaves_no_part_file(command, monkeypatch, tmp_path):
    before = set(tmp_path.iterdir())
    monkeypatch.setattr("os.replace", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert command("convert mlp.onnx copy.claret")[0] == 128 + signal.SIGTERM
    assert set(tmp_path.iterdir()) == before


def test_validation_columns_are_matched_by_name(command, tmp_path):
    def write(name, header, order):
        rows = np.column_stack([X, X[:, :3].argmax(1)])[:, order]
        np.savetxt(tmp_path / name, rows, delimiter=",", header=header, comments="")

    write("train.csv", "a,b,c,d,e,label", [0, 1, 2, 3, 4, 5])
    write("turned.csv", "LABEL,E,d,c,b,a", [5, 4, 3, 2, 1, 0])
    write("other.csv", "a,b,c,d,z,label", [0, 1, 2, 3, 4, 5])
    line = "train mlp.onnx --data train.csv --device cpu --validation-data"
    for name in "train", "turned":
        command(f"{line} {name}.csv --history {name}.log")
    assert (tmp_path / "train.log").read_text() == (tmp_path / "turned.log").read_text()
    assert json.loads(claret.load("tuned.onnx").metadata["claret.columns"]) == list("abcde")
    with pytest.warns(UserWarning, match="lacks"):
        assert "the validation data has the columns" in command(f"{line} other.csv")[0]
