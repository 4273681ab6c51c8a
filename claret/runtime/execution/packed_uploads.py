"""Sends a run's small inputs and tables to the device in one transfer. Kernels get them as sub-buffers."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from claret.geometry import ceil_div
from claret.runtime.execution.scratch import HEADROOM
from claret.runtime.opencl.allocator import Buffer
from claret.runtime.opencl.devices import handle_of
from claret.runtime.opencl.runtime import Runtime


class PackedUploads:
    def __init__(self, runtime: Runtime) -> None:
        self.parts: dict[int, Buffer] = {}  # by the plan's numbers
        self._runtime = runtime
        self._alignment = handle_of(runtime.device).mem_base_addr_align // 8
        self._whole: Buffer | None = None
        self._host = np.empty(0, np.uint8)
        self._starts: dict[int, int] = {}
        self._on_device: dict[int, Any] = {}

    def reserve(self, sizes: Mapping[int, int]) -> bool:
        """Make room for so many bytes of each. If that gives True, all parts are new and hold nothing."""
        if self._whole and all(nbytes <= self.parts[at].nbytes for at, nbytes in sizes.items()):
            return False
        step = self._alignment
        rooms = [step * ceil_div(int(nbytes * HEADROOM) or 1, step) for nbytes in sizes.values()]
        *starts, total = itertools.accumulate(rooms, initial=0)
        self.release()
        whole = self._runtime.allocator.allocate(total)
        self._host = np.zeros(total, np.uint8)
        self._starts = dict(zip(sizes, starts, strict=True))
        for at, start, room in zip(sizes, starts, rooms, strict=True):
            self.parts[at] = Buffer(whole.handle.get_sub_region(start, room), room)
        self._whole = whole
        return True

    def write(self, at: int, value: Any) -> None:
        """The value stays in its part until another is written."""
        if isinstance(value, np.ndarray):
            np.ndarray(value.shape, value.dtype, self._host, self._starts[at])[...] = value
        else:
            self._on_device[at] = value

    def send(self) -> None:
        assert self._whole
        self._runtime.write(self._whole, self._host)
        while self._on_device:
            at, value = self._on_device.popitem()
            self._runtime.write(self.parts[at], value)

    def release(self) -> None:
        self.parts.clear()
        self._on_device.clear()
        if self._whole:
            self._runtime.allocator.free(self._whole)
            self._whole = None
