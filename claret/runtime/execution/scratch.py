"""The memory of temporaries. Plans run one at a time, so the nth largest slot of each is the same buffer."""

import itertools
from collections.abc import Hashable, Sequence

from claret.runtime.opencl.allocator import Allocator, Buffer

_CHEAP_HEADROOM = 8 << 20  # bytes
_MOST_WASTE = 2  # a buffer that no plan needs this share of is given up when a plan goes


def with_headroom(nbytes: int) -> int:
    """For a buffer that has had to grow. Each move costs fresh pages, so a small one doubles."""
    return nbytes + max(nbytes // 8, min(nbytes * 7 // 8, _CHEAP_HEADROOM))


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
        outgrown = [slot for slot, size in enumerate(sizes) if slot in buffers and buffers[slot].nbytes < size]
        if outgrown:
            self._free(outgrown)
            self._allocator.trim()  # what was outgrown is of no more use
        for slot, size in enumerate(sizes):
            if slot not in buffers:
                roomy = min(self._allocator.largest_buffer, with_headroom(size)) if slot in outgrown else size
                buffers[slot] = self._allocator.allocate(max(size, roomy))
        return [buffers[slot] for slot in range(len(sizes))]

    def release(self, user: Hashable) -> None:
        self._needs.pop(user, None)
        needs = dict(enumerate(map(max, itertools.zip_longest(*self._needs.values(), fillvalue=0))))
        self._free([slot for slot, x in self._buffers.items() if x.nbytes > _MOST_WASTE * needs.get(slot, 0)])

    def _free(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self.moves += 1
            self._allocator.free(self._buffers.pop(slot))
