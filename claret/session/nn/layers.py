"""Layers, with PyTorch's layouts, defaults and first weights. Each takes its size from its input.

A layer that is called twice shares its weights. They are called `<name>.weight` and so on.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import DTypeLike

from claret.errors import InputError
from claret.geometry import Array
from claret.session.core.options import check_real, check_whole
from claret.session.nn import functions
from claret.session.nn.graph import Dims, Tensor, Writer

Pair = int | tuple[int, int]


@dataclass(eq=False)
class Dense:
    """A linear layer on the last axis.

    Args:
        features: The size of the result's last axis.
        bias: Whether to add one.
        name: What its weights' names start with.

    Example:
        >>> nn.Dense(7)(rows).shape
        ('batch', 7)
    """

    features: int
    bias: bool = True
    _: KW_ONLY
    name: str | None = None

    def __call__(self, x: Tensor) -> Tensor:
        shape = check_whole("features", self.features, 1), _extent(self, x, -1)

        def emit(w: Writer, name: str) -> str:
            weight, *bias = w.weights(self, self.name, x.dtype, **_affine(w, shape, self.bias))
            if x.ndim == 2 and bias:
                return w.node("Gemm", name, weight, *bias, transB=1)
            product = w.node("MatMul", name, w.node("Transpose", weight, perm=[1, 0]))
            return w.node("Add", product, *bias) if bias else product

        return x.then(emit, (*x.shape[:-1], self.features))


@dataclass(eq=False)
class Conv2d:
    """A convolution on (batch, channels, height, width). A size is a number, or a pair for the two axes.

    Args:
        channels: How many the result has.
        kernel_size: The window's size.
        stride: The window's step.
        padding: Zeros on each side.
        dilation: The step within the window.
        groups: Into how many parts the channels are divided.
        bias: Whether to add one.
        name: What its weights' names start with.

    Example:
        >>> nn.Conv2d(16, 3, stride=2, padding=1)(image).shape
        ('batch', 16, 4, 4)
    """

    channels: int
    kernel_size: Pair
    stride: Pair = 1
    padding: Pair = 0
    dilation: Pair = 1
    groups: int = 1
    bias: bool = True
    _: KW_ONLY
    name: str | None = None

    def __call__(self, x: Tensor) -> Tensor:
        inputs, (positions, window) = (
            _extent(self, x, 1, 4),
            _window(x, self.kernel_size, self.stride, self.padding, self.dilation),
        )
        if inputs % self.groups or check_whole("channels", self.channels, 1) % self.groups:
            raise InputError(f"{self.groups} groups do not divide {inputs} input and {self.channels} output channels")
        shape = (self.channels, inputs // self.groups, *window["kernel_shape"])

        def emit(w: Writer, name: str) -> str:
            weights = w.weights(self, self.name, x.dtype, **_affine(w, shape, self.bias))
            return w.node("Conv", name, *weights, group=self.groups, dilations=_pair(self.dilation), **window)

        return x.then(emit, (x.shape[0], self.channels, *positions))


@dataclass(eq=False)
class BatchNorm:
    """Normalizes each channel on axis 1 over the batch. `momentum` is the share of each new batch, as in PyTorch.

    Example:
        >>> normalized = nn.BatchNorm(momentum=0.01)(image)
    """

    eps: float = 1e-5
    momentum: float = 0.1
    _: KW_ONLY
    name: str | None = None

    def __call__(self, x: Tensor) -> Tensor:
        size = _extent(self, x, 1)
        ones, zeros = (lambda: np.ones(size)), (lambda: np.zeros(size))

        def emit(w: Writer, name: str) -> str:
            weights = w.weights(self, self.name, x.dtype, weight=ones, bias=zeros, running_mean=zeros, running_var=ones)
            return w.node("BatchNormalization", name, *weights, epsilon=float(self.eps), momentum=1.0 - self.momentum)

        return x.then(emit)


@dataclass(eq=False)
class LayerNorm:
    """Normalizes over the last axis, and learns a scale and a bias.

    Example:
        >>> normalized = nn.LayerNorm()(rows)
    """

    eps: float = 1e-5
    _: KW_ONLY
    name: str | None = None

    def __call__(self, x: Tensor) -> Tensor:
        size = _extent(self, x, -1)

        def emit(w: Writer, name: str) -> str:
            scale, bias = w.weights(self, self.name, x.dtype, weight=lambda: np.ones(size), bias=lambda: np.zeros(size))
            if w.opset >= 17:
                return w.node("LayerNormalization", name, scale, bias, epsilon=float(self.eps))
            centred = w.node("Sub", name, w.node("ReduceMean", name, axes=[x.ndim - 1]))
            variance = w.node("ReduceMean", w.node("Mul", centred, centred), axes=[x.ndim - 1])
            spread = w.node("Sqrt", w.node("Add", variance, w.constant(self.eps, x.dtype)))
            return w.node("Add", w.node("Mul", w.node("Div", centred, spread), scale), bias)

        return x.then(emit)


@dataclass(eq=False)
class Embedding:
    """A table of `count` rows with `features` elements each, which indices pick from.

    Example:
        >>> nn.Embedding(1000, 8)(nn.Input("ids", (None, 5), np.int64)).shape
        ('batch', 5, 8)
    """

    count: int
    features: int
    _: KW_ONLY
    name: str | None = None
    dtype: DTypeLike = np.float32

    def __call__(self, x: Tensor) -> Tensor:
        if x.dtype.kind not in "iu":
            raise InputError(f"Embedding needs integers, but gets {x.dtype}; give nn.Input a dtype")

        def emit(w: Writer, name: str) -> str:
            (table,) = w.weights(
                self, self.name, np.dtype(self.dtype), weight=lambda: w.random.normal(size=(self.count, self.features))
            )
            return w.node("Gather", table, name)

        return x.astype(np.int64).then(emit, (*x.shape, self.features), np.dtype(self.dtype))


@dataclass(eq=False)
class Dropout:
    """In a training step, sets the share `p` of the elements to zero, and scales the others up.

    Example:
        >>> thinned = nn.Dropout(0.1)(rows)
    """

    p: float = 0.5

    def __call__(self, x: Tensor) -> Tensor:
        p = check_real("p", self.p, below=1)
        return x.then(
            lambda w, name: (
                w.node("Dropout", name, ratio=p) if w.opset < 12 else w.node("Dropout", name, w.constant(p, np.float32))
            )
        )


@dataclass(eq=False)
class MaxPool2d:
    """The largest value in each window. The stride is the kernel size by default.

    Example:
        >>> nn.MaxPool2d(2)(image).shape
        ('batch', 3, 4, 4)
    """

    kernel_size: Pair
    stride: Pair | None = None
    padding: Pair = 0

    def __call__(self, x: Tensor) -> Tensor:
        return self._pool(x, "MaxPool")

    def _pool(self, x: Tensor, op_type: str, **more: int) -> Tensor:
        _extent(self, x, 1, 4)
        positions, window = _window(x, self.kernel_size, self.stride or self.kernel_size, self.padding, 1)
        return x.then(lambda w, name: w.node(op_type, name, **window, **more), (*x.shape[:2], *positions))


class AvgPool2d(MaxPool2d):
    """The mean of each window. It takes the arguments of `MaxPool2d`.

    Example:
        >>> nn.AvgPool2d(4)(image).shape
        ('batch', 3, 2, 2)
    """

    def __call__(self, x: Tensor) -> Tensor:
        return self._pool(x, "AveragePool", count_include_pad=1)


class Sequential:
    """Layers and functions, one after another.

    Example:
        >>> nn.Sequential(nn.flatten, nn.Dense(32), nn.relu, nn.Dense(10))(image).shape
        ('batch', 10)
    """

    def __init__(self, *layers: Callable[[Tensor], Tensor]) -> None:
        self.layers = layers

    def __call__(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


def global_avg_pool(x: Tensor) -> Tensor:
    """The mean of each channel: from (batch, channels, ...) to (batch, channels).

    Example:
        >>> nn.global_avg_pool(image).shape
        ('batch', 3)
    """
    return functions.mean(x, range(2, x.ndim))


def _extent(layer: object, x: Tensor, axis: int, rank: int | None = None) -> int:
    kind = type(layer).__name__
    if not isinstance(x, Tensor):
        raise InputError(f"{kind} must be called on a claret.nn tensor, not {type(x).__name__}")
    if x.ndim < 2 or x.ndim != (rank or x.ndim) or x.dtype.kind != "f":
        raise InputError(f"{kind} needs floats with {rank or 'at least 2'} axes, but gets {x.dtype}{list(x.shape)}")
    if not isinstance(extent := x.shape[axis], int):
        raise InputError(f"{kind} needs a fixed size on axis {axis}, but gets the shape {list(x.shape)}")
    if vars(layer).setdefault("_inputs", extent) != extent and hasattr(layer, "name"):
        raise InputError(f"this {kind} has weights for {vars(layer)['_inputs']} inputs, but is now given {extent}")
    return extent


def _affine(writer: Writer, shape: Sequence[int], bias: bool) -> dict[str, Callable[[], Array]]:
    bound = 1 / math.sqrt(math.prod(shape[1:]))
    makers = {"weight": lambda: writer.random.uniform(-bound, bound, shape)}
    return makers | ({"bias": lambda: writer.random.uniform(-bound, bound, shape[:1])} if bias else {})


def _pair(value: Pair) -> list[int]:
    return [value, value] if isinstance(value, int) else list(value)


def _window(x: Tensor, kernel: Pair, stride: Pair, padding: Pair, dilation: Pair) -> tuple[Dims, dict[str, list[int]]]:
    axes = zip(x.shape[2:], *map(_pair, (kernel, stride, padding, dilation)), strict=True)
    positions = tuple(
        (n + 2 * pad - gap * (size - 1) - 1) // step + 1 if isinstance(n, int) else None
        for n, size, step, pad, gap in axes
    )
    if any(count is not None and count < 1 for count in positions):
        raise InputError(f"a window of {_pair(kernel)} does not fit in the shape {list(x.shape)}")
    return positions, {"kernel_shape": _pair(kernel), "strides": _pair(stride), "pads": _pair(padding) * 2}
