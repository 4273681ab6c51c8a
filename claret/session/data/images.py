"""Images, prepared for a model's input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from claret.errors import InputError
from claret.geometry import FLOAT32, Array
from claret.runtime.model.model import Model
from claret.runtime.model.weights import uses_by_name
from claret.session.data.augmentation import Change
from claret.session.data.image_files import open_image

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_USUAL_SIZE = 224
_CHANNELS = (1, 3)
_UNCHANGED = Change()
_WHITE_IS_ZERO = 0
_MOST_OVERSHOOT = 2  # of floats that run from 0 to 1, after sharpening or resampling
_WEIGHT_POSITIONS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_KEEP_SHAPE = ("Cast", "Identity", "DequantizeLinear", "QuantizeLinear", "DynamicQuantizeLinear")
_KEEP_CHANNELS = (*_ARITHMETIC, *_KEEP_SHAPE, "BatchNormalization", "Clip", "Pad", "Resize")


@dataclass(frozen=True)
class Preparation:
    """An image is stretched to the size, scaled to 0..1, and then has `mean` taken off and is divided by `std`."""

    height: int
    width: int
    channels: int
    layout: str  # "NCHW", "NHWC", or "NHW" for grey
    mean: Sequence[float]
    std: Sequence[float]

    def apply(self, path: Path, change: Change = _UNCHANGED) -> Array:
        changed = change.recolored(_pixels(path, self, change))[:, :: -1 if change.mirrored else 1]
        pixels: Array = (changed - np.array(self.mean, FLOAT32)) / np.array(self.std, FLOAT32)
        if self.layout == "NHW":
            return pixels[..., 0]
        return pixels if self.layout == "NHWC" else np.moveaxis(pixels, 2, 0)


def preparation_for(
    model: Model,
    stored: Preparation | None,
    size: int | None,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
) -> Preparation:
    """Options count before what the model's metadata says. Colour images default to ImageNet's statistics."""
    spec = model.inputs[0]
    if stored is None:
        layout, channels = _layout(model)
        extents = {axis: n for axis, n in zip(layout, spec.shape or (), strict=False) if isinstance(n, int)}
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


def _layout(model: Model) -> tuple[str, int]:
    """Of the input, with its number of channels."""
    spec = model.inputs[0]
    if spec.shape is not None and len(spec.shape) == 3:
        return "NHW", 1
    if spec.shape is None or len(spec.shape) == 4:
        _, second, _, last = spec.shape or [None] * 4
        for layout, channels in ("NCHW", second), ("NHWC", last), _first_convolution(model, spec.name) or ("", 0):
            if isinstance(channels, int) and channels in _CHANNELS:
                return layout, channels
    raise InputError(f"the input {spec.name!r}, {spec.type_text}, does not look like images of 1 or 3 channels")


def _first_convolution(model: Model, name: str) -> tuple[str, int] | None:
    """The input's layout and number of channels, as the first convolution that it reaches shows them."""
    uses, makers = uses_by_name(model.structure), {x: op for op in model.structure.ops for x in op.outputs}
    paths = [(name, "NCHW")]
    for tensor, layout in paths:
        for op in (op for op, position in uses[tensor] if position == 0 or op.op_type in _ARITHMETIC):
            if op.op_type in _WEIGHT_POSITIONS:
                weight = op.inputs[_WEIGHT_POSITIONS[op.op_type]]
                while weight in makers and makers[weight].op_type in _KEEP_SHAPE:
                    weight = makers[weight].inputs[0]
                if (stored := model.structure.stored.get(weight)) and len(stored.tensor.dims) == 4:
                    return layout, stored.tensor.dims[1] * op.attributes.get("group", 1)
            elif op.op_type == "Transpose" and op.attributes.get("perm") == [0, 3, 1, 2]:
                paths.append((op.outputs[0], "NHWC"))
            elif op.op_type in _KEEP_CHANNELS and (op.outputs[0], layout) not in paths:
                paths.append((op.outputs[0], layout))
    return None


def _pixels(path: Path, want: Preparation, change: Change) -> Array:
    """(height, width, channels), from 0 to 1."""
    with open_image(path) as file:
        image = ImageOps.exif_transpose(file)
        resizing = (want.width, want.height), Image.Resampling.BILINEAR, change.box(*image.size)
        if image.mode.startswith(("I", "F")):  # Pillow would clip these to 8 bits
            grey = Image.fromarray(_wide_grey(file, np.asarray(image, FLOAT32), want, path))
            return np.repeat(np.asarray(grey.resize(*resizing))[..., None], want.channels, 2)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        if image.mode == "LAB":  # which Pillow turns into nothing else
            image = image.convert("RGB")
        image = image.convert("RGB" if want.channels == 3 else "L").resize(*resizing)
    return np.asarray(np.asarray(image, FLOAT32).reshape(want.height, want.width, -1) / 255)


def _wide_grey(file: Any, values: Array, want: Preparation, path: Path) -> Array:
    """Grey of more than 8 bits, from 0 for black to 1 for white."""
    tags = getattr(file, "tag_v2", {})
    if file.mode.startswith("I;16") or (file.mode == "I" and file.format in ("PNG", "PPM")):
        white = 2 ** tags.get(ExifTags.Base.BitsPerSample, [16])[0] - 1
    else:
        white = _unstated_white(values, file.mode == "F", want, path)
    grey: Array = np.where(values == file.info.get("transparency"), 1, values / FLOAT32.type(white))
    return 1 - grey if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO else grey


def _unstated_white(values: Array, is_float: bool, want: Preparation, path: Path) -> int:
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
