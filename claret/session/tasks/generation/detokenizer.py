"""Turns an answer's tokens into text, and finds its stop strings."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from claret.session.tasks.text.tokenizer import Tokenizer

_PARTIAL = "\N{REPLACEMENT CHARACTER}"  # the first bytes of a character
_LONGEST_CONTEXT = 8  # tokens, which is enough to hold a whole character
_SHORT_WORDS = re.compile(r"( \S{0,2})+\Z")  # which may yet lose their spaces, as " n" does in "n't"


class Detokenizer:
    """Decodes the answers of one call, which leave out special tokens and end before any string of `stop`."""

    def __init__(self, tokenizer: "Tokenizer", stop: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stop = stop
        special = {at: x.content for at, x in tokenizer.library.get_added_tokens_decoder().items() if x.special}
        # A special token that is part of a stop string stays in the text until that has been searched.
        self._searched = [text for text in special.values() if any(text in string for string in stop)]
        self._skipped = {at for at, text in special.items() if text not in self._searched}

    def context_of(self, prompt: Sequence[int]) -> list[int]:
        """The last tokens of a text that goes on. Decoded without them, an answer could lose its first space."""
        tokens = [token for token in prompt if token not in self._skipped]
        tails = (tokens[-count:] for count in range(1, _LONGEST_CONTEXT + 1))
        return next((tail for tail in tails if (text := self._decode(tail)) and _PARTIAL not in text), [])

    def has_stop(self, context: list[int], answer: list[int]) -> bool:
        text = self._decode_after(context, answer) if self._stop else ""
        return any(string in text for string in self._stop)

    def completes_any(self, tokens: list[int], strings: Sequence[str]) -> bool:
        """Whether the last token completes one of these strings. They may begin in the prompt."""
        if not strings:
            return False
        tail = tokens[-max(len(string.encode()) for string in strings) - _LONGEST_CONTEXT :]
        known = len(self._decode(tail[:-1]).rstrip(_PARTIAL))
        text = self._decode(tail)
        return any(string in text[max(0, known - len(string) + 1) :] for string in strings)

    def text(self, context: list[int], answer: list[int], has_ended: bool) -> str:
        """The answer's text, as far as later tokens cannot change it."""
        text = self._decode_after(context, answer)
        if not has_ended:
            text = text.rstrip(_PARTIAL)
            if self._tokenizer.cleans_up_spaces:
                text = _SHORT_WORDS.sub("", text)
            begun = (count for x in self._stop for count in range(1, len(x)) if text.endswith(x[:count]))
            text = text[: len(text) - max(begun, default=0)]
        text = text[: min((text.index(string) for string in self._stop if string in text), default=len(text))]
        for special in self._searched:
            text = text.replace(special, "")
        return text

    def token_text(self, token: int) -> str:
        """A token's text as it reads after another, with any space before it."""
        once = self._decode([token])
        return self._decode([token, token]).removeprefix(once) if _PARTIAL not in once else once

    def _decode_after(self, context: list[int], answer: list[int]) -> str:
        tokens = [token for token in answer if token not in self._skipped]
        before = self._decode(context)
        whole = self._decode(context + tokens)
        return whole.removeprefix(before) if whole.startswith(before) else self._decode(tokens)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, keeps_special=True)
