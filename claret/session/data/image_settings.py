"""Chooses how images are prepared: by the options, the model's metadata, its folder's settings, or its graph."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from claret.errors import InputError, ModelError, warn
from claret.runtime.model.model import Model
from claret.session.data.image_input import find_layout, find_white
from claret.session.data.image_processors import IMAGENET, read_processor, to_processor
from claret.session.data.images import Preparation
from claret.session.data.model_settings import settings_file
from claret.session.training.fit.batches import IMAGE, MASKS

_USUAL_SIZE = 224
_LEAST_UNIT_STD = 1 / 30  # with a smaller one, the pixels that the model gets are still on a scale of 255


def choose_preparation(
    model: Model, size: int | None, mean: Sequence[float] | None, std: Sequence[float] | None
) -> Preparation:
    """An option counts first. With all three, the folder's settings are not read."""
    stated = _recorded_preparation(model) or _first_preparation(model, reads_folder=not (size and mean and std))
    result = stated.with_size(size, size) if size else stated
    result = replace(result, mean=mean or result.mean, std=std or result.std)
    if not {len(result.mean), len(result.std)} <= {1, result.channels} or not all(result.std):
        raise InputError(f"--mean and --std need one value or {result.channels}, and --std cannot be 0")
    return result


def choose_whole_preparation(
    model: Model, size: int | None, mean: Sequence[float] | None, std: Sequence[float] | None
) -> Preparation:
    """For masks: as `choose_preparation`, but nothing is cropped, and an image keeps its size unless one is stated."""
    result = choose_preparation(model, size, mean, std)
    sides = dict(zip(result.layout, model.inputs[0].shape or (), strict=False))
    is_stated = size or IMAGE in model.metadata or any(isinstance(sides.get(axis), int) for axis in "HW")
    if not is_stated and result.resize == "stretch" and not result.resize_to:
        return replace(result, height=None, width=None, resize="none")
    return replace(result, resize="stretch", resize_to=None) if result.height else result


def processor_for(model: Model) -> dict[str, Any] | None:
    """preprocessor_config.json for the images that the model was trained on; None if its folder's file says that."""
    if not (trained := _recorded_preparation(model)):
        return None
    if MASKS in model.metadata:  # only this processor takes masks, and makes them from logits
        return to_processor(trained) | {"image_processor_type": "SegformerImageProcessor", "do_center_crop": False}
    with contextlib.suppress(ModelError):  # the options stood in for a file that cannot be read
        stated = _first_preparation(model, reads_folder=True)
        is_same = json.dumps(asdict(stated)) == json.dumps(asdict(trained))
        if is_same and settings_file(model, "preprocessor_config.json"):
            return None
    return to_processor(trained)


def published_preparation(model: Model) -> dict[str, str]:
    """The metadata that keeps its folder's image settings with a model that is written elsewhere."""
    if IMAGE in model.metadata or [len(spec.shape or ()) for spec in model.inputs] != [4]:
        return {}
    try:
        stated = _first_preparation(model, reads_folder=True)
    except InputError:  # it takes no images
        return {}
    except ModelError as error:
        warn(f"the new file will not record how its images are prepared: {error}")
        return {}
    return {} if stated == _first_preparation(model, reads_folder=False) else {IMAGE: json.dumps(asdict(stated))}


def _recorded_preparation(model: Model) -> Preparation | None:
    try:
        entries = json.loads(model.metadata.get(IMAGE, "null"))
        return Preparation(**entries) if entries else None
    except (ValueError, TypeError) as error:
        raise ModelError(f"the model's metadata {IMAGE!r} is damaged: {error}") from error


def _first_preparation(model: Model, reads_folder: bool) -> Preparation:
    """The preparation for a model that records none. Its input's fixed sides count before its folder's."""
    layout, channels = find_layout(model)
    sides = {axis: n for axis, n in zip(layout, model.inputs[0].shape or (), strict=False) if isinstance(n, int)}
    mean, std = IMAGENET if channels == 3 else ((0,), (1,))
    result = Preparation(sides.get("H", _USUAL_SIZE), sides.get("W", _USUAL_SIZE), channels, layout, mean, std)
    if reads_folder:
        result = read_processor(model, result)
    if "H" in sides or "W" in sides:
        fallback = sides.get("H") or sides["W"]
        result = result.with_size(sides.get("H", result.height or fallback), sides.get("W", result.width or fallback))
    white = find_white(model)
    if white and max(result.std) > _LEAST_UNIT_STD:
        result = replace(result, mean=(0,), std=(1 / white,))
    return result
