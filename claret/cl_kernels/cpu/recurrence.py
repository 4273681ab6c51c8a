"""A recurrence on a CPU: one launch, in which the cores share the directions, the rows or the matrix."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from claret.cl_kernels.backend import Recorder
from claret.cl_kernels.codegen.gemm import Gemm
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.common import maps
from claret.cl_kernels.common.recurrence import Loop
from claret.cl_kernels.cpu.gemm import packed_panels
from claret.geometry import INT32, ceil_div
from claret.symbolic import derive

_MAX_ROWS = 32
_COUNTER_INTS = 64  # for each work-item, as COUNTER in recurrence.cl has them
_CACHED_FLOATS = 100_000  # of a matrix that stays in a core's second cache
_MEETING = 20_000  # what a team's wait for each other costs, in multiply-adds


def launch(recorder: Recorder, results: Mapping[int, View], operands: Sequence[View], attrs: Mapping[str, Any]) -> None:
    loop = Loop(recorder, results, operands, attrs)
    kernel = recorder.kernel("cpu/recurrence.cl")
    # A cell is a long chain of steps that wait for each other, so two narrow vectors go through it side by side.
    cell_width = 16 if kernel.width == 8 and loop.size > 8 else kernel.width
    needed = ceil_div(loop.size, cell_width) * cell_width // kernel.width
    vectors = min(needed, 3 if cell_width == kernel.width and -needed % 3 < -needed % 4 else 4)
    panels = ceil_div(needed, vectors)
    packed = [packed_panels(recorder, Gemm(x, x, batch_rank=2), vectors * kernel.width) for x in loop.matrices()]
    with kernel.at_width(cell_width):
        loop.define(kernel, packed)
    kernel.define(TILE_W=kernel.width, CELL_W=cell_width)
    sums_in_registers = 24 if kernel.width == 16 else 12
    kernel.define(TILE_ROWS=min(6, sums_in_registers // vectors), TILE_VECTORS=vectors, MAX_ROWS=_MAX_ROWS)

    target = recorder.target
    may_share = target.coherent_groups and loop.products > 2 * _MEETING
    largest_team = min(panels, target.compute_units) if may_share else 1
    problem = loop.rows, loop.directions, loop.products, panels, largest_team, target.compute_units
    row_block, team = (derive(_choose, at, *problem) for at in range(2))
    items = ceil_div(loop.rows, row_block) * loop.directions * team
    if largest_team > 1:
        progress = View.fresh((items * _COUNTER_INTS,), INT32)
        maps.clear(recorder, progress)
        kernel.define(PROGRESS=kernel.pointer(progress.storage, write=True))
    kernel.sizes(row_block=row_block, team=team)
    kernel.launch(items)


@functools.lru_cache(4096)
def _choose(part: int, rows: int, directions: int, products: int, panels: int, largest_team: int, cores: int) -> int:
    """The rows of a block or the members of a team, whichever `part` numbers. Every choice gives the same bits."""

    def time(choice: tuple[int, int]) -> float:
        row_block, team = choice
        floats = products * ceil_div(panels, team) / panels
        fetching = 2 if floats <= _CACHED_FLOATS else 4  # a weight takes as long as so many multiply-adds
        turns = ceil_div(ceil_div(rows, row_block) * directions * team, cores)
        return turns * (floats * (max(row_block, fetching) + fetching / 4) + (_MEETING * team if team > 1 else 0))

    fewest = ceil_div(rows, _MAX_ROWS) or 1
    row_blocks = {ceil_div(rows, blocks) or 1 for blocks in range(fewest, fewest + cores)}
    return min(((size, team) for size in sorted(row_blocks) for team in range(1, largest_team + 1)), key=time)[part]
