"""SpecAugment, as a checkpoint's config.json asks for it: spans of frames and of bands are set to zero."""

import numpy as np

from claret.geometry import Array
from claret.session.architectures.whisper import Config


def mask_spans(features: Array, config: Config, random: np.random.Generator) -> None:
    """Changes features of shape (band, frame) in place."""
    _mask_rows(features.T, config.mask_time_prob, config.mask_time_length, config.mask_time_min_masks, random)
    _mask_rows(features, config.mask_feature_prob, config.mask_feature_length, config.mask_feature_min_masks, random)


def _mask_rows(rows: Array, share: float, length: int, least: int, random: np.random.Generator) -> None:
    if share <= 0 or not 0 < length <= len(rows):
        return
    count = min(max(int(share * len(rows) / length + random.random()), least), len(rows) // length)
    for start in random.choice(len(rows) - length + 1, count, replace=False):
        rows[start : start + length] = 0
