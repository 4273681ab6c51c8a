"""Tokenizers under seeded settings, against transformers; and the keys of its tokenizers that claret must know."""

import ast
import json
import random
import string
from pathlib import Path

import pytest
import tokenizers
import transformers
from tokenizers import decoders, normalizers

from claret.session.tasks.text.folder import Folder
from claret.session.tasks.text.tokenizer import Tokenizer
from claret.session.tasks.text.tokenizer_config import KEYS

LETTERS = [*string.ascii_letters, *"é雨.,?'<>/_"]
PIECES = [
    "Ab",
    "ab",
    "É",
    "é",
    "雨",
    " ",
    " ",
    "  ",
    " .",
    " n't",
    ",",
    "<new>",
    "<NEW>",
    "<extra>",
    "</s>",
    "[SEP]",
    "\n",
]
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
LANGUAGES = ["eng_Latn", "fra_Latn", "deu_Latn"]
SENTENCEPIECE = {x: at for at, x in enumerate([*SPECIAL, "▁", "▁a", "▁ab", "ab", *LETTERS])}
MERGES = [("▁", "a"), ("▁a", "b"), ("a", "b")]
UNIGRAM = [(x, -1.0) for x in SENTENCEPIECE]
BYTES = {x: at for at, x in enumerate([*SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "Ġa"])}
WORDPIECE = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *(f"##{x}" for x in LETTERS)]
BOTH = False, True

# For each class: how to make one, and the values to try for its own settings.
CLASSES = {
    "bert": (
        lambda: transformers.BertTokenizer({x: at for at, x in enumerate(WORDPIECE)}),
        {"do_lower_case": BOTH, "strip_accents": (None, *BOTH), "tokenize_chinese_chars": BOTH},
    ),
    "gpt2": (lambda: transformers.GPT2Tokenizer(BYTES, [("Ġ", "a")]), {"add_prefix_space": BOTH}),
    "roberta": (lambda: transformers.RobertaTokenizer(BYTES, [("Ġ", "a")]), {"add_prefix_space": BOTH}),
    "qwen2": (lambda: transformers.Qwen2Tokenizer(BYTES, [("Ġ", "a")]), {"add_prefix_space": BOTH}),
    "llama": (
        lambda: transformers.LlamaTokenizer(SENTENCEPIECE, MERGES),
        {"legacy": BOTH, "add_prefix_space": (None, *BOTH)},
    ),
    "t5": (lambda: transformers.T5Tokenizer(UNIGRAM, extra_ids=0), {"add_prefix_space": BOTH, "legacy": BOTH}),
    "xlm_roberta": (lambda: transformers.XLMRobertaTokenizer(UNIGRAM), {"add_prefix_space": BOTH}),
    "nllb": (
        lambda: transformers.NllbTokenizer(SENTENCEPIECE, MERGES, extra_special_tokens=LANGUAGES),
        {"src_lang": (None, *LANGUAGES), "tgt_lang": LANGUAGES, "legacy_behaviour": BOTH},
    ),
    "generic": (
        lambda: transformers.PreTrainedTokenizerFast(
            tokenizer_object=transformers.LlamaTokenizer(SENTENCEPIECE, MERGES).backend_tokenizer, eos_token="</s>"
        ),
        {"add_prefix_space": BOTH, "do_lower_case": BOTH, "legacy": BOTH},
    ),
}
FOR_ALL = {
    "clean_up_tokenization_spaces": BOTH,
    "split_special_tokens": (False, False, True),
    "truncation_side": ("left", "right"),
    "padding_side": ("left", "right"),
    "add_bos_token": BOTH,
    "add_eos_token": BOTH,
    "image_token": (None, "<extra>"),
}


def change_settings(folder, changes):
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def open_both(folder):
    (folder / "model.onnx").touch()
    return Tokenizer(Folder(folder / "model.onnx")), transformers.AutoTokenizer.from_pretrained(folder)


def texts(draw):
    return ["".join(draw.choices(PIECES, k=draw.randint(1, 9))) for _ in range(30)]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", CLASSES)
