"""Where no kernel fuses attention, takes its queries block by block, so that memory stays linear in the length."""

import functools
import math
import operator
from collections.abc import Hashable
from dataclasses import replace

from claret.runtime import ir
from claret.runtime.compiler.passes.placement import Policy, has_fused_kernel
from claret.runtime.compiler.rewrite import rewrite
from claret.runtime.ir.attention import ATTENTION, ATTENTION_GRADIENT
from claret.runtime.ir.graph import Graph
from claret.runtime.ir.node import Node, several_results
from claret.runtime.ir.views import equal_parts, take_before_broadcast

_LARGEST_BLOCK = 512  # queries
_MOST_SCORES = 2**27  # in a block, which must fit a buffer of any device


def in_blocks(graph: Graph, policy: Policy) -> Graph:
    def is_long(node: Node) -> bool:
        is_attention = node.op in (ATTENTION, ATTENTION_GRADIENT)
        return is_attention and not has_fused_kernel(node, policy, graph.precision) and not _fits(node, 1)

    done: dict[Hashable, list[Node]] = {}

    def change(node: Node, _: Node) -> Node:
        if not is_long(node):
            return node
        attrs = {name: value for name, value in node.attrs.items() if name != "result"}
        if (call := (node.op, node.inputs, *attrs.items())) not in done:
            done[call] = _results(node, attrs)
        result: int = node.attrs["result"]
        return done[call][result]

    return rewrite(graph, change) if any(map(is_long, graph.nodes())) else graph


def _fits(node: Node, count: int) -> bool:
    """Whether that many blocks are small enough, or as small as can be."""
    query, key = node.inputs[:2]
    if query.shape[2] > count * _LARGEST_BLOCK:
        return False
    return math.prod(query.shape[:3]) * key.shape[2] <= count * _MOST_SCORES or query.shape[2] < 2 * count


def _results(node: Node, attrs: dict[str, object]) -> list[Node]:
    """A block's three results are made together, so that its scores can go before the next block's come."""
    query, key, value, *others = node.inputs
    count = 2
    blocks = []
    while not _fits(node, count):
        count *= 2
    for rows in equal_parts(query.shape[2], count):
        # Marked, or the backward pass would keep the forward pass's scores rather than compute them again.
        part = replace(ir.take_range(query, 2, rows), recomputed=True)
        inputs = [part, key, value, *(take_before_broadcast(x, 2, rows) for x in others)]
        if node.op is ATTENTION:
            shapes = [(*part.shape[:3], size) for size in (value.shape[3], 1, 1)]
        else:
            shapes = [x.shape for x in inputs[:3]]
        blocks.append(several_results(node.op, inputs, *((shape, node.dtype) for shape in shapes), **attrs))
    return [
        functools.reduce(operator.add, parts) if at and node.op is ATTENTION_GRADIENT else ir.concat(parts, 2)
        for at, parts in enumerate(zip(*blocks, strict=True))
    ]
