"""The tiles that a product may be computed in: the default for each device, and the choices that the tuner tries."""

from typing import NamedTuple

from claret.cl_kernels.codegen.launch import Target, Tile
from claret.geometry import ceil_div


class CpuTile(NamedTuple):
    """What one work-item holds in registers."""

    rows: int
    vectors: int


class GpuTile(NamedTuple):
    """A work-group of `down` x `across` work-items, each with `item_rows` x `item_cols` sums, in multiples of 4."""

    down: int
    across: int
    item_rows: int
    item_cols: int
    depth: int  # the steps that local memory holds

    @property
    def rows(self) -> int:
        return self.down * self.item_rows

    @property
    def cols(self) -> int:
        return self.across * self.item_cols

    @property
    def local_bytes(self) -> int:
        return 4 * self.depth * (self.rows + self.cols + 8)


# Each with its relative time for one vector of the result. Sixteen lanes imply 32 registers, and fewer imply 16.
_WIDE_TILES = {CpuTile(6, 4): 1.0, CpuTile(8, 3): 1.02, CpuTile(8, 2): 1.15, CpuTile(8, 1): 1.9}
_NARROW_TILES = {CpuTile(6, 2): 1.0, CpuTile(4, 3): 1.05, CpuTile(8, 1): 1.4}

# Chosen from each design's registers and local memory, not measured: `claret tune` measures.
_GENERAL, _SMALL, _TALL = GpuTile(16, 16, 4, 4, 16), GpuTile(8, 8, 4, 4, 8), GpuTile(8, 16, 8, 4, 16)
_BY_VENDOR = {
    "nvidia": _TALL,
    "advanced micro devices": _GENERAL,
    "intel": GpuTile(8, 16, 4, 4, 16),
    "mali": _SMALL,
    "adreno": _SMALL,
    "qualcomm": _SMALL,
}
_ONE_ROW = GpuTile(1, 32, 4, 4, 8)
_GPU_CHOICES = (_GENERAL, _TALL, _BY_VENDOR["intel"], _SMALL, GpuTile(16, 16, 8, 4, 16), GpuTile(16, 16, 8, 8, 8))


def choices(target: Target) -> list[Tile]:
    if target.family == "cpu":
        return list(_cpu_tiles(target))
    return list(dict.fromkeys(_fitted(tile, target) for tile in _GPU_CHOICES))


def cpu_tile(target: Target, shape_key: str, rows: int, cols: int | None) -> CpuTile:
    """`cols` is None where no weight fixes it, so that a new length compiles nothing."""
    tiles = _cpu_tiles(target)
    if (tuned := target.tuned(shape_key)) in tiles:
        return CpuTile(*tuned)
    if cols is None:
        tile = next(tile for tile in tiles if tile.vectors == 2)
    else:
        needed = ceil_div(cols, target.vector_width)
        cost = {0: 0.0} | {tile.vectors: tile.vectors * time for tile, time in tiles.items()}
        fitting = [tile for tile in tiles if tile.vectors <= max(needed, 1)]
        tile = min(fitting, key=lambda tile: needed // tile.vectors * cost[tile.vectors] + cost[needed % tile.vectors])
    return tile._replace(rows=1) if rows == 1 else tile  # the same panels, so that one packed copy serves both


def gpu_tile(target: Target, shape_key: str, rows: int, cols: int | None) -> GpuTile:
    if (tuned := target.tuned(shape_key)) and tuned in choices(target):
        return GpuTile(*tuned)
    if rows == 1:
        return _fitted(_ONE_ROW, target)
    tile = next((tile for name, tile in _BY_VENDOR.items() if name in target.vendor.lower()), _GENERAL)
    while cols is not None and tile.across > 4 and tile.cols >= 2 * cols:  # work-items past the last column would idle
        tile = tile._replace(down=tile.down * 2, across=tile.across // 2)
    return _fitted(tile, target)


def _cpu_tiles(target: Target) -> dict[CpuTile, float]:
    return _WIDE_TILES if target.vector_width == 16 else _NARROW_TILES


def _fitted(tile: GpuTile, target: Target) -> GpuTile:
    def halved() -> GpuTile:
        return (
            tile._replace(down=tile.down // 2) if tile.down >= tile.across else tile._replace(across=tile.across // 2)
        )

    while tile.down * tile.across > target.group_size:
        tile = halved()
    while tile.local_bytes > target.local_memory and (tile.depth > 4 or tile.down * tile.across > 1):
        tile = tile._replace(depth=tile.depth // 2) if tile.depth > 4 else halved()
    return tile
