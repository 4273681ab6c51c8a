"""The compiler's passes, in order."""

import functools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field

from claret import limits
from claret.cl_kernels.backend import Backend
from claret.errors import InputError
from claret.geometry import Axes
from claret.runtime.compiler.passes import (
    attention,
    attention_blocks,
    autodiff,
    composites,
    concat_in_place,
    embedding_gradients,
    integers,
    loss_pieces,
    narrow_weights,
    panels,
    precision,
    recomputation,
    simplify,
)
from claret.runtime.compiler.passes.fusion import Fusion, fuse
from claret.runtime.compiler.passes.layout import Layout, lay_out
from claret.runtime.compiler.passes.panels import Panels
from claret.runtime.compiler.passes.placement import Placement, Policy, can_keep_whole, place
from claret.runtime.compiler.schedule import Schedule, build_schedule
from claret.runtime.ir.graph import Graph
from claret.runtime.ir.leaves import StateName
from claret.runtime.ir.node import Kind, Node
from claret.runtime.ir.views import RESHAPE
from claret.runtime.ir.work import too_large
from claret.symbolic import hint


@dataclass(frozen=True)
class ResidentState:
    """How the state that is on the device lies there, which a new plan must accept."""

    orders: Mapping[StateName, Axes]
    panels: Mapping[StateName, Panels]
    may_pack: Container[StateName]  # weights that are not there yet, and will not be trained


@dataclass(frozen=True)
class Annotations:
    """What the passes for a device find out about a graph. Each fills in its own part."""

    backend: Backend
    state: ResidentState
    layout: Layout = field(default_factory=Layout)
    fusion: Fusion = field(default_factory=Fusion)


# These see the model as it was lowered, in inference and in training alike. A primitive that one of them puts in
# place of a pattern is differentiated by its own rule.
BEFORE_DIFFERENTIATION: list[Callable[[Graph], Graph]] = [composites.recognize, attention.recognize]

# These run for numpy too.
SIMPLIFICATION: list[Callable[[Graph], Graph]] = [
    simplify.fold,
    simplify.merge_duplicates,
    simplify.drop_impossible_checks,
    recomputation.recompute,
    loss_pieces.in_pieces,
    narrow_weights.widen_late,
]

# These run after placement.
FOR_A_DEVICE: list[Callable[[Graph, Annotations], Graph]] = [
    lambda graph, found: panels.use_panels(graph, found.backend, found.state.may_pack, found.layout.panels),
    lambda graph, found: lay_out(graph, found.backend, found.state.orders, found.layout),
    lambda graph, found: concat_in_place.move_parts(graph, found.layout),
    lambda graph, found: fuse(graph, found.backend, found.layout, found.fusion),
    lambda graph, found: precision.with_overflow_checks(graph, found.fusion),
]


def differentiate(result: Node, sources: Sequence[Node]) -> list[Node | None]:
    """The gradient of the sum of `result` by each source, or None where the result does not depend on it."""
    graph = Graph({str(at): node for at, node in enumerate([result, *sources])})
    for run in BEFORE_DIFFERENTIATION:
        graph = run(graph)
    result, *sources = graph.outputs.values()
    return autodiff.gradients(result, sources)


def simplified(graph: Graph, keeps_whole: Callable[[Node], bool] = lambda _: False) -> Graph:
    for run in BEFORE_DIFFERENTIATION:
        graph = run(graph)
    graph = simplify.expand(attention_blocks.in_blocks(graph, keeps_whole), keeps_whole)
    for run in SIMPLIFICATION:
        graph = run(graph)
    _check_sizes(graph)
    return graph


def _check_sizes(graph: Graph) -> None:
    """Only now is it known which results take memory. A hint serves, since the tracer has guarded the limit."""
    outputs = set(graph.outputs.values())
    for node in graph.nodes():
        is_stored = node in outputs or node.op.kind not in (Kind.LEAF, Kind.VIEW) or node.op is RESHAPE
        if is_stored and math.prod(map(hint, node.shape)) * node.dtype.itemsize > limits.max_tensor_bytes:
            raise InputError(f"{node.origin}: {too_large(node)}")


def placed(graph: Graph, policy: Policy) -> tuple[Graph, list[Placement]]:
    graph = simplified(graph, functools.partial(can_keep_whole, policy=policy, precision=graph.precision))
    graph, placements = place(embedding_gradients.keep_used_rows(graph) if policy.backend else graph, policy)
    if not (backend := policy.backend):
        return precision.rounded(precision.narrow(graph, None)), placements
    return narrow_weights.read_directly(
        precision.narrow(integers.stay_in_integers(graph, backend), backend)
    ), placements


def scheduled(graph: Graph, backend: Backend, state: ResidentState) -> tuple[Graph, Layout, Schedule]:
    """`graph` has been placed."""
    found = Annotations(backend, state, Layout(panels=dict(state.panels)))
    for run in FOR_A_DEVICE:
        graph = run(graph, found)
    return graph, found.layout, build_schedule(graph, found.layout, found.fusion, backend)
