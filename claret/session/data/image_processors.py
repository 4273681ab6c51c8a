"""Reads how a published model's images are prepared: transformers' preprocessor_config.json, or timm's config.json."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Resampling

from claret.errors import ModelError, warn
from claret.runtime.model.formats.settings import SettingsKeys
from claret.runtime.model.formats.text_files import read_json
from claret.runtime.model.model import Model
from claret.session.data.images import Preparation
from claret.session.data.model_settings import find_setting, settings_file

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_HALF = (0.5,), (0.5,)
_CONVNEXT_STRETCHES_FROM = 384

PROCESSOR_KEYS = SettingsKeys(
    honoured=(
        "image_processor_type", "feature_extractor_type", "do_resize", "size", "default_to_square", "resample",
        "do_center_crop", "crop_size", "crop_pct", "do_rescale", "rescale_factor", "rescale_offset", "do_normalize",
        "image_mean", "image_std", "include_top", "do_flip_channel_order", "do_reduce_labels", "reduce_labels",
    ),
    no_effect=(
        "processor_class", "_processor_class", "_valid_processor_keys", "do_convert_rgb",
        "do_flip_channels", "data_format", "input_data_format", "device", "return_tensors",
        "disable_grouping", "image_seq_length",
    ),
    refused={"do_pad": (False,), "pad_size": (), "use_square_size": (False,)},
)  # fmt: skip
TIMM_KEYS = SettingsKeys(
    honoured=("input_size", "interpolation", "crop_pct", "mean", "std"),
    no_effect=(
        "url", "file", "hf_hub_id", "hf_hub_filename", "source", "architecture", "tag", "custom_load",
        "test_input_size", "min_input_size", "fixed_input_size", "test_crop_pct", "num_classes", "label_offset",
        "label_names", "label_descriptions", "pool_size", "test_pool_size", "first_conv", "classifier", "license",
        "description", "origin_url", "paper_name", "paper_ids", "notes",
    ),
    refused={"crop_mode": ("center", "squash")},
)  # fmt: skip


def _defaults(
    size: Any, resample: Resampling, statistics: tuple[Any, Any], crop: int | None = None, **more: Any
) -> dict[str, Any]:
    mean, std = statistics
    usual = {"size": size, "resample": resample, "image_mean": mean, "image_std": std}
    return usual | {"do_center_crop": bool(crop), "crop_size": crop} | more


_BILINEAR, _BICUBIC = Resampling.BILINEAR, Resampling.BICUBIC
# What each of transformers' image processors takes for a key that its file lacks.
PROCESSORS = {
    "Beit": _defaults(224, _BICUBIC, _HALF, crop_size=224),
    "Bit": _defaults(224, _BICUBIC, _CLIP, 224, default_to_square=False),
    "Blip": _defaults(384, _BICUBIC, _CLIP),
    "CLIP": _defaults(224, _BICUBIC, _CLIP, 224, default_to_square=False),
    "ConvNext": _defaults(384, _BICUBIC, _HALF, default_to_square=False, crop_pct=224 / 256),
    "DeiT": _defaults(256, _BICUBIC, _HALF, 224),
    "EfficientNet": _defaults(346, _BICUBIC, _HALF, crop_size=289, include_top=True, rescale_offset=False),
    "Levit": _defaults(224, _BICUBIC, IMAGENET, 224, default_to_square=False),
    "MobileNetV1": _defaults(256, _BILINEAR, _HALF, 224, default_to_square=False),
    "MobileNetV2": _defaults(256, _BILINEAR, _HALF, 224, default_to_square=False),
    "MobileViT": _defaults(224, _BICUBIC, _HALF, 256, default_to_square=False, do_flip_channel_order=True),
    "PoolFormer": _defaults(224, _BICUBIC, IMAGENET, 224, default_to_square=False, crop_pct=0.9),
    "Segformer": _defaults(512, _BILINEAR, IMAGENET),
    "Siglip": _defaults([224, 224], _BICUBIC, _HALF, default_to_square=False),
    "ViT": _defaults(224, _BILINEAR, _HALF),
}
# Only a processor with a default for one of these reads it.
_SPECIAL_KEYS = "crop_pct", "include_top", "rescale_offset", "do_flip_channel_order"
_STEPS_LEFT_OUT = {"MobileViT": "do_normalize", "Segformer": "do_center_crop"}
# For a file that names no processor: the model types that use another's.
MODEL_TYPES = {
    **{name.lower(): name for name in PROCESSORS if "MobileNet" not in name},
    **dict.fromkeys(("dinov2", "focalnet", "hiera"), "Bit"),
    **dict.fromkeys(("convnextv2", "cvt", "regnet", "resnet"), "ConvNext"),
    **dict.fromkeys(("dinat", "ijepa", "swiftformer", "swin", "swinv2", "vit_mae", "vit_msn"), "ViT"),
    "data2vec-vision": "Beit",
    "mobilenet_v1": "MobileNetV1",
    "mobilenet_v2": "MobileNetV2",
    "mobilevitv2": "MobileViT",
    "upernet": "Segformer",
}


def read_processor(model: Model, usual: Preparation) -> Preparation:
    """The preparation that the model's folder states; `usual` if it states none."""
    found = _find_processor(model)
    is_timm = not found or "TimmWrapper" in str(found[0])
    if is_timm:
        found = find_setting(model, "config.json", "pretrained_cfg")
    if not found:
        return usual
    settings, file = found
    try:
        if is_timm:
            return _from_timm({key: value for key, value in settings.items() if value is not None}, file, usual)
        return _from_transformers(settings, _processor_name(settings, file, model), file, usual)
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ModelError(
            f"cannot prepare images as {file} says: {problem}; correct it, or give --image-size, --mean and --std"
        ) from error


