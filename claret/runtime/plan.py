"""A Plan is what the compiler ends in and a run replays. It is plain data, so it can be printed and saved.

Buffers and the host's values go by their numbers. Any size in it may be symbolic.
"""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from claret.errors import DeviceError
from claret.geometry import Array, Axes, DType, Shape, ceil_div, inverse
from claret.runtime.ir.leaves import StateName
from claret.runtime.ir.node import Primitive
from claret.runtime.ir.printer import format_value
from claret.symbolic import Deferred, hint, is_symbolic

Origins = tuple[tuple[str, str], ...]  # the names and types of the model's nodes that some work is for


TOO_SMALL = "the whole graph is too small to repay a launch"  # a placement's reason


class DeviceNeededError(DeviceError):
    """Tells a session that has not opened its device yet to do so, and to run again."""


@dataclass(frozen=True)
class Placement:
    """Where a model's node, the loss or the optimizer ran. A node that ran partly on each has two records."""

    node: str
    op: str
    device: Literal["opencl", "cpu"]
    reason: str


class Panels(NamedTuple):
    """A matrix that is cut along `axis`, and stored as (panel, the other axis, width). Zeros fill the last panel."""

    axis: int
    width: int

    def shape(self, matrix: Shape) -> Shape:
        return ceil_div(matrix[self.axis], self.width), matrix[1 - self.axis], self.width

    def pack(self, matrix: Array, into: Array) -> None:
        columns = np.moveaxis(matrix, self.axis, 1)
        into[-1] = 0
        for at, panel in enumerate(into):
            part = columns[:, at * self.width : (at + 1) * self.width]
            panel[:, : part.shape[1]] = part

    def unpack(self, panels: Array, shape: Shape) -> Array:
        columns = panels.transpose(1, 0, 2).reshape(panels.shape[1], -1)[:, : shape[self.axis]]
        return np.moveaxis(columns, 1, self.axis)


class ResidentState(NamedTuple):
    """How the state that is on the device lies there, which a new plan must accept."""

    orders: Mapping[StateName, Axes] = {}
    panels: Mapping[StateName, Panels] = {}
    may_pack: Container[StateName] = ()  # weights that are not there yet, and will not be trained


def arrange(flat: Array, shape: Shape, order: Axes) -> Array:
    """A copy of a buffer as a tensor whose axes lie in `order`, from outermost to innermost."""
    return flat.reshape([shape[axis] for axis in order]).transpose(inverse(order))


# Buffers.


class Temporary(NamedTuple):
    slot: int  # those with one slot share their memory


class State(NamedTuple):
    name: StateName
    nbytes: int
    shape: Shape  # of the panels, if it is in those
    order: Axes
    panels: Panels | None
    is_written: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def lies_as(self, other: "State") -> bool:
        orders = ([axis for axis in x.order if x.shape[axis] > 1 and x.size] for x in (self, other))
        return self.panels == other.panels and next(orders) == next(orders)


class Constant(NamedTuple):
    nbytes: int
    value: Array
    digest: str


class Prepacked(NamedTuple):
    nbytes: int
    sources: tuple[StateName, ...]  # the state that it is made from


class Table(NamedTuple):
    """A function of the inputs' sizes."""

    nbytes: int
    contents: Deferred


class Packed(NamedTuple):
    """A small input of a plan that packs its uploads."""

    nbytes: int


class Words(NamedTuple):
    """The status word or the counters of joined launches. They start as zeros, and all plans share them."""

    name: Literal["status", "counters"]
    nbytes: int


BufferUse = Temporary | State | Constant | Prepacked | Table | Packed | Words


# Steps.


class Call(NamedTuple):
    """One launch of a kernel. The fields from `origins` on serve only profiles and messages."""

    name: str
    digest: str  # of its source and build options, by which the cache finds its binary
    arguments: tuple[int | np.generic | None, ...]  # an int is a buffer
    writes: tuple[int, ...]
    groups: int
    group_size: int
    standalone: bool  # whether it is a user's kernel
    origins: Origins
    flops: int
    buffer_bytes: tuple[int, ...]
    gemm: tuple[str, Shape] | None  # its kind and its sizes
    steps: tuple["Call", ...]  # the launches that were joined into it

    @property
    def shape_key(self) -> str:
        return f"{self.gemm[0]} {'x'.join(str(hint(size)) for size in self.gemm[1])}" if self.gemm else ""


