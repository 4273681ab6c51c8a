"""An encoder's head, loss and answers follow from its folder and its labels."""

import csv
import json

import numpy as np
import pytest
from scipy import special

import claret
from claret import losses, nn
from claret.session.tasks.labels.problem_types import Head
from claret.text import TextEncoder
from tests.support import language
from tests.support.models import serve

TEXTS = ["a good film", "my parcel is bad", "help with the screen", "very wrong invoice"]
MOODS = {"id2label": {"0": "sad", "1": "glad"}}
TOPICS = {"id2label": {"0": "z", "1": "y", "2": "x"}, "problem_type": "multi_label_classification"}
RAW = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CLARET_DEVICE", "cpu")
    return language.write_folder(tmp_path / "base", language.encoder(), None)


def with_head(folder, count, config, name="logits"):
    nn.attach(folder / "model.onnx", lambda x: {name: nn.Dense(count)(x[:, 0])}).save(folder / "model.onnx")
    (folder / "config.json").write_text(json.dumps(config))
    return TextEncoder(folder)


def served_logits(folder):
    ids = [np.array([language.tokenizer().encode(text).ids]) for text in TEXTS]
    return np.array([serve(folder / "model.onnx", {"input_ids": x, "attention_mask": x * 0 + 1})[0][0] for x in ids])


def rows_with(labels):
    return [{"text": text, "y": label} for text, label in zip(TEXTS, labels, strict=True)]


def learn(encoder, rows, label="y", **options):
    """The encoder that its saved folder gives."""
    encoder.fit(rows, label=label, epochs=40, lr=0.03, **options)
    encoder.save(tuned := encoder.folder.root.with_name(f"{encoder.folder.root.name}-tuned"))
    result = TextEncoder(tuned)
    np.testing.assert_allclose(result.score(TEXTS), encoder.score(TEXTS), rtol=1e-5)
    return result


@pytest.mark.parametrize(
    ("count", "config", "activation"),
    [
        (2, MOODS, lambda x: special.softmax(x, 1)),
        (3, TOPICS, special.expit),
        (2, {"problem_type": "regression"}, lambda x: x),
        (1, {}, lambda x: special.expit(x[:, 0])),
        (1, RAW, lambda x: x[:, 0]),
        (1, {"problem_type": "regression"}, lambda x: x[:, 0]),
        (1, RAW | {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}, lambda x: np.tanh(x[:, 0])),
    ],
)
def test_scores_have_the_activation_that_the_folder_states(folder, count, config, activation):
    encoder = with_head(folder, count, config)
    np.testing.assert_allclose(encoder.score(TEXTS), activation(served_logits(folder)), atol=1e-5)
    with pytest.raises(claret.InputError, match="no embeddings"):
        encoder.embed(TEXTS)


def test_a_classifier_is_known_by_its_architecture_too(folder):
    encoder = with_head(folder, 2, MOODS | {"architectures": ["BertForSequenceClassification"]}, "output_0")
    assert encoder.classify(TEXTS) == [["sad", "glad"][at] for at in served_logits(folder).argmax(1)]
    assert learn(encoder, rows_with("abca")).classify(TEXTS) == list("abca")


def test_a_reranker_has_no_classes(folder):
    with pytest.raises(claret.InputError, match="call `score`"):
        with_head(folder, 1, {}).classify(TEXTS)


@pytest.mark.parametrize("name", ["start_logits", "output_0"])
def test_a_number_for_each_token_is_no_embedding(folder, name):
    nn.attach(folder / "model.onnx", lambda x: {name: x[:, :, 0]}).save(folder / "model.onnx")
    with pytest.raises(claret.ModelError, match="scores each token"):
        TextEncoder(folder).embed(TEXTS)


@pytest.mark.parametrize(
    ("labels", "loss"),
    [
        ([["a", "b"], [], ["B"], ["c"]], None),
        (["['a', 'b']", "", '["b"]', "['c']"], None),
        (["a|b", "", "b", "c"], losses.BCEWithLogits()),
        ([[0, 1], [], [1], [2]], None),
        (np.array([[1, 1, 0], [0, 0, 0], [0, 1, 0], [0, 0, 1]]), None),
    ],
)
def test_several_labels_in_each_spelling(folder, labels, loss):
    tuned = learn(TextEncoder(folder), rows_with(labels), loss=loss)
    first, second, third = tuned.classes
    assert tuned.classify(TEXTS) == [[first, second], [], [second], [third]]


