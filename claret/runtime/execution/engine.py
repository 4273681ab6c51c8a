"""One session's state and plans: traces a graph once, then replays it for every input that its plan serves."""

import gc
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from claret import errors
from claret.cl_kernels.codegen.launch import JoinedProgram
from claret.errors import DeviceError
from claret.geometry import INT32, Shape
from claret.runtime.execution.binding import Binding
from claret.runtime.execution.dynamic_shapes import DynamicAxes, GeneralPlans, Settings, Specialization
from claret.runtime.execution.graph_breaks import Compiler, GraphBreaker, Path, Segment
from claret.runtime.execution.replay import (
    DeviceReplay,
    Errors,
    Feeds,
    HostReplay,
    NextInputs,
    UnexplainedCheckError,
    read_leaf,
)
from claret.runtime.execution.saved_paths import read_path, save_path, serving_entries
from claret.runtime.execution.saved_plans import Entry, SavedPlans
from claret.runtime.execution.state import StateStore
from claret.runtime.execution.workspace import Workspace
from claret.runtime.ir.evaluate import Probe
from claret.runtime.ir.graph import Graph
from claret.runtime.ir.leaves import RUN_COUNT
from claret.runtime.opencl import driver
from claret.runtime.opencl.allocator import MemoryUse
from claret.runtime.opencl.runtime import GroupTooLargeError
from claret.runtime.plan import Call, Placement, Plan, State
from claret.runtime.timeline import Timeline, record_span
from claret.symbolic import ShapeEnv

if TYPE_CHECKING:
    from claret.runtime.execution.compiling import Compiled

MOST_PLANS = 32

Tracer = Callable[[Probe], Graph]
_T = TypeVar("_T")


class RetryError(Exception):
    """A signal from a trace to the engine's caller, who changes something and runs again."""


class _Bound(NamedTuple):
    """The plan of the last run, if that had one segment. It is sized for that run's signature."""

    signature: tuple[Any, ...]
    replay: HostReplay
    settings: Settings | None


class _Unbound(NamedTuple):
    """A plan for all sizes, whose kernels may still be compiling."""

    specialization: Specialization
    graph: Graph
    compiled: "Compiled"
    key: str | None  # under which to save it


