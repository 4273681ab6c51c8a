"""Finds a model's file and the files that belong to it, given a folder or a name on the Hugging Face hub."""

import json
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from claret.errors import ModelError
from claret.runtime.model.files import FilePath
from claret.runtime.model.formats import external_data, hub

MODULES, MODULE_WEIGHTS = "modules.json", "model.safetensors"
# sentence-transformers reads the first of these that a folder has.
TRANSFORMER_SETTINGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
# Patterns for what a tokenizer and the runtimes read beside a model.
COMPANIONS = (
    "config.json", "genai_config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json",
    "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json",
    "additional_chat_templates/*.jinja", "vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model",
    "sentencepiece.bpe.model", "preprocessor_config.json", MODULES, "config_sentence_transformers.json",
    *TRANSFORMER_SETTINGS, "1_Pooling/config.json", "processor_config.json",
)  # fmt: skip

_USUAL_NAMES = "model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx"


def locate(source: FilePath) -> Path:
    """The model's file. A path that is no folder is returned as it is."""
    if uri := hub.uri_of(source):
        return _download(uri)
    path = Path(source)
    return _choose_model(path, models_in(path), os.fspath(source)) if path.is_dir() else path


def encoder_beside(decoder: PurePosixPath | Path) -> str:
    """The file's name, as optimum and transformers.js write it."""
    return re.sub(r"decoder(_with_past)?_model(_merged)?", "encoder_model", decoder.name)


def read_modules(folder: Path) -> list[dict[str, Any]]:
    """The entries of sentence-transformers' modules.json. Each has a type, and a path inside the folder."""
    if not (file := folder / MODULES).is_file():
        return []
    try:
        entries = [entry | {"type": str(entry["type"])} for entry in json.loads(file.read_bytes())]
        paths = [PureWindowsPath(entry["path"]) for entry in entries]  # it knows both kinds of slash
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise ModelError(f"{file} is not a list of modules, each with a type and a path: {error!r}") from error
    if outside := [path for path in paths if path.anchor or os.pardir in path.parts]:
        raise ModelError(f"{file} names {outside[0].as_posix()}, which is outside the model's folder")
    return entries


def transformer_folder(folder: Path) -> Path:
    """The place of the first module. Early releases of sentence-transformers gave it a folder of its own."""
    return next((folder / entry["path"] for entry in read_modules(folder)), folder)


def model_places(folder: Path) -> list[Path]:
    """The folders in which a model's ONNX files and settings may lie."""
    return [place for x in dict.fromkeys((folder, transformer_folder(folder))) for place in (x, x / "onnx")]


def models_in(folder: Path) -> list[Path]:
    return [file for place in model_places(folder) for file in sorted(place.glob("*.onnx")) if file.is_file()]


def module_files(folder: Path) -> list[Path]:
    """The settings and weights that the modules after the transformer may have."""
    places = [folder / entry["path"] for entry in read_modules(folder)[1:]]
    others = [place for place in places if place != transformer_folder(folder)]
    return [place / name for place in others for name in ("config.json", MODULE_WEIGHTS)]


def _choose_model(folder: Path, files: Collection[Path], name: str) -> Path:
    places = model_places(folder)
    usual = [place / file for place in places for file in _USUAL_NAMES]
    if (settings := folder / "genai_config.json").is_file():
        try:
            usual.insert(0, folder / Path(json.loads(settings.read_bytes())["model"]["decoder"]["filename"]).name)
        except (ValueError, LookupError, TypeError) as error:
            raise ModelError(f"{settings} does not name a decoder's file: {error!r}") from error
    if found := next((file for file in usual if file in files or file.is_file()), None):
        return found
    others = [x for x in sorted(files) if x.parent in places and x.match("*.onnx") and not x.match("encoder_*")]
    if len(others) == 1:
        return others[0]
    listed = ", ".join(x.relative_to(folder).as_posix() for x in others)
    advice = f"name one of its files: {listed}" if others else "name its file, or export it to ONNX first"
    raise ModelError(f"{name} has no model.onnx; {advice}")


def _download(uri: str) -> Path:
    """The settings come first, since they name the other files."""
    snapshot = hub.Snapshot(uri, COMPANIONS)
    file = snapshot.path
    if file not in snapshot.files:
        if not any(x.is_relative_to(file) for x in snapshot.files):
            raise ModelError(f"cannot read the model {uri}: there is no such file or folder")
        file = _choose_model(file, snapshot.files, uri)
    models = {file, file.with_name(encoder_beside(file))}
    folders = [folder for folder in file.parents if folder.is_relative_to(snapshot.root)]
    folders += map(transformer_folder, list(folders))
    settings = [x for x in snapshot.files if x.parent in folders and x.name in COMPANIONS]
    snapshot.fetch([*models, *settings, *(x for folder in folders for x in module_files(folder))])
    snapshot.fetch(data for model in models for data in external_data.files_of(model))
    return file
