"""Finds the plan that serves an input's sizes, among those that were made with symbolic ones."""

import functools
import logging
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from claret.errors import InputError
from claret.geometry import Array, DType, Shape
from claret.runtime.execution.replay import Feeds, HostReplay
from claret.runtime.ir.evaluate import LeafReader, Probe, evaluate
from claret.runtime.ir.leaves import INPUT, RUN_COUNT
from claret.runtime.ir.node import Kind, Node, Origin, current_origin, in_order
from claret.symbolic import ShapeEnv, is_symbolic

_log = logging.getLogger("claret")
_MOST_SIGNATURES = 256
_LARGEST_SETTING = 64  # elements

Declared = tuple[int | str | None, ...] | None


class GraphBreakError(Exception):
    """A plan with a graph break has fixed shapes."""


class DynamicAxes(NamedTuple):
    declared: Mapping[str, Declared]
    prefix: str  # of other inputs, such as labels, all of whose axes are dynamic if some of the model's are

    def of(self, inputs: Sequence[tuple[str, Shape, DType]]) -> tuple[list[tuple[str, Shape, DType]], Shape]:
        """The inputs with -1 for each dynamic extent, and those extents."""
        general = []
        sizes = list[int]()
        declared = self.declared
        for name, shape, dtype in inputs:
            if name in declared or (sizes and name.startswith(self.prefix)):
                shape, own = _without_dynamic(shape, declared.get(name))
                sizes += own
            general.append((name, shape, dtype))
        return general, tuple(sizes)


@functools.lru_cache(16)  # a decoder's caches have one shape
def _without_dynamic(shape: Shape, declared: Declared) -> tuple[Shape, Shape]:
    """Extents of 0 and 1 stay fixed, since they decide so much: what broadcasts, and which kernels run."""
    general = tuple(-1 if n > 1 and not (declared and n == declared[at]) else n for at, n in enumerate(shape))
    return general, tuple(n for n, kept in zip(shape, general, strict=True) if kept < 0)


class Measured(NamedTuple):
    node: Node
    value: bytes
    cause: Origin | None


class Settings(NamedTuple):
    """The values that a trace has needed, with a plan that computes them."""

    replay: HostReplay
    expected: tuple[tuple[bytes, Origin | None], ...]

    def change_in(self, inputs: Feeds) -> object:
        """What has needed a value that is now another, if anything has."""
        for found, (value, cause) in zip(self.replay.run(inputs).values(), self.expected, strict=True):
            if found.tobytes() != value:
                return cause or "a value"
        return None


class Specialization:
    """The runs that one plan serves."""

    def __init__(self, dynamic_signature: Hashable, env: ShapeEnv) -> None:
        self.dynamic_signature = dynamic_signature
        self.env = env
        self.settings: Settings | None = None
        self.shapes: dict[str, Shape] = {}  # for its trace
        self.equal_sizes: tuple[int, ...] = ()  # for each dynamic extent, the first that has its axis and size

    def probe(self, read: LeafReader) -> tuple[Probe, list[Measured]]:
        """The list gets the values that the trace asks for."""
        measured = list[Measured]()

        def measure(node: Node) -> Array:
            if not is_setting(node):
                raise GraphBreakError(f"{current_origin()} needs a value that the run computes")
            measured.append(Measured(node, (value := evaluate(node, read)).tobytes(), current_origin()))
            return value

        return Probe(read, measure, self.shapes), measured

    def failed_guard(self, sizes: Shape, inputs: Feeds) -> object:
        """What keeps the plan from serving this run, if anything does. Otherwise its sizes are set."""
        if guard := self.env.resize(sizes):
            return guard.cause or "the compiler"
        return self.settings and self.settings.change_in(inputs)


def is_setting(node: Node) -> bool:
    """Whether it is cheap to compute before each run, as a flag or a stored scale is."""
    return all(map(_is_light, in_order([node])))


def _is_light(node: Node) -> bool:
    if is_symbolic(node.shape) or node.size > _LARGEST_SETTING or node.op.kind is Kind.HOST or node.dtype.hasobject:
        return False
    return node.op is not INPUT or (node.dtype.kind != "f" and node.attrs["name"] != RUN_COUNT)


class GeneralPlans:
    """The plans for each dynamic signature (one without its dynamic extents): one for each way its guards have gone."""

    def __init__(self, planned: Container[Hashable]) -> None:
        self._planned = planned
        self._by_signature: dict[Hashable, list[Specialization] | None] = {}  # None where symbolic sizes do not serve

    def find(self, signature: tuple[Any, ...], inputs: Feeds, dynamic: DynamicAxes) -> Specialization | None:
        """The specialization for this run, whose plan may yet have to be made. None for a plan with fixed shapes."""
        general, sizes = dynamic.of(signature[1:])
        if not sizes or signature in self._planned:
            return None
        dynamic_signature = (signature[0], *general)
        if (candidates := self._by_signature.get(dynamic_signature, [])) is None:
            return None
        candidates[:] = [specialization for specialization in candidates if specialization in self._planned]
        causes = []
        for specialization in candidates:
            if not (cause := specialization.failed_guard(sizes, inputs)):
                return specialization
            causes.append(cause)
        if causes:
            _log.info("%s needs a new plan for %s", causes[0], _describe(inputs))
        return _new_specialization(dynamic_signature, sizes, {name: list(shape) for name, shape, _ in general})

    def add(self, specialization: Specialization) -> None:
        others = self._by_signature.get(specialization.dynamic_signature) or ()
        self._remember(specialization.dynamic_signature, [specialization, *others])

    def give_up(self, specialization: Specialization, error: Exception) -> None:
        """Use fixed shapes for this dynamic signature from now on, unless these inputs may be at fault."""
        if not self._by_signature.get(specialization.dynamic_signature) and not isinstance(error, InputError):
            _log.info("each size needs a plan of its own: %s", error)
            self._remember(specialization.dynamic_signature, None)

    def _remember(self, dynamic_signature: Hashable, candidates: list[Specialization] | None) -> None:
        self._by_signature[dynamic_signature] = candidates
        if len(self._by_signature) > _MOST_SIGNATURES:
            del self._by_signature[next(iter(self._by_signature))]


def _new_specialization(dynamic_signature: Hashable, sizes: Shape, shapes: dict[str, list[int]]) -> Specialization:
    """Inputs that agree along an axis get one symbol there, so that their shapes are seen to be equal."""
    places = [(name, axis) for name, shape in shapes.items() for axis, extent in enumerate(shape) if extent < 0]
    made = Specialization(dynamic_signature, env := ShapeEnv(sizes, current_origin))
    first = dict[tuple[int, int], int]()
    made.equal_sizes = tuple(first.setdefault((axis, sizes[at]), at) for at, (_, axis) in enumerate(places))
    for (name, axis), symbol, equal in zip(places, env.symbols, made.equal_sizes, strict=True):
        shapes[name][axis] = env.symbols[equal]
        bool(symbol == shapes[name][axis])
    made.shapes = {name: tuple(shapes[name]) for name, _ in places}
    return made


def _describe(inputs: Feeds) -> str:
    return ", ".join([f"{name} {list(x.shape)}" for name, x in inputs.items() if not name.startswith("\0")][:3])
