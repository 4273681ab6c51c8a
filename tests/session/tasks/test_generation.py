"""Generation settings, stops and threads. The expected texts are worked out by hand from a table of scores."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tokenizers

import claret
from claret.text import LanguageModel
from tests.support import language
from tests.support.language import SPECIAL, VOCABULARY, WORDS, served_answer, write_folder
from tests.support.models import model

ID = {word: at for at, word in enumerate(SPECIAL + WORDS)}
PROMPTS = ["my invoice is wrong", "help", "the screen is a very very bad screen", "one two"]
BUILT = {"eos_token_id": 1, "context_length": 64, "decoder": {"filename": "model.onnx"}}
# The likeliest words after each word, with scores of 4, 3 and 2. All others have 0.
SUCCESSORS = {
    "one": "two good", "two": "three bad", "three": "one <end>", "good": "film <end>", "bad": "film", "film": "<end> a",
    "a": "very", "very": "good", "<assistant>": "desk", "desk": "<system>", "<system>": "four", "four": "<end>",
}  # fmt: skip


@pytest.fixture(autouse=True)
def _on_numpy(monkeypatch, _clean_environment):
    monkeypatch.setenv("CLARET_DEVICE", "cpu")


def table_decoder(successors=SUCCESSORS, ids=ID):
    table = np.zeros((len(ids), len(ids)), np.float32)
    for word, following in successors.items():
        for rank, successor in enumerate(following.split()):
            table[ids[word], ids[successor]] = 4 - rank
    signature = f"(int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, T, {len(ids)}] logits)"
    return model(signature + "{ logits = Gather(table, input_ids) }", table=table)


def table_folder(path, template=None, **files):
    folder = write_folder(path / "base", table_decoder(), template)
    for name, entries in files.items():
        (folder / f"{name}.json").write_text(json.dumps(entries))
    return folder


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({}, "two three one two three"),
        ({"do_sample": True, "temperature": 50.0, "top_k": -1}, "two three one two three"),
        ({"max_new_tokens": 2}, "two three"),
        ({"max_new_tokens": None, "max_length": 4}, "two three one"),
        ({"repetition_penalty": 2.0}, "two three"),
        ({"encoder_repetition_penalty": 0.5}, "two three"),
        ({"no_repeat_ngram_size": 2}, "two three one good film"),
        ({"encoder_no_repeat_ngram_size": 1}, "two three"),
        ({"suppress_tokens": [ID["three"]]}, "two bad film"),
        ({"suppress_tokens": [ID["three"]], "min_new_tokens": 4}, "two bad film a very"),
        ({"suppress_tokens": [ID["three"]], "min_length": 4}, "two bad film"),
        ({"begin_suppress_tokens": [ID["two"]]}, "good film"),
        ({"bad_words_ids": [[ID["three"], ID["one"]], [ID["<end>"]]]}, "two three"),
        ({"sequence_bias": [[[ID["two"], ID["bad"]], 1.5]]}, "two bad film"),
        ({"forced_bos_token_id": ID["a"], "begin_suppress_tokens": [ID["a"]]}, "a very good film"),
        ({"forced_eos_token_id": ID["<end>"]}, "two three one two"),
        ({"exponential_decay_length_penalty": [1, 2.0]}, "two three"),
        ({"stop_strings": ["one two"]}, "two"),
        ({"stop_strings": "one"}, "two three one"),
        ({"eos_token_id": [ID["<end>"], ID["three"]]}, "two"),
    ],
)
@pytest.mark.parametrize("file", ["generation_config", "config"])
def test_a_published_setting_is_honoured(tmp_path, file, settings, want):
    folder = table_folder(tmp_path, **{file: {"max_new_tokens": 5} | settings})
    assert LanguageModel(folder).generate("one") == f" {want}"


def test_the_builders_defaults_do_not_hide_the_models_settings(tmp_path):
    built = {"model": BUILT, "search": {"max_length": 64, "repetition_penalty": 1.0, "top_k": 1}}
    folder = table_folder(tmp_path, genai_config=built, generation_config={"repetition_penalty": 2.0})
    assert LanguageModel(folder).generate("one") == " two three"
    built["search"]["repetition_penalty"] = 1.1
    (folder / "genai_config.json").write_text(json.dumps(built))
    assert LanguageModel(folder).generate("one", max_new_tokens=4) == " two three one two"


def test_the_users_settings_come_before_the_published_ones(tmp_path, command):
    folder = table_folder(tmp_path, generation_config={"repetition_penalty": 2.0, "max_new_tokens": 3})
    assert LanguageModel(folder).generate("one", repetition_penalty=1) == " two three one"
    assert LanguageModel(folder).generate("one", suppress_tokens=[ID["two"]]) == " good film"
    options = "--repetition-penalty 1 --max-new-tokens 4 --min-p 0.9"
    assert command(f"generate base --prompt one {options}")[1] == " two three one two\n"


def test_the_published_filters_are_the_defaults_of_sampling(tmp_path):
    model = LanguageModel(table_folder(tmp_path, generation_config={"top_k": 2, "max_new_tokens": 1}))
    assert {model.generate("one", temperature=9, seed=seed) for seed in range(20)} == {" two", " good"}
    assert len({model.generate("one", temperature=9, top_k=0, seed=seed) for seed in range(20)}) > 5


@pytest.mark.parametrize(
    "settings",
    [
        {"guidance_scale": 2},
        {"repetition_penalty": 0},
        {"bad_words_ids": [3]},
        {"forced_bos_token_id": VOCABULARY},
        {"eos_token_id": "<end>"},
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(tmp_path, settings):
    with pytest.raises(claret.ModelError, match=next(iter(settings))):
        LanguageModel(table_folder(tmp_path, generation_config=settings)).generate("one")


@pytest.mark.parametrize("key", ["novelty", "num_beams"])
def test_an_unknown_setting_or_a_search_gets_a_warning(tmp_path, key):
    with pytest.warns(UserWarning, match=key):
        assert LanguageModel(table_folder(tmp_path, generation_config={key: 4})).generate("good") == " film"


def test_an_answer_ends_with_its_turn_and_the_saved_folder_says_so(tmp_path):
    built = {"model": BUILT}
    template = language.TEMPLATE.replace("<end>", "<system>")
    folder = table_folder(tmp_path, template, config={"eos_token_id": 1, "min_length": 2}, genai_config=built)
    assert LanguageModel(folder).generate("one") == "desk"
    LanguageModel(folder).save(tmp_path / "saved")
    generation, genai = (json.loads((tmp_path / f"saved/{x}_config.json").read_text()) for x in ("generation", "genai"))
    assert generation == {"eos_token_id": [1, ID["<system>"]], "min_length": 2}
    assert genai["model"] == BUILT | {"eos_token_id": [1, ID["<system>"]]}


@pytest.mark.parametrize(
    ("stop", "want"),
    [("<system>", ["desk"]), ("k <system> f", ["des"]), ("<system> one", ["desk", "four"]), ("our", ["desk", "f"])],
)
def test_a_stop_string_may_hold_a_special_token(tmp_path, stop, want):
    model = LanguageModel(table_folder(tmp_path, language.TEMPLATE))
    assert model.generate("one", stop=stop).split() == want
    assert "".join(model.stream("one", stop=stop)) == model.generate("one", stop=stop)


def test_a_continuation_keeps_its_first_space_and_its_characters_whole(tmp_path):
    ids = {x: at for at, x in enumerate(["<pad>", "<end>", "▁", "a", "<0xC3>", "<0xA9>", "<0xC2>", "<0xB5>", "▁b"])}
    successors = {"a": "▁b", "▁b": "<end>", "<0xA9>": "<0xC2>", "<0xC2>": "<0xB5>", "<0xB5>": "▁b"}
    folder = write_folder(tmp_path / "base", table_decoder(successors, ids))
    pieces = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], byte_fallback=True))
    steps = tokenizers.decoders
    pieces.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    pieces.save(str(folder / "tokenizer.json"))
    assert LanguageModel(folder).generate(["a", "aé"], chat=False) == [" b", "µ b"]
    assert list(LanguageModel(folder).stream("aé", chat=False)) == ["µ", " b"]


def test_spaces_are_cleaned_up_in_a_stream_too(tmp_path):
    words = ["<pad>", "<end>", "a", "it", "'", "s", "long", "n't", "."]
    ids = {word: at for at, word in enumerate(words)}
    folder = write_folder(tmp_path / "base", table_decoder(dict(itertools.pairwise([*words[2:], "<end>"])), ids))
    tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<pad>")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"clean_up_tokenization_spaces": True}))
    assert LanguageModel(folder).generate("a") == "".join(LanguageModel(folder).stream("a")) == " it's longn't."


def test_tools_and_switches_reach_the_template(tmp_path):
    template = "{{ messages[0].content }} {{ tools[0].function.name if tools }} {{ last }}"
    model = LanguageModel(table_folder(tmp_path, template))
    assert model.generate("bad") == "film"
    assert model.generate("bad", tools=[{"type": "function", "function": {"name": "very"}}]) == "good film"
    assert "".join(model.stream("bad", chat_template_kwargs={"last": "a"})) == "very good film"
    with pytest.raises(claret.InputError, match="chat template"):
        model.generate("bad", chat=False, chat_template_kwargs={"last": "a"})


@pytest.mark.parametrize("form", [language.fused_decoder, language.decomposed_decoder])
def test_a_decoder_that_scores_only_its_last_token_generates_and_says_why_it_cannot_train(tmp_path, form):
    proto = form()
    head = proto.graph.node.pop()
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([-1]), "end"))
    proto.graph.node.append(onnx.helper.make_node("Gather", [head.input[0], "end"], ["last"], axis=1))
    proto.graph.node.append(onnx.helper.make_node("MatMul", ["last", head.input[1]], ["logits"]))
    proto.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 1
    folder = write_folder(tmp_path / "base", proto)
    want = [served_answer(folder / "model.onnx", prompt) for prompt in PROMPTS]
    assert LanguageModel(folder).generate(PROMPTS, max_new_tokens=8) == want
    with pytest.raises(claret.ModelError, match="prune_lm_head"):
        LanguageModel(folder).fit([{"text": "a film"}])


@pytest.fixture
def shared(tmp_path):
    """A model with caches, and onnxruntime's answers."""
    folder = write_folder(tmp_path / "base", language.fused_decoder())
    return LanguageModel(folder), [served_answer(folder / "model.onnx", prompt) for prompt in PROMPTS]


