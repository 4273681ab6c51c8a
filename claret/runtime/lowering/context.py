"""What a lowering may ask of the trace that it is part of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from claret.geometry import INT32, Array
from claret.runtime import ir
from claret.runtime.ir import Check, Guard, Node, Origin
from claret.runtime.ir.evaluate import LeafReader, evaluate
from claret.runtime.ir.leaves import STATE
from claret.runtime.ir.node import Values, in_order

Ints = Node | Sequence[int]  # an input, or the attribute that it was in older opsets


@dataclass(frozen=True)
class Training:
    trainable: frozenset[str]
    key: Node  # an int32 scalar that differs with the seed and the step


@dataclass
class Context:
    opset: int
    read_leaf: LeafReader
    training: Training | None = None
    # The node being lowered.
    origin: Origin | None = None
    output_count: int = 1
    # What the trace has gathered.
    checks: list[Check] = field(default_factory=list)
    guards: dict[Node, Guard] = field(default_factory=dict)
    updates: list[dict[str, Node]] = field(default_factory=list)
    _values: Values = field(default_factory=dict)
    _random_streams: int = 0

    def value(self, node: Node) -> Array:
        """A node's value now. If it can change, the plan is good only for as long as it does not."""
        value = evaluate(node, self.read_leaf, self._values)
        if any(source.op.kind is ir.Kind.LEAF and source.op.numpy is None for source in in_order([node])):
            self.guards[node] = Guard(node, np.array(value))
        return value

    def ints(self, values: Ints) -> list[int]:
        return [int(value) for value in (self.value(values).ravel() if isinstance(values, Node) else values)]

    def axes(self, axes: Ints, rank: int) -> list[int]:
        return [ir.axis_of(axis, rank) for axis in self.ints(axes)]

    def refuse_where(self, failed: Node, values: Node, problem: str) -> None:
        """Make each run raise an InputError if any element of `failed` is true."""
        self.checks.append(ir.reject(failed, values, f"{self.origin}: {problem}"))

    def trains(self, *nodes: Node) -> bool:
        """Whether this is a training step in which a weight behind these nodes learns."""
        names = (source.attrs["name"] for source in in_order(nodes) if source.op is STATE)
        return self.training is not None and not self.training.trainable.isdisjoint(names)

    def update(self, changes: dict[Node, Callable[[Node], Node]]) -> None:
        """Change some state at the end of the step. Each function maps a value to the next one."""
        fresh = {}
        for leaf, change in changes.items():
            if leaf.op is STATE:
                name = leaf.attrs["name"]
                earlier = next((update for update in self.updates if name in update), None)
                if earlier is None:
                    fresh[name] = change(leaf)
                else:
                    earlier[name] = change(earlier[name])
        if fresh:
            self.updates.append(fresh)

    def random_key(self, seed: int) -> Node:
        """A key that no other node has. In training it changes with the step; otherwise `seed` fixes it."""
        self._random_streams += 1
        key = self.training.key if self.training else ir.constant(seed % 2**31, INT32)
        return ir.mix(self._random_streams, key)
