"""Compute nodes with the numpy kernels, outside any plan: for constant folding and shape arithmetic."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from claret.geometry import Array, Shape
from claret.runtime.ir.node import Node, Values
from claret.symbolic import specialize

LeafReader = Callable[[Node], Array]  # gives the current value of an input or of state


@dataclass(frozen=True)
class Probe:
    """How a trace learns values of the run that it is made for."""

    read: LeafReader  # the plan must be right whatever this gives
    measure: Callable[[Node], Array]  # the plan is used only for runs in which this gives the same
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # of the inputs that have symbolic ones
    holds_caches: bool = False  # whether the KV caches are the session's own, which it lets grow


def compute(node: Node, inputs: list[Array]) -> Array:
    """One primitive on numpy. Callers silence floating-point warnings, since NaN and infinity are ordinary values."""
    assert node.op.numpy is not None, f"{node.op} has no numpy kernel"
    return np.asarray(node.op.numpy(*inputs, **specialize(node.attrs)), node.dtype)


def evaluate(result: Node, read: LeafReader, known: Values | None = None) -> Array:
    """`known` carries values from one call to the next."""
    values = {} if known is None else known
    expansions: dict[Node, Node] = {}
    pending = [result]
    with np.errstate(all="ignore"):
        while pending:
            node = pending[-1]
            if node.op.expand is not None and node not in expansions:
                expansions[node] = node.op.expand(*node.inputs, **node.attrs)
            needs = [expansions[node]] if node in expansions else node.inputs
            if node in values:
                pending.pop()
            elif missing := [source for source in needs if source not in values]:
                pending += missing
            elif node in expansions:
                values[node] = values[expansions[node]]
            else:
                values[node] = compute(node, [values[source] for source in needs]) if node.op.numpy else read(node)
    return values[result]
