"""Draws the answers of segmentation: a mask for programs, and an overlay to look at."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from claret.geometry import Array
from claret.session.data.mask_legend import MaskClass, usual_colour
from claret.session.data.masks import BLACK, WHITE, channels_of, is_grey

_OPACITY = 0.55
_SMALLEST_WITH_NAMES = 128  # pixels on each side
_LINES_IN_AN_IMAGE = 32


def encode_mask(mask: Array, classes: Sequence[MaskClass]) -> bytes:
    """A PNG file whose pixels are the classes' numbers: with a palette, or of 16 bits where they are too many."""
    if len(classes) > WHITE:
        return _encode(Image.fromarray(mask.astype(np.uint16)), "PNG")
    image = Image.fromarray(mask.astype(np.uint8))
    colours = [x.colour or usual_colour(at) for at, x in enumerate(classes)]
    image.putpalette([channel for value in colours for channel in channels_of(value)])
    return _encode(image, "PNG")


def decode_mask(contents: bytes) -> Array:
    return np.asarray(Image.open(io.BytesIO(contents)))


def encode_overlay(pixels: Array, mask: Array, classes: Sequence[MaskClass]) -> bytes:
    """A JPEG file of the image, tinted by class, with the classes' names. `pixels` run from 0 to 1, if they can."""
    low = min(0, pixels.min())
    plain = Image.fromarray(np.uint8((pixels - low) * (WHITE / (max(1, pixels.max()) - low)) + 0.5))
    colours = [_tint(at, x.colour) for at, x in enumerate(classes)]
    tints = np.array(list(map(channels_of, colours)), np.uint8)
    opacities = np.array([0 if value == BLACK else WHITE * _OPACITY for value in colours], np.uint8)
    overlay = Image.composite(Image.fromarray(tints[mask]), plain, Image.fromarray(opacities[mask]))
    if min(overlay.size) >= _SMALLEST_WITH_NAMES:
        counts = np.bincount(mask.ravel(), minlength=len(classes))
        shown = [at for at in np.argsort(-counts, kind="stable") if counts[at] and opacities[at]]
        _write_names(overlay, [(classes[at].name, channels_of(colours[at])) for at in shown])
    return _encode(overlay, "JPEG", quality=92, subsampling=0)


def _tint(at: int, own: int | None) -> int:
    """A grey would not show on a photograph. The usual palette is dark, and is brightened."""
    if own and (own == BLACK or not is_grey(own)) and own != usual_colour(at):
        return own
    usual = usual_colour(at)
    return usual | (usual & 0x808080) >> 1 | (usual & 0x808080) >> 2


def _write_names(image: Image.Image, entries: Sequence[tuple[str, tuple[int, int, int]]]) -> None:
    """In the top left corner, over at most half of the height."""
    step = max(12, min(image.size) // _LINES_IN_AN_IMAGE)
    font = ImageFont.load_default(step - 2)
    draw = ImageDraw.Draw(image)
    for (name, tint), top in zip(entries, range(0, image.height // 2 - step, step), strict=False):
        text = " ".join(name.split())
        draw.rectangle((0, top, step + draw.textlength(text, font) + 6, top + step), "black")
        draw.rectangle((2, top + 2, step - 2, top + step - 2), tint)
        draw.text((step + 2, top), text, "white", font)


def _encode(image: Image.Image, format: str, **settings: Any) -> bytes:
    image.save(buffer := io.BytesIO(), format, **settings)
    return buffer.getvalue()
