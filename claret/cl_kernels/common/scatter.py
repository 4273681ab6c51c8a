"""What the scatter kernels share. A scatter is the gradient of a gather, and serves the ops that write by index."""

from dataclasses import dataclass, replace

from claret.cl_kernels.codegen.builder import Address, Indices, KernelBuilder, count
from claret.cl_kernels.codegen.types import COMBINE_MACROS, c_identity, c_type
from claret.cl_kernels.codegen.view import Run, View, merge_axes
from claret.geometry import Combine


@dataclass(frozen=True)
class Loops:
    """The operands are seen over one set of axes: the result's, then those of the indices."""

    result: View
    indices: View
    names: Indices
    destination: Address
    outers: int
    cols: int


def start(kernel: KernelBuilder, result: View, updates: View, indices: View, axis: int, combine: Combine) -> Loops:
    size = result.shape[axis]
    shape = result.shape + indices.shape
    entries = list(range(result.ndim, result.ndim + indices.ndim))
    steps = updates.strides
    after = axis + indices.ndim
    result = replace(result, shape=shape, strides=result.strides + (0,) * indices.ndim)
    updates = replace(updates, shape=shape, strides=(*steps[:axis], 0, *steps[after:], *steps[axis:after]))
    indices = replace(indices, shape=shape, strides=(0,) * (len(shape) - indices.ndim) + indices.strides)
    others = merge_axes([at for at in result.order if at != axis and at not in entries], [result, updates])
    outer, cols = others[:-1], others[-1:]

    names = kernel.loops(outer=outer, row=[Run(size, axis)], col=cols, entry=merge_axes(entries, [updates, indices]))
    destination = kernel.address(result, names)
    kernel.define(
        VALUE=c_type(result.dtype, kernel.width),
        IDENTITY=c_identity(combine, result.dtype),
        COMBINE=COMBINE_MACROS[combine],
        UPDATE=kernel.load(updates, kernel.address(updates, names)),
    )
    kernel.define_macro("STORE(value)", kernel.store(result, destination, "value"))
    return Loops(result, indices, names, destination, count(outer), count(cols))
