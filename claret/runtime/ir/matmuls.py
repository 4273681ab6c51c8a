"""Matrix multiplication."""

from collections.abc import Callable
from typing import Any

from claret.cpu_kernels import reductions as kernels
from claret.geometry import FLOAT64, INT32, Array
from claret.runtime.ir.node import Kind, Node, Primitive, ShapeError
from claret.runtime.ir.views import broadcast, common_shape, merge_axes, move_axis, reshape


def matmul(a: Node, b: Node) -> Node:
    """numpy's matmul. The primitive itself takes one matrix `b`, or one for each matrix of `a`."""
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)] or a.dtype != b.dtype:
        raise ShapeError(f"cannot multiply the matrices {a.dtype}{list(a.shape)} and {b.dtype}{list(b.shape)}")
    if b.ndim == 1:
        return reshape(matmul(a, reshape(b, (b.size, 1))), a.shape[:-1])
    if a.ndim == 1:
        return reshape(matmul(reshape(a, (1, a.size)), b), (*b.shape[:-2], b.shape[-1]))
    if b.ndim > 2:
        batch = common_shape(a.shape[:-2], b.shape[:-2])
        a, b = broadcast(a, batch + a.shape[-2:]), broadcast(b, batch + b.shape[-2:])
    return Node(MATMUL, (a, b), (*a.shape[:-1], b.shape[-1]), a.dtype)


def with_integer_sums(product: Node) -> Node:
    """A matmul or convolution of integers within 255 of zero, summed exactly, as int32."""
    if product.op.kind is Kind.VIEW:
        return Node(product.op, (with_integer_sums(product.inputs[0]),), product.shape, INT32, product.attrs)
    return Node(product.op, product.inputs, product.shape, INT32, product.attrs | {"integer": True})


def with_rounded_input(product: Node) -> Node:
    """A matmul by a block-quantized weight, whose first operand a back end may round to bytes, block by block."""
    if product.op.kind is Kind.VIEW:
        return product.with_inputs([with_rounded_input(product.inputs[0])])
    return Node(product.op, product.inputs, product.shape, product.dtype, {"may_round": True})


def exact_for_integers(kernel: Callable[..., Array]) -> Callable[..., Array]:
    def run(*arrays: Array, integer: bool = False, may_round: bool = False, **attrs: Any) -> Array:
        return kernel(*(x.astype(FLOAT64) if integer else x for x in arrays), **attrs)

    return run


def transpose(x: Node) -> Node:
    return move_axis(x, -1, -2)


def _matmul_derivative(gradient: Node, _: Node, a: Node, b: Node, **__: bool) -> list[Node]:
    by_a = matmul(gradient, transpose(b))
    if b.ndim == 2:
        a, gradient = merge_axes(a, 0, -1), merge_axes(gradient, 0, -1)
    return [by_a, matmul(transpose(a), gradient)]


MATMUL = Primitive("matmul", Kind.FUSION_ROOT, exact_for_integers(kernels.matmul), _matmul_derivative)
