"""`claret evaluate` gives scikit-learn's figures, and `claret train` those before and after."""

import json
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image
from scipy import special, stats
from sklearn import metrics as sk

import claret
from claret import InputError, nn
from claret.text import LanguageModel, TextEncoder
from tests.support import language
from tests.support.models import normal, serve
from tests.support.pretrained import TEXT, write_checkpoint

BERT = TEXT | {"model_type": "bert", "architectures": ["BertModel"]}
X = normal(70, 4)
NOISY = X + np.random.default_rng(1).normal(size=X.shape).astype(np.float32)


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLARET_DEVICE", "cpu")


def save_network(outputs, labels, end=lambda y: y):
    """Writes m.onnx and d.npz, and gives onnxruntime's outputs."""
    x = nn.Input("x", (None, 4))
    nn.build(x, {"y": end(nn.Dense(outputs)(x))}).save("m.onnx")
    np.savez("d.npz", x=X, labels=labels)
    return serve(Path("m.onnx"), {"x": X})[0]


def assert_figures(report, **wanted):
    assert {name: report[name] for name in wanted} == pytest.approx(wanted, rel=1e-4)


def test_one_class_a_sample(command):
    logits = save_network(5, labels := NOISY.argmax(1))
    code, printed = command("evaluate m.onnx --data d.npz --batch-size 16 --output report.json")
    report = json.loads(Path("report.json").read_text())
    answers = logits.argmax(1)
    assert (code, report) == (0, claret.evaluate("m.onnx", "d.npz", batch_size=16))
    assert_figures(
        report,
        samples=70,
        loss=sk.log_loss(labels, special.softmax(logits.astype(float), 1), labels=range(5)),
        accuracy=sk.accuracy_score(labels, answers),
        f1=sk.f1_score(labels, answers, average="macro"),
    )
    wanted = sk.classification_report(labels, answers, output_dict=True, zero_division=0)
    assert list(report["classes"]) == [name for name in wanted if name.isdigit()]
    for name, figures in report["classes"].items():
        assert list(figures.values()) == pytest.approx(list(wanted[name].values()))
    assert f"{report['accuracy']:.1%}" in printed
    assert "precision" in printed


def test_several_labels():
    logits = save_network(4, labels := NOISY > 0)
    assert_figures(
        claret.evaluate("m.onnx", "d.npz"),
        loss=sk.log_loss(labels.ravel(), special.expit(logits.ravel())),
        accuracy=1 - sk.hamming_loss(labels, logits > 0),
        subset_accuracy=sk.accuracy_score(labels, logits > 0),
        f1=sk.f1_score(labels, logits > 0, average="micro"),
    )


def test_yes_or_no():
    scores = save_network(1, labels := NOISY[:, 0] > 0, nn.sigmoid)[:, 0]
    assert_figures(
        claret.evaluate("m.onnx", "d.npz"),
        loss=sk.log_loss(labels, scores),
        f1=sk.f1_score(labels, scores > 0.5),
        auc=sk.roc_auc_score(labels, scores),
    )


def test_numbers_are_measured_without_scaling():
    answers = save_network(1, labels := np.round(NOISY[:, 0]) * 100 + 0.5)[:, 0]
    assert_figures(
        claret.evaluate("m.onnx", "d.npz"),
        loss=sk.mean_squared_error(labels, answers),
        mae=sk.mean_absolute_error(labels, answers),
        rmse=sk.mean_squared_error(labels, answers) ** 0.5,
        spearman=stats.spearmanr(labels, answers)[0],
    )


def test_the_probabilities_of_a_classical_model_are_no_logits():
    text = """<ir_version: 9, opset_import: ["" : 20, "ai.onnx.ml" : 3]> g (float[N, 4] x) => (float[N, 4] y) {
        e = Exp(x)
        y = ai.onnx.ml.Normalizer<norm = "L1">(e)
    }"""
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    np.savez("d.npz", x=X, labels=(labels := NOISY.argmax(1)))
    assert_figures(claret.evaluate("m.onnx", "d.npz"), loss=sk.log_loss(labels, serve(Path("m.onnx"), {"x": X})[0]))


def test_a_model_is_measured_in_the_precision_that_is_asked_for():
    save_network(8, labels := X[:, 0] + 0.5, lambda y: nn.Dense(1)(nn.relu(y)))
    with claret.Session("m.onnx", precision="bfloat16") as session:
        wanted = sk.mean_absolute_error(labels, session.run(X)["y"])
    assert claret.evaluate("m.onnx", "d.npz", precision="bfloat16")["mae"] == pytest.approx(wanted, rel=1e-6)
    assert claret.evaluate("m.onnx", "d.npz")["mae"] != pytest.approx(wanted, rel=1e-6)


