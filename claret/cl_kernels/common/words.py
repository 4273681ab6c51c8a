"""Joins neighbours along a GEMM's K into 32-bit words, which a dot product instruction takes.

A word is stored and moved as a float32, so the kernels that pad, pack and load operands need not know of it.
"""

from claret.cl_kernels.backend import Recorder
from claret.cl_kernels.codegen.body import Apply, Body, Load, Store
from claret.cl_kernels.codegen.view import Storage, View
from claret.cl_kernels.common import maps
from claret.geometry import FLOAT32, INT32, DType
from claret.symbolic import all_divisible, counted_range, same


def words(recorder: Recorder, x: View, axis: int, element: DType, row_major: bool = False) -> View:
    """The axis must hold whole words. The readers of `x` share the result."""
    if (key := ("words", x, axis, element, row_major)) not in recorder.copies:
        count = 4 // element.itemsize
        shape = (*x.shape[:axis], x.shape[axis] // count, *x.shape[axis + 1 :])
        if row_major or x.innermost != axis:
            recorder.copies[key] = View.fresh(shape, FLOAT32, None if row_major else x.order, x.invariant)
            _interleave(recorder, x, axis, element, recorder.copies[key])
        else:
            narrow = x if _lies_in_words(x, axis, element) else _narrow_copy(recorder, x, element)
            storage = Storage(FLOAT32, narrow.storage.size // count, narrow.invariant, alias_of=narrow.storage)
            strides = tuple(1 if at == axis else stride // count for at, stride in enumerate(narrow.strides))
            recorder.copies[key] = View(storage, shape, strides, narrow.offset // count)
    return recorder.copies[key]


def _lies_in_words(x: View, axis: int, element: DType) -> bool:
    starts = (stride for at, stride in enumerate(x.strides) if at != axis and not same(x.shape[at], 1))
    is_aligned = same(all_divisible(4 // element.itemsize, x.offset, *starts), 1)
    return x.storage.stored_dtype == element and same(x.strides[axis], 1) and is_aligned


def _narrow_copy(recorder: Recorder, x: View, element: DType) -> View:
    maps.copy(recorder, x, narrow := View.fresh(x.shape, FLOAT32, x.order, x.invariant, element))
    return narrow


def _interleave(recorder: Recorder, x: View, axis: int, element: DType, result: View) -> None:
    count = 4 // element.itemsize
    bits = 8 * element.itemsize
    code = "CAST({T}, {0})" if element.kind in "iu" else "AS_INT(ROUND_TO_BF16(AS_UINT({0})))"
    sources = (x.take_along(axis, counted_range(at, result.shape[axis], count)) for at in range(count))
    fields = tuple(Apply(INT32, code, operands=(Load(FLOAT32, source),)) for source in sources)
    joined = " | ".join(f"({{{at}}} & {2**bits - 1}) << {at * bits}" for at in range(count))
    maps.elementwise(
        recorder, Body((Store(Apply(FLOAT32, f"AS_FLOAT({joined})", operands=fields), result),)), result.shape
    )
