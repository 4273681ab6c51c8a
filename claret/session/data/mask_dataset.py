"""Images with their masks, read batch by batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from PIL import Image

from claret.geometry import Array
from claret.session.data.augmentation import Augmentation, Change
from claret.session.data.dataset import Dataset
from claret.session.data.masks import Pair, Survey


@dataclass(eq=False, repr=False, kw_only=True)
class MaskDataset(Dataset):
    """The loss gets each mask at the size of the model's input. Outside training, metrics get it at its own.

    Attributes:
        size_of: The height and width that the image in a row is resized to.
        to_classes: Turns a mask's values into the numbers of outputs.
    """

    pairs: Sequence[Pair]
    survey: Survey
    size_of: Callable[[int], tuple[int, int]]
    to_classes: Callable[[Array], Array]
    augmentation: Augmentation | None = None
    epoch: int = 0

    def take(self, rows: Array) -> tuple[dict[str, Array], Array]:
        return self.inputs_at(self.rows[rows]), np.stack([self._resized_mask(row) for row in self.rows[rows]])

    def references(self, rows: Array) -> Array | None:
        if self.epoch:
            return None
        masks = np.empty(len(rows), object)
        for at, row in enumerate(self.rows[rows]):
            masks[at] = self._mask(row)
        return masks

    def for_epoch(self, epoch: int) -> Self:
        return replace(super().for_epoch(epoch), epoch=epoch)

    def _mask(self, row: int) -> Array:
        return self.to_classes(self.survey.read(self.pairs[row], row))

    def _resized_mask(self, row: int) -> Array:
        change = self.augmentation.draw(self.epoch, row) if self.augmentation and self.epoch else Change()
        mask = Image.fromarray(self._mask(row).astype(np.int32))
        resized = np.asarray(mask.resize(self.size_of(row)[::-1], Image.Resampling.NEAREST, change.box(*mask.size)))
        return resized[:, ::-1] if change.is_mirrored else resized


def translate(values: Array, classes: Mapping[int, int], void: int) -> Array:
    """The class of each value, and `void` for any that has none."""
    keys = np.array(sorted(classes), np.int64)
    found = np.array([*map(classes.get, sorted(classes)), void], np.int16 if len(classes) < 2**14 else np.int32)
    places = keys.searchsorted(values).clip(max=len(keys) - 1)
    return np.asarray(found[np.where(keys[places] == values, places, -1)])
