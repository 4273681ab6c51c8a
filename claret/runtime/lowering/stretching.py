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
        def recorded(context: Context, *inputs: Node | None, **attributes: Any) -> Any:
            result = lowering(context, *inputs, **attributes)
            self._seen[op] += 1
            shape = result.shape if isinstance(result, Node) else ()
            shapes = [x.shape if x else None for x in inputs]
            self.calls[op, self._seen[op]] = _Call(shapes, shape, _target(op, context, inputs))
            return result

        return recorded if op.op_type in _BAKED else lowering


@dataclass
class Stretcher:
    calls: Calls
    batch: Batch
    _seen: Counter[Op] = field(default_factory=Counter)

    def __call__(self, op: Op, lowering: Lowering) -> Lowering:
        self._seen[op] += 1
        if (call := self.calls.get((op, self._seen[op]))) is None:
            return lowering

        def stretched(context: Context, *inputs: Any, **attributes: Any) -> Any:
            if op.op_type == "Expand":
                return lowering(context, _fitted_to(inputs[0], context.ints(inputs[1]), call, self.batch), inputs[1])
            axes = list(map(_grown_axis, inputs, call.shapes))
            axis = next((axis for axis in axes if axis is not None), None)
            if axis is None or call.target != _target(op, context, inputs):  # or the graph works the shape out itself
                return lowering(context, *inputs, **attributes)
            if op.op_type in ("Reshape", "Flatten"):
                shape = _stretched_shape(call, axis, self.batch)
                return ir.reshape(inputs[0], shape) if shape else lowering(context, *inputs, **attributes)
            return lowering(context, *_BAKED[op.op_type](context, list(inputs), axes, axis), **attributes)

        return stretched


def _grown_axis(x: Node | None, native: Shape | None) -> int | None:
    if x is None or native is None or x.ndim != len(native):
        return None
    return next((axis for axis in range(x.ndim) if x.shape[axis] != native[axis]), None)


def _stretched_shape(call: _Call, axis: int, batch: Batch) -> Shape | None:
    """The batch goes where as many elements come before it as did in the input. None leaves the op as it is."""
    source, result = call.shapes[0] or (), call.result
    before = [math.prod(result[:at]) for at in range(len(result))]
    outermost, innermost = math.prod(source[:axis]), math.prod(source[: axis + 1]) // batch.native
    for place in outermost, innermost:
        for at, extent in enumerate(result):
            if (before[at], extent) == (place, batch.native):
                return ir.with_extent(result, at, batch.size)
    if call.target is None or -1 in call.target or 0 in call.target:
        return None
    merged = max((at for at in range(len(result) - 1) if before[at] <= outermost), default=None)
    return None if merged is None else ir.with_extent(result, merged, result[merged] * batch.size // batch.native)


_Operands = list[Any]


def _resize_sizes(context: Context, inputs: _Operands, _: list[int | None], axis: int) -> _Operands:
    if len(inputs) == 4 and inputs[3].size == inputs[0].ndim:
        inputs[3] = ir.constant(ir.with_extent(tuple(context.ints(inputs[3])), axis, inputs[0].shape[axis]), INT64)
    return inputs


def _shared_parts(context: Context, inputs: _Operands, axes: list[int | None], axis: int) -> _Operands:
    """Such as a class token, which every sample gets."""
    grown = inputs[axes.index(axis)]
    if axis == context.node.attributes["axis"] % grown.ndim:
        return inputs
    return [_for_every_sample(x, axis, grown.shape[axis]) for x in inputs]


def _shared_operands(_: Context, inputs: _Operands, axes: list[int | None], axis: int) -> _Operands:
    """Such as the zero state of a recurrence that the exporter unrolled."""
    grown = inputs[axes.index(axis)]
    back, size = axis - grown.ndim, grown.shape[axis]
    return [_for_every_sample(x, x.ndim + back, size) if x.ndim >= -back and x.shape[back] > 1 else x for x in inputs]


def _fitted_to(x: Node, shape: list[int], call: _Call, batch: Batch) -> Node:
    """What Expand is given, where the shape follows the batch and the tensor does not, as a zero state may not."""
    native_shape = call.target or []
    for axis in range(-min(x.ndim, len(shape), len(native_shape)), 0):
        if x.shape[axis] == native_shape[axis] == batch.native > 1 and shape[axis] == batch.size:
            x = _for_every_sample(x, x.ndim + axis, batch.size)
    return x


def _initial_states(_: Context, inputs: _Operands, __: list[int | None], axis: int) -> _Operands:
    size = inputs[0].shape[axis]
    lengths = [x and _for_every_sample(x, 0, size) for x in inputs[4:5]]
    states = [x and _for_every_sample(x, axis, size) for x in inputs[5:7]]
    return [*inputs[:4], *lengths, *states, *inputs[7:]]


def _for_every_sample(x: Node, axis: int, size: int) -> Node:
    """The file may hold a copy for each sample of its own batch. They share the gradient, so that they stay equal."""
    if x.shape[axis] == size:
        return x
    first = ir.take_range(x, axis, range(1))
    if x.dtype.kind == "f":
        first = ir.straight_through(ir.reduce_mean(x, [axis]), first)
    return ir.broadcast(first, ir.with_extent(x.shape, axis, size))


_BAKED: dict[str, Any] = {
    "Reshape": None,
    "Flatten": None,
    "Expand": None,
    "Resize": _resize_sizes,
    "Concat": _shared_parts,
    **dict.fromkeys(("Add", "Sub", "Mul"), _shared_operands),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), _initial_states),
}
