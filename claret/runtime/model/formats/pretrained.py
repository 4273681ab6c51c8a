"""A checkpoint as its makers publish it: settings and named tensors, but no graph. This reads transformers' folders."""

import importlib
import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from claret.errors import InputError, ModelError
from claret.geometry import Array
from claret.runtime.model.formats import safetensors_file
from claret.runtime.model.formats.text_files import read_json

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
METADATA = "claret.pretrained"  # in a model's metadata: the config.json that it was built from


@dataclass(frozen=True)
class Pretrained:
    """What a family of networks needs to build a Model, in transformers' terms whatever the format.

    Attributes:
        config: The entries of config.json.
        tensors: By transformers' names. The mapping may be lazy, and its arrays are not copied.
        path: The file that stands for the whole: the weights, or the index of their shards.
        folder: Has config.json, and the tokenizer's and the image processor's files.
        shards: The files that the tensors lie in.
        embedded: For a format that is one file, which is then its `folder` too: what makes each of those JSON files.
        file_name: What the format itself calls a tensor, if that differs.
    """

    config: Mapping[str, Any]
    tensors: Mapping[str, Array]
    path: Path
    folder: Path
    shards: Sequence[Path] = ()
    embedded: Mapping[str, Callable[[], dict[str, Any]]] = field(default_factory=dict)
    file_name: Callable[[str], str | None] = lambda _: None

    def embedded_files(self) -> dict[Path, bytes]:
        """The contents of the `embedded` files, by their names."""
        return {Path(name): json.dumps(make(), indent=2).encode() for name, make in self.embedded.items()}

    def describe(self, name: str) -> str:
        """A weight's name for a message."""
        return f"{name!r} ({own})" if (own := self.file_name(name)) else repr(name)


def architectures(module: str = "loading") -> Any:
    """The module that builds networks from checkpoints. They are written in `nn`, a floor up, so it is bound late."""
    return importlib.import_module(f"claret.session.architectures.{module}")


def weights_in(folder: Path, files: Collection[Path] = ()) -> Path | None:
    """The weights or their index, if the folder is a checkpoint. `files` count as present."""

    def is_present(name: str) -> bool:
        return folder / name in files or (folder / name).is_file()

    return next((folder / name for name in (WEIGHTS, INDEX) if is_present(name) and is_present(CONFIG)), None)


def is_weights(path: Path) -> bool:
    return path.name in (WEIGHTS, INDEX) and path.with_name(CONFIG).is_file()


def read_config(folder: Path) -> dict[str, Any]:
    return _read_json(folder / CONFIG)


def read_folder(path: Path) -> Pretrained:
    """`path` is the weights or their index."""
    config = read_config(path.parent)
    tensors: dict[str, Array] = {}
    for shard, listed in (shards := shards_of(path)).items():
        if path.name == INDEX and not shard.is_file():
            raise ModelError(f"{path} lists the shard {shard.name}, which is missing")
        found = safetensors_file.map_tensors(shard)
        if missing := [name for name in listed if name not in found]:
            raise ModelError(f"{shard} lacks the weight {missing[0]!r}, which {INDEX} puts there")
        if twice := [name for name in found if name in tensors]:
            raise ModelError(f"the weight {twice[0]!r} is in {shard}, and in another shard too")
        tensors |= found
    return Pretrained(config, tensors, path, Path(os.path.abspath(path.parent)), list(shards))


def shards_of(path: Path) -> dict[Path, list[str]]:
    """The files of weights, each with the names that the index gives it."""
    if path.name != INDEX:
        return {path: []}
    places = _read_json(path).get("weight_map")
    if not places or not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise ModelError(f"{path} must have a weight_map, which gives each weight's file")
    shards: dict[Path, list[str]] = {}
    for name, file in places.items():
        if PureWindowsPath(file).anchor or os.pardir in PureWindowsPath(file).parts:  # it knows both kinds of slash
            raise ModelError(f"{path} names {file}, which is outside the model's folder")
        shards.setdefault(path.parent / file, []).append(name)
    return shards


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return read_json(path)
    except InputError as error:
        raise ModelError(str(error)) from error
