"""Elementwise kernels and depthwise convolution on a GPU, where neighbouring work-items take neighbouring vectors."""

from collections.abc import Sequence

from claret.cl_kernels.backend import Recorder
from claret.cl_kernels.codegen.body import Body, Store, Take
from claret.cl_kernels.codegen.builder import COLUMN, KernelBuilder, count
from claret.cl_kernels.codegen.statements import epilogue
from claret.cl_kernels.codegen.view import Run, View
from claret.cl_kernels.common import windows
from claret.cl_kernels.gpu.builder import vector_starts
from claret.geometry import Window, ceil_div
from claret.symbolic import all_divisible, largest, smallest

_GROUPS_TO_FILL_A_UNIT = 8
_MOST_STEPS = 16  # vectors for each work-item, which share its start-up
_RUN = 4  # pixels, as in depthwise.cl
_LONGEST_REACH = 11  # pixels, as many as fit in registers


def launch_map(recorder: Recorder, kernel: KernelBuilder, body: Body, runs: Sequence[Run]) -> None:
    rows = runs[:-1]
    cols = runs[-1:]
    group_size = recorder.backend.group_size
    indices = kernel.loops(row=rows, col=cols)
    kernel.define(BODY=epilogue(kernel, body, indices), HAS_ROWS=bool(rows))
    streamed = [x for x in body.views() if any(x.strides[axis] == 1 for axis, i in indices.items() if i == COLUMN)]
    shifts = [x.stride for x in body.expressions() if isinstance(x, Take)]
    shifts += [sink.shift[1] for sink in body.sinks if isinstance(sink, Store) and sink.shift]
    starts = [count(cols), *shifts, *(start for view in streamed for start in vector_starts(view, indices))]
    row_vectors = ceil_div(count(cols), kernel.width)
    vectors = count(rows) * row_vectors
    steps = vectors // (_GROUPS_TO_FILL_A_UNIT * recorder.target.compute_units * group_size)
    block = group_size * largest(1, smallest(_MOST_STEPS, steps))
    kernel.sizes(vectors=vectors, block=block, is_aligned=all_divisible(kernel.width, *starts))
    kernel.divisors(row_vectors=row_vectors)
    kernel.launch(ceil_div(vectors, block), group_size, scratch_bytes=0)


def launch_depthwise(recorder: Recorder, body: Body, x: View, weight: View, window: Window) -> None:
    reach = (_RUN - 1) * window.strides[-1] + window.spans[-1]
    if len(window.kernel) != 2 or reach > _LONGEST_REACH or x.innermost != 1:
        windows.depthwise(recorder, body, x, weight, window)
        return
    height, width = window.positions(x.shape[2:])
    kernel = windows.start_kernel(recorder, "gpu/depthwise.cl", window, x.shape, (height, width))
    kernel.define(PIXEL=windows.pixel(kernel, x, "s"), FACTOR=windows.factor(kernel, weight))
    kernel.define(FINISH=epilogue(kernel, body, windows.PLANE))
    vectors, runs = ceil_div(x.shape[1], kernel.width), ceil_div(width, _RUN)
    kernel.divisors(vectors=vectors, runs=runs, lines=height)
    kernel.launch_items(x.shape[0] * height * runs * vectors)
