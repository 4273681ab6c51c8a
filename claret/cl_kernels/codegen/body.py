"""The elementwise work that is fused into a kernel, as a small expression graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from claret.cl_kernels.codegen.view import View
from claret.geometry import Combine, DType, Shape


@dataclass(frozen=True, eq=False)
class Expr:
    dtype: DType
    operands: tuple["Expr", ...] = field(default=(), kw_only=True)


@dataclass(frozen=True, eq=False)
class Load(Expr):
    view: View


@dataclass(frozen=True, eq=False)
class Take(Load):
    """A load whose position along one more axis, of this size and stride, is read from `indices`."""

    indices: View
    size: int
    stride: int


@dataclass(frozen=True, eq=False)
class Scalar(Expr):
    value: np.generic


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    code: str  # {0}, {1}: the operands; {T}: the result's type; {KIND}: FLOAT or INTEGER


@dataclass(frozen=True, eq=False)
class Reduce(Expr):
    """Its one operand, combined over the axes that the kernel reduces."""

    combine: Combine


@dataclass(frozen=True, eq=False)
class Root(Expr):
    """The fusion root's result, which the template's own loops compute."""


@dataclass(frozen=True)
class Sink:
    value: Expr
    per_result: bool = field(default=False, kw_only=True)  # in a reduction: once for each total, not each position


@dataclass(frozen=True)
class Store(Sink):
    view: View
    part_stride: int = 0  # where a sum is cut into parts: the distance from one part's result to the next
    shift: tuple[View, int] | None = None  # numbers that are read at run time, and the distance for each unit
    is_summed: bool = False  # whether a later kernel sums these values for each channel, as BatchNorm's does


@dataclass(frozen=True)
class Flag(Sink):
    """Where `value` is true, or is a float that would overflow as float16, lower the run's status word to `code`."""

    status: View
    code: int


@dataclass(frozen=True)
class Body:
    """What a kernel does at each position. Every view in it has the shape of the kernel's loops."""

    sinks: tuple[Sink, ...]

    def expressions(self) -> list[Expr]:
        return topological_order(sink.value for sink in self.sinks)

    def views(self) -> list[View]:
        """Stores come first."""
        views = [sink.view for sink in self.sinks if isinstance(sink, Store)]
        views += [sink.shift[0] for sink in self.sinks if isinstance(sink, Store) and sink.shift]
        for expr in self.expressions():
            if isinstance(expr, Load):
                views += [expr.view, expr.indices] if isinstance(expr, Take) else [expr.view]
        return views

    def roots(self) -> list[Expr]:
        return [expr for expr in self.expressions() if isinstance(expr, Root)]

    def per_result(self) -> "Body":
        return Body(tuple(replace(sink, per_result=True) for sink in self.sinks))

    def rearrange(self, change: Callable[[View], View], substitutes: Mapping[Expr, Expr] | None = None) -> "Body":
        """This body over other loops. Substitutes go in as they are."""
        new = dict(substitutes or {})
        for expr in topological_order((sink.value for sink in self.sinks), stop=new.__contains__):
            if expr in new:
                continue
            if isinstance(expr, Take):
                new[expr] = replace(expr, view=change(expr.view), indices=change(expr.indices))
            elif isinstance(expr, Load):
                new[expr] = replace(expr, view=change(expr.view))
            else:
                new[expr] = replace(expr, operands=tuple(new[operand] for operand in expr.operands))
        sinks = (replace(sink, view=change(sink.view)) if isinstance(sink, Store) else sink for sink in self.sinks)
        return Body(tuple(replace(sink, value=new[sink.value]) for sink in sinks))


def storing_root(view: View, part_stride: int = 0) -> Body:
    return Body((Store(Root(view.dtype), view, part_stride),))


def load(view: View) -> Load:
    return Load(view.dtype, view)


def take_expression(x: View, indices: View, axis: int) -> Take:
    """A gather as an expression, so that it shares a kernel with the work on its result."""
    shape = _splice(x.shape, axis, indices.shape)
    source = replace(x, shape=shape, strides=_splice(x.strides, axis, (0,) * indices.ndim))
    chooser = replace(indices, shape=shape, strides=_splice((0,) * x.ndim, axis, indices.strides))
    return Take(x.dtype, source, chooser, x.shape[axis], x.strides[axis])


def _splice(values: Shape, axis: int, middle: Sequence[int]) -> Shape:
    return (*values[:axis], *middle, *values[axis + 1 :])


def topological_order(results: Iterable[Expr], stop: Callable[[Expr], bool] = lambda _: False) -> list[Expr]:
    """Operands before their users. Expressions that `stop` accepts are listed, but not looked into."""
    done: dict[Expr, None] = {}
    pending = list(results)[::-1]
    while pending:
        expr = pending[-1]
        if missing := [] if stop(expr) else [operand for operand in expr.operands if operand not in done]:
            pending += missing[::-1]
        else:
            done[pending.pop()] = None
    return list(done)
