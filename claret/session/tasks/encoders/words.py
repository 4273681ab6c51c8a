"""Finds each word's first token, and cuts a text that is too long for the model into windows that overlap."""

import bisect
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from claret.errors import InputError
from claret.session.tasks.encoders.inputs import Tokens

if TYPE_CHECKING:
    from tokenizers import Encoding

    from claret.session.tasks.text.tokenizer import Tokenizer

_SPACE_MARKS = "\u2581", "\u0120"  # SentencePiece's, and that of byte-level BPE
_CONTEXT_SHARE = 8  # an eighth of a window, at each cut, is only context for the words between


@dataclass(frozen=True)
class Word:
    """A word that has tokens. `number` counts the others too; its tokens run from `start` up to `stop`."""

    number: int
    start: int
    stop: int


@dataclass(frozen=True)
class Window:
    """One input of the model. It tags some of a text's words, whose first tokens are at `places`."""

    tokens: Tokens
    words: range
    places: list[int]


class Sentence:
    """A text with its tokens and its words.

    Args:
        given: The words, if the text is these with a space between each two. They then have the tokens that they
            would have in any text, whether or not the tokenizer marks spaces.
    """

    def __init__(self, tokenizer: "Tokenizer", text: str, encoding: "Encoding", given: Sequence[str] | None) -> None:
        self._tokenizer = tokenizer
        self._text = text
        self._ids: list[int] = encoding.ids
        self._types: list[int] = encoding.type_ids
        self._offsets: list[tuple[int, int]] = encoding.offsets
        own = [at for at, is_added in enumerate(encoding.special_tokens_mask) if not is_added]
        self._own = range(own[0], own[-1] + 1) if own else range(0)
        starts = dict(enumerate(self._find_starts())) if given is None else self._match_starts(given)
        stops = [*starts.values(), self._own.stop][1:]
        self.words = [Word(number, start, stop) for (number, start), stop in zip(starts.items(), stops, strict=True)]

    def cut(self, limit: int, joined: Container[int] = ()) -> Iterator[Window]:
        """Windows of at most `limit` tokens. If it can, no cut parts the words of `joined` from those before them."""
        own = self._own
        if not self.words:
            return
        if (room := limit - (len(self._ids) - len(own))) < 1:
            raise InputError(f"a length of {limit} leaves no room beside the special tokens")
        margin = room // _CONTEXT_SHARE
        starts = [word.start for word in self.words]
        first = 0
        while first < len(starts):
            begin = starts[bisect.bisect_left(starts, starts[first] - margin)]
            end = min(begin + room, own.stop)
            last = len(starts)
            if end < own.stop:
                last = max(first + 1, bisect.bisect_left(starts, end - margin))
                last = next((at for at in range(last, first, -1) if at not in joined), last)
            chosen = [*range(own.start), *range(begin, end), *range(own.stop, len(self._ids))]
            tokens = Tokens([self._ids[at] for at in chosen], [self._types[at] for at in chosen], 0)
            yield Window(tokens, range(first, last), [own.start + start - begin for start in starts[first:last]])
            first = last

    def describe(self, words: slice) -> dict[str, str | int]:
        """The `word`, `start` and `end` of these words together. As in transformers, `word` is their tokens' text."""
        chosen = self.words[words]
        places = range(chosen[0].start, chosen[-1].stop)
        while len(places) > 1 and self._is_blank(places[-1]):
            places = places[:-1]
        pieces = list(map(self._piece, places))
        decoder = self._tokenizer.library.decoder
        text = decoder.decode(pieces) if decoder else " ".join(pieces)
        return {"word": text, "start": self._offsets[places[0]][0], "end": self._offsets[places[-1]][1]}

    def _piece(self, at: int) -> str:
        piece = str(self._tokenizer.library.id_to_token(self._ids[at]))
        return self._text[slice(*self._offsets[at])] if self._is_unknown(at) else piece

    def _is_unknown(self, at: int) -> bool:
        library = self._tokenizer.library
        name = self._tokenizer.special.get("unk_token") or getattr(library.model, "unk_token", None)
        return bool(library.id_to_token(self._ids[at]) == name)

    def _is_blank(self, at: int) -> bool:
        return not self._text[slice(*self._offsets[at])].strip()

    def _find_starts(self) -> Iterator[int]:
        """Where the vocabulary does not mark the later pieces of a word, only a space begins one."""
        prefix = getattr(self._tokenizer.library.model, "continuing_subword_prefix", None)
        for at in self._own:
            start = self._offsets[at][0]
            if prefix:
                is_start = at == self._own.start or self._is_unknown(at) or not self._piece(at).startswith(prefix)
            elif self._is_lone_mark(at - 1) or self._is_blank(at):
                is_start = self._is_lone_mark(at)
            else:
                has_space = any(map(str.isspace, self._text[max(0, start - 1) : start + 1]))
                is_start = at == self._own.start or self._is_unknown(at) or has_space
            if is_start:
                yield at

    def _is_lone_mark(self, at: int) -> bool:
        """Whether the token is the space of the word after it, and so that word's first."""
        if at not in self._own or at + 1 not in self._own or self._piece(at) not in _SPACE_MARKS:
            return False
        return not (self._is_blank(at + 1) or self._piece(at + 1).startswith(_SPACE_MARKS))

    def _match_starts(self, words: Sequence[str]) -> dict[int, int]:
        """A token that begins at a space belongs to the word after it."""
        starts: dict[int, int] = {}
        number = 0
        end = len(words[0]) if words else 0
        for at in self._own:
            while self._offsets[at][0] >= end and number + 1 < len(words):
                number += 1
                end += 1 + len(words[number])
            starts.setdefault(number, at)
        return starts
