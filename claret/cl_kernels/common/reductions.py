"""Reductions, with the elementwise work before and after them.

A long reduction is cut into parts, whose totals a second kernel combines in a fixed order. That spreads it over the
device without float atomics, and keeps each float32 sum short.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from claret.cl_kernels.backend import Recorder
from claret.cl_kernels.codegen.body import Apply, Body, Expr, Reduce, Sink, Store, load, topological_order
from claret.cl_kernels.codegen.builder import Indices, KernelBuilder, count
from claret.cl_kernels.codegen.statements import Statements, width_for
from claret.cl_kernels.codegen.types import COMBINE_MACROS, c_identity, c_type
from claret.cl_kernels.codegen.view import Run, View, merge_axes
from claret.cl_kernels.common import moments
from claret.geometry import Axes, ceil_div
from claret.symbolic import arange, is_symbolic, largest, smallest

_LONGEST_WHOLE_ROW = 65536
_LONGEST_COLUMN_PART = 512
_PART_ELEMENTS = 8192


@dataclass(frozen=True)
class _Pass:
    """One pass over the reduced axes, and what follows it for each result."""

    totals: list[Reduce] = field(default_factory=list)
    per_position: list[Sink] = field(default_factory=list)
    finish: list[Sink] = field(default_factory=list)


def row_fits_one_group(operand: View, axes: Axes) -> bool:
    """Whether one work-item or group sees all of a row, so that its kernel may pass over the row again."""
    size = math.prod(operand.shape[axis] for axis in axes)
    grows_with_the_batch = 0 in axes and len(axes) > 1 and is_symbolic(size)  # and would soon need another plan
    return operand.innermost in axes and not grows_with_the_batch and size <= _LONGEST_WHOLE_ROW


def reduce(recorder: Recorder, body: Body, operand: View, axes: Axes, unsplit: bool = False) -> None:
    """`operand` gives the loops their shape and order. `unsplit` is for columns that are short at any batch size."""
    kept = [arange(1 if axis in axes else extent) for axis, extent in enumerate(operand.shape)]
    result = operand.take(kept)
    if not result.size:
        return
    if known := moments.terms(recorder, body, result):
        _combine(recorder, body, *known, kept)
        return
    views = [operand, *body.views()]
    reduced = merge_axes([axis for axis in operand.order if axis in axes], views)
    others = merge_axes([axis for axis in operand.order if axis not in axes], views)
    if row_fits_one_group(operand, axes):
        _rows(recorder, body, others, reduced, count(reduced[:-1]) or 1, reduced[-1].extent or 1)
        return

    by_rows = operand.innermost in axes
    if unsplit and not by_rows:
        _columns(recorder, body, others, reduced, count(reduced) or 1)
        return
    if by_rows:
        block = largest(1, _PART_ELEMENTS // reduced[-1].extent)
        parts = ceil_div(count(reduced[:-1]), block) * ceil_div(reduced[-1].extent, _PART_ELEMENTS)
    else:
        shortest = recorder.backend.reducer().shortest_part
        wanted = smallest(4 * recorder.target.compute_units, operand.size // _PART_ELEMENTS, count(reduced) // shortest)
        block = largest(1, smallest(_LONGEST_COLUMN_PART, ceil_div(count(reduced), largest(1, wanted))))
        most_parts = largest(1, recorder.target.most_floats // (result.size * ceil_div(operand.dtype.itemsize, 4)))
        block = largest(block, ceil_div(count(reduced), most_parts))
        parts = ceil_div(count(reduced), block) or 1

    (only,) = _passes(body)
    order = (0, *(axis + 1 for axis in operand.order))
    partials: dict[Expr, View] = {
        total: View.fresh((parts, *result.shape), total.dtype, order) for total in only.totals
    }
    stores = [
        Store(total, first_part(view).broadcast(operand.shape), view.strides[0], per_result=True)
        for total, view in partials.items()
    ]
    first_stage = Body((*only.per_position, *stores))
    if by_rows:
        _rows(recorder, first_stage, others, reduced, block, _PART_ELEMENTS)
    else:
        _columns(recorder, first_stage, others, reduced, block)
    finish(recorder, Body(tuple(only.finish)), partials, kept)


def first_part(partials: View) -> View:
    return replace(partials, shape=partials.shape[1:], strides=partials.strides[1:])


def finish(recorder: Recorder, body: Body, partials: Mapping[Expr, View], kept: list[range] | None = None) -> None:
    """Combine partial results along their first axis, and run the body with each total in place of its expression.

    `kept` cuts the body's views down to the shape of one part.
    """
    if body.sinks:
        _combine(recorder, body, next(iter(partials.values())), {x: load(view) for x, view in partials.items()}, kept)


def _combine(
    recorder: Recorder, body: Body, leader: View, terms: Mapping[Expr, Expr], kept: list[range] | None
) -> None:
    totals = {
        expr: Reduce(expr.dtype, expr.combine if isinstance(expr, Reduce) else "sum", operands=(term,))
        for expr, term in terms.items()
    }
    body = body.rearrange(lambda view: (view.take(kept) if kept else view).broadcast(leader.shape), totals)
    others = merge_axes([axis for axis in leader.order if axis], [leader, *body.views()])
    _columns(recorder, body.per_result(), others, [Run(leader.shape[0], 0)], leader.shape[0])


def _passes(body: Body) -> list[_Pass]:
    """Each piece of work goes into the first pass in which the totals that it needs are known."""
    waits: dict[Expr, int] = {}
    for expr in body.expressions():
        waits[expr] = max((waits[operand] for operand in expr.operands), default=0) + isinstance(expr, Reduce)
    turns = [max(0, waits[sink.value] - sink.per_result) for sink in body.sinks]
    passes = [_Pass() for _ in range(max(turns) + 1)]
    for expr, wait in waits.items():
        if isinstance(expr, Reduce):
            passes[wait - 1].totals.append(expr)
    for sink, turn in zip(body.sinks, turns, strict=True):
        (passes[turn].finish if sink.per_result else passes[turn].per_position).append(sink)
    return passes


def _rows(
    recorder: Recorder, body: Body, rows: list[Run], reduced: list[Run], outer_block: int, col_block: int
) -> None:
    backend = recorder.backend
    reducer = recorder.backend.reducer()
    *outer, col = reduced
    parts = ceil_div(count(outer), outer_block) or 1, ceil_div(col.extent, col_block) or 1

    kernel = recorder.kernel(reducer.rows_template, width_for(backend.vector_width, body))
    indices = kernel.loops(row=rows, outer=outer, col=[col])
    kernel.sizes(parts=math.prod(parts), col_parts=parts[1], outer_block=outer_block, col_block=col_block)
    passes = _passes(body)
    known: dict[Expr, str] = {}
    twice = _exponentials_used_twice(passes) if reducer.keeps_exponentials and not outer else []
    kept = {expr: f"kept[{at}][(uint)(col - col_first) / W]" for at, expr in enumerate(twice)}
    kernel.define(KEPT=len(kept), LONGEST_ROW=_LONGEST_WHOLE_ROW, HAS_OUTER=bool(outer))
    for number, stage in enumerate(passes):
        _define_pass(kernel, f"_{number}", stage, indices, reduced, known, kept)
    kernel.define(PASSES=" ".join(f"PASS({number})" for number in range(len(passes))))
    reducer.launch_rows(
        kernel, count(rows), parts, (smallest(count(outer), outer_block), smallest(col.extent, col_block))
    )


def _columns(recorder: Recorder, body: Body, others: list[Run], rows: list[Run], row_block: int) -> None:
    backend = recorder.backend
    reducer = recorder.backend.reducer()
    outer = others[:-1]
    cols = others[-1:]
    parts = ceil_div(count(rows), row_block) or 1

    kernel = recorder.kernel(reducer.columns_template, width_for(backend.vector_width, body))
    indices = kernel.loops(outer=outer, row=rows, col=cols)
    kernel.sizes(parts=parts, row_block=row_block)
    (only,) = _passes(body)
    _define_pass(kernel, "", only, indices, rows, {}, {})
    reducer.launch_columns(kernel, count(outer) * parts, smallest(count(rows), row_block), count(cols))


def _define_pass(
    kernel: KernelBuilder,
    suffix: str,
    stage: _Pass,
    indices: Indices,
    reduced: list[Run],
    known: dict[Expr, str],
    kept: dict[Expr, str],
) -> None:
    """Define TOTALS, PASS_BODY and FINISH, and add the pass's totals to `known`."""
    statements = Statements(kernel, indices, known)
    filled = _pass_values(stage).intersection(kept).difference(known)
    for expr in (expr for expr in kept if expr in filled):
        statements.add(f"{kept[expr]} = {statements.value(expr)};")
    listed = []
    for total in stage.totals:
        name = f"total{len(known)}"
        wide = c_type(total.dtype, kernel.width)
        identity = c_identity(total.combine, total.dtype)
        combine = COMBINE_MACROS[total.combine]
        listed.append(f"X({wide}, {name}, {identity}, {combine})")
        term = f"(ACTIVE ? {statements.value(total.operands[0])} : ({wide})({identity}))"
        statements.add(f"TOTAL({name}) = {combine}(TOTAL({name}), {term});")
        known[total] = f"TOTAL({name})"
    kernel.define_macro(f"TOTALS{suffix}(X)", " ".join(listed))
    kernel.define_macro(f"PASS_BODY{suffix}", statements.finish(stage.per_position))
    reduced_axes = {run.axis for run in reduced}
    others = {axis: index for axis, index in indices.items() if axis not in reduced_axes}
    kernel.define_macro(f"FINISH{suffix}", Statements(kernel, others, known).finish(stage.finish))
    known |= {expr: kept[expr] for expr in kept if expr in filled}


def _pass_values(stage: _Pass) -> set[Expr]:
    """What a pass computes at each position."""
    results = [*(total.operands[0] for total in stage.totals), *(sink.value for sink in stage.per_position)]
    return set(topological_order(results, stop=lambda expr: isinstance(expr, Reduce)))


def _exponentials_used_twice(passes: list[_Pass]) -> list[Expr]:
    by_pass = list(map(_pass_values, passes))
    finishing = (sink.value for stage in passes for sink in stage.finish)
    per_row = set(topological_order(finishing, stop=lambda expr: isinstance(expr, Reduce)))
    every = topological_order(sink.value for stage in passes for sink in (*stage.per_position, *stage.finish))
    costly: list[Expr] = [x for x in every if isinstance(x, Apply) and "exp_" in x.code and x not in per_row]
    return [expr for expr in costly if sum(expr in values for values in by_pass) > 1][:1]
