"""How a CPU's work-items share the rows and columns of a reduction."""

from claret.cl_kernels.backend import Reducer
from claret.cl_kernels.codegen.builder import KernelBuilder
from claret.geometry import ceil_div
from claret.symbolic import largest, same

# Elements for one work-item: enough to hide the cost of starting it, few enough to keep every core busy.
GRAIN = 8192
_COLUMN_VECTORS = 32


class CpuReducer(Reducer):
    rows_template, columns_template = "cpu/rows.cl", "cpu/columns.cl"
    shortest_part = 8
    keeps_exponentials = True

    def launch_rows(self, kernel: KernelBuilder, rows: int, parts: tuple[int, int], part: tuple[int, int]) -> None:
        row_block = largest(1, GRAIN // (part[0] * part[1] or 1)) if same(parts, (1, 1)) else 1
        kernel.sizes(row_block=row_block)
        kernel.launch(ceil_div(rows, row_block) * parts[0] * parts[1])

    def launch_columns(self, kernel: KernelBuilder, sets: int, rows: int, cols: int) -> None:
        kernel.define(COL_BLOCK=(col_block := _COLUMN_VECTORS * kernel.width))
        kernel.launch(sets * ceil_div(cols, col_block))
