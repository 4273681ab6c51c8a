"""Assigns a plan's temporary tensors to as few buffers as their lifetimes allow."""

import bisect
from collections.abc import Sequence

from claret.cl_kernels.codegen.view import Storage
from claret.symbolic import hint

# A small tensor does not take a buffer this many times its size, which a large one may need meanwhile. The lower bound
# suits training, where a layer's input would otherwise hold a wide temporary's buffer until the backward pass.
_MOST_WASTES = (8, 3)


def assign_slots(uses: Sequence[Sequence[Storage]]) -> tuple[dict[Storage, int], list[int]]:
    """A slot for each storage, and each slot's size in bytes now. `uses` has the storages that each step touches."""
    return min((_assign(uses, most_waste) for most_waste in _MOST_WASTES), key=lambda assigned: sum(assigned[1]))


def _assign(uses: Sequence[Sequence[Storage]], most_waste: int) -> tuple[dict[Storage, int], list[int]]:
    last_use = {storage: step for step, storages in enumerate(uses) for storage in storages}
    slots: dict[Storage, int] = {}
    sizes: list[int] = []
    free: list[tuple[int, int]] = []  # (size, slot), sorted
    for step, storages in enumerate(uses):
        for storage in storages:
            if storage not in slots:
                slots[storage] = _take(free, sizes, hint(storage.nbytes), most_waste)
        for storage in dict.fromkeys(storages):
            if last_use[storage] == step:
                bisect.insort_left(free, (sizes[slots[storage]], slots[storage]), key=lambda entry: entry[0])
    return slots, sizes


def _take(free: list[tuple[int, int]], sizes: list[int], needed: int, most_waste: int) -> int:
    """The tightest free slot, and among equals the last one freed, which is likeliest to be in cache."""
    at = bisect.bisect_left(free, needed, key=lambda entry: entry[0])
    if at < len(free) and free[at][0] <= most_waste * max(needed, 1024):
        return free.pop(at)[1]
    if at and free[at - 1][0] * 2 >= needed:  # growing a slot is cheaper than adding one
        slot = free.pop(at - 1)[1]
        sizes[slot] = needed
        return slot
    sizes.append(needed)
    return len(sizes) - 1
