"""Computes only the last position of an output. A prompt's other logits would take more memory than its model."""

import functools

from claret.runtime import ir
from claret.runtime.ir import Kind, Node
from claret.runtime.ir.matmuls import MATMUL
from claret.runtime.ir.views import BROADCAST, RESHAPE
from claret.symbolic import counted_range, same

_STEPS_AFTER_MATMUL = 12  # a bias, scales and a soft cap
_STEPS_BEFORE_MATMUL = 2  # they keep a dequantized operand beside its matmul, for the pass `integers`


def last_position(output: Node) -> Node:
    """`output[:, -1:]`, with the slice moved ahead of the last matmul. Any rank but 3 stays whole."""
    if output.ndim != 3 or same(output.shape[1], 1) or not output.size:
        return output
    batch, length, _ = output.shape

    @functools.cache
    def cut(x: Node, steps: int, is_operand: bool) -> Node:
        """`x` has a row for each position of each sample."""
        shape = (batch, 1, x.shape[-1])
        source = x.inputs[0] if x.inputs else x
        with ir.originating(x.origin):
            if x.op is BROADCAST and all(same(extent, 1) for extent in source.shape[:-1]):
                return ir.broadcast(ir.reshape(source, (1, 1, source.shape[-1])), shape)
            if steps and x.op is RESHAPE and source.ndim and same(source.shape[-1], x.shape[-1]):
                return cut(source, steps - 1, is_operand)
            if steps and x.op.kind is Kind.ELEMENTWISE:
                return Node(x.op, tuple(cut(y, steps - 1, is_operand) for y in x.inputs), shape, x.dtype, x.attrs)
            if x.op is MATMUL and x.inputs[1].ndim == 2 and not is_operand:
                return Node(x.op, (cut(source, _STEPS_BEFORE_MATMUL, True), x.inputs[1]), shape, x.dtype, x.attrs)
            return ir.take_range(ir.reshape(x, (batch, length, x.shape[-1])), 1, counted_range(length - 1, 1))

    return cut(output, _STEPS_AFTER_MATMUL, False)
