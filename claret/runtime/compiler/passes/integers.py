"""Gives a matmul or convolution the bytes that its operands were dequantized from, and scales its sums instead."""

from dataclasses import dataclass, replace

import numpy as np

from claret.cl_kernels.backend import Backend, DotProduct
from claret.geometry import FLOAT32, INT32, DType
from claret.runtime import ir
from claret.runtime.compiler.rewrite import on_device, rewrite
from claret.runtime.ir.elementwise import CAST, COPY
from claret.runtime.ir.evaluate import evaluate
from claret.runtime.ir.graph import Graph
from claret.runtime.ir.leaves import CONSTANT
from claret.runtime.ir.matmuls import MATMUL
from claret.runtime.ir.node import Kind, Node, in_order
from claret.runtime.ir.quantized import CENTERED
from claret.runtime.ir.views import BROADCAST, PAD, PERMUTE, before_views
from claret.runtime.ir.windows import CONV
from claret.symbolic import is_symbolic, same

_LONGEST_K = 2**31 // 255**2  # so that no sum of products overflows

_Narrowed = dict[tuple[Node, DType], Node]  # layers with one input share its bytes


@dataclass(frozen=True)
class _Quantized:
    """(values - zero) * scale. The last two have the values' rank, and are not broadcast."""

    values: Node
    zero: Node
    scale: Node | None
    signed: bool

    def is_constant_along(self, *axes: int) -> bool:
        return all(same(x.shape[axis], 1) for x in (self.zero, self.scale) if x for axis in axes)

    def shift_into(self, dtype: DType) -> int:
        return 0 if dtype.itemsize > 1 else 128 * (self.signed - (dtype.kind == "i"))


def stay_in_integers(graph: Graph, backend: Backend) -> Graph:
    """`graph` has been placed."""
    narrowed: _Narrowed = {}

    def change(node: Node, _: Node) -> Node:
        if node.op not in (MATMUL, CONV) or not node.on_device or not (b := _match_quantized(node.inputs[1])):
            return node
        if not (_stored_bytes(b.values) or "integer" in node.attrs):  # rounding to bytes would hide a NaN in training
            return node
        if (a := _match_quantized(node.inputs[0])) and _suits(node, a, b) and (found := backend.integer_dot()):
            k = node.inputs[1].shape[-2 if node.op is MATMUL else 1]
            if node.op is CONV and node.attrs["groups"] == 1 and 2 * (-k % 4) < k:  # such as an image's colours
                k += -k % 4
            dot = found.for_right_within(*_range_of(b)) if k % 4 == 0 else found
            if k % dot.count == 0 and (node.op is MATMUL or _is_zero(b.zero + b.shift_into(dot.right))):
                return on_device(_in_integers(node, a, b, k, dot, narrowed))
        return on_device(_by_stored_bytes(node, b) or node)

    return rewrite(graph, change) if any(node.op is CENTERED for node in graph.nodes()) else graph


def _match_quantized(x: Node) -> _Quantized | None:
    if not x.on_device:
        return None
    if x.op is CENTERED:
        values, signed = x.inputs[0], x.attrs["signed"]
        if values.op is CONSTANT:  # a small weight, whose cast has been folded
            stored = ir.constant(values.attrs["value"].astype(np.int8 if signed else np.uint8))
            values = on_device(ir.cast(stored, values.dtype))
        return _Quantized(values, _unbroadcast(x.inputs[1]), None, signed)
    found = _match_quantized(x.inputs[0]) if x.op.name in ("multiply", "permute", "reshape") else None
    if not found:
        return None
    if x.op.name == "multiply":
        return None if found.scale else replace(found, scale=_unbroadcast(x.inputs[1]))
    if x.op is not PERMUTE and not found.is_constant_along(*range(found.values.ndim)):
        return None

    def apply_view(small: Node) -> Node:
        return ir.permute(small, x.attrs["axes"]) if x.op is PERMUTE else ir.reshape(small, (1,) * x.ndim)

    values = on_device(Node(x.op, (found.values,), x.shape, x.dtype, x.attrs))
    return _Quantized(values, apply_view(found.zero), found.scale and apply_view(found.scale), found.signed)


def _unbroadcast(x: Node) -> Node:
    return x.inputs[0] if x.op is BROADCAST else x


def _stored_bytes(values: Node) -> Node | None:
    """The constant of bytes that these floats are cast from, seen through the same views."""
    if values.op.kind is Kind.VIEW:
        source = _stored_bytes(values.inputs[0])
        return source and Node(values.op, (source,), values.shape, source.dtype, values.attrs)
    return values.inputs[0] if values.op is CAST and before_views(values.inputs[0]).op is CONSTANT else None


