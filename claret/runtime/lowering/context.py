"""What a lowering may ask of the trace that it is part of."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from claret.geometry import INT32, INT64, Array
from claret.runtime import ir
from claret.runtime.ir import Check, Loop, Node, Origin
from claret.runtime.ir.evaluate import Probe, evaluate
from claret.runtime.ir.leaves import INPUT, RUN_COUNT, STATE, StateName, tensor_of_sizes
from claret.runtime.ir.node import Values, in_order
from claret.runtime.lowering.shape_arithmetic import ShapeArithmetic
from claret.runtime.lowering.values import Value
from claret.runtime.model.structure import Op

Ints = Node | Sequence[int]  # an input, or the attribute that it was in older opsets


@dataclass(frozen=True)
class Training:
    trainable: frozenset[str]
    key: Node  # an int32 scalar that differs with the seed and the step
    drops: bool = True  # whether dropout is on


def run_count() -> Node:
    return ir.placeholder(RUN_COUNT, (), INT32)


class TripsDifferError(Exception):
    """One trace of a loop's body cannot stand for all its trips."""


class Watcher:
    """Sees the tensors of each of the model's nodes, and may put others in their place."""

    follows_each_trip = True  # whether loops must be unrolled for it

    def before(self, context: "Context", inputs: list[Value]) -> list[Value]:
        return inputs

    def after(self, context: "Context", inputs: list[Value], outputs: list[Value]) -> list[Value]:
        return outputs


@dataclass
class Context:
    probe: Probe
    training: Training | None = None
    watchers: Sequence[Watcher] = ()
    # The node being lowered.
    op: Op | None = None
    origin: Origin | None = None
    # What the trace has gathered.
    checks: list[Check] = field(default_factory=list)
    updates: list[dict[StateName, Node]] = field(default_factory=list)
    effects: list[Node] = field(default_factory=list)  # must be computed, though nothing reads them
    lowered: int = 0  # nodes
    _values: Values = field(default_factory=dict)
    _fixed: dict[Node, bool] = field(default_factory=dict)
    _arithmetic: ShapeArithmetic = field(default_factory=ShapeArithmetic)
    _random_streams: int = 0
    _open_loops: list[Loop] = field(default_factory=list)

    @property
    def node(self) -> Op:
        assert self.op is not None
        return self.op

    @property
    def opset(self) -> int:
        return self.node.opset

    def is_fixed(self, node: Node) -> bool:
        """Whether a node follows from constants and shapes alone."""
        for source in in_order([node], skip=self._fixed):
            self._fixed[source] = source.op not in (INPUT, STATE) and all(self._fixed[x] for x in source.inputs)
        return self._fixed[node]

    def value(self, node: Node) -> Array:
        """A node's value now. If it can change, the rest of the trace serves only the runs in which it has not."""
        self._require_invariant(node)
        return evaluate(node, self.probe.read, self._values) if self.is_fixed(node) else self.probe.measure(node)

    def number(self, node: Node) -> int:
        (number,) = self.ints(node)
        return number

    def ints(self, values: Ints) -> list[int]:
        """The values as integers. Those that follow from symbolic sizes stay symbolic."""
        if isinstance(values, Node) and (exact := self.symbolic_ints(values)):
            return exact
        return [int(value) for value in (self.value(values).ravel() if isinstance(values, Node) else values)]

    def symbolic_ints(self, node: Node) -> list[int]:
        """A node's elements, if they are integers that follow from symbolic sizes; otherwise none."""
        return self._arithmetic.symbolic_ints(node) if self.probe.shapes else []

    def fold(self, value: Value) -> Value:
        """Arithmetic on symbolic sizes as one leaf, which is a constant if it has lost them."""
        if isinstance(value, Node) and value.inputs and (exact := self.symbolic_ints(value)):
            return tensor_of_sizes(tuple(exact), value.shape, value.dtype)
        return value

    def axes(self, axes: Ints, rank: int) -> list[int]:
        return [ir.axis_of(int(axis), rank) for axis in self.ints(axes)]

    def refuse_where(self, failed: Node, values: Node, problem: str | Callable[[], str]) -> None:
        """Make each run raise an InputError if any element of `failed` is true.

        A problem that quotes a size is given as a function, since formatting it now would fix that size.
        """
        origin = self.origin
        self.checks.append(
            ir.reject(failed, values, lambda: f"{origin}: {problem() if callable(problem) else problem}")
        )

    def checked_indices(self, indices: Node, size: int) -> Node:
        """Indices into an axis of this size, as int32 that count from its start. One out of range fails the run."""
        if indices.dtype.kind not in "iu":
            raise ir.ShapeError(f"indices must be integers, but are {indices.dtype}")
        ir.check_indexable((size,))
        wide = ir.cast(indices, INT64)
        self.refuse_where(
            (wide < -size) | (wide >= size), indices, lambda: f"indices must be from {-size} to {size - 1}"
        )
        narrow = ir.cast(indices, INT32)
        return ir.where(narrow < 0, narrow + size, narrow)

    def trains(self, *nodes: Node) -> bool:
        """Whether this is a training step in which a weight behind these nodes learns."""
        if self.training:
            self._require_invariant(*nodes)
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

    @contextmanager
    def tracing_once(self, loop: Loop) -> Iterator[list[Check]]:
        """For the body of a loop, whose checks it gives. Raises TripsDifferError where one trace does not serve."""
        if any(watcher.follows_each_trip for watcher in self.watchers):
            raise TripsDifferError
        outside = self.checks, self.updates, self.effects, self._random_streams, self.op, self.origin
        self.checks, self.updates, self.effects = [], [], []
        streams = self._random_streams
        self._open_loops.append(loop)
        try:
            yield self.checks
            if self.updates or self.effects or self._random_streams != streams:
                raise TripsDifferError
        except ir.ShapeError as error:  # the unrolled loop says where
            raise TripsDifferError from error
        finally:
            self._open_loops.pop()
            self.checks, self.updates, self.effects, self._random_streams, self.op, self.origin = outside

    def _require_invariant(self, *nodes: Node) -> None:
        if any(loop.varying(nodes) for loop in self._open_loops):
            raise TripsDifferError

    def graph(self, outputs: dict[str, Node], checks: Sequence[Check] = (), **more: Any) -> ir.Graph:
        effects = {f"\0effect{at}": node for at, node in enumerate(self.effects)}
        return ir.Graph(outputs | effects, (*self.checks, *checks), **more)

    def random_key(self, seed: float | None) -> Node:
        """A key that no other node has. It changes with the training step, or else with the run."""
        self._random_streams += 1
        if self.training:
            return ir.mix(self._random_streams, self.training.key)
        return ir.mix(self._random_streams, ir.mix(run_count(), hash(seed or 0) % 2**31))
