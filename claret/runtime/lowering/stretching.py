"""Guesses how the ops that have a batch size baked in should take another, from a trace at their own size."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from claret.geometry import INT64, Shape
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.registry import Lowering
from claret.runtime.model.structure import Op

_RECURRENT = ("RNN", "GRU", "LSTM")
_BAKED = ("Reshape", "Flatten", "Expand", "Resize", "Concat", "Add", "Sub", "Mul", *_RECURRENT)


@dataclass(frozen=True)
class Batch:
    names: frozenset[str]  # of the inputs that hold it
    native: int  # the size that the model was exported with
    size: int


@dataclass(frozen=True)
class _Call:
    """One lowering in the trace at the native size."""

    shapes: list[Shape | None]  # of its inputs
    result: Shape
    target: list[int] | None  # what a Reshape or Expand asked for


Calls = dict[tuple[Op, int], _Call]  # by op and by how often it came before


def _target(op: Op, context: Context, inputs: Sequence[Any]) -> list[int] | None:
    return context.ints(inputs[1]) if op.op_type in ("Reshape", "Expand") else None


@dataclass
class Recorder:
    calls: Calls = field(default_factory=dict)
    _seen: Counter[Op] = field(default_factory=Counter)

    def __call__(self, op: Op, lowering: Lowering) -> Lowering:
        def record(context: Context, *inputs: Node | None, **attributes: Any) -> Any:
            result = lowering(context, *inputs, **attributes)
            self._seen[op] += 1
            shape = result.shape if isinstance(result, Node) else ()
            shapes = [x.shape if x else None for x in inputs]
            self.calls[op, self._seen[op]] = _Call(shapes, shape, _target(op, context, inputs))
            return result

        return record if op.op_type in _BAKED else lowering


@dataclass(frozen=True)
class Stretch:
    """One input of an op needs this extent on this axis. A trace and an export both follow these."""

    position: int
    axis: int
    extent: int
    is_shape: bool = False  # the input is the result's shape; otherwise it is a tensor that every sample shares


@dataclass
class Stretcher:
    calls: Calls
    batch: Batch
    stretches: dict[Op, list[Stretch]] = field(default_factory=dict)  # those that have been made
    _seen: Counter[Op] = field(default_factory=Counter)

    def __call__(self, op: Op, lowering: Lowering) -> Lowering:
        self._seen[op] += 1
        if (call := self.calls.get((op, self._seen[op]))) is None:
            return lowering

        def lower(context: Context, *given: Any, **attributes: Any) -> Any:
            inputs = list(given)
            self.stretches[op] = _guess(op, context, inputs, call, self.batch)
            for stretch in self.stretches[op]:
                if op.op_type in ("Reshape", "Flatten"):
                    return ir.reshape(inputs[0], ir.with_extent(call.result, stretch.axis, stretch.extent))
                x = inputs[stretch.position]
                if stretch.is_shape:
                    x = ir.constant(ir.with_extent(tuple(context.ints(x)), stretch.axis, stretch.extent), INT64)
                else:
                    x = _repeat(x, stretch.axis, stretch.extent)
                inputs[stretch.position] = x
            return lowering(context, *inputs, **attributes)

        return lower


def _guess(op: Op, context: Context, inputs: list[Any], call: _Call, batch: Batch) -> list[Stretch]:
    if op.op_type == "Expand":
        return _guess_expand(inputs[0], context.ints(inputs[1]), call, batch)
    axes = zip(inputs, map(_grown_axis, inputs, call.shapes), strict=False)
    grown, axis = next(((x, axis) for x, axis in axes if axis is not None), (inputs[0], None))
    if axis is None or call.target != _target(op, context, inputs):  # or the graph works the shape out itself
        return []
    if op.op_type in ("Reshape", "Flatten"):
        return _guess_reshape(call, axis, batch)
    extent = grown.shape[axis]
    if op.op_type == "Resize":
        has_sizes = len(inputs) == 4 and inputs[3].size == grown.ndim
        return [Stretch(3, axis, extent, is_shape=True)] if has_sizes else []
    if op.op_type == "Concat":  # such as of a class token
        shared = {} if axis == op.attributes["axis"] % grown.ndim else dict.fromkeys(range(len(inputs)), axis)
    elif op.op_type in _RECURRENT:  # the lengths and the first states
        shared = {position: 0 if position == 4 else axis for position, x in enumerate(inputs[4:7], 4) if x}
    else:  # such as the zero state of a recurrence that the exporter unrolled
        back = axis - grown.ndim
        shared = {position: x.ndim + back for position, x in enumerate(inputs) if x.ndim >= -back and x.shape[back] > 1}
    return [Stretch(position, at, extent) for position, at in shared.items() if inputs[position].shape[at] != extent]


def _grown_axis(x: Node | None, native: Shape | None) -> int | None:
    if x is None or native is None or x.ndim != len(native):
        return None
    return next((axis for axis in range(x.ndim) if x.shape[axis] != native[axis]), None)


def _guess_reshape(call: _Call, axis: int, batch: Batch) -> list[Stretch]:
    """The batch goes where as many elements come before it as did in the input."""
    source = call.shapes[0] or ()
    result = call.result
    before = [math.prod(result[:at]) for at in range(len(result))]
    outermost = math.prod(source[:axis])
    innermost = math.prod(source[: axis + 1]) // batch.native
    for place in outermost, innermost:
        for at, extent in enumerate(result):
            if (before[at], extent) == (place, batch.native):
                return [Stretch(1, at, batch.size, is_shape=True)]
    if call.target is None or -1 in call.target or 0 in call.target:
        return []
    merged = [at for at in range(len(result) - 1) if before[at] <= outermost]
    return [Stretch(1, at, result[at] * batch.size // batch.native, is_shape=True) for at in merged[-1:]]


def _guess_expand(x: Node, shape: list[int], call: _Call, batch: Batch) -> list[Stretch]:
    """The shape may follow the batch where the tensor does not, as with a zero state."""
    native_shape = call.target or []
    return [
        Stretch(0, x.ndim + axis, batch.size)
        for axis in range(-min(x.ndim, len(shape), len(native_shape)), 0)
        if x.shape[axis] == native_shape[axis] == batch.native > 1 and shape[axis] == batch.size
    ]


def _repeat(x: Node, axis: int, extent: int) -> Node:
    """The file may hold a copy for each sample of its own batch. They share the gradient, so that they stay equal."""
    first = ir.take_range(x, axis, range(1))
    if x.dtype.kind == "f":
        first = ir.straight_through(ir.reduce_mean(x, [axis]), first)
    return ir.broadcast(first, ir.with_extent(x.shape, axis, extent))
