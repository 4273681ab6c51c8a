"""Where few queries attend to a long source, the projections of its keys and values move onto the queries' side.

Q (X Wk)' is (Q Wk') X', and P (X Wv) is (P X) Wv. So every head attends to the source itself.
"""

from typing import NamedTuple

from claret.runtime import ir
from claret.runtime.compiler.rewrite import rewrite
from claret.runtime.ir.attention import ATTENTION, by_group
from claret.runtime.ir.graph import Graph, readers
from claret.runtime.ir.matmuls import MATMUL
from claret.runtime.ir.node import Node, in_order, several_results
from claret.runtime.ir.views import BROADCAST, PERMUTE, RESHAPE
from claret.symbolic import same

# Of a forward pass's arithmetic. The backward pass saves less: a frozen projection has one gradient, and attention two.
_MOST_PERCENT = 57
_FEWEST_PRODUCTS = 10_000_000  # for each row of the batch, to repay more launches
_MOST_STEPS = 8  # in a projection, with its bias, scale and adapter


class _Affine(NamedTuple):
    """source @ matrix + bias, where the source has the axes (batch, position, feature)."""

    source: Node
    matrix: Node
    bias: Node | None = None  # one row

    def times(self, factor: Node) -> "_Affine":
        return _Affine(self.source, self.matrix * factor, self.bias and self.bias * factor)


def absorb_projections(graph: Graph) -> Graph:
    """Not in 16 bits, where heads this wide would have their scores stored, and so rounded."""
    candidates = [node for node in graph.nodes() if _is_cross_attention(node)]
    if not candidates or graph.precision in ("float16", "bfloat16"):
        return graph
    users = readers(graph.nodes())
    results = set(graph.results())

    def gains(node: Node) -> bool:
        if not (found := _projections(node)):
            return False
        source = found[0].source
        projected = {source}
        for x in in_order(node.inputs[1:3], skip={source}):
            if x.ndim > 2 and not projected.isdisjoint(x.inputs):
                projected.add(x)
        projected.remove(source)
        has_other_use = any(x in results or set(users[x]) - projected - {node} for x in projected)
        return not has_other_use and _is_cheaper(node, source)

    chosen = set(filter(gains, candidates))
    return rewrite(graph, lambda node, old: _absorb(node) if old in chosen else node) if chosen else graph


def _is_cross_attention(node: Node) -> bool:
    if node.op is not ATTENTION or node.attrs["result"] or node.attrs["softcap"]:
        return False
    return not same(node.inputs[0].shape[2], node.inputs[1].shape[2])


def _is_cheaper(attention: Node, source: Node) -> bool:
    query, key, value = attention.inputs[:3]
    queries, (_, length, features) = query.shape[1] * query.shape[2], source.shape
    sizes = key.shape[3] + value.shape[3]
    before = length * sizes * (features * key.shape[1] + queries)
    after = queries * features * (sizes + 2 * length)
    return 100 * after <= _MOST_PERCENT * before and before >= _FEWEST_PRODUCTS


def _absorb(node: Node) -> Node:
    query, key, value, *others = node.inputs
    found = _projections(node)
    assert found
    keys, values = found

    def by_head(matrix: Node, heads: Node) -> Node:
        return ir.permute(ir.reshape(matrix, (1, matrix.shape[0], heads.shape[1], heads.shape[3])), (0, 2, 1, 3))

    source = ir.unsqueeze(keys.source, 1)
    moved = by_group(query, ir.transpose(by_head(keys.matrix, key)))
    if keys.bias:  # the softmax cancels it, so its gradient is zero
        moved += ir.total(keys.bias) * 0
    attrs = {name: value for name, value in node.attrs.items() if name != "result"}
    types = [((*query.shape[:3], size), node.dtype) for size in (source.shape[3], 1, 1)]
    mixed, _, total = several_results(ATTENTION, [moved, source, source, *others], *types, **attrs)
    result = by_group(mixed, by_head(values.matrix, value))
    if not values.bias:
        return result
    return result + by_group(ir.cast(total > 0, node.dtype), by_head(values.bias, value))  # unless it sees no key


def _projections(attention: Node) -> tuple[_Affine, _Affine] | None:
    keys, values = map(_match_heads, attention.inputs[1:3])
    if not keys or not values or keys.source is not values.source:
        return None
    return None if values.bias and attention.attrs["dropout"] else (keys, values)  # weights that do not add up to 1


def _match_heads(x: Node, axes: tuple[int, ...] = (0, 1, 2, 3)) -> _Affine | None:
    """`axes` are those of `x` that hold the batch, the heads, the positions and the features."""
    if x.op is PERMUTE:
        return _match_heads(x.inputs[0], tuple(x.attrs["axes"][axis] for axis in axes))
    if x.op.name == "multiply" and (factor := _repeated(x.inputs[1], 1)):
        return (found := _match_heads(x.inputs[0], axes)) and found.times(factor)
    splits = x.op is RESHAPE and x.inputs[0].ndim == 3 and same(x.inputs[0].shape[:2], x.shape[:2])
    return _match_affine(x.inputs[0], _MOST_STEPS) if splits and axes == (0, 2, 1, 3) else None


def _match_affine(x: Node, steps: int) -> _Affine | None:
    if x.op is MATMUL and not x.attrs and x.inputs[1].ndim == 2:
        rows, matrix = x.inputs
        # An adapter's two matrices become one.
        thin = _match_affine(rows, min(steps - 1, 1)) if steps and 4 * matrix.shape[0] <= matrix.shape[1] else None
        return _Affine(thin.source, ir.matmul(thin.matrix, matrix)) if thin and not thin.bias else _Affine(rows, matrix)
    if not steps or x.op.name not in ("add", "multiply"):
        return None
    for term, other in x.inputs, x.inputs[::-1]:
        if not (found := _match_affine(term, steps - 1)):
            continue
        if x.op.name == "multiply":
            return found.times(factor) if (factor := _repeated(other, 1)) else None
        if row := _repeated(other, x.shape[2]):
            return found._replace(bias=found.bias + row if found.bias else row)
        if (second := _match_affine(other, steps - 1)) and second.source is found.source and not second.bias:
            return found._replace(matrix=found.matrix + second.matrix)
    return None


def _repeated(x: Node, count: int) -> Node | None:
    """The one row of that many values that `x` repeats."""
    row = x.inputs[0] if x.op is BROADCAST else None
    return ir.reshape(row, (1, count)) if row and same((row.size, row.shape[-1]), (count, count)) else None
