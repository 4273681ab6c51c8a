"""The tiles that a GEMM may be computed in, and a cost model that picks one, with its split-K."""

from typing import NamedTuple

from claret.cl_kernels.backend import Backend, Tile
from claret.cl_kernels.codegen.gemm import Gemm
from claret.cl_kernels.gpu.intrinsics import MatrixUnit
from claret.cl_kernels.target import Target
from claret.geometry import ceil_div
from claret.symbolic import cheapest, is_symbolic, largest, steering_hint


class GpuTile(NamedTuple):
    """`down` x `across` work-items, or on matrix units sub-groups, each with `item_rows` x `item_cols` sums."""

    down: int
    across: int
    item_rows: int
    item_cols: int
    k: int  # the steps of K in one round

    @property
    def rows(self) -> int:
        return self.down * self.item_rows

    @property
    def cols(self) -> int:
        return self.across * self.item_cols

    def group_size(self, unit: MatrixUnit | None) -> int:
        return self.down * self.across * (unit.lanes if unit else 1)

    def local_bytes(self, unit: MatrixUnit | None) -> int:
        """The tile's local memory, for the layouts that need most."""
        if not unit:
            return 8 * self.k * (self.rows + self.cols + 8)
        size = unit.element_bytes
        return 2 * sum(max(side * (self.k * size + 16), self.k * (side + 16) * size) for side in (self.rows, self.cols))


# These follow from each design's registers and local memory. None has been timed on a GPU; `claret tune` does that.
_SMALL = [GpuTile(16, 16, 4, 4, 16), GpuTile(32, 8, 4, 4, 16), GpuTile(8, 8, 4, 4, 16)]
_MEDIUM = [GpuTile(16, 16, 8, 4, 16), *_SMALL]
_LARGE = [GpuTile(16, 16, 8, 8, 16), GpuTile(16, 8, 8, 8, 8), *_SMALL]
_BY_VENDOR = {"nvidia": _LARGE, "advanced micro": _LARGE, "amd": _LARGE, "mali": _SMALL, "adreno": _SMALL}
# On matrix units, by maker and lanes. The smallest comes last.
_ON_UNITS = {
    ("NVIDIA", 32): [(2, 4, 64, 32), (2, 2, 64, 32), (2, 2, 32, 32)],
    ("AMD", 32): [(4, 2, 64, 64), (2, 4, 64, 32), (2, 4, 32, 32), (2, 2, 32, 32)],
    ("AMD", 64): [(2, 2, 64, 64), (2, 2, 64, 32), (2, 2, 32, 32)],
    ("INTEL", 8): [(8, 4, 32, 32), (4, 8, 32, 16), (4, 4, 32, 16), (4, 4, 16, 16)],
    ("INTEL", 16): [(8, 2, 32, 64), (4, 4, 32, 32), (4, 2, 32, 32), (4, 2, 16, 32)],
}
_LEAN = (2, 2, 64, 64)  # a warp of 32 lanes has the registers for it only if no operand needs converting
_BYTES_OF_K = 64  # in a round on matrix units

# The cost model counts cycles of a unit with 128 lanes.
_LANES = 128
_MATRIX_GAIN = 8
_SIDE_AT_HALF_SPEED = 32  # a tile's loads weigh as much as its arithmetic at this side
_ROUND_CYCLES = 600  # a round lasts at least one trip to memory
_GROUPS_AT_ONCE = 2
_EPILOGUE_ROUNDS = 2
_LAUNCH_CYCLES = 6000
_FLOATS_A_CYCLE = 4
_GROUPS_TO_FILL_A_UNIT = 4
_SHORTEST_PART = 64  # of K
_USUAL_SIZES = (8, 256, 128, 128)  # batches, rows, K and columns, where they vary
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)