def test_columns_of_labels_meet_their_outputs_by_name(folder, command, tmp_path):
    with_head(folder, 3, TOPICS)
    lines = [f"{text},{flags}" for text, flags in zip(TEXTS, ["1,1,0", "0,0,0", "0,1,0", "0,0,1"], strict=True)]
    (tmp_path / "rows.csv").write_text("\n".join(["text,x,y,z", *lines]))
    assert not command("train base --data rows.csv --label x,y,z --output tuned --lr 0.03 --epochs 40")[0]
    assert not command("run tuned --input rows.csv --output answers.csv")[0]
    with (tmp_path / "answers.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [json.loads(row["labels"]) for row in rows] == [["y", "x"], [], ["y"], ["z"]]
    scores = [[float(row[f"score_{name}"]) for name in "zyx"] for row in rows]
    np.testing.assert_allclose(scores, special.expit(served_logits(tmp_path / "tuned")), atol=1e-5)


@pytest.mark.parametrize("config", [None, MOODS])
def test_large_numbers_are_learnt_and_served_in_their_own_units(folder, config):
    prices = [250_000.5, 310_000, 190_000, 420_000]
    tuned = learn(with_head(folder, 2, config) if config else TextEncoder(folder), rows_with(prices))
    np.testing.assert_allclose(served_logits(tuned.folder.root)[:, 0], prices, rtol=0.1)
    np.testing.assert_allclose(tuned.score(TEXTS), prices, rtol=0.1)
    assert learn(tuned, rows_with("abca")).classify(TEXTS) == list("abca")


@pytest.mark.parametrize(
    ("config", "labels", "is_logit", "is_sigmoid"),
    [
        ({}, [0.9, 0.1, 0.75, 0.3], True, True),
        (RAW, [True, False, True, False], True, False),
        ({}, [4.5, 0.5, 3, 1], False, False),
        ({"problem_type": "regression"}, [1, 0, 2, 0], False, False),
    ],
)
def test_a_reranker_trains_its_own_head_on_scores(folder, config, labels, is_logit, is_sigmoid):
    encoder, logits, wanted = with_head(folder, 1, config), served_logits(folder)[:, 0], np.float32(labels)
    each = np.logaddexp(0, logits) - wanted * logits if is_logit else (logits - wanted) ** 2
    assert encoder.fit(rows_with(labels), label="y", epochs=1)["loss"][0] == pytest.approx(each.mean(), rel=1e-4)
    tuned = learn(encoder, rows_with(labels))
    logits = served_logits(tuned.folder.root)[:, 0]
    np.testing.assert_allclose(tuned.score(TEXTS), special.expit(logits) if is_sigmoid else logits, atol=1e-4)


@pytest.mark.parametrize("labels", [[1, 0, 1, 1], ["1.0", "0.0", "1", "1"], ["Glad", "SAD", "glad", "glad"]])
def test_more_training_keeps_each_classs_output(folder, labels):
    encoder = with_head(folder, 2, MOODS)
    want = -special.log_softmax(served_logits(folder), 1)[range(4), [1, 0, 1, 1]].mean()
    history = encoder.fit(rows_with(labels), label="y", epochs=1, lr=1e-9, validation=rows_with(np.array([1, 0, 1, 1])))
    assert [history["loss"][0], history["val_loss"][0]] == pytest.approx([want, want], rel=1e-4)
    assert encoder.classes == ["sad", "glad"]


def test_an_added_class_comes_after_the_known_ones(folder):
    encoder, before = with_head(folder, 2, MOODS | {"num_labels": 2}), served_logits(folder)
    encoder.fit(rows_with(["glad", "sad", "angry", "sad"]), label="y", epochs=1, lr=1e-9)
    encoder.save(tuned := folder.with_name("tuned"))
    np.testing.assert_allclose(served_logits(tuned)[:, :2], before, atol=1e-5)
    config = json.loads((tuned / "config.json").read_text())
    assert (list(config["id2label"].values()), config["num_labels"]) == (["sad", "glad", "angry"], 3)


def test_numbered_classes_are_in_the_order_of_their_numbers(folder):
    encoder = TextEncoder(folder)
    encoder.fit([{"text": "help", "y": at} for at in range(12)], label="y", epochs=1)
    assert encoder.classes == list(map(str, range(12)))


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ([1995, 2004, 1987, 2020], "whole numbers.*cross-entropy.*mse"),
        (["a", "b", "a,b", "b"], "one class or several"),
        ([[1, 0], [0, 1], [1, 0], [0, 1]], "exactly one class"),
        ([[3, 4], [0, 1], [2, 0], [5, 1]], "equally many"),
        (["0.5", "0.25", "n/a", "1"], "'n/a'"),
        (["0,5", "0,25", "3", "1,75"], "'0,5'"),
        (["a", "", "b", "a"], "row 2 has nothing"),
        ([0.5, float("nan"), 1, 2], "row 2 has nothing"),
        ([0.5, float("inf"), 1, 2], "row 2 has inf"),
    ],
)
def test_labels_that_could_mean_two_things_stop_the_job(folder, labels, words):
    with pytest.raises(claret.InputError, match=words):
        TextEncoder(folder).fit(rows_with(labels), label="y")


