"""Owns device memory: a pool that reuses freed buffers, with byte counts, and mapping for the host."""

import ctypes
import mmap
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from claret.errors import DeviceError
from claret.geometry import Array, DType
from claret.runtime.opencl import driver, events
from claret.runtime.opencl.devices import Device

_SMALLEST_BUFFER = 256  # OpenCL has no empty buffers
_HUGE_PAGE = 2 << 20
_CACHE_LINES = 128  # bytes in a pair, to which drivers align their own buffers
_LARGEST_STAGED = 1 << 17
_SMALLEST_BORROWED = 1 << 16
_LARGEST_RESERVE = 64 << 20
_WORTH_RETURNING = 32 << 20
_ALIGNMENT = 16  # no kernel assumes more alignment of a stored tensor


@dataclass(eq=False)
class Buffer:
    handle: Any
    nbytes: int
    stamp: int | None = None  # of one that holds work done ahead: the version of the state that it was made from
    is_borrowed: bool = False  # its memory is an array's, so it never joins the pool
    memory: Array | None = None  # its bytes, once `Allocator.memory_of` has found them
    reserve: Array | None = None  # of one that may grow in place: its memory, and untouched addresses after that


@dataclass(frozen=True)
class MemoryUse:
    """Device memory in bytes, from `Session.memory`.

    Attributes:
        live: In use now.
        peak: The most that has been in use at once.
        pooled: Freed, and kept for reuse.
        shared: The part of `live` that other sessions hold too.
    """

    live: int = 0
    peak: int = 0
    pooled: int = 0
    shared: int = 0


