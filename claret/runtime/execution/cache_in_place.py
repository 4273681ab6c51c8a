"""Turns a KV cache that the model copies and continues into one that is written in place."""

from collections.abc import Mapping
from dataclasses import replace

from claret.geometry import INT32
from claret.runtime import ir
from claret.runtime.ir.caches import CONTINUE, append
from claret.runtime.ir.graph import Graph, readers
from claret.runtime.ir.leaves import INPUT
from claret.runtime.ir.node import Node
from claret.runtime.ir.views import CONCAT
from claret.symbolic import arange


def appended_axes(graph: Graph, pairs: Mapping[str, str]) -> dict[str, int]:
    """The inputs that are only continued along an axis, to become their outputs."""
    users = readers(graph.nodes())
    found = {}
    for name, output in pairs.items():
        if (joined := graph.outputs[output]).op in (CONCAT, CONTINUE):
            past, *rest = joined.inputs
            if past.op is INPUT and past.attrs["name"] == name and users[past] == [joined] and past not in rest:
                found[name] = joined.attrs["axis"]
    return found


def with_appends(graph: Graph, caches: Mapping[str, Node]) -> Graph:
    """The graph with these outputs written into caches, instead of being returned."""
    joins = {graph.outputs[name]: cache for name, cache in caches.items()}
    new = dict[Node, Node]()
    writes = []
    for node in graph.nodes():
        with ir.originating(node.origin):
            new[node] = node.with_inputs(new[source] for source in node.inputs)
            if node in joins:
                writes.append(_write(joins[node], new[node]))
                new[node] = ir.take_ranges(writes[-1], list(map(arange, node.shape)))
    graph = graph.with_results(new.__getitem__)
    outputs = {name: node for name, node in graph.outputs.items() if name not in caches}
    read = set(replace(graph, outputs=outputs).nodes())
    for at, write in enumerate(write for write in writes if write not in read):  # so that it is not dropped
        outputs[f"\0append{at}"] = ir.take_ranges(write, [range(min(extent, 1)) for extent in write.shape])
    names = {cache.attrs["name"] for cache in caches.values()}
    return replace(graph, outputs=outputs, volatile=graph.volatile | names, resident=graph.resident - caches.keys())


def _write(cache: Node, join: Node) -> Node:
    past, *rest = join.inputs
    axis = join.attrs["axis"]
    if all(part.shape[axis] == 0 for part in (rest[:1] if join.op is CONTINUE else rest)):
        return cache  # as in cross-attention after the first run, which then needs none of the encoder's states
    if join.op is CONTINUE:
        return append(cache, rest[0], ir.along(rest[1], 0, cache.ndim), axis)
    return append(cache, ir.concat(rest, axis), ir.constant(past.shape[axis], INT32), axis)
