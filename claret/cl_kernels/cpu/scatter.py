"""Scatter on a CPU: each work-item owns a block of the result, and reads all the indices."""

from claret.cl_kernels.backend import Recorder
from claret.cl_kernels.codegen.types import VECTOR_TYPES
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.common import scatter
from claret.geometry import Combine, ceil_div


def launch(
    recorder: Recorder, result: View, updates: View, indices: View, axis: int, size: int, combine: Combine
) -> None:
    if not result.size:
        return
    kernel = recorder.kernel("cpu/scatter.cl", None if result.dtype in VECTOR_TYPES else 1)
    loops = scatter.start(kernel, result, updates, indices, axis, combine)
    kernel.define(INDEX=kernel.load_one(loops.indices, kernel.address(loops.indices, loops.names).position))
    kernel.define(TOTAL=kernel.load(loops.result, loops.destination))
    # Each block of rows reads all the indices, so there are only as many blocks as it takes to fill the device.
    col_block = recorder.backend.blocks(loops.cols)[1]
    items = loops.outers * ceil_div(loops.cols, col_block)
    row_block = ceil_div(size, ceil_div(4 * recorder.target.compute_units, items))
    kernel.sizes(row_block=row_block, col_block=col_block)
    kernel.launch_items(items * ceil_div(size, row_block))
