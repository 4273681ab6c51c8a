"""Stores a model's weights in another type. The graph widens them again, so any runtime can run the result."""

import functools
from collections import ChainMap
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper

from claret.errors import InputError, ModelError
from claret.geometry import FLOAT32, Array
from claret.runtime.model import payloads
from claret.runtime.model.cutting import keep_only
from claret.runtime.model.model import Model
from claret.runtime.model.structure import Op
from claret.runtime.model.transforms.block_storage import in_four_bits
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.weights import Role, final_uses, uses_by_name

STORAGE_TYPES = ("float32", "float16", "int8", "int4")
FIRST_OPSET_WITH_CHANNEL_SCALES = 13

_SMALLEST_INT8 = 1024  # elements; less is not worth the error
_LEAST_MASK_FILL = 1e4  # in magnitude; others in use are 1e9, float32's largest and infinity


def stored_as(model: Model, storage: str, exact: Mapping[str, Array] | None = None) -> Model:
    """`exact` has the values of weights that the model's own type has rounded.

    A tensor that the type cannot hold, such as a mask, stays as it is.
    """
    if storage not in STORAGE_TYPES:
        raise InputError(f"weights must be one of {', '.join(map(repr, STORAGE_TYPES))}, but is {storage!r}")
    if storage == "int4":  # a convolution has no such op, and gets int8
        return stored_as(in_four_bits(model), "int8", exact)
    editor = Editor(model)
    draft, uses, reachable = editor.model, uses_by_name(editor.model.structure), set(editor.ops)
    order, returned = {op: at for at, op in enumerate(editor.ops)}, {spec.name for spec in draft.outputs}
    described = {value.name: value for value in draft.skeleton.graph.value_info}
    deferred: dict[str, payloads.Deferred] = {}

    def source_of(name: str) -> Array:
        return exact[name] if exact and name in exact else model.values(name)

    def levels_of(name: str, axis: int | None) -> Array:
        return (
            symmetric_levels(name, source_of(name), axis)[0] if storage == "int8" else source_of(name).astype(storage)
        )

    for name, weight in draft.weights.items():
        if weight.role is not Role.PARAMETER or weight.dtype.name == storage or name in returned:
            continue
        values, axis = source_of(name), None
        readers = sorted((use for use in uses[name] if use[0] in reachable), key=lambda use: order[use[0]])
        if (
            len(readers) != len(uses[name])
            or not readers
            or not can_hold(storage, values)
            or (storage == "int8" and (values.ndim < 2 or values.size < _SMALLEST_INT8))
        ):
            continue
        if storage == "int8" and all(op.op_type == "QuantizeLinear" for op, _ in readers):
            _settle(editor, weight.tensor, values, [op for op, _ in readers])
            continue
        original, widened = weight.tensor.data_type, dict[bool, str]()
        if storage == "int8":
            axis = channel_axis(*(final_uses(name, uses) or readers)[0], values.ndim)
            levels, scales = symmetric_levels(name, values, axis)
            scale = editor.weight(f"{name}.scale", scales.ravel() if _has_dequantize(editor, original) else scales)
        else:
            levels = values.astype(storage)
        _retype(weight.tensor, levels)
        deferred |= payloads.defer(weight.tensor, functools.partial(levels_of, name, axis))
        keep_only(draft.skeleton.graph.input, lambda value, name=name: value.name != name)  # type: ignore[misc]
        if name in described:  # which may hold the exporter's note of where the weight came from
            described[name].type.tensor_type.elem_type = weight.tensor.data_type
        draft.skeleton.ir_version = max(draft.skeleton.ir_version, 4)
        for op, position in readers:
            in_main, source = op in draft.structure.main.ops, op.proto.input[position]
            if not (in_main and widened):  # a subgraph gets nodes of its own
                if storage != "int8":
                    made = editor.node("Cast", [source], f"{source}.widened", to=original)
                elif _has_dequantize(editor, original):
                    made = editor.node("DequantizeLinear", [source, scale], f"{source}.widened", axis=axis)
                else:
                    made = editor.node("Cast", [source], f"{source}.levels", to=onnx.TensorProto.FLOAT)
                    made = editor.node("Mul", [made, scale], f"{source}.widened")
                    made = (
                        made if original == onnx.TensorProto.FLOAT else editor.node("Cast", [made], made, to=original)
                    )
                editor.put_before(op)
                widened |= {True: made} if in_main else {}
            op.proto.input[position] = widened[True] if in_main else made
    draft.payloads = ChainMap(deferred, draft.payloads)  # type: ignore[arg-type]
    return editor.finish()


