"""Sums by channel, such as BatchNorm's, from the moments that a convolution's kernel leaves for each block of rows."""

from dataclasses import replace

from claret.cl_kernels.backend import Recorder
from claret.cl_kernels.codegen.body import Apply, Body, Expr, Load, Reduce, Sink, Store, load, topological_order
from claret.cl_kernels.codegen.builder import KernelBuilder
from claret.cl_kernels.codegen.view import View, merge_axes
from claret.geometry import FLOAT32
from claret.symbolic import same


def result_to_sum(body: Body) -> View | None:
    """The result whose last axis a later kernel sums for, if it is a whole row-major array of float32."""
    for view in (sink.view for sink in body.sinks if isinstance(sink, Store) and sink.is_summed):
        runs = merge_axes(range(view.ndim), [view])
        if view.is_whole and view.storage.stored_dtype == FLOAT32 and len(runs) == 1 and same(view.strides[-1], 1):
            return view
    return None


def define(recorder: Recorder, kernel: KernelBuilder, stored: View, parts: int) -> None:
    """Define the macros that moments.cl takes."""
    recorder.copies["moments", stored.storage] = moments = View.fresh((parts, 5, stored.shape[-1]), FLOAT32)
    kernel.define(
        SUMMED=kernel.pointer(stored.storage, write=True), MOMENTS=kernel.pointer(moments.storage, write=True)
    )


def terms(recorder: Recorder, body: Body, result: View) -> tuple[View, dict[Expr, Expr]] | None:
    """What each block adds to each total, if all can be had from the moments; and a view in the shape of those."""
    operand = next((view for view in body.views() if ("moments", view.storage) in recorder.copies), None)
    if not operand or not all(sink.per_result for sink in body.sinks):
        return None
    moments = recorder.copies["moments", operand.storage]
    by_channel = operand.innermost == 1 and same((result.size, result.shape[1]), (moments.shape[2],) * 2)
    if not (by_channel and operand.is_whole and operand.strides[1] == 1):
        return None
    shape = (moments.shape[0], *result.shape)
    strides = (moments.strides[0], 0, 1, *[0] * (result.ndim - 2))
    planes = (View(moments.storage, shape, strides, at * moments.strides[1]) for at in range(moments.shape[1]))
    sums, squares, counts, means, rests = map(load, planes)
    found: dict[Expr, Expr] = {}
    for total in (expr for expr in body.expressions() if isinstance(expr, Reduce)):
        if total.combine != "sum":
            return None
        if _reads(total.operands[0], operand):
            found[total] = sums
        elif centre := _centre(total.operands[0], operand):
            moved = Body((Sink(centre),)).rearrange(lambda view: replace(view, shape=result.shape).broadcast(shape))
            gap = Apply(FLOAT32, "{0} - {1} + {2}", operands=(means, moved.sinks[0].value, rests))
            found[total] = Apply(FLOAT32, "({0} < 0 ? ({T})0 : {0}) + {1} * {2} * {2}", operands=(squares, counts, gap))
        else:
            return None
    return sums.view, found


def _reads(expr: Expr, operand: View) -> bool:
    return type(expr) is Load and expr.view == operand


def _centre(term: Expr, operand: View) -> Expr | None:
    """`c`, if the term is (operand - c)^2 and `c` has one value for each channel."""
    if not (isinstance(term, Apply) and term.code == "{0} * {1}" and term.operands[0] is term.operands[1]):
        return None
    gap = term.operands[0]
    if not (isinstance(gap, Apply) and gap.code == "{0} - {1}" and _reads(gap.operands[0], operand)):
        return None
    sources = topological_order(gap.operands[1:])
    views = Body((Sink(gap.operands[1]),)).views()
    varies = any(isinstance(x, Reduce) for x in sources) or not all(view.varies_only_along(1) for view in views)
    return None if varies else gap.operands[1]
