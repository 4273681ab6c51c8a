"""The memory of temporaries. Plans run one at a time, so the nth largest slot of each is the same buffer."""

import itertools
from collections.abc import Hashable, Sequence

from claret.runtime.opencl.allocator import Allocator, Buffer

HEADROOM = 1.125  # of a buffer that has had to grow, so that a growing cache does not move it at every token
_MOST_WASTE = 2  # a buffer that no plan needs this share of is given up when a plan goes


class Scratch:
    def __init__(self, allocator: Allocator) -> None:
        self.moves = 0  # how often a buffer has been given up; a plan must then ask for its own again
        self._allocator = allocator
        self._buffers: dict[int, Buffer] = {}
        self._needs: dict[Hashable, Sequence[int]] = {}

    def reserve(self, user: Hashable, sizes: Sequence[int]) -> list[Buffer]:
        """A buffer for each slot, of at least these bytes."""
        self._needs[user] = sizes
        buffers = self._buffers
        outgrown = {
            slot: buffers[slot] for slot, size in enumerate(sizes) if slot in buffers and buffers[slot].nbytes < size
        }
        if outgrown:
            self._free(list(outgrown))
            self._allocator.trim()  # what was outgrown is of no more use
        for slot, size in enumerate(sizes):
            if slot in outgrown:
                roomy = min(self._allocator.largest_buffer, int(size * HEADROOM))
                buffers[slot] = self._allocator.allocate_in_place_of(outgrown[slot], max(size, roomy))
            elif slot not in buffers:
                buffers[slot] = self._allocator.allocate(size)
        return [buffers[slot] for slot in range(len(sizes))]

    def release(self, user: Hashable) -> None:
        self._needs.pop(user, None)
        needs = dict(enumerate(map(max, itertools.zip_longest(*self._needs.values(), fillvalue=0))))
        self._free([slot for slot, x in self._buffers.items() if x.nbytes > _MOST_WASTE * needs.get(slot, 0)])

    def _free(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self.moves += 1
            self._allocator.free(self._buffers.pop(slot))
