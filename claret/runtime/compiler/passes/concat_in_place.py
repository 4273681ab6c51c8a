"""Lets kernels write a concat's parts straight into its result, which then needs no copies."""

from collections import defaultdict
from dataclasses import replace

from claret.cl_kernels.codegen.view import Storage, View
from claret.geometry import Shape
from claret.runtime.compiler.passes.layout import Layout
from claret.runtime.ir.graph import Graph, readers
from claret.runtime.ir.node import Kind, Node
from claret.runtime.ir.views import CONCAT
from claret.symbolic import counted_range, same


def move_parts(graph: Graph, layout: Layout) -> Graph:
    """Later concats go first, so that the parts of a part end up in the outermost result."""
    nodes = graph.nodes()
    views = layout.views
    users = readers(nodes)
    results = set(graph.results())
    viewers: dict[Storage, list[Node]] = defaultdict(list)  # the first one computes it
    for node in nodes:
        if node.on_device:
            viewers[views[node].storage].append(node)

    for concat in (node for node in reversed(nodes) if node.op is CONCAT and node.on_device):
        axis = concat.attrs["axis"]
        start = 0
        for part in concat.inputs:
            old, new = views[part], views[concat].take_along(axis, counted_range(start, part.shape[axis]))
            start += part.shape[axis]
            sharing = viewers[old.storage]
            if not _can_move(old, new) or not results.isdisjoint(sharing):
                continue
            if not all(map(_takes_any_strides, (*sharing, *(user for node in sharing for user in users[node])))):
                continue
            if same(_moving_strides(old), _moving_strides(new)):
                for node in sharing:
                    views[node] = replace(views[node], storage=new.storage, offset=views[node].offset + new.offset)
            elif sharing == [part]:
                views[part] = new
    return graph


def _can_move(old: View, new: View) -> bool:
    is_temporary = (
        not old.storage.invariant and not new.storage.invariant and old.storage.stored_dtype == new.storage.stored_dtype
    )
    return (
        is_temporary and old.size > 0 and old.is_whole and old.order == new.order and all(x >= 0 for x in old.strides)
    )


def _takes_any_strides(node: Node) -> bool:
    return node.op is CONCAT or node.op.kind in (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.FUSION_ROOT, Kind.VIEW)


def _moving_strides(view: View) -> Shape:
    return tuple(stride for stride, n in zip(view.strides, view.shape, strict=True) if not same(n, 1))
