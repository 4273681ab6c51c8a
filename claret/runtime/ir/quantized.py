"""Primitives that say where floats come from narrow integers, so that a back end can work on those."""

from claret.cpu_kernels import blocks as kernels
from claret.geometry import FLOAT32
from claret.runtime.ir.elementwise import apply, cast
from claret.runtime.ir.node import Kind, Node, Operand, Primitive, ShapeError
from claret.runtime.ir.reductions import reduce_sum
from claret.runtime.ir.views import full, reshape
from claret.storage import StorageType


def center(quantized: Node, zero: Operand, signed: bool) -> Node:
    """The difference of two floats that hold the values of int8, or else of uint8."""
    difference = apply(CENTERED, quantized, zero)
    return Node(CENTERED, difference.inputs, difference.shape, difference.dtype, {"signed": signed})


def dequantize_blocks(
    packed: Node, scales: Node, bits: int, block_size: int, zeros: Node | float = 0, codes: Node | None = None
) -> Node:
    """A vector of (q - zero) * scale, or with `codes` of codes[q] * scale. On a device it takes no memory.

    The values q fill each byte of `packed` from its low bits. Each `block_size` of them have a scale and a zero.
    """
    count = scales.size * block_size
    extra = codes or (zeros if isinstance(zeros, Node) else None)
    if packed.size * 8 != count * bits or (isinstance(zeros, Node) and zeros.size != scales.size):
        raise ShapeError(f"{packed.size} bytes are not {scales.size} blocks of {block_size} values of {bits} bits")
    inputs = tuple(reshape(x, (x.size,)) for x in (packed, scales, extra) if x)
    zero = None if isinstance(zeros, Node) else zeros
    return Node(DEQUANTIZE, inputs, (count,), scales.dtype, {"bits": bits, "block_size": block_size, "zero": zero})


def widen(raw: Node, storage: StorageType) -> Node:
    """The float32 values of a matrix that is held in a storage type."""
    if not storage.is_quantized:
        return cast(raw, FLOAT32)
    shape = raw.shape[0], raw.shape[1] // storage.block_bytes * storage.block_size
    zero = storage.zero if storage.offset_at is None else None
    attrs = {"bits": storage.bits, "block_size": storage.sub_size, "zero": zero, "storage": storage.name}
    return reshape(Node(DEQUANTIZE, (reshape(raw, (raw.size,)),), (shape[0] * shape[1],), FLOAT32, attrs), shape)


def _dequantize_derivative(
    g: Node, y: Node, packed: Node, scales: Node, *extra: Node, bits: int, block_size: int, zero: float | None
) -> list[Node | None]:
    def by_block(x: Node) -> Node:
        return reshape(reduce_sum(reshape(x, (scales.size, block_size)), [1]), scales.shape)

    unscaled = y.with_inputs([packed, full(scales.shape, 1, scales.dtype), *extra])
    return [None, by_block(g * unscaled), *(-by_block(g) * scales if zero is None else None for _ in extra)]


CENTERED = Primitive(
    "centered", Kind.ELEMENTWISE, lambda x, zero, signed: x - zero, lambda g, *_, signed: [g, -g], "{0} - {1}"
)
DEQUANTIZE = Primitive("dequantize_blocks", Kind.OPAQUE, kernels.dequantize, _dequantize_derivative)
