"""Layers, with PyTorch's layouts, defaults and first weights. Each takes its size from its input.

A layer that is called twice shares its weights. They are called `<name>.weight` and so on.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from claret.errors import InputError
from claret.geometry import DType
from claret.runtime.model.declarations import PADDING_ROW, Role
from claret.session.core.options import check_real, check_whole
from claret.session.nn import functions
from claret.session.nn.expression import Scope, shape_text
from claret.session.nn.modules import Container, Initial, Module, new_weight
from claret.session.nn.sizes import Size
from claret.session.nn.tensor import Tensor, expression_of, op

Pair = int | tuple[int, int]


class _Layer(Module):
    """A module that makes its weights when it is first called. Without a name or a parent, it is numbered."""

    name: str | None

    @functools.cached_property
    def _scope(self) -> Scope:
        return Scope(self.name or "", kind=type(self).__name__.lower())

    def _weight(
        self, name: str, shape: tuple[int, ...], dtype: DType, initial: Initial, role: Role = Role.PARAMETER
    ) -> Tensor:
        made: dict[tuple[str, DType], Tensor] = vars(self).setdefault("_weights", {})
        if (name, dtype) not in made:
            made[name, dtype] = new_weight(Scope(name, self._scope), shape, dtype, initial, role)
        if (weight := made[name, dtype]).shape != shape:
            raise InputError(
                f"this {type(self).__name__} has a {name} of shape {list(weight.shape)}, but its input now needs "
                f"{list(shape)}"
            )
        return weight


@dataclass(eq=False)
class Dense(_Layer):
    """A linear layer on the last axis. Its weight has the shape (features, inputs), as in PyTorch's `Linear`.

    Args:
        features: The size of the result's last axis.
        bias: Whether to add one.
        name: What its weights' names start with.
        weight: Another layer's weight to share, such as an `Embedding`'s.

    Example:
        >>> nn.Dense(7)(rows).shape
        ('batch', 7)
    """

    features: int
    bias: bool = True
    _: KW_ONLY
    name: str | None = None
    weight: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        shape = check_whole("features", self.features, 1), _extent(self, x, -1)
        weight = self._weight("weight", shape, x.dtype, _uniform(shape)) if self.weight is None else self.weight
        if weight.shape != shape:
            raise InputError(
                f"this Dense needs a weight of shape {list(shape)}, but shares one of {list(weight.shape)}"
            )
        if not self.bias:
            return x @ weight.T
        bias = self._weight("bias", shape[:1], x.dtype, _uniform(shape))
        return op("Gemm", x, weight, bias, transB=1) if x.ndim == 2 else x @ weight.T + bias


@dataclass(eq=False)
class Conv2d(_Layer):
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
    _rank: ClassVar[int] = 2

    def forward(self, x: Tensor) -> Tensor:
        inputs = _extent(self, x, 1, 2 + self._rank)
        if inputs % self.groups or check_whole("channels", self.channels, 1) % self.groups:
            raise InputError(f"{self.groups} groups do not divide {inputs} input and {self.channels} output channels")
        window = _window(x, self.kernel_size, self.stride, self.padding, self.dilation)
        shape = (self.channels, inputs // self.groups, *window["kernel_shape"])
        weights = [self._weight("weight", shape, x.dtype, _uniform(shape))]
        if self.bias:
            weights.append(self._weight("bias", shape[:1], x.dtype, _uniform(shape)))
        return op("Conv", x, *weights, group=self.groups, dilations=_per_axis(self.dilation, x), **window)


class Conv1d(Conv2d):
    """A convolution on (batch, channels, length). It takes the arguments of `Conv2d`, each as one number.

    Example:
        >>> nn.Conv1d(16, 3, stride=2, padding=1)(image[:, :, 0]).shape
        ('batch', 16, 4)
    """

    _rank = 1


@dataclass(eq=False)
class BatchNorm(_Layer):
    """Normalizes each channel on axis 1 over the batch. `momentum` is the share of each new batch, as in PyTorch.

    Example:
        >>> normalized = nn.BatchNorm(momentum=0.01)(image)
    """

    eps: float = 1e-5
    momentum: float = 0.1
    _: KW_ONLY
    name: str | None = None

    def forward(self, x: Tensor) -> Tensor:
        shape = (_extent(self, x, 1),)
        weights = [
            self._weight("weight", shape, x.dtype, 1),
            self._weight("bias", shape, x.dtype, 0),
            self._weight("running_mean", shape, x.dtype, 0, Role.STATISTIC),
            self._weight("running_var", shape, x.dtype, 1, Role.STATISTIC),
        ]
        return op("BatchNormalization", x, *weights, epsilon=float(self.eps), momentum=1.0 - self.momentum)


@dataclass(eq=False)
class LayerNorm(_Layer):
    """Normalizes over the last axis, and learns a scale and, unless `bias` is false, a bias.

    Example:
        >>> normalized = nn.LayerNorm()(rows)
    """

    eps: float = 1e-5
    _: KW_ONLY
    name: str | None = None
    bias: bool = True

    def forward(self, x: Tensor) -> Tensor:
        shape = (_extent(self, x, -1),)
        weights = [self._weight("weight", shape, x.dtype, 1)]
        if self.bias:
            weights.append(self._weight("bias", shape, x.dtype, 0))
        return op("LayerNormalization", x, *weights, epsilon=float(self.eps))


@dataclass(eq=False)
class RMSNorm(_Layer):
    """Divides by the root mean square over the last axis, and scales by its weight plus `offset` (1 in Gemma).

    Example:
        >>> normalized = nn.RMSNorm(1e-5)(rows)
    """

    eps: float = 1e-6
    _: KW_ONLY
    name: str | None = None
    offset: float = 0.0

    def forward(self, x: Tensor) -> Tensor:
        weight = self._weight("weight", (_extent(self, x, -1),), x.dtype, 1 - self.offset)
        return op("RMSNormalization", x, weight + self.offset if self.offset else weight, epsilon=float(self.eps))


@dataclass(eq=False)
class Embedding(_Layer):
    """A table of `count` rows with `features` elements each, which indices pick from.

    The row `padding_idx` gets no gradient from being picked, as in PyTorch.

    Example:
        >>> nn.Embedding(1000, 8)(nn.Input("ids", (None, 5), np.int64)).shape
        ('batch', 5, 8)
    """

    count: int
    features: int
    padding_idx: int | None = None
    _: KW_ONLY
    name: str | None = None
    dtype: DTypeLike = np.float32

    @property
    def weight(self) -> Tensor:
        """The table, which a `Dense` may share."""
        shape = check_whole("count", self.count, 1), check_whole("features", self.features, 1)
        return self._weight("weight", shape, np.dtype(self.dtype), lambda random, size: random.normal(size=size))

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype.kind not in "iu":
            raise InputError(f"Embedding needs integers, but gets {x.dtype}; give nn.Input a dtype")
        rows = self.weight[x]
        if self.padding_idx is not None:
            if not -self.count <= self.padding_idx < self.count:
                raise InputError(f"the padding index {self.padding_idx} is not among the {self.count} rows")
            expression_of(rows).declarations = {PADDING_ROW: self.padding_idx % self.count}
        return rows


@dataclass(eq=False)
class Dropout:
    """In a training step, sets the share `p` of the elements to zero, and scales the others up.

    Example:
        >>> thinned = nn.Dropout(0.1)(rows)
    """

    p: float = 0.5

    def __call__(self, x: Tensor) -> Tensor:
        share = check_real("p", self.p, below=1)
        return op("Dropout", x, ratio=share) if share else x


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
        settings: dict[str, Any] = _window(x, self.kernel_size, self.stride or self.kernel_size, self.padding, 1) | more
        return op(op_type, x, **settings)


class AvgPool2d(MaxPool2d):
    """The mean of each window. It takes the arguments of `MaxPool2d`.

    Example:
        >>> nn.AvgPool2d(4)(image).shape
        ('batch', 3, 2, 2)
    """

    def __call__(self, x: Tensor) -> Tensor:
        return self._pool(x, "AveragePool", count_include_pad=1)


class Sequential(Container):
    """Layers and functions, one after another. In a `Module` they are named by their positions, as in PyTorch.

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
        raise InputError(
            f"{kind} needs floats with {rank or 'at least 2'} axes, but gets {x.dtype}{shape_text(x.shape)}"
        )
    if isinstance(extent := x.shape[axis], Size):
        raise InputError(f"{kind} needs a fixed size on axis {axis}, but gets the shape {shape_text(x.shape)}")
    return int(extent)


def _uniform(shape: Sequence[int]) -> Initial:
    """PyTorch's first values for a weight of this shape, and for its bias."""
    bound = 1 / math.sqrt(math.prod(shape[1:]))
    return lambda random, size: random.uniform(-bound, bound, size)


def _per_axis(value: Pair, x: Tensor) -> list[int]:
    values = [int(n) for n in np.ravel(value)]
    if len(values) not in (1, x.ndim - 2):
        raise InputError(f"{value} must be one number, or one for each of {x.ndim - 2} axes")
    return values * (x.ndim - 2) if len(values) == 1 else values


def _window(x: Tensor, kernel: Pair, stride: Pair, padding: Pair, dilation: Pair) -> dict[str, Any]:
    sizes, strides, pads, gaps = (_per_axis(value, x) for value in (kernel, stride, padding, dilation))
    for extent, size, pad, gap in zip(x.shape[2:], sizes, pads, gaps, strict=True):
        if not isinstance(extent, Size) and extent + 2 * pad <= gap * (size - 1):
            raise InputError(f"a window of {sizes} does not fit in the shape {shape_text(x.shape)}")
    return {"kernel_shape": sizes, "strides": strides, "pads": pads * 2}
