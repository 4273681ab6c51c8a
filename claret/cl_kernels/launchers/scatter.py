"""Scatter: the gradient of a gather, and the ops that write by index."""

from dataclasses import replace

import numpy as np

from claret.cl_kernels.codegen.body import Apply, Body, Scalar, Store, load
from claret.cl_kernels.codegen.builder import KernelBuilder, count
from claret.cl_kernels.codegen.launch import Recorder
from claret.cl_kernels.codegen.types import COMBINE_MACROS, VECTOR_TYPES, c_identity, c_type
from claret.cl_kernels.codegen.view import Run, View, merge_axes
from claret.cl_kernels.launchers.maps import blocks, elementwise
from claret.cl_kernels.launchers.sort import argsort
from claret.geometry import INT32, Combine, ceil_div


def scatter(
    recorder: Recorder, result: View, updates: View, indices: View, axis: int, size: int, combine: Combine
) -> None:
    if not result.size:
        return
    target = recorder.target
    sorted_rows = _sorted_rows(recorder, indices, size) if target.family == "gpu" else None
    # All three operands are seen over one set of axes: the result's, then those of the indices.
    shape, entries = result.shape + indices.shape, list(range(result.ndim, result.ndim + indices.ndim))
    steps, after = updates.strides, axis + indices.ndim
    result = replace(result, shape=shape, strides=result.strides + (0,) * indices.ndim)
    updates = replace(updates, shape=shape, strides=(*steps[:axis], 0, *steps[after:], *steps[axis:after]))
    indices = replace(indices, shape=shape, strides=(0,) * (len(shape) - indices.ndim) + indices.strides)
    others = merge_axes([at for at in result.order if at != axis and at not in entries], [result, updates])
    outer, cols = others[:-1], others[-1:]

    kernel = KernelBuilder(
        recorder, f"{target.family}/scatter.cl", target.vector_width if result.dtype in VECTOR_TYPES else 1
    )
    loops = kernel.loops(outer=outer, row=[Run(size, axis)], col=cols, entry=merge_axes(entries, [updates, indices]))
    destination = kernel.address(result, loops)
    kernel.define(
        VALUE=c_type(result.dtype, kernel.width),
        IDENTITY=c_identity(combine, result.dtype),
        COMBINE=COMBINE_MACROS[combine],
        UPDATE=kernel.load(updates, kernel.address(updates, loops)),
    )
    kernel.define_macro("STORE(value)", kernel.store(result, destination, "value"))
    if sorted_rows:
        kernel.define_macro("ROW_OF(entry)", kernel.load_one(sorted_rows[0], "entry"))
        kernel.define_macro("SORTED(place)", kernel.load_one(sorted_rows[1], "place"))
        kernel.launch_items(count(others) * size)
        return

    kernel.define(INDEX=kernel.load_one(indices, kernel.address(indices, loops).position))
    kernel.define(TOTAL=kernel.load(result, destination))
    # Each block of rows reads all the indices, so there are only as many blocks as it takes to fill the device.
    col_block = blocks(target, count(cols))[1]
    items = count(outer) * ceil_div(count(cols), col_block)
    row_block = ceil_div(size, ceil_div(4 * target.compute_units, items))
    kernel.sizes(row_block=row_block, col_block=col_block)
    kernel.launch_items(items * ceil_div(size, row_block))


def _sorted_rows(recorder: Recorder, indices: View, size: int) -> tuple[View, View]:
    """The row that each entry names, and the entries in the order of their rows."""
    rows, order = View.fresh(indices.shape, INT32), View.fresh((indices.size,), INT32)
    clamped = Apply(INT32, "(int)clamp_index({0}, {1})", operands=(load(indices), Scalar(INT32, np.int32(size))))
    elementwise(recorder, Body((Store(clamped, rows),)), rows.shape)
    argsort(recorder, order, View.over(rows.storage, order.shape), descending=False)
    return rows, order
