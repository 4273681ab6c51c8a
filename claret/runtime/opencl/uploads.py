"""Copies inputs to a device with memory of its own: through pinned memory, and ahead of time where they are known."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from claret.geometry import Array
from claret.runtime.opencl import events
from claret.runtime.opencl.allocator import Allocator, Buffer
from claret.runtime.opencl.devices import Device

_SMALLEST_PINNED = 4096  # bytes; a driver copies less than this into the command itself
_CHUNK = 4 << 20  # bytes; the device reads one while the host fills the next


@dataclass(eq=False)
class _Slot:
    """Host memory that the device can read directly."""

    pinned: Any
    mapping: Array


@dataclass(frozen=True)
class _Early:
    array: Array  # held, so that its identity is not reused
    slot: _Slot
    landing: Buffer
    arrived: Any


class Uploader:
    def __init__(self, device: Device, context: Any, allocator: Allocator) -> None:
        import pyopencl as cl

        self._cl = cl
        self._device = device
        self._allocator = allocator
        self._queue = cl.CommandQueue(context)  # its copies run beside the other queue's kernels
        self._free: list[_Slot] = []
        self._busy: list[_Slot] = []
        self._landed: list[Buffer] = []
        self._early: dict[int, _Early] = {}

    def send_early(self, arrays: list[Array]) -> None:
        """Start copying the arrays of the next run. They must not change before it."""
        self._forget_early()
        for array in arrays:
            if array.nbytes >= _SMALLEST_PINNED and array.flags.c_contiguous and id(array) not in self._early:
                slot = self._pinned_copy(array)
                landing = self._allocator.allocate(array.nbytes)
                arrived = self._copy(self._queue, landing, slot.mapping[: array.nbytes])
                self._early[id(array)] = _Early(array, slot, landing, arrived)
        self._queue.flush()

    def write(self, queue: Any, buffer: Buffer, array: Array) -> Iterator[Any]:
        """The events of its copies."""
        if early := self._early.pop(id(array), None):
            self._busy.append(early.slot)
            self._landed.append(early.landing)
            events.complete(self._device, "a transfer (upload)", early.arrived)
            yield self._cl.enqueue_copy(queue, buffer.handle, early.landing.handle, byte_count=array.nbytes)
        elif array.nbytes < _SMALLEST_PINNED:
            yield self._copy(queue, buffer, array)
        else:
            data = array.reshape(-1).view(np.uint8)
            for start in range(0, data.size, _CHUNK):
                self._busy.append(slot := self._pinned_copy(chunk := data[start : start + _CHUNK]))
                yield self._copy(queue, buffer, slot.mapping[: chunk.size], start)
                queue.flush()

    def recycle(self) -> None:
        """Call when every write so far has ended."""
        self._free += self._busy
        self._busy.clear()
        while self._landed:
            self._allocator.free(self._landed.pop())

    def close(self) -> None:
        self._forget_early()
        self.recycle()
        self._free.clear()

    def _forget_early(self) -> None:
        while self._early:
            _, early = self._early.popitem()
            with contextlib.suppress(self._cl.Error):  # nothing will read it
                early.arrived.wait()
            self._free.append(early.slot)
            self._allocator.free(early.landing)

    def _copy(self, queue: Any, buffer: Buffer, array: Array, start: int = 0) -> Any:
        return self._cl.enqueue_copy(queue, buffer.handle, array, dst_offset=start, is_blocking=False)

    def _pinned_copy(self, array: Array) -> _Slot:
        cl = self._cl
        size = 1 << (array.nbytes - 1).bit_length()
        if slot := next((slot for slot in self._free if slot.mapping.size == size), None):
            self._free.remove(slot)
        else:
            pinned = cl.Buffer(self._queue.context, cl.mem_flags.ALLOC_HOST_PTR, size)
            mapping, event = cl.enqueue_map_buffer(self._queue, pinned, cl.map_flags.WRITE, 0, size, np.uint8)
            events.complete(self._device, "a transfer (mapping a buffer)", event)
            slot = _Slot(pinned, mapping)
        slot.mapping[: array.nbytes] = array.reshape(-1).view(np.uint8)
        return slot
