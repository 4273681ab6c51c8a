"""The IR: a few primitives with known shapes, each beside its numpy kernel and its derivative."""

from claret.runtime.ir.elementwise import (
    absolute,
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atanh,
    bit_and,
    bit_or,
    bit_xor,
    bitcast,
    cast,
    cast_exact,
    ceil,
    clip,
    cos,
    cosh,
    equal,
    erf,
    exp,
    expm1,
    floor,
    hard_tanh,
    in_place_of,
    log,
    log1p,
    maximum,
    minimum,
    mix,
    modulo,
    multiply_add,
    non_finite,
    power,
    relu,
    remainder,
    rint,
    shift_left,
    shift_right,
    sigmoid,
    sign,
    sin,
    sinh,
    softplus,
    sqrt,
    straight_through,
    tan,
    tanh,
    where,
)
from claret.runtime.ir.graph import Check, Graph, reject
from claret.runtime.ir.host import box, host_call, host_results
from claret.runtime.ir.indexing import argsort, gather, random_uniform, scatter
from claret.runtime.ir.leaves import check_indexable, constant, from_sizes, iota, placeholder, state
from claret.runtime.ir.loops import Loop
from claret.runtime.ir.matmuls import matmul, transpose, with_integer_sums
from claret.runtime.ir.node import Kind, Node, Origin, ShapeError, originating
from claret.runtime.ir.recurrence import Recurrence
from claret.runtime.ir.reductions import reduce_max, reduce_mean, reduce_min, reduce_sum, total
from claret.runtime.ir.rows import log_softmax, moments, normalize, softmax
from claret.runtime.ir.views import (
    along,
    axis_of,
    broadcast,
    common_shape,
    concat,
    flip,
    full,
    merge_axes,
    move_axis,
    pad,
    pad_axis,
    permute,
    positions,
    reshape,
    select,
    split,
    squeeze,
    stack,
    take_range,
    take_ranges,
    unsqueeze,
    with_extent,
)
from claret.runtime.ir.windows import conv, conv_input_gradient, max_pool, sum_pool

__all__ = [
    "Check", "Graph", "Kind", "Loop", "Node", "Origin", "Recurrence", "ShapeError", "absolute", "acos", "acosh",
    "along", "argsort", "asin", "asinh", "atan", "atanh", "axis_of", "bit_and", "bit_or", "bit_xor", "bitcast", "box",
    "broadcast", "cast", "cast_exact", "ceil", "check_indexable", "clip", "common_shape", "concat", "constant", "conv",
    "conv_input_gradient", "cos", "cosh", "equal", "erf", "exp", "expm1", "flip", "floor", "from_sizes", "full",
    "gather", "hard_tanh", "host_call", "host_results", "in_place_of", "iota", "log", "log1p", "log_softmax", "matmul",
    "max_pool", "maximum", "merge_axes", "minimum", "mix", "modulo", "moments", "move_axis", "multiply_add",
    "non_finite", "normalize", "originating", "pad", "pad_axis", "permute", "placeholder", "positions", "power",
    "random_uniform", "reduce_max", "reduce_mean", "reduce_min", "reduce_sum", "reject", "relu", "remainder", "reshape",
    "rint", "scatter", "select", "shift_left", "shift_right", "sigmoid", "sign", "sin", "sinh", "softmax", "softplus",
    "split", "sqrt", "squeeze", "stack", "state", "straight_through", "sum_pool", "take_range", "take_ranges", "tan",
    "tanh", "total", "transpose", "unsqueeze", "where", "with_extent", "with_integer_sums",
]  # fmt: skip
