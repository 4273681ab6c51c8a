"""A loop over time around matmuls and an elementwise cell. Its gradient is another such loop, run the other way."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from claret.cells import READS, Operands, Operation, Results, Stage, writers
from claret.cpu_kernels import recurrence as kernels
from claret.geometry import BOOL, OBJECT, Array, DType
from claret.runtime.ir.host import box, unbox
from claret.runtime.ir.leaves import CONSTANT, placeholder
from claret.runtime.ir.matmuls import matmul, transpose
from claret.runtime.ir.node import BUILDERS, PRIMITIVES, Kind, Node, Primitive, in_order, several_results
from claret.runtime.ir.views import broadcast, concat, full, merge_axes, move_axis, select, stack, take_range

Parts = list[Node]  # scalars, which stand for one element of each part of a tensor


@dataclass(frozen=True)
class State:
    number: int
    parts: Parts  # of its newest value


class Recurrence:
    """Builds a recurrence, whose cell is written as elementwise work on scalars. `cells.Operands` gives the axes.

    Each `multiply` starts a stage, which may use only its own sums, the states and the sequences.
    """

    def __init__(self, size: int, reverse: Sequence[bool], dtype: DType) -> None:
        """`size` is that of a part. `reverse` tells for each direction whether it starts from the last time."""
        self._size = size
        self._reverse = tuple(reverse)
        self._dtype = dtype
        self._initial: list[Node] = []
        self._factors: list[int] = []
        self._matrices: list[Node] = []
        self._addends: list[Node] = []
        self._writes: list[dict[int, Sequence[Node]]] = []
        self._reads: dict[Node, tuple[str, Node | int, int]] = {}
        self._sequences: dict[Node, int] = {}  # only those that the cell needs

    def state(self, initial: Node) -> State:
        number = len(self._initial)
        self._initial.append(initial)
        return State(number, self._new_parts("state", number, initial.shape[-1]))

    def read(self, sequence: Node) -> Parts:
        return self._new_parts("sequence", sequence, sequence.shape[-1])

    def multiply(self, factor: State, matrix: Node, addend: Node) -> Parts:
        """`factor @ matrix + addend`. The stage before this one must write `factor`."""
        self._factors.append(factor.number)
        self._matrices.append(matrix)
        self._addends.append(addend)
        self._writes.append({})
        return self._new_parts("sums", 0, matrix.shape[-1])

    def write(self, state: State, *parts: Node) -> None:
        """Each state is written once, and takes its new value when the stage ends."""
        self._writes[-1][state.number] = parts

    def run(self) -> Sequence[Node]:
        """Each state after each step."""
        stages = tuple(map(self._encode, self._factors, self._writes))
        times = self._addends[0].shape[:3]
        sequences = (broadcast(x, (*times, x.shape[-1])) for x in self._sequences)
        inputs = [*self._matrices, *self._addends, *self._initial, *sequences]
        return _results(inputs, stages=stages, size=self._size, reverse=self._reverse).after

    def _new_parts(self, kind: str, tensor: Node | int, width: int) -> Parts:
        parts = [placeholder(kind, (), self._dtype) for _ in range(width // self._size)]
        self._reads.update({part: (kind, tensor, at) for at, part in enumerate(parts)})
        return parts

    def _encode(self, factor: int, writes: Mapping[int, Sequence[Node]]) -> Stage:
        operations: dict[Operation, int] = {}
        numbers: dict[Node, int] = {}
        for node in in_order([part for parts in writes.values() for part in parts]):
            if node in self._reads:
                kind, tensor, part = self._reads[node]
                if isinstance(tensor, Node):
                    tensor = self._sequences.setdefault(tensor, len(self._sequences))
                operation = Operation(kind, (tensor, part))
            elif node.op is CONSTANT:
                operation = Operation("constant", value=node.attrs["value"].item())
            else:
                operands = tuple(numbers[source] for source in node.inputs)
                operation = Operation(node.op.name, operands, code=node.op.c, is_boolean=node.dtype == BOOL)
            numbers[node] = operations.setdefault(operation, len(operations))
        written = tuple((state, tuple(numbers[part] for part in parts)) for state, parts in writes.items())
        return Stage(factor, tuple(operations), written)


def last_step(history: Node, reverse: Sequence[bool]) -> Node:
    """A state as each direction's last step leaves it."""
    ends = [select(history, 0, 0 if back else history.shape[0] - 1) for back in reverse]
    return concat([take_range(end, 1, range(at, at + 1)) for at, end in enumerate(ends)], 1)


def _results(inputs: Sequence[Node], **attrs: Any) -> Results[Node]:
    operands = Operands.of(inputs, attrs["stages"])
    times = operands.addends[0].shape[:3]
    like = *operands.initial, *operands.initial, *operands.addends
    types = (((*times, x.shape[-1]), x.dtype) for x in like)
    return Results.of(several_results(RECURRENCE, inputs, *types, **attrs), attrs["stages"])


