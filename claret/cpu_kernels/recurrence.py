"""A recurrence, with all its directions side by side."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from claret.cells import READS, Operands, Stage
from claret.geometry import Array


def recurrence(
    arrays: Sequence[Array],
    functions: Mapping[str, Callable[..., Array]],
    stages: Sequence[Stage],
    size: int,
    reverse: Sequence[bool],
) -> list[Array]:
    """The flat form of `cells.Results`. `functions` has the elementwise primitives."""
    operands = Operands.of(arrays, stages)
    matrices = [np.ascontiguousarray(matrix) for matrix in operands.matrices]
    sums = [_in_step_order(addend, reverse) for addend in operands.addends]
    sequences = [_in_step_order(sequence, reverse) for sequence in operands.sequences]
    steps = len(sums[0])
    dtype = sums[0].dtype
    states = [initial.swapaxes(0, 1) for initial in operands.initial]
    histories = [np.empty((steps + 1, *state.shape), dtype) for state in states]
    for history, state in zip(histories, states, strict=True):
        history[0] = state

    for step in range(steps):
        for stage, matrix, total in zip(stages, matrices, sums, strict=True):
            total[step] += states[stage.factor] @ matrix
            tensors = {"sums": [total[step]], "state": states, "sequence": [x[step] for x in sequences]}
            values: list[Array] = []
            for operation in stage.operations:
                if operation.name in READS:
                    tensor, part = operation.operands
                    values.append(tensors[operation.name][tensor][..., part * size : (part + 1) * size])
                elif operation.name == "constant":
                    values.append(np.asarray(operation.value, dtype))
                else:
                    values.append(functions[operation.name](*[values[at] for at in operation.operands]))
            for number, parts in stage.writes:
                states[number] = histories[number][step + 1]
                for part, at in enumerate(parts):
                    states[number][..., part * size : (part + 1) * size] = values[at]

    results = [*(history[1:] for history in histories), *(history[:-1] for history in histories), *sums]
    return [_in_time_order(result, reverse) for result in results]


def _in_step_order(x: Array, reverse: Sequence[bool]) -> Array:
    """A copy with the axes (step, direction, batch, width)."""
    return np.stack([x[:: -1 if back else 1, :, at] for at, back in enumerate(reverse)], 1)


def _in_time_order(x: Array, reverse: Sequence[bool]) -> Array:
    if not any(reverse):
        return x.swapaxes(1, 2)
    return np.stack([x[:: -1 if back else 1, at] for at, back in enumerate(reverse)], 2)
