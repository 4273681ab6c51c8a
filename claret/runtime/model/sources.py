"""Finds a model's file and the files that belong to it, given a folder or a name on the Hugging Face hub."""

import json
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from claret.errors import ModelError
from claret.runtime.model.files import FilePath
from claret.runtime.model.formats import hub, pretrained
from claret.runtime.model.formats.gguf import container as gguf_container
from claret.runtime.model.formats.gguf.container import has_gguf_suffix
from claret.runtime.model.formats.pretrained import Pretrained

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
    *TRANSFORMER_SETTINGS, "1_Pooling/config.json", "processor_config.json", "claret_masks.json", "normalizer.json",
)  # fmt: skip

_USUAL_NAMES = "model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx"
_PICKLES = "pytorch_model*.bin", "*.pt", "*.pth", "*.ckpt"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.onnx)(?<!\.claret)(?<!\.ms)(?<!\.gguf)(?<!\.safetensors)")


def locate(source: FilePath, prefers_onnx: bool = False) -> Path:
    """The model's file. A path that is no folder is returned as it is.

    A folder's ONNX file counts before its safetensors; on the hub, only with `prefers_onnx`.
    """
    if uri := hub.uri_of(source):
        return _download(uri, prefers_onnx)
    path = Path(source)
    if _HUB_NAME.fullmatch(name := path.as_posix()) and not os.path.lexists(path):
        raise ModelError(
            f"cannot read the model {name}: there is no such file or folder. For the Hugging Face hub, write hf://{name}"
        )
    return _choose_model(path, [*models_in(path), *path.glob("*")], os.fspath(source)) if path.is_dir() else path


def read_pretrained(path: Path) -> Pretrained | None:
    """The checkpoint that a located file stands for; None for a format that has a graph."""
    if gguf_container.is_gguf(path):
        from claret.runtime.model.formats.gguf import model_file

        return model_file.read(path)
    return pretrained.read_folder(path) if pretrained.is_weights(path) else None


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


def top_folder(root: Path) -> Path:
    """The folder with modules.json. The tokenizer may lie below it: with the transformer, or as a copy in onnx/."""
    root = Path(os.path.abspath(root))
    listing = (folder for folder in (root, *root.parents[:3]) if (folder / MODULES).is_file())
    return next((folder for folder in listing if root in model_places(folder)), root)


def companions(folder: Path) -> list[Path]:
    """All of a model's files but its network's graph and weights."""
    found = [file for place in model_places(folder) for pattern in COMPANIONS for file in place.glob(pattern)]
    return [file for file in dict.fromkeys(found + module_files(folder)) if file.is_file()]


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
    if others:
        listed = ", ".join(x.relative_to(folder).as_posix() for x in others)
        raise ModelError(f"{name} has no model.onnx; name one of its files: {listed}")
    if weights := pretrained.weights_in(transformer_folder(folder), files):
        return weights
    if file := _choose_gguf(folder, files, name):
        return file
    raise ModelError(f"{name} has no model.onnx, and {_explain_absence([x for x in files if x.parent == folder])}")


def _choose_gguf(folder: Path, files: Collection[Path], name: str) -> Path | None:
    """A repository mostly has one for each type of weights. An mmproj file holds only an encoder of images."""
    found = (x for x in files if x.is_relative_to(folder) and has_gguf_suffix(x) and "mmproj" not in x.name)
    firsts = sorted({gguf_container.shards_of(file)[0] for file in found})
    if len(firsts) > 1:
        listed = ", ".join(x.relative_to(folder).as_posix() for x in firsts)
        raise ModelError(f"{name} has several GGUF files; name one of them: {listed}")
    return firsts[0] if firsts else None


def _explain_absence(files: Collection[Path]) -> str:
    names = [file.name for file in files]
    if "adapter_config.json" in names:
        return "is an adapter; pass its base as the model, and this as the adapter"
    if pretrained.WEIGHTS in names or pretrained.INDEX in names:
        return f"no {pretrained.CONFIG} beside its weights"
    if any(file.match("model-*.safetensors") for file in files):
        return f"no {pretrained.INDEX} beside its shards"
    if pickles := [file.name for file in files if any(map(file.match, _PICKLES))]:
        return (
            f"no {pretrained.WEIGHTS}. claret does not open {pickles[0]}, since a pickle can run code; "
            "save the model again with transformers' save_pretrained, or export it to ONNX"
        )
    return f"no {pretrained.WEIGHTS}; name its file, or export it to ONNX first"


def _choose_on_hub(folder: Path, files: Collection[Path], uri: str, prefers_onnx: bool) -> Path:
    """A checkpoint that claret cannot build is refused before its weights are fetched, unless there is ONNX too."""
    if not prefers_onnx and (weights := pretrained.weights_in(transformer_folder(folder), files)):
        try:
            pretrained.architectures().find_class(pretrained.read_config(weights.parent), uri)
        except ModelError:
            if not any(x.suffix == ".onnx" and x.parent in model_places(folder) for x in files):
                raise
        else:
            return weights
    return _choose_model(folder, files, uri)


def _download(uri: str, prefers_onnx: bool) -> Path:
    """The settings come first, since they name the other files."""
    snapshot = hub.Snapshot(uri, COMPANIONS)
    file = snapshot.path
    if file not in snapshot.files:
        if not any(x.is_relative_to(file) for x in snapshot.files):
            raise ModelError(f"cannot read the model {uri}: there is no such file or folder")
        snapshot.fetch([transformer_folder(file) / pretrained.CONFIG])
        file = _choose_on_hub(file, snapshot.files, uri, prefers_onnx)
    if has_gguf_suffix(file):
        snapshot.fetch(gguf_container.shards_of(file))
        return file
    models = {file, file.with_name(encoder_beside(file))}
    folders = [folder for folder in file.parents if folder.is_relative_to(snapshot.root)]
    folders += map(transformer_folder, list(folders))
    settings = [x for x in snapshot.files if x.parent in folders and x.name in COMPANIONS]
    snapshot.fetch([*models, *settings, *(x for folder in folders for x in module_files(folder))])
    if pretrained.is_weights(file):
        snapshot.fetch(pretrained.shards_of(file))
    else:
        from claret.runtime.model.formats import external_data

        snapshot.fetch(data for model in models for data in external_data.files_of(model))
    return file
