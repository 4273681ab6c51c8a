import re

import numpy as np
import onnx
import pytest

import claret
from tests.support.models import mlp, model, normal, serve
from tests.support.processes import NO_DRIVER, python

X = normal(150, 5)
LABELS = X[:, :3].argmax(1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    onnx.save(mlp(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=X, labels=LABELS)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_train_writes_a_model_that_onnxruntime_serves(command, folder):
    code, printed = command(
        "train model.onnx --data data.npz --lr 0.03 --epochs 9 --output tuned.onnx --validation-data data.npz"
    )
    assert code == 0
    assert len(re.findall(r"^epoch \d/9  loss [\d.]+  accuracy [\d.]+%  val_loss", printed, re.MULTILINE)) == 9
    assert "on opencl:" in printed
    assert (serve(folder / "tuned.onnx", {"x": X})[0].argmax(1) == LABELS).mean() > 0.9


@pytest.mark.parametrize("loss", ["mse", "l1", "smooth-l1", "bce-with-logits"])
def test_train_with_other_losses(command, loss):
    np.savez("signs.npz", anything=X, labels=X[:, :3] > 0)
    code, printed = command(
        f"train model.onnx --data signs.npz --loss {loss} --optimizer sgd --momentum 0.9 --lr 0.05 --device cpu"
    )
    first, _, last = map(float, re.findall(r" loss ([\d.]+)", printed))
    assert (code, last < first) == (0, True)


def test_the_progress_bar_shows_on_a_terminal(folder):
    result = python(
        "-m", "claret", "train", "model.onnx", "--data", "data.npz", "--device", "cpu", TTY_COMPATIBLE="1", TERM="xterm"
    )
    assert "5/5" in result.stderr
    assert result.stdout.count("epoch") == 3


def test_run_writes_or_prints_the_outputs(command):
    assert command("run model.onnx --input data.npz --output out.npz")[0] == 0
    with np.load("out.npz") as outputs:
        np.testing.assert_allclose(outputs["y"], serve(mlp(), {"x": X})[0], atol=1e-5)
    np.save("one.npy", X[:1])
    assert "'y': float32[1, 3]\n[[" in command("run model.onnx --input one.npy --device cpu")[1]


def test_devices_lists_the_device(command):
    assert claret.devices()[0].name in command("devices")[1]


def test_demo(command):
    code, printed = command("demo --epochs 4 --output digits.onnx")
    assert code == 0
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", printed)[1]) > 93
    assert re.search(r"device: opencl:.*\ntime: [\d.]+ s", printed)
    onnx.checker.check_model("digits.onnx", full_check=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.onnx --input data.npz", "cannot read the model absent.onnx"),
        ("run model.onnx --input model.onnx", "model.onnx is not an .npz"),
        ("run model.onnx --input cut.npz", "cut.npz is damaged"),
        ("run model.onnx --input two.npz", "no array for the model's input 'x'"),
        ("run model.onnx --input data.npz --device opencl:99", "there is no device opencl:99"),
        ("train model.onnx --data two.npz", "no array for the model's input"),
        ("train model.onnx --data absent.npz", "cannot read absent.npz"),
        ("train model.onnx --data data.npz --output nowhere/tuned.onnx", "the folder nowhere does not exist"),
        ("train model.onnx --data data.npz --output tuned.bin", "end it in .onnx"),
        ("train model.onnx --data data.npz --momentum 0.9", "--momentum is for --optimizer sgd"),
        ("train model.onnx --data data.npz --lr -1", "lr must be"),
    ],
)
def test_an_expected_failure_is_one_message_before_any_training(command, folder, line, message):
    np.savez("two.npz", a=X, b=X)
    (folder / "cut.npz").write_bytes((folder / "data.npz").read_bytes()[:500])
    code, printed = command(line)
    assert code.startswith("error: ")
    assert message in code
    assert "epoch" not in printed


def test_without_a_driver_train_uses_numpy_and_demanding_opencl_fails(folder):
    line = ["-m", "claret", "train", "model.onnx", "--data", "data.npz"]
    assert "on numpy" in python(*line, **NO_DRIVER).stdout
    assert (folder / "tuned.onnx").exists()
    refused = python(*line, "--device", "opencl", **NO_DRIVER)
    assert refused.returncode == 1
    assert re.fullmatch(r"error: device 'opencl' was requested, but no OpenCL driver was found; .*\n", refused.stderr)


def test_inspect_names_each_weights_node_and_each_ops_device(command):
    code, printed = command("inspect model.onnx --shape N=4")
    assert code == 0
    assert re.search(r"x +float32\[N, 5\]", printed)
    assert re.search(r"fc1.weight +float32\[7, 5\] +trainable +Gemm h +a weight of Gemm\n", printed)
    assert "66 values in 4 tensors" in printed
    assert re.search(r"a +Tanh +cpu +the whole graph is too small", printed)
    assert re.search(r"a +Tanh +opencl +the device has a kernel", command("inspect model.onnx --shape N=50000")[1])
    assert "no input or dynamic axis 'M'" in command("inspect model.onnx --shape M=4")[0]


def test_run_writes_sequences_and_strings_without_pickle(command, folder):
    text = (
        "(float[N, 5] x) => (seq(float[N, 5]) s, string[N, 5] t) { s = SequenceConstruct(x, x)  t = Cast<to = 8>(x) }"
    )
    onnx.save(model(text), folder / "odd.onnx")
    assert command("run odd.onnx --input data.npz --output out.npz --device cpu")[0] == 0
    with np.load(folder / "out.npz") as written:
        np.testing.assert_array_equal(written["s.1"], X)
        np.testing.assert_array_equal(written["t"].astype(np.float32), X)
