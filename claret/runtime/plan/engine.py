"""One session's state and plans: traces a graph once for each input signature, then replays it."""

import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from claret.cl_kernels.codegen.launch import Launch
from claret.cl_kernels.launchers.chains import Chains
from claret.geometry import INT32, Array, Shape
from claret.runtime.ir.evaluate import Probe
from claret.runtime.ir.graph import Graph
from claret.runtime.lowering.context import RUN_COUNT
from claret.runtime.opencl import driver
from claret.runtime.opencl.allocator import MemoryUse
from claret.runtime.opencl.runtime import GroupTooLargeError, Runtime
from claret.runtime.passes import concat_in_place, half_storage
from claret.runtime.passes.fusion import fuse
from claret.runtime.passes.layout import lay_out
from claret.runtime.passes.placement import Pins, Placement, Policy, place
from claret.runtime.passes.simplify import simplify
from claret.runtime.plan.binding import Binding
from claret.runtime.plan.replay import DeviceReplay, Feeds, HostReplay, RunOptions, read_leaf
from claret.runtime.plan.schedule import build_schedule
from claret.runtime.plan.shared import SharedBuffers
from claret.runtime.plan.stages import Compiler, Cutter, Path, Plan, Stage
from claret.runtime.plan.state import Clock, StateStore
from claret.runtime.timeline import Timeline

MOST_PLANS = 32

Tracer = Callable[[Probe], Graph]


