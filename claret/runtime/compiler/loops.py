"""Compiles the body of each loop: into launches that repeat where the device can run all of it, and else for numpy."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from claret.cl_kernels.backend import Recorder
from claret.cl_kernels.codegen import body as expr
from claret.cl_kernels.codegen.launch import STATUS_CLEAR
from claret.cl_kernels.codegen.view import View
from claret.geometry import INT32
from claret.runtime import ir
from claret.runtime.compiler.passes.fusion import Fusion, fuse
from claret.runtime.compiler.passes.layout import Layout, lay_out
from claret.runtime.compiler.passes.placement import Policy, has_fused_kernel, place
from claret.runtime.compiler.rewrite import rewrite
from claret.runtime.compiler.schedule import build_schedule
from claret.runtime.ir.caches import append
from claret.runtime.ir.elementwise import COPY
from claret.runtime.ir.graph import Graph
from claret.runtime.ir.leaves import STATE, StateName
from claret.runtime.ir.loops import LOOP, TRIP, Body, on_numpy
from claret.runtime.ir.node import Node
from claret.runtime.plan import Placement
from claret.symbolic import structure

Simplify = Callable[[Graph, Policy], Graph]


def compile_bodies(graph: Graph, policy: Policy, simplify: Simplify, placements: list[Placement]) -> Graph:
    """Adds the placements of the bodies that run on the device."""
    results: dict[Body, list[Node]] = defaultdict(list)
    for node in graph.nodes():
        if node.op is LOOP:
            results[node.attrs["body"]].append(node)
    if not results:
        return graph
    launchers = {}
    on_host = {}
    for body, used in results.items():
        names = sorted({*range(body.carried), *(node.attrs["result"] for node in used)})
        needed = Graph({str(at): body.graph.outputs[str(at)] for at in names})
        trips = used[0].attrs["trips"]
        reason = "the device has no kernel for this loop"
        if all(has_fused_kernel(node, policy, graph.precision) for node in used):
            records = list[Placement]()
            placed = _place_trip(simplify(needed, policy), body.carried, trips, policy, records)
            if not any(node.inputs and not node.on_device for node in placed.nodes()):
                launchers[body] = functools.partial(_launch, placed, body.carried, trips)
                placements += [record for record in records if record not in placements]
                continue
            reason = next(
                (f"{x.reason}, for {x.op} node {x.node!r} in its body" for x in records if x.device == "cpu"), reason
            )
        on_host[body] = functools.partial(
            on_numpy, body=Body(simplify(needed, Policy(None)), body.carried), trips=trips, reason=reason
        )

    def change(node: Node, _: Node) -> Node:
        if node.op is not LOOP:
            return node
        if (body := node.attrs["body"]) in launchers:
            return replace(node, attrs=node.attrs | {"launch": launchers[body]})
        return on_host[body](*node.inputs, result=node.attrs["result"])

    return rewrite(graph, change)


def _place_trip(body: Graph, carried: int, trips: int, policy: Policy, records: list[Placement]) -> Graph:
    """One trip as a step that changes state: it writes the stacked results in place, and updates the carried ones."""
    trip = ir.state(TRIP, (), INT32)
    position = ir.clip(trip, 0, ir.constant(trips - 1, INT32))  # the trips go on if the launch that resets it fails
    appends = {}
    updates: dict[Hashable, dict[StateName, Node]] = defaultdict(dict, {(): {TRIP: trip + 1}})
    for name, value in body.outputs.items():
        if int(name) >= carried:
            stacked = ir.state(_stack_name(name), (trips, *value.shape), value.dtype)
            appends[name] = append(stacked, ir.unsqueeze(value, 0), position, 0)
        elif value.op is not STATE or value.attrs["name"] != name:
            updates[structure(value.shape)][name] = Node(COPY, (value,), value.shape, value.dtype)
    step = Graph(appends, updates=tuple(updates.values()))
    placed = place(step, replace(policy, fallback=True, may_skip_device=False), records)
    return replace(placed, outputs={name: download.inputs[0] for name, download in placed.outputs.items()})


def _launch(
    step: Graph, carried: int, trips: int, recorder: Recorder, results: Mapping[int, View], operands: Sequence[View]
) -> None:
    backend = recorder.backend
    views: dict[StateName, View] = {str(at): operand for at, operand in enumerate(operands)}
    views |= {
        _stack_name(name): results.get(int(name)) or View.fresh(y.shape, y.dtype) for name, y in step.outputs.items()
    }
    for at, initial in enumerate(operands[:carried]):
        views[str(at)] = own = results.get(at) or View.fresh(initial.shape, initial.dtype)
        backend.launch_elementwise(recorder, expr.Body((expr.Store(expr.load(initial), own),)), own.shape)
    views[TRIP] = View.fresh((), INT32)

    layout = Layout(states=views)
    step = lay_out(step, backend, {name: view.order for name, view in views.items()}, layout)
    fuse(step, backend, layout, fusion := Fusion())
    schedule = build_schedule(step, layout, fusion, backend)
    starts = (0, views[TRIP]), (STATUS_CLEAR, schedule.status)  # the updates wait for a clear status word
    stores = tuple(expr.Store(expr.Scalar(INT32, np.int32(value)), view) for value, view in starts)
    backend.launch_elementwise(recorder, expr.Body(stores), ())
    recorder.launches += schedule.prepare
    with recorder.repeating(trips):
        recorder.launches += schedule.each_run


def _stack_name(result: str) -> str:
    return f"stack {result}"
