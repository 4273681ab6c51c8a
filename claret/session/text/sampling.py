"""Picks the next token, and decides how much of an answer is final."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from claret.errors import InputError, NonFiniteError
from claret.geometry import Array
from claret.session.core.options import check_real, check_whole


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 256
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: Sequence[str] | str = ()

    def __post_init__(self) -> None:
        check_whole("max_new_tokens", self.max_new_tokens, 1)
        check_real("temperature", self.temperature or 0)
        check_real("top_p", self.top_p or 0, at_most=1)
        check_whole("top_k", self.top_k or 0, 0)
        check_whole("seed", self.seed or 0, 0)
        if not all(isinstance(text, str) and text for text in self._stops):
            raise InputError(f"stop must be strings that are not empty, but is {self.stop!r}")

    @property
    def _stops(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or ()

    def pick(self, logits: Array, random: np.random.Generator) -> int:
        if not np.isfinite(logits.max()):
            raise NonFiniteError("the model's logits are NaN or infinite, so it has no next token")
        top_k, temperature = self.top_k or len(logits), self.temperature
        if temperature is None:
            temperature = 1.0 if self.top_k or self.top_p is not None else 0.0
        if not temperature:
            return int(logits.argmax())
        tokens = np.argpartition(-logits, top_k)[:top_k] if top_k < len(logits) else np.arange(len(logits))
        shares = np.exp((logits[tokens].astype(float) - logits.max()) / temperature)
        if self.top_p is not None:
            order = np.argsort(-shares)
            order = order[: 1 + np.searchsorted(shares[order].cumsum(), self.top_p * shares.sum())]
            tokens, shares = tokens[order], shares[order]
        # Noise for each token, so that a rounding error in the logits seldom changes the choice.
        return int(tokens[(shares / random.standard_exponential(len(logits))[tokens]).argmax()])

    def settled(self, text: str, is_last: bool) -> tuple[str, bool]:
        """The part that later tokens cannot change, and whether a stop string has ended it."""
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            return text[: min(found)], True
        if is_last:
            return text, True
        text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # the first bytes of a character
        held = max((n for stop in self._stops for n in range(1, len(stop)) if text.endswith(stop[:n])), default=0)
        return text[: len(text) - held], False
