"""The register tiles that a GEMM may be computed in, and the choice among them."""

from typing import NamedTuple

from claret.cl_kernels.backend import Backend
from claret.cl_kernels.codegen.gemm import Gemm
from claret.geometry import ceil_div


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
    tiles, tuned = costs(backend), backend.tuned(work.shape_key(backend.name))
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
    tiles, needed = costs(backend), ceil_div(cols, backend.vector_width)
    cost = {0: 0.0} | {tile.vectors: tile.vectors * time for tile, time in tiles.items()}
    fitting = [tile for tile in tiles if tile.vectors <= max(needed, 1)]
    return min(fitting, key=lambda tile: needed // tile.vectors * cost[tile.vectors] + cost[needed % tile.vectors])
