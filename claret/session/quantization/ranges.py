"""What a tensor's values have been, in bounded memory, and the range to quantize it over."""

import math
from dataclasses import dataclass, field

import numpy as np

from claret.geometry import Array

BINS = 2048
METHODS = ("min-max", "percentile", "kl")

_MASK_MAGNITUDE = 1e30
_LEVELS = 128


@dataclass
class Histogram:
    """A histogram from -reach to reach. When a value lies beyond, the reach doubles and neighbouring bins merge."""

    low: float = math.inf
    high: float = -math.inf
    reach: float = 0.0
    counts: Array = field(default_factory=lambda: np.zeros(BINS, np.int64))

    def add(self, tensor: Array) -> None:
        values = tensor[np.abs(tensor) < _MASK_MAGNITUDE]  # without NaN, infinity and the fill of attention masks
        if not values.size:
            return
        self.low = min(self.low, float(values.min()))
        self.high = max(self.high, float(values.max()))
        if not (largest := max(-self.low, self.high)):
            return
        self.reach = self.reach or 2.0 ** math.ceil(math.log2(largest))
        while self.reach < largest:
            self.reach = 2 * self.reach
            self.counts = np.pad(self.counts.reshape(-1, 2).sum(1), BINS // 4)
        nonzero = values[values != 0].astype(np.float64)  # zero is exact in every schema, and a ReLU makes so many
        self.counts += np.bincount(
            np.minimum((nonzero / self.reach + 1) * (BINS // 2), BINS - 1).astype(np.intp), minlength=BINS
        )

    def range(self, method: str, percentile: float) -> tuple[float, float]:
        """The range to quantize, which always holds zero."""
        low = min(self.low, 0.0)
        high = max(self.high, 0.0)
        if method == "min-max" or not self.counts.any():
            return low, high
        width = 2 * self.reach / BINS
        if method == "kl":
            limit = _least_divergent(self.counts[BINS // 2 :] + self.counts[: BINS // 2][::-1]) * width
            return max(low, -limit), min(high, limit)
        below = np.cumsum(self.counts) / self.counts.sum()
        tail = 1 - percentile / 100
        first = np.searchsorted(below, tail, "right")
        last = np.searchsorted(below, 1 - tail) + 1
        start, end = (float(edge * width - self.reach) for edge in (first, last))
        return max(low, min(0.0, start)), min(high, max(0.0, end))


def _least_divergent(magnitudes: Array) -> int:
    """How many bins to keep, so that quantizing them loses the least information."""
    used = int(np.flatnonzero(magnitudes)[-1]) + 1

    def divergence(kept: int) -> float:
        seen = magnitudes[:kept].astype(float)
        level = np.arange(kept) * _LEVELS // kept
        clipped = np.append(seen[:-1], magnitudes[kept - 1 :].sum())
        present = clipped > 0
        means = np.bincount(level, seen) / np.maximum(np.bincount(level, present), 1)
        merged = means[level[present]] + 1e-3
        probabilities = clipped[present] / clipped.sum()
        return float(probabilities @ np.log(probabilities * merged.sum() / merged))

    return int(min([*range(used, _LEVELS, -4)] or [used], key=divergence))
