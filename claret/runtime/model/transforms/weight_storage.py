"""Stores a model's weights in another type. The graph widens them again, so any runtime can run the result."""

import functools
from collections.abc import Mapping

import numpy as np
import onnx

from claret.errors import InputError, ModelError
from claret.geometry import FLOAT32, Array
from claret.runtime.model.model import Model
from claret.runtime.model.structure import Op, Use
from claret.runtime.model.transforms.block_storage import quantize_to_four_bits
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.weights import Role, final_uses

EXPORT_TYPES = ("float32", "float16", "int8", "int4")
FIRST_OPSET_WITH_CHANNEL_SCALES = 13

_SMALLEST_INT8 = 1024  # elements; less is not worth the error
_LEAST_MASK_FILL = 1e4  # in magnitude; others in use are 1e9, float32's largest and infinity


def with_storage(model: Model, storage: str, exact: Mapping[str, Array] | None = None) -> Model:
    """`exact` has the values of weights that the model's own type has rounded.

    A tensor that the type cannot hold, such as a mask, stays as it is.
    """
    if storage not in EXPORT_TYPES:
        raise InputError(f"weights must be one of {', '.join(map(repr, EXPORT_TYPES))}, but is {storage!r}")
    if storage == "int4":  # a convolution has no such op, and gets int8
        return with_storage(quantize_to_four_bits(model), "int8", exact)
    editor = Editor(model)
    order = {op: at for at, op in enumerate(editor.ops)}
    returned = {spec.name for spec in model.outputs}

    def values_of(name: str) -> Array:
        return exact[name] if exact and name in exact else model.values(name)

    def narrow(name: str, axis: int | None) -> Array:
        values = values_of(name)
        return quantize_symmetric(name, values, axis)[0] if storage == "int8" else values.astype(storage)

    for name, weight in model.weights.items():
        uses = editor.uses[name]
        if weight.dtype.name == storage != weight.storage:
            editor.set_weight(name, functools.partial(narrow, name, None))
        if weight.role is not Role.PARAMETER or weight.dtype.name == storage or name in returned:
            continue
        if not uses or not all(op in order for op, _ in uses):
            continue
        values = values_of(name)
        is_too_small = storage == "int8" and (values.ndim < 2 or values.size < _SMALLEST_INT8)
        if is_too_small or not can_hold(storage, values):
            continue
        uses = sorted(uses, key=lambda use: order[use[0]])
        if storage == "int8" and all(op.op_type == "QuantizeLinear" for op, _ in uses):
            _fold_quantizer(editor, name, values, uses)
            continue
        axis = None
        scale = ""
        if storage == "int8":
            axis = channel_axis(*(final_uses(name, editor.uses) or uses)[0], values.ndim)
            scales = quantize_symmetric(name, values, axis)[1]
            is_flat = _has_dequantize(editor, weight.tensor.data_type)
            scale = editor.weight(f"{name}.scale", scales.ravel() if is_flat else scales)
        editor.set_weight(name, functools.partial(narrow, name, axis))
        in_main = [use for use in uses if use[0] in editor.model.structure.main.ops]
        for use in uses:
            if use not in in_main[1:]:  # a subgraph gets nodes of its own
                op, position = use
                widened = _widen(editor, op.proto.input[position], weight.tensor.data_type, scale, axis)
                editor.put_before(op)
                editor.redirect(in_main if use in in_main else [use], widened)
    return editor.finish()


def _widen(editor: Editor, source: str, element_type: int, scale: str, axis: int | None) -> str:
    if not scale:
        return editor.node("Cast", [source], f"{source}.widened", to=element_type)
    if _has_dequantize(editor, element_type):
        return editor.node("DequantizeLinear", [source, scale], f"{source}.widened", axis=axis)
    unscaled = editor.node("Cast", [source], f"{source}.levels", to=onnx.TensorProto.FLOAT)
    scaled = editor.node("Mul", [unscaled, scale], f"{source}.widened")
    return scaled if element_type == onnx.TensorProto.FLOAT else editor.node("Cast", [scaled], scaled, to=element_type)


def can_hold(storage: str, values: Array) -> bool:
    """A float type must not overflow, nor underflow on the whole tensor.

    int8 cannot hold a mask: a huge fill, beside which the rest rounds to zero.
    """
    largest = max(-float(values.min(initial=0)), float(values.max(initial=0)))
    if storage == "int8":
        return not largest >= _LEAST_MASK_FILL or bool(
            ((abs(values) > largest / 127) & (abs(values) < largest / 2)).any()
        )
    if largest <= float(np.finfo(storage).max):
        return not 0 < largest < float(np.finfo(storage).smallest_normal)
    with np.errstate(over="ignore"):
        return np.array_equal(np.isfinite(values), np.isfinite(values.astype(storage)))


def channel_axis(op: Op, position: int, rank: int) -> int:
    """The axis of a weight along which each slice makes one channel of the result, or one row of a table."""
    if op.op_type == "Gemm" and position == 1:
        return 0 if op.attributes.get("transB") else 1
    if op.op_type == "MatMul" and position == 1:
        return rank - 1
    return 1 if op.op_type == "ConvTranspose" else 0


def quantize_symmetric(name: str, values: Array, axis: int | None, largest: int = 127) -> tuple[Array, Array]:
    """int8 values, and scales that broadcast over them."""
    if not np.isfinite(values).all():
        raise ModelError(f"the weight {name!r} holds NaN or infinity, which int8 cannot")
    maxima = np.abs(values).max(tuple(at for at in range(values.ndim) if at != axis), keepdims=True, initial=0)
    scales = np.where(maxima > 1e-30, maxima / largest, 1).astype(FLOAT32)
    return np.rint(values / scales).astype(np.int8), scales


def _fold_quantizer(editor: Editor, name: str, values: Array, uses: list[Use]) -> None:
    """A weight that was trained behind QuantizeLinear becomes that node's result."""
    op = uses[0][0]
    stored = editor.model.structure.stored
    if len(uses) > 1 or len(op.inputs) < 3 or not stored.keys() >= set(op.inputs) or op.attributes.get("block_size"):
        return
    scale, zero = (stored[operand].array for operand in op.inputs[1:])
    if zero.dtype.kind in "iu":
        along = [-1 if at == op.attributes.get("axis", 1) % values.ndim else 1 for at in range(values.ndim)]
        quantized = np.rint(values / scale.reshape(along)) + zero.reshape(along)
        bounds = np.iinfo(zero.dtype)
        editor.set_weight(name, np.clip(quantized, bounds.min, bounds.max).astype(zero.dtype))
        editor.redirect(editor.uses[op.outputs[0]], op.proto.input[0])


def _has_dequantize(editor: Editor, element_type: int) -> bool:
    return editor.opset >= FIRST_OPSET_WITH_CHANNEL_SCALES and element_type == onnx.TensorProto.FLOAT