def test_the_loss_says_what_labels_mean(folder):
    years = [1995, 2004, 1987, 2020]
    with pytest.raises(claret.InputError, match="gives one score"):
        with_head(folder, 1, {}).fit(rows_with(years), label="y")
    tuned = learn(TextEncoder(folder), rows_with(years), loss=losses.CrossEntropy())
    assert tuned.classify(TEXTS) == list(map(str, years))
    np.testing.assert_allclose(learn(tuned, rows_with(years), loss=losses.L1()).score(TEXTS), years, atol=4)


def test_a_label_is_not_taken_for_the_second_text_of_a_pair(folder):
    with pytest.raises(claret.InputError, match="label='label'"):
        TextEncoder(folder).fit([{"text": "help", "label": "good"}, {"text": "a film", "label": "bad"}])


def test_validation_cannot_number_classes_that_are_new(folder):
    with pytest.raises(claret.InputError, match="unknown class '0'"):
        TextEncoder(folder).fit(rows_with("abab"), label="y", validation=rows_with([0, 1, 0, 1]))


def test_a_pair_among_single_texts_keeps_its_second(folder):
    encoder = with_head(folder, 2, MOODS)
    np.testing.assert_allclose(encoder.score(["help", ("a", "film")])[1], encoder.score(["a film"])[0], atol=1e-6)


