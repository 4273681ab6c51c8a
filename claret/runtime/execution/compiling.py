"""Takes a traced graph to a plan with its kernels. A process that only replays saved plans never imports it."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from claret.cl_kernels.codegen.launch import JoinedProgram
from claret.runtime.compiler import pipeline
from claret.runtime.compiler.passes import simplify
from claret.runtime.compiler.passes.placement import Policy
from claret.runtime.compiler.planning import plan_for_device, plan_for_host
from claret.runtime.execution.replay import Errors
from claret.runtime.execution.state import StateStore
from claret.runtime.execution.workspace import Workspace
from claret.runtime.ir.graph import Graph
from claret.runtime.plan import TOO_SMALL, Placement, Plan


class Compiled(NamedTuple):
    plan: Plan
    errors: Errors
    has_unpacked: bool = False  # whether state has left its panels, so that the plans that read those must go
    wait_for_kernels: Callable[[], None] = lambda: None


def policy_for(workspace: Workspace, fallback: bool, pins: Mapping[str, str]) -> Policy:
    runtime = workspace.runtime
    may_skip = bool(workspace.may_skip_device and fallback and not pins and runtime and not runtime.has_own_backend)
    awaits = workspace.no_device == TOO_SMALL
    return Policy(runtime.backend if runtime else None, workspace.no_device, fallback, pins, may_skip, awaits)


def compile_for_host(traced: Graph) -> Compiled:
    graph = pipeline.simplify_graph(traced)
    return Compiled(plan_for_host(graph), _errors(graph))


def compile_as_traced(traced: Graph) -> Plan:
    """It gives the very bits that `evaluate` does."""
    return plan_for_host(simplify.expand(traced, Policy(None)))


def preview(traced: Graph, policy: Policy) -> Compiled:
    """A plan for numpy, with the placements that a run would have."""
    plan, errors, *_ = compile_for_host(traced)
    return Compiled(plan._replace(placements=tuple(pipeline.place_graph(traced, policy)[1])), errors)


def compile_graph(
    traced: Graph,
    policy: Policy,
    workspace: Workspace,
    store: StateStore,
    programs: dict[bool, list[JoinedProgram]],
    is_saved: bool,
    in_background: bool = False,
) -> Compiled:
    """`programs` has those that the session has so far, for plans that update state and for the others."""
    graph, placements = pipeline.place_graph(traced, policy)
    if not ((runtime := workspace.runtime) and any(node.on_device for node in graph.nodes())):
        return _placed(Compiled(plan_for_host(graph), _errors(graph)), placements)
    backend = runtime.backend
    has_unpacked = store.unpack(graph.volatile)
    graph, layout, schedule = pipeline.schedule_graph(graph, backend, store.resident())
    batcher = backend.batcher()
    batcher.programs = programs[bool(graph.updates)]
    batcher.is_saved = is_saved
    plan, launches = plan_for_device(graph, layout, schedule, batcher, functools.partial(runtime.programs.key, backend))
    programs[bool(graph.updates)] = list(batcher.programs)
    if in_background:
        runtime.programs.start_build(backend, launches)
    wait = functools.partial(runtime.programs.build, backend, launches)
    return _placed(Compiled(plan, _errors(graph), has_unpacked, wait), placements)


def _placed(compiled: Compiled, placements: list[Placement]) -> Compiled:
    pipeline.print_if_wanted(compiled.plan)
    return compiled._replace(plan=compiled.plan._replace(placements=tuple(placements)))


def _errors(graph: Graph) -> Errors:
    return [check.error for check in graph.checks]
