"""Maps files into memory, and notices when another program overwrites one in place, as cp and scp do.

A mapping then shows the new bytes, and reading past the file's new end kills the process. So whoever is about to read
one calls `check` first, which costs one fstat. A file that is renamed over or deleted stays whole for its readers.
"""

import mmap
import os
import time
import weakref
from typing import NamedTuple, Self

import numpy as np
import xxhash

from claret.errors import ModelError
from claret.geometry import Array

_CLOCK_TICK_NS = 20_000_000  # two writes that are closer than this may get the same time stamp


class _Stamp(NamedTuple):
    size: int
    modified: int
    changed: int  # `cp -p` can bring the old `modified` back, but not this


class MappedFile(mmap.mmap):
    """A whole file, mapped for reading.

    Attributes:
        checksums: By start and end. They tell a touched file from an overwritten one; without any, only its time does.
        identity: Equal for mappings that show the same memory with the same contents.
    """

    def __new__(cls, descriptor: int, name: str) -> Self:
        return super().__new__(cls, descriptor, 0, access=mmap.ACCESS_READ)

    def __init__(self, descriptor: int, name: str) -> None:
        self.name = name
        self.checksums: dict[tuple[int, int], str] = {}
        self._descriptor = os.dup(descriptor)
        self._close_descriptor = weakref.finalize(self, os.close, self._descriptor)
        self._is_overwritten = False
        status = os.fstat(descriptor)
        self._first_stamp = _stamp(status)
        self._verified_stamp = _if_settled(self._first_stamp)
        self.identity = (status.st_dev, status.st_ino, self._first_stamp)

    def check(self) -> None:
        if self._is_overwritten or not self._is_intact():
            self._is_overwritten = True  # for good: something may have been computed from the other bytes
            raise ModelError(
                f"{self.name} was overwritten while it was in use; open it again. "
                "To replace a file that is in use, copy the new one beside it and rename it"
            )

    def close(self) -> None:
        super().close()
        self._close_descriptor()

    def _is_intact(self) -> bool:
        try:
            stamp = _stamp(os.fstat(self._descriptor))
        except OSError:  # a network drive has dropped the file
            return False
        if stamp == self._verified_stamp:
            return True
        if stamp.size != len(self):
            return False
        if not self.checksums:
            return stamp.modified == self._first_stamp.modified
        settled = _if_settled(stamp)
        view = memoryview(self)
        if any(xxhash.xxh3_128_hexdigest(view[start:end]) != key for (start, end), key in self.checksums.items()):
            return False
        self._verified_stamp = settled
        return True


def file_behind(array: object) -> MappedFile | None:
    """The mapped file that an array is a view of, if any."""
    while array is not None and not isinstance(array, MappedFile):
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return array


def check_readable(array: object) -> None:
    if (file := file_behind(array)) is not None:
        file.check()


def release_pages(array: Array) -> None:
    """Take a mapped array out of the process's memory, once it has been read. Reading it again brings it back."""
    if (file := file_behind(array)) is not None and array.nbytes >= mmap.PAGESIZE and hasattr(mmap, "MADV_DONTNEED"):
        base = np.frombuffer(file, np.uint8).ctypes.data
        start, end = (address - base for address in np.lib.array_utils.byte_bounds(array))
        start -= start % mmap.PAGESIZE
        file.madvise(mmap.MADV_DONTNEED, start, end - start)


def _stamp(status: os.stat_result) -> _Stamp:
    return _Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _if_settled(stamp: _Stamp) -> _Stamp | None:
    """The stamp, if any later write is sure to change it."""
    return stamp if abs(time.time_ns() - stamp.modified) > _CLOCK_TICK_NS else None
