"""Jobs on data in the forms in which it is published."""

import itertools
import json

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet
import pytest
from scipy import special

import claret
from claret.session.data import spool
from claret.session.tasks.generation.decoder import Decoder
from tests.support import language
from tests.support.models import mlp, normal, serve

PAIRS = [("my parcel", "desk three"), ("help with the very bad screen", "desk four is good")]
FORMS = {
    "sharegpt": lambda a, b: {"conversations": [{"from": "human", "value": a}, {"from": "gpt", "value": b}]},
    "alpaca": lambda a, b: {"instruction": a.split()[0], "input": a.partition(" ")[2], "output": b, "text": "film"},
    "dolly": lambda a, b: {"instruction": a, "context": "", "response": b},
    "prompt": lambda a, b: {"prompt": a, "completion": b},
}


@pytest.fixture(autouse=True)
def _on_numpy(monkeypatch, _clean_environment):
    monkeypatch.setenv("CLARET_DEVICE", "cpu")


@pytest.fixture
def folder(tmp_path):
    return language.write_folder(tmp_path / "base", language.fused_decoder())


def served_loss(pairs):
    """The mean over the answers' tokens, by onnxruntime, with each row alone and so without padding."""
    proto, tokenizer, terms = language.fused_decoder(), language.tokenizer(), []
    for question, answer in pairs:
        prompt, rest = (tokenizer.encode(x).ids for x in (f"<user> {question} <end> <assistant>", f"{answer} <end>"))
        logits = serve(proto, language.decoder_inputs(proto, np.array([prompt + rest[:-1]])))[0]
        terms += list(-special.log_softmax(logits[0, len(prompt) - 1 :], -1)[np.arange(len(rest)), rest])
    return np.mean(terms)


def rows_of(pairs, form="prompt"):
    return list(itertools.starmap(FORMS[form], pairs))


def write_lines(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def varied_pairs(count):
    random = np.random.default_rng(0)
    sizes = np.clip(random.lognormal(1.8, 0.7, (count, 2)).astype(int), 1, 28)
    return [[" ".join(random.choice(language.WORDS, size)) for size in pair] for pair in sizes]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_has_the_same_loss_and_answers(folder, form):
    rows = rows_of(PAIRS, form)
    assert claret.evaluate(folder, rows)["loss"] == pytest.approx(served_loss(PAIRS), 1e-5)
    answers = claret.run(folder, rows, max_new_tokens=8).columns["answer"]
    assert answers == [language.served_answer(folder / "model.onnx", question) for question, _ in PAIRS]


def test_columns_are_chosen_by_name(folder, command, tmp_path):
    other = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]
    write_lines(tmp_path / "rows.jsonl", [{"Q": a, "A": b, "messages": other, "weight": 2} for a, b in PAIRS])
    line = "evaluate base --data rows.jsonl --column prompt=q --column completion=a --output report.json"
    assert "--ignore-column weight" in command(line)[0]
    assert not command(f"{line} --ignore-column weight")[0]
    assert json.loads((tmp_path / "report.json").read_text())["loss"] == pytest.approx(served_loss(PAIRS), 1e-5)
    assert "`weight` other than 1" in command("evaluate base --data rows.jsonl --text Q")[0]


def test_blank_rows_of_a_corpus_are_passed_over(folder):
    assert claret.evaluate(folder, ["a film", " ", "", "one two"]) == claret.evaluate(folder, ["a film", "one two"])


def test_a_folders_splits_are_trained_on_held_out_and_evaluated(folder, command, tmp_path):
    pairs = varied_pairs(9)
    (tmp_path / "set" / "data").mkdir(parents=True)
    shards = {"train-00000-of-00002": pairs[:2], "train-00001-of-00002": pairs[2:5]}
    shards |= {"validation-00000-of-00001": pairs[5:8], "test-00000-of-00001": pairs[8:]}
    for name, own in shards.items():
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows_of(own)), tmp_path / f"set/data/{name}.parquet")
    code, printed = command("train base --data set --epochs 1")
    assert (code, "5 samples, 3 held out" in printed) == (0, True)
    assert "test" in command("evaluate base --data set")[1].split()
    for split, name, own in (None, "test", pairs[8:]), ("dev", "validation", pairs[5:8]), ("train", "train", pairs[:5]):
        report = claret.evaluate(folder, tmp_path / "set", split=split)
        assert (report["split"], report["loss"]) == (name, pytest.approx(served_loss(own), 1e-5))


def test_a_table_may_come_in_splits(tmp_path):
    onnx.save(mlp(), tmp_path / "model.onnx")
    (tmp_path / "set").mkdir()
    for name, count in ("train-0-of-2", 7), ("train-1-of-2", 5), ("validation", 4), ("test", 3):
        labels = [None] * count if name == "test" else np.arange(count) % 3
        table = pa.table({**dict(zip("abcde", normal(5, count), strict=True)), "label": labels})
        pyarrow.parquet.write_table(table, tmp_path / f"set/{name}.parquet")
    report = claret.evaluate(tmp_path / "model.onnx", tmp_path / "set")
    assert (report["split"], report["samples"]) == ("validation", 4)
    options = {"output": tmp_path / "tuned.onnx", "lr": 0, "epochs": 1, "scale": False, "progress": False}
    history = claret.train(tmp_path / "model.onnx", tmp_path / "set", **options)
    assert history["val_loss"] == [pytest.approx(report["loss"])]
    assert claret.evaluate(tmp_path / "model.onnx", tmp_path / "set", split="train")["samples"] == 12


def test_batches_of_like_length_keep_the_loss_and_hold_little_padding(folder, monkeypatch):
    monkeypatch.setattr(spool, "_BYTES_IN_MEMORY", 1000)
    masks = []
    inputs = Decoder.inputs
    monkeypatch.setattr(Decoder, "inputs", lambda self, ids, mask: masks.append(mask) or inputs(self, ids, mask))
    pairs = varied_pairs(101)
    with claret.text.LanguageModel(folder) as model:
        history = model.fit(rows_of(pairs), epochs=2, lr=0)
    assert sum(mask.sum() for mask in masks) > 0.9 * sum(mask.size for mask in masks)
    assert history["loss"] == pytest.approx([served_loss(pairs)] * 2, 1e-5)


def test_classes_keep_the_order_that_parquet_gives_them(tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": ["z", "a", "m"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    labels = {"label": np.arange(9) % 3}
    numbers = {**dict(zip("abcde", normal(5, 9), strict=True)), **labels}
    pyarrow.parquet.write_table(pa.table(numbers), tmp_path / "plain.parquet")
    pyarrow.parquet.write_table(pa.table(numbers, metadata=metadata), tmp_path / "named.parquet")
    with pytest.warns(UserWarning, match=r"in this order: \['z', 'a', 'm'\]"):
        named = claret.evaluate(mlp(), tmp_path / "named.parquet")
    assert named["loss"] == claret.evaluate(mlp(), tmp_path / "plain.parquet")["loss"]
    assert claret.data.Table(tmp_path / "named.parquet", mlp()).classes == ["z", "a", "m"]

    texts = pa.table({"review": language.WORDS[:9], **labels}, metadata=metadata)
    pyarrow.parquet.write_table(texts, tmp_path / "texts.parquet")
    with claret.text.TextEncoder(language.write_folder(tmp_path / "base", language.encoder())) as encoder:
        encoder.fit(tmp_path / "texts.parquet", label="kind", column={"kind": "label"}, epochs=1)
        encoder.save(tmp_path / "tuned")
    assert json.loads((tmp_path / "tuned/config.json").read_text())["id2label"] == {"0": "z", "1": "a", "2": "m"}