def reduces_labels(model: Model) -> bool:
    """Whether 0 in a mask does not count, and 1 is the first class. Older files call that reduce_labels."""
    settings = found[0] if (found := _find_processor(model)) else None
    return isinstance(settings, dict) and bool(settings.get("do_reduce_labels", settings.get("reduce_labels")))


def to_processor(preparation: Preparation) -> dict[str, Any]:
    """The settings that make transformers prepare images in this way. Its Bit processor has each of the steps."""
    crop = {"height": preparation.height, "width": preparation.width} if preparation.height else None
    height, width = preparation.resize_to or (preparation.height or 224, preparation.width or 224)
    size = (
        {"shortest_edge": min(height, width)} if preparation.resize == "cover" else {"height": height, "width": width}
    )
    mean, std = (np.broadcast_to(x, preparation.channels).tolist() for x in (preparation.mean, preparation.std))
    return {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": preparation.channels == 3,
        "do_resize": preparation.resize != "none",
        "size": size,
        "resample": preparation.resample,
        "do_center_crop": bool(crop),
        "crop_size": crop or {"height": height, "width": width},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": mean,
        "image_std": std,
    }


def _find_processor(model: Model) -> tuple[Any, Path] | None:
    if found := find_setting(model, "processor_config.json", "image_processor"):
        return found
    return (read_json(path), path) if (path := settings_file(model, "preprocessor_config.json")) else None


def _processor_name(given: Mapping[str, Any], file: Path, model: Model) -> str:
    """The key in PROCESSORS, or "" for any other processor."""
    named = given.get("image_processor_type") or given.get("feature_extractor_type")
    if not named:
        model_type = find_setting(model, "config.json", "model_type")
        return MODEL_TYPES.get(model_type[0], "") if model_type else ""
    name = re.sub("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", named)
    if name not in PROCESSORS:
        warn(f"{file} names {named}, which claret does not know; it resizes, crops and normalizes as the file says")
    return name if name in PROCESSORS else ""


def _from_transformers(given: Mapping[str, Any], name: str, file: Path, usual: Preparation) -> Preparation:
    PROCESSOR_KEYS.check(given, file)
    defaults = PROCESSORS.get(name) or _defaults([usual.height, usual.width], _BILINEAR, (usual.mean, usual.std))
    unread = [key for key in _SPECIAL_KEYS if name and key not in defaults]
    settings = defaults | {key: value for key, value in given.items() if key not in unread}  # a null turns a step off
    if name in _STEPS_LEFT_OUT:
        settings[_STEPS_LEFT_OUT[name]] = False
    is_bgr = bool(settings.get("do_flip_channel_order"))
    resample = _BILINEAR if settings["resample"] is None else Resampling(settings["resample"])
    result = replace(usual, resample=int(resample), is_bgr=is_bgr)
    return _with_scaling(_with_geometry(result, settings, name), settings)


