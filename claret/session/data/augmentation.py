"""Random changes to training images that keep their class."""

from dataclasses import dataclass

import numpy as np

from claret.geometry import FLOAT32, Array

_SHORTEST_CROP = 0.8  # of each side
_JITTER = 0.2  # of brightness and contrast


@dataclass(frozen=True)
class Change:
    """The random change to one image. By default it changes nothing."""

    crop: tuple[float, float, float, float] = (0, 0, 1, 1)  # left, top, right and bottom, as fractions of the sides
    brightness: float = 1
    contrast: float = 1
    is_mirrored: bool = False

    def box(self, width: int, height: int) -> tuple[float, float, float, float]:
        left, top, right, bottom = self.crop
        return left * width, top * height, right * width, bottom * height

    def recolor(self, pixels: Array) -> Array:
        if self.brightness == self.contrast == 1:
            return pixels
        grey = pixels.mean()
        changed: Array = ((pixels - grey) * self.contrast + grey) * self.brightness
        return changed.clip(min(0, pixels.min()), max(1, pixels.max())).astype(FLOAT32, copy=False)


@dataclass(frozen=True)
class Augmentation:
    """The kinds of change to draw. Mirroring is separate, since it changes the class of digits, letters and arrows."""

    crop_and_jitter: bool
    flip: bool
    seed: int

    def draw(self, epoch: int, row: int) -> Change:
        """A row's change depends on nothing else, so that threads, ranks and a resumed run all agree."""
        random = np.random.default_rng([self.seed, epoch, row])
        is_mirrored = self.flip and random.random() < 0.5
        if not self.crop_and_jitter:
            return Change(is_mirrored=is_mirrored)
        width, height = random.uniform(_SHORTEST_CROP, 1, 2).tolist()
        left, top = random.uniform(0, 1 - width), random.uniform(0, 1 - height)
        brightness, contrast = random.uniform(1 - _JITTER, 1 + _JITTER, 2).tolist()
        return Change((left, top, min(1, left + width), min(1, top + height)), brightness, contrast, is_mirrored)
