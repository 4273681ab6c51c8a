"""The .claret file, checkpoints and exports."""

import contextlib
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import claret
from claret import callbacks, losses, nn, optim
from claret.runtime.model.formats import claret_file, onnx_file
from tests.support import TRIALS
from tests.support.models import (
    SHARED,
    assert_weights_equal,
    cnn,
    model,
    needs_shared,
    normal,
    on_numpy_and_opencl,
    serve,
)
from tests.support.node_cases import node_cases
from tests.support.processes import ROOT, python

X, LABELS = normal(20, 40), np.arange(20) % 3


def network():
    x = nn.Input("x", (None, 40))
    return nn.build(x, nn.Sequential(nn.Dense(30), nn.BatchNorm(), nn.relu, nn.Dropout(0.2), nn.Dense(3))(x))


def round_trip(source):
    return claret.load(claret.load(source).to_bytes("claret")).to_proto()


def test_flatc_reads_and_writes_the_metadata_as_claret_does(tmp_path):
    def flatc(*arguments):
        command = [Path(sys.executable).with_name("flatc"), "--strict-json", "--raw-binary"]
        subprocess.run([*command, *arguments], check=True, cwd=tmp_path)

    def assert_same(record, want):
        for name, value in want.items():
            got = getattr(record, name)
            for ours, theirs in zip(got, value, strict=True) if isinstance(value, list) else [(got, value)]:
                if isinstance(theirs, dict):
                    assert_same(ours, theirs)
                else:
                    assert ours == theirs, name

    schema = Path(claret_file.__file__).with_name("claret.fbs")
    contents = Path(__file__).with_name("version1.claret").read_bytes()
    (tmp_path / "old.bin").write_bytes(contents[48 : 48 + int.from_bytes(contents[16:24], "little")])
    flatc("--json", schema, "--", "old.bin")
    want = json.loads((tmp_path / "old.json").read_text())
    want["programs"] = [{"device": "é", "kernels": ["a", "", "bc"], "blob": 2}]
    want["blobs"].append({"offset": 2**40, "size": 2**63})
    want["graph"]["inputs"][0]["shape"] += [{"extent": 0}, {}]
    (tmp_path / "theirs.json").write_text(json.dumps(want))
    flatc("--binary", schema, "theirs.json")
    assert_same(claret_file.SCHEMA.read("Model", (tmp_path / "theirs.claret").read_bytes()), want)

    def with_bytes(table):
        return {name: bytes(x) if name in ("rest", "rests", "texts") else x for name, x in table.items()}

    values = json.loads(json.dumps(want), object_hook=with_bytes)
    (tmp_path / "ours.bin").write_bytes(claret_file.SCHEMA.write("Model", values, b"CLRT"))
    flatc("--json", schema, "--", "ours.bin")
    assert json.loads((tmp_path / "ours.json").read_text()) == want


def test_onnx_node_tests_survive_the_round_trip_whole():
    for name, case in list(node_cases().items())[::3]:
        assert round_trip(case.model) == claret.load(case.model).to_proto(), name


@needs_shared
def test_real_models_survive_the_round_trip_whole():
    for path in SHARED.glob("models/*.onnx"):
        assert round_trip(path) == claret.load(path).to_proto(), path.name


def test_the_file_of_version_1_opens_and_trains_on():
    session = claret.TrainSession.load(Path(__file__).with_name("version1.claret"), "cpu")
    assert (session.optimizer.lr, session.optimizer.amsgrad, session.loss.label_smoothing) == (0.01, True, 0.1)
    assert [session.step(X, LABELS) for _ in range(3)] == pytest.approx([1.05748, 0.875811, 0.817092], rel=1e-4)


@pytest.mark.parametrize("format", ["claret", "onnx"])
def test_damage_is_a_model_error_or_harmless(format):
    whole, choose = network().to_bytes(format), random.Random(0)
    want = claret.Session(whole, "cpu").run(X)["output"]
    for trial in range(4 * TRIALS):
        damaged = bytearray(whole[: choose.randrange(len(whole))] if trial % 8 == 0 else whole)
        if trial % 8:
            damaged[choose.randrange(choose.choice([1200, len(whole)]))] ^= 1 << choose.randrange(8)
        with contextlib.suppress(claret.ModelError):
            loaded = claret.load(damaged)
            if format == "claret":
                np.testing.assert_array_equal(claret.Session(loaded, "cpu").run(X)["output"], want)


def test_a_newer_version_says_so():
    contents = bytearray(network().to_bytes("claret"))
    contents[8] = 2
    with pytest.raises(claret.ModelError, match=r"version 2, newer.*upgrade"):
        claret.load(contents)


def test_a_mapped_file_can_be_overwritten(tmp_path):
    network().save(path := tmp_path / "model.claret")
    mapped, session = claret.load(path), claret.TrainSession(path, device="cpu")
    session.step(X, LABELS)
    session.export(path)
    assert mapped.to_bytes() == network().to_bytes() != claret.load(path).to_bytes()