def test_tokens_and_texts_are_transformers(name, seed, tmp_path):
    draw = random.Random(f"{name}{seed}")
    make, own = CLASSES[name]
    saved = make()
    saved.save_pretrained(tmp_path)
    settings = {key: draw.choice(values) for key, values in (own | FOR_ALL).items()}
    flags = {key: draw.choice(BOTH) for key in ("lstrip", "rstrip", "normalized", "special", "single_word")}
    if seed % 2:
        listed = {str(at): x.__getstate__() for at, x in saved.added_tokens_decoder.items()}
        settings["added_tokens_decoder"] = listed | {str(len(saved)): {"content": "<new>", **flags}}
    else:
        (tmp_path / "added_tokens.json").write_text(json.dumps({"<new>": len(saved)}))
        (tmp_path / "special_tokens_map.json").write_text(json.dumps({"pad_token": draw.choice(["<new>", "<NEW>"])}))
    change_settings(tmp_path, settings)
    ours, theirs = open_both(tmp_path)

    assert ours.special == theirs.special_tokens_map
    assert ours.truncation_side == theirs.truncation_side
    for text in texts(draw):
        ids = theirs(text)["input_ids"]
        assert ours.encode(text).ids == ids, (text, settings)
        assert ours.encode(text, "ab").ids == theirs(text, "ab")["input_ids"]
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True), (text, settings)
        if name == "nllb" and not settings["legacy_behaviour"] and "</s>" not in text:
            assert [*ours.target_ids(text, 99), theirs.eos_token_id] == theirs(text_target=text)["input_ids"]


@pytest.mark.parametrize("model_type", ["llama", "phi3", "mistral"])
def test_an_older_llama_tokenizer_with_legacy_off(model_type, tmp_path):
    transformers.LlamaTokenizer(SENTENCEPIECE, MERGES).save_pretrained(tmp_path)
    core = tokenizers.Tokenizer(tokenizers.models.BPE(SENTENCEPIECE, MERGES))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
    core.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    change_settings(tmp_path, {"legacy": False})
    ours, theirs = open_both(tmp_path)
    for text in "ab</s>ab", *texts(random.Random(0)):
        assert ours.encode(text).ids == theirs(text)["input_ids"], text


def test_mistrals_pattern_is_corrected_where_the_settings_ask(tmp_path):
    vocabulary = BYTES | {"aA": len(BYTES)} | {f"x{at}": len(BYTES) + 1 + at for at in range(100_000)}
    core = transformers.Qwen2Tokenizer(vocabulary, [("Ġ", "a"), ("a", "A")]).backend_tokenizer
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral"}))
    change_settings(tmp_path, {"fix_mistral_regex": True})
    ours, _ = open_both(tmp_path)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path, fix_mistral_regex=True)
    assert ours.encode("aA").ids != core.encode("aA").ids
    for text in "aA a1/\n/", *texts(random.Random(0)):
        assert ours.encode(text).ids == theirs(text)["input_ids"], text


def test_control_tokens_are_sanitized_as_in_transformers(tmp_path):
    saved = transformers.GPT2Tokenizer(BYTES, [("Ġ", "a")], eos_token="</s>")
    saved.add_tokens([tokenizers.AddedToken(x, normalized=False) for x in ("<new>", "<extra>")])
    saved.chat_template = "{% for m in messages %}<new>{{ m.content }}</s>{% endfor %}"
    saved.save_pretrained(tmp_path)
    change_settings(tmp_path, {"sanitize_control_tokens": True})
    ours, theirs = open_both(tmp_path)
    for text in texts(random.Random(0)):
        messages = [{"role": "user", "content": text}]
        want = theirs.apply_chat_template(messages, return_dict=False)
        assert ours.encode(ours.render(messages, False), special=False).ids == want, text


def keys_read_by(function):
    """Its parameters, and the names that it takes from its keyword arguments."""
    keys = {x.arg for x in function.args.args[1:] + function.args.kwonlyargs}
    for call in ast.walk(function):
        match call:
            case ast.Call(ast.Attribute(ast.Name("kwargs"), "get" | "pop" | "setdefault"), [ast.Constant(key), *_]):
                keys.add(key)
    return keys


def test_every_key_of_transformers_tokenizers_is_classified():
    """Of the classes that can have a tokenizer.json."""
    root = Path(transformers.__file__).parent
    bases = {"PreTrainedTokenizerBase", "TokenizersBackend"}
    keys = set()
    for file in *root.glob("tokenization_utils_*.py"), *root.glob("models/*/tokenization_*.py"):
        for kind in ast.parse(file.read_text(encoding="utf-8")).body:
            if not isinstance(kind, ast.ClassDef):
                continue
            if kind.name in bases or "TokenizersBackend" in map(ast.unparse, kind.bases):
                keys.update(*(keys_read_by(x) for x in kind.body if getattr(x, "name", "") == "__init__"))
    assert {"truncation_side", "do_lower_case", "added_tokens_decoder"} <= keys
    unknown = sorted(x for x in keys if x not in KEYS and not x.endswith("_token") and not x.startswith("_"))
    assert not unknown, ", ".join(unknown)