class Workspace:
    """A queue with its memory, or numpy. The engines on one take turns, and the last to close closes it."""

    def __init__(self, runtime: Runtime | None, no_device: str = "there is no device") -> None:
        self.runtime, self.no_device = runtime, no_device
        self.shared = SharedBuffers(runtime.allocator, runtime.programs) if runtime else None
        self.clock, self.lock, self.users = Clock(), threading.RLock(), 0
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
        self.workspace, self.runtime = workspace, workspace.runtime
        self.store = StateStore(workspace.shared, workspace.clock)
        self.timeline: Timeline | None = None
        self._policy = Policy(workspace.no_device, fallback=fallback, pins=pins or {})
        if runtime := self.runtime:
            self._policy = Policy("", runtime.device.largest_buffer, runtime.target.local_memory, fallback, pins or {})
        self._chains: dict[bool, Chains] = {}  # for plans that update state, such as steps, and for the others
        self._roots: dict[Hashable, Stage] = {}
        self._paths: OrderedDict[Stage, Path] = OrderedDict()  # by last stage; the most recently used comes last
        self._last_run: list[Stage] = []

    @property
    def placements(self) -> list[Placement]:
        """Those of the last run."""
        return _placements(self._last_run)

    @property
    def memory(self) -> MemoryUse:
        return self.workspace.shared.use if self.workspace.shared else MemoryUse()

    def launches(self) -> Iterator[Launch]:
        """Those of every plan."""
        for stage in {stage for path in self._paths.values() for stage in path.stages}:
            yield from replay.binding.launches if isinstance(replay := stage.plan.replay, DeviceReplay) else ()

    def run(
        self, purpose: Hashable, trace: Tracer, inputs: Feeds, next_inputs: Callable[[], list[Array]] | None = None
    ) -> dict[str, Any]:
        """`purpose` tells apart the graphs that a session traces for the same inputs."""
        self.store.check_consistent()
        if self.runtime:
            self.runtime.timeline = self.timeline
        signature = (purpose, *((name, array.shape, array.dtype) for name, array in inputs.items()))
        path = Path(self._roots, signature, inputs, RunOptions(self.timeline))
        try:
            while (stage := path.ahead) and stage.decision:
                path.enter(stage)
            if stage:
                path.enter(stage)
            else:
                with self.timeline.timing("compile", "plan and compile") if self.timeline else nullcontext():
                    self._trace(trace, path, Compiler(self._compile, self._compile_for_host))
        except BaseException:
            _drop(path)
            raise
        last, feeds, path.feeds = path.stages[-1], path.feeds, {}
        self._paths[last], self._last_run = path, path.stages
        self._paths.move_to_end(last)
        if len(self._paths) > MOST_PLANS:
            _drop(self._paths.popitem(last=False)[1])
        return last.plan.replay.run(feeds, RunOptions(self.timeline, next_inputs))

    def preview(self, trace: Tracer, inputs: Feeds) -> list[Placement]:
        """Where a run would place each node. No kernel is compiled; decisions are computed on numpy."""

        def placed(graph: Graph) -> Plan:
            return replace(self._compile_for_host(graph), placements=place(simplify(graph), self._policy)[1])

        path = _trial_path(inputs)
        self._trace(trace, path, Compiler(placed, self._compile_for_host))
        return _placements(path.stages)

    def output_shapes(self, trace: Tracer, inputs: Feeds) -> dict[str, Shape]:
        """Nothing is planned but the decisions, which are computed on numpy."""
        path = _trial_path(inputs)
        cutter = Cutter(path, Compiler(self._compile_for_host, self._compile_for_host))
        with _without_cycle_collection():
            return {name: x.shape for name, x in trace(self._probe(path, cutter)).outputs.items()}

    def forget_plans(self) -> None:
        while self._paths:
            _drop(self._paths.popitem()[1])

    def close(self) -> None:
        if not (self.runtime and driver.is_forked()):
            self.forget_plans()
            self._last_run = [Stage(Plan(HostReplay(Graph({}), [], self.store), self.placements))]
            self.store.remove(self.store.slots)
            self.workspace.leave()

    def _trace(self, trace: Tracer, path: Path, compiler: Compiler) -> None:
        cutter = Cutter(path, compiler)
        with _without_cycle_collection():
            cutter.finish(trace(self._probe(path, cutter)))

    def _probe(self, path: Path, cutter: Cutter) -> Probe:
        return Probe(lambda leaf: read_leaf(leaf, path.feeds, self.store), cutter.measure)

    def _compile_for_host(self, traced: Graph) -> Plan:
        graph = simplify(traced)
        return Plan(HostReplay(graph, graph.nodes(), self.store), [])

    def _compile(self, traced: Graph) -> Plan:
        graph, placements = place(simplify(traced), self._policy)
        runtime, shared = self.runtime, self.workspace.shared
        if runtime is None or shared is None:
            graph = half_storage.rounded(graph) if graph.half else graph
            return Plan(HostReplay(graph, graph.nodes(), self.store), placements)
        graph, layout = lay_out(graph, self.store.orders())
        if graph.half:
            half_storage.halve(graph, layout)
        concat_in_place.move_parts(graph, layout)
        fusion = fuse(graph, layout)
        if graph.half:
            graph = half_storage.with_overflow_checks(graph, layout, fusion)
        schedule = build_schedule(graph, layout, fusion, runtime.target)
        chains = self._chains.setdefault(bool(graph.updates), Chains(runtime.target))
        chains.consider(schedule.each_run, (view.storage for view in layout.states.values()))
        try:
            with runtime.running():
                binding = Binding(schedule, layout, runtime, self.store, shared, chains)
        except GroupTooLargeError as error:
            if runtime.target.group_size <= error.allowed:
                raise
            runtime.target = replace(runtime.target, group_size=1 << error.allowed.bit_length() - 1)
            return self._compile(traced)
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


def _trial_path(inputs: Feeds) -> Path:
    """One that joins none of the session's plans."""
    return Path({}, None, {RUN_COUNT: np.zeros((), INT32), **inputs})


def _drop(path: Path) -> None:
    for plan in path.prune():
        plan.replay.release()


def _placements(stages: Iterable[Stage]) -> list[Placement]:
    records = (record for stage in stages for record in stage.plan.placements)
    return list({(record.node, record.op, record.device): record for record in records}.values())
