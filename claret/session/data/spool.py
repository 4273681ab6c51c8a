"""A list that keeps its items in a temporary file, so that a large data set takes little memory."""

import pickle
import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from claret.errors import ClaretError

_Item = TypeVar("_Item")

_BYTES_IN_MEMORY = 2**22


class Spool(Sequence[_Item]):
    """Each item takes 8 bytes of memory. The file has no name, and holds only what this process has pickled."""

    def __init__(self, items: Iterable[_Item] = ()) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        self._lock = threading.Lock()
        for item in items:
            self.append(item)

    def append(self, item: _Item) -> None:
        contents = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        end = self._offsets[-1] + len(contents)
        try:
            with self._lock:
                self._file.seek(self._offsets[-1])
                while contents:  # a write may be short just before the disk is full
                    contents = contents[self._file.write(contents) :]
                self._offsets.append(end)
        except OSError as error:
            raise ClaretError(
                f"cannot keep the data in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR to a folder with room"
            ) from error

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(at := range(len(self))[index], range):
            return [self[x] for x in at]
        with self._lock:
            self._file.seek(self._offsets[at])
            contents = self._file.read(self._offsets[at + 1] - self._offsets[at])
        return pickle.loads(contents)
