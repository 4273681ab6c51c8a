"""Keeps an embedding's gradient as the rows that were used, and a row of zeros that stands for all the others.

The optimizer's kernel reads each row through a table, so the whole gradient is never written.
"""

from claret.runtime import ir
from claret.runtime.compiler.rewrite import rewrite
from claret.runtime.ir.graph import Graph, readers
from claret.runtime.ir.indexing import GATHER, SCATTER
from claret.runtime.ir.node import Kind, Node
from claret.symbolic import hint, is_symbolic

_SMALLEST_TABLE = 2**18  # elements
_ROWS_FOR_EACH_INDEX = 4


def keep_used_rows(graph: Graph) -> Graph:
    """Keep an embedding's gradient as the rows that were used, where nothing but the update reads it."""
    nodes = graph.nodes()
    if not graph.updates or not any(map(_is_sparse, nodes)):
        return graph
    users = readers(nodes)
    read_whole = {*graph.outputs.values(), *(check.failed for check in graph.checks)}
    for node in reversed(nodes):
        if any(user in read_whole or user.op.kind is not Kind.ELEMENTWISE for user in users[node]):
            read_whole.add(node)
    return rewrite(graph, lambda node, old: _by_table(node) if _is_sparse(old) and old not in read_whole else node)


def reads_used_rows(node: Node) -> bool:
    return node.op is GATHER and node.inputs[0].op is SCATTER and node.attrs["axis"] == 0


def _is_sparse(node: Node) -> bool:
    if node.op is not SCATTER or (node.attrs["axis"], node.attrs["combine"]) != (0, "sum") or is_symbolic(node.shape):
        return False
    return node.size >= _SMALLEST_TABLE and 0 < hint(node.inputs[1].size) * _ROWS_FOR_EACH_INDEX <= node.shape[0]


def _by_table(whole: Node) -> Node:
    """A row's place is the position of its last index, counted from 1."""
    updates, indices = whole.inputs
    places = ir.maximum(ir.scatter(ir.iota(indices.shape) + 1, indices, 0, whole.shape[0], "max"), 0)
    used = ir.scatter(updates, ir.gather(places, indices, 0), 0, indices.size + 1)
    return ir.gather(used, places, 0)
