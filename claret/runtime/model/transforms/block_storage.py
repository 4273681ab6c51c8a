"""Stores the weights of matmuls and embeddings in 4 bits, in the ops that onnxruntime runs in integers."""

import numpy as np

from claret.cpu_kernels.blocks import pack
from claret.errors import ModelError
from claret.geometry import FLOAT32, Array
from claret.runtime.model.model import Model
from claret.runtime.model.structure import Op
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.weights import Role

BLOCK_SIZE = 32

_DOMAIN, _IN_INTEGERS = "com.microsoft", 4  # the second is MatMulNBits's accuracy_level
_SMALLEST = 1024  # elements


def in_four_bits(model: Model, keep: frozenset[str] = frozenset()) -> Model:
    """`keep` has names and types of nodes to leave as they are. Layers that share a matrix share its levels."""
    editor, made = Editor(model), dict[tuple[str, bool], tuple[str, str]]()
    makers = {name: op for op in editor.ops for name in op.outputs}
    for op in (op for op in editor.ops if keep.isdisjoint((op.name, op.op_type)) and _is_layer(op)):
        name, flipped = op.inputs[op.op_type != "Gather"], op.op_type != "Gather" and not op.attributes.get("transB")
        while name in makers and makers[name].op_type in ("Identity", "Transpose"):
            swaps = makers[name].op_type == "Transpose" and list(makers[name].attributes.get("perm", [1, 0])) == [1, 0]
            name, flipped = makers[name].inputs[0], flipped ^ swaps
        weight = model.weights.get(name)
        if (
            not weight
            or weight.role is not Role.PARAMETER
            or len(weight.shape) != 2
            or np.prod(weight.shape) < _SMALLEST
        ):
            continue
        rows, depth = weight.shape[:: -1 if flipped else 1]
        if weight.dtype.name not in ("float32", "float16") or (op.op_type == "Gather" and depth % BLOCK_SIZE):
            continue
        if (name, flipped) not in made:
            levels, scales = _quantized(name, model.values(name).T if flipped else model.values(name))
            made[name, flipped] = (
                editor.weight(f"{name}_Q4", levels),
                editor.weight(f"{name}_scales", scales.astype(weight.dtype)),
            )
        _rewrite(editor, op, *made[name, flipped], rows, depth)
    if made and _DOMAIN not in model.opsets:
        editor.model.skeleton.opset_import.add(domain=_DOMAIN, version=1)
    return editor.finish()


def _is_layer(op: Op) -> bool:
    settings = op.attributes
    if op.op_type == "Gemm":
        return not settings.get("transA") and settings.get("alpha", 1) == settings.get("beta", 1) == 1
    return op.op_type == "MatMul" or (op.op_type == "Gather" and not settings.get("axis"))


def _quantized(name: str, rows: Array) -> tuple[Array, Array]:
    """A block's value of largest size gets the level -8, so that all sixteen levels serve."""
    if not np.isfinite(rows).all():
        raise ModelError(f"the weight {name!r} holds NaN or infinity, which int4 cannot")
    blocks = np.pad(rows.astype(FLOAT32), [(0, 0), (0, -rows.shape[1] % BLOCK_SIZE)]).reshape(len(rows), -1, BLOCK_SIZE)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(2, keepdims=True), 2) / -8
    levels = np.rint(blocks / np.where(scales == 0, 1, scales)).clip(-8, 7) + 8
    return pack(levels, 4), scales[..., 0]


def _rewrite(editor: Editor, op: Op, levels: str, scales: str, rows: int, depth: int) -> None:
    """The node keeps its name, which adapters go by."""
    node, settings = op.proto, {"bits": 4, "block_size": BLOCK_SIZE}
    if op.op_type == "Gather":
        shape = editor.weight(f"{levels}_shape", np.array([rows, depth // 2], np.int64))
        inputs = [editor.node("Reshape", [levels, shape], f"{levels}_rows"), node.input[1], scales]
        editor.put_before(op)
        editor.replace(op, "GatherBlockQuantized", inputs, domain=_DOMAIN, gather_axis=0, quantize_axis=1, **settings)
        return
    if bias := [*node.input, ""][2]:
        result, node.output[0] = node.output[0], editor.name(f"{node.output[0]}_product")
        editor.node("Add", [node.output[0], bias], result, exact=True)
        editor.put_after(op)
    settings |= {"K": depth, "N": rows, "accuracy_level": _IN_INTEGERS}
    editor.replace(op, "MatMulNBits", [node.input[0], levels, scales], domain=_DOMAIN, **settings)
