"""An encoder learns the tags of words, finds entities, and is measured by them."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import tokenizers
from scipy import special

import claret
from claret import InputError
from claret.session.tasks.encoders.words import Sentence
from claret.session.tasks.labels.tags import EntityScore, Scheme
from claret.text import TextEncoder
from tests.support import language
from tests.support.models import serve
from tests.support.pretrained import TEXT, write_checkpoint

BERT = TEXT | {"model_type": "bert", "architectures": ["BertModel"]}
TAGS = ["O", "B-THING", "I-THING", "B-PLACE"]
TAG_OF = {"parcel": "B-THING", "screen": "B-THING", "one": "I-THING", "desk": "B-PLACE"}
TEXTS = ["my parcel one is bad", "the desk is wrong", "help with the screen one", "a screen desk"]
ROWS = [{"tokens": x.split(), "ner_tags": [TAG_OF.get(word, "O") for word in x.split()]} for x in TEXTS]
NUMBERED = [row | {"ner_tags": list(map(TAGS.index, row["ner_tags"]))} for row in ROWS]
WORDS = np.random.default_rng(0).choice(" ".join(TEXTS).split(), (60, 6)).tolist()
MIXED = [{"tokens": words, "ner_tags": [TAG_OF.get(word, "O") for word in words]} for words in WORDS]
QUICKLY = {"epochs": 20, "lr": 0.02, "validation_share": 0, "progress": False}


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLARET_DEVICE", "cpu")


def write_base(kind):
    if kind == "onnx":
        return language.write_folder(Path("base"), language.encoder(), None)
    return write_checkpoint(Path("base"), BERT)


def write_tagger(tags=TAGS):
    named = {"architectures": ["BertForTokenClassification"], "id2label": dict(enumerate(tags))}
    return write_checkpoint(Path("tagger"), BERT | named)


def spans(entities):
    return [(x["entity_group"], x["word"], x["start"], x["end"]) for x in entities]


@pytest.mark.parametrize("kind", ["onnx", "checkpoint"])
def test_a_new_head_learns_tags_and_finds_entities(kind, command):
    write_base(kind)
    claret.train("base", MIXED, **QUICKLY)
    Path("rows.jsonl").write_text(json.dumps({"id": 7, "text": "my  parcel one is a desk"}))
    assert not command("run tuned --input rows.jsonl --output answers.jsonl")[0]
    answer = json.loads(Path("answers.jsonl").read_text())
    assert (answer["id"], spans(answer["entities"])) == (7, [("THING", "parcel one", 4, 14), ("PLACE", "desk", 20, 24)])
    tuned = TextEncoder("tuned")
    assert tuned.classes == ["O", "B-PLACE", "B-THING", "I-THING"]
    assert tuned.entities([answer["text"]]) == [answer["entities"]]
    assert tuned.tag([["desk", "", "is"], []]) == [["B-PLACE", "O", "O"], []]
    report = tuned.evaluate(ROWS)
    assert (report["f1"], report["classes"]["THING"]["support"]) == (1, 3)
    if kind == "onnx":
        ids = np.array([language.tokenizer().encode("desk").ids])
        logits = serve(Path("tuned/model.onnx"), {"input_ids": ids, "attention_mask": ids * 0 + 1})[0]
        assert tuned.entities(["desk"])[0][0]["score"] == pytest.approx(special.softmax(logits[0, 0])[1], abs=1e-5)
    with pytest.raises(InputError, match="call `entities`"):
        tuned.classify(TEXTS)


@pytest.mark.filterwarnings("ignore:.*no known counterpart in PEFT")
@pytest.mark.parametrize("kind", ["onnx", "checkpoint"])
def test_an_adapter_carries_the_head_and_heads_replace_each_other(kind):
    encoder = TextEncoder(write_base(kind))
    encoder.fit(ROWS, lora="*", epochs=2)
    encoder.save_adapter("adapter")
    assert TextEncoder("base", "adapter").evaluate(ROWS)["loss"] == pytest.approx(encoder.evaluate(ROWS)["loss"])
    if kind == "checkpoint":
        assert json.loads(Path("adapter/adapter_config.json").read_text())["task_type"] == "TOKEN_CLS"
    encoder = TextEncoder("base")
    for rows, label in (ROWS, None), ([{"text": x, "y": len(x) / 3} for x in TEXTS], "y"), (ROWS, None):
        encoder.fit(rows, label=label, epochs=1)
        encoder.save("tuned")
        want = dict(encoder.evaluate(rows, label=label))
        # Saving folds a regression's scale into the head's weights, which rounds them.
        assert dict(TextEncoder("tuned").evaluate(rows, label=label)) == (pytest.approx(want) if label else want)


def test_new_tags_follow_the_known_ones_and_a_run_resumes():
    before = TextEncoder(write_tagger(TAGS[:3])).model.values("classifier.weight")
    with pytest.raises(InputError, match=r"\['B-PLACE'\], which the model lacks; pass --replace-head"):
        claret.train("tagger", ROWS, **QUICKLY)
    with pytest.raises(InputError, match="row 2 has the unknown tag 'B-PLACE'"):
        claret.evaluate("tagger", ROWS)
    options = QUICKLY | {"lr": 0, "epochs": 1, "replace_head": True, "schedule": "constant"}
    claret.train("tagger", ROWS, checkpoint="run.claret", **options)
    assert len(claret.train("tagger", ROWS, resume="run.claret", **options | {"epochs": 2})["f1"]) == 2
    tuned = TextEncoder("tuned")
    assert tuned.classes == TAGS
    np.testing.assert_array_equal(tuned.model.values("classifier.weight")[:3], before)


def test_each_spelling_of_tags_gives_the_same_figures():
    write_tagger()
    wanted = claret.evaluate("tagger", ROWS)
    with pytest.warns(UserWarning, match="read in the model's order"):
        assert claret.evaluate("tagger", NUMBERED) == wanted
    reversed_rows = [row | {"ner_tags": [3 - x for x in row["ner_tags"]]} for row in NUMBERED]
    assert claret.evaluate("tagger", reversed_rows, tags=",".join(TAGS[::-1])) == wanted
    features = {"ner_tags": {"_type": "List", "feature": {"_type": "ClassLabel", "names": TAGS[::-1]}}}
    table = pa.Table.from_pylist(reversed_rows, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, "rows.parquet")
    assert claret.evaluate("tagger", "rows.parquet") == wanted
    for spell in json.dumps, str, lambda x: str(np.array(x)), " ".join:
        lines = [",".join('"' + spell(x).replace('"', '""') + '"' for x in row.values()) for row in ROWS]
        Path("rows.csv").write_text("\n".join(["Tokens,NER_tags", *lines]))
        assert claret.evaluate("tagger", "rows.csv") == wanted


def test_numbers_are_the_outputs_of_a_new_head():
    encoder = TextEncoder(write_base("onnx"))
    with pytest.warns(UserWarning, match="name them as in --tags"):
        encoder.fit(NUMBERED, epochs=1)
    assert encoder.classes == [f"LABEL_{at}" for at in range(4)]
    encoder.fit(NUMBERED, tags=TAGS, epochs=1)
    assert encoder.classes == TAGS


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"tokens": ["a", "desk"], "ner_tags": ["O"]}, "has 2 words, but 1 tags"),
        ({"tokens": ["a"]}, "has no 'ner_tags'"),
        ({"tokens": [None], "ner_tags": ["O"]}, "has None among its 'tokens'"),
        ({"tokens": ["a"], "ner_tags": [["O"]]}, "has .'O'. among its 'ner_tags'"),
        ({"tokens": ["a"], "ner_tags": [4]}, "has the tag 4, but the tags count from 0 to 3"),
    ],
)
def test_a_bad_row_is_refused_by_its_line(row, cause):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, [ROWS[0], row])))
    with pytest.raises(InputError, match=f"rows.jsonl: line 2 {cause}"):
        claret.train(write_tagger(), "rows.jsonl", tags=TAGS)


def test_a_text_past_the_models_limit_is_tagged_whole():
    claret.train(write_base("onnx"), MIXED, **QUICKLY)
    row = {name: [x for row in ROWS for x in row[name]] * 20 for name in ROWS[0]}
    tuned = TextEncoder("tuned")
    assert tuned.tag([row["tokens"]]) == [row["ner_tags"]]
    for limit in None, 9:
        report = tuned.evaluate([row], max_length=limit)
        assert [x["support"] for x in report["classes"].values()] == [40, 60]
        assert (report["f1"], report["samples"] > 5) == (1, True)


@pytest.mark.parametrize("kind", ["BertWordPiece", "ByteLevelBPE", "SentencePieceBPE"])
def test_a_word_is_tagged_at_its_first_token(kind):
    made = getattr(tokenizers, f"{kind}Tokenizer")()
    made.train_from_iterator(["the parcel is late", "zone parts"], vocab_size=270, min_frequency=1, show_progress=False)
    folder = write_base("onnx")
    made.save(str(folder / "tokenizer.json"))
    tokenizer = TextEncoder(folder).tokenizer
    words = ["the", "parcelzone", "ez", "late"]
    encoding = tokenizer.encode(text := " ".join(words))
    firsts = [encoding.word_ids.index(at) for at in range(len(words))]
    for given in words, None:
        sentence = Sentence(tokenizer, text, encoding, given)
        assert [window.places for window in sentence.cut(64)] == [firsts]
        assert sentence.describe(slice(1, 3))["word"].strip() == "parcelzone ez"
    spaced = Sentence(tokenizer, text := "the   late  ", tokenizer.encode(text), None)
    assert [text[: spaced.describe(slice(at, at + 1))["end"]] for at in range(len(spaced.words))] == [
        "the",
        "the   late",
    ]


@pytest.mark.parametrize(
    ("truth", "answers", "counts"),
    [
        ("B-a I-a O B-b", "B-a I-a O I-b", [2, 2, 2]),
        ("B-a I-a B-a O", "B-a I-a I-a O", [0, 1, 2]),
        ("B-a I-b I-b O", "B-a I-a I-b O", [0, 2, 2]),
        ("B-a E-a S-a I-a", "B-a E-a I-a I-a", [1, 2, 3]),
    ],
)
def test_an_entity_is_found_if_its_kind_and_ends_are_right(truth, answers, counts):
    tags = sorted({*truth.split(), *answers.split()})
    labels, found = (np.array([list(map(tags.index, x.split()))]) for x in (truth, answers))
    kept = EntityScore(Scheme(tags)).keep(np.eye(len(tags))[found], labels, [])
    assert kept[0].sum((0, 2)).tolist() == counts
