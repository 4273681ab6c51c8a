"""Keeps the outputs of a long run's batches, so that one that is stopped can go on."""

import base64
import io
import json
import math
import time
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from claret.geometry import Array
from claret.session.core.arrays import Outputs
from claret.session.data.spool import Spool
from claret.session.tasks.partial_answers import CHECKSUM, PartialFile

_SECONDS_WORTH_KEEPING = 10  # so that a short run leaves no file

Run = Callable[[Mapping[str, Array]], Outputs]


class PartialBatches(PartialFile):
    """Each line has a hash of a batch's inputs, and its outputs. So a batch that has changed runs again."""

    def __init__(self, path: Path | None = None, resumes: bool = False, most_bytes: float = math.inf) -> None:
        """A batch whose outputs have more than `most_bytes` is not kept."""
        super().__init__(path, resumes)
        self._most_bytes = most_bytes
        self._places: dict[str, int] = {}
        self._earlier = Spool[Outputs]()
        self._began = time.monotonic()

    def open(self) -> None:
        """Read what an earlier run has left, once."""
        if self.path and not self.is_used:
            self.read(self._restore)
            self._began = time.monotonic()

    def run(self, run: Run, inputs: Mapping[str, Array]) -> Outputs:
        """The outputs that an earlier run has left for these inputs, or else those of `run`."""
        if not self.path:
            return run(inputs)
        self.open()
        if self._places and (at := self._places.get(_hash_inputs(inputs))) is not None:
            return dict(self._earlier[at])
        outputs = run(inputs)
        is_due = time.monotonic() - self._began >= _SECONDS_WORTH_KEEPING and all(map(_is_plain, outputs.values()))
        if is_due and sum(x.nbytes for x in outputs.values()) <= self._most_bytes:
            np.savez(packed := io.BytesIO(), *outputs.values())
            text = base64.b64encode(packed.getbuffer()).decode()
            self.append([json.dumps({CHECKSUM: _hash_inputs(inputs), "names": list(outputs), "arrays": text})])
        return outputs

    def _restore(self, record: Any) -> None:
        try:
            arrays = np.load(io.BytesIO(base64.b64decode(record["arrays"])))
            self._earlier.append({name: arrays[f"arr_{at}"] for at, name in enumerate(record["names"])})
        except (zipfile.BadZipFile, EOFError) as error:
            raise ValueError from error
        self._places[record[CHECKSUM]] = len(self._earlier) - 1


def _is_plain(value: Any) -> bool:
    """Whether an .npz holds it as it is, with no pickle."""
    return isinstance(value, np.ndarray) and value.dtype.isbuiltin == 1 and not value.dtype.hasobject


def _hash_inputs(inputs: Mapping[str, Array]) -> str:
    digest = xxhash.xxh3_128()
    for name, x in inputs.items():
        digest.update(repr((name, x.dtype, x.shape)).encode())
        digest.update(ascii(x.tolist()).encode() if x.dtype.hasobject else x.tobytes())
    return digest.hexdigest()
