"""Finds the plan that serves an input's sizes, among those that were made with symbolic ones."""

import logging
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass

from claret.errors import InputError
from claret.geometry import Shape
from claret.runtime.execution.replay import Feeds
from claret.runtime.ir.node import current_origin
from claret.symbolic import ShapeEnv

_log = logging.getLogger("claret")
_MOST_FAMILIES = 256


class GraphBreakError(Exception):
    """A plan with a graph break has fixed shapes."""


@dataclass(frozen=True)
class DynamicAxes:
    declared: Mapping[str, Sequence[int | str | None] | None]
    prefix: str  # of other inputs, such as labels, all of whose axes are dynamic if some of the model's are

    def of(self, inputs: Feeds) -> list[tuple[str, int]]:
        """Extents of 0 and 1 stay fixed, since they decide so much: what broadcasts, and which kernels run."""
        found: list[tuple[str, int]] = []
        for name, x in inputs.items():
            if name in self.declared or (found and name.startswith(self.prefix)):
                declared = self.declared.get(name) or [None] * len(x.shape)
                found += [(name, at) for at, n in enumerate(x.shape) if n > 1 and n != declared[at]]
        return found


@dataclass(frozen=True)
class Draft:
    """What a new plan is made with."""

    family: Hashable
    env: ShapeEnv
    shapes: dict[str, Shape]


class GeneralPlans:
    """A family is a signature without its dynamic extents. It has a plan for each way that its guards have gone."""

    def __init__(self, planned: Container[Hashable]) -> None:
        self._planned = planned
        self._families: dict[Hashable, list[ShapeEnv] | None] = {}  # None where symbolic sizes do not serve
        self._last: tuple[Hashable, Hashable] = None, None

    def find(self, signature: tuple[Hashable, ...], inputs: Feeds, dynamic: DynamicAxes) -> Hashable | Draft:
        """The key of a plan, whose sizes are then set; or the signature, for fixed shapes; or a draft."""
        if self._last[0] == signature and self._last[1] in self._planned:
            return self._last[1]
        self._last = None, None
        if signature in self._planned or not (places := dynamic.of(inputs)):
            return signature
        shapes = {name: list(x.shape) for name, x in inputs.items()}
        sizes = tuple(shapes[name][axis] for name, axis in places)
        for name, axis in places:
            shapes[name][axis] = -1
        family = (signature[0], *((name, *shape, inputs[name].dtype) for name, shape in shapes.items()))
        if (plans := self._families.get(family, [])) is None:
            return signature
        plans[:], failed = (env for env in plans if env in self._planned), None
        for env in plans:
            if not (guard := env.resize(sizes)):
                self._last = signature, env
                return env
            failed = failed or guard
        if failed:
            cause = failed.cause or "the compiler"
            _log.info("a new plan for %s, since %s does not take those sizes alike", _described(inputs), cause)
        return _draft(family, places, sizes, shapes)

    def add(self, draft: Draft) -> None:
        draft.env.freeze()
        self._remember(draft.family, [draft.env, *(self._families.get(draft.family) or ())])

    def give_up(self, draft: Draft, error: Exception) -> None:
        """Unless the family has plans, in which case these sizes are at fault."""
        if not self._families.get(draft.family):
            _log.info("each size needs a plan of its own: %s", error)
            self._remember(draft.family, None if not isinstance(error, InputError) else [])

    def _remember(self, family: Hashable, plans: list[ShapeEnv] | None) -> None:
        self._families[family] = plans
        if len(self._families) > _MOST_FAMILIES:
            del self._families[next(iter(self._families))]


def _draft(family: Hashable, places: list[tuple[str, int]], sizes: Shape, shapes: dict[str, list[int]]) -> Draft:
    """Inputs that agree along an axis get one symbol there, so that their shapes are seen to be equal."""
    env, shared = ShapeEnv(sizes, current_origin), dict[tuple[int, int], int]()
    for (name, axis), size, symbol in zip(places, sizes, env.symbols, strict=True):
        shapes[name][axis] = shared.setdefault((axis, size), symbol)
        bool(symbol == shapes[name][axis])
    return Draft(family, env, {name: tuple(shapes[name]) for name, _ in places})


def _described(inputs: Feeds) -> str:
    return ", ".join([f"{name} {list(x.shape)}" for name, x in inputs.items() if not name.startswith("\0")][:3])
