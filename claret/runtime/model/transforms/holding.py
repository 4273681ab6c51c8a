"""Holds a model's frozen matrices in another storage type. The graph does not change."""

from collections.abc import Container

import numpy as np

from claret.errors import ModelError, warn
from claret.geometry import Array
from claret.runtime.model.declarations import Role, declare_role
from claret.runtime.model.mapping import release_pages
from claret.runtime.model.model import Model
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.transforms.weight_storage import can_hold
from claret.runtime.model.weights import final_uses, source_of
from claret.storage import STORAGE_TYPES, Quantized, StorageType, storage_type

_HANDS_ON = ("Identity", "Cast")
_SMALLEST = 1024  # elements; less is not worth the error


def hold_as(model: Model, storage: str, keep: Container[str] = ()) -> Model:
    """The matrices of linear layers and embeddings are converted one at a time, but for those to `keep`.

    An embedding, and a head of its shape, get at least 8 bits, since they lose most. What has fewer bits already, or
    has rows that are not whole blocks, stays as it is.
    """
    wanted = storage_type(storage)
    layers = {
        name: axis for name in model.weights if name not in keep and (axis := _block_axis(model, name)) is not None
    }
    if not layers:
        warn(f"weights={storage!r} has no effect, since no matrix of floats is frozen; one that trains is float32")
    tables = [sorted(model.weights[name].shape) for name in model.weights if _is_table(model, name)]
    editor = Editor(model)
    for name, axis in layers.items():
        weight = model.weights[name]
        target = STORAGE_TYPES["Q8_0"] if wanted.bits < 8 and sorted(weight.shape) in tables else wanted
        present = STORAGE_TYPES[weight.storage]
        is_narrow_enough = present is target or (target.is_quantized and present.bits <= target.bits)
        if not is_narrow_enough and weight.shape[axis] % target.block_size == 0:
            stored = model.stored_values(name)
            values = np.asarray(stored)
            if (encoded := _encode(name, values, target, axis)) is not None:
                editor.set_storage(name, encoded)
                declare_role(editor.model.weights[name].tensor, Role.PARAMETER)
            release_pages(stored.raw if isinstance(stored, Quantized) else stored)
    return editor.finish(prune=False)


def _encode(name: str, values: Array, storage: StorageType, axis: int) -> Array | Quantized | None:
    """None if a float type cannot hold the values."""
    if not storage.is_quantized:
        return storage.encode(values) if storage.name != "float16" or can_hold("float16", values) else None
    with np.errstate(all="ignore"):
        encoded = storage.encode(values if axis else values.T)
    assert isinstance(encoded, Quantized)
    if not encoded.is_finite():
        raise ModelError(f"the weight {name!r} holds NaN, infinity or a value that is too large for {storage.name}")
    return encoded if axis else encoded.T


def _is_table(model: Model, name: str) -> bool:
    uses = final_uses(name, model.structure.uses, _HANDS_ON)
    return any(op.op_type == "Gather" and position == 0 for op, position in uses)


def _block_axis(model: Model, name: str) -> int | None:
    """The axis that a matrix's layers sum over, along which blocks serve them best. None if it is no layer's."""
    weight = model.weights[name]
    is_large = len(weight.shape) == 2 and weight.shape[0] * weight.shape[1] >= _SMALLEST
    if not is_large or weight.storage not in STORAGE_TYPES or weight.role is not Role.PARAMETER or ".lora_" in name:
        return None
    axes = set()
    for op, position in final_uses(name, model.structure.uses, (*_HANDS_ON, "Transpose")):
        _, is_transposed = source_of(op.inputs[position], model.structure.producers, _HANDS_ON)
        if op.op_type in ("MatMul", "Gemm") and position == 1:
            axes.add(int(is_transposed ^ bool(op.attributes.get("transB"))))
        elif op.op_type == "Gather" and position == 0:
            axes.add(int(is_transposed ^ (op.attributes.get("axis", 0) in (0, -2))))
    return max(axes, default=None)
