"""How much arithmetic a node does."""

import math

from claret import limits
from claret.runtime.ir.attention import ATTENTION, ATTENTION_GRADIENT
from claret.runtime.ir.indexing import GATHER
from claret.runtime.ir.matmuls import MATMUL
from claret.runtime.ir.node import Kind, Node
from claret.runtime.ir.recurrence import RECURRENCE
from claret.runtime.ir.windows import CONV, CONV_INPUT_GRADIENT, CONV_WEIGHT_GRADIENT

GEMMS = (MATMUL, CONV, CONV_INPUT_GRADIENT, CONV_WEIGHT_GRADIENT)


def has_inner_loop(node: Node) -> bool:
    """Whether it is a matmul, a convolution or a pooling."""
    return node.op.kind is Kind.FUSION_ROOT and node.op is not GATHER


def flops(node: Node) -> int:
    """The multiplications and additions of a matmul, convolution, attention or recurrence by definition, or 0."""
    if node.op is MATMUL:
        return 2 * node.size * sum(left.shape[-1] for left in node.inputs[::2])  # it may add a thin product
    if node.op in (ATTENTION, ATTENTION_GRADIENT) and not node.attrs["result"]:
        query, key, value = node.inputs[:3]
        pairs = math.prod(query.shape[:3]) * key.shape[2]
        return 2 * pairs * (query.shape[3] + value.shape[3]) * (1 if node.op is ATTENTION else 2)
    if node.op is RECURRENCE and not node.attrs["result"]:
        return 2 * math.prod(node.shape[:2]) * sum(matrix.size for matrix in node.inputs[: len(node.attrs["stages"])])
    if node.op not in GEMMS:
        return 0
    first, second = node.inputs
    result, weight = {CONV: (node, second), CONV_INPUT_GRADIENT: (first, second)}.get(node.op, (second, node))
    return 2 * result.size * math.prod(weight.shape[1:])


def is_too_large(node: Node) -> bool:
    return node.size * node.dtype.itemsize > limits.max_tensor_bytes


def too_large(node: Node) -> str:
    """The message that refuses a node."""
    nbytes = node.size * node.dtype.itemsize
    return limits.exceeded("max_tensor_bytes", f"its result {list(node.shape)} needs {nbytes:,} bytes")
