"""Elementwise kernels, and the copies that are built from them: pad, concat and append."""

from claret.cl_kernels.backend import Recorder
from claret.cl_kernels.codegen.body import Body, Load, Scalar, Store, Take, load
from claret.cl_kernels.codegen.statements import width_for
from claret.cl_kernels.codegen.view import View, merge_axes
from claret.geometry import FLOAT32, Padding, Shape
from claret.symbolic import arange, counted_range


def elementwise(
    recorder: Recorder, body: Body, shape: Shape, status: View | None = None, leader: View | None = None
) -> None:
    """Loops follow the leader, or the first view that does not repeat.

    Given a status word, nothing runs once a check has failed.
    """
    if 0 in shape:
        return
    views = body.views() or [View.fresh(shape, body.sinks[0].value.dtype)]
    leader = leader or next((view for view in views if not view.repeats), views[0])
    runs = merge_axes(leader.order, views)
    choosers = [expr.indices for expr in body.expressions() if isinstance(expr, Take)]
    choosers += [sink.shift[0] for sink in body.sinks if isinstance(sink, Store) and sink.shift]
    scattered = any(chooser.strides[run.axis] for chooser in choosers for run in runs[-1:])

    backend = recorder.backend
    kernel = recorder.kernel(backend.map_template, 1 if scattered else width_for(backend.vector_width, body))
    if status is not None:
        kernel.skip_unless_clear(status)
    backend.launch_map(recorder, kernel, body, runs)


def copy(recorder: Recorder, source: View, target: View, leader: View | None = None) -> None:
    """It widens a narrow weight for a target of floats."""
    elementwise(recorder, Body((Store(Load(target.dtype, source), target),)), target.shape, leader=leader)


def in_float32(recorder: Recorder, x: View) -> View:
    """The readers of `x` share the copy."""
    if x.storage.stored_dtype == FLOAT32:
        return x
    if (key := ("float32", x)) not in recorder.copies:
        source = x.without_repeats()
        copy(recorder, source, wide := View.fresh(source.shape, FLOAT32, source.order, x.invariant))
        recorder.copies[key] = wide.broadcast(x.shape)
    return recorder.copies[key]


def clear(recorder: Recorder, target: View) -> None:
    elementwise(recorder, Body((Store(Scalar(target.dtype, target.dtype.type(0)), target),)), target.shape)


def pad(recorder: Recorder, result: View, x: View, fill: View | None = None, *, pads: Padding) -> None:
    if fill:
        copy(recorder, fill.broadcast(result.shape), result)
    else:
        clear(recorder, result)
    inside = [counted_range(before, extent) for extent, (before, _) in zip(x.shape, pads, strict=True)]
    copy(recorder, x, result.take(inside))


def concat(recorder: Recorder, result: View, *parts: View, axis: int) -> None:
    start = 0
    for part in parts:
        place = result.take_along(axis, counted_range(start, part.shape[axis]))
        if not part.is_same(place):  # the kernel that made it may have written it there
            copy(recorder, part, place)
        start += part.shape[axis]


def append(recorder: Recorder, result: View, _: View, new: View, start: View, axis: int) -> None:
    """The result is the state's own memory."""
    target = result.take(list(map(arange, new.shape)))
    shift = start.broadcast(new.shape), result.strides[axis]
    elementwise(recorder, Body((Store(load(new), target, shift=shift),)), new.shape)