def test_the_command_takes_the_loss_and_asks_before_replacing_a_head(folder, command, tmp_path):
    with_head(folder, 2, MOODS)
    rows = [{"text": text, "label": year} for text, year in zip(TEXTS, [1995, 2004, 1987, 2020], strict=True)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    train = "train base --data rows.jsonl --output tuned"
    assert "--loss mse" in str(command(train))
    assert "--replace-head" in str(command(f"{train} --loss mse"))
    assert not command(f"{train} --loss mse --replace-head")[0]
    np.testing.assert_allclose(TextEncoder(tmp_path / "tuned").score(TEXTS), 2000, atol=50)


def test_a_resumed_run_keeps_the_checkpoints_order_of_classes(folder, tmp_path):
    with_head(folder, 2, MOODS)
    rows = rows_with(["sad", "glad", "glad", "glad"])
    options = {"label": "y", "schedule": "constant", "progress": False, "output": tmp_path / "tuned"}
    claret.train(folder, rows, epochs=1, checkpoint=tmp_path / "run.claret", **options)
    want = claret.train(folder, rows, epochs=2, **options)
    (folder / "config.json").write_text(json.dumps({"id2label": {"0": "glad", "1": "sad"}}))
    assert claret.train(folder, rows, epochs=2, resume=tmp_path / "run.claret", **options) == want


def test_a_very_long_pair_is_cut_as_a_shorter_one(folder):
    encoder = with_head(folder, 2, MOODS | {"max_position_embeddings": 8})
    with pytest.warns(UserWarning, match="longer than 8"):
        long, short = encoder.score([("a film " * 10**6, "very bad " * 10**6), ("a film a film", "very bad very bad")])
    np.testing.assert_allclose(long, short, atol=1e-6)


def test_classes_that_were_trained_as_exclusive_stay_so(folder):
    with_head(folder, 3, TOPICS).model.with_metadata({"claret.classes": '["a", "b", "c"]'}).save(folder / "model.onnx")
    (folder / "sentence_bert_config.json").write_text('{"transformer_task": "sequence-classification"}')
    assert TextEncoder(folder).classify(TEXTS) == ["abc"[at] for at in served_logits(folder).argmax(1)]


def test_a_binary_heads_classes_go_by_their_numbers(tmp_path):
    config = {"id2label": {"1": "glad", "0": "sad"}, "problem_type": "single_label_classification"}
    assert Head(1, config, tmp_path, "logits").stated.names == ["sad", "glad"]


def test_a_second_round_reads_the_texts_that_the_first_did(folder):
    rows = [{"id": at, "review": text, "y": "ab"[at % 2]} for at, text in enumerate(TEXTS)]
    assert learn(learn(TextEncoder(folder), rows, text="review"), rows).classify(TEXTS) == list("abab")


def test_a_row_with_a_weight_is_refused_unless_that_is_its_label(folder):
    rows = [row | {"Weight": 1 + at // 2} for at, row in enumerate(rows_with("abab"))]
    tagged = [{"tokens": ["a", "film"], "ner_tags": ["O", "B-X"], "sample_weight": 0}]
    with pytest.raises(claret.InputError, match="row 3 has a `weight`"):
        TextEncoder(folder).fit(rows, label="y")
    with pytest.raises(claret.InputError, match="row 1 has a `sample_weight`"):
        TextEncoder(folder).fit(tagged)
    for options, classes in ({"label": "y", "ignore_column": "weight"}, ["a", "b"]), ({"label": "weight"}, ["1", "2"]):
        (encoder := TextEncoder(folder)).fit(rows, max_steps=1, **options)
        assert encoder.classes == classes


@pytest.mark.parametrize(("name", "value"), [("label", False), ("label", "-1"), ("score", 0.0)])
def test_a_pair_that_does_not_match_is_not_learnt_as_a_match(folder, name, value):
    rows = [{"a": TEXTS[0], "b": text, name: x} for text, x in zip(TEXTS, (1, value), strict=False)]
    options = {"text": ["a", "b"], "loss": losses.Contrastive(), "max_steps": 1}
    with pytest.raises(claret.InputError, match=f"row 2 has .* as its `{name}`"):
        TextEncoder(folder).fit(rows, **options)
    assert TextEncoder(folder).fit(rows, ignore_column=name, **options)["loss"][0] > 0


def test_half_of_a_pair_is_not_scored_alone(folder):
    nn.attach(folder / "model.onnx", lambda x: {"logits": nn.Dense(1)(nn.mean(x, 1))}).save(folder / "model.onnx")
    (folder / "config.json").write_text(json.dumps(RAW))
    pair, alone = TextEncoder(folder).score([TEXTS[:2], TEXTS[0]], batch_size=1)
    assert claret.run(folder, [{"text": TEXTS[0], "text_pair": TEXTS[1]}])[0]["score"] == pytest.approx(pair)
    assert pair != pytest.approx(alone)
    with pytest.raises(claret.InputError, match="give --text query --text text"):
        claret.run(folder, [{"query": TEXTS[0], "text": TEXTS[1]}])


@pytest.mark.parametrize("option", [{"language": "de"}, {"image_size": 8}, {"mean": 0.5}, {"labels": "y.npy"}])
def test_an_option_that_the_task_would_not_read_is_refused(folder, option):
    with pytest.raises(claret.InputError, match=f"--{next(iter(option)).replace('_', '-')} needs .* prediction"):
        with_head(folder, 2, MOODS).evaluate(rows_with([0, 1, 0, 1]), label="y", **option)
