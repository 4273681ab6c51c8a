"""The register tiles that a GEMM may be computed in, and the choice among them."""

from typing import NamedTuple

from claret.cl_kernels.backend import Backend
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


def choose(backend: Backend, shape_key: str, rows: int, cols: int | None) -> CpuTile:
    """`cols` is None where no weight fixes it, so that a new length compiles nothing."""
    tiles = costs(backend)
    if (tuned := backend.tuned(shape_key)) in tiles:
        return CpuTile(*tuned)
    if cols is None:
        tile = next(tile for tile in tiles if tile.vectors == 2)
    else:
        needed = ceil_div(cols, backend.vector_width)
        cost = {0: 0.0} | {tile.vectors: tile.vectors * time for tile, time in tiles.items()}
        fitting = [tile for tile in tiles if tile.vectors <= max(needed, 1)]
        tile = min(fitting, key=lambda tile: needed // tile.vectors * cost[tile.vectors] + cost[needed % tile.vectors])
    return tile._replace(rows=1) if rows == 1 else tile  # the same panels, so that one packed copy serves both