class Engine:
    def __init__(self, workspace: Workspace, fallback: bool = True, pins: Mapping[str, str] | None = None) -> None:
        workspace.users += 1
        self.workspace = workspace
        self.runtime = workspace.runtime
        self.store = StateStore(workspace.shared, workspace.clock)
        self.timeline: Timeline | None = None
        self.saved: SavedPlans | None = None  # for a session whose traces follow from their cache keys alone
        self.is_closed = False
        self.fallback = fallback
        self.pins = pins or {}
        self._programs: dict[bool, list[JoinedProgram]] = {False: [], True: []}
        self._roots: dict[Hashable, Segment] = {}
        self._paths: OrderedDict[Segment, Path] = OrderedDict()  # by last segment; the most recently used comes last
        self._general = GeneralPlans(self._roots)
        self._bound: _Bound | None = None
        self._planned_ahead: dict[Hashable, _Unbound] = {}  # by signature
        self._retraced = set[str]()  # the keys of saved plans that have had to give way to a trace
        self.last_placements: list[tuple[Placement, ...]] = []

    @property
    def placements(self) -> list[Placement]:
        """The placements of the last run."""
        return _merge_placements(self.last_placements)

    @property
    def memory(self) -> MemoryUse:
        return self.workspace.shared.use if self.workspace.shared else MemoryUse()

    def launches(self) -> Iterator[Call]:
        """The launches of every plan."""
        return (call for replay in self._replays() for call in replay.plan.calls())

    def run(
        self,
        cache_key: Hashable,
        trace: Tracer,
        inputs: Feeds,
        next_inputs: NextInputs | None = None,
        dynamic: DynamicAxes | None = None,
    ) -> dict[str, Any]:
        """`cache_key` tells apart the graphs that a session traces for the same inputs.

        With `dynamic`, the trace must take the inputs' shapes from its probe, and its plan may serve other sizes.
        """
        if self.store.clock.failure:
            self.store.check_consistent()
        signature = (cache_key, *[(name, x.shape, x.dtype) for name, x in inputs.items()])
        while True:
            bound = self._bound
            if bound and bound.signature == signature and not (bound.settings and bound.settings.change_in(inputs)):
                replay, feeds = bound.replay, inputs
            else:
                replay, feeds = self._find_plan(signature, trace, inputs, dynamic)
            try:
                return replay.run(feeds, self.timeline, next_inputs)
            except UnexplainedCheckError:
                self._forget_restored(next(reversed(self._paths.values())))

    def plan_ahead(self, cache_key: Hashable, trace: Tracer, inputs: Feeds, dynamic: DynamicAxes) -> Graph | None:
        """Make the plan for a coming `run`, and leave its kernels compiling. None unless it needs one for all sizes."""
        signature = (cache_key, *[(name, x.shape, x.dtype) for name, x in inputs.items()])
        specialization = self._general.find(signature, inputs, dynamic)
        if not (specialization and self.runtime and self.workspace.shared) or specialization in self._roots:
            return None
        key = self._key(specialization.dynamic_signature, specialization.equal_sizes)
        if key and self.saved and self.saved.has(key):
            return None
        if unbound := self._plan_for_all_sizes(specialization, key, trace, inputs, is_ahead=True):
            with self.runtime.running(), self.workspace.shared.filling():
                for use in unbound.compiled.plan.buffers:
                    if isinstance(use, State):
                        self.store.on_device(use)  # the next plan must accept its layout
            self._planned_ahead[signature] = unbound
        return unbound and unbound.graph

    def remember(self, question: Hashable, answer: Callable[[], _T]) -> _T:
        """What a trace finds out, which is saved as the plans are. It must be plain data, and not None."""
        if not (self.saved and (key := self.saved.key(question))):
            return answer()
        for entry in self.saved.entries(key):
            if (found := entry.value(0)) is not None:
                entry.mark_used()
                return found  # type: ignore[no-any-return]
        self.saved.save(key, None, found := answer())
        return found

    def preview(self, trace: Tracer, inputs: Feeds) -> list[Placement]:
        """Where a run would place each node. No kernel is compiled; guards are computed on numpy."""
        from claret.runtime.execution import compiling

        def with_placements(graph: Graph) -> HostReplay:
            policy = compiling.policy_for(self.workspace, self.fallback, self.pins)
            return self._bind_compiled(compiling.preview(graph, policy))

        path = _scratch_path(inputs)
        self._trace(trace, path, Compiler(with_placements, self._compile_for_host))
        return _merge_placements([segment.replay.plan.placements for segment in path.segments])

    def output_shapes(self, trace: Tracer, inputs: Feeds) -> dict[str, Shape]:
        """Nothing is planned but the guards, which are computed on numpy."""
        path = _scratch_path(inputs)
        breaker = GraphBreaker(path, Compiler(self._compile_for_host, self._compile_for_host))
        with _without_cycle_collection():
            return {name: x.shape for name, x in trace(self._probe(path, breaker)).outputs.items()}

    def release_removed_state(self) -> None:
        """The plans that read it stay, for when state of the same names comes back."""
        for replay in self._replays():
            if isinstance(replay, DeviceReplay):
                replay.binding.release_removed_state()

    def forget_plans(self) -> None:
        self._bound = None
        self._planned_ahead.clear()
        while self._paths:
            _drop(self._paths.popitem()[1])

    def release_temporaries(self) -> None:
        """Give the plans' memory back to the driver. The next run makes its plan again."""
        self.forget_plans()
        if self.workspace.shared:
            self.workspace.shared.allocator.trim()

    def close(self) -> None:
        self.is_closed = True
        if not (self.runtime and driver.is_forked()):
            self.forget_plans()
            self.store.remove(self.store.slots)
            self.workspace.leave()

    def _replays(self) -> set[HostReplay]:
        return {segment.replay for path in self._paths.values() for segment in path.segments}

    # Finding a plan: in memory, in the cache, or by a trace.

    def _find_plan(
        self, signature: tuple[Any, ...], trace: Tracer, inputs: Feeds, dynamic: DynamicAxes | None
    ) -> tuple[HostReplay, Feeds]:
        """The last segment, with its inputs. Those before it have run."""
        self._bound = None
        specialization = self._general.find(signature, inputs, dynamic) if dynamic else None
        root: Hashable = specialization or signature
        key = None
        if root not in self._roots:
            root, key = self._add_root(signature, specialization, trace, inputs)
        path = Path(self._roots, root, inputs, self.timeline)
        try:
            while (segment := path.next_segment) and segment.guard:
                path.enter(segment)
            if segment:
                path.enter(segment)
            elif not (path.segments and path.segments[0].saved_as):
                warnings_given = errors.warnings_given
                with self._planning():
                    self._trace(trace, path, Compiler(self._compile, self._compile_for_host))
                if warnings_given == errors.warnings_given:
                    self._save(key, path)
        except BaseException:
            _drop(path)
            raise
        if (last := path.segments[-1]).guard:  # a trace cannot go on from saved segments, which it never made
            self._forget_restored(path)
            return self._find_plan(signature, trace, inputs, dynamic)
        feeds = path.feeds
        path.feeds = {}
        self._paths[last] = path
        self._paths.move_to_end(last)
        if len(self._paths) > MOST_PLANS:
            _drop(self._paths.popitem(last=False)[1])
        self.last_placements = [segment.replay.plan.placements for segment in path.segments]
        if len(path.segments) == 1:
            self._bound = _Bound(signature, last.replay, root.settings if isinstance(root, Specialization) else None)
        return last.replay, feeds

    def _add_root(
        self, signature: tuple[Any, ...], specialization: Specialization | None, trace: Tracer, inputs: Feeds
    ) -> tuple[Hashable, str | None]:
        """The root for this run. One with fixed shapes may yet have to be traced, and comes with its key."""
        ahead = self._planned_ahead.pop(signature, None)
        if ahead and not ahead.specialization.failed_guard(ahead.specialization.env.sizes, inputs):
            with self._planning():
                return self._add_general(ahead), None
        general_key = (
            self._key(specialization.dynamic_signature, specialization.equal_sizes) if specialization else None
        )
        if specialization and general_key and self.saved:
            for entry, found in serving_entries(self.saved, general_key, specialization, inputs, self.store):
                if self._restore(found, general_key, entry, found.env):
                    self._general.add(found)
                    return found, None
        if (key := self._key(signature)) and self.saved:
            for entry in self.saved.entries(key):
                if self._restore(signature, key, entry, None):
                    return signature, None
        if specialization:
            with self._planning():
                if unbound := self._plan_for_all_sizes(specialization, general_key, trace, inputs):
                    return self._add_general(unbound), None
        return signature, key

    def _plan_for_all_sizes(
        self, specialization: Specialization, key: str | None, trace: Tracer, inputs: Feeds, is_ahead: bool = False
    ) -> _Unbound | None:
        """It makes none where it takes fixed shapes to go on, or to say what is wrong."""
        from claret.runtime.execution import compiling

        env = specialization.env
        warnings_given = errors.warnings_given
        try:
            with _without_cycle_collection():
                probe, measured = specialization.probe(lambda leaf: read_leaf(leaf, inputs, self.store))
                graph = trace(probe)
                if measured:
                    plan = compiling.compile_as_traced(Graph({str(at): x.node for at, x in enumerate(measured)}))
                    replay = HostReplay(plan, env, [], self.store)
                    specialization.settings = Settings(replay, tuple((x.value, x.cause) for x in measured))
                compiled = self._plan(graph, is_ahead)
        except (DeviceError, Warning, RetryError):
            raise
        except Exception as error:
            if not is_ahead:  # whose inputs' values are made up
                self._general.give_up(specialization, error)
            return None
        return _Unbound(specialization, graph, compiled, key if warnings_given == errors.warnings_given else None)

    def _add_general(self, unbound: _Unbound) -> Specialization:
        specialization, graph, compiled, key = unbound
        with _without_cycle_collection():
            segment = Segment(self._build(graph, compiled, specialization.env))
        specialization.env.freeze()
        self._general.add(specialization)
        self._save(key, self._lay(specialization, [segment], []), specialization)
        return specialization

    def _planning(self) -> AbstractContextManager[None]:
        return record_span(self.timeline, "compile", "plan and compile") if self.timeline else nullcontext()

    def _trace(self, trace: Tracer, path: Path, compiler: Compiler) -> None:
        breaker = GraphBreaker(path, compiler)
        with _without_cycle_collection():
            breaker.finish(trace(self._probe(path, breaker)))

    def _probe(self, path: Path, breaker: GraphBreaker) -> Probe:
        return Probe(lambda leaf: read_leaf(leaf, path.feeds, self.store), breaker.measure)

    def _compile_for_host(self, traced: Graph) -> HostReplay:
        from claret.runtime.execution import compiling

        return self._bind_compiled(compiling.compile_for_host(traced))

    def _compile(self, traced: Graph) -> HostReplay:
        return self._build(traced, self._plan(traced), None)

    def _plan(self, traced: Graph, in_background: bool = False) -> "Compiled":
        from claret.runtime.execution import compiling

        policy = compiling.policy_for(self.workspace, self.fallback, self.pins)
        held = self.workspace, self.store, self._programs
        compiled = compiling.compile_graph(traced, policy, *held, bool(self.saved), in_background)
        if compiled.has_unpacked:
            self.forget_plans()
        return compiled

    def _build(self, traced: Graph, compiled: "Compiled", env: ShapeEnv | None) -> HostReplay:
        with self.runtime.running() if self.runtime else nullcontext():
            compiled.wait_for_kernels()
        try:
            return self._bind_compiled(compiled, env)
        except GroupTooLargeError as error:
            if not self.runtime or self.runtime.backend.target.largest_group <= error.allowed:
                raise
            self.runtime.limit_groups(error.allowed)
            self._planned_ahead.clear()
            return self._build(traced, self._plan(traced), env)

    def _bind_compiled(self, compiled: "Compiled", env: ShapeEnv | None = None) -> HostReplay:
        return self._bind(compiled.plan, env, compiled.errors)

    def _bind(self, plan: Plan, env: ShapeEnv | None, errors: Errors | None) -> HostReplay:
        if not (plan.buffers and self.runtime and self.workspace.shared):
            return HostReplay(plan, env, errors, self.store)
        with self.runtime.running():
            binding = Binding(plan, env, self.runtime, self.store, self.workspace.shared)
        return DeviceReplay(plan, env, errors, self.store, self.runtime, binding)

    # Saved plans.

    def _key(self, *signature: Any) -> str | None:
        """A plan follows from the layouts that earlier ones have chosen, too."""
        if not self.saved or (self.runtime and self.runtime.has_own_backend):
            return None
        key = self.saved.key(signature, self.store.describe_weights())
        return None if key in self._retraced else key

    def _save(self, key: str | None, path: Path, specialization: Specialization | None = None) -> None:
        if key and self.saved:
            save_path(self.saved, key, path.segments, path.choices, self._programs[False], specialization)

    def _restore(self, root: Hashable, key: str, entry: Entry, env: ShapeEnv | None) -> bool:
        with _without_cycle_collection():
            if not (saved := read_path(entry, env)):
                return False
            digests = {call.digest for plan in saved.plans for call in plan.calls()}
            if self.runtime and not self.runtime.programs.load(digests):
                return False
            segments = list[Segment]()
            try:
                for plan, guard in zip(saved.plans, saved.guards, strict=True):
                    segments.append(Segment(self._bind(plan, env, None), guard, saved_as=key))
            except BaseException:
                for segment in segments:
                    segment.replay.release()
                raise
        self._lay(root, segments, saved.choices)
        self._programs[False] += [program for program in saved.programs if program not in self._programs[False]]
        entry.mark_used()
        return True

    def _lay(self, root: Hashable, segments: Sequence[Segment], choices: Sequence[Hashable]) -> Path:
        path = self._paths[segments[-1]] = Path(self._roots, root, {})
        path.lay(segments, choices)
        return path

    def _forget_restored(self, path: Path) -> None:
        """The next run with the path's inputs is traced."""
        self._bound = None
        self._retraced.add(path.segments[0].saved_as)
        last = next(last for last, other in self._paths.items() if other.segments[0] is path.segments[0])
        _drop(self._paths.pop(last))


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
    for replay in path.prune():
        replay.release()


def _merge_placements(plans: list[tuple[Placement, ...]]) -> list[Placement]:
    return list({(x.node, x.op, x.device): x for records in plans for x in records}.values())
