"""If, Loop and Scan. The branch that is taken is traced in line, as is each trip of a loop that does not roll."""

import itertools
from collections.abc import Sequence

from claret import limits
from claret.errors import ModelError
from claret.geometry import BOOL, FLOAT32, INT64, OBJECT
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.registry import UnsupportedError, lowers
from claret.runtime.lowering.rolling import roll
from claret.runtime.lowering.tracer import Subgraph
from claret.runtime.lowering.values import Value, tensor
from claret.runtime.model.tensors import spec_of_type, working_dtype


@lowers("If")
def if_(context: Context, condition: Node, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
    return then_branch() if context.number(condition) else else_branch()


@lowers("Loop")
def loop(
    context: Context, most: Node | None = None, going: Node | None = None, *initial: Value, body: Subgraph
) -> list[Value]:
    carried = list(initial)
    trips = list[Sequence[Value]]()
    still_going = ir.full(going.shape if going else (), 1, BOOL)
    limit = None if most is None else context.number(most)

    def any_trip(trip: Node, values: Sequence[Node]) -> list[Value]:
        return body(ir.cast(trip, INT64), still_going, *values)

    if (going is None or context.number(going)) and (results := roll(context, body, limit, initial, any_trip)):
        return list(results)
    for trip in itertools.count() if limit is None else range(limit):
        if going is not None and not context.number(going):
            break
        _check_trips(context, trip + 1)
        condition, *values = body(ir.constant(trip, INT64), still_going, *carried)
        going = tensor(condition)
        carried = values[: len(carried)]
        trips.append(values[len(carried) :])
    return [*carried, *_stack_trips(trips, body, 1 + len(carried))]


@lowers("Scan")
def scan(
    context: Context,
    *inputs: Node | None,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Node]:
    if context.opset < 9:
        return _scan_each_sample(context, inputs[0], list(map(tensor, inputs[1:])), body, num_scan_inputs, directions)
    tensors = list(map(tensor, inputs))
    states = len(inputs) - num_scan_inputs
    for at, axis in enumerate(scan_input_axes, states):
        tensors[at] = ir.move_axis(tensors[at], ir.axis_of(axis, tensors[at].ndim), 0)
    _check_trips(context, tensors[-1].shape[0])
    results = _scan(context, tensors, body, states, scan_input_directions)
    for at, backwards in enumerate(scan_output_directions, states):
        results[at] = ir.flip(results[at], 0) if backwards else results[at]
    for at, axis in enumerate(scan_output_axes, states):
        results[at] = ir.move_axis(results[at], 0, ir.axis_of(axis, results[at].ndim))
    return results


def _check_trips(context: Context, count: int) -> None:
    if count > limits.max_loop_trips:
        raise ModelError(limits.exceeded("max_loop_trips", f"{context.origin} makes at least {count:,} trips"))


def _scan(context: Context, inputs: list[Node], body: Subgraph, states: int, directions: Sequence[int]) -> list[Node]:
    carried = inputs[:states]
    scanned = [ir.flip(x, 0) if back else x for x, back in itertools.zip_longest(inputs[states:], directions)]
    lengths = [x.shape[0] for x in scanned]
    if any(length != lengths[0] for length in lengths):
        raise ir.ShapeError(f"the scanned inputs must have one length, but have {sorted(set(lengths))}")

    def any_trip(trip: Node, values: Sequence[Node]) -> list[Value]:
        return [ir.full((), 1, BOOL), *body(*values, *(ir.gather(x, trip, 0) for x in scanned))]

    if rolled := roll(context, body, lengths[0], carried, any_trip):
        return rolled
    trips: list[Sequence[Value]] = []
    for trip in range(lengths[0]):
        results = body(*carried, *(ir.select(x, 0, trip) for x in scanned))
        carried = list(map(tensor, results[:states]))
        trips.append(results[states:])
    return carried + _stack_trips(trips, body, states)


def _scan_each_sample(
    context: Context, lengths: Node | None, inputs: list[Node], body: Subgraph, scanned: int, directions: Sequence[int]
) -> list[Node]:
    """Opset 8, where every tensor has a batch axis, and each sample a length of its own."""
    states = len(inputs) - scanned
    batch, longest, *_ = inputs[-1].shape
    if not batch:
        raise UnsupportedError("an empty batch in opset 8")
    samples = []
    for sample, length in enumerate(context.ints(lengths) if lengths else [longest] * batch):
        rows = [ir.select(x, 0, sample) for x in inputs]
        results = _scan(
            context,
            rows[:states] + [ir.take_range(x, 0, range(length)) for x in rows[states:]],
            body,
            states,
            directions,
        )
        samples.append(results[:states] + [ir.pad_axis(y, 0, 0, longest - length) for y in results[states:]])
    return [ir.stack(parts, 0) for parts in zip(*samples, strict=True)]


def _stack_trips(trips: list[Sequence[Value]], body: Subgraph, first: int) -> list[Node]:
    """The body's outputs from `first` on, over all trips. With no trips, only their declared types are known."""
    if trips:
        return [ir.stack(list(map(tensor, parts)), 0) for parts in zip(*trips, strict=True)]
    specs = (spec_of_type("", declared) for declared in body.body.output_types[first:])
    return [
        ir.full(
            (0, *(extent if isinstance(extent, int) else 0 for extent in spec.shape or ())),
            0,
            FLOAT32 if spec.dtype == OBJECT else working_dtype(spec.dtype),
        )
        for spec in specs
    ]
