"""The Reduce family, ArgMax and ArgMin."""

import functools
from collections.abc import Callable, Sequence

from claret.geometry import BOOL, FLOAT64, INT32, INT64
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context, Ints
from claret.runtime.lowering.registry import lowers

Reducer = Callable[[Node, Sequence[int]], Node]


def _log_sum_exp(x: Node, axes: Sequence[int]) -> Node:
    peak = ir.reduce_max(x, axes)
    shift = ir.where(ir.non_finite(peak), 0, peak)
    return ir.log(ir.reduce_sum(ir.exp(x - shift), axes)) + shift


def _norm(x: Node, axes: Sequence[int]) -> Node:
    """The gradient at zero is zero, as in PyTorch, where the root's own would be NaN."""
    squares = ir.reduce_sum(x * x, axes)
    is_zero = ir.equal(squares, 0)
    return ir.where(is_zero, 0, ir.sqrt(ir.where(is_zero, 1, squares)))


def _in_floats(reducer: Reducer) -> Reducer:
    return lambda x, axes: (
        reducer(x, axes) if x.dtype.kind == "f" else ir.cast(reducer(ir.cast(x, FLOAT64), axes), x.dtype)
    )


def _with_bools(reducer: Reducer) -> Reducer:
    return lambda x, axes: reducer(ir.cast(x, INT32), axes) > 0 if x.dtype == BOOL else reducer(x, axes)


_REDUCERS: dict[str, Reducer] = {
    "ReduceSum": ir.reduce_sum,
    "ReduceMean": ir.reduce_mean,
    "ReduceMax": _with_bools(ir.reduce_max),
    "ReduceMin": _with_bools(ir.reduce_min),
    "ReduceSumSquare": lambda x, axes: ir.reduce_sum(x * x, axes),
    "ReduceL1": lambda x, axes: ir.reduce_sum(ir.absolute(x), axes),
    "ReduceL2": _in_floats(_norm),
    "ReduceLogSum": _in_floats(lambda x, axes: ir.log(ir.reduce_sum(x, axes))),
    "ReduceLogSumExp": _in_floats(_log_sum_exp),
}


def _reduce(
    reducer: Reducer,
    context: Context,
    x: Node,
    axes: Ints | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Node:
    chosen = [] if axes is None else context.axes(axes, x.ndim)
    if not chosen and not noop_with_empty_axes:
        chosen = list(range(x.ndim))
    return _squeezed(reducer(x, chosen), chosen, keepdims)


def _arg_extremum(
    reducer: Reducer, _: Context, x: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Node:
    axis = ir.axis_of(axis, x.ndim)
    wins, positions = ir.equal(x, reducer(x, [axis])) | ~ir.equal(x, x), ir.positions(x.shape[axis], axis, x.ndim)
    if select_last_index:
        index = ir.reduce_max(ir.where(wins, positions, 0), [axis])
    else:
        index = ir.reduce_min(ir.where(wins, positions, x.shape[axis]), [axis])
    return _squeezed(ir.cast(index, INT64), [axis], keepdims)


def _squeezed(x: Node, axes: Sequence[int], keepdims: int) -> Node:
    return x if keepdims else ir.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


for _op_type, _reducer in _REDUCERS.items():
    lowers(_op_type)(functools.partial(_reduce, _reducer))
lowers("ArgMax")(functools.partial(_arg_extremum, ir.reduce_max))
lowers("ArgMin")(functools.partial(_arg_extremum, ir.reduce_min))
