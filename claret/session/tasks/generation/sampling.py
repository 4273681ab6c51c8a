"""Picks the next token from its scores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from claret.geometry import Array

_TOP_H_CANDIDATES = 100  # as in transformers


@dataclass(frozen=True)
class Sampling:
    """How a token is drawn. The filters and their order are those of transformers; a temperature of 0 is greedy."""

    temperature: float = 1.0
    top_h: float | None = None
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    seed: int | None = None

    def new_random(self) -> "np.random.Generator | None":
        """For one answer. One that draws nothing is spared the import."""
        return np.random.default_rng(self.seed) if self.temperature else None

    def pick(self, scores: Array, random: "np.random.Generator | None") -> int:
        if not (self.temperature and random):
            return int(scores.argmax())
        tokens, probabilities = self.distribution(scores)
        # Noise for each token, so that a rounding error in the logits seldom changes the choice.
        noise = random.standard_exponential(len(scores))
        return int(tokens[(probabilities / noise[tokens]).argmax()])

    def distribution(self, scores: Array) -> tuple[Array, Array]:
        """The tokens that may be drawn, and their probabilities."""
        tokens = np.arange(len(scores))
        probabilities = _normalize(np.exp((scores.astype(float) - scores.max()) / self.temperature))
        for name, choose in _FILTERS.items():
            if (value := getattr(self, name)) != getattr(Sampling, name):  # a default filters nothing
                kept = choose(probabilities, value)
                tokens = tokens[kept]
                probabilities = _normalize(probabilities[kept])
        return tokens, probabilities


def _normalize(weights: Array) -> Array:
    return np.asarray(weights / weights.sum())


def _surprisal(probabilities: Array) -> Array:
    return np.asarray(-np.log(np.maximum(probabilities, np.finfo(float).tiny)))


def _top_k(probabilities: Array, count: int) -> Array:
    return np.argpartition(-probabilities, min(count, len(probabilities)) - 1)[:count]


def _top_p(probabilities: Array, mass: float) -> Array:
    order = np.argsort(-probabilities)
    return order[: 1 + np.searchsorted(probabilities[order].cumsum(), mass)]


def _top_h(probabilities: Array, fraction: float) -> Array:
    """The likeliest tokens, up to a fraction of the entropy."""
    order = np.argsort(-probabilities)[:_TOP_H_CANDIDATES]
    candidates = _normalize(probabilities[order])
    entropies = (candidates * _surprisal(candidates)).cumsum()
    return order[: max(1, np.count_nonzero(entropies <= fraction * entropies[-1]))]


def _min_p(probabilities: Array, fraction: float) -> Array:
    return np.flatnonzero(probabilities >= fraction * probabilities.max())


def _typical(probabilities: Array, mass: float) -> Array:
    """The tokens whose surprisal is nearest to the entropy."""
    surprisal = _surprisal(probabilities)
    order = np.argsort(abs(surprisal - probabilities @ surprisal))
    return order[: 1 + np.searchsorted(probabilities[order].cumsum(), mass)]


def _epsilon(probabilities: Array, least: float) -> Array:
    return np.flatnonzero(probabilities >= min(least, probabilities.max()))


def _eta(probabilities: Array, least: float) -> Array:
    entropy = probabilities @ _surprisal(probabilities)
    return _epsilon(probabilities, min(least, least**0.5 * np.exp(-entropy)))


# Each gives the indices of the probabilities that stay.
_FILTERS: dict[str, Callable[[Array, Any], Array]] = {
    "top_h": _top_h, "top_k": _top_k, "top_p": _top_p, "min_p": _min_p, "typical_p": _typical,
    "epsilon_cutoff": _epsilon, "eta_cutoff": _eta,
}  # fmt: skip
