"""One session's in-order queue and allocator on a device."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from claret.cl_kernels.codegen.launch import Launch, Target
from claret.errors import DeviceError
from claret.geometry import Array, DType
from claret.runtime.opencl.allocator import Allocator, Buffer
from claret.runtime.opencl.devices import Device
from claret.runtime.opencl.programs import programs_for

BoundLaunch = tuple[Any, Any, tuple[int], tuple[int]]  # the arguments of enqueue_nd_range_kernel

_LARGEST_GROUP = 256


def target_for(device: Device, family: str | None) -> Target:
    if (family or device.type) == "cpu":
        native = min(device.handle.native_vector_width_float, device.verdict.widest_vector)
        return Target("cpu", 16 if native >= 16 else 8 if native >= 8 else 4, device.compute_units, 1)
    largest = min(_LARGEST_GROUP, device.handle.max_work_group_size, device.handle.max_work_item_sizes[0])
    return Target("gpu", 1, device.compute_units, 1 << largest.bit_length() - 1)


class Runtime:
    def __init__(self, device: Device, target: Target) -> None:
        import pyopencl as cl

        self.device, self.target, self._cl = device, target, cl
        try:
            self.programs = programs_for(device)
            self._queue = cl.CommandQueue(self.programs.context)
        except cl.Error as error:
            raise DeviceError(f"{device} could not be opened: {error}") from error
        self.allocator = Allocator(device, self._queue)
        self._copies: list[Any] = []  # events of transfers in flight, which keep their host arrays alive

    def build(self, launches: Iterable[Launch]) -> None:
        self.programs.build(self.target, launches)

    def bind(self, launch: Launch, buffers: Sequence[Buffer]) -> BoundLaunch:
        """The caller keeps the buffers allocated for as long as it may enqueue the result."""
        kernel = self.programs.kernel(self.target, launch.name)
        for position, buffer in enumerate(buffers):
            kernel.set_arg(position, buffer.handle)
        return self._queue, kernel, (launch.groups * launch.group_size,), (launch.group_size,)

    def enqueue(self, launches: Sequence[BoundLaunch]) -> None:
        # No bytecode runs between the launches. That is fast, and Ctrl-C cannot cut a weight update in two.
        collections.deque(itertools.starmap(self._cl.enqueue_nd_range_kernel, launches), maxlen=0)

    def write(self, buffer: Buffer, array: Array) -> None:
        """The array must stay unchanged until `finish`."""
        if array.size:
            self._copies.append(self._cl.enqueue_copy(self._queue, buffer.handle, array, is_blocking=False))

    def read(self, buffer: Buffer, dtype: DType, count: int) -> Array:
        """The array is filled by the time that `finish` returns."""
        array = np.empty(count, dtype)
        if count:
            self._copies.append(self._cl.enqueue_copy(self._queue, array, buffer.handle, is_blocking=False))
        return array

    def finish(self) -> None:
        self._queue.finish()
        self._copies.clear()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Leaves no work in flight after a failure, and reports the driver's errors as claret's."""
        try:
            try:
                yield
            except BaseException:
                self.finish()
                raise
        except self._cl.Error as error:
            raise DeviceError(f"{self.device} failed: {error}") from error

    def close(self) -> None:
        self.finish()
        self.allocator.close()
