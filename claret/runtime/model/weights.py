"""Finds a model's floating-point tensors, and tells parameters from statistics and settings by how they are used."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from enum import Enum, auto

import onnx

from claret.geometry import DType, Shape
from claret.runtime.model.structure import Op, Structure
from claret.runtime.model.tensors import dtype_of, is_float


class Role(Enum):
    PARAMETER = auto()  # trains by default
    STATISTIC = auto()  # BatchNorm's running mean or variance
    SETTING = auto()  # configures an op: a Clip bound, an exponent, an epsilon
    CONSTANT = auto()  # a Constant node that counts as a weight only if `trainable` names it


@dataclass(frozen=True)
class Weight:
    name: str
    role: Role
    tensor: onnx.TensorProto

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.dims)

    @property
    def dtype(self) -> DType:
        """As the file stores it."""
        return dtype_of(self.tensor.data_type)


STATISTIC_INPUTS = (3, 4)  # of BatchNormalization
_SETTING_INPUTS = {
    "Attention": (3,),
    "Clip": (1, 2),
    "DequantizeLinear": (1,),
    "Dropout": (1,),
    "NegativeLogLikelihoodLoss": (2,),
    "NonMaxSuppression": (3, 4),
    "OneHot": (1, 2),
    "Pad": (2,),
    "Pow": (1,),
    "QLinearConv": (1, 4, 6),
    "QLinearMatMul": (1, 4, 6),
    "QuantizeLinear": (1,),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
    "RotaryEmbedding": (1, 2),
    "STFT": (2,),
    "SoftmaxCrossEntropyLoss": (2,),
    "Upsample": (1,),
    "com.microsoft.GroupQueryAttention": (7, 8),
    "com.microsoft.MatMulNBits": (2, 3),
    "com.microsoft.RotaryEmbedding": (2, 3),
}
_PASS_THROUGH = {"Identity", "Cast", "CastLike", "Reshape", "Unsqueeze", "Squeeze", "Concat", "Expand"}
# What exporters call a literal from the source code, as opposed to a parameter, which keeps its own name.
_LITERAL_NAME = re.compile(r"^\d+$|^val_\d|^onnx::|const|scalar_tensor|/[xy](:\d+)?$", re.IGNORECASE)

Use = tuple[Op, int]
Uses = dict[str, list[Use]]


def uses_by_name(structure: Structure) -> Uses:
    uses: Uses = defaultdict(list)
    for op in structure.ops:
        for position, name in enumerate(op.inputs):
            uses[name].append((op, position))
    return uses


def final_uses(name: str, uses: Uses) -> list[Use]:
    """The uses of a tensor, seen through the nodes that only hand it on."""
    found, names = [], [name]
    for current in names:
        for op, position in uses.get(current, ()):
            if op.op_type not in _PASS_THROUGH:
                found.append((op, position))
            elif position == 0 or op.op_type == "Concat":
                names += [output for output in op.outputs if output not in names]
    return found


def is_statistic(use: Use) -> bool:
    return use[0].op_type == "BatchNormalization" and use[1] in STATISTIC_INPUTS


def find_weights(structure: Structure) -> dict[str, Weight]:
    floats = {name: stored for name, stored in structure.stored.items() if is_float(stored.tensor)}
    has_initializers, uses = any(stored.is_initializer for stored in floats.values()), uses_by_name(structure)
    weights = {}
    for name, stored in floats.items():
        role = _role(name, stored.tensor, uses)
        is_literal = has_initializers or not stored.tensor.dims or role is Role.SETTING
        if not stored.is_initializer and role is not Role.STATISTIC and is_literal:
            role = Role.CONSTANT
        weights[name] = Weight(name, role, stored.tensor)
    return weights


def _role(name: str, tensor: onnx.TensorProto, uses: Uses) -> Role:
    found = final_uses(name, uses)
    if any(map(is_statistic, found)):
        return Role.STATISTIC
    single = math.prod(tensor.dims) == 1
    settings = (at in _SETTING_INPUTS.get(op.op_type, ()) or (single and _adds_epsilon(op, uses)) for op, at in found)

    is_literal = not tensor.dims and _LITERAL_NAME.search(name)
    return Role.SETTING if (found and all(settings)) or is_literal else Role.PARAMETER


def _adds_epsilon(op: Op, uses: Uses) -> bool:
    """Whether the node keeps a value away from zero, before a root, a logarithm or a division."""
    if op.op_type not in ("Add", "Max") or not op.outputs:
        return False
    later = final_uses(op.outputs[0], uses)
    guarded = {("Sqrt", 0), ("Log", 0), ("Reciprocal", 0), ("Pow", 0), ("Div", 1)}
    return bool(later) and all((user.op_type, position) in guarded for user, position in later)
