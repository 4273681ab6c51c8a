"""The compiler's passes, in order."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from claret.cl_kernels.backend import Backend
from claret.errors import InputError
from claret.geometry import OperandType
from claret.runtime.compiler import loops
from claret.runtime.compiler.passes import (
    attention,
    attention_blocks,
    autodiff,
    composites,
    concat_in_place,
    embedding_gradients,
    few_queries,
    fusion,
    integers,
    layout,
    loss_chunks,
    narrow_weights,
    panels,
    pixel_shuffle,
    placement,
    precision,
    recomputation,
    simplify,
    thin_products,
)  # fmt: skip
from claret.runtime.compiler.passes.fusion import Fusion
from claret.runtime.compiler.passes.layout import Layout
from claret.runtime.compiler.passes.placement import Policy
from claret.runtime.compiler.schedule import Schedule, build_schedule
from claret.runtime.ir.graph import Graph
from claret.runtime.ir.node import Node
from claret.runtime.ir.printer import format_graph
from claret.runtime.plan import Placement, Plan, ResidentState

Stage = Literal["recognize", "differentiate", "simplify", "place", "schedule"]


@dataclass(frozen=True)
class Compilation:
    """What the passes are told, and what they find out. Each fills in its own part."""

    policy: Policy = field(default_factory=lambda: Policy(None))
    state: ResidentState = field(default_factory=ResidentState)
    placements: list[Placement] = field(default_factory=list)
    layout: Layout = field(default_factory=Layout)
    fusion: Fusion = field(default_factory=Fusion)

    @property
    def backend(self) -> Backend:
        assert self.policy.backend
        return self.policy.backend


class Pass(NamedTuple):
    stage: Stage
    name: str
    run: Callable[[Graph, Compilation], Graph]
    only_for: Literal["opencl", "numpy"] | None = None


PASSES = [
    Pass("recognize", "composites", lambda g, _: composites.recognize(g)),
    Pass("recognize", "attention", lambda g, _: attention.recognize(g)),
    Pass("recognize", "few_queries", lambda g, _: few_queries.absorb_projections(g)),
    Pass("differentiate", "autodiff", lambda g, _: autodiff.differentiate(g)),
    Pass("simplify", "loop_bodies", lambda g, c: loops.compile_bodies(g, c.policy, _simplify_body, c.placements)),
    Pass("simplify", "attention_blocks", lambda g, c: attention_blocks.in_blocks(g, c.policy)),
    Pass("simplify", "expand", lambda g, c: simplify.expand(g, c.policy)),
    Pass("simplify", "pixel_shuffle", lambda g, _: pixel_shuffle.use_pixel_shuffles(g)),
    Pass("simplify", "fold", lambda g, _: simplify.fold(g)),
    Pass("simplify", "merge_duplicates", lambda g, _: simplify.merge_duplicates(g)),
    Pass("simplify", "drop_impossible_checks", lambda g, _: simplify.drop_impossible_checks(g)),
    Pass("simplify", "recompute", lambda g, _: recomputation.recompute(g)),
    Pass("simplify", "chunk_loss", lambda g, _: loss_chunks.chunk_loss(g)),
    Pass("simplify", "widen_late", lambda g, _: narrow_weights.widen_late(g)),
    Pass("simplify", "check_sizes", lambda g, _: simplify.check_sizes(g)),
    Pass("place", "sparse_gradients", lambda g, _: embedding_gradients.keep_used_rows(g), "opencl"),
    Pass("place", "place", lambda g, c: placement.place(g, c.policy, c.placements)),
    Pass("place", "integers", lambda g, c: integers.stay_in_integers(g, c.backend), "opencl"),
    Pass("place", "narrow", lambda g, c: precision.narrow(g, c.policy.backend)),
    Pass("place", "round", lambda g, _: precision.round_activations(g), "numpy"),
    Pass("place", "half_weights", lambda g, c: narrow_weights.read_directly(g, c.backend), "opencl"),
    Pass("schedule", "panels", lambda g, c: panels.use_panels(g, c.backend, c.state.may_pack, c.layout.panels)),
    Pass("schedule", "thin_products", lambda g, c: thin_products.join(g, c.backend)),
    Pass("schedule", "layout", lambda g, c: layout.lay_out(g, c.backend, c.state.orders, c.layout)),
    Pass("schedule", "concat_in_place", lambda g, c: concat_in_place.move_parts(g, c.layout)),
    Pass("schedule", "fuse", lambda g, c: fusion.fuse(g, c.backend, c.layout, c.fusion)),
    Pass("schedule", "overflow_checks", lambda g, c: precision.with_overflow_checks(g, c.fusion)),
]


def differentiate(result: Node, sources: Sequence[Node], precision: OperandType = "float32") -> list[Node | None]:
    """The gradient of the sum of `result` by each source, or None where the result does not depend on it."""
    graph = Graph({"result": result} | {str(at): source for at, source in enumerate(sources)}, precision=precision)
    gradients = _run(graph, Compilation(), "recognize", "differentiate").outputs
    return [gradients.get(str(at)) for at in range(len(sources))]


def simplify_graph(graph: Graph) -> Graph:
    return _run(graph, Compilation(), "recognize", "simplify")


def place_graph(graph: Graph, policy: Policy) -> tuple[Graph, list[Placement]]:
    compilation = Compilation(policy)
    return _run(graph, compilation, "recognize", "simplify", "place"), compilation.placements


def schedule_graph(graph: Graph, backend: Backend, state: ResidentState) -> tuple[Graph, Layout, Schedule]:
    """`graph` has been placed."""
    compilation = Compilation(Policy(backend), state, layout=Layout(panels=dict(state.panels)))
    graph = _run(graph, compilation, "schedule")
    return graph, compilation.layout, build_schedule(graph, compilation.layout, compilation.fusion, backend)


def print_if_wanted(plan: Plan) -> None:
    if "plan" in _names_to_print():
        print(f"# plan\n{plan}\n", file=sys.stderr)


def _simplify_body(body: Graph, policy: Policy) -> Graph:
    return _run(body, Compilation(policy), "recognize", "simplify")


def _run(graph: Graph, compilation: Compilation, *stages: Stage) -> Graph:
    printed = _names_to_print()
    device = "opencl" if compilation.policy.backend else "numpy"
    if "lowering" in printed and "recognize" in stages:
        print(f"# after lowering\n{format_graph(graph)}\n", file=sys.stderr)
    for each in PASSES:
        if each.stage in stages and each.only_for in (None, device):
            graph = each.run(graph, compilation)
            if each.name in printed:
                print(f"# after {each.name}\n{format_graph(graph)}\n", file=sys.stderr)
    return graph


def _names_to_print() -> list[str]:
    wanted = os.environ.get("CLARET_PRINT_IR", "").replace(",", " ").split()
    names = ["lowering", *(each.name for each in PASSES), "plan"]
    if unknown := set(wanted).difference(names, ["all"]):
        raise InputError(f"CLARET_PRINT_IR names {min(unknown)!r}, but may name all, {', '.join(names)}")
    return names if "all" in wanted else wanted
