"""Reads tokenizer_config.json and its older companions, and applies them to tokenizer.json as transformers does."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors

from claret.errors import ModelError
from claret.runtime.model.formats.settings import SettingsKeys
from claret.session.tasks.text.folder import Folder

FILE = "tokenizer_config.json"
FORCES_CLEAN_UP = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"

# Besides these, a key that ends in _token names a special token.
KEYS = SettingsKeys(
    honoured={
        "added_tokens_decoder", "additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens",
        "split_special_tokens", "chat_template", "sanitize_control_tokens", "chat_control_tokens", "tokenizer_class",
        "model_max_length", "max_len", "truncation_side", "clean_up_tokenization_spaces", FORCES_CLEAN_UP,
        "do_lower_case", "strip_accents", "tokenize_chinese_chars", "clean_text", "add_prefix_space", "legacy",
        "fix_mistral_regex", "src_lang", "tgt_lang", "legacy_behaviour",
    },
    no_effect={
        # The graph names its inputs, and each text of a batch gets the result that it would get alone.
        "model_input_names", "return_token_type_ids", "padding_side", "pad_token_type_id", "pad_to_multiple_of",
        "return_attention_mask",
        # Left over from a call, or from loading.
        "max_length", "stride", "truncation_strategy", "padding", "truncation", "return_tensors", "name_or_path",
        "backend", "files_loaded", "is_local", "local_files_only", "from_slow", "use_fast", "verbose", "init_inputs",
        "trust_remote_code", "revision", "device_map", "torch_dtype", "_commit_hash", "_from_auto", "auto_map",
        "processor_class", "special_tokens_map_file", "full_tokenizer_file", "vocab_size", "tokenizer",
        # What tokenizer.json was made from, and so holds.
        "tokenizer_file", "tokenizer_object", "gguf_file", "vocab", "vocab_file", "merges", "merges_file", "unk_id",
        "post_processor", "tokenizer_padding", "tokenizer_truncation", "add_bos_token", "add_eos_token", "extra_ids",
        "keep_accents", "remove_space", "split_by_punct", "wordpieces_prefix", "offset", "mask_token_sent",
        "token_type_ids_pattern", "language_codes", "num_madeup_words", "source_lang", "target_lang",
        "separate_vocabs",
        # For tokenizers written in Python, for offsets, and for methods that claret does not have.
        "errors", "do_basic_tokenize", "never_split", "sp_model_kwargs", "spaces_between_special_tokens",
        "use_default_system_prompt", "trim_offsets", "normalizer_file", "response_template", "response_schema",
        "special_tokens_pattern", "token_type_ids_include_special_tokens", "grounded_generation_template",
        "tool_use_template",
        # For inputs that no text model of claret's takes: boxes, markup and entities.
        "cls_token_box", "sep_token_box", "pad_token_box", "pad_token_label", "only_label_first_subword", "tags_dict",
        "max_depth", "max_width", "pad_width", "entity_vocab", "max_entity_length", "max_mention_length",
        "entity_token_1", "entity_token_2", "entity_vocab_file",
    },
    refused={"language": (), "task": (), "predict_timestamps": (False,)},
)  # fmt: skip

_WHISPER_PROMPT = "language", "task", "predict_timestamps"
# transformers takes tokenizer.json as it is for these classes.
_GENERIC = "", "PreTrained", "TokenizersBackend"
_LOWER_CASE_BY_SETTING = "Albert", "DebertaV2", "RemBert", "XLNet"
_BERT_NORMALIZER = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
    "clean_text": "clean_text",
}
# How a translator's tokenizer writes a language's token, and its default language.
_LANGUAGES = {
    "Nllb": ("{}", "eng_Latn"),
    "MBart": ("{}", "en_XX"),
    "MBart50": ("{}", "en_XX"),
    "M2M100": ("__{}__", "en"),
}
_MISTRAL_TYPES = "mistral", "mistral3", "ministral", "pixtral", "voxtral"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_PATTERN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+)|[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}+{_LOWER}*)"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_settings(folder: Folder) -> dict[str, Any]:
    """The entries of tokenizer_config.json. special_tokens_map.json counts only in a folder older than its list."""
    settings = folder.json(FILE)
    if "added_tokens_decoder" not in settings:
        settings |= folder.json("special_tokens_map.json")
    settings.setdefault("model_max_length", settings.get("max_len"))
    # Whisper's prompt comes from its generation settings, as it does when transformers transcribes.
    unused = _WHISPER_PROMPT if folder.setting("model_type") == "whisper" else ()
    checked = {key: x for key, x in settings.items() if not key.endswith("_token") and key not in unused}
    KEYS.check(checked, folder.root / FILE)
    for key in "truncation_side", "padding_side":
        if settings.get(key) not in (None, "left", "right"):
            raise ModelError(f'{folder.root / FILE} sets {key} to {settings[key]!r:.80}; it must be "left" or "right"')
    return settings


def named_tokens(settings: Mapping[str, Any]) -> dict[str, AddedToken]:
    """The special tokens that have a role, such as "eos_token"."""
    named = {key: x for key, x in settings.items() if key.endswith("_token")}
    for key in "extra_special_tokens", "model_specific_special_tokens":
        if isinstance(settings.get(key), dict):
            named |= settings[key]
    return {key: _token(x, special=True) for key, x in named.items() if x and isinstance(x, str | dict)}


def add_listed_tokens(library: tokenizers.Tokenizer, folder: Folder, settings: Mapping[str, Any]) -> None:
    """Add the tokens that the settings list with their ids."""
    present = {x.content: x for x in library.get_added_tokens_decoder().values()}
    special = {x.content for x in named_tokens(settings).values()}
    if "added_tokens_decoder" in settings:
        listed = {int(at): _token(x) for at, x in (settings["added_tokens_decoder"] or {}).items()}
    else:
        unnamed = {x.content for x in _unnamed_tokens(settings)}
        older = folder.json("added_tokens.json").items()
        listed = {at: AddedToken(x, special=x in special | unnamed) for x, at in older if x not in present}
        listed |= library.get_added_tokens_decoder()
    for token in listed.values():
        token.special |= token.content in special
    library.add_tokens([x for _, x in sorted(listed.items()) if repr(x) != repr(present.get(x.content))])


def add_special_tokens(library: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    """Add the special tokens that no list has added yet."""
    present = {x.content for x in library.get_added_tokens_decoder().values()}
    named = named_tokens(settings)
    usual = [f"{x}_token" for x in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    tokens = [*(named[x] for x in dict.fromkeys([*usual, *named]) if x in named), *_unnamed_tokens(settings)]
    library.add_tokens([x for x in tokens if x.content not in present])


def apply_class_settings(library: tokenizers.Tokenizer, folder: Folder, settings: Mapping[str, Any]) -> None:
    """Apply the settings from which a tokenizer's class builds its steps. They win over tokenizer.json."""
    class_name = _class_name(settings)
    model_type = folder.json("config.json").get("model_type")
    if settings.get("fix_mistral_regex") and model_type in _MISTRAL_TYPES:
        _use_tekken_pattern(library)
    if class_name in _GENERIC:
        return
    _set_normalizer(library, folder, settings)
    if class_name in ("Llama", "CodeLlama"):
        # Other kinds of model, such as Phi-3, name this class but need their own tokenizer.json.
        if model_type in (None, "llama"):
            _set_llama_spaces(library, settings)
    elif class_name != "T5" and isinstance(wants_space := settings.get("add_prefix_space"), bool):
        _set_prefix_space(library, wants_space)
    _set_source_language(library, folder, settings)


