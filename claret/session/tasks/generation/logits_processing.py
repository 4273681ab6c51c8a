"""Penalizes, forbids and forces tokens, in the order and with the counting of transformers' logits processors."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from claret.errors import ModelError, NonFiniteError
from claret.geometry import Array
from claret.session.tasks.generation.settings import GenerationSettings


class LogitsProcessor:
    """The rules for the tokens of one answer.

    Args:
        source: The user's prompt.
        first: How many tokens the decoder has before the answer: the prompt's, or a start token.
        limit: How many it has at most, with the answer.
        ends: The tokens that end the answer.
    """

    def __init__(
        self, settings: GenerationSettings, source: Sequence[int], first: int, limit: int, ends: Sequence[int]
    ) -> None:
        self._settings = settings
        self._source = np.array(source)
        self._first = first
        self._limit = limit
        self._ends = ends
        self._shortest = settings.min_length if settings.min_new_tokens is None else first + settings.min_new_tokens
        self._bad_words = [(word, -np.inf) for word in settings.bad_words_ids]
        # The first token that the model is free to choose.
        self._begin = first + 1 if settings.forced_bos_token_id and first == 1 else first

    def count_candidates(self) -> int | None:
        """How many of the largest logits decide each token. None if a rule can lift any token, or lower any number."""
        settings = self._settings
        sampling = settings.sampling
        needs_all = (
            settings.sequence_bias
            or (settings.repetition_penalty, settings.encoder_repetition_penalty) != (1, 1)
            or settings.no_repeat_ngram_size
            or settings.encoder_no_repeat_ngram_size
            or settings.exponential_decay_length_penalty
            or settings.remove_invalid_values
            or (sampling.temperature and (sampling.top_h is not None or not sampling.top_k))
        )
        if needs_all:
            return None
        forbidden = {*settings.suppress_tokens, *settings.begin_suppress_tokens}
        forbidden.update(word[-1] for word in settings.bad_words_ids)
        forbidden.update(self._ends if self._first < self._shortest else ())
        return len(forbidden) + (sampling.top_k if sampling.temperature else 1)

    def process(self, logits: Array, tokens: list[int]) -> Array:
        """The scores for the token after `tokens`."""
        settings = self._settings
        length = len(tokens)
        scores = logits.astype(np.float32)
        if not (settings.remove_invalid_values or np.isfinite(scores.max())):
            raise NonFiniteError("the model's logits are NaN or infinite, so it has no next token")
        _add_biases(scores, tokens, settings.sequence_bias, "sequence_bias")
        self._discourage_repeats(scores, tokens)
        _add_biases(scores, tokens, self._bad_words, "bad_words_ids")
        if length < self._shortest:
            _forbid(scores, self._ends)
        if length == 1:
            _force(scores, settings.forced_bos_token_id, "forced_bos_token_id")
        if length == self._limit - 1:
            _force(scores, settings.forced_eos_token_id, "forced_eos_token_id")
        if settings.remove_invalid_values:
            np.nan_to_num(scores, copy=False)
        self._encourage_ends(scores, length)
        _forbid(scores, settings.suppress_tokens)
        if length == self._begin:
            _forbid(scores, settings.begin_suppress_tokens)
        if scores.max() == -np.inf:
            raise ModelError("the model's generation settings forbid every token, so it has no next one")
        return scores

    def _discourage_repeats(self, scores: Array, tokens: list[int]) -> None:
        settings = self._settings
        if settings.encoder_repetition_penalty != 1:
            _penalize(scores, self._source, 1 / settings.encoder_repetition_penalty)
        if settings.repetition_penalty != 1:
            _penalize(scores, np.array(tokens), settings.repetition_penalty)
        if settings.no_repeat_ngram_size:
            _forbid_ngrams(scores, tokens, np.array(tokens), settings.no_repeat_ngram_size)
        if settings.encoder_no_repeat_ngram_size:
            _forbid_ngrams(scores, tokens, self._source, settings.encoder_no_repeat_ngram_size)

    def _encourage_ends(self, scores: Array, length: int) -> None:
        if not self._settings.exponential_decay_length_penalty:
            return
        start, factor = self._settings.exponential_decay_length_penalty
        if (excess := length - self._first - start) <= 0:
            return
        ends = [token for token in self._ends if token < len(scores) and np.isfinite(scores[token])]
        with np.errstate(over="ignore", invalid="ignore"):
            scores[ends] = np.nan_to_num(scores[ends] + abs(scores[ends]) * np.float32(np.power(factor, excess) - 1))


def _add_biases(scores: Array, tokens: list[int], biases: Iterable[tuple[list[int], float]], name: str) -> None:
    """Each bias is for the last token of its sequence, once the others have come."""
    for (*prefix, last), bias in biases:
        if not prefix or tokens[-len(prefix) :] == prefix:
            _check_known(scores, [last], name)
            scores[last] += bias


def _penalize(scores: Array, tokens: Array, penalty: float) -> None:
    known = tokens[tokens < len(scores)]
    before = scores[known]
    with np.errstate(over="ignore"):  # some graphs give unused tokens the lowest float
        scores[known] = np.where(before < 0, before * penalty, before / penalty)


def _forbid_ngrams(scores: Array, tokens: list[int], text: Array, size: int) -> None:
    """Forbid the tokens that would complete an n-gram of `text`."""
    if len(text) >= size and len(tokens) >= size - 1:
        ngrams = sliding_window_view(text, size)
        matches = (ngrams[:, :-1] == tokens[len(tokens) - size + 1 :]).all(axis=1)
        _forbid(scores, ngrams[matches, -1].tolist())


def _forbid(scores: Array, tokens: Sequence[int]) -> None:
    if tokens:
        scores[[token for token in tokens if token < len(scores)]] = -np.inf


def _force(scores: Array, tokens: Sequence[int], name: str) -> None:
    if tokens:
        _check_known(scores, tokens, name)
        scores[:] = -np.inf
        scores[list(tokens)] = 0


def _check_known(scores: Array, tokens: Iterable[int], name: str) -> None:
    if (highest := max(tokens)) >= len(scores):
        raise ModelError(f"the setting {name} has the token {highest}, but the model has only {len(scores):,} tokens")
