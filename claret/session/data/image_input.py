"""What a model's graph shows of the images that it takes: their layout, and whether it scales their pixels itself."""

import numpy as np

from claret.errors import InputError
from claret.geometry import Array
from claret.runtime.model.model import Model
from claret.runtime.model.structure import Stored, Structure
from claret.runtime.model.weights import walk_back

_CHANNELS = (1, 3)
_WEIGHT_POSITIONS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_KEEP_SHAPE = ("Cast", "Identity", "DequantizeLinear", "QuantizeLinear", "DynamicQuantizeLinear")
_KEEP_CHANNELS = (*_ARITHMETIC, *_KEEP_SHAPE, "BatchNormalization", "Clip", "Pad", "Resize")
_RESHAPING = ("Cast", "Identity", "Reshape", "Unsqueeze", "Transpose")
_KEEP_VALUES = (*_KEEP_SHAPE, *_RESHAPING, "Flatten", "Gather", "Pad", "Resize", "Slice")


def find_layout(model: Model) -> tuple[str, int]:
    """The input's layout, with its number of channels."""
    spec = model.inputs[0]
    if spec.shape is not None and len(spec.shape) == 3:
        return "NHW", 1
    if spec.shape is None or len(spec.shape) == 4:
        _, second, _, last = spec.shape or [None] * 4
        for layout, channels in ("NCHW", second), ("NHWC", last), _first_convolution(model) or ("", 0):
            if isinstance(channels, int) and channels in _CHANNELS:
                return layout, channels
    raise InputError(f"the input {spec.name!r}, {spec.type_text}, does not look like images of 1 or 3 channels")


def takes_images(model: Model) -> bool:
    try:
        return len(model.inputs) == 1 and bool(find_layout(model))
    except InputError:
        return False


def find_white(model: Model) -> int | None:
    """The value of white, 255 or 1, for a model that takes plain pixels. None if they are to be normalized for it."""
    if model.inputs[0].dtype.kind in "iu":
        return 255
    scale, shift = _first_arithmetic(model)
    if not (np.isfinite(scale).all() and (scale > 0).all()):
        return None
    centre = -shift / scale
    if (scale < 1 / 30).all() or ((centre > 20) & (centre < 255)).all():
        return 255
    if (scale > 100).all() or ((centre > 0.1) & (centre < 0.9) & (scale >= 1)).all():
        return 1
    return None


def _first_arithmetic(model: Model) -> tuple[Array, Array]:
    """The scale and shift, for all channels or for each, that the graph applies before anything else reads a pixel."""
    uses = model.structure.uses
    scale, shift = np.ones(1), np.zeros(1)
    tensor = model.inputs[0].name
    while len(readers := [use for use in uses[tensor] if use[0].op_type != "Shape"]) == 1:
        op, position = readers[0]
        if op.op_type in _ARITHMETIC and (position == 0 or op.op_type in ("Add", "Mul")):
            stored = _stored_behind(model.structure, op.inputs[1 - position], _RESHAPING)
            if not stored or np.prod(stored.tensor.dims) not in _CHANNELS:
                break
            operand = stored.array.astype(float).ravel()
            if op.op_type in ("Add", "Sub"):
                shift = shift + (operand if op.op_type == "Add" else -operand)
            elif operand.all():
                factor = operand if op.op_type == "Mul" else 1 / operand
                scale, shift = scale * factor, shift * factor
        elif op.op_type not in _KEEP_VALUES or position:
            break
        tensor = op.outputs[0]
    return scale, shift


def _first_convolution(model: Model) -> tuple[str, int] | None:
    """The input's layout and number of channels, as the first convolution that it reaches shows them."""
    uses = model.structure.uses
    paths = [(model.inputs[0].name, "NCHW")]
    for tensor, layout in paths:
        for op in (op for op, position in uses[tensor] if position == 0 or op.op_type in _ARITHMETIC):
            if op.op_type in _WEIGHT_POSITIONS:
                stored = _stored_behind(model.structure, op.inputs[_WEIGHT_POSITIONS[op.op_type]], _KEEP_SHAPE)
                if stored and len(stored.tensor.dims) == 4:
                    return layout, stored.tensor.dims[1] * op.attributes.get("group", 1)
            elif op.op_type == "Transpose" and op.attributes.get("perm") == [0, 3, 1, 2]:
                paths.append((op.outputs[0], "NHWC"))
            elif op.op_type in _KEEP_CHANNELS and (op.outputs[0], layout) not in paths:
                paths.append((op.outputs[0], layout))
    return None


def _stored_behind(structure: Structure, name: str, through: tuple[str, ...]) -> Stored | None:
    return structure.stored.get(walk_back(name, structure.producers, through)[0])