def target_prefix(library: tokenizers.Tokenizer, folder: Folder, settings: Mapping[str, Any]) -> list[int] | None:
    """The tokens that open a translator's answer; None for other tokenizers."""
    if _class_name(settings) not in _LANGUAGES:
        return None
    if _puts_language_last(settings):
        return []  # the language is the decoder's start token
    if not settings.get("tgt_lang"):
        raise ModelError(f"{folder.root / FILE} must set tgt_lang, the language of the answers to learn")
    return [_language_token(library, folder, settings, "tgt_lang")[1]]


def _token(entry: str | Mapping[str, Any], **flags: bool) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, **flags)
    given = {key: entry[key] for key in ("single_word", "lstrip", "rstrip", "normalized", "special") if key in entry}
    return AddedToken(entry["content"], **given | flags)


def _unnamed_tokens(settings: Mapping[str, Any]) -> list[AddedToken]:
    listed = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    return [_token(x, special=True) for x in listed] if isinstance(listed, list) else []


def _class_name(settings: Mapping[str, Any]) -> str:
    return str(settings.get("tokenizer_class") or "").removesuffix("Fast").removesuffix("Tokenizer")


@contextlib.contextmanager
def _edit_steps(library: tokenizers.Tokenizer, part: str) -> Iterator[list[dict[str, Any]]]:
    """The steps of the "pre_tokenizer" or the "decoder" as JSON, since older versions cannot edit a sequence's."""
    found = getattr(library, part)
    if found is None:
        yield []
        return
    state = json.loads(found.__getstate__())
    yield state.get("pretokenizers") or state.get("decoders") or [state]
    found.__setstate__(json.dumps(state).encode())
    setattr(library, part, found)


