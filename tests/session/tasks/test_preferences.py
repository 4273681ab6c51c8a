"""DPO as a job: its rows, its reference, and its figures."""

import json
import math

import numpy as np
import pytest

import claret
from claret.session.data.rows import read_rows
from claret.session.tasks.kinds.preference import _Recorder
from claret.session.tasks.text.examples import IGNORED
from claret.session.tasks.text.preference_rows import pairs_of
from claret.text import LanguageModel
from tests.support import gguf_models, language

ROWS = [
    {"prompt": "the rain", "chosen": "stays in the plain", "rejected": "others start"},
    {"prompt": "the user and the assistant", "chosen": "say that", "rejected": "say another thing in 2012"},
    {"prompt": "it's in the north", "chosen": "and then", "rejected": "there is interest"},
]
QUIET = {"validation_share": 0, "progress": False}


@pytest.fixture(autouse=True)
def _on_numpy(monkeypatch, tmp_path, _clean_environment):
    monkeypatch.setenv("CLARET_DEVICE", "cpu")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def base(tmp_path):
    return gguf_models.write_checkpoint(tmp_path / "base", num_hidden_layers=1)


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def margins(source, tokenizer):
    """How much likelier each chosen answer is, from the logits of each text alone."""

    def score(prompt, answer):
        start = tokenizer.encode(tokenizer.render(chat(prompt), True), special=False).ids
        ids = start + tokenizer.encode(f"{answer}<|im_end|>", special=False).ids
        logits = gguf_models.logits(source, ids[:-1])
        return (logits[range(len(logits)), ids[1:]] - np.logaddexp.reduce(logits, 1))[len(start) - 1 :].sum()

    return np.array([score(x["prompt"], x["chosen"]) - score(x["prompt"], x["rejected"]) for x in ROWS])


def test_the_command_learns_preferences_and_evaluate_measures_them(base, command, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    code, printed = command("train base --data rows.jsonl --validation-data rows.jsonl --adapter adapter")
    assert (code, "--lr 5e-05" in printed) == (0, True)
    tokenizer = LanguageModel(base).tokenizer
    tuned = margins("tuned", tokenizer)
    gains = tuned - margins(base, tokenizer)
    assert gains.min() > 0.01
    report = claret.evaluate(base, "rows.jsonl", adapter="adapter", beta=2, batch_size=2)
    assert report["loss"] == pytest.approx(np.logaddexp(0, -2 * gains).mean(), abs=2e-4)
    assert (report["accuracy"], report["likelihood_accuracy"]) == (1, np.mean(tuned > 0))
    with pytest.warns(UserWarning, match="its own reference"):
        assert claret.evaluate("tuned", "rows.jsonl")["accuracy"] == 0.5
    model = LanguageModel(base)
    model.fit(ROWS)
    model.save("from_python")
    np.testing.assert_allclose(margins("from_python", tokenizer), tuned, atol=1e-3)


@pytest.mark.parametrize("kind", ["adapter", "int4", "dropout"])
def test_the_reference_is_the_model_as_it_came(tmp_path, kind):
    base = gguf_models.write_checkpoint(tmp_path / "base", "gpt2" if kind == "dropout" else "llama")
    model = LanguageModel(base, weights="int4" if kind == "int4" else None)
    if kind == "adapter":
        with gguf_models.with_random_adapter(base) as trainer:
            trainer.save_adapter("adapter/")
        model.load_adapter("adapter")
    for _ in range(2):  # a second run begins from the first one's result
        first, second = model.fit(ROWS, epochs=2, lr=1e-3)["loss"]
        assert second < first == pytest.approx(math.log(2), abs=1e-4)


class Stop(claret.callbacks.Callback):
    def on_epoch_begin(self, progress):
        if progress.epoch == 2:
            raise KeyboardInterrupt


@pytest.mark.parametrize("options", [{}, {"trainable": "*"}])
def test_a_resumed_run_keeps_its_reference(base, options):
    options = options | QUIET | {"lr": 1e-3, "batch_size": 2, "beta": 0.5, "validation_data": ROWS[:1]}
    want = claret.train(base, ROWS, output="whole", callbacks=[], **options)
    with pytest.raises(KeyboardInterrupt):
        claret.train(base, ROWS, checkpoint="run.claret", callbacks=[Stop()], **options)
    with pytest.raises(claret.InputError, match="row 2 is new to the checkpoint"):
        claret.train(base, [ROWS[0], ROWS[1] | {"chosen": "rain"}], resume="run.claret", **options)
    # The reference does not come from the model that is named.
    assert claret.train("whole", ROWS, resume="run.claret", callbacks=[], **options) == want


class SaveAndStop(claret.callbacks.Callback):
    def on_step_end(self, progress):
        progress.session.save("stopped.claret")
        raise KeyboardInterrupt


def test_the_reference_scores_only_the_pairs_that_max_steps_will_use(base, monkeypatch):
    rows = [row | {"prompt": row["prompt"] + " and" * count} for count in range(8) for row in ROWS]
    scored = []
    measure = _Recorder.measure
    monkeypatch.setattr(_Recorder, "measure", lambda *x: scored.append(len(x[1]) // 2) or measure(*x))

    def train(**changes):
        scored.clear()
        options = {"lr": 1e-3, "batch_size": 2, "max_steps": 3, "validation_share": 0.1, "callbacks": []}
        return claret.train(base, rows, **QUIET | options | changes), sum(scored)

    want, count = train(checkpoint="run.claret")
    assert count == len(rows)
    got, count = train()
    assert count == 3 * 2 + 2
    with pytest.raises(KeyboardInterrupt):
        train(callbacks=[SaveAndStop()])
    for history in got, train(resume="stopped.claret")[0]:
        np.testing.assert_allclose([history[x] for x in want], list(want.values()), atol=1e-5)
    with pytest.raises(claret.InputError, match="scored only the rows for its --max-steps"):
        train(resume="stopped.claret", max_steps=4)
    assert np.isfinite(train(resume="run.claret", max_steps=6)[0]["loss"]).all()


@pytest.fixture
def encode(tmp_path):
    """Gives each side's prompt and answer as words."""
    tokenizer = LanguageModel(language.write_folder(tmp_path / "base", language.fused_decoder())).tokenizer

    def words(example):
        count = example.labels.count(IGNORED)
        return tuple(tokenizer.decode(x, keeps_special=True) for x in (example.ids[:count], example.labels[count:]))

    def run(*rows, limit=64):
        return [(words(x.chosen), words(x.rejected)) for x in pairs_of(read_rows(rows), tokenizer, 1, None, limit)]

    return run


GOOD, BAD = chat("help", "a good film"), chat("help", "a bad film")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "help", "chosen": "a good film", "rejected": "a bad film"},
        {"Question": "help", "Chosen": "a good film", "Rejected": "a bad film", "system": ""},
        {"prompt": GOOD[:1], "chosen": GOOD[1:], "rejected": "a bad film"},
        {"chosen": GOOD, "rejected": BAD},
        {"chosen": json.dumps(GOOD), "rejected": json.dumps(BAD)},
        {"chosen": json.dumps(GOOD, indent=1), "rejected": json.dumps(BAD, indent=1)},
        {"chosen": str(GOOD), "rejected": str(np.array(BAD))},
        {"instruction": "help", "chosen": "a good film", "rejected": "a bad film"},
        {"prompt": "help", "chosen": GOOD, "rejected": BAD, "messages": GOOD, "score_chosen": 8},
        {"prompt": GOOD[:1], "chosen": GOOD, "rejected": BAD},
        {"conversations": [{"from": "human", "value": "help"}], "chosen": GOOD[1], "rejected": BAD[1]},
    ],
)
def test_each_form_of_row_gives_the_same_pair(encode, row):
    prompt = "<user> help <end> <assistant>"
    assert encode(row) == [((prompt, "a good film <end>"), (prompt, "a bad film <end>"))]


