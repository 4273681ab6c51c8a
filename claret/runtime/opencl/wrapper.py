"""OpenCLRuntime: direct use of a device, with the checks that turn a driver's crashes into errors."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from claret.errors import ClaretError, DeviceError, InputError, suggest
from claret.geometry import FLOAT16, FLOAT32, Array, DType
from claret.runtime.opencl import devices, driver, events
from claret.runtime.opencl.allocator import Allocator, Buffer, MemoryUse
from claret.runtime.opencl.programs import programs_for

_CHANNELS = 4


@dataclass(frozen=True)
class DeviceLimits:
    """What a device can do, from `OpenCLRuntime.limits`. Sizes are in bytes."""

    compute_units: int
    memory: int
    largest_buffer: int
    local_memory: int
    cache_line: int
    largest_group: int
    largest_group_by_axis: tuple[int, ...]
    largest_image: tuple[int, int]  # width and height; zeros on a device without images
    has_float16: bool
    has_float64: bool


@dataclass(eq=False)
class DeviceBuffer:
    """Device memory from `OpenCLRuntime.malloc`."""

    nbytes: int
    _pooled: Buffer = field(repr=False)
    _mapping: Any = field(default=None, repr=False)


@dataclass(eq=False)
class DeviceImage:
    """A 2-D image with four channels."""

    width: int
    height: int
    dtype: DType
    _handle: Any = field(repr=False)


@dataclass(eq=False)
class DeviceKernel:
    """A kernel from `OpenCLRuntime.build_kernel`, with the arguments that have been set."""

    name: str
    _handle: Any = field(repr=False)
    _arguments: dict[int, object] = field(default_factory=dict, repr=False)


class OpenCLRuntime:
    """Runs kernels of your own on an in-order queue, in the context that sessions use. It is for one thread at a time.

    Args:
        device: "opencl" or "opencl:N".

    Raises:
        DeviceError: There is no such device.

    Example:
        >>> with claret.OpenCLRuntime() as runtime:
        ...     runtime.malloc(1024).nbytes
        1024
    """

    def __init__(self, device: str = "opencl") -> None:
        if not (chosen := devices.choose("opencl" if device == "auto" else devices.resolve(device))):
            raise InputError("an OpenCLRuntime needs an OpenCL device, but device is 'cpu'")
        import pyopencl as cl

        self.device = chosen
        self._programs = programs_for(chosen)
        self._cl: Any = cl
        self._queue = cl.CommandQueue(self._programs.context)
        self._allocator = Allocator(chosen, self._queue)
        self._sources: dict[str, str] = {}
        self._live: set[DeviceBuffer | DeviceImage] = set()
        self._in_flight: list[tuple[str, Any]] = []  # the kernels that `sync` has yet to check, with their events
        self._closed = False
        driver.never_release_in_a_fork(self)

    @functools.cached_property
    def limits(self) -> DeviceLimits:
        """What the device can do."""
        device = self.device
        handle = devices.handle_of(device)
        return DeviceLimits(
            device.compute_units,
            device.memory,
            device.largest_buffer,
            device.local_memory,
            handle.global_mem_cacheline_size,
            handle.max_work_group_size,
            tuple(handle.max_work_item_sizes),
            (handle.image2d_max_width, handle.image2d_max_height) if handle.image_support else (0, 0),
            "cl_khr_fp16" in handle.extensions,
            "cl_khr_fp64" in handle.extensions,
        )

    def memory(self) -> MemoryUse:
        """The memory that the buffers take."""
        return self._allocator.use

    def load_source(self, program: str, source: str) -> None:
        """Give OpenCL C source a name for `build_kernel`."""
        self._sources[program] = source

    def build_kernel(self, program: str, kernel: str, defines: Mapping[str, object] | None = None) -> DeviceKernel:
        """Compile a kernel of a loaded source, with `defines` as macros."""
        if program not in self._sources:
            raise InputError(f"no source called {program!r} has been loaded; {suggest(program, self._sources)}")
        header = "".join(f"#define {name} {value}\n" for name, value in (defines or {}).items())
        with self._calling():
            built = self._programs.standalone(f"{header}#line 1\n{self._sources[program]}")
            if kernel not in (names := built.kernel_names.split(";")):
                raise InputError(f"the program {program!r} has no kernel {kernel!r}; {suggest(kernel, names)}")
            return DeviceKernel(kernel, driver.new_kernel(built, kernel))

    def set_kernel_arg(
        self, kernel: DeviceKernel, index: int, value: DeviceBuffer | DeviceImage | np.generic | None = None, *,
        local_bytes: int = 0,
    ) -> None:  # fmt: skip
        """A buffer, an image, a numpy scalar, or with `local_bytes` that much local memory."""
        if not 0 <= index < kernel._handle.num_args:
            raise InputError(f"{kernel.name} has {kernel._handle.num_args} parameters, so none with the index {index}")
        argument: Any = value
        if isinstance(value, DeviceBuffer | DeviceImage):
            self._check_live(value)
            argument = value._pooled.handle if isinstance(value, DeviceBuffer) else value._handle
        elif value is None and 0 < local_bytes <= self.device.local_memory:
            argument = self._cl.LocalMemory(local_bytes)
        elif not isinstance(value, np.generic):
            raise InputError(
                f"an argument must be a buffer, an image, a numpy scalar such as np.int32(3), or up to "
                f"{self.device.local_memory} local_bytes, but is {value or local_bytes!r}"
            )
        with self._calling():
            kernel._handle.set_arg(index, argument)
        kernel._arguments[index] = value

    def run_kernel(
        self, kernel: DeviceKernel, global_size: Sequence[int], local_size: Sequence[int] | None = None
    ) -> None:
        """Enqueue it and return. `sync`, mapping and reading wait for it."""
        for index in range(kernel._handle.num_args):
            if index not in kernel._arguments:
                raise InputError(f"the argument {index} of {kernel.name} has not been set")
            if isinstance(value := kernel._arguments[index], DeviceBuffer | DeviceImage):
                self._check_live(value)
            if isinstance(value, DeviceBuffer) and value._mapping is not None:
                raise InputError(f"the argument {index} of {kernel.name} is still mapped")
        with self._calling():
            if all(global_size):
                local = tuple(local_size) if local_size else None
                event = self._cl.enqueue_nd_range_kernel(self._queue, kernel._handle, tuple(global_size), local)
                self._in_flight.append((kernel.name, event))

    def sync(self) -> None:
        """Wait for the kernels so far. If one has failed, that is a DeviceError."""
        with self._calling():
            marker = self._cl.enqueue_marker(self._queue)
            self._queue.flush()
            events.wait_interruptibly(marker)
            self._queue.finish()
            ended, self._in_flight = self._in_flight, []
            for name, event in ended:
                events.complete(self.device, f"the kernel {name}", event)

    def malloc(self, nbytes: int) -> DeviceBuffer:
        """Its contents are undefined."""
        if nbytes < 1:
            raise InputError(f"a buffer must have at least one byte, not {nbytes}")
        with self._calling():
            self._live.add(buffer := DeviceBuffer(nbytes, self._allocator.allocate(nbytes)))
        return buffer

    def malloc_image(self, width: int, height: int, dtype: DTypeLike = np.float32) -> DeviceImage:
        """A 2-D image with four channels. Its contents are undefined."""
        cl = self._cl
        widest, tallest = self.limits.largest_image
        channel = np.dtype(dtype)
        if not (0 < width <= widest and 0 < height <= tallest):
            raise DeviceError(f"{self.device} has images of up to {widest} x {tallest}, not {width} x {height}")
        if channel not in (FLOAT32, FLOAT16):
            raise InputError(f"an image's dtype must be float32 or float16, but is {channel}")
        layout = cl.ImageFormat(
            cl.channel_order.RGBA, getattr(cl.channel_type, "FLOAT" if channel == FLOAT32 else "HALF_FLOAT")
        )
        with self._calling():
            handle = cl.create_image(self._programs.context, cl.mem_flags.READ_WRITE, layout, (width, height))
        self._live.add(image := DeviceImage(width, height, channel, handle))
        return image

    def free(self, memory: DeviceBuffer | DeviceImage) -> None:
        """Give a buffer or an image back. It must not be used after that."""
        self._check_live(memory)
        with self._calling():
            if isinstance(memory, DeviceImage):
                memory._handle.release()
            elif memory._mapping is not None:
                raise InputError("the buffer is still mapped")
            else:
                self._allocator.free(memory._pooled)
        self._live.remove(memory)

    def map_buffer(self, buffer: DeviceBuffer, dtype: DTypeLike = np.uint8) -> Array:
        """The buffer as a flat array, to read and write until `unmap_buffer`. It must not be used after that."""
        self._check_live(buffer)
        if buffer._mapping is not None:
            raise InputError("the buffer is already mapped")
        self.sync()
        flags = self._cl.map_flags.READ | self._cl.map_flags.WRITE
        count = buffer.nbytes // np.dtype(dtype).itemsize
        with self._calling():
            mapping, event = self._cl.enqueue_map_buffer(self._queue, buffer._pooled.handle, flags, 0, count, dtype)
            events.complete(self.device, "mapping a buffer", event)
        buffer._mapping = mapping
        return np.asarray(buffer._mapping)

    def unmap_buffer(self, buffer: DeviceBuffer) -> None:
        """Hand a mapped buffer back to the device."""
        if buffer._mapping is None:
            raise InputError("the buffer is not mapped")
        with self._calling():
            event = buffer._mapping.base.release(self._queue)
            buffer._mapping = None
            events.complete(self.device, "unmapping a buffer", event)

    def write_image(self, image: DeviceImage, pixels: ArrayLike) -> None:
        """Fill it from an array of (height, width, 4)."""
        self._check_live(image)
        array = np.ascontiguousarray(pixels, image.dtype)
        shape = [image.height, image.width, _CHANNELS]
        if list(array.shape) != shape:
            raise InputError(f"the pixels must have the shape {shape}, but have {list(array.shape)}")
        self._copy_image(image, image._handle, array)

    def read_image(self, image: DeviceImage) -> Array:
        """Its pixels, as (height, width, 4)."""
        self._check_live(image)
        self.sync()
        array = np.empty((image.height, image.width, _CHANNELS), image.dtype)
        self._copy_image(image, array, image._handle)
        return array

    def close(self) -> None:
        """Free every buffer and image."""
        if self._closed or driver.is_forked():
            return
        with contextlib.suppress(DeviceError):  # as after a reset
            for memory in list(self._live):
                if isinstance(memory, DeviceBuffer) and memory._mapping is not None:
                    self.unmap_buffer(memory)
                self.free(memory)
        self._allocator.close()
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _copy_image(self, image: DeviceImage, target: Any, source: Any) -> None:
        with self._calling():
            copy = self._cl.enqueue_copy(self._queue, target, source, origin=(0, 0), region=(image.width, image.height))
            events.complete(self.device, "copying an image", copy)

    def _check_live(self, memory: DeviceBuffer | DeviceImage) -> None:
        if memory not in self._live:
            raise InputError(f"{memory} has been freed, or belongs to another runtime")

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        driver.check_usable(self._queue)
        if self._closed:
            raise ClaretError("the runtime is closed")
        with events.reporting(self.device):
            yield
