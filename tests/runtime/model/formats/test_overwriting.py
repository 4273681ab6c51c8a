"""Files that are written while a session, or another file, needs them."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import claret
from claret import callbacks, losses
from claret.runtime.model.formats import onnx_file
from claret.session.data import loading
from claret.session.serving import batching
from tests.support.models import model, normal

TABLE, ROWS = normal(256, 256), np.int64([1, 255])
X = normal(3, 256)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lookup(table=TABLE):
    return model("(int64[n] x) => (float[n, 256] y) { y = Gather(w, x) }", w=table)


def dense():
    return model("(float[n, 256] x) => (float[n, 256] y) { y = MatMul(x, w) }", w=TABLE)


def lora_on(source):
    return claret.TrainSession(source, losses.MSE(), lora=claret.LoRA(["w"]), device="cpu")


def copy_keeping_the_time(source, target):
    before = os.stat(target)
    shutil.copyfile(source, target)
    os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("device", ["cpu", "opencl"])
@pytest.mark.parametrize(
    ("rows", "copy"),
    [(256, shutil.copyfile), (8, shutil.copyfile), (300, shutil.copyfile), (256, copy_keeping_the_time)],
)
def test_an_overwritten_file_is_refused_and_spares_other_sessions(device, rows, copy):
    claret.load(lookup()).save("live.claret")
    claret.load(lookup(normal(rows, 256, seed=1))).save("new.claret")
    shutil.copyfile("live.claret", "twin.claret")
    loaded = claret.load("live.claret")
    session, *others = (claret.Session(source, device) for source in (loaded, "twin.claret", lookup()))
    for each in session, *others:
        each.run(ROWS)
    copy("new.claret", "live.claret")
    uses = (lambda: session.run(ROWS), loaded.to_bytes, loaded.to_proto, lambda: loaded.save("again.claret"))
    for use in *uses, lambda: claret.Session(loaded, device):
        with pytest.raises(claret.ModelError, match=r"live\.claret was overwritten"):
            use()
    for other in others:
        np.testing.assert_array_equal(other.run(ROWS)["y"], TABLE[ROWS])


@pytest.mark.skipif(os.name == "nt", reason="Windows refuses these while the file is mapped")
def test_a_file_that_keeps_its_contents_stops_no_session():
    claret.load(lookup()).save("live.claret")
    session = claret.Session("live.claret", "cpu")
    for change in (
        Path("live.claret").touch,
        lambda: os.chmod("live.claret", 0o600),
        lambda: os.link("live.claret", "link.claret"),
        lambda: Path("live.claret").write_bytes(claret.load(lookup()).to_bytes("claret")),
        lambda: claret.load(lookup(-TABLE)).save("live.claret"),
        Path("link.claret").unlink,
    ):
        change()
        np.testing.assert_array_equal(session.run(ROWS)["y"], TABLE[ROWS])


def test_an_overwritten_base_stops_training_but_spares_the_adapter():
    claret.load(dense()).save("base.claret")
    trainer = lora_on("base.claret")
    trainer.step(X, X)
    trainer.save("run.claret", base="base.claret")
    resumed = claret.TrainSession.load("run.claret", device="cpu")
    learnt = resumed.adapter()
    Path("base.claret").write_bytes(b"short")
    for use in lambda: resumed.step(X, X), resumed.export, resumed.weights:
        with pytest.raises(claret.ModelError, match=r"base\.claret was overwritten"):
            use()
    np.testing.assert_equal(resumed.adapter(), learnt)


def test_overwritten_data_is_refused():
    np.save("x.npy", many := np.asfortranarray(normal(9, 256)))
    os.utime("x.npy", (0, 0))
    data = loading.read_dataset(Path("x.npy"), claret.load(dense()), loading.Reading(), labelled=False)
    whole = data.inputs_at(slice(None))
    np.testing.assert_array_equal(whole["x"], many)
    with claret.Session(dense(), "cpu") as session:
        session.add_node_callback(lambda _: np.save("x.npy", -many) if session._core.runs > 3 else None)
        with pytest.raises(claret.ClaretError, match=r"x\.npy was overwritten"):
            [session.run(batching.take(whole, rows)) for rows in batching.split(session, whole, 2)]
    np.save("x.npy", X[:1])
    with pytest.raises(claret.ClaretError, match=r"x\.npy was overwritten"):
        data.inputs_at([2])


def test_nothing_is_saved_onto_a_base():
    claret.load(dense()).save("base.claret")
    before = Path("base.claret").read_bytes()
    os.symlink("base.claret", "link.claret")
    os.symlink(".", "here")
    lora_on("base.claret").save("first.claret", base="base.claret")
    trainer, resumed = lora_on("base.claret"), claret.TrainSession.load("first.claret", device="cpu")
    for name in "base.claret", "link.claret", "here/base.claret":
        for write in (
            lambda path: trainer.save(path, base="base.claret"),
            lambda path: trainer.save("base.claret", base=path),
            lambda path: trainer.save(path, base="first.claret"),
            lambda path: trainer.fit(X, X, callbacks=[callbacks.Checkpoint(path, every=9, base="base.claret")]),
            trainer.save_adapter,
            resumed.save,
            resumed.export,
            claret.load("first.claret").with_metadata({"a": "b"}).save,
        ):
            with pytest.raises(claret.InputError, match="choose another name"):
                write(name)
    assert Path("base.claret").read_bytes() == before


@pytest.mark.parametrize(
    "save", [lambda x: x.save("kept.claret", base="base.onnx"), lambda x: x.save_adapter("kept.claret")]
)
def test_an_export_spares_the_base_of_what_the_session_saved(save):
    onnx.save(dense(), "base.onnx")
    save(trainer := lora_on("base.onnx"))
    with pytest.raises(claret.InputError, match=r"kept\.claret needs the weights"):
        trainer.export("base.onnx")
    os.remove("kept.claret")
    trainer.export("base.onnx")


def test_a_checkpoint_finds_its_base_through_links():
    onnx.save(dense(), "base.onnx")
    os.makedirs("disk/runs")
    os.symlink("disk/runs", "runs")
    lora_on("base.onnx").save("runs/3.claret", base="base.onnx")
    os.symlink("runs/3.claret", "latest.claret")
    for name in "runs/3.claret", "disk/runs/3.claret", "latest.claret":
        np.testing.assert_array_equal(claret.load(name).values("w"), TABLE)


def test_external_data_outlives_other_writes(monkeypatch):
    monkeypatch.setattr(onnx_file, "LARGEST_FILE", 1000)
    claret.load(lookup()).save("big.onnx")
    (data,) = Path().glob("*.data")
    with pytest.raises(claret.InputError, match=r"big\.onnx needs the weights"):
        claret.Session("big.onnx", "cpu").export(data, "safetensors")
    claret.load("big.onnx").save("big.onnx")
    shutil.copyfile("big.onnx", "backup.onnx")
    for factor in 2, 3:
        claret.load(lookup(factor * TABLE)).save("big.onnx")
    np.testing.assert_array_equal(claret.load("backup.onnx").values("w"), TABLE)
    assert len(list(Path().glob("*.data"))) == 2


@pytest.mark.parametrize(
    "line",
    [
        "run base.claret --input data.npz --output data.npz",
        "run base.claret --input data.npz --trace base.claret",
        "run run.claret --input data.npz --output base.claret",
        "bench base.claret --input data.npz --json data.npz",
        "convert run.claret base.claret",
        "convert base.claret base.claret --weights int8",
        "quantize base.claret --weights-only --output base.claret",
        "quantize run.claret --weights-only --output base.claret",
        "quantize base.claret --data data.npz --profile data.npz",
        "train base.claret --data data.npz --history data.npz",
        "train base.claret --data data.npz --checkpoint base.claret",
        "train base.claret --data data.npz --checkpoint new.claret --output new.claret",
        "train base.claret --data data.npz --lora w --adapter base.claret",
        "train base.claret --data data.npz --lora w --adapter new.safetensors --output base.claret",
        "train base.claret --data data.npz --resume run.claret --output base.claret",
        "train base.claret --data data.npz --resume run.claret --checkpoint base.claret",
        "train base.claret --data data.npz --resume run.claret --output run.claret",
    ],
)
def test_no_command_writes_over_what_it_needs(command, line):
    claret.load(dense()).save("base.claret")
    lora_on("base.claret").save("run.claret", base="base.claret")
    np.savez("data.npz", x=X, labels=np.arange(3))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert "choose another name" in command(line)[0]
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
