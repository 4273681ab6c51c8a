"""Keeps int8 and 16-bit weights narrow in memory. A reader that needs floats gets a copy, while it works."""

from collections.abc import Hashable
from dataclasses import replace

from claret.cl_kernels.backend import Backend
from claret.geometry import BFLOAT16, FLOAT16
from claret.runtime import ir
from claret.runtime.compiler.rewrite import rewrite
from claret.runtime.ir.elementwise import CAST
from claret.runtime.ir.graph import Graph
from claret.runtime.ir.indexing import GATHER
from claret.runtime.ir.leaves import COMPUTED, CONSTANT, INPUT, STATE
from claret.runtime.ir.node import Kind, Node, call_of, in_order
from claret.runtime.ir.quantized import DEQUANTIZE
from claret.runtime.ir.views import BROADCAST, before_views, uniform_value
from claret.runtime.ir.work import GEMMS

SMALLEST_NARROW_WEIGHT = 4096  # elements


def widens_weight(node: Node) -> bool:
    if node.op is not CAST or node.dtype.kind != "f" or not 0 < (source := node.inputs[0]).dtype.itemsize < 4:
        return False
    while source.op.kind is Kind.VIEW and source.op is not BROADCAST:
        source = source.inputs[0]
    is_large = source.op in (CONSTANT, STATE) and source.size >= SMALLEST_NARROW_WEIGHT
    # A filter over an image's colours is small, and would take longer to pack at each run than to use.
    return is_large and not (source.ndim == 4 and source.shape[1] == 3)


def read_directly(graph: Graph, backend: Backend) -> Graph:
    """A matmul or convolution takes a 16-bit weight without a copy, and so may blocks their scales. After placement."""
    readers = (*GEMMS, DEQUANTIZE) if backend.reads_narrow_scales else GEMMS

    def has_half_weight(node: Node) -> bool:
        cast = before_views(node.inputs[1]) if node.op in readers and node.on_device and node.inputs[1:] else None
        return bool(cast and cast.on_device and widens_weight(cast) and cast.inputs[0].dtype in (FLOAT16, BFLOAT16))

    def before_cast(node: Node) -> Node:
        if node.op is CAST:
            return node.inputs[0]
        source = before_cast(node.inputs[0])
        return replace(node.with_inputs([source]), dtype=source.dtype)

    def change(node: Node, _: Node) -> Node:
        if not has_half_weight(node):
            return node
        first, weight, *others = node.inputs
        return node.with_inputs([first, before_cast(weight), *others])

    return rewrite(graph, change) if any(map(has_half_weight, graph.nodes())) else graph


def widen_late(graph: Graph) -> Graph:
    nodes = graph.nodes()
    varying = set[Node]()
    wide = set[Node]()
    for node in nodes:
        if (
            node.op in (INPUT, COMPUTED)
            or node.attrs.get("name") in graph.volatile
            or not varying.isdisjoint(node.inputs)
        ):
            varying.add(node)
        elif widens_weight(node) or (
            node.op.kind in (Kind.VIEW, Kind.ELEMENTWISE) and not wide.isdisjoint(node.inputs)
        ):
            wide.add(node)
    if not wide:
        return graph
    new: dict[Node, Node] = {}
    operands: dict[Hashable, list[Node]] = {}

    class Narrow:
        def __contains__(self, node: object) -> bool:
            return node not in wide

    def duplicate(result: Node) -> Node:
        copies: dict[Node, Node] = {}
        for node in in_order([result], skip=Narrow()):
            copy = node.with_inputs(copies.get(source) or new[source] for source in node.inputs)
            copies[node] = replace(copy, recomputed=True)
        return copies.get(result) or new[result]

    def gather_first(table: Node, gather: Node) -> Node:
        """Rows are picked first and widened after."""
        if (value := uniform_value(table)) is not None:
            return ir.full(gather.shape, value.item(), table.dtype)
        if table in wide and table.op.kind is Kind.ELEMENTWISE:
            return Node(
                table.op, tuple(gather_first(x, gather) for x in table.inputs), gather.shape, table.dtype, table.attrs
            )
        return ir.gather(duplicate(table), new[gather.inputs[1]], gather.attrs["axis"])

    for node in nodes:
        if node.op is GATHER and node.inputs[0] in wide:
            with ir.originating(node.origin):
                new[node] = gather_first(node.inputs[0], node)
        else:
            if (call := call_of(node)) not in operands:
                operands[call] = [new[x] if node in wide else duplicate(x) for x in node.inputs]
            new[node] = node.with_inputs(operands[call])
    return graph.with_results(new.__getitem__)
