"""Images, prepared for a model's input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from PIL import ExifTags, Image, ImageOps

from claret.errors import InputError
from claret.geometry import FLOAT32, Array
from claret.session.data.augmentation import Change
from claret.session.data.image_files import ImageFile, open_image

_UNCHANGED = Change()
_WHITE_IS_ZERO = 0
_MOST_OVERSHOOT = 2  # of floats that run from 0 to 1, after sharpening or resampling
_MOST_PIXELS = 2**27  # of a resized image, which is vast if a thin strip is to cover the size


@dataclass(frozen=True)
class Preparation:
    """An image is resized, cropped about its centre, scaled to 0..1, has `mean` taken off and is divided by `std`.

    Models record it in their metadata, so a new field needs a default that leaves earlier ones as they were.
    """

    height: int | None  # None leaves the image uncropped
    width: int | None
    channels: int
    layout: str  # "NCHW", "NHWC", or "NHW" for grey
    mean: Sequence[float]
    std: Sequence[float]
    resize: str = "stretch"  # or "cover", which keeps the ratio of the sides, or "none"
    resize_to: Sequence[int] | None = None  # a height and width, if they are not those above
    resample: int = Image.Resampling.BILINEAR.value
    rounds_margin: bool = False  # half of an odd margin goes to the even number, as in torchvision, and not down
    is_bgr: bool = False

    def with_size(self, height: int, width: int) -> Self:
        """The preparation for another size. The crop keeps its share of the image."""
        if (height, width) == (self.height, self.width):
            return self
        resize_to = None
        if self.resize_to and self.height and self.width:
            resize_to = self.resize_to[0] * height // self.height, self.resize_to[1] * width // self.width
        resize = "stretch" if self.resize == "none" else self.resize
        return replace(self, height=height, width=width, resize=resize, resize_to=resize_to)

    def apply(self, path: ImageFile, change: Change = _UNCHANGED) -> Array:
        changed = change.recolor(self.read(path, change))
        pixels: Array = (changed - np.array(self.mean, FLOAT32)) / np.array(self.std, FLOAT32)
        if change.is_mirrored:
            pixels = pixels[:, ::-1]
        if self.is_bgr:
            pixels = pixels[..., ::-1]
        if self.layout == "NHW":
            return pixels[..., 0]
        return pixels if self.layout == "NHWC" else np.moveaxis(pixels, 2, 0)

    def read(self, path: ImageFile, change: Change = _UNCHANGED) -> Array:
        """The pixels as (height, width, channels), from 0 to 1."""
        with open_image(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith(("I", "F")):  # Pillow would clip these to 8 bits
                grey = Image.fromarray(_wide_grey(file, np.asarray(image, FLOAT32), self, path))
                return np.repeat(self._resize_and_crop(grey, change), self.channels, 2)
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            if image.mode == "LAB":  # which Pillow turns into nothing else
                image = image.convert("RGB")
            return self._resize_and_crop(image.convert("RGB" if self.channels == 3 else "L"), change) / 255

    def _resize_and_crop(self, image: Image.Image, change: Change) -> Array:
        height, width = self.resized_sides(image.height, image.width)
        if height * width > _MOST_PIXELS:
            raise ValueError(f"it would be resized to {width:,} x {height:,} pixels")
        image = image.resize((width, height), self.resample, change.box(*image.size))
        if self.height and self.width:
            top, left = self._margin(height - self.height), self._margin(width - self.width)
            image = image.crop((left, top, left + self.width, top + self.height))  # what lies outside is black
        return np.atleast_3d(np.asarray(image, FLOAT32))

    def resized_sides(self, height: int, width: int) -> tuple[int, int]:
        if self.resize == "none":
            return height, width
        new_height, new_width = self.resize_to or (self.height or height, self.width or width)
        if self.resize == "stretch":
            return new_height, new_width
        return max(new_height, new_width * height // width), max(new_width, new_height * width // height)

    def _margin(self, excess: int) -> int:
        if not self.rounds_margin:
            return excess // 2
        return round(excess / 2) if excess > 0 else int(excess / 2)


def _wide_grey(file: Any, values: Array, want: Preparation, path: ImageFile) -> Array:
    """Grey of more than 8 bits, from 0 for black to 1 for white."""
    tags = getattr(file, "tag_v2", {})
    if file.mode.startswith("I;16") or (file.mode == "I" and file.format in ("PNG", "PPM")):
        white = 2 ** tags.get(ExifTags.Base.BitsPerSample, [16])[0] - 1
    else:
        white = _unstated_white(values, file.mode == "F", want, path)
    grey: Array = np.where(values == file.info.get("transparency"), 1, values / FLOAT32.type(white))
    return 1 - grey if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO else grey


def _unstated_white(values: Array, is_float: bool, want: Preparation, path: ImageFile) -> int:
    """The value of white among floats, or signed or 32-bit integers, whose files do not say it."""
    low, high = values.min(), values.max()
    if not np.isfinite([low, high]).all():
        raise InputError(f"the image {path} has pixels that are NaN or infinite")
    if max(want.std) > 1:  # so the statistics are in the file's own units
        return 1
    if is_float and low >= -1 and high < _MOST_OVERSHOOT:
        return 1
    if low >= 0 and high <= 255 and not (values % 1).any():
        return 255
    raise InputError(
        f"the image {path} has values from {low:g} to {high:g}, and does not say which is white; "
        f"save it with 8 or 16 bits, or give statistics in its units, such as --mean {low:g} --std {high - low:g}"
    )
