"""What a GPU's kernels do differently: they divide by multiplying, and their vectors must be aligned."""

from dataclasses import replace

import numpy as np

from claret.cl_kernels.codegen.builder import COLUMN, Address, Indices, KernelBuilder
from claret.cl_kernels.codegen.view import View

WIDTH = 4


class GpuKernelBuilder(KernelBuilder):
    def divisors(self, **values: int) -> None:
        """Granlund and Montgomery's method, which holds for every dividend below 2^31."""
        for name, value in values.items():
            shift = (max(1, value) - 1).bit_length()
            magic = np.uint32(2**32 * (2**shift - max(1, value)) // max(1, value) + 1).view(np.int32).item()
            self.sizes(**{name: value, f"{name}_magic": magic, f"{name}_shift": shift})

    def quotient(self, dividend: str, divisor: str) -> str:
        return f"DIVIDED({dividend}, {divisor})"

    def address(self, view: View, indices: Indices) -> Address:
        address = super().address(view, indices)
        if self.has_fixed_alignment and self.width > 1 and is_aligned(view, indices):
            return replace(address, lanes="ALIGNED(lanes)")
        return address


def is_aligned(view: View, indices: Indices) -> bool:
    """Whether each vector along the columns starts at a multiple of its size."""
    others = (view.strides[axis] for axis, index in indices.items() if index != COLUMN)
    return all(number % WIDTH == 0 for number in (view.offset, *others))
