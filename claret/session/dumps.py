"""Writes the tensors of a model's nodes to files."""

import hashlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from claret.errors import InputError
from claret.runtime.model.files import FilePath, replacing
from claret.runtime.model.model import Model
from claret.session.observing import NodeEvent, Observer, chosen_nodes

_LONGEST_NAME = 120


@dataclass(frozen=True)
class Dump:
    """`nodes` holds node names or op types; by default all. Each run or step gets a numbered folder under `path`."""

    path: FilePath
    nodes: Sequence[str] | None = None
    inputs: bool = True
    outputs: bool = True

    @staticmethod
    def from_json(path: FilePath) -> "Dump":
        """From a file with MindSpore's `common_dump_settings`."""
        try:
            settings = json.loads(Path(path).read_bytes())["common_dump_settings"]
            mode, directions, folder = (
                settings.get("dump_mode", 0),
                settings.get("input_output", 0),
                Path(settings["path"]),
            )
            nodes = [str(name) for name in settings["kernels"]] if mode == 1 else None
        except OSError as error:
            raise InputError(f"cannot read the dump settings {path}: {error.strerror}") from error
        except KeyError as error:
            raise InputError(f"the dump settings {path} lack {error}") from error
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"the dump settings {path} are not the JSON that they should be: {error}") from error
        if mode not in (0, 1) or directions not in (0, 1, 2):
            raise InputError(
                f"{path} must have a dump_mode of 0 or 1 and an input_output of 0 to 2, not {mode!r} and {directions!r}"
            )
        network = settings.get("net_name")
        return Dump(folder / file_name(str(network)) if network else folder, nodes, directions != 2, directions != 1)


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
        self._numbers, self._folder, self._calls = itertools.count(), Path(), Counter[str]()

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