def test_threads_get_their_own_answers(shared):
    model, want = shared
    gate = threading.Barrier(len(PROMPTS))

    def ask(prompt):
        answers = set()
        for _ in range(3):
            gate.wait(60)
            answers.add(model.generate(prompt, max_new_tokens=8))
            next(model.stream(prompt), None)
            answers.add("".join(model.stream(prompt, max_new_tokens=8)))
        return answers

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        assert list(pool.map(ask, PROMPTS)) == [{answer} for answer in want]


@pytest.mark.parametrize(
    "between",
    [
        lambda model: model.generate("one", max_new_tokens=2),
        lambda model: next(model.stream("one"), None),
        lambda model: model.close(),
        lambda model: model.fit([{"text": "a film"}], max_steps=1, lr=1.0, trainable="*"),
    ],
)
def test_a_stream_goes_on_after_another_call(shared, between):
    model, want = shared
    stream = model.stream(PROMPTS[0], max_new_tokens=8)
    first = next(stream)
    between(model)
    assert first != first + "".join(stream) == want[0]


def test_a_dropped_stream_is_not_completed(shared):
    model, want = shared
    next(model.stream(PROMPTS[0], max_new_tokens=8))
    usage = model.usage
    made = usage.new_tokens
    assert model.generate(PROMPTS[1], max_new_tokens=8) == want[1]
    assert usage.new_tokens == made < 8
