"""A recurrence on a GPU, in launches that are short enough for a display's watchdog."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from claret.cl_kernels.backend import Backend, Recorder
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.common import maps
from claret.cl_kernels.common.recurrence import Loop
from claret.cl_kernels.gpu.builder import WIDTH, bits_for
from claret.geometry import FLOAT32, ceil_div
from claret.symbolic import derive

MOST_PRODUCTS = 2**29  # for each compute unit in one launch: a tenth of a second on a slow one
_LEAST_STEP = 2**15  # products; the barriers and the cell of a smaller step take as long
_MOST_SLICES = 16


def launch(recorder: Recorder, results: Mapping[int, View], operands: Sequence[View], attrs: Mapping[str, Any]) -> None:
    loop = Loop(recorder, results, operands, attrs)
    packed = [_padded_copy(recorder, matrix) for matrix in loop.matrices()]
    largest = _largest_group(recorder.backend, max(loop.gates))
    columns = min(largest, 2 ** bits_for(ceil_div(loop.size, WIDTH)))
    groups = loop.rows * loop.directions
    problem = loop.steps, groups, max(loop.products, _LEAST_STEP), recorder.target.compute_units
    in_time, in_groups = (int(derive(_launch_count, at, *problem)) for at in range(2))
    steps = ceil_div(loop.steps, in_time)
    block = ceil_div(groups, in_groups)
    for stretch, part in itertools.product(range(in_time), range(in_groups)):
        kernel = recorder.kernel("gpu/recurrence.cl")
        loop.define(kernel, packed)
        kernel.define(COLUMNS=columns)
        kernel.sizes(first_step=stretch * steps, end_step=(stretch + 1) * steps, first_group=part * block)
        kernel.launch(block, min(largest, columns * _MOST_SLICES))


def _launch_count(part: int, steps: int, groups: int, products: int, units: int) -> int:
    """Along the steps or along the groups, whichever `part` numbers. Powers of 4 keep the number of plans small."""
    turns = ceil_div(groups, units)
    in_all: int = 4 ** ceil_div(bits_for(ceil_div(steps * turns * products, MOST_PRODUCTS)), 2)
    in_groups: int = 4 ** ceil_div(bits_for(ceil_div(turns * products, MOST_PRODUCTS)), 2)
    return (in_all // in_groups, in_groups)[part]


def _largest_group(backend: Backend, gates: int) -> int:
    fitting = backend.target.local_memory // (gates * WIDTH * FLOAT32.itemsize)
    return min(backend.group_size, 1 << max(1, fitting).bit_length() - 1)


def _padded_copy(recorder: Recorder, matrix: View) -> View:
    """The rows start at whole vectors. The lanes past a row's end are never stored."""
    *outer, cols = matrix.shape
    padded = View.fresh((*outer, ceil_div(cols, WIDTH) * WIDTH), FLOAT32, invariant=matrix.invariant)
    maps.copy(recorder, matrix, padded.take_along(3, range(cols)))
    return padded
