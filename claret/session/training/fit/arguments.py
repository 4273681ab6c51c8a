"""Reads and checks the training and validation data that `fit` is given."""

from collections.abc import Mapping
from typing import Any

from claret.errors import InputError
from claret.session.training.fit.batches import CLASSES, COLUMNS, Samples


def adapt_to_model(data: Any, metadata: Mapping[str, str]) -> Any:
    return data.for_model(metadata) if isinstance(data, Samples) else data


def common_metadata(data: Any, validation: Any) -> Mapping[str, str]:
    mine, theirs = (x.model_metadata() if isinstance(x, Samples) else {} for x in (data, validation))
    for key in CLASSES, COLUMNS:
        if key in mine and key in theirs and mine[key] != theirs[key]:
            what = key.removeprefix("claret.")
            raise InputError(f"the validation data has the {what} {theirs[key]}, but the training data has {mine[key]}")
    return mine


def split_validation(validation: Any) -> tuple[Any, Any]:
    """A list may be a pair or two batches. Only in the first is the second item labels."""
    is_pair = isinstance(validation, tuple | list) and len(validation) == 2 and not isinstance(validation[0], tuple)
    if is_pair and not (isinstance(validation[0], Mapping) and "labels" in validation[0]):
        return validation[0], validation[1]
    if hasattr(validation, "__array__"):
        raise InputError("validation must be a pair (inputs, labels) or an iterable of batches, but is one array")
    return validation, None
