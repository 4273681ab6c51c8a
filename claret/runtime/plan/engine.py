"""One session's device, state and plans: traces a graph once for each input signature, then replays it."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace

from claret.geometry import Array
from claret.runtime.ir.evaluate import Probe
from claret.runtime.ir.graph import Graph
from claret.runtime.opencl.allocator import Buffer
from claret.runtime.opencl.runtime import GroupTooLargeError, Runtime
from claret.runtime.passes.fusion import fuse
from claret.runtime.passes.layout import lay_out
from claret.runtime.passes.placement import Pins, Placement, Policy, place
from claret.runtime.passes.simplify import simplify
from claret.runtime.plan.binding import bind
from claret.runtime.plan.replay import DeviceReplay, HostReplay, RunOptions, read_leaf
from claret.runtime.plan.schedule import build_schedule
from claret.runtime.plan.shared import SharedBuffers
from claret.runtime.plan.stages import Compiler, Cutter, Path, Plan, Stage
from claret.runtime.plan.state import StateStore
from claret.runtime.timeline import Timeline

MOST_PLANS = 32

Tracer = Callable[[Probe], Graph]


class Engine:
    def __init__(
        self,
        runtime: Runtime | None,
        fallback: bool = True,
        no_device: str = "there is no device",
        pins: Pins | None = None,
    ) -> None:
        self.runtime = runtime
        self.store = StateStore(runtime.allocator if runtime else None)
        self._shared = SharedBuffers(runtime.allocator) if runtime else None
        self._policy = Policy(no_device, fallback=fallback, pins=pins or {})
        if runtime:
            local_memory = runtime.target.local_memory
            self._policy = Policy("", runtime.device.largest_buffer, local_memory, fallback, pins or {})
        self._roots: dict[Hashable, Stage] = {}
        self._paths: OrderedDict[Stage, Path] = OrderedDict()  # by last stage; the most recently used comes last
        self._last_run: list[Stage] = []
        self._timeline: Timeline | None = None

    def record_into(self, timeline: Timeline | None) -> None:
        self._timeline = timeline
        if self.runtime:
            self.runtime.timeline = timeline

    @property
    def placements(self) -> list[Placement]:
        """Those of the last run."""
        return _placements(self._last_run)

    def run(
        self,
        purpose: Hashable,
        trace: Tracer,
        inputs: Mapping[str, Array],
        next_inputs: Callable[[], list[Array]] | None = None,
    ) -> dict[str, Array]:
        """`purpose` tells apart the graphs that a session traces for the same inputs."""
        signature = (purpose, *((name, array.shape, array.dtype) for name, array in inputs.items()))
        path = Path(self._roots, signature, inputs, RunOptions(self._timeline))
        try:
            while (stage := path.ahead) and stage.decision:
                path.enter(stage)
            if stage:
                path.enter(stage)
            else:
                with self._timeline.timing("compile", "plan and compile") if self._timeline else nullcontext():
                    self._trace(trace, path, Compiler(self._compile, self._compile_for_host, self._release))
        except BaseException:
            self._drop(path)
            raise
        last, feeds, path.feeds = path.stages[-1], path.feeds, {}
        self._paths[last], self._last_run = path, path.stages
        self._paths.move_to_end(last)
        if len(self._paths) > MOST_PLANS:
            self._drop(self._paths.popitem(last=False)[1])
        return last.plan.replay.run(feeds, RunOptions(self._timeline, next_inputs))

    def preview(self, trace: Tracer, inputs: Mapping[str, Array]) -> list[Placement]:
        """Where a run would place each node. No kernel is compiled; decisions are computed on numpy."""

        def placed(graph: Graph) -> Plan:
            return replace(self._compile_for_host(graph), placements=place(simplify(graph), self._policy)[1])

        path = Path({}, None, inputs)
        self._trace(trace, path, Compiler(placed, self._compile_for_host, self._release))
        return _placements(path.stages)

    def close(self) -> None:
        self._roots.clear()
        self._paths.clear()
        self.store.clear()
        if self.runtime:
            self.runtime.close()

    def _trace(self, trace: Tracer, path: Path, compiler: Compiler) -> None:
        cutter = Cutter(path, compiler)
        cutter.finish(trace(Probe(lambda leaf: read_leaf(leaf, path.feeds, self.store), cutter.measure)))

    def _compile_for_host(self, traced: Graph) -> Plan:
        graph = simplify(traced)
        return Plan(HostReplay(graph, graph.nodes(), self.store), [], [])

    def _compile(self, traced: Graph) -> Plan:
        graph, placements = place(simplify(traced), self._policy)
        if self.runtime is None or self._shared is None:
            return Plan(HostReplay(graph, graph.nodes(), self.store), placements, [])
        graph, layout = lay_out(graph, self.store.orders())
        schedule = build_schedule(graph, layout, fuse(graph, layout), self.runtime.target)
        held: list[Buffer] = []
        try:
            with self.runtime.running():
                binding = bind(schedule, layout, self.runtime, self.store, self._shared, held)
        except BaseException as error:
            self._shared.release(held)
            target = self.runtime.target
            if not isinstance(error, GroupTooLargeError) or target.group_size <= error.allowed:
                raise
            self.runtime.target = replace(target, group_size=1 << error.allowed.bit_length() - 1)
            return self._compile(traced)
        return Plan(DeviceReplay(graph, binding, self.store, self.runtime), placements, held)

    def _drop(self, path: Path) -> None:
        for plan in path.prune():
            self._release(plan)

    def _release(self, plan: Plan) -> None:
        if self._shared:
            self._shared.release(plan.held)


def _placements(stages: Iterable[Stage]) -> list[Placement]:
    records = (record for stage in stages for record in stage.plan.placements)
    return list({(record.node, record.op, record.device): record for record in records}.values())