def _with_geometry(usual: Preparation, settings: Mapping[str, Any], name: str) -> Preparation:
    crop = _size(settings, "crop_size", True)[1] if settings["do_center_crop"] else None
    if not settings.get("do_resize", True):
        height, width = crop or (None, None)
        return replace(usual, height=height, width=width, resize="none")
    keeps_ratio, size = _size(settings, "size", settings.get("default_to_square", True))
    crop_pct = _crop_pct(settings)
    if name == "Levit" and keeps_ratio:
        size = _sides(int(256 / 224 * side) for side in size)
    if name == "ConvNext":
        if crop and crop != size:
            raise ValueError("a crop_size after ConvNeXt's own crop is not supported")
        crop = size
        keeps_ratio = keeps_ratio and size[0] < _CONVNEXT_STRETCHES_FROM
        crop_pct = crop_pct if keeps_ratio else None
    elif crop_pct:
        keeps_ratio = keeps_ratio or size[0] == size[1]
        crop = crop if name else crop or size
    if crop_pct:
        size = _sides(int(side / crop_pct) for side in size)
    height, width = crop or ((None, None) if keeps_ratio else size)
    return replace(usual, height=height, width=width, resize="cover" if keeps_ratio else "stretch", resize_to=size)


def _with_scaling(usual: Preparation, settings: Mapping[str, Any]) -> Preparation:
    """Folds rescaling and normalization into one mean and std, for pixels from 0 to 1."""
    mean, std = np.zeros(1), np.ones(1)
    if settings.get("do_normalize", True):
        mean, std = _statistics(settings, "image_mean", usual), _statistics(settings, "image_std", usual)
    if settings.get("include_top"):
        std = std * _statistics(settings, "image_std", usual)
    white = 255.0
    if settings.get("do_rescale", True):
        white *= settings.get("rescale_factor", 1 / 255)
        mean = mean + (1 if settings.get("rescale_offset") else 0)
    if not white > 0:
        raise ValueError("rescale_factor must be above 0")
    return replace(usual, mean=(mean / white).tolist(), std=(std / white).tolist())


def _from_timm(given: Mapping[str, Any], file: Path, usual: Preparation) -> Preparation:
    """As timm prepares images for evaluation."""
    TIMM_KEYS.check(given, file)
    mean, std = IMAGENET
    settings = {"input_size": (224, 224), "interpolation": "bicubic", "mean": mean, "std": std, **given}
    height, width = _sides(settings["input_size"][-2:])
    is_squashed = settings.get("crop_mode") == "squash"
    if height != width and not is_squashed:
        raise ValueError("a centre crop to an input_size that is no square is not supported")
    if (resample := Resampling.__members__.get(settings["interpolation"].upper())) is None:
        raise ValueError(f"the interpolation {settings['interpolation']!r} is unknown")
    return replace(
        usual,
        height=height,
        width=width,
        mean=_statistics(settings, "mean", usual).tolist(),
        std=_statistics(settings, "std", usual).tolist(),
        resize="stretch" if is_squashed else "cover",
        resize_to=_sides(int(side / (_crop_pct(settings) or 0.875)) for side in (height, width)),
        resample=int(resample),
        rounds_margin=True,
    )


def _size(settings: Mapping[str, Any], key: str, number_is_square: bool) -> tuple[bool, tuple[int, int]]:
    """Whether the size is that of the shortest edge, and its height and width."""
    size = settings[key]
    if isinstance(size, int):
        return not number_is_square, _sides([size, size])
    if isinstance(size, list):
        return False, _sides(size)
    entries = {name: side for name, side in size.items() if side is not None} if isinstance(size, dict) else {}
    if set(entries) == {"height", "width"}:
        return False, _sides([entries["height"], entries["width"]])
    if set(entries) == {"shortest_edge"} and key == "size":
        return True, _sides([entries["shortest_edge"]] * 2)
    raise ValueError(f"the {key} {size!r:.80} is not supported")


def _crop_pct(settings: Mapping[str, Any]) -> float | None:
    value = settings.get("crop_pct")
    if value is None or (isinstance(value, int | float) and 0 < value < np.inf):
        return value
    raise ValueError(f"crop_pct must be a number above 0, but is {value!r:.80}")


def _sides(given: Any) -> tuple[int, int]:
    sides = list(given)
    if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
        raise ValueError(f"{sides!r:.80} is no height and width")
    return sides[0], sides[1]


def _statistics(settings: Mapping[str, Any], key: str, usual: Preparation) -> Any:
    """A mean or std: one value, or one for each of the model's channels."""
    values = np.ravel(np.array(settings[key], float))
    values = values[:1] if len(set(values)) == 1 else values
    if len(values) not in (1, usual.channels) or not np.isfinite(values).all() or ("std" in key and not values.all()):
        raise ValueError(f"the {key} {settings[key]!r:.80} does not suit a model of {usual.channels} channel(s)")
    return values
