"""The metrics of segmentation. Scores of another size than the mask are resized to it first."""

import math
from dataclasses import dataclass

import numpy as np

from claret.errors import InputError
from claret.geometry import Array, Shape
from claret.session.training.metrics.per_sample import ClassMetric

_SCORES_AT_ONCE = 2**22


def classify_pixels(scores: Array, size: Shape, axis: int | None, threshold: float | None) -> Array:
    """The class of each pixel of one image, as after PyTorch's bilinear `interpolate` with align_corners=False.

    Args:
        axis: That of the channels, counted as in a batch.
        threshold: For a single channel: its value between the two classes.
    """
    scores = scores[None] if scores.ndim == len(size) else np.moveaxis(scores, 0 if axis in (None, 1) else -1, 0)
    if len(scores) == 1:
        scores = np.stack([np.full_like(scores[0], threshold or 0), scores[0]])
    best: Array = scores.argmax(0).astype(np.int32)
    if best.shape == tuple(size):
        return best
    if len(size) != 2 or best.ndim != 2:
        raise InputError(f"scores of shape {list(scores.shape)} do not fit a mask of shape {list(size)}")
    top, bottom, down = _neighbours(best.shape[0], size[0])
    left, right, across = _neighbours(best.shape[1], size[1])
    result: Array = best[top][:, left]
    # Between four pixels of one class, that class stays the best. So only the borders need all the scores.
    corners = (best[rows][:, columns] for rows, columns in ((top, right), (bottom, left), (bottom, right)))
    rows, columns = np.nonzero(np.logical_or.reduce([corner != result for corner in corners]))
    table = np.ascontiguousarray(np.moveaxis(scores, 0, -1), np.float32)
    step = max(1, _SCORES_AT_ONCE // len(scores))
    for start in range(0, len(rows), step):
        y = rows[start : start + step]
        x = columns[start : start + step]
        above, below = (_mix(table[row, left[x]], table[row, right[x]], across[x]) for row in (top[y], bottom[y]))
        result[y, x] = _mix(above, below, down[y]).argmax(1)
    return result


def _neighbours(before: int, after: int) -> tuple[Array, Array, Array]:
    """For each new position: the old ones on either side, and the share of the second."""
    places = ((np.arange(after) + 0.5) * before / after - 0.5).clip(0, before - 1)
    first = places.astype(int)
    return first, np.minimum(first + 1, before - 1), (places - first).astype(np.float32)


def _mix(first: Array, second: Array, shares: Array) -> Array:
    return np.asarray(first * (1 - shares[:, None]) + second * shares[:, None])


class _PixelMetric(ClassMetric):
    def _count(self, output: Array, masks: Array) -> Array:
        """For each class: the pixels that are rightly given it, all that are given it, and all that have it."""
        axis = self._convention.axis if self.axis is None else self.axis
        classes = 2 if output.ndim == masks[0].ndim + 1 else max(2, output.shape[axis or 1])
        counts = np.zeros((3, classes), np.int64)
        for scores, mask in zip(output, masks, strict=True):
            counted = (mask >= 0) & (mask != self._convention.ignore_index)
            answers = classify_pixels(scores, mask.shape, axis, self._convention.threshold)[counted]
            truth = mask[counted].astype(int)
            counts += [np.bincount(x, minlength=classes) for x in (truth[truth == answers], answers, truth)]
        return counts


@dataclass
class PixelAccuracy(_PixelMetric):
    """The share of the pixels that get their own class. It reads masks as `IoU` does.

    Example:
        >>> metrics.PixelAccuracy().name
        'accuracy'
    """

    axis: int | None = None
    name: str = "accuracy"
    output: str | None = None

    def measure(self, output: Array, labels: Array) -> tuple[float, int]:
        hits, _, pixels = self._count(output, labels).sum(1)
        return float(hits), int(pixels)


@dataclass
class IoU(_PixelMetric):
    """Intersection over union, counted over the whole set, as the mean over the classes that are a label or an answer.

    Labels are masks of class numbers. Those that the loss ignores do not count.

    Example:
        >>> metrics.IoU().name
        'iou'
    """

    axis: int | None = None
    name: str = "iou"
    output: str | None = None

    def measure(self, output: Array, labels: Array) -> tuple[float, int]:
        return 0.0, 0

    def keep(self, output: Array, labels: Array, earlier: list[tuple[Array, Array]]) -> tuple[Array, Array]:
        before = earlier.pop()[0] if earlier else 0
        return before + self._count(output, labels)[None], np.zeros(1)

    def compute(self, first: Array, second: Array) -> float:
        values = self.by_class(first, second)["iou"]
        return math.nan if np.isnan(values).all() else float(np.nanmean(values))

    def by_class(self, first: Array, second: Array) -> dict[str, Array]:
        hits, answers, pixels = first.sum(0)
        union = answers + pixels - hits
        iou = np.where(union > 0, hits / np.maximum(union, 1), np.nan)
        return {"iou": iou, "accuracy": hits / np.maximum(pixels, 1), "support": pixels}
