"""A published model's folder: its ONNX files or its checkpoint, and the settings beside them."""

import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from claret.errors import InputError, ModelError
from claret.runtime.model import sources
from claret.runtime.model.files import FilePath, make_folder, replacing
from claret.runtime.model.formats.text_files import read_json
from claret.runtime.model.model import Model
from claret.session.core.saved_models import remember_text
from claret.session.tasks.text.replacement import replacing_files

_SETTINGS = "generation_config.json", "genai_config.json", "config.json"
_OTHER_WEIGHTS = "model.safetensors", "model-*.safetensors", "pytorch_model*.bin", "tf_model.h5", "flax_model.msgpack"
_DATA_FILES = "use_external_data_format"


def tokenizer_folder(file: Path) -> Path | None:
    """The folder with the model's tokenizer. optimum and transformers.js put the ONNX files in one below it."""
    above = file.parent, Path(os.path.abspath(file)).parent.parent
    places = (place for folder in above for place in (folder, sources.transformer_folder(folder)))
    return next((place for place in places if (place / "tokenizer.json").is_file()), None)


class Folder:
    """A text model's files.

    Attributes:
        file: The ONNX file or the weights, and `encoder_file` the place of an ONNX file's encoder.
        checkpoint: What a folder without a graph holds.
        root: The folder with the tokenizer and the settings.
        top: The folder that holds all: `root`, unless modules.json lies above that.
    """

    def __init__(self, source: FilePath) -> None:
        self.file = sources.locate(source)
        if not self.file.exists():
            raise ModelError(f"cannot read the model {source}: there is no such file or folder")
        self.checkpoint = sources.read_pretrained(self.file)
        if not (root := self.checkpoint.folder if self.checkpoint else tokenizer_folder(self.file)):
            raise ModelError(
                f"there is no tokenizer.json beside {self.file}; copy it there, with the model's other .json files"
            )
        self.root = root
        self.top = sources.top_folder(root)
        self.encoder_file = self.file.with_name(sources.encoder_beside(self.file))

    def json(self, name: str) -> dict[str, Any]:
        if text := self.embedded_text(name):
            return json.loads(text)  # type: ignore[no-any-return]
        return read_json(self.root / name) if self.has(name) else {}

    def embedded_text(self, name: str) -> str | None:
        """A JSON file that the model's own file stands for. It takes a while to make from a large vocabulary."""
        if not (self.checkpoint and (make := self.checkpoint.embedded.get(name))):
            return None
        return remember_text(lambda: json.dumps(make()), name, self.checkpoint.shards)

    def has(self, name: str) -> bool:
        return (self.root / name).is_file() or bool(self.checkpoint and name in self.checkpoint.embedded)

    def setting(self, *names: str) -> Any:
        """The first of these that a file of settings has; otherwise None."""
        return next((x[name] for name in names for x in self._settings if x.get(name) is not None), None)

    @functools.cached_property
    def _settings(self) -> list[dict[str, Any]]:
        generation, genai, config = map(self.json, _SETTINGS)
        built = genai.get("model", {})
        return [generation, built, built.get("decoder", {}), config, config.get("text_config") or {}]

    def check_target(self, target: FilePath) -> None:
        """Refuse a place where saving would destroy other files, or leave one that could be taken for this model."""
        folder = Path(target)
        if folder.is_file():
            raise InputError(f"cannot write the folder {folder}: it is a file")
        own = [folder / self._inside(file) for file in (self.file, self.encoder_file)]
        places = [place for place in (folder, own[0].parent) if place.exists()]
        if any(place.samefile(x) for place in places for x in (self.top, self.root, self.file.parent)):
            raise InputError(f"{folder} is the model's own folder; write the tuned one elsewhere")
        others = [file for file in sources.models_in(folder) if file not in own]
        others += [file for name in _OTHER_WEIGHTS for file in sources.transformer_folder(folder).glob(name)]
        if others:
            raise InputError(f"{folder} holds another model, {others[0].name}; choose an empty folder")
        settings = sources.companions(folder)
        if settings and not any(file.exists() for file in own) and all(x.name != "tokenizer.json" for x in settings):
            raise InputError(f"{folder} has a {settings[0].name} of its own; choose an empty folder")

    def write(
        self,
        target: FilePath,
        models: Mapping[Path, Model],
        changes: Mapping[str, Mapping[str, Any]] | None = None,
        files: Mapping[Path, bytes] | None = None,
    ) -> None:
        """Write a folder like this one, with these models in place of its files. It replaces an earlier model whole.

        Args:
            changes: New entries for JSON files, by their names. A file that the folder lacks is made.
            files: Other contents for files, by their paths in this folder.
        """
        self.check_target(target)
        contents = {self._inside(path): path.read_bytes() for path in sources.companions(self.top)}
        contents |= self.checkpoint.embedded_files() if self.checkpoint else {}
        contents |= {self._inside(path): data for path, data in (files or {}).items()}
        for name, entries in (changes or {}).items():
            for path in [x for x in (self.root / name, self.top / name) if x.is_file()] or [self.root / name]:
                contents[self._inside(path)] = json_bytes(
                    (read_json(path) if path.is_file() else self.json(name)) | dict(entries)
                )
        earlier = _model_files(Path(target), [Path(target, self._inside(file)) for file in models])
        with replacing_files(target, earlier) as draft:
            with_data = []
            for file, model in models.items():
                path = draft / self._inside(file)
                data = path.with_name(f"{path.name}_data")  # the only name that transformers.js fetches
                _save_model(model, path, data.name)
                with_data += [path.name] if data.exists() else []
            for inside, content in contents.items():
                is_config = inside.name == "config.json"
                make_folder((draft / inside).parent)
                with replacing(draft / inside) as out:
                    out.write(_name_data_files(content, with_data) if is_config else content)

    def _inside(self, file: Path) -> Path:
        return Path(os.path.relpath(file, self.top))


def _model_files(folder: Path, named: list[Path]) -> list[Path]:
    """All files of the model that is saved in a folder. `named` are ONNX files that may lie in an unusual place."""
    from claret.runtime.model.formats import external_data

    models = list(dict.fromkeys(named + sources.models_in(folder)))
    data = [file for model in models for file in external_data.files_of(model)]
    pickles = [file.with_name("pytorch_model.bin") for file in sources.module_files(folder)]
    return [*models, *data, *pickles, *sources.companions(folder)]


def _save_model(model: Model, path: Path, data_name: str) -> None:
    from claret.runtime.model.formats import onnx_file

    make_folder(path.parent)
    if path.suffix.lower() == ".onnx":
        onnx_file.write(path, model.skeleton, model.payloads, data_name)
    else:
        model.save(path)


def _name_data_files(config: bytes, with_data: list[str]) -> bytes:
    """config.json, telling transformers.js which ONNX files now have a data file."""
    if not with_data and _DATA_FILES.encode() not in config:
        return config
    settings = json.loads(config)
    for_js = settings["transformers.js_config"] = settings.get("transformers.js_config") or {}
    for section in (for_js, *(for_js.get("device_config") or {}).values()):
        section.pop(_DATA_FILES, None)
    if with_data:
        for_js[_DATA_FILES] = dict.fromkeys(with_data, 1)
    return json_bytes(settings)


def json_bytes(settings: Mapping[str, Any]) -> bytes:
    return json.dumps(settings, indent=2).encode()