class Launches(NamedTuple):
    calls: tuple[Call, ...]
    repeats: int = 1


class Compute(NamedTuple):
    """A primitive on numpy, or the reading of an input or of state."""

    result: int
    op: Primitive
    inputs: tuple[int, ...]
    attrs: dict[str, Any]
    dtype: DType
    is_invariant: bool  # it runs only when the state or the sizes have changed
    origins: Origins
    flops: int


class Upload(NamedTuple):
    value: int
    buffer: int


class Download(NamedTuple):
    result: int
    buffer: int
    dtype: DType
    shape: Shape
    order: Axes
    stays: bool  # whether it is copied to a DeviceArray instead
    may_write_directly: bool  # whether the kernels may be given the result's own array


Step = Launches | Compute | Upload | Download


class Plan(NamedTuple):
    steps: tuple[Step, ...]
    values: int  # how many the host numbers
    outputs: dict[str, int]
    checks: dict[int, int]  # for each code that the host checks, the value that must be false
    updates: dict[StateName, int]  # the state that the host writes
    placements: tuple[Placement, ...] = ()
    # The device's part.
    buffers: tuple[BufferUse, ...] = ()  # the status word is the first
    slots: tuple[tuple[int, ...], ...] = ()  # the bytes of each slot's tensors; the largest slot comes first
    prepare: tuple[Call, ...] = ()  # prepacking: it runs only when its state has changed
    commit: tuple[Call, ...] = ()  # writes state, unless a check has failed
    committed: tuple[StateName, ...] = ()
    checks_on_device: bool = False  # whether kernels lower the status word to the code of a check
    flops: int = 0
    packs_uploads: bool = False  # whether the status word, the tables and the Packed inputs travel in one transfer

    def calls(self) -> Iterator[Call]:
        yield from self.prepare
        yield from (call for step in self.steps if isinstance(step, Launches) for call in step.calls)
        yield from self.commit

    def __str__(self) -> str:
        lines = [f"b{at} = {_format_buffer(self, use)}" for at, use in enumerate(self.buffers)]
        lines += [f"prepare {_format_call(call)}" for call in self.prepare]
        lines += map(_format_step, self.steps)
        lines += [f"check {code} %{value}" for code, value in self.checks.items()]
        lines += [f"commit {_format_call(call)}" for call in self.commit]
        lines += [f"update {name!r} = %{value}" for name, value in self.updates.items()]
        lines += [f"output {name!r} = %{value}" for name, value in self.outputs.items()]
        return "\n".join(lines)


def _format_size(size: int) -> str:
    return f"~{hint(size)}" if is_symbolic(size) else str(size)


def _format_buffer(plan: Plan, use: BufferUse) -> str:
    if isinstance(use, Temporary):
        return f"slot {use.slot}, {_format_size(max(plan.slots[use.slot], key=hint))} bytes"
    kind = f"state {use.name!r}" if isinstance(use, State) else getattr(use, "name", type(use).__name__.lower())
    return f"{kind}, {_format_size(use.nbytes)} bytes"


def _format_call(call: Call) -> str:
    arguments = (f"b{x}" if type(x) is int else str(x) for x in call.arguments if x is not None)
    head = f"{call.name}({', '.join(arguments)}) in {_format_size(call.groups)} x {call.group_size}"
    return "\n    ".join(
        [head + _format_origins(call.origins), *(x.name + _format_origins(x.origins) for x in call.steps)]
    )


def _format_origins(origins: Origins) -> str:
    return "  # " + ", ".join(f"{op} node {node!r}" for node, op in origins) if origins else ""


def _format_step(step: Step) -> str:
    if isinstance(step, Launches):
        verb = "launch" if type(step.repeats) is int and step.repeats == 1 else f"repeat {_format_size(step.repeats)}"
        return "\n".join(f"{verb} {_format_call(call)}" for call in step.calls)
    if isinstance(step, Upload):
        return f"upload %{step.value} to b{step.buffer}"
    if isinstance(step, Download):
        shape = ", ".join(map(_format_size, step.shape))
        return f"%{step.result} = {'keep' if step.stays else 'download'} b{step.buffer} as {step.dtype}[{shape}]"
    arguments = [f"%{value}" for value in step.inputs]
    arguments += [f"{key}={format_value(value)}" for key, value in step.attrs.items()]
    when = " ahead" if step.is_invariant else ""
    return f"%{step.result} = {step.op.name}({', '.join(arguments)}){when}{_format_origins(step.origins)}"
