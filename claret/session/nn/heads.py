"""Gives a classifier's last layer another number of classes."""

import math

import numpy as np

from claret.errors import ModelError
from claret.geometry import Array
from claret.runtime.model.model import Model
from claret.runtime.model.structure import Op
from claret.runtime.model.transforms.weight_storage import channel_axis
from claret.runtime.model.weights import Role
from claret.session.core.session import Session

_LAYERS = ("Gemm", "MatMul", "Conv")


def with_classes(model: Model, old: int, new: int, seed: int) -> tuple[Model, list[str]]:
    """The model, and the names of the weights that are new: the layer's, and those of anything after it."""
    makers, random = {name: op for op in model.structure.main.ops for name in op.outputs}, np.random.default_rng(seed)
    values: dict[str, Array] = {}
    name = model.outputs[0].name
    while op := makers.get(name):
        sources = [_weight_behind(x, makers, model) for x in op.inputs]
        for position, (weight, flipped) in enumerate(sources):
            shape = list(model.weights[weight].shape) if weight else []
            if op.op_type in _LAYERS and position == 1 and len(shape) > 1:
                axis = channel_axis(op, 1, len(shape))
                shape[len(shape) - 1 - axis if flipped else axis] = new
                bound = 1 / math.sqrt(math.prod(shape) / new)
                values[weight] = random.uniform(-bound, bound, shape)
            elif old in shape and math.prod(shape) == old:
                is_factor = op.op_type == "Mul" or (op.op_type == "BatchNormalization" and position in (1, 4))
                values[weight] = np.full([new if extent == old else 1 for extent in shape], float(is_factor))
        if op.op_type in _LAYERS:
            break
        name = next((x for x, (weight, _) in zip(op.inputs, sources, strict=True) if x in makers and not weight), "")
    if not op or not any(x.ndim > 1 and x.size > new for x in values.values()):
        raise ModelError("cannot find the model's last layer; give it a head with claret.nn.attach")
    with Session(model, "cpu") as session:
        session.update_weights(values)
        return session.model, [name for name in values if model.weights[name].role is not Role.STATISTIC]


def _weight_behind(name: str, makers: dict[str, Op], model: Model) -> tuple[str, bool]:
    """With whether it is transposed on the way."""
    flipped = False
    while name in makers and makers[name].op_type in ("Identity", "Cast", "Transpose"):
        name, flipped = makers[name].inputs[0], flipped ^ (makers[name].op_type == "Transpose")
    return name if name in model.weights and model.weights[name].role is not Role.CONSTANT else "", flipped
