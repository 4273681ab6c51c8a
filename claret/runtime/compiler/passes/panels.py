"""Holds a large frozen matrix once: in the panels that the back end's GEMM reads, with no plain copy beside them."""

from collections.abc import Container
from dataclasses import replace

from claret.cl_kernels.backend import Backend
from claret.geometry import BFLOAT16, FLOAT16, FLOAT32, INT32
from claret.runtime import ir
from claret.runtime.compiler.rewrite import on_device, rewrite
from claret.runtime.ir.graph import Graph
from claret.runtime.ir.indexing import GATHER
from claret.runtime.ir.leaves import STATE, StateName
from claret.runtime.ir.matmuls import MATMUL
from claret.runtime.ir.node import Node
from claret.runtime.ir.views import PERMUTE
from claret.runtime.plan import Panels

_SMALLEST_MATRIX = 2**17  # elements


def use_panels(graph: Graph, backend: Backend, free: Container[StateName], chosen: dict[StateName, Panels]) -> Graph:
    """`chosen` has the weights that are in panels already, and gains some of the `free` ones. `graph` is placed."""
    for node in graph.nodes():
        if (
            node.op is MATMUL
            and node.on_device
            and node.dtype == FLOAT32
            and not node.attrs
            and (found := _matrix(node.inputs[1]))
        ):
            leaf, axis = found
            name = leaf.attrs["name"]
            width = backend.panel_width(leaf.shape[axis])
            if width and name in free and name not in graph.volatile and leaf.size >= _SMALLEST_MATRIX:
                chosen.setdefault(name, Panels(axis, width))
    if not chosen:
        return graph
    packed: dict[Node, Node] = {}

    def change(node: Node, old: Node) -> Node:
        if not node.on_device:
            return node
        if node.op is STATE and (panels := chosen.get(node.attrs["name"])):
            packed[old] = replace(node, shape=panels.shape(node.shape))
            columns = ir.merge_axes(ir.permute(packed[old], (1, 0, 2)), 1)
            return on_device(ir.move_axis(ir.take_range(columns, 1, range(node.shape[panels.axis])), 1, panels.axis))
        found = _matrix(old.inputs[node.op is MATMUL]) if node.op in (MATMUL, GATHER) else None
        if not found or found[0] not in packed:
            return node
        leaf = packed[found[0]]
        panels = chosen[found[0].attrs["name"]]
        cuts_columns = found[1] == panels.axis
        if node.op is GATHER:
            return (
                node
                if cuts_columns or node.attrs["axis"]
                else _gather_columns(leaf, node.inputs[1], old.inputs[0].shape[0], node)
            )
        if not cuts_columns and found[0].shape[panels.axis] % panels.width:
            return node
        return replace(
            node.with_inputs([node.inputs[0], leaf]), attrs=node.attrs | {"panels_for": (node.shape[-1], cuts_columns)}
        )

    return rewrite(graph, change)


def _matrix(x: Node) -> tuple[Node, int] | None:
    """The stored matrix that `x` is, perhaps transposed, and which of its axes are the columns of `x`."""
    leaf = x.inputs[0] if x.op is PERMUTE else x
    is_matrix = leaf.op is STATE and leaf.ndim == 2 and leaf.dtype in (FLOAT32, FLOAT16, BFLOAT16)
    return (leaf, int(leaf is x)) if is_matrix else None


def _gather_columns(leaf: Node, indices: Node, count: int, gather: Node) -> Node:
    """Whole columns, as of an embedding that is tied to the last layer."""
    _, rows, width = leaf.shape
    wanted = ir.cast(ir.clip(ir.where(indices < 0, indices + count, indices), 0, count - 1), INT32)
    starts = ir.unsqueeze(wanted + wanted / width * ((rows - 1) * width), -1)
    picked = ir.gather(ir.merge_axes(leaf, 0), starts + ir.iota((rows,)) * width, 0)
    return replace(on_device(picked), stored_as=gather.stored_as)
