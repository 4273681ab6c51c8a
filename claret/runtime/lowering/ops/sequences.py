"""Sequences and optionals. They exist only during the trace, as tuples and None."""

from claret.geometry import INT64
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.registry import lower_directly, lower_without_gradient, lowers
from claret.runtime.lowering.tracer import Subgraph
from claret.runtime.lowering.values import Value, tensor

Tensors = tuple[Node, ...]

lower_directly(SequenceConstruct=lambda *items: items, Optional=lambda value=None, type=None: value)
lower_without_gradient(
    SequenceEmpty=lambda dtype=None: (),
    SequenceLength=lambda items: ir.constant(len(items), INT64),
    OptionalHasElement=lambda value=None: ir.constant(value is not None),
)


@lowers("OptionalGetElement")
def optional_get_element(_: Context, value: Value) -> Value:
    if value is None:
        raise ir.ShapeError("the optional is empty")
    return value


def _position(context: Context, items: Tensors, position: Node, last: int) -> int:
    at = context.number(position)
    if not -len(items) <= at <= last:
        raise ir.ShapeError(f"the position {at} is out of range for a sequence of {len(items)}")
    return at + len(items) if at < 0 else at


@lowers("SequenceAt")
def sequence_at(context: Context, items: Tensors, position: Node) -> Node:
    return items[_position(context, items, position, len(items) - 1)]


@lowers("SequenceInsert")
def sequence_insert(context: Context, items: Tensors, item: Node, position: Node | None = None) -> Tensors:
    at = len(items) if position is None else _position(context, items, position, len(items))
    return (*items[:at], item, *items[at:])


@lowers("SequenceErase")
def sequence_erase(context: Context, items: Tensors, position: Node | None = None) -> Tensors:
    at = _position(context, items, position or ir.constant(-1), len(items) - 1)
    return items[:at] + items[at + 1 :]


@lowers("ConcatFromSequence")
def concat_from_sequence(_: Context, items: Tensors, *, axis: int, new_axis: int = 0) -> Node:
    if not items:
        raise ir.ShapeError("the sequence is empty")
    return (ir.stack if new_axis else ir.concat)(items, ir.axis_of(axis, items[0].ndim + new_axis))


@lowers("SplitToSequence")
def split_to_sequence(
    context: Context, x: Node, split: Node | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensors:
    axis = ir.axis_of(axis, x.ndim)
    if split is not None and split.ndim:
        return tuple(ir.split(x, axis, context.ints(split)))
    size = 1 if split is None else context.number(split)
    positions = range(x.shape[axis])
    parts = (ir.take_range(x, axis, positions[start : start + size]) for start in positions[::size])
    return tuple(part if split or keepdims else ir.squeeze(part, [axis]) for part in parts)


@lowers("SequenceMap")
def sequence_map(_: Context, items: Tensors, *others: Value, body: Subgraph) -> list[Value]:
    if any(isinstance(other, tuple) and len(other) != len(items) for other in others):
        raise ir.ShapeError("the sequences differ in length")
    results = [body(x, *(o[at] if isinstance(o, tuple) else o for o in others)) for at, x in enumerate(items)]
    return [tuple(tensor(result[at]) for result in results) for at in range(len(body.body.outputs))]