def test_labels_that_the_model_does_not_know_are_refused():
    save_network(3, np.arange(70) % 4)
    with pytest.raises(InputError, match="sample 4 of the data has the unknown class '3'"):
        claret.evaluate("m.onnx", "d.npz")
    save_network(3, np.array(["a", "b"] * 35))
    with pytest.raises(InputError, match=r"2 classes .* but the model has 3"):
        claret.evaluate("m.onnx", "d.npz")
    save_network(3, np.array([*"abc"] * 23 + ["a"]))
    with pytest.warns(UserWarning, match="taken to be in this order"):
        claret.evaluate("m.onnx", "d.npz")
    claret.train("m.onnx", "d.npz", epochs=1, progress=False)
    np.savez("d.npz", x=X, labels=np.array(["c", "d"] * 35))
    with pytest.raises(InputError, match="sample 2 of the data has the unknown class 'd'"):
        claret.evaluate("tuned.onnx", "d.npz")


def test_of_a_folder_with_splits_the_held_out_one_is_measured():
    x = nn.Input("x", (None, 3, 4, 4))
    nn.build(x, nn.Dense(2)(nn.mean(x, [2, 3]))).save("m.onnx")
    for at, place in enumerate(["train/0", "train/0", "train/1", "val/1"]):
        Path("photos", place).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(f"photos/{place}/{at}.png")
    report = claret.evaluate("m.onnx", "photos")
    assert (report["samples"], report["classes"]["1"]["support"]) == (1, 1)


def test_a_language_models_loss_is_the_mean_over_tokens(tmp_path):
    write_checkpoint(tmp_path / "base")
    texts = ["my parcel is very bad", "help", "the screen is wrong"]
    losses = []
    for text in texts:
        ids = np.array([[*language.tokenizer().encode(text).ids, 1]])
        logits = claret.Session("base").run({"input_ids": ids, "attention_mask": ids * 0 + 1})["logits"][0]
        losses += [-special.log_softmax(row)[token] for row, token in zip(logits, ids[0, 1:], strict=False)]
    for size in 1, 2:
        report = claret.evaluate("base", texts, batch_size=size)
        assert_figures(report, loss=np.mean(losses), perplexity=np.exp(np.mean(losses)))
    history = claret.train("base", texts, validation_data=texts, lr=0.01, adapter="adapter", progress=False)
    assert_figures(report, **history.before)
    assert_figures(claret.evaluate("base", texts, adapter="adapter"), **history.after)
    assert_figures(LanguageModel("base", "adapter").evaluate(texts), **history.after)


def test_pairs_are_measured_by_retrieval(tmp_path):
    folder = language.write_folder(tmp_path / "base", language.encoder(), None)
    pairs = np.random.default_rng(0).choice(language.WORDS, (20, 3))
    firsts, seconds = [f"{a} {b}" for a, b, _ in pairs], [f"{b} {c}" for _, b, c in pairs]
    encoder = TextEncoder(folder)
    cosines = encoder.embed(firsts) @ encoder.embed(seconds).T
    ranks = 1 + (cosines > cosines.diagonal()[:, None] + 1e-5).sum(1)
    rows = [{"a": a, "b": b} for a, b in zip(firsts, seconds, strict=True)]
    assert_figures(encoder.evaluate(rows, batch_size=8), accuracy=np.mean(ranks == 1), mrr=np.mean(1 / ranks))


@pytest.mark.parametrize(
    ("labels", "problem_type"),
    [([["a"], ["a", "b"], [], ["b"]], "multi_label_classification"), ([0.1, 0.5, 0.2, 0.9], "regression")],
)
def test_a_checkpoint_is_saved_with_its_problem_type(labels, problem_type):
    encoder = TextEncoder(write_checkpoint(Path("base"), BERT))
    encoder.fit(
        rows := [
            {"text": x, "label": y}
            for x, y in zip(["a good film", "my parcel", "help", "very bad"], labels, strict=True)
        ],
        label="label",
        epochs=1,
    )
    encoder.save("tuned")
    assert json.loads(Path("tuned/config.json").read_text())["problem_type"] == problem_type
    assert claret.evaluate("tuned", rows)["loss"] == pytest.approx(encoder.evaluate(rows)["loss"], rel=1e-4)


def test_a_head_that_only_numbers_its_classes_takes_a_parquet_files_names():
    write_checkpoint(Path("base"), BERT | {"architectures": ["BertForSequenceClassification"]})
    rows = [{"text": "a good film", "label": 0}, {"text": "very bad", "label": 1}, {"text": "help", "label": 1}]
    features = {"label": {"_type": "ClassLabel", "names": ["yes", "no"]}}
    table = pa.Table.from_pylist(rows, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, "rows.parquet")
    report = claret.evaluate("base", "rows.parquet")
    assert (report["loss"], list(report["classes"])) == (claret.evaluate("base", rows)["loss"], ["yes", "no"])
    claret.train("base", "rows.parquet", epochs=1, progress=False)
    assert TextEncoder("tuned").classes == ["yes", "no"]


