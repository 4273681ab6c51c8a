"""A model's tokenizer, with its chat template."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers
from tokenizers import normalizers

from claret import limits
from claret.errors import ClaretError, InputError, ModelError
from claret.session.tasks.text import tokenizer_config, vocabulary
from claret.session.tasks.text.chat_template import ChatTemplate, Messages, read_chat_template
from claret.session.tasks.text.folder import Folder
from claret.session.tasks.text.turn_ends import TurnEnd, find_turn_end

# What clean_up_tokenization_spaces replaces, in this order.
_SPACED = {f" {x}": x for x in ".?!,"} | {" ' ": "'"} | {f" {x}": x for x in ("n't", "'m", "'s", "'ve", "'re")}
# A noncharacter. Inside a control token it hides that token, and the normalizer then removes it.
_BREAK = "\ufdd0"
_CHARS_PER_TOKEN = 8  # more than most texts have


class Tokenizer:
    """tokenizer.json, with the folder's settings applied.

    Attributes:
        library: The tokenizer of the `tokenizers` package.
        settings: The entries of tokenizer_config.json.
        special: The texts of the special tokens, by their roles.
        truncation_side: Where a long text loses its tokens: "right" or "left".
    """

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.settings = tokenizer_config.read_settings(folder)
        self.library = self._read_library()
        own_side = (self.library.truncation or {}).get("direction", "right")
        self.truncation_side: str = self.settings.get("truncation_side") or own_side
        self.library.no_padding()
        self.library.no_truncation()
        try:
            self._apply_settings()
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            raise ModelError(f"{folder.root / tokenizer_config.FILE} has a malformed setting: {error!r}") from error

    def _read_library(self) -> tokenizers.Tokenizer:
        root = self.folder.root
        if not self.folder.has((file := root / "tokenizer.json").name):
            return vocabulary.build_tokenizer(root, self.settings, str(self.folder.setting("model_type")))
        embedded = self.folder.embedded_text(file.name)
        try:
            return tokenizers.Tokenizer.from_str(embedded) if embedded else tokenizers.Tokenizer.from_file(str(file))
        except Exception as error:  # the library has no class of its own
            raise ModelError(f"cannot read {file}: {error}") from error

    def _apply_settings(self) -> None:
        library = self.library
        settings = self.settings
        self.special = {role: str(x.content) for role, x in tokenizer_config.named_tokens(settings).items()}
        tokenizer_config.add_listed_tokens(library, self.folder, settings)
        # A token that only its role adds has no row in the model.
        self._special_ids: dict[str, int | None] = {role: library.token_to_id(x) for role, x in self.special.items()}
        tokenizer_config.add_special_tokens(library, settings)
        tokenizer_config.apply_class_settings(library, self.folder, settings)
        library.encode_special_tokens = bool(settings.get("split_special_tokens"))
        if settings.get("sanitize_control_tokens"):
            self._normalize_first(normalizers.Replace(_BREAK, ""))
        keeps_spaces = isinstance(library.model, tokenizers.models.BPE)
        self.cleans_up_spaces = bool(settings.get("clean_up_tokenization_spaces")) and (
            not keeps_spaces or bool(settings.get(tokenizer_config.FORCES_CLEAN_UP))
        )

    def use_lower_case(self) -> None:
        self._normalize_first(normalizers.Lowercase())

    def _normalize_first(self, step: normalizers.Normalizer) -> None:
        own = [] if self.library.normalizer is None else [self.library.normalizer]
        self.library.normalizer = normalizers.Sequence([step, *own])

    def id_of(self, role: str) -> int | None:
        """The id of a special token, such as "eos_token"."""
        return self._special_ids.get(role)

    def encode(self, text: str, pair: str | None = None, special: bool = True) -> tokenizers.Encoding:
        if (length := sum(len(x) for x in (text, pair) if isinstance(x, str))) > limits.max_text_chars:
            raise InputError(limits.exceeded("max_text_chars", f"a text has {length:,} characters"))
        try:
            return self.library.encode(text, pair, add_special_tokens=special)
        except TypeError as error:
            raise InputError(f"a text must be a string of valid Unicode, but one is {text!r:.60}") from error

    def shorten(self, text: str, most: int, side: str = "right") -> str:
        """The text, or a part of it that still has well over `most` tokens. A token takes some 200 bytes to make."""
        enough = 2 * most + 64
        size = enough * _CHARS_PER_TOKEN
        while size < len(text) and size <= limits.max_text_chars:
            part = text[:size] if side == "right" else text[-size:]
            if len(self.encode(part, special=False)) > enough:
                return part
            size *= 2
        return text

    def text_ids(self, text: str, most: int, special: bool = True) -> list[int]:
        """A language model's tokens for a text; of a very long one, only more than `most` of the first.

        A text that has its own start or end token gets no second.
        """
        encoding = self.encode(self.shorten(text, most), special=special)
        ids = list(encoding.ids)
        is_added = encoding.special_tokens_mask
        if len(ids) > 1 and is_added[-1] and not is_added[-2] and ids[-1] == ids[-2]:
            del ids[-1]
        if len(ids) > 1 and is_added[0] and not is_added[1] and ids[0] == ids[1]:
            del ids[0]
        return ids

    def target_ids(self, text: str, most: int) -> list[int]:
        """The tokens that an encoder-decoder writes for an answer. A translator's name the target language."""
        prefix = tokenizer_config.target_prefix(self.library, self.folder, self.settings)
        return self.text_ids(text, most) if prefix is None else prefix + self.text_ids(text, most, special=False)

    def decode(self, ids: Sequence[int], keeps_special: bool = False) -> str:
        text = str(self.library.decode(list(ids), skip_special_tokens=not keeps_special))
        if self.cleans_up_spaces:
            for spaced, joined in _SPACED.items():
                text = text.replace(spaced, joined)
        return text

    @functools.cached_property
    def template(self) -> ChatTemplate | None:
        protect = self._hide_control_tokens if self.settings.get("sanitize_control_tokens") else None
        return read_chat_template(self.folder, self.settings, self.special, protect)

    def require_template(self) -> ChatTemplate:
        if not self.template:
            raise InputError(f"{self.folder.root} has no chat template, so it takes plain text and no messages")
        return self.template

    def render(self, messages: Messages, opens_answer: bool, tools: Any = None, **switches: Any) -> str:
        return self.require_template().render(messages, opens_answer, tools, switches)

    @functools.cached_property
    def turn_end(self) -> TurnEnd:
        added = self.library.get_added_tokens_decoder()
        named = [*np.ravel(self.folder.setting("eos_token_id")).tolist(), self.id_of("eos_token")]
        stops = [self.library.id_to_token(x) for x in named if isinstance(x, int) and x >= 0]
        special = [x.content for x in added.values() if x.special]
        others = [x.content for x in added.values() if not x.special]
        return find_turn_end(self.require_template(), list(filter(None, stops)), special, others)

    @functools.cached_property
    def turn_end_ids(self) -> list[int]:
        """The tokens with which the chat template ends an assistant's turn."""
        try:
            token = self.turn_end.token
        except ClaretError:  # a template that cannot show an answer may still write prompts
            return []
        found = self.library.token_to_id(token) if token else None
        return [] if found is None else [found]

    def _hide_control_tokens(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._hide_control_tokens(x) for key, x in value.items()}
        if isinstance(value, list | tuple):
            return [self._hide_control_tokens(x) for x in value]
        return self._control_tokens.sub(self._hide, value) if isinstance(value, str) else value

    def _hide(self, found: re.Match[str]) -> str:
        hidden = found[0][0] + _BREAK + found[0][1:]
        if self.library.token_to_id(found[0]) in self.encode(hidden, special=False).ids:
            raise InputError(f"a message holds {found[0]}, which sanitize_control_tokens cannot turn into plain text")
        return hidden

    @functools.cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        """The special tokens, and the added ones that the settings list or else that the template writes."""
        listed = self.settings.get("chat_control_tokens")
        if listed is None:
            listed = self.require_template().source
        added = self.library.get_added_tokens_decoder().values()
        tokens = [x.content for x in added if x.special or (x.content.strip() and x.content in listed)]
        return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
