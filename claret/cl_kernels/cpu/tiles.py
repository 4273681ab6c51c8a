"""The register tiles that a GEMM may be computed in, and the blocks of them that a work-item takes."""

import functools
from typing import NamedTuple

from claret.cl_kernels.backend import Backend
from claret.cl_kernels.codegen.gemm import Gemm
from claret.geometry import ceil_div

MAX_ROWS = 288  # in a block


class CpuTile(NamedTuple):
    """What one work-item holds in registers."""

    rows: int
    vectors: int


# Each with its relative time for one vector of the result. Sixteen lanes imply 32 registers, and fewer imply 16.
_WIDE_TILES = {CpuTile(6, 4): 1.0, CpuTile(8, 3): 1.02, CpuTile(8, 2): 1.15, CpuTile(8, 1): 1.9}
_NARROW_TILES = {CpuTile(6, 2): 1.0, CpuTile(4, 3): 1.05, CpuTile(8, 1): 1.4}


def costs(backend: Backend) -> dict[CpuTile, float]:
    return _WIDE_TILES if backend.vector_width == 16 else _NARROW_TILES


def choose(backend: Backend, work: Gemm) -> CpuTile:
    tiles = costs(backend)
    tuned = backend.tuned(work.shape_key(backend.name))
    if work.panels:
        tile = next(tile for tile in tiles if tile.vectors * backend.vector_width == work.panels.shape[-1])
    elif tuned in tiles:
        return CpuTile(*tuned)
    elif work.fixed_cols:
        tile = for_columns(backend, work.cols)
    else:  # so that a new length compiles nothing
        tile = next(tile for tile in tiles if tile.vectors == 2)
    if work.dot and backend.vector_width == 8:  # an instruction in several steps needs spare registers
        tile = tile._replace(rows=tile.rows - 1)
    return tile._replace(rows=1) if work.rows == 1 else tile  # the same panels, so that one packed copy serves both


def for_columns(backend: Backend, cols: int) -> CpuTile:
    tiles = costs(backend)
    needed = ceil_div(cols, backend.vector_width)
    cost = {0: 0.0} | {tile.vectors: tile.vectors * time for tile, time in tiles.items()}
    fitting = [tile for tile in tiles if tile.vectors <= max(needed, 1)]
    return min(fitting, key=lambda tile: needed // tile.vectors * cost[tile.vectors] + cost[needed % tile.vectors])


@functools.lru_cache(4096)
def panel_block_for(rows: int, tile_rows: int, panels: int, most: int, others: int, cores: int) -> int:
    """More panels share each tile's rows, but leave fewer work-items to spread over the cores."""

    def time(size: int) -> float:
        items = others * ceil_div(panels, size)
        row_block = row_block_for(rows, tile_rows, items, cores)
        turns = ceil_div(items * ceil_div(rows, row_block), cores)
        return (turns + 0.25) * (row_block + tile_rows) * (size + 0.15)

    return min(range(1, min(most, panels) + 1), key=time, default=1)


def row_block_for(rows: int, tile_rows: int, others: int, cores: int) -> int:
    """The block of rows that lets the busiest core finish first. Each block also pays for one pass over its panel."""
    count = ceil_div(rows, tile_rows)
    fewest = ceil_div(count, MAX_ROWS // tile_rows)
    choices = [ceil_div(count, blocks) for blocks in range(fewest, fewest + cores)]
    return tile_rows * min(choices, key=lambda size: ceil_div(others * ceil_div(count, size), cores) * (size + 1))