def _derivative(
    gradients: Mapping[int, Node], *inputs: Node, stages: Sequence[Stage], size: int, reverse: Sequence[bool]
) -> list[Node | None]:
    """The backward loop's states are the gradients by each stage's sums, and by each tensor that a stage reads."""
    operands = Operands.of(inputs, stages)
    forward = _results(inputs, stages=stages, size=size, reverse=reverse)
    arriving = Results.of([gradients.get(at) for at in range(2 * len(operands.initial) + len(stages))], stages)
    writer = writers(stages)
    dtype = inputs[0].dtype
    backwards = [not back for back in reverse]
    loop = Recurrence(size, backwards, dtype)

    def seen(at: int, kind: str, number: int) -> Node:
        if kind == "state":
            return (forward.after if writer[number] < at else forward.before)[number]
        return forward.sums[at] if kind == "sums" else operands.sequences[number]

    reads = [(at, kind, number) for kind in READS for at, stage in enumerate(stages) for number in stage.reads(kind)]
    direct = {(at, "sums", 0): g for at, g in enumerate(arriving.sums)}
    direct |= {(writer[state], "state", state): g for state, g in enumerate(arriving.before) if g}
    by = {read: loop.state(full(seen(*read).shape[1:], 0, dtype)) for read in dict.fromkeys([*direct, *reads])}

    for at, stage in reversed(list(enumerate(stages))):
        following = (at + 1) % len(stages)
        factor = stages[following].factor
        addend = arriving.after[factor] or full(forward.after[factor].shape, 0, dtype)
        by_factor = loop.multiply(by[following, "sums", 0], transpose(operands.matrices[following]), addend)
        seeds: list[tuple[int, Node]] = []
        for state, parts in stage.writes:
            terms = [by_state.parts for read, by_state in by.items() if read[1:] == ("state", state)]
            if state == factor:
                terms.append(by_factor)
            elif g := arriving.after[state]:
                terms.append(loop.read(g))
            seeds += (pair for term in terms for pair in zip(parts, term, strict=True))
        own = {read[1:]: loop.read(seen(*read)) for read in by if read[0] == at}
        found = _differentiate_cell(stage, own, seeds, dtype)
        for key, parts_found in found.items():
            if g := direct.get((at, *key)):
                parts_found = list(map(operator.add, parts_found, loop.read(g)))
            loop.write(by[at, *key], *parts_found)

    histories = dict(zip(by, loop.run(), strict=True))
    by_sums = [histories[at, "sums", 0] for at in range(len(stages))]
    by_inputs: dict[tuple[str, int], list[Node]] = defaultdict(list)
    for (at, kind, number), history in histories.items():
        if kind == "sequence":
            by_inputs[kind, number].append(history)
        elif kind == "state" and at <= writer[number]:
            by_inputs[kind, number].append(last_step(history, backwards))
    first_sums = move_axis(last_step(by_sums[0], backwards), 1, 0)
    by_inputs["state", stages[0].factor].append(move_axis(matmul(first_sums, transpose(operands.matrices[0])), 0, 1))
    return [
        *(_by_matrix(seen(at, "state", stage.factor), by_sums[at]) for at, stage in enumerate(stages)),
        *by_sums,
        *(_total(by_inputs["state", number]) for number in range(len(operands.initial))),
        *(_total(by_inputs["sequence", number]) for number in range(len(operands.sequences))),
    ]


def _differentiate_cell(
    stage: Stage, tensors: Mapping[tuple[str, int], Parts], seeds: Iterable[tuple[int, Node]], dtype: DType
) -> dict[tuple[str, int], Parts]:
    """The gradient by each tensor that a stage reads. `seeds` are terms of the gradients by its operations."""
    values: list[Node] = []
    for operation in stage.operations:
        if operation.name in READS:
            values.append(tensors[operation.name, operation.operands[0]][operation.operands[1]])
        elif operation.name == "constant":
            values.append(full((), operation.value, dtype))
        else:
            values.append(BUILDERS[operation.name](*(values[at] for at in operation.operands)))
    terms: dict[Node, list[Node]] = defaultdict(list)
    for at, term in seeds:
        terms[values[at]].append(term)
    for value in reversed(values):
        if value.op.derivative and (g := _total(terms[value])):
            for source, by_source in zip(value.inputs, value.op.derivative(g, value, *value.inputs), strict=True):
                if by_source:
                    terms[source].append(by_source)
    return {key: [_total(terms[part]) or full((), 0, dtype) for part in parts] for key, parts in tensors.items()}


def _by_matrix(factors: Node, by_sums: Node) -> Node:
    """One matmul over all steps for each direction, transposed as ONNX stores the matrix."""

    def rows(x: Node, direction: int) -> Node:
        return merge_axes(select(x, 2, direction), 0, 2)

    directions = range(factors.shape[2])
    return transpose(stack([matmul(transpose(rows(by_sums, at)), rows(factors, at)) for at in directions], 0))


def _total(terms: Sequence[Node]) -> Node | None:
    return functools.reduce(operator.add, terms) if terms else None


def _on_numpy(*inputs: Node, result: int, **attrs: Any) -> Node:
    """Equal runs are merged, so the results share one."""
    every = _results(inputs, **attrs)
    like = [*every.after, *every.before, *every.sums][result]
    reason = f"the device has no kernel for a recurrence in {like.dtype} of this size"
    run = Node(_RUN, inputs, (), OBJECT, attrs | {"reason": reason})
    return unbox(run, result, like.shape, like.dtype)


def _run(*arrays: Array, reason: str, **attrs: Any) -> Array:
    functions: dict[str, Callable[..., Array]] = {name: op.numpy for name, op in PRIMITIVES.items() if op.numpy}
    return box(kernels.recurrence(arrays, functions, **attrs))


RECURRENCE = Primitive("recurrence", Kind.OPAQUE, joint_derivative=_derivative, expand=_on_numpy)
_RUN = Primitive("run_recurrence", Kind.HOST, _run)
