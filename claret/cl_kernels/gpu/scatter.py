"""Scatter on a GPU: each work-item owns one element, and finds its updates among the sorted indices."""

from claret.cl_kernels.backend import Recorder
from claret.cl_kernels.codegen.body import Apply, Body, Store, load
from claret.cl_kernels.codegen.view import Storage, View
from claret.cl_kernels.common import maps, scatter, sort
from claret.geometry import INT32, Combine

_CLAMPED_INDEX = "clamp(CAST({T}, {0} < 0 ? {0} + {1} : {0}), ({T})0, {1} - 1)"


def launch(
    recorder: Recorder, result: View, updates: View, indices: View, axis: int, size: int, combine: Combine
) -> None:
    if not result.size:
        return
    rows, order = _sorted_rows(recorder, indices, size)
    kernel = recorder.kernel("gpu/scatter.cl", width=1)
    scatter.start(kernel, result, updates, indices, axis, combine)
    kernel.define_macro("ROW_OF(entry)", kernel.load_one(rows, "entry"))
    kernel.define_macro("SORTED(place)", kernel.load_one(order, "place"))
    kernel.launch_items(result.size)


def _sorted_rows(recorder: Recorder, indices: View, size: int) -> tuple[View, View]:
    """The row that each entry names, and the entries in the order of their rows."""
    rows, order = View.fresh(indices.shape, INT32), View.fresh((indices.size,), INT32)
    limit = View.over(Storage.of_sizes([size]), ()).broadcast(indices.shape)
    clamped = Apply(INT32, _CLAMPED_INDEX, operands=(load(indices), load(limit)))
    maps.elementwise(recorder, Body((Store(clamped, rows),)), rows.shape)
    sort.argsort(recorder, order, View.over(rows.storage, order.shape), descending=False)
    return rows, order
