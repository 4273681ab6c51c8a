"""Sorting, as log2(n) rounds of merging."""

from claret.cl_kernels.backend import Recorder
from claret.cl_kernels.codegen.builder import count
from claret.cl_kernels.codegen.types import c_type
from claret.cl_kernels.codegen.view import Storage, View, merge_axes
from claret.geometry import INT32, ceil_div


def argsort(recorder: Recorder, result: View, x: View, descending: bool) -> None:
    length = x.shape[-1]
    rounds = max(1, (length - 1).bit_length())
    source = View.over(Storage(INT32, length, invariant=True, iota=True), (length,)).broadcast(x.shape)
    for number in range(rounds if x.size else 0):
        target = result if number == rounds - 1 else View.fresh(x.shape, INT32)
        _merge(recorder, x, source, target, 1 << number, descending)
        source = target


def _merge(recorder: Recorder, x: View, source: View, target: View, run: int, descending: bool) -> None:
    kernel = recorder.kernel("common/merge.cl", width=1)
    rows = merge_axes(range(x.ndim - 1), [x, source, target])
    length = x.shape[-1]
    indices = kernel.loops(row=rows) | {x.ndim - 1: "(place)"}
    kernel.define(VALUE=c_type(x.dtype))
    kernel.define_macro("KEY(place)", kernel.load(x, kernel.address(x, indices)))
    kernel.define_macro("POSITION(place)", kernel.load(source, kernel.address(source, indices)))
    kernel.define_macro("STORE(place, value)", kernel.store(target, kernel.address(target, indices), "value"))
    col_block = recorder.backend.blocks(length)[1] // recorder.backend.vector_width
    kernel.sizes(length=length, run=run, col_block=col_block, descending=int(descending))
    kernel.launch_items(count(rows) * ceil_div(length, col_block))
