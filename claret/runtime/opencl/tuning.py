"""The tiles that `claret tune` found best, by device, driver and shape."""

import json
from collections.abc import Mapping

from claret.runtime.opencl import cache
from claret.runtime.opencl.devices import Device

Tile = tuple[int, ...]


def stored_tiles(device: Device) -> dict[str, Tile]:
    """Each tuning run has a file of its own, so that two at once lose nothing. The newest wins."""
    tiles: dict[str, Tile] = {}
    for name in cache.entries(f"tuning/{device.identity}"):
        tiles |= {key: tuple(tile) for key, tile in json.loads(cache.read(name) or "{}").items()}
    return tiles


def store_tiles(device: Device, tiles: Mapping[str, Tile]) -> bool:
    return cache.write(f"tuning/{device.identity}/{cache.key_of(sorted(tiles))}", json.dumps(tiles).encode())
