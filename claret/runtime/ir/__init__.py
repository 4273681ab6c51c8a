"""The IR: a few primitives with concrete shapes, each beside its numpy kernel and its derivative."""

from claret.runtime.ir.elementwise import (
    absolute,
    cast,
    ceil,
    clip,
    cos,
    equal,
    erf,
    exp,
    expm1,
    floor,
    log,
    log1p,
    maximum,
    minimum,
    mix,
    non_finite,
    power,
    relu,
    rint,
    sigmoid,
    sign,
    sin,
    sqrt,
    tanh,
    where,
)
from claret.runtime.ir.graph import Check, Graph, Guard, reject
from claret.runtime.ir.host import host_call
from claret.runtime.ir.indexing import gather, random_uniform, scatter_add
from claret.runtime.ir.leaves import constant, iota, placeholder, state
from claret.runtime.ir.node import Kind, Node, Origin, ShapeError, originating
from claret.runtime.ir.products import matmul, transposed
from claret.runtime.ir.reductions import reduce_max, reduce_mean, reduce_min, reduce_sum, total
from claret.runtime.ir.rows import log_softmax, moments, normalize, softmax
from claret.runtime.ir.views import (
    along,
    axis_of,
    broadcast,
    common_shape,
    concat,
    full,
    move_axis,
    pad,
    pad_axis,
    permute,
    positions,
    replaced,
    reshape,
    select,
    split,
    stack,
    take_range,
    take_ranges,
)
from claret.runtime.ir.windows import conv, conv_input_gradient, max_pool, sum_pool

__all__ = [
    "Check", "Graph", "Guard", "Kind", "Node", "Origin", "ShapeError", "absolute", "along", "axis_of", "broadcast",
    "cast", "ceil", "clip", "common_shape", "concat", "constant", "conv", "conv_input_gradient", "cos",
    "equal", "erf", "exp", "expm1", "floor", "full", "gather", "host_call", "iota", "log", "log1p", "log_softmax",
    "matmul", "max_pool", "maximum", "minimum", "mix", "moments", "move_axis", "non_finite", "normalize",
    "originating", "pad", "pad_axis", "permute", "placeholder", "positions", "power", "random_uniform", "reduce_max",
    "reduce_mean", "reduce_min", "reduce_sum", "reject", "relu", "replaced", "reshape", "rint", "scatter_add", "select",
    "sigmoid", "sign", "sin", "softmax", "split", "sqrt", "stack", "state", "sum_pool", "take_range", "take_ranges",
    "tanh", "total", "transposed", "where",
]  # fmt: skip