def choices(backend: Backend, unit: MatrixUnit | None = None, lean: bool = False) -> list[GpuTile]:
    """The tiles to choose from. With `lean`, both operands load as vectors, and have the matrix unit's type."""
    if not unit:
        tiles = next((x for name, x in _BY_VENDOR.items() if name in backend.target.vendor.lower()), _MEDIUM)
    else:
        shapes = _ON_UNITS[unit.vendor, unit.lanes]
        if lean and unit.lanes == 32:
            shapes = [_LEAN, *shapes]
        tiles = [GpuTile(*shape, _BYTES_OF_K // unit.element_bytes) for shape in shapes]
    return list(dict.fromkeys(_fit(tile, backend, unit) for tile in tiles))


def choose(backend: Backend, work: Gemm, tiles: list[GpuTile], unit: MatrixUnit | None) -> tuple[GpuTile, int]:
    """A tile, and the parts to split K into."""
    tuned: Tile | None = backend.tuned(work.shape_key(backend.name))
    allowed = tuple(tile for tile in tiles if tile == tuned) or tuple(tiles)
    kind = (bool(unit), work.integer)
    sizes = (work.batches, work.rows, work.k, work.cols)
    if is_symbolic(sizes):  # another tile would be another kernel, so this one must also serve larger sizes
        pairs = zip(sizes, _USUAL_SIZES, strict=True)
        usual = (steering_hint(largest(x, least)) if is_symbolic(x) else x for x, least in pairs)
        costs = _cycles(backend.target, allowed, *kind, *usual)
        allowed = (min(costs, key=costs.__getitem__)[0],)
    return cheapest(_cycles, backend.target, allowed, *kind, *sizes)


def _cycles(
    target: Target,
    tiles: tuple[GpuTile, ...],
    on_units: bool,
    integer: bool,
    batches: int,
    rows: int,
    k: int,
    cols: int,
) -> dict[tuple[GpuTile, int], float]:
    results = batches * rows * cols
    cycles = {}
    most = 1 if integer else max(1, target.most_floats // results)
    units = _cores(target)
    for tile in tiles:
        count = batches * ceil_div(rows, tile.rows) * ceil_div(cols, tile.cols)
        with_loads = tile.rows * tile.cols + _SIDE_AT_HALF_SPEED * (tile.rows + tile.cols) / 2 * (4 if on_units else 1)
        limit = max(1, min(most, k // _SHORTEST_PART)) if count < _GROUPS_TO_FILL_A_UNIT * units else 1
        for split_k in (split_k for split_k in _SPLITS if split_k <= limit):
            turns = ceil_div(count * split_k, max(1, round(units)))
            busy = turns * with_loads * tile.k / (_LANES * (_MATRIX_GAIN if on_units else 1))
            waiting = ceil_div(turns, _GROUPS_AT_ONCE) * _ROUND_CYCLES
            finishing = _LAUNCH_CYCLES + 2 * split_k * results / (_FLOATS_A_CYCLE * units) if split_k > 1 else 0
            rounds = ceil_div(k, split_k * tile.k) + _EPILOGUE_ROUNDS
            cycles[tile, split_k] = _LAUNCH_CYCLES + rounds * max(busy, waiting) + finishing
    return cycles


def _cores(target: Target) -> float:
    """Intel reports its vector engines. A core has 16 of them, or 8 where they are twice as wide."""
    if "intel" not in target.vendor.lower():
        return target.compute_units
    return target.compute_units / (8 if target.subgroup_size == 16 else 16)


def _fit(tile: GpuTile, backend: Backend, unit: MatrixUnit | None) -> GpuTile:
    def halve() -> GpuTile:
        taller = tile.down >= tile.across
        return tile._replace(down=tile.down // 2) if taller else tile._replace(across=tile.across // 2)

    least_k = 32 // unit.element_bytes if unit else 4
    while tile.group_size(unit) > backend.group_size and tile.down * tile.across > 1:
        tile = halve()
    while tile.local_bytes(unit) > backend.target.local_memory and (tile.k > least_k or tile.down * tile.across > 1):
        tile = tile._replace(k=tile.k // 2) if tile.k > least_k else halve()
    return tile
