"""Traces the body of a Loop or a Scan once for all its trips, where they all take the same course."""

from collections.abc import Callable, Sequence

from claret import limits
from claret.errors import ClaretError
from claret.geometry import INT32
from claret.runtime import ir
from claret.runtime.ir import Check, Kind, Node
from claret.runtime.ir.custom import CUSTOM
from claret.runtime.ir.elementwise import CAST
from claret.runtime.ir.evaluate import LeafReader, evaluate
from claret.runtime.ir.loops import LOOP, Loop
from claret.runtime.ir.views import before_views, uniform_value
from claret.runtime.lowering.context import Context, TripsDifferError
from claret.runtime.lowering.tracer import Subgraph
from claret.runtime.lowering.values import Value
from claret.symbolic import is_symbolic

_MOST_UNROLLED_TRIPS = 64  # so few are planned quickly, and fuse across trips

# From the trip's number and the carried values, to whether to go on, the next carried values, and the items to stack.
Trip = Callable[[Node, Sequence[Node]], Sequence[Value]]


def roll(
    context: Context, body: Subgraph, most: int | None, initial: Sequence[Value], trace: Trip
) -> list[Node] | None:
    """The last carried values and the stacked items, or None if the loop must be unrolled."""
    starts = [value for value in initial if isinstance(value, Node)]
    if not (most is None or _is_long(most)) or len(starts) < len(initial) or body.tracer.adapts:
        return None
    try:
        with context.tracing_once(loop := Loop()) as checks:
            carried = list(map(loop.carry, starts))
            values = trace(loop.trip, carried)
            results = [value for value in values if isinstance(value, Node)]
            if len(results) < len(values) or not _keeps_types(carried, results[1:]):
                raise TripsDifferError
            if _needs_unrolling(loop, [*results, *(check.failed for check in checks)]):
                raise TripsDifferError
            going, *following = results[: 1 + len(carried)]
            bounds = _bounds(context, loop, going, dict(zip(carried, following, strict=True)), starts)
    except TripsDifferError:
        return None
    trips = min(bounds if most is None else [*bounds, most], default=0)  # under guards, so that it stays a plain size
    if not _is_long(trips) or trips > limits.max_loop_trips:
        return None

    failures = [loop.carry(ir.full((), -1, INT32)) for _ in checks]  # the first trip in which each check failed
    for check, first in zip(checks, failures, strict=True):
        failed = ir.total(ir.cast(check.failed, INT32)) > 0 if check.failed.ndim else check.failed
        following.append(ir.where(failed & (first < 0), loop.trip, first))
    items = results[1 + len(carried) :]
    finals = loop.run(trips, following, items)
    stacked = finals[len(following) :]
    histories = dict(zip(carried, stacked[len(items) :], strict=False))
    for check, first in zip(checks, finals[len(carried) :], strict=False):
        context.checks.append(_after_the_loop(check, first, loop.trip, histories))
    return [*finals[: len(carried)], *stacked[: len(items)]]


def _is_long(trips: int) -> bool:
    return trips > (0 if is_symbolic(trips) else _MOST_UNROLLED_TRIPS)


def _keeps_types(carried: Sequence[Node], results: Sequence[Node]) -> bool:
    pairs = zip(carried, results, strict=False)
    return len(results) >= len(carried) and all((x.shape, x.dtype) == (y.shape, y.dtype) for x, y in pairs)


def _needs_unrolling(loop: Loop, results: Sequence[Node]) -> bool:
    """A body that repeats holds neither Python functions nor another loop."""
    return any(node.op.kind is Kind.HOST or node.op in (LOOP, CUSTOM) for node in loop.varying(results))


def _bounds(
    context: Context, loop: Loop, going: Node, following: dict[Node, Node], starts: Sequence[Node]
) -> list[int]:
    """The numbers of trips that a condition allows. It may only compare counters with fixed bounds."""
    going = before_views(going)
    if not loop.varying([going]):
        return [] if context.number(going) else [1]
    if going.op.name == "and":
        return [bound for part in going.inputs for bound in _bounds(context, loop, part, following, starts)]
    if going.op.name not in ("less", "less_equal") or going.size != 1:
        raise TripsDifferError
    counter, start = _as_sum(going.inputs[0])
    if counter in following and (step := _as_sum(following[counter]))[0] is counter and step[1] == 1:
        start += context.number(starts[list(following).index(counter)])
    elif counter is not loop.trip:
        raise TripsDifferError
    return [1 + max(0, context.number(going.inputs[1]) + (going.op.name == "less_equal") - start)]


def _as_sum(x: Node) -> tuple[Node, int]:
    """An integer as another one plus a constant."""
    x = before_views(x)
    if x.dtype.kind != "i" or x.dtype.itemsize < 4 or x.size != 1:
        raise TripsDifferError
    if x.op is CAST:
        return _as_sum(x.inputs[0])
    for first, second in (x.inputs, x.inputs[::-1]) if x.op.name == "add" else ():
        if (value := uniform_value(before_views(second))) is not None:
            source, offset = _as_sum(first)
            return source, offset + int(value.item())
    return x, 0


def _after_the_loop(check: Check, first_failure: Node, trip: Node, histories: dict[Node, Node]) -> Check:
    def error(read: LeafReader) -> ClaretError | None:
        at = evaluate(first_failure, read)
        values = {trip: at} | {value: evaluate(history, read)[at, ...] for value, history in histories.items()}
        return check.error(lambda leaf: values[leaf] if leaf in values else read(leaf))

    return Check(first_failure >= 0, error)
