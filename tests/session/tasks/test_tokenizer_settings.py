"""tokenizer_config.json changes what tokenizer.json does. ci/peer_tests compares the same with transformers."""

import json

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

import claret
from claret.session.data.rows import read_rows
from claret.session.tasks.text.examples import examples_of
from claret.session.tasks.text.folder import Folder
from claret.session.tasks.text.tokenizer import Tokenizer

WORDS = ["<unk>", "</s>", "a", "A", "b", ".", "▁a", "Ġa", "eng_Latn", "fra_Latn", "deu_Latn"]


@pytest.fixture
def make(tmp_path):
    def tokenizer(settings, files=(), **steps):
        core = tokenizers.Tokenizer(models.WordLevel({x: at for at, x in enumerate(WORDS)}, "<unk>"))
        for name, step in ({"pre_tokenizer": pre_tokenizers.WhitespaceSplit()} | steps).items():
            setattr(core, name, step)
        core.save(str(tmp_path / "tokenizer.json"))
        for name, content in ({"tokenizer_config.json": settings} | dict(files)).items():
            (tmp_path / name).write_text(json.dumps(content))
        (tmp_path / "model.onnx").touch()
        return Tokenizer(Folder(tmp_path / "model.onnx"))

    return tokenizer


@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({"added_tokens_decoder": {"4": {"content": "b", "special": False}}}, {}),
        ({"additional_special_tokens": ["b"]}, {}),
        ({"extra_special_tokens": {"image_token": "b"}}, {}),
        ({"sep_token": {"__type": "AddedToken", "content": "b"}}, {}),
        ({}, {"added_tokens.json": {"b": 4}}),
        ({}, {"special_tokens_map.json": {"sep_token": "b"}}),
    ],
)
def test_an_added_token_is_split_off_its_neighbours(make, settings, files):
    assert make(settings, files).encode("aba").tokens == ["a", "b", "a"]


def test_a_pad_token_that_the_model_lacks_has_no_id(make):
    assert make({"pad_token": "<pad>"}).id_of("pad_token") is None


@pytest.mark.parametrize(
    ("settings", "steps", "text", "want"),
    [
        (
            {"tokenizer_class": "BertTokenizer", "do_lower_case": False},
            {"normalizer": normalizers.BertNormalizer},
            "A",
            "A",
        ),
        (
            {"tokenizer_class": "PreTrainedTokenizerFast", "do_lower_case": False},
            {"normalizer": normalizers.BertNormalizer},
            "A",
            "a",
        ),
        (
            {"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": False},
            {"pre_tokenizer": pre_tokenizers.ByteLevel},
            "a",
            "a",
        ),
        (
            {"tokenizer_class": "Qwen2Tokenizer", "add_prefix_space": False},
            {"pre_tokenizer": lambda: pre_tokenizers.Sequence([pre_tokenizers.ByteLevel()])},
            "a",
            "a",
        ),
        (
            {"tokenizer_class": "XLMRobertaTokenizer", "add_prefix_space": False},
            {"pre_tokenizer": pre_tokenizers.Metaspace, "decoder": decoders.Metaspace},
            "a",
            "a",
        ),
        (
            {"tokenizer_class": "LlamaTokenizer", "legacy": False, "eos_token": "</s>"},
            {"pre_tokenizer": pre_tokenizers.Metaspace},
            "a</s>a",
            "▁a </s> a",
        ),
        ({"tokenizer_class": "NllbTokenizer", "src_lang": "fra_Latn"}, {}, "a", "fra_Latn a </s>"),
        ({"eos_token": "</s>", "split_special_tokens": True}, {}, "a</s>", "<unk>"),
    ],
)
def test_a_setting_wins_over_tokenizer_json(make, settings, steps, text, want):
    assert make(settings, **{name: step() for name, step in steps.items()}).encode(text).tokens == want.split()


def test_spaces_are_cleaned_up_if_the_settings_ask(make):
    assert [make({"clean_up_tokenization_spaces": x}).decode([2, 5]) for x in (False, True)] == ["a .", "a."]


@pytest.mark.parametrize(("side", "want"), [("right", "a A </s>"), ("left", "b . </s>")])
def test_an_encoder_decoders_prompt_is_cut_on_its_side(make, side, want):
    ending = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer = make({"truncation_side": side}, post_processor=ending)
    with pytest.warns(UserWarning, match="were cut"):
        (example,) = examples_of(read_rows([{"prompt": "a A b .", "completion": "b"}]), tokenizer, 1, 0, 3)
    assert [WORDS[x] for x in example.source] == want.split()


def test_a_translator_learns_answers_in_the_target_language(make):
    rows = read_rows([{"prompt": "a", "completion": "b"}])
    (example,) = examples_of(rows, make({"tokenizer_class": "NllbTokenizer", "tgt_lang": "deu_Latn"}), 1, 1, 9)
    assert [WORDS[x] for x in example.source + example.ids] == [
        "eng_Latn",
        "a",
        "</s>",
        "</s>",
        "deu_Latn",
        "b",
        "</s>",
    ]
    with pytest.raises(claret.ModelError, match="must set tgt_lang"):
        examples_of(rows, make({"tokenizer_class": "NllbTokenizer"}), 1, 1, 9)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"truncation_side": "middle"}, "truncation_side"),
        ({"task": "translate"}, "task"),
        ({"tokenizer_class": "NllbTokenizer", "src_lang": "xx"}, "src_lang"),
        ({"tokenizer_class": "AlbertTokenizer", "do_lower_case": True}, "do_lower_case"),
        ({"added_tokens_decoder": {"x": 1}}, "malformed"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(make, settings, message):
    with pytest.raises(claret.ModelError, match=message):
        make(settings)


def test_an_unknown_setting_gets_a_warning(make):
    with pytest.warns(UserWarning, match="does not know.*: reverse_words$"):
        make({"reverse_words": True, "boi_token": "b"})
