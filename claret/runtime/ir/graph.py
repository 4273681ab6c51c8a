"""A whole computation: what it returns, what it checks and what state it writes."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from claret.errors import ClaretError, InputError
from claret.geometry import OperandType
from claret.runtime.ir.evaluate import LeafReader, evaluate
from claret.runtime.ir.leaves import StateName
from claret.runtime.ir.node import Node, Origin, Values, in_order

SKIPPED = "\0skipped"


class HalfOverflowError(ClaretError):
    def __init__(self, origin: Origin | None) -> None:
        super().__init__(f"{origin} makes a value that is too large for float16")
        self.origin = origin


@dataclass(frozen=True)
class Check:
    """If any element of `failed` is true, the run raises and no state changes. Earlier checks take precedence.

    Where `error` gives None, the run does not raise, and has the extra output SKIPPED. After fusion, `failed` may
    also be a tensor that is stored as float16, which fails where it overflows.
    """

    failed: Node
    error: Callable[[LeafReader], ClaretError | None]


def reject(failed: Node, values: Node, problem: str | Callable[[], str]) -> Check:
    """A check on the caller's data, whose message quotes the first offending value."""

    def error(read: LeafReader) -> InputError:
        known: Values = {}
        offenders = evaluate(values, read, known)[evaluate(failed, read, known)]
        text = problem() if callable(problem) else problem
        return InputError(f"{text}, but one is {offenders.flat[0]}" if offenders.size else text)

    return Check(failed, error)


@dataclass(frozen=True)
class Graph:
    outputs: dict[str, Node]
    checks: tuple[Check, ...] = ()
    # New values by state name. Those in one dict have one shape and are written by one kernel.
    updates: tuple[dict[StateName, Node], ...] = ()
    # State that changes between most runs. Whatever depends only on other state is prepacked.
    volatile: frozenset[StateName] = frozenset()
    resident: frozenset[str] = frozenset()  # outputs to leave on the device
    # What matmuls and convolutions may round their operands to. A 16-bit type also holds activations and gradients.
    precision: OperandType = "float32"
    overflowed: frozenset[Origin | None] = frozenset()  # with float16, the nodes whose results stay float32
    recompute: bool = False  # whether the backward pass computes activations again, rather than keeping them

    def results(self) -> Iterator[Node]:
        yield from self.outputs.values()
        yield from (check.failed for check in self.checks)
        for update in self.updates:
            yield from update.values()

    def nodes(self) -> list[Node]:
        return self._nodes.copy()

    @functools.cached_property
    def _nodes(self) -> list[Node]:
        return in_order(self.results())

    def with_results(self, substitute: Callable[[Node], Node]) -> "Graph":
        return replace(
            self,
            outputs={name: substitute(node) for name, node in self.outputs.items()},
            checks=tuple(replace(check, failed=substitute(check.failed)) for check in self.checks),
            updates=tuple({name: substitute(node) for name, node in update.items()} for update in self.updates),
        )


def readers(nodes: list[Node]) -> dict[Node, list[Node]]:
    """The distinct nodes that read each node."""
    found: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for source in dict.fromkeys(node.inputs):
            found[source].append(node)
    return found
