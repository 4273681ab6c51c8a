"""Finds the plan that serves an input's sizes, among those that were made with symbolic ones."""

import functools
import logging
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from claret.errors import InputError
from claret.geometry import Array, DType, Shape
from claret.runtime.execution.replay import Feeds
from claret.runtime.ir.evaluate import LeafReader, Probe, evaluate
from claret.runtime.ir.leaves import INPUT
from claret.runtime.ir.node import Kind, Node, Origin, current_origin, in_order
from claret.runtime.lowering.context import RUN_COUNT
from claret.symbolic import ShapeEnv, is_symbolic

_log = logging.getLogger("claret")
_MOST_FAMILIES = 256
_LARGEST_SETTING = 64  # elements

Declared = tuple[int | str | None, ...] | None


class GraphBreakError(Exception):
    """A plan with a graph break has fixed shapes."""


@dataclass(frozen=True)
class DynamicAxes:
    declared: Mapping[str, Declared]
    prefix: str  # of other inputs, such as labels, all of whose axes are dynamic if some of the model's are

    def of(self, inputs: Sequence[tuple[str, Shape, DType]]) -> tuple[list[tuple[str, Shape, DType]], Shape]:
        """The inputs with -1 for each dynamic extent, and those extents."""
        general, sizes = [], list[int]()
        for name, shape, dtype in inputs:
            if name in self.declared or (sizes and name.startswith(self.prefix)):
                shape, own = _without_dynamic(shape, self.declared.get(name))
                sizes += own
            general.append((name, shape, dtype))
        return general, tuple(sizes)


@functools.lru_cache(16)  # a decoder's caches have one shape
def _without_dynamic(shape: Shape, declared: Declared) -> tuple[Shape, Shape]:
    """Extents of 0 and 1 stay fixed, since they decide so much: what broadcasts, and which kernels run."""
    general = tuple(-1 if n > 1 and not (declared and n == declared[at]) else n for at, n in enumerate(shape))
    return general, tuple(n for n, kept in zip(shape, general, strict=True) if kept < 0)


@dataclass(frozen=True, eq=False)
class Scope:
    """The runs that one plan serves."""

    family: Hashable
    env: ShapeEnv
    shapes: dict[str, Shape]
    values: list[tuple[Node, bytes, Origin | None]] = field(default_factory=list)  # that its trace has needed

    def probe(self, read: LeafReader) -> Probe:
        def measure(node: Node) -> Array:
            if not is_setting(node):
                raise GraphBreakError(f"{current_origin()} needs a value that the run computes")
            self.values.append((node, (value := evaluate(node, read)).tobytes(), current_origin()))
            return value

        return Probe(read, measure, self.shapes)

    def objection(self, sizes: Shape | None, read: LeafReader) -> object:
        """What keeps the plan from serving this run, if anything does. Otherwise its sizes are set."""
        if sizes and (guard := self.env.resize(sizes)):
            return guard.cause or "the compiler"
        return next(
            (cause or "a value" for node, value, cause in self.values if evaluate(node, read).tobytes() != value), None
        )


def is_setting(node: Node) -> bool:
    """Whether it is cheap to compute before each run, as a flag or a stored scale is."""
    return all(map(_is_light, in_order([node])))


def _is_light(node: Node) -> bool:
    if is_symbolic(node.shape) or node.size > _LARGEST_SETTING or node.op.kind is Kind.HOST or node.dtype.hasobject:
        return False
    return node.op is not INPUT or (node.dtype.kind != "f" and node.attrs["name"] != RUN_COUNT)


class GeneralPlans:
    """A family is a signature without its dynamic extents. It has a plan for each way that its guards have gone."""

    def __init__(self, planned: Container[Hashable]) -> None:
        self._planned = planned
        self._families: dict[Hashable, list[Scope] | None] = {}  # None where symbolic sizes do not serve
        self._last: tuple[Hashable, Scope] | None = None

    def find(self, signature: tuple[Any, ...], inputs: Feeds, dynamic: DynamicAxes, read: LeafReader) -> Scope | None:
        """That of the plan for this run, which may yet have to be made. None for a plan with fixed shapes."""
        last, self._last = self._last, None
        if last and last[0] == signature and last[1] in self._planned and not last[1].objection(None, read):
            self._last = last
            return last[1]
        general, sizes = dynamic.of(signature[1:])
        if not sizes or signature in self._planned:
            return None
        family = (signature[0], *general)
        if (scopes := self._families.get(family, [])) is None:
            return None
        scopes[:], causes = (scope for scope in scopes if scope in self._planned), []
        for scope in scopes:
            if not (cause := scope.objection(sizes, read)):
                self._last = signature, scope
                return scope
            causes.append(cause)
        if causes:
            _log.info("%s needs a new plan for %s", causes[0], _described(inputs))
        return _new_scope(family, sizes, {name: list(shape) for name, shape, _ in general})

    def add(self, scope: Scope) -> None:
        scope.env.freeze()
        self._remember(scope.family, [scope, *(self._families.get(scope.family) or ())])

    def give_up(self, scope: Scope, error: Exception) -> None:
        """For the whole family, unless these inputs may be at fault."""
        if not self._families.get(scope.family) and not isinstance(error, InputError):
            _log.info("each size needs a plan of its own: %s", error)
            self._remember(scope.family, None)

    def _remember(self, family: Hashable, scopes: list[Scope] | None) -> None:
        self._families[family] = scopes
        if len(self._families) > _MOST_FAMILIES:
            del self._families[next(iter(self._families))]


def _new_scope(family: Hashable, sizes: Shape, shapes: dict[str, list[int]]) -> Scope:
    """Inputs that agree along an axis get one symbol there, so that their shapes are seen to be equal."""
    places = [(name, axis) for name, shape in shapes.items() for axis, extent in enumerate(shape) if extent < 0]
    env, shared = ShapeEnv(sizes, current_origin), dict[tuple[int, int], int]()
    for (name, axis), size, symbol in zip(places, sizes, env.symbols, strict=True):
        shapes[name][axis] = shared.setdefault((axis, size), symbol)
        bool(symbol == shapes[name][axis])
    return Scope(family, env, {name: tuple(shapes[name]) for name, _ in places})


def _described(inputs: Feeds) -> str:
    return ", ".join([f"{name} {list(x.shape)}" for name, x in inputs.items() if not name.startswith("\0")][:3])
