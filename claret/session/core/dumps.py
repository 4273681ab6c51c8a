"""Writes the tensors of a model's nodes to files."""

import hashlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from claret.errors import InputError, suggest, warn
from claret.runtime.model.files import FilePath, replacing
from claret.runtime.model.formats.text_files import read_text
from claret.runtime.model.model import Model
from claret.session.core.observing import NodeEvent, Observer, chosen_nodes

_LONGEST_NAME = 120
_SECTION = "common_dump_settings"
_KEYS = {"dump_mode", "path", "net_name", "input_output", "kernels"}
_NO_EFFECT = {"support_device", "statistic_category", "overflow_number", "stat_calc_mode", "sample_num", "trans_flag"}
# MindSpore's other keys, each with the value that asks for what claret does.
_FIXED = {
    "enable": True, "iteration": "all", "initial_iteration": 0, "saved_data": "tensor", "file_format": "npy",
    "op_debug_mode": 0, "sample_mode": 0, "save_kernel_args": False,
}  # fmt: skip


@dataclass(frozen=True)
class Dump:
    """Has a session write its nodes' tensors as .npy files.

    Args:
        path: Each run or step gets a numbered folder under it.
        nodes: Names or op types. By default all.
        inputs: Whether to write the nodes' inputs.
        outputs: Whether to write their outputs.

    Example:
        >>> session = claret.Session("model.onnx", dump=claret.Dump("dumps", nodes=["Relu"]))
    """

    path: FilePath
    nodes: Sequence[str] | None = None
    inputs: bool = True
    outputs: bool = True

    @staticmethod
    def from_json(path: FilePath) -> "Dump":
        """From a file with MindSpore's `common_dump_settings`."""
        settings = _Settings(path)
        mode = settings.choice("dump_mode", (0, 1))
        directions = settings.choice("input_output", (0, 1, 2))
        folder = Path(settings.text("path"))
        network = str(settings.values.get("net_name") or "").strip()
        nodes = settings.names("kernels") if mode == 1 else None
        return Dump(folder / file_name(network) if network else folder, nodes, directions != 2, directions != 1)


class _Settings:
    """The `common_dump_settings` of a JSON file. Keys may be in any letter case."""

    def __init__(self, path: FilePath) -> None:
        self._path = path
        self._text = read_text(path)
        try:
            document = json.loads(self._text, object_pairs_hook=self._by_key)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}: line {error.lineno}, column {error.colno} is not JSON: {error.msg}") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not JSON that claret reads: {error}") from error
        self.values: dict[str, Any] = document if isinstance(document, dict) else {}
        if not isinstance(section := self._require(_SECTION), dict):
            raise self._problem(_SECTION, f"must be an object, but is {section!r}")
        further = self.values.get("e2e_dump_settings")
        self.values = section
        for key, value in (section | (further if isinstance(further, dict) else {})).items():
            if key in _FIXED and value != _FIXED[key]:
                warn(str(self._problem(key, f"is ignored; claret always dumps as with {json.dumps(_FIXED[key])}")))
            elif key not in {*_KEYS, *_NO_EFFECT, *_FIXED}:
                warn(str(self._problem(key, f"is unknown, and so ignored; {suggest(key, sorted(_KEYS))}")))

    def choice(self, key: str, choices: tuple[int, ...]) -> int:
        value = self.values.get(key, 0)
        for choice in choices:
            if value == choice or str(value).strip() == str(choice):
                return choice
        raise self._problem(key, f"must be {' or '.join(map(str, choices))}, but is {value!r}")

    def text(self, key: str) -> str:
        if not isinstance(value := self._require(key), str) or "\0" in value:
            raise self._problem(key, f"must be text, but is {value!r}")
        return value

    def names(self, key: str) -> list[str]:
        if not isinstance(value := self._require(key), list | str):
            raise self._problem(key, f"must be a list of names, but is {value!r}")
        return [value] if isinstance(value, str) else list(map(str, value))

    def _require(self, key: str) -> Any:
        if key not in self.values:
            raise InputError(f"the dump settings {self._path} lack {key!r}")
        return self.values[key]

    def _by_key(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in ((key.strip().lower(), value) for key, value in pairs):
            if values.setdefault(key, value) != value and key in _KEYS:
                warn(str(self._problem(key, "is given twice; the last value counts")))
            values[key] = value
        return values

    def _problem(self, key: str, text: str) -> InputError:
        places = [found.start() for found in re.finditer(rf'(?i)"\s*{re.escape(key)}\s*"\s*:', self._text)]
        line = 1 + self._text.count("\n", 0, max(places, default=0))
        return InputError(f"{self._path}: line {line}: {key!r} {text}")


def file_name(text: str) -> str:
    """Safe on any system, and different for different texts."""
    plain = re.sub(r"[^A-Za-z0-9_.-]|^\.", "_", text)[:_LONGEST_NAME]
    return (
        plain
        if plain == text
        else f"{plain}-{hashlib.blake2b(text.encode(errors='replace'), digest_size=4).hexdigest()}"
    )


class Dumper:
    def __init__(self, dump: Dump | FilePath, model: Model) -> None:
        self._dump = dump if isinstance(dump, Dump) else Dump.from_json(dump)
        self.observer = Observer(None, self._write, chosen_nodes(self._dump.nodes, model), self._dump.inputs)
        self._numbers = itertools.count()
        self._folder = Path()
        self._calls = Counter[str]()

    def start_run(self) -> None:
        self._calls.clear()

    def _write(self, event: NodeEvent) -> None:
        if not self._calls:
            self._folder = self._new_folder()
        self._calls[event.node] += 1
        stem = file_name(event.node) + (
            f".{self._calls[event.node]}" if self._calls[event.node] > 1 else ""
        )  # in a loop
        for direction, arrays in ("input", event.inputs), ("output", event.outputs * self._dump.outputs):
            for index, array in enumerate(arrays):
                if array is not None and not array.dtype.hasobject:
                    shape = "x".join(map(str, array.shape)) or "scalar"
                    with replacing(
                        self._folder / f"{stem}_{direction}_{index}_shape_{shape}_{array.dtype}.npy"
                    ) as file:
                        np.save(file, array if array.dtype.isbuiltin == 1 else array.astype(np.float32))

    def _new_folder(self) -> Path:
        """Never one that an earlier session has filled."""
        try:
            Path(self._dump.path).mkdir(parents=True, exist_ok=True)
            while True:
                try:
                    (folder := Path(self._dump.path, str(next(self._numbers)))).mkdir()
                except FileExistsError:
                    continue
                return folder
        except OSError as error:
            raise InputError(f"cannot write dumps to {self._dump.path}: {error.strerror}") from error
