"""The tiles that a GEMM may be computed in: the default for each vendor, and the choices that the tuner tries."""

from typing import NamedTuple

from claret.cl_kernels.backend import Backend, Tile


class GpuTile(NamedTuple):
    """A work-group of `down` x `across` work-items, each with `item_rows` x `item_cols` sums, in multiples of 4."""

    down: int
    across: int
    item_rows: int
    item_cols: int
    k: int  # the steps of K that local memory holds

    @property
    def rows(self) -> int:
        return self.down * self.item_rows

    @property
    def cols(self) -> int:
        return self.across * self.item_cols

    @property
    def local_bytes(self) -> int:
        return 4 * self.k * (self.rows + self.cols + 8)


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
_GEMV = GpuTile(1, 32, 4, 4, 8)
_CHOICES = (_GENERAL, _TALL, _BY_VENDOR["intel"], _SMALL, GpuTile(16, 16, 8, 4, 16), GpuTile(16, 16, 8, 8, 8))


def choices(backend: Backend) -> list[Tile]:
    return list(dict.fromkeys(_fitted(tile, backend) for tile in _CHOICES))


def choose(backend: Backend, shape_key: str, rows: int, cols: int | None) -> GpuTile:
    if (tuned := backend.tuned(shape_key)) and tuned in choices(backend):
        return GpuTile(*tuned)
    if rows == 1:
        return _fitted(_GEMV, backend)
    tile = next((tile for name, tile in _BY_VENDOR.items() if name in backend.target.vendor.lower()), _GENERAL)
    while cols is not None and tile.across > 4 and tile.cols >= 2 * cols:  # work-items past the last column would idle
        tile = tile._replace(down=tile.down * 2, across=tile.across // 2)
    return _fitted(tile, backend)


def _fitted(tile: GpuTile, backend: Backend) -> GpuTile:
    def halved() -> GpuTile:
        return (
            tile._replace(down=tile.down // 2) if tile.down >= tile.across else tile._replace(across=tile.across // 2)
        )

    while tile.down * tile.across > backend.group_size:
        tile = halved()
    while tile.local_bytes > backend.target.local_memory and (tile.k > 4 or tile.down * tile.across > 1):
        tile = tile._replace(k=tile.k // 2) if tile.k > 4 else halved()
    return tile
