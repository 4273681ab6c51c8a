"""One session's state and plans: traces a graph once, then replays it for every input that its plan serves."""

import functools
import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from claret.cl_kernels.backend import Batcher
from claret.cl_kernels.codegen.launch import Launch
from claret.errors import DeviceError
from claret.geometry import INT32, Array, Shape
from claret.runtime.compiler import pipeline
from claret.runtime.compiler.passes.placement import Pins, Placement, Policy
from claret.runtime.execution.binding import Binding
from claret.runtime.execution.dynamic_shapes import DynamicAxes, GeneralPlans, Specialization
from claret.runtime.execution.graph_breaks import Compiler, GraphBreaker, Path, Plan, Segment
from claret.runtime.execution.replay import DeviceReplay, Feeds, HostReplay, RunOptions, read_leaf
from claret.runtime.execution.shared import SharedBuffers
from claret.runtime.execution.state import Clock, StateStore
from claret.runtime.ir.evaluate import LeafReader, Probe
from claret.runtime.ir.graph import Graph
from claret.runtime.lowering.context import RUN_COUNT
from claret.runtime.opencl import driver
from claret.runtime.opencl.allocator import MemoryUse
from claret.runtime.opencl.runtime import GroupTooLargeError, Runtime
from claret.runtime.timeline import Timeline, record_span
from claret.symbolic import ShapeEnv

MOST_PLANS = 32

Tracer = Callable[[Probe], Graph]


class RetryError(Exception):
    """A signal from a trace to the engine's caller, who changes something and runs again."""


class Workspace:
    """A queue with its memory, or numpy. The engines on one take turns, and the last to close closes it."""

    def __init__(self, runtime: Runtime | None, no_device: str = "there is no device") -> None:
        self.runtime = runtime
        self.no_device = no_device
        self.shared = SharedBuffers(runtime.allocator, runtime.programs) if runtime else None
        self.clock = Clock()
        self.lock = threading.RLock()
        self.users = 0
        self.closed = False

    def leave(self) -> None:
        self.users -= 1
        self.closed = not self.users
        if self.closed and self.runtime and self.shared:
            self.shared.close()
            self.runtime.close()