def _use_tekken_pattern(library: tokenizers.Tokenizer) -> None:
    with _edit_steps(library, "pre_tokenizer") as steps:
        if steps and steps[0]["type"] == "Split":
            steps[0] |= {"pattern": {"Regex": _TEKKEN_PATTERN}, "behavior": "Isolated", "invert": False}


def _set_prefix_space(library: tokenizers.Tokenizer, wants_space: bool) -> None:
    for part in "pre_tokenizer", "decoder":
        with _edit_steps(library, part) as steps:
            for step in steps:
                if step["type"] == "ByteLevel":
                    step["add_prefix_space"] = wants_space
                elif step["type"] == "Metaspace" and wants_space == (step["prepend_scheme"] == "never"):
                    step["prepend_scheme"] = "always" if wants_space else "never"


def _set_normalizer(library: tokenizers.Tokenizer, folder: Folder, settings: Mapping[str, Any]) -> None:
    normalizer = library.normalizer
    if isinstance(normalizer, normalizers.BertNormalizer):
        for key in _BERT_NORMALIZER.keys() & settings.keys():
            setattr(normalizer, _BERT_NORMALIZER[key], settings[key])
    elif _class_name(settings) in _LOWER_CASE_BY_SETTING and isinstance(settings.get("do_lower_case"), bool):
        lowers = normalizer is not None and "A" not in normalizer.normalize_str("A")
        if lowers != settings["do_lower_case"]:
            raise ModelError(f"do_lower_case in {folder.root / FILE} contradicts the normalizer of tokenizer.json")


def _set_llama_spaces(library: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    """Where SentencePiece's word mark is put: before each text between special tokens, the first only, or none."""
    is_sentencepiece = library.pre_tokenizer is None or isinstance(library.pre_tokenizer, pre_tokenizers.Metaspace)
    if not is_sentencepiece or (settings.get("legacy") is None and settings.get("add_prefix_space") is None):
        return
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    else:
        scheme = "always" if settings.get("legacy") else "first"
        steps.append(decoders.Strip(" ", left=1))
    library.normalizer = normalizers.Sequence([])
    library.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    library.decoder = decoders.Sequence(steps)


def _puts_language_last(settings: Mapping[str, Any]) -> bool:
    return _class_name(settings) == "MBart" or bool(settings.get("legacy_behaviour"))


def _language_token(
    library: tokenizers.Tokenizer, folder: Folder, settings: Mapping[str, Any], key: str
) -> tuple[str, int]:
    form, default = _LANGUAGES[_class_name(settings)]
    token = form.format(settings.get(key) or default)
    if (found := library.token_to_id(token)) is None:
        raise ModelError(f"{key} in {folder.root / FILE} must be a language of the tokenizer, which has no {token}")
    return token, found


def _set_source_language(library: tokenizers.Tokenizer, folder: Folder, settings: Mapping[str, Any]) -> None:
    if _class_name(settings) not in _LANGUAGES:
        if settings.get("src_lang"):
            name = settings["tokenizer_class"]
            raise ModelError(f"{folder.root / FILE} sets src_lang, which claret does not support for a {name}")
        return
    language = _language_token(library, folder, settings, "src_lang")
    end = named_tokens(settings).get("eos_token", AddedToken("</s>")).content
    before, after = ([], [end, language[0]]) if _puts_language_last(settings) else ([language[0]], [end])
    library.post_processor = processors.TemplateProcessing(
        [*before, "$A", *after], [*before, "$A", "$B", *after], [language, (end, library.token_to_id(end))]
    )