def test_a_task_is_chosen_by_name(command):
    save_network(3, X[:, :3])
    assert "--task completion needs a language model" in command("evaluate m.onnx --data d.npz --task completion")[0]
    assert "'prediction'" in command("run m.onnx --input d.npz --task predict")[0]
    assert claret.evaluate("m.onnx", "d.npz", task="Elementwise")["task"] == "elementwise"
    assert "is read by the same command" in command("evaluate m.onnx --data d.npz --output d.npz")[0]


def test_answers_are_the_same_in_python_and_in_jsonl(command):
    outputs = save_network(3, np.array([*"abc"] * 23 + ["a"]))
    assert not command("run m.onnx --input d.npz --output a.jsonl")[0]
    rows = map(json.loads, Path("a.jsonl").read_text().splitlines())
    np.testing.assert_allclose([row["y"] for row in rows], outputs, atol=1e-6)
    claret.train("m.onnx", "d.npz", epochs=1, progress=False)
    answers = claret.run("tuned.onnx", "d.npz", "a.jsonl")
    assert list(answers) == list(map(json.loads, Path("a.jsonl").read_text().splitlines()))
    assert [row["label"] for row in answers] == ["abc"[at] for at in answers.outputs["y"].argmax(1)]
    Path("d.csv").write_text("id,a,b,c,d,Label\nfirst,1,2,3,4,b\n")
    assert list(claret.run("tuned.onnx", "d.csv", "a.csv", ignore_column="id")[0]) == [
        "id", *"abcd", "given_Label", "label", "score"
    ]  # fmt: skip
    assert Path("a.csv").read_text().splitlines()[0] == "label,score"


def test_training_ends_with_the_figures_before_and_after_also_when_resumed(command):
    save_network(4, NOISY.argmax(1))
    line = "train m.onnx --data d.npz --validation-data d.npz --lr 0.05 --checkpoint run.claret"
    before = claret.evaluate("m.onnx", "d.npz")
    for options in "--epochs 1", "--epochs 3 --resume run.claret":
        printed = command(f"{line} {options}")[1]
        after = claret.evaluate("tuned.onnx", "d.npz")
        assert [row.split() for row in printed.splitlines()[-3:]] == [
            ["held", "out", "before", "after"],
            ["loss", f"{before['loss']:#.4g}", f"{after['loss']:#.4g}"],
            ["accuracy", f"{before['accuracy']:.1%}", f"{after['accuracy']:.1%}"],
        ]
    save_network(2, NOISY.argmax(1))
    for options in "--epochs 1", "--epochs 2 --resume run.claret":
        assert "before (new head)" in command(f"{line} --replace-head {options}")[1]


@pytest.mark.parametrize("loss", ["mse", "l1", "smooth-l1"])
@pytest.mark.parametrize(("optimizer", "unit"), [("sgd", 1e5), ("adam", 1e-5), ("sgd", 1e-5)])
def test_numbers_are_learnt_in_any_units(loss, optimizer, unit):
    save_network(1, labels := (3 + X[:, 0] - X[:, 1]) * unit + unit / 7)
    options = {"loss": loss, "optimizer": optimizer, "lr": 0.05, "schedule": "linear", "batch_size": 8}
    history = claret.train("m.onnx", "d.npz", epochs=15, validation_data="d.npz", progress=False, **options)
    assert history.after["mae"] < 0.1 * labels.std()
    assert history.after["loss"] == pytest.approx(claret.evaluate("tuned.onnx", "d.npz", loss=loss)["loss"], rel=1e-2)


def test_a_run_on_scaled_numbers_resumes_exactly():
    save_network(2, X[:, :2] * [1e5, 1e-3])
    options = {"optimizer": "sgd", "lr": 0.05, "progress": False}
    whole = claret.train("m.onnx", "d.npz", epochs=2, **options)
    claret.train("m.onnx", "d.npz", epochs=1, checkpoint="run.claret", **options)
    assert claret.train("m.onnx", "d.npz", epochs=2, resume="run.claret", **options) == whole


@pytest.mark.parametrize(
    ("outputs", "end"),
    [
        (1, lambda y: y[:, 0]),
        (2, lambda y: y[:, 1]),
        (1, lambda y: nn.sigmoid(nn.reshape(y, [-1]))),
        (2, lambda y: nn.sum(y, 1)),
    ],
)
@pytest.mark.parametrize("labels", [X[:, :3].argmax(1), X[:, 0] + 0.5])
def test_a_new_head_on_an_output_without_columns(outputs, end, labels):
    save_network(outputs, labels, end)
    history = claret.train("m.onnx", "d.npz", replace_head=True, lr=0.1, epochs=10, progress=False)
    assert history["loss"][-1] < 0.7 * history["loss"][0]
    assert serve(Path("tuned.onnx"), {"x": X})[0].size == len(X) * (3 if labels.dtype.kind == "i" else 1)