class Engine:
    def __init__(self, workspace: Workspace, fallback: bool = True, pins: Pins | None = None) -> None:
        workspace.users += 1
        self.workspace = workspace
        self.runtime = workspace.runtime
        self.store = StateStore(workspace.shared, workspace.clock)
        self.timeline: Timeline | None = None
        self._fallback = fallback
        self._pins = pins or {}
        self._batchers: dict[bool, Batcher] = {}  # for plans that update state, such as steps, and for the others
        self._roots: dict[Hashable, Segment] = {}
        self._paths: OrderedDict[Segment, Path] = OrderedDict()  # by last segment; the most recently used comes last
        self._general = GeneralPlans(self._roots)
        self._last_run: list[Segment] = []

    @property
    def placements(self) -> list[Placement]:
        """The placements of the last run."""
        return _placements(self._last_run)

    @property
    def memory(self) -> MemoryUse:
        return self.workspace.shared.use if self.workspace.shared else MemoryUse()

    def launches(self) -> Iterator[Launch]:
        """The launches of every plan."""
        for segment in {segment for path in self._paths.values() for segment in path.segments}:
            yield from replay.binding.launches if isinstance(replay := segment.plan.replay, DeviceReplay) else ()

    def run(
        self,
        cache_key: Hashable,
        trace: Tracer,
        inputs: Feeds,
        next_inputs: Callable[[], list[Array]] | None = None,
        dynamic: DynamicAxes | None = None,
    ) -> dict[str, Any]:
        """`cache_key` tells apart the graphs that a session traces for the same inputs.

        With `dynamic`, the trace must take the inputs' shapes from its probe, and its plan may serve other sizes.
        """
        self.store.check_consistent()
        if self.runtime:
            self.runtime.timeline = self.timeline
        signature = (cache_key, *((name, array.shape, array.dtype) for name, array in inputs.items()))
        read = functools.partial(read_leaf, inputs=inputs, store=self.store)
        specialization = self._general.find(signature, inputs, dynamic, read) if dynamic else None
        if specialization and specialization not in self._roots:
            self._plan_for_all_sizes(specialization, trace, read)
        path = Path(
            self._roots,
            specialization if specialization in self._roots else signature,
            inputs,
            RunOptions(self.timeline),
        )
        try:
            while (segment := path.next_segment) and segment.guard:
                path.enter(segment)
            if segment:
                path.enter(segment)
            else:
                with self._planning():
                    self._trace(trace, path, Compiler(self._compile, self._compile_for_host))
        except BaseException:
            _drop(path)
            raise
        last = path.segments[-1]
        feeds = path.feeds
        path.feeds = {}
        self._paths[last] = path
        self._last_run = path.segments
        self._paths.move_to_end(last)
        if len(self._paths) > MOST_PLANS:
            _drop(self._paths.popitem(last=False)[1])
        return last.plan.replay.run(feeds, RunOptions(self.timeline, next_inputs))

    def preview(self, trace: Tracer, inputs: Feeds) -> list[Placement]:
        """Where a run would place each node. No kernel is compiled; guards are computed on numpy."""

        def compile_with_placements(graph: Graph) -> Plan:
            return replace(self._compile_for_host(graph), placements=pipeline.place_graph(graph, self._policy)[1])

        path = _scratch_path(inputs)
        self._trace(trace, path, Compiler(compile_with_placements, self._compile_for_host))
        return _placements(path.segments)

    def output_shapes(self, trace: Tracer, inputs: Feeds) -> dict[str, Shape]:
        """Nothing is planned but the guards, which are computed on numpy."""
        path = _scratch_path(inputs)
        breaker = GraphBreaker(path, Compiler(self._compile_for_host, self._compile_for_host))
        with _without_cycle_collection():
            return {name: x.shape for name, x in trace(self._probe(path, breaker)).outputs.items()}

    def forget_plans(self) -> None:
        while self._paths:
            _drop(self._paths.popitem()[1])

    def close(self) -> None:
        if not (self.runtime and driver.is_forked()):
            self.forget_plans()
            self._last_run = [Segment(Plan(HostReplay(Graph({}), [], self.store), self.placements))]
            self.store.remove(self.store.slots)
            self.workspace.leave()

    def _planning(self) -> AbstractContextManager[None]:
        return record_span(self.timeline, "compile", "plan and compile") if self.timeline else nullcontext()

    def _plan_for_all_sizes(self, specialization: Specialization, trace: Tracer, read: LeafReader) -> None:
        """It makes none where it takes fixed shapes to go on, or to say what is wrong."""
        try:
            with self._planning(), _without_cycle_collection():
                plan = self._compile(trace(specialization.probe(read)), specialization.env)
        except (DeviceError, Warning, RetryError):
            raise
        except Exception as error:
            self._general.give_up(specialization, error)
        else:
            self._general.add(specialization)
            self._roots[specialization] = Segment(plan)

    def _trace(self, trace: Tracer, path: Path, compiler: Compiler) -> None:
        breaker = GraphBreaker(path, compiler)
        with _without_cycle_collection():
            breaker.finish(trace(self._probe(path, breaker)))

    def _probe(self, path: Path, breaker: GraphBreaker) -> Probe:
        return Probe(lambda leaf: read_leaf(leaf, path.feeds, self.store), breaker.measure)

    @property
    def _policy(self) -> Policy:
        backend = self.runtime.backend if self.runtime else None
        return Policy(backend, self.workspace.no_device, self._fallback, self._pins)

    def _compile_for_host(self, traced: Graph) -> Plan:
        graph = pipeline.simplify_graph(traced)
        return Plan(HostReplay(graph, graph.nodes(), self.store), [])

    def _compile(self, traced: Graph, env: ShapeEnv | None = None) -> Plan:
        graph, placements = pipeline.place_graph(traced, self._policy)
        runtime = self.runtime
        shared = self.workspace.shared
        if runtime is None or shared is None:
            return Plan(HostReplay(graph, graph.nodes(), self.store), placements)
        backend = runtime.backend
        if self.store.unpack(graph.volatile):
            self.forget_plans()
        graph, layout, schedule = pipeline.schedule_graph(graph, backend, self.store.resident())
        batcher = self._batchers.setdefault(bool(graph.updates), backend.batcher())
        batcher.consider(schedule.each_run, (view.storage for view in layout.states.values()))
        try:
            with runtime.running():
                binding = Binding(schedule, layout, runtime, self.store, shared, batcher, env)
        except GroupTooLargeError as error:
            if backend.target.largest_group <= error.allowed:
                raise
            runtime.backend = replace(backend, target=replace(backend.target, largest_group=error.allowed))
            return self._compile(traced, env)
        return Plan(DeviceReplay(graph, binding, self.store, runtime), placements)


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Planning makes many objects and little garbage, so the collector would only walk them again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _scratch_path(inputs: Feeds) -> Path:
    """One that joins none of the session's plans."""
    return Path({}, None, {RUN_COUNT: np.zeros((), INT32), **inputs})


def _drop(path: Path) -> None:
    for plan in path.prune():
        plan.replay.release()


def _placements(segments: Iterable[Segment]) -> list[Placement]:
    records = (record for segment in segments for record in segment.plan.placements)
    return list({(record.node, record.op, record.device): record for record in records}.values())
