"""Writes a tokenizer as a GGUF file's metadata, and checks that llama.cpp will read the same tokens from them."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from claret.errors import InputError, warn
from claret.runtime.model.formats.gguf.container import GgufFile, Strings
from claret.runtime.model.formats.gguf.tokenizer import (
    PHI3_KEEP_SPACES,
    PRE_TOKENIZERS,
    ROLES,
    TEMPLATE,
    WORD_MARK,
    TokenType,
    Vocabulary,
)
from claret.session.tasks.text.tokenizer import Tokenizer

_PREFIX = "tokenizer.ggml."
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_NO_MERGE = -1e9  # the score of a token that no merge makes
# Each pre-tokenizer splits it otherwise, and any normalizer but NFC changes it.
_PROBE = (
    "Hello, World!  It's 1234567 o'clock; WE'LL pay $3.14+2=x (camelCaseHTTP).\n\n\tif a<b:\r\n    return 'é' //\n/ "
    "naïve ﬁ ２ 你好，世界 안녕 привет नमस्ते 🙂 ... \n"  # noqa: RUF001
)


def tokenizer_metadata(tokenizer: Tokenizer, size: int, name: Path) -> dict[str, Any]:
    """The metadata for a model with `size` rows of embeddings. `name` stands for the tokenizer in messages."""
    library = tokenizer.library
    model = json.loads(library.to_str())["model"]
    if model["type"] != "BPE":
        raise InputError(f"cannot write the tokenizer of {name} as GGUF: it is {model['type']}, and not BPE")
    tokens, types = _tokens(library, size, tokenizer.id_of("unk_token"), model["byte_fallback"])
    merges = [x.split(" ") if isinstance(x, str) else x for x in model["merges"]]
    entries = {"tokens": Strings.of(tokens), "token_type": np.array(types, np.int32)}
    entries |= (
        _sentencepiece(library, tokens, merges) if model["byte_fallback"] else _byte_level(library, model, merges)
    )
    entries |= _special_ids(tokenizer, size, name)
    metadata = {_PREFIX + key: value for key, value in entries.items()}
    added = {x.content: x for x in library.get_added_tokens_decoder().values()}
    if any(x.rstrip for x in added.values()) and {"</s>", *PHI3_KEEP_SPACES} <= set(tokens):
        metadata["general.name"] = "Phi-3"
    _check(library, GgufFile(name, metadata, {}, []), tokenizer.special.get("eos_token", ""))
    return metadata | _templates(tokenizer.template.sources if tokenizer.template else {})


def end_metadata(file: GgufFile, end_ids: Sequence[int]) -> dict[str, Any]:
    """What makes llama.cpp stop at these tokens too. The last counts most, since a file has room for only three."""
    vocabulary = Vocabulary(file)
    free = [role for role in ("eos", "eot", "eom") if vocabulary.token_id(role) is None]
    lacking = [x for x in reversed(end_ids) if x not in vocabulary.end_ids() and x < len(vocabulary.tokens)]
    if left := lacking[len(free) :]:
        warn(f"GGUF has no room for more end tokens, so llama.cpp will not stop at {vocabulary.tokens[left[0]]}")
    return {f"{_PREFIX}{role}_token_id": np.uint32(x) for role, x in zip(free, lacking, strict=False)}


def _tokens(
    library: tokenizers.Tokenizer, size: int, unknown: int | None, is_sentencepiece: bool
) -> tuple[list[str], list[TokenType]]:
    """One for each row, as llama.cpp demands."""
    known = {at: token for token, at in library.get_vocab().items()}
    added = library.get_added_tokens_decoder()

    def describe(at: int) -> tuple[str, TokenType]:
        if at not in known:
            return f"[PAD{at}]", TokenType.UNUSED
        if is_sentencepiece and at == unknown:
            return known[at], TokenType.UNKNOWN
        if at in added and added[at].special:
            return known[at], TokenType.CONTROL
        if at in added:  # llama.cpp looks for it before it marks the spaces
            return known[at].replace(WORD_MARK, " ") if is_sentencepiece else known[at], TokenType.USER_DEFINED
        return known[at], TokenType.BYTE if is_sentencepiece and _BYTE.fullmatch(known[at]) else TokenType.NORMAL

    described = list(map(describe, range(size)))
    return [token for token, _ in described], [kind for _, kind in described]


def _sentencepiece(library: tokenizers.Tokenizer, tokens: list[str], merges: list[list[str]]) -> dict[str, Any]:
    """The sooner a merge makes a token, the higher its score."""
    ranks = {token: rank for rank, token in enumerate(dict.fromkeys(map("".join, merges)))}
    scores = np.array([-ranks[x] if x in ranks else _NO_MERGE for x in tokens], np.float32)
    marks_start = "".join(library.encode("a", add_special_tokens=False).tokens) != "a"
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": np.bool_(marks_start)}


def _byte_level(library: tokenizers.Tokenizer, model: Mapping[str, Any], merges: list[list[str]]) -> dict[str, Any]:
    """llama.cpp knows pre-tokenizers only by name, so each is tried."""

    def words(splitter: Any) -> list[str]:
        return [word for word, _ in splitter.pre_tokenize_str(_PROBE)] if splitter else []

    def is_alike(name: str) -> bool:
        empty = {"type": "BPE", "vocab": {}, "merges": []}
        other = json.dumps({"model": empty, "pre_tokenizer": PRE_TOKENIZERS[name].to_json()})
        return words(tokenizers.Tokenizer.from_str(other).pre_tokenizer) == words(library.pre_tokenizer)

    alike = [name for name in PRE_TOKENIZERS if is_alike(name)]
    best = min(alike, key=lambda x: PRE_TOKENIZERS[x].ignores_merges != bool(model.get("ignore_merges")), default=None)
    return {"model": "gpt2", "pre": best, "merges": Strings.of(list(map(" ".join, merges)))}


def _special_ids(tokenizer: Tokenizer, size: int, name: Path) -> dict[str, Any]:
    ids = {theirs: tokenizer.id_of(f"{role}_token") for role, theirs in ROLES.items()}
    encoding = tokenizer.encode("a")
    first = encoding.special_tokens_mask.index(0) if 0 in encoding.special_tokens_mask else 0
    before = encoding.ids[:first]
    after = [
        x for x, is_added in list(zip(encoding.ids, encoding.special_tokens_mask, strict=True))[first:] if is_added
    ]
    if before[1:] or after[1:]:
        raise InputError(f"cannot write the tokenizer of {name} as GGUF: it puts several tokens around a text")
    ids |= {role: found[0] for role, found in (("bos", before), ("eos", after)) if found}
    entries = {f"{role}_token_id": np.uint32(at) for role, at in ids.items() if at is not None and at < size}
    return entries | {"add_bos_token": np.bool_(bool(before)), "add_eos_token": np.bool_(bool(after))}


def _check(library: tokenizers.Tokenizer, file: GgufFile, special: str) -> None:
    problem = f"cannot write the tokenizer of {file.path} as GGUF"
    if file.metadata[_PREFIX + "pre"] is None:
        raise InputError(f"{problem}: its pre-tokenizer is none of llama.cpp's {', '.join(PRE_TOKENIZERS)}")
    written = tokenizers.Tokenizer.from_str(json.dumps(Vocabulary(file).tokenizer()))
    if written.encode(_PROBE).ids != library.encode(_PROBE).ids:
        raise InputError(f"{problem}: llama.cpp would make other tokens of a text")
    if written.encode(text := f"a{special}a").ids != library.encode(text).ids:
        warn(f"llama.cpp puts a space after each special token, which the tokenizer of {file.path} does not")


def _templates(sources: Mapping[str, str]) -> dict[str, Any]:
    named = {re.sub(r"\W", "_", name): source for name, source in sources.items() if name != "default"}
    metadata: dict[str, Any] = {f"{TEMPLATE}.{name}": source for name, source in named.items()}
    metadata |= {f"{TEMPLATE}s": Strings.of(list(named))}
    return metadata | ({TEMPLATE: sources["default"]} if "default" in sources else {})
