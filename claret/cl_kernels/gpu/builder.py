"""What a GPU's kernels do differently: they divide by multiplying, and their vectors must be aligned."""

from dataclasses import replace

import numpy as np

from claret.cl_kernels.codegen.builder import COLUMN, Address, Indices, KernelBuilder
from claret.cl_kernels.codegen.view import View
from claret.symbolic import all_divisible, derive, same

WIDTH = 4


class GpuKernelBuilder(KernelBuilder):
    def divisors(self, **values: int) -> None:
        """Granlund and Montgomery's method, which holds for every dividend below 2^31."""
        for name, value in values.items():
            self.sizes(
                **{name: value, f"{name}_magic": derive(_magic, value), f"{name}_shift": derive(bits_for, value)}
            )

    def quotient(self, dividend: str, divisor: str) -> str:
        return f"DIVIDED({dividend}, {divisor})"

    def address(self, view: View, indices: Indices) -> Address:
        address = super().address(view, indices)
        if self.has_fixed_alignment and self.width > 1 and same(all_divisible(WIDTH, *vector_starts(view, indices)), 1):
            return replace(address, lanes="ALIGNED(lanes)")
        return address


def vector_starts(view: View, indices: Indices) -> list[int]:
    """Each vector along the columns starts at a sum of multiples of these."""
    return [view.offset, *(view.strides[axis] for axis, index in indices.items() if index != COLUMN)]


def bits_for(count: int) -> int:
    """The exponent of the least power of two that is at least `count`."""
    return (max(1, count) - 1).bit_length()


def _magic(divisor: int) -> int:
    return np.uint32(2**32 * (2 ** bits_for(divisor) - max(1, divisor)) // max(1, divisor) + 1).view(np.int32).item()
