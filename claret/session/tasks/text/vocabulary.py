"""Builds a tokenizer for an older checkpoint, which has its vocabulary but no tokenizer.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from claret.errors import ModelError

_BERT_TOKENS = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_ROBERTA_TOKENS = {"bos": "<s>", "eos": "</s>", "sep": "</s>", "cls": "<s>", "pad": "<pad>", "mask": "<mask>"}
_END_OF_TEXT = "<|endoftext|>"
# By transformers' class: its special tokens, unless the settings name others.
_WORD_PIECES = {"bert": _BERT_TOKENS, "distilbert": _BERT_TOKENS, "mpnet": _ROBERTA_TOKENS | {"unk": "[UNK]"}}
_BYTE_PAIRS = {
    "gpt2": dict.fromkeys(("unk", "bos", "eos"), _END_OF_TEXT),
    "whisper": dict.fromkeys(("unk", "bos", "eos"), _END_OF_TEXT),
    "qwen2": dict.fromkeys(("unk", "eos", "pad"), _END_OF_TEXT),
    "roberta": _ROBERTA_TOKENS | {"unk": "<unk>"},
}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def build_tokenizer(folder: Path, settings: dict[str, Any], model_type: str) -> Tokenizer:
    """The tokenizer that transformers' class makes of the files. `settings` gains the class's special tokens."""
    kind = str(settings.get("tokenizer_class") or model_type).removesuffix("Fast").removesuffix("Tokenizer").lower()
    files = ["vocab.txt"] if kind in _WORD_PIECES else ["vocab.json", "merges.txt"]
    defaults = (_WORD_PIECES | _BYTE_PAIRS).get(kind)
    if not defaults or not all((folder / name).is_file() for name in files):
        raise ModelError(
            f"there is no tokenizer.json in {folder}; copy it there from the model's base, or write it with "
            "transformers: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        )
    for role, token in defaults.items():
        settings.setdefault(f"{role}_token", token)
    try:
        library = _word_pieces(folder, settings) if kind in _WORD_PIECES else _byte_pairs(folder, settings, kind)
        if processor := _processor(library, settings, kind):
            library.post_processor = processor
    except Exception as error:  # the library has no class of its own
        raise ModelError(f"cannot make a tokenizer of {folder / files[0]}: {error}") from error
    return library


def _word_pieces(folder: Path, settings: Mapping[str, Any]) -> Tokenizer:
    library = Tokenizer(models.WordPiece.from_file(str(folder / "vocab.txt"), unk_token=_text(settings, "unk")))
    library.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    library.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    library.decoder = decoders.WordPiece()
    return library


def _byte_pairs(folder: Path, settings: Mapping[str, Any], kind: str) -> Tokenizer:
    library = Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    has_own_words = kind == "qwen2"
    steps: Any = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=not has_own_words
    )
    if has_own_words:
        library.normalizer = normalizers.NFC()
        steps = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated"), steps])
    library.pre_tokenizer = steps
    library.decoder = decoders.ByteLevel()
    return library


def _processor(library: Tokenizer, settings: Mapping[str, Any], kind: str) -> Any:
    """What puts special tokens around a text, if anything does."""

    def token(role: str) -> tuple[str, int]:
        if (found := library.token_to_id(text := _text(settings, role))) is None:
            raise ValueError(f"it lacks the {role}_token {text}")
        return text, found

    if kind in ("roberta", "mpnet"):
        return processors.RobertaProcessing(token("sep"), token("cls"), add_prefix_space=False)
    if kind in _WORD_PIECES:
        return processors.BertProcessing(token("sep"), token("cls"))
    before, after = ([token(role)] if settings.get(f"add_{role}_token") else [] for role in ("bos", "eos"))
    first, second = ([*(x for x, _ in before), part, *(x for x, _ in after)] for part in ("$A", "$B"))
    return processors.TemplateProcessing(first, first + second, list({*before, *after})) if before or after else None


def _text(settings: Mapping[str, Any], role: str) -> str:
    entry = settings[f"{role}_token"]
    return str(entry["content"] if isinstance(entry, dict) else entry)
