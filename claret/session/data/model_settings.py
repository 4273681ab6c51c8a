"""What a model states about its data: in its own metadata, or in the JSON files that were published with it."""

import json
from pathlib import Path
from typing import Any

from claret.errors import ModelError
from claret.runtime.model.formats.text_files import read_json, read_text
from claret.runtime.model.model import Model


def recorded_names(model: Model, key: str) -> list[str] | None:
    """The classes or columns in the model's metadata; None if it has no such entry."""
    try:
        names = json.loads(model.metadata.get(key, "null"))
    except ValueError as error:
        raise ModelError(f"the model's metadata {key!r} is damaged: {error}") from error
    if names is not None and not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ModelError(f"the model's metadata {key!r} is damaged: it must be a list of names")
    return names


def settings_file(model: Model, name: str) -> Path | None:
    return model.extras.origin.settings_file(name)


def find_setting(model: Model, name: str, key: str) -> tuple[Any, Path] | None:
    """A key's value, with its file. A file without the key is not parsed: config.json may be any program's."""
    file = settings_file(model, name)
    if not file or f'"{key}"' not in read_text(file):
        return None
    value = read_json(file).get(key)
    return None if value is None else (value, file)
