"""The language of networks, heads, losses and optimizers."""

from claret.session.nn.attention import KVCache, Rotary, attention, merge_heads, split_heads
from claret.session.nn.functions import (
    arange,
    concat,
    cos,
    exp,
    expand,
    expm1,
    flatten,
    gather,
    gelu,
    leaky_relu,
    log,
    log1p,
    log_softmax,
    max,
    maximum,
    mean,
    minimum,
    one_hot,
    relu,
    reshape,
    resize,
    select,
    sigmoid,
    sign,
    silu,
    sin,
    softmax,
    softplus,
    sqrt,
    sum,
    tanh,
    transpose,
    unsqueeze,
    where,
)
from claret.session.nn.graph import Input, build
from claret.session.nn.layers import (
    AvgPool2d,
    BatchNorm,
    Conv1d,
    Conv2d,
    Dense,
    Dropout,
    Embedding,
    LayerNorm,
    MaxPool2d,
    RMSNorm,
    Sequential,
    global_avg_pool,
)
from claret.session.nn.modules import Module, parameter
from claret.session.nn.tensor import Tensor, constant, op, op_outputs
from claret.session.nn.transfer import attach
from claret.session.nn.weights import Weights

__all__ = [
    "AvgPool2d", "BatchNorm", "Conv1d", "Conv2d", "Dense", "Dropout", "Embedding", "Input", "KVCache", "LayerNorm",
    "MaxPool2d", "Module", "RMSNorm", "Rotary", "Sequential", "Tensor", "Weights", "arange", "attach", "attention",
    "build", "concat", "constant", "cos", "exp", "expand", "expm1", "flatten", "gather", "gelu", "global_avg_pool",
    "leaky_relu", "log", "log1p", "log_softmax", "max", "maximum", "mean", "merge_heads", "minimum", "one_hot", "op",
    "op_outputs", "parameter", "relu", "reshape", "resize", "select", "sigmoid", "sign", "silu", "sin", "softmax",
    "softplus", "split_heads", "sqrt", "sum", "tanh", "transpose", "unsqueeze", "where",
]  # fmt: skip
