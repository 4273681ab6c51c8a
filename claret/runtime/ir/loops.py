"""A loop whose body is a graph of its own, so that its size does not depend on the number of trips."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from claret.geometry import INT32, OBJECT, Array
from claret.runtime.ir.evaluate import evaluate
from claret.runtime.ir.graph import Graph
from claret.runtime.ir.host import box, unbox
from claret.runtime.ir.leaves import CONSTANT, placeholder, state
from claret.runtime.ir.node import Kind, Node, Primitive, Values, in_order, several_results
from claret.runtime.ir.views import BROADCAST

TRIP = "trip"


@dataclass(frozen=True, eq=False)
class Body:
    """The graph reads TRIP and the loop's inputs as state, which is named by their positions.

    Its outputs are named by the positions of the loop's results. The first are the next values of the first inputs,
    and the loop stacks the others.
    """

    graph: Graph
    carried: int


class Loop:
    """Builds a loop. Its body is written with `trip` and the carried values, and may read any other node."""

    def __init__(self) -> None:
        self.trip = placeholder(TRIP, (), INT32)
        self._initial: dict[Node, Node] = {}

    def carry(self, initial: Node) -> Node:
        """What stands for a value that each trip hands to the next."""
        value = placeholder("carried", initial.shape, initial.dtype)
        self._initial[value] = initial
        return value

    def varying(self, results: Sequence[Node]) -> list[Node]:
        """Those of the nodes behind these that change from trip to trip, oldest first."""
        found = dict.fromkeys([self.trip, *self._initial])
        nodes = in_order(results, skip=_OlderThan(self.trip))
        for node in nodes:
            if any(source in found for source in node.inputs):
                found[node] = None
        return [node for node in nodes if node in found]

    def run(self, trips: int, following: Sequence[Node], items: Sequence[Node]) -> list[Node]:
        """The last carried values, the stacked items, and the carried values as each trip found them, stacked too."""
        inputs = list(self._initial.values())
        inside = {value: state(str(at), value.shape, value.dtype) for at, value in enumerate(self._initial)}
        inside[self.trip] = state(TRIP, (), INT32)

        def capture(node: Node) -> Node:
            if node in inside:
                return inside[node]
            if node.op is BROADCAST or (node.op is CONSTANT and node.size == 1):
                inside[node] = node.with_inputs(map(capture, node.inputs))
            else:
                inside[node] = state(str(len(inputs)), node.shape, node.dtype)
                inputs.append(node)
            return inside[node]

        results = [*following, *items, *self._initial]
        for node in self.varying(results):
            if node.inputs:
                inside[node] = node.with_inputs(map(capture, node.inputs))
        body = Body(Graph({str(at): capture(result) for at, result in enumerate(results)}), len(following))
        return results_of(inputs, body, trips)


class _OlderThan:
    def __init__(self, node: Node) -> None:
        self._serial = node.serial

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and node.serial < self._serial


def results_of(inputs: Sequence[Node], body: Body, trips: int) -> list[Node]:
    outputs = enumerate(body.graph.outputs.values())
    types = ((y.shape if at < body.carried else (trips, *y.shape), y.dtype) for at, y in outputs)
    return several_results(LOOP, inputs, *types, body=body, trips=trips)


def on_numpy(*inputs: Node, body: Body, trips: int, result: int, reason: str = "") -> Node:
    """Equal runs are merged, so the results share one."""
    run = Node(_RUN, inputs, (), OBJECT, {"body": body, "trips": trips, "reason": reason})
    like = body.graph.outputs[str(result)]
    return unbox(run, result, like.shape if result < body.carried else (trips, *like.shape), like.dtype)


def _run(*arrays: Array, body: Body, trips: int, reason: str) -> Array:
    leaves: dict[str, Array] = {str(at): array for at, array in enumerate(arrays)}
    stacked: Mapping[str, list[Array]] = {name: [] for name in body.graph.outputs if int(name) >= body.carried}

    def read(leaf: Node) -> Array:
        return leaves[leaf.attrs["name"]]

    for trip in range(trips):
        leaves[TRIP] = np.array(trip, INT32)
        known: Values = {}
        values = {name: evaluate(output, read, known) for name, output in body.graph.outputs.items()}
        for name, items in stacked.items():
            items.append(values.pop(name))
        leaves.update(values)
    results = leaves | {name: np.stack(items) for name, items in stacked.items()}
    return box({int(name): results[name] for name in body.graph.outputs})


LOOP = Primitive("loop", Kind.OPAQUE, expand=on_numpy)  # its derivative needs autodiff, and is in loop_gradients.py
_RUN = Primitive("run_loop", Kind.HOST, _run)