RESUME = """
import claret, sys
from tests.runtime.model.formats.test_claret_file import X, LABELS
session = claret.TrainSession.load(sys.argv[1], sys.argv[2])
session.step(X, LABELS), session.step(X, LABELS)
session.save(sys.argv[1])
"""


@on_numpy_and_opencl
def test_four_steps_equal_two_and_two_in_a_new_process(device, tmp_path):
    session = claret.TrainSession(
        network(), losses.CrossEntropy([1, 2, 3]), optim.AdamW(0.01), accumulate=3, device=device, precision="mixed"
    )
    for step in range(4):
        if step == 2:
            session.save(tmp_path / "run.claret")
        session.step(X, LABELS)
    assert python("-c", RESUME, tmp_path / "run.claret", device, cwd=ROOT).stderr == ""
    resumed = claret.TrainSession.load(tmp_path / "run.claret", device)
    assert_weights_equal(resumed.weights(), session.weights())
    assert [resumed.step(X, LABELS) for _ in range(3)] == [session.step(X, LABELS) for _ in range(3)]


@pytest.mark.parametrize("step", [2, 4, 7])
def test_fit_resumes_at_its_place_in_the_data_and_the_schedule(tmp_path, step):
    whole = claret.TrainSession(network(), device="cpu")
    saver = callbacks.Checkpoint(tmp_path / "{step}.claret", unit="step")
    history = whole.fit(X, LABELS, 3, 5, callbacks=[saver, callbacks.CosineLR(2)])
    resumed = claret.TrainSession.load(tmp_path / f"{step}.claret", "cpu")
    assert resumed.fit(X, LABELS, 3, 5, callbacks=[callbacks.CosineLR(2)]) == history
    assert_weights_equal(resumed.weights(), whole.weights())


def test_a_checkpoint_can_keep_the_best_epoch(tmp_path):
    session, wrong = claret.TrainSession(network(), optimizer=optim.Adam(0.05), device="cpu"), (X, (LABELS + 1) % 3)
    history = session.fit(
        X, LABELS, 5, validation=wrong, callbacks=[callbacks.Checkpoint(tmp_path / "best.claret", keep_best=True)]
    )
    assert (
        claret.TrainSession.load(tmp_path / "best.claret", "cpu").evaluate(*wrong)["loss"]
        == min(history["val_loss"])
        < history["val_loss"][-1]
    )


def test_a_function_cannot_be_saved_and_load_asks_for_it():
    saved = claret.TrainSession(network(), losses.Custom(lambda y, t: y * t), device="cpu").save()
    with pytest.raises(claret.InputError, match="pass `loss=`"):
        claret.TrainSession.load(saved)
    assert isinstance(claret.TrainSession.load(saved, "cpu", loss=losses.MSE()).loss, losses.MSE)


def test_an_export_can_be_cut_or_be_the_weights_alone(tmp_path):
    session, x = claret.Session(cnn(), "cpu"), normal(2, 2, 6, 5)
    cut = onnx.load_from_string(session.export(outputs=["c"]))
    assert (len(cut.graph.node), [tensor.name for tensor in cut.graph.initializer], serve(cut, {"x": x})[0].shape) == (
        1,
        ["conv.weight"],
        (2, 4, 6, 5),
    )
    session.export(tmp_path / "weights.safetensors")
    before = session.weights()
    session.update_weights({name: weight * 0 for name, weight in before.items()})
    session.update_weights(tmp_path / "weights.safetensors")
    assert_weights_equal(session.weights(), before)


@pytest.mark.parametrize(("storage", "share", "error"), [("float16", 0.55, 2e-3), ("int8", 0.3, 2e-2)])
@pytest.mark.parametrize("opset", [11, 17])
def test_weights_can_be_stored_narrow(storage, share, error, opset):
    proto = model("(float[N, 40] x) => (float[N, 200] y) { y = MatMul(x, w) }", opset, w=(40, 200))
    small, want = claret.Session(proto, "cpu").export(weights=storage), serve(proto, {"x": X})[0]
    assert len(small) < share * proto.ByteSize()
    for got in serve(small, {"x": X})[0], claret.Session(small, "opencl").run(X)["y"]:
        np.testing.assert_allclose(got, want, atol=error * np.abs(want).max())


def test_a_model_past_the_size_limit_gets_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "LARGEST_FILE", 4000)
    session, path = claret.TrainSession(network(), device="cpu"), tmp_path / "model.onnx"
    for _ in range(2):
        session.step(X, LABELS)
        session.export(path)
    assert len(list(tmp_path.glob("*.data"))) == 1
    np.testing.assert_allclose(serve(path, {"x": X})[0], session.run(X)["output"], atol=1e-5)
    assert_weights_equal(claret.Session(path, "cpu").weights(), session.weights())
    with pytest.raises(claret.ModelError, match="export it to a path"):
        session.export()
