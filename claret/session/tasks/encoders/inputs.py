"""Turns rows of text into an encoder's inputs."""

import functools
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from claret.errors import ModelError
from claret.geometry import Array
from claret.runtime.model.model import Model
from claret.runtime.model.tensors import TensorSpec, working_dtype
from claret.session.data.row import Row
from claret.session.data.spool import Spool
from claret.session.tasks.encoders.sentence_modules import MASK, POOLING_MASK
from claret.session.tasks.encoders.settings import EncoderSettings
from claret.session.tasks.text.examples import report_long_rows
from claret.session.tasks.text.padding import mask_of, pad_rows

if TYPE_CHECKING:
    from tokenizers import Encoding

    from claret.session.tasks.text.tokenizer import Tokenizer

_INPUTS = "input_ids", MASK, "token_type_ids", "position_ids"
_PAIR_MARGIN = 8  # the longer text of a pair keeps the odd token, so both are shortened only when far too long


def check_inputs(model: Model, file: Path) -> None:
    names = [spec.name for spec in model.inputs if _empty_cache(spec, 1) is None]
    if not set(_INPUTS[:2]) <= set(names) <= set(_INPUTS):
        raise ModelError(f"a text encoder takes input_ids and attention_mask, but {file} takes {names}")


def _empty_cache(spec: TensorSpec, rows: int) -> Array | None:
    """An embedder made from a decoder may still take its caches, with the axes (batch, head, position, feature)."""
    match spec.shape:
        case (_, int(heads), _, int(width)) if spec.name.startswith("past"):
            return np.zeros((rows, heads, 0, width), working_dtype(spec.dtype))
    return None


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    types: list[int]
    prompt_length: int


class EncoderInputs:
    """Tokenizes and pads as a folder's settings ask.

    Attributes:
        mixes_rows: Whether the model quantizes a whole batch with one scale, so that a row depends on the others.
    """

    def __init__(self, tokenizer: "Tokenizer", settings: EncoderSettings, model: Model) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        self._lock = threading.Lock()  # the library keeps the limit on length as state
        self.mixes_rows = any(op.op_type.startswith("DynamicQuantize") for op in model.structure.ops)
        if settings.lower_case:
            tokenizer.use_lower_case()

    def encode(self, rows: Iterable[Row], fields: Sequence[str], limit: int, prompt: str) -> Sequence[Tokens]:
        """Without `fields`, all those of a row are text. The prompt goes before the first."""
        tokenizer = self._tokenizer
        found = Spool[Tokens]()
        cut = Spool[str]()
        with self._lock:
            tokenizer.library.enable_truncation(limit, direction=tokenizer.truncation_side)
            prompt_length = self._prompt_length(prompt)
            for row in rows:
                tokenizer.library.no_truncation()
                first, second = self._texts(row, fields, limit, prompt)
                tokenizer.library.enable_truncation(limit, direction=tokenizer.truncation_side)
                encoding = tokenizer.encode(first, second)
                if not (ids := encoding.ids):
                    raise row.problem("has a text of which the tokenizer makes no tokens")
                if encoding.overflowing:
                    cut.append(row.place)
                found.append(Tokens(ids, encoding.type_ids, min(prompt_length, len(ids) - 1)))
        report_long_rows(cut, len(found), limit, "were cut there")
        return found

    def encode_whole(self, text: str) -> "Encoding":
        """All the tokens of a text, however many they are."""
        with self._lock:
            self._tokenizer.library.no_truncation()
            return self._tokenizer.encode(text)

    def batch(self, model: Model, rows: Sequence[Tokens]) -> dict[str, Array]:
        skips_prompt = self._settings.excludes_prompt and any(tokens.prompt_length for tokens in rows)
        if skips_prompt and all(spec.name != POOLING_MASK for spec in model.inputs):
            raise ModelError(
                "the folder sets include_prompt to false, but the graph's own pooling would count the prompt; "
                "export it with its token embeddings"
            )
        ids = [tokens.ids for tokens in rows]
        mask = mask_of(ids)
        positions = mask.cumsum(1) - 1
        has_types = self._settings.config.get("type_vocab_size") != 1
        known = {
            "input_ids": pad_rows(ids, self._tokenizer.id_of("pad_token") or 0),
            MASK: mask,
            POOLING_MASK: mask * (positions >= np.array([[tokens.prompt_length] for tokens in rows])),
            "token_type_ids": pad_rows([tokens.types for tokens in rows], 0) if has_types else np.zeros_like(mask),
            "position_ids": positions + self._settings.first_position,
        }
        caches = {x.name: cache for x in model.inputs if (cache := _empty_cache(x, len(rows))) is not None}
        return {spec.name: known[spec.name] for spec in model.inputs if spec.name not in caches} | caches

    def _texts(self, row: Row, fields: Sequence[str], limit: int, prompt: str) -> tuple[str, str | None]:
        shorten = functools.partial(self._tokenizer.shorten, side=self._tokenizer.truncation_side)
        first, *rest = (row.text(name) for name in fields or row.fields)
        if not rest:
            return shorten(prompt + first, limit), None
        return shorten(prompt + first, limit * _PAIR_MARGIN), shorten(rest[0], limit * _PAIR_MARGIN)

    def _prompt_length(self, prompt: str) -> int:
        """With the special tokens before it, and without one that ends a text."""
        if not prompt or not (ids := self._tokenizer.encode(prompt).ids):
            return 0
        last = self._tokenizer.library.get_added_tokens_decoder().get(ids[-1])
        return len(ids) - bool(last and last.special)
