"""The Reduce family, ArgMax and ArgMin, and running sums and products."""

import functools
import operator
from collections.abc import Callable, Sequence

from claret.geometry import BOOL, FLOAT64, INT32, INT64
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context, Ints
from claret.runtime.lowering.registry import lowers
from claret.symbolic import arange

Reducer = Callable[[Node, Sequence[int]], Node]


def log_sum_exp(x: Node, axes: Sequence[int]) -> Node:
    largest = ir.reduce_max(x, axes)
    shift = ir.where(ir.non_finite(largest), 0, largest)
    return ir.log(ir.reduce_sum(ir.exp(x - shift), axes)) + shift


def root(powers: Node, p: int) -> Node:
    """The last step of a p-norm."""
    return ir.sqrt(powers) if p == 2 else ir.power(powers, 1 / p)


def norm(x: Node, axes: Sequence[int], p: int = 2) -> Node:
    return root(ir.reduce_sum(x * x if p == 2 else ir.power(ir.absolute(x), p), axes), p)


def _product(x: Node, axes: Sequence[int]) -> Node:
    """The product over the axes, by halves, so that the product rule gives the gradient, zeros and all."""
    for axis in axes:
        if not x.shape[axis]:
            x = ir.full(ir.with_extent(x.shape, axis, 1), 1, x.dtype)
        while (extent := x.shape[axis]) > 1:
            first, second, odd = ir.split(x, axis, [extent // 2, extent // 2, extent % 2])
            x = ir.concat([first * second, odd], axis) if extent % 2 else first * second
    return x


def prefix_scan(combine: Callable[[Node, Node], Node], x: Node, axis: int) -> Node:
    """Each element combined with all before it, in log2(n) parallel rounds."""
    extent = x.shape[axis]
    reach = 1
    while reach < extent:
        done, later = ir.split(x, axis, [reach, extent - reach])
        x = ir.concat([done, combine(ir.take_range(x, axis, arange(extent - reach)), later)], axis)
        reach *= 2
    return x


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
    "ReduceL2": _in_floats(norm),
    "ReduceProd": _product,
    "ReduceLogSum": _in_floats(lambda x, axes: ir.log(ir.reduce_sum(x, axes))),
    "ReduceLogSumExp": _in_floats(log_sum_exp),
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
    return _squeeze(reducer(x, chosen), chosen, keepdims)


def first_extremum(reducer: Reducer, x: Node, axis: int, last: bool = False) -> Node:
    """Its int32 position, with the axis kept. NaN wins."""
    wins = ir.equal(x, reducer(x, [axis])) | ~ir.equal(x, x)
    positions = ir.positions(x.shape[axis], axis, x.ndim)
    if last:
        return ir.reduce_max(ir.where(wins, positions, 0), [axis])
    return ir.reduce_min(ir.where(wins, positions, x.shape[axis]), [axis])


def _arg_extremum(
    reducer: Reducer, _: Context, x: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Node:
    axis = ir.axis_of(axis, x.ndim)
    return _squeeze(ir.cast(first_extremum(reducer, x, axis, bool(select_last_index)), INT64), [axis], keepdims)


@lowers("CumSum", "CumProd")
def cumulative(context: Context, x: Node, axis: Node, *, exclusive: int = 0, reverse: int = 0) -> Node:
    (along,) = context.axes(axis, x.ndim)
    combine, identity = (operator.add, 0) if context.node.op_type == "CumSum" else (operator.mul, 1)
    x = ir.flip(x, along) if reverse else x
    if exclusive and x.size:
        start = ir.full(ir.with_extent(x.shape, along, 1), identity, x.dtype)
        x = ir.concat([start, ir.take_range(x, along, arange(x.shape[along] - 1))], along)
    totals = prefix_scan(combine, x, along)
    return ir.flip(totals, along) if reverse else totals


def _squeeze(x: Node, axes: Sequence[int], keepdims: int) -> Node:
    return x if keepdims else ir.squeeze(x, axes)


for _op_type, _reducer in _REDUCERS.items():
    lowers(_op_type)(functools.partial(_reduce, _reducer))
lowers("ArgMax", gradient=False)(functools.partial(_arg_extremum, ir.reduce_max))
lowers("ArgMin", gradient=False)(functools.partial(_arg_extremum, ir.reduce_min))