def _range_of(x: _Quantized) -> tuple[int, int]:
    """The range of its quantized values, as signed bytes."""
    if not (stored := _stored_bytes(x.values)):
        return -128, 127
    values = before_views(stored).attrs["value"]
    shift = x.shift_into(np.dtype(np.int8))
    return int(values.min()) + shift, int(values.max()) + shift


def _fold(x: Node) -> Node:
    is_constant = all(node.op is CONSTANT for node in in_order([x]) if not node.inputs)
    return ir.constant(evaluate(x, lambda _: np.zeros(0))) if is_constant and not is_symbolic(x.shape) else x


def _is_zero(x: Node) -> bool:
    return (folded := _fold(x)).op is CONSTANT and not folded.attrs["value"].any()


def _suits(node: Node, a: _Quantized, b: _Quantized) -> bool:
    if node.op is MATMUL:
        k = a.values.shape[-1]
        fits = a.is_constant_along(-1) and b.is_constant_along(-2)
    else:
        k = b.values.size // max(1, b.values.shape[0])
        fits = a.is_constant_along(*range(node.ndim)) and b.is_constant_along(*range(1, node.ndim))
    return fits and not is_symbolic(k) and 0 < k <= _LONGEST_K


def _in_integers(node: Node, a: _Quantized, b: _Quantized, k: int, dot: DotProduct, narrowed: _Narrowed) -> Node:
    """The sum of (a - za)(b - zb) is that of ab, less za times that of b, less zb times that of a - za.

    A convolution's channels are padded up to `k`.
    """
    a_shift, b_shift = a.shift_into(dot.left), b.shift_into(dot.right)
    a_zero, b_zero = _fold(a.zero + a_shift), _fold(b.zero + b_shift)
    if (key := (a.values, dot.left)) not in narrowed:
        values = a.values + a_shift if a_shift else a.values
        narrowed[key] = on_device(Node(COPY, (values,), values.shape, FLOAT32, stored_as=dot.left))
    left = narrowed[key]
    attrs = dict(node.attrs, integer=True, integer_dot=dot)
    if not (right := _stored_bytes(b.values)):
        right = b.values + b_shift
    elif b_shift:
        right = _fold(ir.cast(ir.cast(right, INT32) + b_shift, dot.right))
    if node.op is CONV:
        window = node.attrs["window"]
        spare = k - right.shape[1]
        if spare or (any(map(any, window.pads)) and not _is_zero(a_zero)):
            pads = ((0, 0), (0, spare), *window.pads)
            left = Node(PAD, (left, a_zero), ir.pad(left, pads).shape, FLOAT32, {"pads": pads}, stored_as=dot.left)
            right = _fold(ir.pad_axis(right, 1, 0, spare)) if spare else right
            attrs["window"] = replace(window, pads=((0, 0),) * len(window.pads))

    def by_column(x: Node) -> Node:
        return x if node.op is MATMUL else ir.along(x, 1, node.ndim)

    corrections = []
    if not _is_zero(a_zero):
        k_axes = [right.ndim - 2] if node.op is MATMUL else range(1, right.ndim)
        totals = by_column(ir.reduce_sum(ir.cast(right, INT32), k_axes))
        corrections.append(_fold(_fold(totals) * _fold(ir.cast(a_zero, INT32))))
    if not _is_zero(b_zero):
        rows = ir.cast(ir.reduce_sum(left - a_zero, [left.ndim - 1]), INT32)
        corrections.append(rows * _fold(ir.cast(b_zero, INT32)))
    scales = [x for x in (a.scale, b.scale and by_column(b.scale)) if x]
    scale = scales[0] * scales[1] if len(scales) == 2 else next(iter(scales), None)
    # All that the epilogue reads is placed first, so that it can join the GEMM's kernel.
    corrections = list(map(on_device, corrections))
    scale = scale and on_device(scale)
    sums = Node(node.op, (on_device(left), on_device(right)), node.shape, INT32, attrs)
    for correction in corrections:
        sums = sums - correction
    return ir.cast(sums, node.dtype) * scale if scale else ir.cast(sums, node.dtype)


def _by_stored_bytes(node: Node, b: _Quantized) -> Node | None:
    """Floats times a weight of bytes, which the kernel widens as it loads them."""
    if node.op is not MATMUL or b.values.ndim != 2 or not (stored := _stored_bytes(b.values)) or not _is_zero(b.zero):
        return None
    a = node.inputs[0]
    scale = b.scale
    if scale and scale.shape[0] > 1:  # as in the input's gradient
        if scale.shape[1] > 1:
            return None
        a = a * ir.transpose(scale)
        scale = None
    product = Node(MATMUL, (a, stored), node.shape, node.dtype, node.attrs)
    return product * scale if scale else product
