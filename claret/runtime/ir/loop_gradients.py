"""A loop's gradient: another loop, which goes back through the trips and differentiates the body at each."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence

from claret.geometry import INT32
from claret.runtime import ir
from claret.runtime.ir.indexing import SCATTER
from claret.runtime.ir.leaves import STATE
from claret.runtime.ir.loops import TRIP, Body, Loop, results_of
from claret.runtime.ir.matmuls import MATMUL
from claret.runtime.ir.node import Node, in_order

# From pairs of a node and its gradient, and some sources, to the gradient by each source.
Backpropagate = Callable[[Sequence[tuple[Node, Node]], Sequence[Node]], Sequence[Node | None]]


def loop_gradients(
    arriving: Mapping[int, Node],
    inputs: Sequence[Node],
    wanted: Sequence[bool],
    backpropagate: Backpropagate,
    body: Body,
    trips: int,
) -> list[Node | None]:
    """`arriving` has the gradients of the results. `wanted` tells for each input whether it needs one."""
    outputs = list(body.graph.outputs.values())
    histories = results_of(inputs, body, trips)[len(outputs) - body.carried :]
    loop = Loop()
    trip = ir.constant(trips - 1, INT32) - loop.trip
    floats = [at for at in range(body.carried) if inputs[at].dtype.kind == "f"]
    incoming = {at: loop.carry(arriving.get(at) or ir.full(inputs[at].shape, 0, inputs[at].dtype)) for at in floats}
    seeds = incoming | {at: ir.gather(g, trip, 0) for at, g in arriving.items() if at >= body.carried}

    # The body is differentiated by its own leaves, since one of the loop's inputs may be computed from another.
    leaves = {node.attrs["name"]: node for node in body.graph.nodes() if node.op is STATE}
    positions = [*floats, *(at for at in range(body.carried, len(inputs)) if wanted[at])]
    inside = backpropagate([(outputs[at], g) for at, g in seeds.items()], [leaves[str(at)] for at in positions])
    values = [*(ir.gather(history, trip, 0) for history in histories), *inputs[body.carried :]]
    new = {leaf: trip if name == TRIP else values[int(name)] for name, leaf in leaves.items()}
    for node in in_order(filter(None, inside), skip={*new, *seeds.values()}):
        new[node] = node.with_inputs(new.get(source, source) for source in node.inputs)
    found = {at: new.get(g, g) for at, g in zip(positions, inside, strict=True) if g}

    following = [found.get(at) or ir.full(inputs[at].shape, 0, inputs[at].dtype) for at in floats]
    terms = [(at, term) for at, g in found.items() if at >= body.carried for term in _terms(g)]
    summed = [(at, term) for at, term in terms if not _is_hoisted(term)]
    hoisted = [(at, term) for at, term in terms if _is_hoisted(term)]
    following += [loop.carry(ir.full(term.shape, 0, term.dtype)) + term for _, term in summed]
    results = iter(loop.run(trips, following, [operand for _, term in hoisted for operand in _operands(term)]))
    totals = [(at, next(results)) for at in (*floats, *(at for at, _ in summed))]
    totals += [(at, _over_all_trips(term, next(results), next(results))) for at, term in hoisted]
    by_input = ([total for at, total in totals if at == position] for position in range(len(inputs)))
    return [functools.reduce(operator.add, parts) if parts else None for parts in by_input]


def _terms(total: Node) -> Iterator[Node]:
    if total.op.name == "add" and any(map(_is_hoisted, total.inputs)):
        for term in total.inputs:
            yield from _terms(term)
    else:
        yield total


def _is_hoisted(term: Node) -> bool:
    """Whether one op after the loop gives its sum over all trips, as for a weight or for a sequence's element."""
    return (term.op is MATMUL and term.ndim == 2) or (term.op is SCATTER and term.attrs["combine"] == "sum")


def _operands(term: Node) -> tuple[Node, Node]:
    first, second = term.inputs
    return (ir.transpose(first) if term.op is MATMUL else first), second


def _over_all_trips(term: Node, first: Node, second: Node) -> Node:
    if term.op is MATMUL:
        return ir.matmul(ir.transpose(ir.merge_axes(first, 0, 2)), ir.merge_axes(second, 0, 2))
    return ir.scatter(ir.move_axis(first, 0, term.attrs["axis"]), second, **term.attrs)
