"""The cell of a recurrence as data, which the IR writes and both kernel packages read.

A step of a recurrence has one stage or more. Each multiplies one state by its matrix, adds its addend, and then
computes new states element by element. A tensor's last axis holds parts of one size, such as an LSTM's four gates.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

_T = TypeVar("_T")

READS = ("sums", "state", "sequence")


@dataclass(frozen=True)
class Operation:
    """An elementwise primitive on the results of earlier operations, a "constant", or one of READS.

    The operands of a read are the number of its tensor, and the part. A state reads as its newest value.
    """

    name: str
    operands: tuple[int, ...] = ()
    value: float = 0.0  # of a constant
    code: str = ""  # a primitive's OpenCL C
    is_boolean: bool = False


@dataclass(frozen=True)
class Stage:
    factor: int  # the state that it multiplies, which the stage before it writes
    operations: tuple[Operation, ...]
    writes: tuple[tuple[int, tuple[int, ...]], ...]  # states, each with the operations that give its parts

    def reads(self, kind: str) -> set[int]:
        return {operation.operands[0] for operation in self.operations if operation.name == kind}


def writers(stages: Sequence[Stage]) -> dict[int, int]:
    """The stage that writes each state."""
    return {state: at for at, stage in enumerate(stages) for state, _ in stage.writes}


@dataclass(frozen=True)
class Operands(Generic[_T]):
    matrices: Sequence[_T]  # (direction, factor's width, sums' width), for each stage
    addends: Sequence[_T]  # (time, batch, direction, sums' width), for each stage
    initial: Sequence[_T]  # (batch, direction, width), for each state
    sequences: Sequence[_T]  # (time, batch, direction, width)

    @staticmethod
    def of(flat: Sequence[_T], stages: Sequence[Stage]) -> "Operands[_T]":
        count = len(stages)
        end = 2 * count + len(writers(stages))
        return Operands(flat[:count], flat[count : 2 * count], flat[2 * count : end], flat[end:])


@dataclass(frozen=True)
class Results(Generic[_T]):
    """Each has the axes (time, batch, direction, width)."""

    after: Sequence[_T]  # each state, as each step leaves it
    before: Sequence[_T]  # and as each step finds it
    sums: Sequence[_T]  # for each stage

    @staticmethod
    def of(flat: Sequence[_T], stages: Sequence[Stage]) -> "Results[_T]":
        count = len(writers(stages))
        return Results(flat[:count], flat[count : 2 * count], flat[2 * count :])
