"""Scatter: the gradient of a gather, and the ops that write by index."""

from dataclasses import replace

from claret.cl_kernels.codegen.builder import KernelBuilder, count
from claret.cl_kernels.codegen.launch import Recorder
from claret.cl_kernels.codegen.types import COMBINE_MACROS, VECTOR_TYPES, c_identity, c_type
from claret.cl_kernels.codegen.view import Run, View, merge_axes
from claret.cl_kernels.launchers.maps import blocks
from claret.geometry import Combine, ceil_div


def scatter(
    recorder: Recorder, result: View, updates: View, indices: View, axis: int, size: int, combine: Combine
) -> None:
    if not result.size:
        return
    target = recorder.target
    # All three operands are seen over one set of axes: the result's, then those of the indices.
    shape, entries = result.shape + indices.shape, list(range(result.ndim, result.ndim + indices.ndim))
    steps, after = updates.strides, axis + indices.ndim
    result = replace(result, shape=shape, strides=result.strides + (0,) * indices.ndim)
    updates = replace(updates, shape=shape, strides=(*steps[:axis], 0, *steps[after:], *steps[axis:after]))
    indices = replace(indices, shape=shape, strides=(0,) * (len(shape) - indices.ndim) + indices.strides)
    others = merge_axes([at for at in result.order if at != axis and at not in entries], [result, updates])
    outer, cols = others[:-1], others[-1:]

    kernel = KernelBuilder(recorder, "scatter.cl", target.vector_width if result.dtype in VECTOR_TYPES else 1)
    loops = kernel.loops(outer=outer, row=[Run(size, axis)], col=cols, entry=merge_axes(entries, [updates, indices]))
    destination = kernel.address(result, loops)
    kernel.define(
        VALUE=c_type(result.dtype, kernel.width),
        IDENTITY=c_identity(combine, result.dtype),
        COMBINE=COMBINE_MACROS[combine],
        INDEX=kernel.load_one(indices, kernel.address(indices, loops).position),
        UPDATE=kernel.load(updates, kernel.address(updates, loops)),
        TOTAL=kernel.load(result, destination),
    )
    kernel.define_macro("STORE(value)", kernel.store(result, destination, "value"))

    # Each block of rows reads all the indices, so there are only as many blocks as it takes to fill the device.
    col_block = blocks(target, count(cols))[1]
    items = count(outer) * ceil_div(count(cols), col_block)
    row_block = ceil_div(size, ceil_div(4 * target.compute_units * target.group_size, items))
    kernel.sizes(row_block=row_block, col_block=col_block)
    kernel.launch_items(items * ceil_div(size, row_block))
