"""LSTM, GRU and RNN, unrolled over time. The inputs of all steps are projected in one matmul."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.ops.activations import ACTIVATIONS
from claret.runtime.lowering.registry import UnsupportedError, lowers

Activation = Callable[[Node], Node]
_FUNCTIONS: dict[str, Callable[..., Node]] = {
    **ACTIVATIONS,
    "Affine": lambda x, alpha=1.0, beta=0.0: x * alpha + beta,
    "ScaledTanh": lambda x, alpha=1.0, beta=1.0: ir.tanh(x * beta) * alpha,
}
# How many parameters each takes: alpha, or alpha and beta.
_PARAMETERS = {"LeakyRelu": 1, "Elu": 1, "ThresholdedRelu": 1, "HardSigmoid": 2, "Affine": 2, "ScaledTanh": 2}


@dataclass(frozen=True)
class _Direction:
    number: int
    recurrence: Node  # (hidden, gates x hidden)
    bias: Node  # of the recurrence
    activations: Sequence[Activation]


# From a direction, one step's projected input and the states, to the next states. The first state is the output.
Cell = Callable[[_Direction, Node, Sequence[Node]], Sequence[Node]]


@lowers("RNN")
def rnn(
    context: Context, x: Node, w: Node, r: Node, b: Node | None = None, lengths: Node | None = None,
    hidden: Node | None = None, **attributes: Any,
) -> list[Node]:  # fmt: skip
    def cell(direction: _Direction, projected: Node, states: Sequence[Node]) -> list[Node]:
        return [direction.activations[0](ir.matmul(states[0], direction.recurrence) + direction.bias + projected)]

    return _unroll(context, cell, ["Tanh"], x, w, r, b, lengths, [hidden], **attributes)


@lowers("GRU")
def gru(
    context: Context, x: Node, w: Node, r: Node, b: Node | None = None, lengths: Node | None = None,
    hidden: Node | None = None, *, linear_before_reset: int = 0, **attributes: Any,
) -> list[Node]:  # fmt: skip
    def cell(direction: _Direction, projected: Node, states: Sequence[Node]) -> list[Node]:
        (state,) = states
        gate, squash = direction.activations
        for_update, for_reset, for_new = _gates(projected, 3)
        by_update, by_reset, by_new = _gates(ir.matmul(state, direction.recurrence) + direction.bias, 3)
        update, reset = gate(for_update + by_update), gate(for_reset + by_reset)
        if linear_before_reset:
            recalled = reset * by_new
        else:
            recalled = ir.matmul(reset * state, _gates(direction.recurrence, 3)[2]) + _gates(direction.bias, 3)[2]
        return [(1 - update) * squash(for_new + recalled) + update * state]

    return _unroll(context, cell, ["Sigmoid", "Tanh"], x, w, r, b, lengths, [hidden], **attributes)


@lowers("LSTM")
def lstm(
    context: Context, x: Node, w: Node, r: Node, b: Node | None = None, lengths: Node | None = None,
    hidden: Node | None = None, memory: Node | None = None, peepholes: Node | None = None, *, input_forget: int = 0,
    **attributes: Any,
) -> list[Node]:  # fmt: skip
    def cell(direction: _Direction, projected: Node, states: Sequence[Node]) -> list[Node]:
        state, old = states
        gate, squash_in, squash_out = direction.activations
        peeps = None if peepholes is None else _gates(ir.select(peepholes, 0, direction.number), 3)
        sums = _gates(ir.matmul(state, direction.recurrence) + direction.bias + projected, 4)

        def gate_value(number: int, seen: Node) -> Node:
            return gate(sums[number] + peeps[number] * seen if peeps else sums[number])

        admit = gate_value(0, old)
        new = (1 - admit if input_forget else gate_value(2, old)) * old + admit * squash_in(sums[3])
        return [gate_value(1, new) * squash_out(new), new]

    return _unroll(context, cell, ["Sigmoid", "Tanh", "Tanh"], x, w, r, b, lengths, [hidden, memory], **attributes)


def _gates(x: Node, count: int) -> list[Node]:
    return ir.split(x, x.ndim - 1, [x.shape[-1] // count] * count)


def _unroll(
    context: Context,
    cell: Cell,
    usual_activations: list[str],
    x: Node,
    w: Node,
    r: Node,
    b: Node | None,
    lengths: Node | None,
    initial: list[Node | None],
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
) -> list[Node]:
    def time_first(tensor: Node) -> Node:
        return ir.move_axis(tensor, 1, 0) if layout else tensor

    x = time_first(x)
    directions, gates, size = r.shape
    each = len(usual_activations)
    steps, batch, _ = x.shape
    if not steps:
        raise ir.ShapeError("the sequence is empty")
    functions = _activations(activations or usual_activations * directions, activation_alpha, activation_beta, clip)
    if lengths is not None:
        context.refuse_where((lengths < 0) | (lengths > steps), lengths, f"lengths must be from 0 to {steps}")
    biases = ir.full((directions, 2 * gates), 0, x.dtype) if b is None else b
    starts = [ir.full((directions, batch, size), 0, x.dtype) if s is None else time_first(s) for s in initial]
    if any(start.shape != (directions, batch, size) for start in starts):
        raise ir.ShapeError(f"the initial state {list(starts[0].shape)} does not fit a batch of {batch}")

    sequences = []
    finals = []
    for number in range(directions):
        input_bias, state_bias = _gates(ir.select(biases, 0, number), 2)
        projected = ir.matmul(x, ir.transpose(ir.select(w, 0, number))) + input_bias
        way = _Direction(number, ir.transpose(ir.select(r, 0, number)), state_bias, functions[number * each :][:each])
        states: Sequence[Node] = [ir.select(start, 0, number) for start in starts]
        outputs: dict[int, Node] = {}
        for step in reversed(range(steps)) if number or direction == "reverse" else range(steps):
            advanced = cell(way, ir.select(projected, 0, step), states)
            if lengths is None:
                states = advanced
                outputs[step] = advanced[0]
            else:
                live = ir.along(lengths, 0, 2) > step
                states = [ir.where(live, new, old) for new, old in zip(advanced, states, strict=True)]
                outputs[step] = ir.where(live, advanced[0], 0)
        sequences.append(ir.stack([outputs[step] for step in range(steps)], 0))
        finals.append(states)
    y = ir.stack(sequences, 1)
    return [ir.move_axis(y, 2, 0) if layout else y, *(time_first(ir.stack(s, 0)) for s in zip(*finals, strict=True))]


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float], clip: float | None
) -> list[Activation]:
    """Each function that has parameters takes the next of the listed values."""
    by_name = {name.lower(): name for name in _FUNCTIONS}
    supplies = {"alpha": list(alphas), "beta": list(betas)}
    functions: list[Activation] = []
    for given in names:
        if (name := by_name.get(given.lower())) is None:
            raise UnsupportedError(f"the activation {given}")
        keywords = {key: left.pop(0) for key, left in list(supplies.items())[: _PARAMETERS.get(name, 0)] if left}
        functions.append(functools.partial(_activate, functools.partial(_FUNCTIONS[name], **keywords), clip))
    return functions


def _activate(function: Activation, clip: float | None, x: Node) -> Node:
    return function(x if clip is None else ir.clip(x, -clip, clip))
