"""Tensors that stay on the device between runs."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from claret.geometry import Array, DType, Shape
from claret.runtime.opencl import driver, events


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A row-major output that was left on its device, to be another run's input. It outlives its session.

    `numpy()`, `np.asarray` and DLPack copy it to the host.

    Example:
        >>> left = claret.Session("model.onnx", "opencl").run(x, on_device=True)["output"]
        >>> left.numpy().shape
        (12, 3)
    """

    shape: Shape
    dtype: DType
    _handle: Any = field(repr=False)

    @property
    def ndim(self) -> int:
        """The number of its axes."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """Its size in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    def numpy(self) -> Array:
        """A copy on the host."""
        import pyopencl as cl

        driver.check_usable(self._handle)
        array = np.empty(self.shape, self.dtype)
        if array.size:
            device = self._handle.context.devices[0].name
            with events.reporting(device):
                copy = cl.enqueue_copy(cl.CommandQueue(self._handle.context), array, self._handle)
                events.complete(device, "a transfer (download)", copy)
        return array

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        """A copy on the host, since no other library takes an OpenCL buffer."""
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()


def buffer_of(array: DeviceArray) -> Any:
    """pyopencl's buffer behind an array."""
    return array._handle  # noqa: SLF001
