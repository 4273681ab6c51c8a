import csv
import itertools

import numpy as np
import pytest

import claret
from claret.text import TextEncoder
from tests.support import language
from tests.support.models import serve

THINGS = ["invoice", "password", "parcel", "screen"]
REVIEWS = [
    (f"{a} {x} is {b}{y}", y) for a, x, b, y in itertools.product(["my", "the"], THINGS, ["", "very "], ["good", "bad"])
]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CLARET_DEVICE", "cpu")
    return language.write_folder(tmp_path / "base", language.encoder(), None, "onnx/model.onnx")


def served_embedding(path, text):
    ids = np.array([language.tokenizer().encode(text).ids])
    mean = serve(path, {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0][0].mean(0)
    return mean / np.linalg.norm(mean)


def write_table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def test_an_embedding_is_the_mean_over_its_own_tokens(folder):
    texts = ["my parcel is very very bad", "help", "a good film"]
    want = [served_embedding(folder / "onnx/model.onnx", text) for text in texts]
    np.testing.assert_allclose(TextEncoder(folder).embed(texts, batch_size=2), want, atol=1e-6)


def test_the_commands_make_a_classifier_and_label_a_table(folder, command, tmp_path):
    write_table(tmp_path / "train.csv", [("review", "mood"), *REVIEWS])
    write_table(tmp_path / "new.csv", [("id", "review"), ("=1+1", "a good film"), ("2", "a bad film")])
    options = "--text review --label mood --replace-head --lr 0.02 --epochs 10"
    assert not command(f"train base --data train.csv --output tuned {options}")[0]
    assert not command("run tuned --input new.csv --output answers.csv")[0]
    with (tmp_path / "answers.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["label"] for row in rows] == ["good", "bad"]
    assert not rows[0]["id"].startswith("=")  # a spreadsheet would run it
    ids = np.array([language.tokenizer().encode("a bad film").ids])
    logits = serve(tmp_path / "tuned/onnx/model.onnx", {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0]
    assert TextEncoder(tmp_path / "tuned").classes[logits.argmax()] == "bad"


def test_pairs_train_embeddings_that_find_each_other(folder, command, tmp_path):
    pairs = [(f"my {x}", f"desk {y}") for x, y in zip(THINGS, ["one", "two", "three", "four"], strict=True)]
    write_table(tmp_path / "pairs.csv", [("question", "answer"), *pairs])
    options = "--loss contrastive --lr 0.05 --epochs 20 --validation-share 0"
    assert not command(f"train base --data pairs.csv --output tuned {options}")[0]
    found = []
    for name in "base", "tuned":
        first, second = (
            np.array([served_embedding(tmp_path / name / "onnx/model.onnx", text) for text in side])
            for side in zip(*pairs, strict=True)
        )
        found.append((first @ second.T).argmax(1).tolist())
    assert found[0] != found[1] == [0, 1, 2, 3]


def test_a_missing_column_is_named(folder):
    with pytest.raises(claret.InputError, match=r"row 1 has no 'label'.*labl"):
        TextEncoder(folder).fit([{"text": "one", "labl": "a"}], label="label")
