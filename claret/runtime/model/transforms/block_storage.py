"""Stores the weights of matmuls and embeddings in 4 bits, in the ops that onnxruntime runs in integers."""

import numpy as np

from claret.cpu_kernels.blocks import pack
from claret.errors import ModelError
from claret.geometry import FLOAT32, Array, DType
from claret.runtime.model.model import Model
from claret.runtime.model.structure import Op
from claret.runtime.model.tensors import dtype_of
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.weights import Role, source_of

BLOCK_SIZE = 32

_DOMAIN = "com.microsoft"
_IN_INTEGERS = 4  # MatMulNBits's accuracy_level
_SMALLEST = 1024  # elements


def quantize_to_four_bits(model: Model, keep: frozenset[str] = frozenset()) -> Model:
    """`keep` has names and types of nodes to leave as they are. Layers that share a matrix share its blocks."""
    editor = Editor(model)
    made: dict[tuple[str, bool, DType], tuple[str, str]] = {}
    for op in (op for op in editor.ops if keep.isdisjoint((op.name, op.op_type)) and _is_layer(op)):
        is_table = op.op_type == "Gather"
        operand = op.inputs[0 if is_table else 1]
        name, is_transposed = source_of(operand, editor.producers, ("Identity", "Cast"))
        flipped = is_transposed ^ (not is_table and not op.attributes.get("transB"))
        weight = model.weights.get(name)
        if not weight or weight.role is not Role.PARAMETER or len(weight.shape) != 2:
            continue
        rows, k = weight.shape[:: -1 if flipped else 1]
        if rows * k < _SMALLEST:
            continue
        cast = editor.producers.get(source_of(operand, editor.producers)[0])
        dtype = dtype_of(cast.attributes["to"]) if cast else weight.dtype
        if dtype.name not in ("float32", "float16") or (is_table and k % BLOCK_SIZE):
            continue
        if (name, flipped, dtype) not in made:
            quantized, scales = _quantize_blocks(name, model.values(name).T if flipped else model.values(name))
            made[name, flipped, dtype] = (
                editor.weight(f"{name}_Q4", quantized),
                editor.weight(f"{name}_scales", scales.astype(dtype)),
            )
        _rewrite(editor, op, *made[name, flipped, dtype], rows, k)
        editor.import_opset(_DOMAIN, 1)
    return editor.finish()


def _is_layer(op: Op) -> bool:
    settings = op.attributes
    if op.op_type == "Gemm":
        return not settings.get("transA") and settings.get("alpha", 1) == settings.get("beta", 1) == 1
    return op.op_type == "MatMul" or (op.op_type == "Gather" and not settings.get("axis"))


def _quantize_blocks(name: str, rows: Array) -> tuple[Array, Array]:
    """A block's value of largest size becomes -8, so that all sixteen integers serve."""
    if not np.isfinite(rows).all():
        raise ModelError(f"the weight {name!r} holds NaN or infinity, which int4 cannot")
    blocks = np.pad(rows.astype(FLOAT32), [(0, 0), (0, -rows.shape[1] % BLOCK_SIZE)]).reshape(len(rows), -1, BLOCK_SIZE)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(2, keepdims=True), 2) / -8
    quantized = np.rint(blocks / np.where(scales == 0, 1, scales)).clip(-8, 7) + 8
    return pack(quantized, 4), scales[..., 0]


def _rewrite(editor: Editor, op: Op, quantized: str, scales: str, rows: int, k: int) -> None:
    """The node keeps its name, which adapters go by."""
    node = op.proto
    settings = {"bits": 4, "block_size": BLOCK_SIZE}
    if op.op_type == "Gather":
        shape = editor.weight(f"{quantized}_shape", np.array([rows, k // 2], np.int64))
        inputs = [editor.node("Reshape", [quantized, shape], f"{quantized}_rows"), node.input[1], scales]
        editor.put_before(op)
        editor.replace(op, "GatherBlockQuantized", inputs, domain=_DOMAIN, gather_axis=0, quantize_axis=1, **settings)
        return
    if bias := [*node.input, ""][2]:
        result = node.output[0]
        node.output[0] = editor.name(f"{result}_product")
        editor.node("Add", [node.output[0], bias], result, exact=True)
        editor.put_after(op)
    settings |= {"K": k, "N": rows, "accuracy_level": _IN_INTEGERS}
    editor.replace(op, "MatMulNBits", [node.input[0], quantized, scales], domain=_DOMAIN, **settings)
