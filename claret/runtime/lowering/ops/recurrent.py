"""LSTM, GRU and RNN, as cells of a recurrence. The inputs of all steps and directions are projected in one matmul."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from claret.geometry import INT32, Shape
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.ir.recurrence import Recurrence, State, last_step
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.ops.activations import ACTIVATIONS
from claret.runtime.lowering.registry import UnsupportedError, lowers

_FUNCTIONS: dict[str, Callable[..., Node]] = {
    **ACTIVATIONS,
    "Affine": lambda x, alpha=1.0, beta=0.0: x * alpha + beta,
    "ScaledTanh": lambda x, alpha=1.0, beta=1.0: ir.tanh(x * beta) * alpha,
}
# How many parameters each takes: alpha, or alpha and beta.
_PARAMETERS = {"LeakyRelu": 1, "Elu": 1, "ThresholdedRelu": 1, "HardSigmoid": 2, "Affine": 2, "ScaledTanh": 2}


@dataclass(frozen=True)
class _Activation:
    name: str
    parameters: dict[str, float]
    clip: float | None

    def __call__(self, x: Node) -> Node:
        return _FUNCTIONS[self.name](x if self.clip is None else ir.clip(x, -self.clip, self.clip), **self.parameters)


@dataclass(frozen=True)
class _Layer:
    """Directions that run side by side. Their tensors have the axes that `cells.Operands` gives."""

    loop: Recurrence
    directions: range
    activations: Sequence[_Activation]
    states: Sequence[State]  # the first is the output
    matrix: Node
    x: Node
    input_weight: Node  # (features, directions x gates x size)
    input_bias: Node
    state_bias: Node
    live: Node | None  # 1 within each row's length, and 0 past it

    def projected(self, with_state_bias: bool = True) -> Node:
        """The bias is made before the matmul and added before the reshape, so that it joins that kernel."""
        bias = self.input_bias + self.state_bias if with_state_bias else self.input_bias
        sums = ir.matmul(self.x, self.input_weight) + ir.merge_axes(bias, 0)
        return ir.reshape(sums, (*self.x.shape[:2], *bias.shape))

    def advance(self, *values: Node) -> None:
        """Write the states. A row keeps them once its sequence has ended."""
        for state, value in zip(self.states, values, strict=True):
            kept = value if self.live is None else ir.where(self.loop.read(self.live)[0] > 0, value, state.parts[0])
            self.loop.write(state, kept)


@lowers("RNN")
def rnn(
    context: Context, x: Node, w: Node, r: Node, b: Node | None = None, lengths: Node | None = None,
    hidden: Node | None = None, **attributes: Any,
) -> list[Node]:  # fmt: skip
    def cell(layer: _Layer) -> None:
        (total,) = layer.loop.multiply(layer.states[0], layer.matrix, layer.projected())
        layer.advance(layer.activations[0](total))

    return _run_layer(context, cell, 1, ["Tanh"], x, w, r, b, lengths, [hidden], **attributes)


@lowers("GRU")
def gru(
    context: Context, x: Node, w: Node, r: Node, b: Node | None = None, lengths: Node | None = None,
    hidden: Node | None = None, *, linear_before_reset: int = 0, **attributes: Any,
) -> list[Node]:  # fmt: skip
    def reset_after_matmul(layer: _Layer) -> None:
        (state,) = layer.states
        gate, squash = layer.activations
        projected = layer.projected(with_state_bias=False)
        bias = ir.broadcast(layer.state_bias, projected.shape)
        by_update, by_reset, by_new = layer.loop.multiply(state, layer.matrix, bias)
        for_update, for_reset, for_new = layer.loop.read(projected)
        update = gate(for_update + by_update)
        new = squash(for_new + gate(for_reset + by_reset) * by_new)
        layer.advance((1 - update) * new + update * state.parts[0])

    def reset_before_matmul(layer: _Layer) -> None:
        loop = layer.loop
        (state,) = layer.states
        gate, squash = layer.activations
        size = layer.matrix.shape[1]
        matrices, addends = (ir.split(x, x.ndim - 1, [2 * size, size]) for x in (layer.matrix, layer.projected()))
        update, recalled = (loop.state(ir.full(addends[1].shape[1:], 0, x.dtype)) for _ in range(2))
        for_update, for_reset = loop.multiply(state, matrices[0], addends[0])
        loop.write(update, gate(for_update))
        loop.write(recalled, gate(for_reset) * state.parts[0])
        (for_new,) = loop.multiply(recalled, matrices[1], addends[1])
        layer.advance((1 - update.parts[0]) * squash(for_new) + update.parts[0] * state.parts[0])

    cell = reset_after_matmul if linear_before_reset else reset_before_matmul
    return _run_layer(context, cell, 3, ["Sigmoid", "Tanh"], x, w, r, b, lengths, [hidden], **attributes)


@lowers("LSTM")
def lstm(
    context: Context, x: Node, w: Node, r: Node, b: Node | None = None, lengths: Node | None = None,
    hidden: Node | None = None, memory: Node | None = None, peepholes: Node | None = None, *, input_forget: int = 0,
    **attributes: Any,
) -> list[Node]:  # fmt: skip
    def cell(layer: _Layer) -> None:
        gate, squash_in, squash_out = layer.activations
        squash_out = replace(squash_out, clip=None)  # as in onnxruntime, only the gates are clipped
        (old,) = layer.states[1].parts
        sums = layer.loop.multiply(layer.states[0], layer.matrix, layer.projected())
        peeps = None
        if peepholes is not None:
            _check_shape("the peepholes", peepholes, (r.shape[0], 3 * r.shape[2]))
            peeps = layer.loop.read(ir.take_range(peepholes, 0, layer.directions))

        def gate_value(number: int, seen: Node) -> Node:
            return gate(sums[number] + peeps[number] * seen if peeps else sums[number])

        admit = gate_value(0, old)
        new = (1 - admit if input_forget else gate_value(2, old)) * old + admit * squash_in(sums[3])
        layer.advance(gate_value(1, new) * squash_out(new), new)

    usual = ["Sigmoid", "Tanh", "Tanh"]
    return _run_layer(context, cell, 4, usual, x, w, r, b, lengths, [hidden, memory], **attributes)


def _run_layer(
    context: Context,
    cell: Callable[[_Layer], None],
    gates: int,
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
    x = ir.move_axis(x, 1, 0) if layout else x
    steps, batch, features = x.shape
    count, width, size = map(int, r.shape)
    if not steps or not size:
        raise ir.ShapeError(f"the {'hidden state' if steps else 'sequence'} is empty")
    biases = ir.full((count, 2 * width), 0, x.dtype) if b is None else b
    _check_shape("the recurrence's weight", r, (count, gates * size, size))
    _check_shape("the input's weight", w, (count, width, features))
    _check_shape("the bias", biases, (count, 2 * width))
    zeros = ir.full((batch, count, size), 0, x.dtype)
    starts = [zeros if s is None else s if layout else ir.move_axis(s, 1, 0) for s in initial]
    for given, start in zip(initial, starts, strict=True):
        if given and start.shape != zeros.shape:
            raise ir.ShapeError(f"the initial state {list(given.shape)} does not fit a batch of {batch}")
    if len({tensor.dtype for tensor in (x, r, *starts)}) > 1:
        raise ir.ShapeError("the input, the weights and the initial states must have one type")
    live = None
    if lengths is not None:
        context.refuse_where((lengths < 0) | (lengths > steps), lengths, lambda: f"lengths must be from 0 to {steps}")
        is_live = ir.along(ir.cast(lengths, INT32), 1, 4) > ir.positions(steps, 0, 4)
        live = ir.broadcast(ir.cast(is_live, x.dtype), (steps, batch, 1, size))

    each = len(usual_activations)
    names = list(activations or usual_activations * count)
    if len(names) < each * count:
        raise ir.ShapeError(f"it needs {each * count} activations, but has {len(names)}")
    functions = _activations(names, activation_alpha, activation_beta, clip)
    are_alike = functions[:each] * count == functions[: each * count]
    outputs = []
    for directions in [range(count)] if are_alike else [range(at, at + 1) for at in range(count)]:
        reverse = [at > 0 or direction == "reverse" for at in directions]
        weights = w, ir.reshape(r, (count, width, size)), biases
        weight, matrix, bias = (ir.take_range(tensor, 0, directions) for tensor in weights)
        loop = Recurrence(size, reverse, x.dtype)
        states = [loop.state(ir.take_range(start, 1, directions)) for start in starts]
        weight = ir.transpose(ir.merge_axes(weight, 0, 2))
        own = functions[directions.start * each :][:each]
        input_bias, state_bias = ir.split(bias, 1, [width, width])
        cell(_Layer(loop, directions, own, states, ir.transpose(matrix), x, weight, input_bias, state_bias, live))
        histories = loop.run()[: len(states)]
        outputs.append([histories[0], *(last_step(history, reverse) for history in histories)])
    y, *finals = (ir.concat(parts, parts[0].ndim - 2) for parts in zip(*outputs, strict=True))
    if live:
        y = ir.where(live > 0, y, 0)
    return [ir.move_axis(tensor, -3, 0 if layout else -2) for tensor in (y, *finals)]


def _check_shape(name: str, x: Node, shape: Shape) -> None:
    if x.shape != shape:
        raise ir.ShapeError(f"{name} must have the shape {list(shape)}, but has {list(x.shape)}")


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float], clip: float | None
) -> list[_Activation]:
    """Each function that has parameters takes the next of the listed values."""
    by_name = {name.lower(): name for name in _FUNCTIONS}
    supplies = {"alpha": list(alphas), "beta": list(betas)}
    functions = []
    for given in names:
        if (name := by_name.get(given.lower())) is None:
            raise UnsupportedError(f"the activation {given}")
        keywords = {key: left.pop(0) for key, left in list(supplies.items())[: _PARAMETERS.get(name, 0)] if left}
        functions.append(_Activation(name, keywords, clip))
    return functions
