"""A published model's folder: its ONNX files, and the settings beside them."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from claret.errors import InputError, ModelError
from claret.runtime.model import sources
from claret.runtime.model.files import FilePath, make_folder, replacing
from claret.runtime.model.model import Model
from claret.session.core.text_files import read_json

_SETTINGS = "generation_config.json", "genai_config.json", "config.json"


def tokenizer_folder(file: Path) -> Path | None:
    """optimum and transformers.js put the ONNX files in a folder of their own."""
    return next((x for x in (file.parent, file.absolute().parent.parent) if (x / "tokenizer.json").is_file()), None)


class Folder:
    def __init__(self, source: FilePath) -> None:
        self.file = sources.locate(source)
        if not self.file.exists():
            raise ModelError(f"cannot read the model {source}: there is no such file or folder")
        if not (root := tokenizer_folder(self.file)):
            raise ModelError(
                f"there is no tokenizer.json beside {self.file}; copy it there, with the model's other .json files"
            )
        self.root, self.encoder_file = root, self.file.with_name(sources.encoder_beside(self.file))

    def json(self, name: str) -> dict[str, Any]:
        return read_json(self.root / name) if (self.root / name).is_file() else {}

    def setting(self, *names: str) -> Any:
        """The first of these that a file of settings has; otherwise None."""
        return next((x[name] for name in names for x in self._settings if x.get(name) is not None), None)

    @functools.cached_property
    def _settings(self) -> list[dict[str, Any]]:
        generation, genai, config = map(self.json, _SETTINGS)
        built = genai.get("model", {})
        return [generation, built, built.get("decoder", {}), config, config.get("text_config") or {}]

    def check_target(self, target: FilePath) -> None:
        """Another model's file there could be taken for this one."""
        folder, own = Path(target), {self._inside(x) for x in (self.file, self.encoder_file)}
        if folder.is_file():
            raise InputError(f"cannot write the folder {folder}: it is a file")
        if folder.exists() and folder.samefile(self.root):
            raise InputError(f"{folder} is the model's own folder; write the tuned one elsewhere")
        if others := [
            x for x in (*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")) if x.relative_to(folder) not in own
        ]:
            raise InputError(f"{folder} holds another model, {others[0].name}; choose an empty folder")

    def write(
        self, target: FilePath, models: Mapping[Path, Model], changes: Mapping[str, Mapping[str, Any]] | None = None
    ) -> None:
        """A folder like this one, with these models in place of its files.

        `changes` gives new entries for JSON files, by their names. A file that the folder lacks is made.
        """
        self.check_target(target)
        for file, model in models.items():
            make_folder((path := Path(target, self._inside(file))).parent)
            model.save(path)
        contents = {name: path.read_bytes() for name in sources.COMPANIONS if (path := self.root / name).is_file()}
        for name, entries in (changes or {}).items():
            contents[name] = json.dumps(self.json(name) | dict(entries), indent=2).encode()
        for name, data in contents.items():
            make_folder(Path(target, name).parent)
            with replacing(Path(target, name)) as out:
                out.write(data)

    def _inside(self, file: Path) -> Path:
        return file.absolute().relative_to(self.root.absolute())
