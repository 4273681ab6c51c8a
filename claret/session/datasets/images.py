"""Image files, prepared for a model's input."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from claret.errors import InputError
from claret.geometry import FLOAT32, Array
from claret.runtime.model.tensors import TensorSpec

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff")

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_USUAL_SIZE = 224
_CHANNELS = (1, 3)


@dataclass(frozen=True)
class Preparation:
    """An image is stretched to the size, scaled to 0..1, and then has `mean` taken off and is divided by `std`."""

    height: int
    width: int
    channels: int
    layout: str  # "NCHW", "NHWC", or "NHW" for grey
    mean: Sequence[float]
    std: Sequence[float]

    def apply(self, path: Path) -> Array:
        pixels: Array = (_pixels(path, self) - np.array(self.mean, FLOAT32)) / np.array(self.std, FLOAT32)
        return (
            pixels if self.layout == "NHWC" else pixels[..., 0] if self.layout == "NHW" else pixels.transpose(2, 0, 1)
        )


def preparation_for(
    spec: TensorSpec,
    stored: Preparation | None,
    size: int | None,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
) -> Preparation:
    """Options count before what the model's metadata says. Colour images default to ImageNet's statistics."""
    shape = spec.shape or ()
    if stored is None:
        layout = (
            "NHW"
            if len(shape) == 3
            else ""
            if len(shape) != 4
            else "NCHW"
            if shape[1] in _CHANNELS
            else "NHWC" * (shape[3] in _CHANNELS)
        )
        if not layout:
            raise InputError(f"the input {spec.name!r}, {spec.type_text}, does not look like images of 1 or 3 channels")
        extents = {axis: extent for axis, extent in zip(layout, shape, strict=True) if isinstance(extent, int)}
        channels = extents.get("C", 1)
        usual = ((0,), (1 / 255,)) if spec.dtype.kind in "iu" else _IMAGENET if channels == 3 else ((0,), (1,))
        stored = Preparation(extents.get("H", _USUAL_SIZE), extents.get("W", _USUAL_SIZE), channels, layout, *usual)
    result = replace(
        stored,
        height=size or stored.height,
        width=size or stored.width,
        mean=mean or stored.mean,
        std=std or stored.std,
    )
    if not {len(result.mean), len(result.std)} <= {1, result.channels} or not all(result.std):
        raise InputError(f"--mean and --std need one value or {result.channels}, and --std cannot be 0")
    return result


def find_images(folder: Path) -> tuple[list[Path], int]:
    """At any depth, in a fixed order; and how many other files there are."""
    images, strays = [], 0
    for parent, folders, names in os.walk(folder, onerror=_unreadable):
        folders[:] = [name for name in folders if not is_hidden(name)]
        for name in names:
            if name.lower().endswith(SUFFIXES) and not is_hidden(name):
                images.append(Path(parent, name))
            else:
                strays += 1
    return sorted(images), strays


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def check_image(path: Path) -> None:
    """Reads only its header."""
    _opened(path).close()


def _unreadable(error: OSError) -> None:
    raise InputError(f"cannot read {error.filename}: {error.strerror}")


def _opened(path: Path) -> Any:
    try:
        return Image.open(path, formats=["PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF"])
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {getattr(error, 'strerror', None) or error}") from error


def _pixels(path: Path, want: Preparation) -> Array:
    """(height, width, channels), from 0 to 1."""
    with _opened(path) as file:
        try:
            image, size = ImageOps.exif_transpose(file), (want.width, want.height)
            if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these to 8 bits
                grey = Image.fromarray(np.asarray(image, FLOAT32) / (1 if image.mode == "F" else 65535))
                return np.repeat(np.asarray(grey.resize(size, Image.Resampling.BILINEAR))[..., None], want.channels, 2)
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("RGB" if want.channels == 3 else "L").resize(size, Image.Resampling.BILINEAR)
        except (OSError, ValueError, SyntaxError) as error:
            raise InputError(f"the image {path} is damaged: {error}") from error
    return np.asarray(np.asarray(image, FLOAT32).reshape(want.height, want.width, -1) / 255)
