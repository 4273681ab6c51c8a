"""Tells the splits of a folder of images, such as train/ and val/, from its classes."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from claret.errors import InputError, warn
from claret.runtime.model.formats.text_files import name_key
from claret.session.data.image_files import folders_with_images

_TRAINING = "train", "training"
_VALIDATION = "val", "valid", "validation", "dev", "eval", "evaluation"
_TEST = "test", "testing"


def split_kind(name: str) -> str | None:
    """The split that a name stands for: "train", "validation" or "test"."""
    kinds = {"train": _TRAINING, "validation": _VALIDATION, "test": _TEST}
    return next((kind for kind, names in kinds.items() if name_key(name) in names), None)


def words_in(name: str) -> list[str]:
    """The words and numbers of a file's name, such as trainLabels2 or train_images."""
    return re.findall(r"\d+|[^\W\d_]+", name_key(re.sub("(?<=[a-z])(?=[A-Z])", " ", name)))


def split_in(path: PurePath) -> str | None:
    """The split that the first such word in a relative path stands for."""
    return next(filter(None, map(split_kind, words_in(str(path)))), None)


def find_class_folder(path: Path, kinds: Sequence[str]) -> Path | None:
    """The first of these splits that has classes. A file, or a folder of classes, is all for training."""
    folders = folders_with_images(path) if path.is_dir() else []
    named = [folder for folder in folders if split_kind(folder.name)]
    others = [folder for folder in folders if folder not in named]
    training = _find_split(named, "train")
    classes = _classes_in(training) if training else set()
    if not named or (others and not (classes and len(named) > 1)):  # a train is a vehicle, too
        return path if "train" in kinds else None
    if others:
        raise InputError(
            f"{path} has the splits {_names(named)}, but also images in {_names(others)}, as if all were classes; "
            f"move those away, or name {training} as the data"
        )
    if not training or not classes:
        raise InputError(
            f"{path} holds only {_names(named)}, which look like splits, but no train/ with a sub-folder for each "
            "class; name the folder that has the classes, or rename these if they are classes"
        )
    splits = {kind: _find_split(named, kind) for kind in ("train", "validation", "test")}
    for kind in kinds:
        if split := splits.get(kind):
            if classes & _classes_in(split):
                return split
            warn(f"{split} has no sub-folder for any class of {training}, so it is not used")
    return None


def _find_split(folders: list[Path], kind: str) -> Path | None:
    found = [folder for folder in folders if split_kind(folder.name) == kind]
    if len(found) > 1:
        raise InputError(f"{found[0].parent} has {_names(found)} for one split; keep only one of them there")
    return found[0] if found else None


def _classes_in(split: Path) -> set[str]:
    return {name_key(folder.name) for folder in folders_with_images(split)}


def _names(folders: list[Path]) -> str:
    return ", ".join(f"{folder.name}/" for folder in folders[:6])