def can_hold(storage: str, values: Array) -> bool:
    """A float type must not overflow, nor underflow on the whole tensor.

    int8 cannot hold a mask: a huge fill, beside which the rest rounds to zero.
    """
    peak = max(-float(values.min(initial=0)), float(values.max(initial=0)))
    if storage == "int8":
        return not peak >= _LEAST_MASK_FILL or bool(((abs(values) > peak / 127) & (abs(values) < peak / 2)).any())
    if peak <= float(np.finfo(storage).max):
        return not 0 < peak < float(np.finfo(storage).smallest_normal)
    with np.errstate(over="ignore"):
        return np.array_equal(np.isfinite(values), np.isfinite(values.astype(storage)))


def channel_axis(op: Op, position: int, rank: int) -> int:
    """The axis of a weight along which each slice makes one channel of the result, or one row of a table."""
    if op.op_type == "Gemm" and position == 1:
        return 0 if op.attributes.get("transB") else 1
    if op.op_type == "MatMul" and position == 1:
        return rank - 1
    return 1 if op.op_type == "ConvTranspose" else 0


def symmetric_levels(name: str, values: Array, axis: int | None, largest: int = 127) -> tuple[Array, Array]:
    """int8 values, and scales that broadcast over them."""
    if not np.isfinite(values).all():
        raise ModelError(f"the weight {name!r} holds NaN or infinity, which int8 cannot")
    peaks = np.abs(values).max(tuple(at for at in range(values.ndim) if at != axis), keepdims=True, initial=0)
    scales = np.where(peaks > 1e-30, peaks / largest, 1).astype(FLOAT32)
    return np.rint(values / scales).astype(np.int8), scales


def _settle(editor: Editor, tensor: onnx.TensorProto, values: Array, quantizers: list[Op]) -> None:
    """A weight that was trained behind QuantizeLinear becomes that node's result."""
    first, stored = quantizers[0], editor.model.structure.stored
    if (
        len(quantizers) > 1
        or len(first.inputs) < 3
        or not stored.keys() >= set(first.inputs)
        or first.attributes.get("block_size")
    ):
        return
    scale, zero = (stored[name].array for name in first.inputs[1:])
    if zero.dtype.kind in "iu":
        along = [-1 if at == first.attributes.get("axis", 1) % values.ndim else 1 for at in range(values.ndim)]
        levels, bounds = np.rint(values / scale.reshape(along)) + zero.reshape(along), np.iinfo(zero.dtype)
        _retype(tensor, levels := np.clip(levels, bounds.min, bounds.max).astype(zero.dtype))
        tensor.raw_data = levels.tobytes()
        for op, position in uses_by_name(editor.model.structure)[first.outputs[0]]:
            op.proto.input[position] = first.proto.input[0]


def _has_dequantize(editor: Editor, element_type: int) -> bool:
    return editor.opset >= FIRST_OPSET_WITH_CHANNEL_SCALES and element_type == onnx.TensorProto.FLOAT


def _retype(tensor: onnx.TensorProto, values: Array) -> None:
    """It gets the type and the shape of the values, and is left empty."""
    element_type = helper.np_dtype_to_tensor_dtype(values.dtype)
    tensor.CopyFrom(onnx.TensorProto(name=tensor.name, dims=values.shape, data_type=element_type))
