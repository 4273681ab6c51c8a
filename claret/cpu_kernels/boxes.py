"""Non-maximum suppression. Python loops over the boxes that are kept, never over the candidates."""

import numpy as np

from claret.geometry import Array


def suppress(boxes: Array, scores: Array, centred: bool, most: int, overlap: float, least_score: float) -> Array:
    """Rows of (batch, class, box): for each class, the best boxes that overlap no better one by more than `overlap`."""
    first, second = boxes[..., :2], boxes[..., 2:]
    if centred:
        first, second = first - second / 2, first + second / 2
    lows, highs = np.minimum(first, second), np.maximum(first, second)
    areas = (highs - lows).prod(-1)
    kept = []
    for batch, kind in np.ndindex(*scores.shape[:2]):
        score, low, high, area = scores[batch, kind], lows[batch], highs[batch], areas[batch]
        left = np.flatnonzero(score > least_score)
        left = left[np.argsort(-score[left], stable=True)]
        for _ in range(min(most, len(left))):
            if not len(left):
                break
            best, left = left[0], left[1:]
            kept.append((batch, kind, best))
            shared = np.maximum(np.minimum(high[best], high[left]) - np.maximum(low[best], low[left]), 0).prod(-1)
            left = left[~(shared / (area[best] + area[left] - shared) > overlap)]
    return np.array(kept, np.int64).reshape(-1, 3)
