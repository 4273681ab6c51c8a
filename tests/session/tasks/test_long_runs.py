"""A run that was stopped goes on from the batches that it kept, and a long file takes little memory."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import claret
from claret.session.tasks import partial_batches
from tests.support import gguf_models, language
from tests.support.models import model, normal, serve
from tests.support.pretrained import TEXT, write_checkpoint

COUNT, BATCH = 24, 4
TEXTS = [" ".join(words) for words in np.random.default_rng(0).choice(["my", "parcel", "is", "bad"], (COUNT, 6))]
HEADS = {"embedding": "BertModel", "classes": "BertForSequenceClassification", "tags": "BertForTokenClassification"}
DENSE = "(float[N, 3] x) => (float[N, 2] y) { y = MatMul(x, w) }"
POOLING = "(float[N, 3, 4, 4] x) => (float[N, 2] y) { p = GlobalAveragePool(x)  f = Flatten(p)  y = MatMul(f, w) }"


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLARET_DEVICE", "cpu")
    monkeypatch.setattr(partial_batches, "_SECONDS_WORTH_KEEPING", 0)


@pytest.fixture
def runs(monkeypatch):
    """Counts the batches that reach the model, and stops at the one whose number is `stop_at`."""
    original = partial_batches.PartialBatches.run

    class Runs:
        count, stop_at = 0, None

    def counted(self, run, inputs):
        def count(inputs):
            Runs.count += 1
            if Runs.count == Runs.stop_at:
                raise KeyboardInterrupt
            return run(inputs)

        return original(self, count, inputs)

    monkeypatch.setattr(partial_batches.PartialBatches, "run", counted)
    return Runs


def write_job(kind):
    if kind in HEADS:
        labels = {"id2label": {0: "O", 1: "B-THING"}}
        config = TEXT | labels | {"model_type": "bert", "architectures": [HEADS[kind]]}
        Path("rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
        return write_checkpoint(Path("bert"), config), "rows.jsonl"
    onnx.save(model(DENSE if kind == "arrays" else POOLING, w=normal(3, 2)), "m.onnx")
    if kind == "arrays":
        np.save("x.npy", normal(COUNT, 3))
        return "m.onnx", "x.npy"
    Path("photos").mkdir()
    for at in range(COUNT):
        Image.new("RGB", (4, 4), (10 * at, 0, at)).save(f"photos/{at}.png")
    return "m.onnx", "photos"


def stop(runs, *job):
    runs.count, runs.stop_at = 0, 3
    with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="--resume"):
        claret.run(*job, batch_size=BATCH)
    runs.count, runs.stop_at = 0, None


@pytest.mark.parametrize(
    ("kind", "output"),
    [("embedding", "a.npz"), ("classes", "a.csv"), ("tags", "a.jsonl"), ("arrays", "a"), ("images", "a.jsonl")],
)
def test_a_stopped_run_goes_on(runs, kind, output):
    job = write_job(kind)
    want = claret.run(*job, batch_size=BATCH)
    stop(runs, *job, output)
    with (kept := Path(f"{output}.partial.jsonl")).open("a") as file:
        file.write('{"half a line')
    with pytest.raises(claret.InputError, match="pass --resume"):
        claret.run(*job, output, batch_size=BATCH)
    np.testing.assert_equal(list(claret.run(*job, output, batch_size=BATCH, resume=True)), list(want))
    assert runs.count == COUNT // BATCH - 2
    assert Path(output).is_file()
    assert not kept.exists()


def test_a_batch_that_has_changed_runs_again(runs):
    stop(runs, *write_job("arrays"), "y.npy")
    x = np.load("x.npy")
    x[0] = 7
    np.save("x.npy", x)
    claret.run("m.onnx", "x.npy", "y.npy", batch_size=BATCH, resume=True)
    np.testing.assert_allclose(np.load("y.npy"), serve(Path("m.onnx"), {"x": x})[0], rtol=1e-5)
    assert runs.count == COUNT // BATCH - 1


def test_another_model_or_a_damaged_line_is_refused(runs):
    stop(runs, *(job := write_job("arrays")), "y.npy")
    text = (kept := Path("y.npy.partial.jsonl")).read_text()
    kept.write_text(text[:-60] + '"}\n')
    with pytest.raises(claret.InputError, match="line 3"):
        claret.run(*job, "y.npy", resume=True)
    kept.write_text(text)
    onnx.save(model(DENSE, w=normal(3, 2, seed=1)), "m.onnx")
    with pytest.raises(claret.InputError, match="by another model"):
        claret.run(*job, "y.npy", resume=True)
    assert kept.read_text() == text


def test_a_short_run_keeps_nothing(runs, monkeypatch):
    monkeypatch.setattr(partial_batches, "_SECONDS_WORTH_KEEPING", np.inf)
    runs.stop_at = 3
    with pytest.raises(KeyboardInterrupt):
        claret.run(*write_job("arrays"), "y.npy", batch_size=BATCH)
    assert not list(Path().glob("y*"))


@pytest.mark.parametrize("output", ["a.jsonl", "a.csv"])
def test_an_encoders_rows_are_not_held_in_memory(output):
    folder = language.write_folder(Path("base"), language.encoder(), None)
    Path("rows.jsonl").write_text((json.dumps({"text": "my parcel", "page": "x" * 100_000}) + "\n") * 300)
    claret.run(folder, ["my parcel"])  # imports what it needs
    tracemalloc.start()
    try:
        claret.run(folder, "rows.jsonl", output)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < Path("rows.jsonl").stat().st_size / 2 < Path(output).stat().st_size


def write_labelled_job(kind):
    if kind == "preference":
        rows = [{"prompt": text, "chosen": "the rain", "rejected": "others start"} for text in TEXTS]
        base = gguf_models.write_checkpoint(Path("base"), num_hidden_layers=1)
        claret.train(base, rows, adapter="adapter", max_steps=2, lr=0.01, validation_share=0, progress=False)
        return (base, rows), {"adapter": "adapter"}
    onnx.save(model(DENSE, w=normal(3, 2)), "m.onnx")
    np.savez("data.npz", x=normal(COUNT, 3), labels=np.arange(COUNT) % 2)
    return ("m.onnx", "data.npz"), {}


@pytest.mark.parametrize("kind", ["classes", "preference"])
def test_a_stopped_evaluation_goes_on_to_the_same_figures(runs, kind):
    job, options = write_labelled_job(kind)
    options |= {"batch_size": BATCH, "progress": False}
    whole = claret.evaluate(*job, **options)
    batches, runs.count = runs.count, 0
    runs.stop_at = batches
    with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="--resume"):
        claret.evaluate(*job, "report.json", **options)
    runs.count, runs.stop_at = 0, None
    with pytest.raises(claret.InputError, match="pass --resume"):
        claret.evaluate(*job, "report.json", **options)
    with pytest.raises(claret.InputError, match="without --beta"):
        claret.evaluate(*job, "report.json", resume=True, beta=2, **options)
    assert claret.evaluate(*job, "report.json", resume=True, **options) == whole
    assert (runs.count, list(Path().glob("*.partial.*"))) == (1, [])


def test_an_evaluation_does_not_recall_a_batch_whose_labels_have_changed(runs):
    job, _ = write_labelled_job("classes")
    runs.stop_at = 4
    with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="--resume"):
        claret.evaluate(*job, "report.json", batch_size=BATCH)
    np.savez("data.npz", x=normal(COUNT, 3), labels=np.arange(COUNT) // 2 % 2)
    resumed = claret.evaluate(*job, "report.json", batch_size=BATCH, resume=True)
    assert resumed == claret.evaluate(*job, batch_size=BATCH)
