"""Remembers which saved files need which others, so that a write cannot take the weights from under one."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from claret.errors import InputError
from claret.runtime.model.files import FilePath, is_same_file


class Dependency(NamedTuple):
    dependent: Path  # a model, a checkpoint or an adapter
    needed: Path  # its external data or its base


class Place(NamedTuple):
    """Where a tensor's bytes lie."""

    path: str
    offset: int
    size: int


@dataclass(frozen=True)
class Origin:
    """The file that a model came from, and the dependencies among the files that it was read from or saved to."""

    path: Path | None = None
    dependencies: tuple[Dependency, ...] = ()
    folder: Path | None = None  # with its settings; in the hub's cache, `path` follows a link out of it
    places: Mapping[str, Place] = field(default_factory=dict, compare=False, repr=False)  # of payloads that were copied

    @property
    def files(self) -> list[Path]:
        """The model's own, and all that is needed."""
        return list(filter(None, [self.path, *(dependency.needed for dependency in self.dependencies)]))

    def settings_file(self, name: str) -> Path | None:
        """The file beside the model. optimum and transformers.js put the model in onnx/, below its settings."""
        if not (folder := self.folder):
            return None
        places = [folder, folder.parent] if folder.name.lower().startswith("onnx") else [folder]
        return next((place / name for place in places if (place / name).is_file()), None)

    def check_unneeded(self, target: FilePath) -> None:
        """Call it before writing to `target`."""
        for dependent, needed in self.dependencies:
            if is_same_file(target, needed) and dependent.exists():
                raise InputError(
                    f"cannot write {os.fspath(target)}: {dependent} needs the weights in it; choose another name"
                )

    def with_part(self, part: "Origin") -> "Origin":
        """That of this model once it holds another's tensors too, and so depends on that one's files."""
        dependencies = *self.dependencies, *part.dependencies
        return replace(self, dependencies=dependencies, places={**part.places, **self.places})

    def with_file(self, path: FilePath, needed: Iterable[FilePath]) -> "Origin":
        """Notes what a file needs, in place of what it needed before."""
        dependent = Path(path).resolve()
        others = [dependency for dependency in self.dependencies if dependency.dependent != dependent]
        own = [Dependency(dependent, Path(file).resolve()) for file in needed]
        return replace(self, dependencies=(*others, *own))


def origin_at(path: FilePath | None, needed: Iterable[FilePath] = ()) -> Origin:
    """That of a model which has just been read."""
    if path is None:
        return Origin()
    return Origin(Path(path).resolve(), folder=Path(os.path.abspath(path)).parent).with_file(path, needed)
