"""Gives a training step the gradients of the model's source, where `detach` or a padding row made them differ."""

from collections import Counter
from collections.abc import Mapping
from typing import TypeGuard

from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.ir.elementwise import tap
from claret.runtime.ir.node import Kind, in_order
from claret.runtime.lowering.context import Context, Watcher
from claret.runtime.lowering.values import Value
from claret.runtime.model.analysis.roles import is_from_pytorch
from claret.runtime.model.analysis.torch_record import has_call
from claret.runtime.model.model import Model
from claret.runtime.model.transforms import gradient_stops

_SIGNS = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,)}
_LONGEST_SUM = 6  # additions


class Stops(Watcher):
    follows_each_trip = False

    def __init__(self, model: Model) -> None:
        self.detached = gradient_stops.find_detached(model)
        self.cancelling: dict[str, None] = {}  # the nodes in which a gradient cancels, maybe for want of a `detach`
        self._padding_rows = gradient_stops.padding_rows(model)
        self._is_from_pytorch = is_from_pytorch(model.skeleton)

    def before(self, context: Context, inputs: list[Value]) -> list[Value]:
        positions = self.detached.positions.get(context.node, ())
        return [_stop(x) if at in positions and _is_float(x) else x for at, x in enumerate(inputs)]

    def after(self, context: Context, inputs: list[Value], outputs: list[Value]) -> list[Value]:
        op = context.node
        if not outputs or not _is_float(result := outputs[0]):
            return outputs
        if op in self._padding_rows and isinstance(indices := inputs[1], Node):
            is_padding = ir.reshape(ir.equal(indices, self._padding_rows[op]), (*indices.shape, 1))
            return [tap(result, lambda gradient: ir.where(is_padding, 0, gradient))]
        if op.op_type in ("Add", "Sub", "Sum") and (found := _cancellation(result)):
            return [self._without_cancelled(context, result, *found)]
        return outputs

    def _without_cancelled(self, context: Context, total: Node, cancelled: Node, terms: Mapping[Node, int]) -> Node:
        """The sum, with no path for a gradient that would cancel, so that a layer which gets none is noticed.

        `z + (round(z) - z)` is written only for the sake of a `detach`. Without a record, it is taken to have had one.
        """
        is_recorded = has_call(context.node)
        roundings = [] if is_recorded else [term for term in terms if _is_rounding(term, cancelled)]
        if roundings:
            for operand in total.inputs:  # as in `round(z) + (z - z)`
                self.cancelling.pop(operand.origin.node if operand.origin else "", None)
        elif self._is_from_pytorch and not is_recorded and context.trains(cancelled):
            self.cancelling[context.node.name] = None
        rest = [(cancelled if term in roundings else term) * factor for term, factor in terms.items()]
        return ir.straight_through(sum(rest[1:], rest[0]), total) if rest else total


def _is_float(x: Value) -> TypeGuard[Node]:
    return isinstance(x, Node) and x.dtype.kind == "f"


def _stop(x: Node) -> Node:
    return tap(x, lambda _: None)


def _cancellation(total: Node) -> tuple[Node, dict[Node, int]] | None:
    """A value that a sum both adds and subtracts, and the other terms with their factors.

    The youngest term is taken apart first, so that all the factors of a term are known when its turn comes.
    """
    terms = Counter({total: 1})
    for _ in range(_LONGEST_SUM):
        if not (sums := [term for term in terms if term.op.name in _SIGNS]):
            break
        youngest = max(sums, key=lambda term: term.serial)
        factor = terms.pop(youngest)
        for operand, sign in zip(youngest.inputs, _SIGNS[youngest.op.name], strict=True):
            terms[operand] += sign * factor
        if cancelled := [term for term, factor in terms.items() if not factor]:
            return cancelled[0], {term: factor for term, factor in terms.items() if factor}
    return None


def _is_rounding(term: Node, x: Node) -> bool:
    """Whether `term` follows `x` in steps, as a rounding, a sign or the nearest code does.

    A scale that is reduced from `x`, such as its largest value, may follow it smoothly.
    """
    later = {x}
    smooth = {x}
    stepped = set[Node]()
    for node in in_order([term]):
        is_flat = node.op.derivative is None or node.dtype.kind != "f"
        if later.isdisjoint(node.inputs):
            continue
        later.add(node)
        if is_flat or not stepped.isdisjoint(node.inputs):
            stepped.add(node)
        if not is_flat and node.op.kind is not Kind.REDUCTION and not smooth.isdisjoint(node.inputs):
            smooth.add(node)
    is_step = term.op.derivative is None and bool(term.inputs)  # as in `sign(z) - clip(z) + clip(z)`
    return term.shape == x.shape and (is_step or term in stepped - smooth)
