"""How a GPU's work-items share the rows and columns of a reduction."""

import operator
from dataclasses import dataclass

from claret.cl_kernels.backend import Backend, Reducer
from claret.cl_kernels.codegen.builder import KernelBuilder
from claret.cl_kernels.gpu.builder import bits_for
from claret.cl_kernels.gpu.intrinsics import Shuffle
from claret.geometry import ceil_div
from claret.symbolic import derive

LARGEST_TOTAL = 16  # bytes: a vector
_MOST_ROW_WORKERS = 128
_ROW_STEPS, _COLUMN_STEPS = 8, 4  # vectors for each work-item, where the work allows
_LINE = 8  # vectors in a cache line


@dataclass(frozen=True)
class GpuReducer(Reducer):
    rows_template, columns_template = "gpu/rows.cl", "gpu/columns.cl"
    shortest_part = 64
    keeps_exponentials = False

    backend: Backend

    def launch_rows(self, kernel: KernelBuilder, rows: int, parts: tuple[int, int], part: tuple[int, int]) -> None:
        """The order of a sum depends on the row's length alone, so a sample gets the same bits in any batch."""
        group_size = self.backend.group_size
        vectors = part[0] * ceil_div(part[1], kernel.width)
        kernel.sizes(worker_bits=(bits := derive(_row_bits, vectors, min(group_size, _MOST_ROW_WORKERS))))
        kernel.divisors(row_parts=parts[0] * parts[1], line_parts=parts[1])
        groups = ceil_div(rows * parts[0] * parts[1], derive(operator.rshift, group_size, bits))
        self._launch(kernel, groups)

    def launch_columns(self, kernel: KernelBuilder, sets: int, rows: int, cols: int) -> None:
        group_size = self.backend.group_size
        vectors = ceil_div(cols, kernel.width)
        bits = derive(_column_bits, rows, vectors, group_size)
        kernel.sizes(across_bits=bits, col_blocks=(blocks := ceil_div(vectors, derive(operator.lshift, 1, bits))))
        self._launch(kernel, sets * blocks)

    def _launch(self, kernel: KernelBuilder, groups: int) -> None:
        group_size = self.backend.group_size
        define_butterfly(self.backend, kernel, group_size)
        kernel.launch(groups, group_size, scratch_bytes=group_size * LARGEST_TOTAL)


def define_butterfly(backend: Backend, kernel: KernelBuilder, group_size: int) -> None:
    """Define the macros that butterfly.cl takes."""
    shuffle = backend.usable_intrinsic(Shuffle, lambda intrinsic: intrinsic.lanes <= group_size)
    kernel.define(LARGEST_TOTAL=LARGEST_TOTAL, **shuffle.macros if shuffle else {"SHUFFLE_LANES": 1})


def _row_bits(vectors: int, most_workers: int) -> int:
    return bits_for(min(max(ceil_div(vectors, _ROW_STEPS), min(vectors, _LINE)), most_workers))


def _column_bits(rows: int, vectors: int, group_size: int) -> int:
    wanted = max(bits_for(_LINE), bits_for(group_size) - bits_for(ceil_div(rows, _COLUMN_STEPS)))
    return min(wanted, bits_for(vectors), bits_for(group_size))