class Allocator:
    def __init__(self, device: Device, queue: Any) -> None:
        import pyopencl as cl

        self._cl = cl
        self._device = device
        self._queue = queue
        # Without ALLOC_HOST_PTR a CPU driver allocates at the first launch, where running out is a crash.
        self._flags = cl.mem_flags.READ_WRITE | (cl.mem_flags.ALLOC_HOST_PTR if device.type == "cpu" else 0)
        self._live: set[Buffer] = set()
        self._pool: dict[int, list[Buffer]] = defaultdict(list)
        self._live_bytes = self._peak_bytes = self._pooled_bytes = 0

    @property
    def use(self) -> MemoryUse:
        return MemoryUse(self._live_bytes, self._peak_bytes, self._pooled_bytes)

    @property
    def largest_buffer(self) -> int:
        return self._device.largest_buffer

    def allocate(self, nbytes: int) -> Buffer:
        """A buffer of at least this size, whose contents are undefined."""
        if nbytes > self._device.largest_buffer:
            limit = self._device.largest_buffer
            raise DeviceError(f"a buffer of {nbytes:,} bytes is needed, but {self._device} allows {limit:,}")
        size = min(_size_class(nbytes), self._device.largest_buffer)
        if self._pool[size]:
            buffer = self._pool[size].pop()
            self._pooled_bytes -= size
        else:
            buffer = Buffer(self._create(size, backed=self._device.discrete), size)
        buffer.stamp = None
        self.adopt(buffer)
        return buffer

    def allocate_in_place_of(self, freed: Buffer, nbytes: int) -> Buffer:
        """`allocate`, for a buffer that grows. On a CPU a small one keeps its pages, since fresh ones are slow."""
        fits = self._live_bytes + nbytes <= self._device.memory
        if not (self._device.is_coherent and fits and nbytes <= min(_LARGEST_RESERVE // 2, self.largest_buffer)):
            return self.allocate(nbytes)
        if (reserve := freed.reserve) is None or reserve.size < nbytes:
            reserve = _reserve_pages(min(8 * nbytes, _LARGEST_RESERVE))
        if nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            _ask_for_huge_pages(reserve[:nbytes])
        self.adopt(buffer := self._over(reserve[:nbytes], self._cl.mem_flags.READ_WRITE))
        buffer.memory, buffer.reserve = reserve[:nbytes], reserve
        return buffer

    def allocate_filled(self, nbytes: int, fill: Callable[[Buffer], None]) -> Buffer:
        """`fill` writes it through `map_buffer`. A small one is made from a copy, which takes no command."""
        if nbytes <= min(_LARGEST_STAGED, self._device.largest_buffer // 2) and not self._device.is_part:
            staged = Buffer(None, size := _size_class(nbytes), memory=np.zeros(size, np.uint8))
            fill(staged)
            self.adopt(buffer := Buffer(self._create(size, staged.memory), size))
            return buffer
        buffer = self.allocate(nbytes)
        try:
            fill(buffer)
        except BaseException:
            self.free(buffer)
            raise
        return buffer

    def borrow(self, array: Array) -> Buffer | None:
        """On a CPU, a buffer that is the array itself, which spares a copy. Nothing may write to either."""
        is_usable = array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0
        if not (is_usable and array.nbytes >= _SMALLEST_BORROWED and self.shares_memory(array.nbytes)):
            return None
        self.adopt(buffer := self._over(array, self._cl.mem_flags.READ_ONLY))
        return buffer

    def shares_memory(self, nbytes: int) -> bool:
        """Whether an array of this size can be a buffer."""
        return self._device.type == "cpu" and not self._device.is_part and nbytes <= self._device.largest_buffer

    def host_buffer(self, dtype: DType, count: int) -> tuple[Array, Buffer]:
        """A new array, and a buffer through which kernels write it. That is not counted as device memory."""
        nbytes = count * dtype.itemsize
        memory = np.empty(nbytes + _CACHE_LINES, np.uint8)
        array = memory[-memory.ctypes.data % _CACHE_LINES :][:nbytes].view(dtype)
        return array, self._over(array, self._cl.mem_flags.READ_WRITE)

    def allocate_unpooled(self, nbytes: int) -> Any:
        """A driver's buffer, which is freed with its last reference."""
        return self._create(max(nbytes, _SMALLEST_BUFFER))

    def adopt(self, buffer: Buffer) -> None:
        """Count a buffer that another allocator of this device made. The last of them to use it frees it."""
        self._live.add(buffer)
        self._live_bytes += buffer.nbytes
        self._peak_bytes = max(self._peak_bytes, self._live_bytes)

    def disown(self, buffer: Buffer) -> None:
        self._live.remove(buffer)
        self._live_bytes -= buffer.nbytes

    def free(self, buffer: Buffer) -> None:
        self.disown(buffer)
        if buffer.is_borrowed:
            return
        self._pool[buffer.nbytes].append(buffer)
        self._pooled_bytes += buffer.nbytes
        if self._pooled_bytes > self._peak_bytes:  # sizes that never recur must not pile up
            self.trim()

    def trim(self) -> None:
        """Give the pooled buffers back to the driver."""
        from_heap = 0
        for buffers in self._pool.values():
            while buffers:
                (buffer := buffers.pop()).memory = None
                from_heap += buffer.nbytes if buffer.reserve is None else 0
                buffer.handle.release()
        self._pooled_bytes = 0
        if self._device.type == "cpu" and from_heap >= _WORTH_RETURNING:
            _return_free_heap()

    def close(self) -> None:
        for buffer in list(self._live):
            self.free(buffer)
        self.trim()

    @contextmanager
    def map_buffer(self, buffer: Buffer, dtype: DType, count: int, write: bool = False) -> Iterator[Array]:
        """The buffer's first elements as an array, valid inside the block. With `write`, overwrite all of it.

        After the block, every queue sees what was written.
        """
        driver.check_usable(self._queue)
        if not count or buffer.handle is None:
            yield np.ndarray(count, dtype, buffer.memory)
            return
        flags = self._cl.map_flags.WRITE_INVALIDATE_REGION if write else self._cl.map_flags.READ
        with events.reporting(self._device):
            mapping, event = self._cl.enqueue_map_buffer(self._queue, buffer.handle, flags, 0, (count,), dtype)
            try:
                events.complete(self._device, "a transfer (mapping a buffer)", event)
                yield mapping
            finally:
                unmapped = mapping.base.release(self._queue)
            events.complete(self._device, "a transfer (unmapping a buffer)", unmapped)

    def memory_of(self, buffer: Buffer) -> Array:
        """The bytes of a coherent device's buffer. The host may use them while no command is in flight."""
        with self.map_buffer(buffer, np.dtype(np.uint8), buffer.nbytes) as mapping:
            address = mapping.ctypes.data
        # Not by a ctypes array, whose type for each length would stay for good.
        interface = {"data": (address, False), "shape": (buffer.nbytes,), "typestr": "|u1", "version": 3}
        buffer.memory = np.asarray(SimpleNamespace(__array_interface__=interface))
        return buffer.memory

    def _over(self, array: Array, access: int) -> Buffer:
        with events.reporting(self._device):
            handle = self._cl.Buffer(self._queue.context, access | self._cl.mem_flags.USE_HOST_PTR, hostbuf=array)
        buffer = Buffer(handle, array.nbytes, is_borrowed=True)
        # The handle keeps the array alive, and after Ctrl-C a kernel may still be using it.
        weakref.finalize(buffer, lambda queue, _: queue.finish(), self._queue, handle).atexit = False
        return buffer

    def _create(self, size: int, contents: Array | None = None, backed: bool = False) -> Any:
        """A GPU's driver finds the memory at a buffer's first use. With `backed` that is now, while trimming helps."""
        driver.check_usable(self._queue)
        shortage = f"{self._device} is out of memory: {size:,} more bytes are needed, with {self._live_bytes:,} in use"
        if self._live_bytes + self._pooled_bytes + size > self._device.memory:
            self.trim()
        if self._live_bytes + size > self._device.memory:
            raise DeviceError(f"{shortage}; try a smaller batch")
        try:
            flags = self._flags if contents is None else self._flags | self._cl.mem_flags.COPY_HOST_PTR
            with events.reporting(self._device):
                handle = self._cl.Buffer(self._queue.context, flags, size, contents)
            if self._device.type == "cpu" and size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
                with self.map_buffer(Buffer(handle, size), np.dtype(np.uint8), size, write=True) as memory:
                    _ask_for_huge_pages(memory)
            if self._device.is_part:  # a page lands on the node whose thread touches it first
                self._clear(handle, size)
            elif backed and not self._device.is_simulator:
                self._clear(handle, 4)
            return handle
        except DeviceError as error:
            driver.check_usable(self._queue)
            if not self._pooled_bytes:
                raise DeviceError(f"{shortage}; try a smaller batch") from error
        self.trim()
        return self._create(size, contents, backed)

    def _clear(self, handle: Any, nbytes: int) -> None:
        with events.reporting(self._device):
            cleared = self._cl.enqueue_fill_buffer(self._queue, handle, np.zeros(1, np.uint8), 0, nbytes)
            events.complete(self._device, "clearing a buffer", cleared)


def _reserve_pages(nbytes: int) -> Array:
    """Addresses that take memory only where they are touched. A huge page, as numpy asks for, would reach further."""
    pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with suppress(OSError):  # a kernel without huge pages
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def _return_free_heap() -> None:
    """glibc keeps the pages that a driver frees, but a buffer that grows in place never takes them from it."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(ctypes.c_size_t(0))


def _ask_for_huge_pages(memory: Array) -> None:
    """Streaming weights through small pages misses the TLB every 4 KB. This is only advice, as numpy gives too."""
    skipped = -memory.ctypes.data % mmap.PAGESIZE
    start = ctypes.c_void_p(memory.ctypes.data + skipped)
    length = ctypes.c_size_t(memory.size - skipped - mmap.PAGESIZE)
    ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)


def _size_class(nbytes: int) -> int:
    """Rounded up by at most a sixteenth, so that nearly equal requests share buffers."""
    step = max(_SMALLEST_BUFFER, 1 << max(0, nbytes.bit_length() - 5))
    return max(1, -(-nbytes // step)) * step
