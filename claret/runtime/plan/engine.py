"""One session's device, state and plans: traces a graph once for each input signature, then replays it."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from claret.geometry import Array
from claret.runtime.ir.evaluate import LeafReader, evaluate
from claret.runtime.ir.graph import Graph, Guard
from claret.runtime.ir.node import Node, Values
from claret.runtime.opencl.allocator import Buffer
from claret.runtime.opencl.runtime import Runtime
from claret.runtime.passes.fusion import fuse
from claret.runtime.passes.layout import lay_out
from claret.runtime.passes.placement import Placement, Policy, place
from claret.runtime.passes.simplify import simplify
from claret.runtime.plan.binding import bind
from claret.runtime.plan.replay import DeviceReplay, HostReplay, read_leaf
from claret.runtime.plan.schedule import build_schedule
from claret.runtime.plan.shared import SharedBuffers
from claret.runtime.plan.state import StateStore

MOST_PLANS = 32

Tracer = Callable[[LeafReader], Graph]


@dataclass(frozen=True, eq=False)
class Plan:
    replay: HostReplay
    placements: list[Placement]
    guards: tuple[Guard, ...]
    held: list[Buffer]


class Engine:
    def __init__(self, runtime: Runtime | None, fallback: bool = True, no_device: str = "there is no device") -> None:
        self.runtime = runtime
        self.store = StateStore(runtime.allocator if runtime else None)
        self.placements: list[Placement] = []  # of the last run
        self._shared = SharedBuffers(runtime.allocator) if runtime else None
        self._policy = (
            Policy("", runtime.device.largest_buffer, fallback) if runtime else Policy(no_device, 0, fallback)
        )
        self._plans: OrderedDict[Plan, Hashable] = OrderedDict()  # the most recently used comes last

    def run(self, purpose: Hashable, trace: Tracer, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """`purpose` tells apart the graphs that a session traces for the same inputs."""
        key = (purpose, *((name, array.shape, array.dtype) for name, array in inputs.items()))

        def read(leaf: Node) -> Array:
            return read_leaf(leaf, inputs, self.store)

        plan = next((p for p, other in reversed(self._plans.items()) if other == key and _holds(p.guards, read)), None)
        if plan is None:
            graph = trace(read)
            if len(self._plans) >= MOST_PLANS:
                self._release(self._plans.popitem(last=False)[0].held)
            plan = self._compile(graph)
            self._plans[plan] = key
        self._plans.move_to_end(plan)
        self.placements = plan.placements
        return plan.replay.run(inputs)

    def close(self) -> None:
        self._plans.clear()
        self.store.clear()
        if self.runtime:
            self.runtime.close()

    def _compile(self, traced: Graph) -> Plan:
        graph, placements = place(simplify(traced), self._policy)
        if self.runtime is None or self._shared is None:
            return Plan(HostReplay(graph, graph.nodes(), self.store), placements, graph.guards, [])
        graph, layout = lay_out(graph, self.store.orders())
        schedule = build_schedule(graph, layout, fuse(graph, layout), self.runtime.target)
        held: list[Buffer] = []
        try:
            with self.runtime.running():
                binding = bind(schedule, layout, self.runtime, self.store, self._shared, held)
        except BaseException:
            self._release(held)
            raise
        return Plan(DeviceReplay(graph, binding, self.store, self.runtime), placements, graph.guards, held)

    def _release(self, held: list[Buffer]) -> None:
        if self._shared:
            self._shared.release(held)


def _holds(guards: tuple[Guard, ...], read: LeafReader) -> bool:
    known: Values = {}
    return all(np.array_equal(evaluate(guard.node, read, known), guard.value) for guard in guards)
