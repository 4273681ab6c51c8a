"""A model's floating-point tensors, their roles, and the nodes that use them. roles.py decides the roles."""

import functools
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx

from claret.geometry import DType, Shape
from claret.runtime.model.declarations import Role as Role
from claret.runtime.model.declarations import declared_source_storage, declared_storage
from claret.runtime.model.structure import Op, Use, Uses
from claret.runtime.model.tensors import dtype_of


class Finding(NamedTuple):
    role: Role
    reason: str
    is_guess: bool = False  # the file does not say whether it is a parameter
    is_computed: bool = False  # the exporter stored a function of parameters, such as 1 + w, and not the parameters


@dataclass(frozen=True)
class Weight:
    name: str
    tensor: onnx.TensorProto
    find_role: Callable[[], Finding] = field(repr=False, compare=False)

    @functools.cached_property
    def finding(self) -> Finding:
        """The role is found at its first use, since it may need values that would have to come from a device."""
        return self.find_role()

    @property
    def role(self) -> Role:
        return self.finding.role

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.dims)

    @property
    def dtype(self) -> DType:
        """The type that the file stores."""
        return dtype_of(self.tensor.data_type)

    @property
    def storage(self) -> str:
        """The name of the type that its values are held in, which may be narrower."""
        declared, _ = declared_storage(self.tensor)
        return declared.name if declared else self.dtype.name

    @property
    def source_storage(self) -> str:
        """The name of the type that it came in, before it was trained, merged or quantized."""
        return declared_source_storage(self.tensor) or self.dtype.name


STATISTIC_INPUTS = (3, 4)  # of BatchNormalization
PASS_THROUGH = frozenset({"Identity", "Cast", "CastLike", "Reshape", "Unsqueeze", "Squeeze", "Concat", "Expand"})


def final_uses(name: str, uses: Uses, through: Container[str] = PASS_THROUGH) -> list[Use]:
    """The uses of a tensor, seen through the nodes that only hand it on."""
    found = []
    names = [name]
    seen = {name, ""}
    for current in names:
        for op, position in uses.get(current, ()):
            if op.op_type not in through:
                found.append((op, position))
            elif position == 0 or op.op_type == "Concat":
                names += [output for output in op.outputs if output not in seen]
                seen.update(op.outputs)
    return found


def walk_back(name: str, producers: Mapping[str, Op], through: Container[str]) -> tuple[str, list[Op]]:
    """The tensor that this one is made from by the first inputs of such ops, and those ops, from the last on."""
    path = []
    while (op := producers.get(name)) and op.op_type in through:
        path.append(op)
        name = op.inputs[0]
    return name, path


def source_of(name: str, producers: Mapping[str, Op], through: Container[str] = ("Identity",)) -> tuple[str, bool]:
    """The tensor behind transposes and such ops, and whether a matrix is transposed on the way."""
    is_transposed = False
    while (op := producers.get(name)) and (op.op_type in through or op.op_type == "Transpose"):
        is_transposed ^= op.op_type == "Transpose" and list(op.attributes.get("perm", ())) != [0, 1]
        name = op.inputs[0]
    return name, is_transposed


def is_statistic(use: Use) -> bool:
    return use[0].op_type == "BatchNormalization" and use[1] in STATISTIC_INPUTS
