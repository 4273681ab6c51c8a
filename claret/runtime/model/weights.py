"""Finds a model's floating-point tensors, and tells parameters from statistics and settings by how they are used."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

import onnx

from claret.geometry import Shape
from claret.runtime.model.tensors import is_float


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


STATISTIC_INPUTS = (3, 4)  # of BatchNormalization
_SETTING_INPUTS = {
    "Clip": (1, 2),
    "Dropout": (1,),
    "OneHot": (1, 2),
    "Pad": (2,),
    "Pow": (1,),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
    "Upsample": (1,),
}
_PASS_THROUGH = {"Identity", "Cast", "CastLike", "Reshape", "Unsqueeze", "Squeeze", "Concat", "Expand"}
# What exporters call a literal from the source code, as opposed to a parameter, which keeps its own name.
_LITERAL_NAME = re.compile(r"^\d+$|^val_\d|^onnx::|const|scalar_tensor|/[xy](:\d+)?$", re.IGNORECASE)

Use = tuple[onnx.NodeProto, int]


def stored_tensors(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto, bool]]:
    """Each initializer and Constant node's tensor: its name, itself, and whether it is an initializer."""
    for tensor in graph.initializer:
        yield tensor.name, tensor, True
    for node in graph.node:
        if node.op_type == "Constant" and node.output:
            yield from ((node.output[0], item.t, False) for item in node.attribute if item.name == "value")


def uses_by_name(graph: onnx.GraphProto) -> dict[str, list[Use]]:
    uses: dict[str, list[Use]] = defaultdict(list)
    for node in graph.node:
        for position, name in enumerate(node.input):
            uses[name].append((node, position))
    return uses


def final_uses(name: str, uses: dict[str, list[Use]]) -> list[Use]:
    """The uses of a tensor, seen through the nodes that only hand it on."""
    found, names = [], [name]
    for current in names:
        for node, position in uses.get(current, ()):
            if node.op_type not in _PASS_THROUGH:
                found.append((node, position))
            elif position == 0 or node.op_type == "Concat":
                names += [output for output in node.output if output not in names]
    return found


def is_statistic(use: Use) -> bool:
    return use[0].op_type == "BatchNormalization" and use[1] in STATISTIC_INPUTS


def find_weights(graph: onnx.GraphProto) -> dict[str, Weight]:
    floats = [entry for entry in stored_tensors(graph) if is_float(entry[1])]
    has_initializers, uses = any(is_initializer for *_, is_initializer in floats), uses_by_name(graph)
    weights = {}
    for name, tensor, is_initializer in floats:
        role = _role(name, tensor, uses)
        is_literal = has_initializers or not tensor.dims or role is Role.SETTING
        if not is_initializer and role is not Role.STATISTIC and is_literal:
            role = Role.CONSTANT
        weights[name] = Weight(name, role, tensor)
    return weights


def _role(name: str, tensor: onnx.TensorProto, uses: dict[str, list[Use]]) -> Role:
    found = final_uses(name, uses)
    if any(map(is_statistic, found)):
        return Role.STATISTIC
    single = math.prod(tensor.dims) == 1
    settings = (
        at in _SETTING_INPUTS.get(node.op_type, ()) or (single and _adds_epsilon(node, uses)) for node, at in found
    )

    is_literal = not tensor.dims and _LITERAL_NAME.search(name)
    return Role.SETTING if (found and all(settings)) or is_literal else Role.PARAMETER


def _adds_epsilon(node: onnx.NodeProto, uses: dict[str, list[Use]]) -> bool:
    """Whether the node keeps a value away from zero, before a root, a logarithm or a division."""
    if node.op_type not in ("Add", "Max") or not node.output:
        return False
    later = final_uses(node.output[0], uses)
    guarded = {("Sqrt", 0), ("Log", 0), ("Reciprocal", 0), ("Pow", 0), ("Div", 1)}
    return bool(later) and all((user.op_type, position) in guarded for user, position in later)