def test_an_instruction_keeps_its_context_and_history(encode):
    row = {
        "instruction": "help",
        "context": "my parcel",
        "history": [["one", "two"]],
        "chosen": "good",
        "rejected": "bad",
    }
    assert encode(row)[0][0] == (
        "<user> one <end> <assistant> two <end> <user> help my parcel <end> <assistant>",
        "good <end>",
    )


@pytest.mark.parametrize("spell", [json.dumps, str, lambda x: np.array2string(np.array(x), 200)])
def test_a_table_may_hold_a_prompt_and_its_completion_as_messages(base, spell):
    turns = chat("the rain", "stays} {it's", "the user", "says that")
    listed, plain = ([{"prompt": write(turns[:3]), "completion": write(turns[3:])}] for write in (spell, list))
    model = LanguageModel(base)
    assert model.evaluate(listed) == model.evaluate(plain)
    got, want = (claret.run(base, rows, max_new_tokens=1, logprobs=0)[0]["logprobs"] for rows in (listed, plain))
    assert got == want


def test_only_what_follows_the_shared_part_counts(encode):
    texts = {"chosen": "the film is good", "rejected": "the film is very bad"}
    chats = {"chosen": chat("one", "two", "help", "good"), "rejected": chat("one", "two", "help", "bad")}
    plain, turns = encode(texts, chats)
    assert plain == (("the film is", "good <end>"), ("the film is", "very bad <end>"))
    assert turns[1] == ("<user> one <end> <assistant> two <end> <user> help <end> <assistant>", "bad <end>")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "help", "chosen": "good"}, "has no 'rejected'"),
        ({"query": "help", "chosen": "good", "rejected": "bad"}, "has no `prompt`"),
        ({"chosen": GOOD, "rejected": chat("one", "bad")}, "to be the same chat"),
        ({"prompt": "help", "chosen": "good", "rejected": "bad", "weight": 2}, "`weight`"),
        ({"system": "help", "chosen": "a good film", "rejected": "a bad film"}, "has `system`"),
    ],
)
def test_a_bad_row_is_named(encode, row, message):
    with pytest.raises(claret.InputError, match=f"row 2 .*{message}"):
        encode({"chosen": GOOD, "rejected": BAD}, row)


@pytest.mark.parametrize(("start", "message"), [("", "both answers are the same"), ("one " * 9, "differ only later")])
def test_a_pair_that_teaches_nothing_is_left_out(encode, start, message):
    row = {"prompt": "help", "chosen": f"{start}good", "rejected": f"{start}bad" if start else "good"}
    with pytest.warns(UserWarning, match=f"{message}; the first is row 2"):
        assert len(encode({"chosen": GOOD, "rejected": BAD}, row, limit=10)) == 1


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS, {"beta": 0}, "beta must be above 0"),
        (ROWS, {"loss": "mse"}, "train by DPO"),
        (ROWS, {"replace_head": True}, "--replace-head needs"),
        (ROWS, {"lora_dropout": 0.1}, "without dropout"),
        ([{"text": "the rain"}], {"beta": 0.2}, "--beta needs"),
    ],
)
def test_options_that_do_not_fit_are_refused(base, rows, options, message):
    with pytest.raises(claret.InputError, match=message):
        LanguageModel(base).fit(rows, **options)
