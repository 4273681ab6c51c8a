"""Breaks the graph wherever its trace needs a value that can change.

An If's condition or a NonZero's count decides what the rest of the graph is. Such a value is a guard. The work that
leads to it is a segment with a plan of its own, and the guard picks the next segment, so a session's plans form a tree.
A segment hands on the tensors that later ones read, and nothing is computed twice. Most models have one segment.
"""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from claret.geometry import Array
from claret.runtime import ir
from claret.runtime.execution.replay import Feeds, HostReplay
from claret.runtime.ir.graph import Graph
from claret.runtime.ir.leaves import INPUT
from claret.runtime.ir.node import Kind, Node, in_order
from claret.runtime.ir.work import has_inner_loop
from claret.runtime.timeline import Timeline

_LARGEST_SHAPE_TENSOR = 64


@dataclass(eq=False)
class Segment:
    replay: HostReplay
    guard: str = ""  # the result that picks the next segment; the last segment has none
    handed_on: frozenset[int] = frozenset()  # positions among the segment's nodes, which every trace numbers alike
    next: dict[Hashable, "Segment"] = field(default_factory=dict)
    saved_as: str = ""  # the key of the saved plans that it comes from, if it was not traced


class Compiler(NamedTuple):
    for_device: Callable[[Graph], HostReplay]
    for_host: Callable[[Graph], HostReplay]  # for shape arithmetic


class Path:
    """One run's way down the tree."""

    def __init__(
        self, roots: dict[Hashable, Segment], root: Hashable, inputs: Feeds, timeline: Timeline | None = None
    ) -> None:
        self.feeds = dict(inputs)  # and what the segments so far have handed on
        self.segments: list[Segment] = []
        self._timeline = timeline
        self._slots = [(roots, root)]  # where each segment hangs, and then where the next one does

    @property
    def next_segment(self) -> Segment | None:
        branches, choice = self._slots[-1]
        return branches.get(choice)

    @property
    def choices(self) -> list[Hashable]:
        """The value of each guard."""
        return [choice for _, choice in self._slots[1:]]

    def enter(self, segment: Segment) -> None:
        """Add a segment to the path and the tree, and run it unless it is the last."""
        self._append(segment)
        if segment.guard:
            self.feeds |= segment.replay.run(self.feeds, self._timeline)
            value = np.asarray(self.feeds[segment.guard])
            self._slots.append((segment.next, tuple(value.flat) if value.dtype.hasobject else value.tobytes()))

    def lay(self, segments: Sequence[Segment], choices: Sequence[Hashable]) -> None:
        """Add a whole path, without running it."""
        for segment, choice in zip(segments, choices, strict=False):
            self._append(segment)
            self._slots.append((segment.next, choice))
        self._append(segments[-1])

    def _append(self, segment: Segment) -> None:
        branches, choice = self._slots[-1]
        branches[choice] = segment
        self.segments.append(segment)

    def prune(self) -> Iterator[HostReplay]:
        """Take the segments that lead nowhere out of the tree, from the end of the path back."""
        for segment, (branches, choice) in reversed(list(zip(self.segments, self._slots, strict=False))):
            if not segment.next and branches.get(choice) is segment:
                yield branches.pop(choice).replay


class GraphBreaker:
    """Answers one trace's requests for values. The segments that the path already has are not run again."""

    def __init__(self, path: Path, compiler: Compiler) -> None:
        self._path = path
        self._compiler = compiler
        self._members: list[list[Node]] = []  # of each segment; its guard is the last
        self._owners: dict[Node, tuple[int, int]] = {}  # the segment and position that compute a node
        self._guards: dict[Node, int] = {}
        self._from_inputs: set[Node] = set()

    def measure(self, node: Node) -> Array:
        if node not in self._guards:
            depth = len(self._members)
            members = in_order([node], skip=ChainMap[Node, Any](self._owners, self._guards)) or [node]
            self._members.append(members)
            for member in members:
                if member.op is INPUT or not self._from_inputs.isdisjoint(member.inputs):
                    self._from_inputs.add(member)
            if depth == len(self._path.segments):
                last = len(members) - 1
                self._path.enter(Segment(self._compile(depth, [last]), _name(depth, last), frozenset([last])))
            # Views cost nothing to make again, and work on weights alone is prepacked by whichever plan needs it.
            for position, member in enumerate(members):
                if member in self._from_inputs and _computes(member):
                    self._owners.setdefault(member, (depth, position))
            self._guards[node] = depth
        return np.asarray(self._path.feeds[self._path.segments[self._guards[node]].guard])

    def finish(self, graph: Graph) -> None:
        """Add the last segment, which does what the others have left."""
        rest = self._without_earlier(graph, len(self._members)) if self._members else graph
        self._path.enter(Segment(self._compiler.for_device(rest)))

    def _compile(self, depth: int, handed_on: Iterable[int]) -> HostReplay:
        members = self._members[depth]
        graph = self._without_earlier(Graph({_name(depth, at): members[at] for at in sorted(handed_on)}), depth)
        is_light = all(map(self._is_shape_arithmetic, filter(_computes, members)))
        return self._compiler.for_host(graph) if is_light else self._compiler.for_device(graph)

    def _is_shape_arithmetic(self, node: Node) -> bool:
        tensors = (node, *node.inputs)
        return (
            node.op.kind is not Kind.HOST
            and not has_inner_loop(node)
            and all(x.size <= _LARGEST_SHAPE_TENSOR for x in tensors)
            and not any(x.dtype.kind == "f" and x in self._from_inputs for x in tensors)
        )

    def _without_earlier(self, graph: Graph, depth: int) -> Graph:
        """The graph with constants for the guards before this depth, and inputs for the other work before it."""
        new: dict[Node, Node] = {}
        wanted: dict[int, set[int]] = defaultdict(set)
        members = set[Node]()
        pending = list(graph.results())
        while pending:
            node = pending.pop()
            segment, position = self._owners.get(node, (depth, 0))
            if node in new or node in members:
                continue
            if self._guards.get(node, depth) < depth:
                new[node] = ir.constant(self.measure(node).copy())
            elif segment < depth:
                new[node] = ir.placeholder(_name(segment, position), node.shape, node.dtype)
                wanted[segment].add(position)
            else:
                members.add(node)
                pending += node.inputs
        for node in sorted(members, key=lambda node: node.serial):
            new[node] = node.with_inputs(new[source] for source in node.inputs)
        for segment, positions in wanted.items():
            self._hand_on(segment, positions)
        return graph.with_results(new.__getitem__)

    def _hand_on(self, depth: int, positions: set[int]) -> None:
        """What later segments read shows only as they are traced, so a segment may have to be compiled again."""
        segment = self._path.segments[depth]
        feeds = self._path.feeds
        if not positions <= segment.handed_on:
            old, segment.replay = segment.replay, self._compile(depth, segment.handed_on | positions)
            segment.handed_on |= positions
            old.release()
            for name, value in segment.replay.run(feeds).items():
                feeds.setdefault(name, value)


def _computes(node: Node) -> bool:
    return node.op.kind not in (Kind.LEAF, Kind.VIEW)


def _name(depth: int, position: int) -> str:
    return f"\0segment{depth}/{position}"
