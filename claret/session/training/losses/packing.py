"""Lets a decoder's linear layers work only on the tokens that count, and its last one only where there are labels.

The model's trace is rewritten, so this needs nothing of its file. Attention keeps the padded batch. The places must be
inputs of the step, since the passes take whatever depends on a node of the loss for the backward pass.
"""

import functools
import math
from dataclasses import replace

from claret.runtime import ir
from claret.runtime.ir import Kind, Node
from claret.runtime.ir.matmuls import MATMUL
from claret.runtime.ir.node import in_order
from claret.runtime.ir.views import BROADCAST, RESHAPE
from claret.symbolic import same

_STEPS_AFTER_MATMUL = 12  # a bias, scales and a soft cap


def pack_tokens(logits: Node, kept: Node, sources: Node) -> Node:
    """The logits of the kept tokens, in one sequence. The model must be causal, with its padding last.

    Args:
        kept: The places of those tokens in the flattened batch.
        sources: For each place, the kept token that has its values: itself, or the same token after the same prefix.
            For padding, any.
    """
    batch, length, _ = logits.shape
    packed: dict[Node, Node] = {}  # of the nodes that are computed for the kept tokens alone
    rebuilt: dict[Node, Node] = {}

    def has_token_rows(x: Node) -> bool:
        return any(same(x.shape[:-1], rows) for rows in ((batch, length), (batch * length,)))

    @functools.cache
    def pack(x: Node) -> Node:
        return packed[x] if x in packed else _take_rows(unpack(x), kept)

    @functools.cache
    def unpack(x: Node) -> Node:
        return ir.reshape(_take_rows(packed[x], sources), x.shape) if x in packed else rebuilt.get(x, x)

    for node in in_order([logits]):
        with ir.originating(node.origin):
            if _is_linear_layer(node) and has_token_rows(node):
                packed[node] = _with_rows(node, [pack(node.inputs[0]), unpack(node.inputs[1])], kept.size)
            elif any(x in packed for x in node.inputs) and has_token_rows(node) and _works_by_row(node):
                packed[node] = _with_rows(node, list(map(pack, node.inputs)), kept.size)
            elif any(x in packed or x in rebuilt for x in node.inputs):
                rebuilt[node] = node.with_inputs(map(unpack, node.inputs))
    with ir.originating(logits.origin):
        return pack(logits)


def logits_at(logits: Node, places: Node) -> Node:
    """The logits at these places of the flattened batch, in one sequence. The others are not computed."""

    @functools.cache
    def take(x: Node, steps: int) -> Node:
        with ir.originating(x.origin):
            if steps and _is_linear_layer(x):
                return _with_rows(x, [take(x.inputs[0], 0), x.inputs[1]], places.size)
            if steps and x.op is not BROADCAST and _works_by_row(x):
                return _with_rows(x, [take(source, steps - 1) for source in x.inputs], places.size)
            return _take_rows(x, places)

    return take(logits, _STEPS_AFTER_MATMUL)


def _is_linear_layer(x: Node) -> bool:
    return x.op is MATMUL and x.inputs[1].ndim == 2


def _works_by_row(x: Node) -> bool:
    """Whether each vector along its last axis comes from the same one of its inputs."""
    if x.op is RESHAPE:
        return same(x.inputs[0].shape[-1:], x.shape[-1:])
    if x.op is BROADCAST:
        return same(x.inputs[0].shape[:-1], x.shape[:-1])
    if x.op.kind in (Kind.REDUCTION, Kind.COMPOSITE):
        return bool(x.attrs.get("axes") == (x.ndim - 1,))
    return x.op.kind is Kind.ELEMENTWISE


def _with_rows(x: Node, inputs: list[Node], count: int) -> Node:
    """The node for inputs of the shape (1, count, features)."""
    shape = (1, count, x.shape[-1])
    if x.op is RESHAPE:
        return inputs[0]
    if x.op is BROADCAST:
        return ir.broadcast(inputs[0], shape)
    return replace(x.with_inputs(inputs), shape=shape, attrs=x.attrs | ({"axes": (2,)} if "axes" in x.attrs else {}))


def _take_rows(x: Node, places: Node) -> Node:
    shape = (1, places.size, x.shape[-1])
    if x.op is BROADCAST and all(same(extent, 1) for extent in x.inputs[0].shape[:-1]):
        return ir.broadcast(ir.reshape(x.inputs[0], (1, 1, x.inputs[0].size)), shape)
    rows = ir.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    return ir.reshape(ir.gather(rows, ir.reshape(places, (places.size,)), 0), shape)
