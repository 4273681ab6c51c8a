"""Where a sum has a matmul and one of a short K, as a layer with an adapter does, one GEMM makes both.

Alone, the thin one would take a pass over the result for very little arithmetic.
"""

import math
from collections import defaultdict

from claret.cl_kernels.backend import Backend
from claret.geometry import FLOAT32
from claret.runtime.ir.graph import Graph, readers
from claret.runtime.ir.matmuls import MATMUL
from claret.runtime.ir.node import Node
from claret.runtime.ir.quantized import DEQUANTIZE
from claret.runtime.ir.views import before_views
from claret.symbolic import is_symbolic

_LEAST_RATIO = 4  # of the two Ks


def join(graph: Graph, backend: Backend) -> Graph:
    """The matmul gains the thin one's operands. It takes the place of the later of the two. `graph` is placed."""
    if not backend.longest_thin_k or not (pairs := _find_pairs(graph, backend.longest_thin_k)):
        return graph
    dropped = {term for later, pair in pairs.items() for term in pair if term is not later}
    new: dict[Node, Node] = {}
    for node in graph.nodes():
        if node in dropped:
            continue
        if pair := pairs.get(node):
            new[node] = pair[0].with_inputs(new[x] for term in pair for x in term.inputs)
        elif dropped.isdisjoint(node.inputs):
            new[node] = node.with_inputs(new[x] for x in node.inputs)
        elif left := [x for x in node.inputs if x not in dropped]:
            new[node] = new[left[0]]
        else:
            dropped.add(node)
    return graph.with_results(new.__getitem__)


def _find_pairs(graph: Graph, longest_k: int) -> dict[Node, tuple[Node, Node]]:
    """A matmul and a thin one, by the later of them."""
    nodes = graph.nodes()
    products = [node for node in nodes if _is_plain_matmul(node)]
    thin = {node for node in products if not node.attrs and 0 < node.inputs[0].shape[-1] <= longest_k}
    if not thin:
        return {}
    users = readers(nodes)
    results = set(graph.results())

    def sum_of(term: Node) -> Node:
        while term not in results and len(users[term]) == 1 and _adds_two(users[term][0]):
            term = users[term][0]
        return term

    sums = defaultdict(list)
    for node in products:
        sums[sum_of(node), node.recomputed].append(node)
    pairs = {}
    for terms in sums.values():
        while len(terms) > 1:
            earlier, later = terms[-2:]
            short, long = sorted(terms[-2:], key=lambda term: term.inputs[0].shape[-1])
            fits = short in thin and long.inputs[0].shape[-1] >= _LEAST_RATIO * short.inputs[0].shape[-1]
            if fits and math.prod(later.shape[:-1]) != 1:  # a single row has kernels of its own
                pairs[later] = long, short
                terms.remove(earlier)
            terms.pop()
    return pairs


def _is_plain_matmul(node: Node) -> bool:
    if node.op is not MATMUL or not node.on_device or node.dtype != FLOAT32 or node.stored_as:
        return False
    if before_views(node.inputs[1]).op is DEQUANTIZE:  # blocks have kernels of their own
        return False
    has_one_matrix = node.attrs.keys() == {"panels_for"} or (not node.attrs and node.inputs[1].ndim == 2)
    return has_one_matrix and not is_symbolic(node.inputs[0].shape[-1])


def _adds_two(node: Node) -> bool:
    return node.op.name == "add" and node.on_device and not node.stored_as and node.inputs[0] is not node.inputs[1]
