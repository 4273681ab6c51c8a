"""The tokenizer in a GGUF file's metadata, as tokenizer.json and tokenizer_config.json have it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from claret.errors import ModelError, warn
from claret.runtime.model.formats.gguf.container import GgufFile, Strings

WORD_MARK = "▁"
TEMPLATE = "tokenizer.chat_template"
# transformers' name for each special token, and llama.cpp's.
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
# In a model whose name says Phi-3, llama.cpp lets every special token but these swallow the spaces after it.
PHI3_KEEP_SPACES = "<unk>", "<s>", "<|endoftext|>"
# llama.cpp stops at these, whether or not the file lists them as ends.
_ENDS = (
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<EOT>",
)  # fmt: skip
_LONGEST_PIECE = 512  # SentencePiece's own limit
_DEFAULT_IDS = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "gpt2": {}}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class PreTokenizer:
    """What a value of tokenizer.ggml.pre stands for. Each pattern splits further what the one before has left."""

    patterns: Sequence[str]
    ignores_merges: bool = False  # a word that is a token is taken whole
    adds_bos: bool = False  # unless the file says
    composes: bool = False  # the maker's tokenizer applies NFC

    def to_json(self) -> dict[str, Any]:
        splits = [
            {"type": "Split", "pattern": {"Regex": x}, "behavior": "Isolated", "invert": False} for x in self.patterns
        ]
        return {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]}


_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_CLITICS = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"{_CLITICS}| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"


def _words(digits: str) -> str:
    return rf"(?i:{_CLITICS})|{_LEAD}\p{{L}}+|\p{{N}}{digits}|{_SIGNS}[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}|{_SIGNS}[\r\n/]*|{_SPACES}"


_PRE_TOKENIZERS = {
    ("gpt-2", "phi-2", "olmo", "mpt"): PreTokenizer([_GPT2]),
    ("smollm", "starcoder", "refact", "minerva-7b"): PreTokenizer([r"\p{N}", _GPT2]),
    ("llama-bpe", "llama3", "llama-v3", "falcon3"): PreTokenizer([_words("{1,3}")], ignores_merges=True, adds_bos=True),
    ("dbrx", "smaug-bpe"): PreTokenizer([_words("{1,3}")]),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer([_words("")], composes=True),
    ("tekken",): PreTokenizer([_cased_words("")], ignores_merges=True, adds_bos=True),
    ("gpt-4o",): PreTokenizer([_cased_words("{1,3}", f"(?i:{_CLITICS})?")]),
    ("deepseek-coder",): PreTokenizer(
        [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}"]
    ),
    ("default",): PreTokenizer([r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"]),
}
PRE_TOKENIZERS = {name: pre for names, pre in _PRE_TOKENIZERS.items() for name in names}


class Vocabulary:
    """A file's tokens, and what it says of them."""

    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self._kind = self._get("model", str, "none")
        if self._kind not in _DEFAULT_IDS:
            raise ModelError(
                f"{file.path} sets tokenizer.ggml.model to {self._kind!r:.80}; claret reads the tokenizers 'gpt2' "
                "(byte-level BPE) and 'llama' (SentencePiece)"
            )
        self.tokens = self._strings("tokens")
        self._types = self._per_token("token_type", TokenType.NORMAL)
        self._ids = {token: at for at, token in enumerate(self.tokens)}

    def token_id(self, role: str) -> int | None:
        """By llama.cpp's name for a special token, such as "eot"."""
        found: int | None = self._get(f"{role}_token_id", int, _DEFAULT_IDS[self._kind].get(role))
        return found if found is not None and 0 <= found < len(self.tokens) else None

    def end_ids(self) -> list[int]:
        named = [self.token_id(role) for role in ("eos", "eot", "eom")]
        return [x for x in dict.fromkeys([*named, *map(self._ids.get, _ENDS)]) if x is not None]

    def generation_settings(self) -> dict[str, Any]:
        """The special tokens, as generation_config.json names them."""
        ids = {"bos_token_id": self.token_id("bos"), "pad_token_id": self.token_id("padding")}
        return {key: at for key, at in ids.items() if at is not None} | {"eos_token_id": self.end_ids()}

    def settings(self) -> dict[str, Any]:
        """The entries of tokenizer_config.json."""
        ids = {f"{role}_token": self.token_id(name) for role, name in ROLES.items()}
        special = {role: self.tokens[at] for role, at in ids.items() if at is not None}
        settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", **special}
        keys = {x.removeprefix(TEMPLATE)[1:]: x for x in self._file.metadata if f"{x}.".startswith(f"{TEMPLATE}.")}
        templates = [{"name": name or "default", "template": self._file.get(key, str)} for name, key in keys.items()]
        if templates:
            settings["chat_template"] = templates[0]["template"] if list(keys) == [""] else templates
        return settings | {"model_input_names": ["input_ids", "attention_mask"]}

    def tokenizer(self) -> dict[str, Any]:
        """The contents of tokenizer.json."""
        parts = self._sentencepiece() if self._kind == "llama" else self._byte_level()
        return {"version": "1.0", "added_tokens": self._added_tokens(), **parts}

    def _byte_level(self) -> dict[str, Any]:
        if not (name := self._get("pre", str)):
            warn(f"{self._file.path} names no pre-tokenizer, so texts may be split otherwise than in its training")
        if not (pre := PRE_TOKENIZERS.get(name or "default")):
            raise ModelError(
                f"{self._file.path} sets tokenizer.ggml.pre to {name!r:.80}, which claret does not support; "
                f"it knows {', '.join(PRE_TOKENIZERS)}"
            )
        model = {"vocab": self._ids, "merges": self._strings("merges"), "ignore_merges": pre.ignores_merges}
        return {
            "normalizer": {"type": "NFC"} if pre.composes else None,
            "pre_tokenizer": pre.to_json(),
            "model": {"type": "BPE", **model},
            "post_processor": self._post_processor(pre.adds_bos),
            "decoder": _BYTE_LEVEL,
        }

    def _sentencepiece(self) -> dict[str, Any]:
        normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": WORD_MARK}]
        decoders: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": WORD_MARK}, "content": " "}]
        decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._get("add_space_prefix", bool, True):
            normalizers.insert(0, {"type": "Prepend", "prepend": WORD_MARK})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        unknown = self.token_id("unknown")
        model = {"vocab": self._ids, "merges": self._merges_by_score(), "byte_fallback": True, "fuse_unk": True}
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "model": {"type": "BPE", **model, "unk_token": None if unknown is None else self.tokens[unknown]},
            "post_processor": self._post_processor(adds_bos=True),
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the best token, and of equals the leftmost."""
        scores = self._per_token("scores", 0.0)
        normal = [at for at, kind in enumerate(self._types) if kind == TokenType.NORMAL]
        if len({scores[at] for at in normal}) == 1:  # a converter had no scores; the ids are in their order
            scores = [-at for at in range(len(scores))]
        ids = self._ids
        merges = [
            (-scores[at], -cut, token[:cut], token[cut:])
            for at in normal
            for token in [self.tokens[at]]
            if len(token) <= _LONGEST_PIECE
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        ]
        return [merge[2:] for merge in sorted(merges)]

    def _added_tokens(self) -> list[dict[str, Any]]:
        name = self._file.get("general.name", str, "").lower()
        strips = "phi-3" in name or "phi3" in name
        ends = self.end_ids()
        whole = TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED
        return [
            {
                "id": at,
                "content": token,
                "special": kind != TokenType.USER_DEFINED or at in ends,
                "rstrip": strips and token not in PHI3_KEEP_SPACES,
                **dict.fromkeys(("lstrip", "single_word", "normalized"), False),
            }
            for at, (token, kind) in enumerate(zip(self.tokens, self._types, strict=True))
            if (kind in whole or at in ends) and token and self._ids[token] == at
        ]

    def _post_processor(self, adds_bos: bool) -> dict[str, Any]:
        def added(role: str, by_default: bool) -> list[str]:
            at = self.token_id(role)
            return [self.tokens[at]] if at is not None and self._get(f"add_{role}_token", bool, by_default) else []

        before, after = added("bos", adds_bos), added("eos", False)

        def template(text: str) -> list[dict[str, Any]]:
            pieces = [("SpecialToken", x) for x in before] + [("Sequence", text)] + [("SpecialToken", x) for x in after]
            return [{kind: {"id": name, "type_id": 0}} for kind, name in pieces]

        special = {x: {"id": x, "ids": [self._ids[x]], "tokens": [x]} for x in before + after}
        templates = {"single": template("A"), "pair": template("A") + template("B")}
        return {"type": "TemplateProcessing", **templates, "special_tokens": special}

    def _get(self, key: str, kind: type, default: Any = None) -> Any:
        return self._file.get(f"tokenizer.ggml.{key}", kind, default)

    def _strings(self, key: str) -> list[str]:
        found = self._file.metadata.get(f"tokenizer.ggml.{key}")
        if not isinstance(found, Strings):
            raise ModelError(f"{self._file.path} lacks the list of strings tokenizer.ggml.{key}")
        return found.decode()

    def _per_token(self, key: str, default: float) -> list[float]:
        values: list[float] = self._get(key, list) or [default] * len(self.tokens)
        if len(values) != len(self.tokens) or any(isinstance(x, str) for x in values[:1]):
            raise ModelError(f"{self._file.path} is damaged: tokenizer.ggml.{key} must have a number for each token")
        return values
