"""The inputs of the commands that need no labels."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from claret.errors import InputError
from claret.geometry import Shape
from claret.runtime.model.model import Model
from claret.session.core.samples import sample_inputs
from claret.session.data.loading import Reading, read_dataset

_SAMPLE_IMAGES = 8


def read_or_make_inputs(
    path: Path | None, shapes: Sequence[str] | None, model: Model, encoding: str | None = None
) -> dict[str, Any]:
    """From --input, or else made up to fit the --shape options."""
    if path is None:
        return sample_inputs(model, dict(map(_parse_shape, shapes or ())))
    if shapes:
        raise InputError("give --input or --shape, not both")
    data = read_dataset(path, model, Reading(encoding=encoding), labelled=False)
    return data.inputs_at(np.arange(min(len(data), _SAMPLE_IMAGES)) if data.names else slice(None))


def _parse_shape(option: str) -> tuple[str, Shape]:
    if not (found := re.fullmatch(r"(.+)=(\d+(?:[,xX]\d+)*)", option)):
        raise InputError(f"--shape must be like image=1,3,224,224 or, for a named axis, batch=8, but is {option!r}")
    return found[1], tuple(map(int, re.split("[,xX]", found[2])))
