"""Device buffers that the plans of one session share, so that a new input shape costs little memory."""

import bisect
from collections import Counter
from collections.abc import Hashable, Iterable

from claret.geometry import Array
from claret.runtime.opencl.allocator import Allocator, Buffer


class SharedBuffers:
    """Counts each buffer's users, and returns it to the pool with the last."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._users: Counter[Buffer] = Counter()
        self._by_key: dict[Hashable, Buffer] = {}
        self._keys: dict[Buffer, Hashable] = {}

    def keyed(self, key: Hashable, nbytes: int, held: list[Buffer], contents: Array | None = None) -> Buffer:
        """One buffer for everyone whose contents have this key: constants, and packed or derived weights."""
        fresh = key not in self._by_key
        if fresh:
            self._by_key[key] = self._allocator.allocate(nbytes)
            self._keys[self._by_key[key]] = key
        buffer = self._hold(self._by_key[key], held)
        if fresh and contents is not None:
            with self._allocator.mapped(buffer, contents.dtype, contents.size, write=True) as mapping:
                mapping[:] = contents
        return buffer

    def workspace(self, sizes: list[int], held: list[Buffer]) -> list[Buffer]:
        """Distinct buffers for temporaries. Plans run one at a time, so they can all use the same ones."""
        spare = sorted((buffer for buffer in self._users if buffer not in self._keys), key=lambda b: b.nbytes)
        chosen: dict[int, Buffer] = {}
        for slot in sorted(range(len(sizes)), key=lambda slot: -sizes[slot]):
            at = bisect.bisect_left(spare, sizes[slot], key=lambda buffer: buffer.nbytes)
            chosen[slot] = self._hold(spare.pop(at) if at < len(spare) else self._allocator.allocate(sizes[slot]), held)
        return [chosen[slot] for slot in range(len(sizes))]

    def release(self, held: Iterable[Buffer]) -> None:
        for buffer in held:
            self._users[buffer] -= 1
            if not self._users[buffer]:
                del self._users[buffer]
                if buffer in self._keys:
                    del self._by_key[self._keys.pop(buffer)]
                self._allocator.free(buffer)

    def _hold(self, buffer: Buffer, held: list[Buffer]) -> Buffer:
        self._users[buffer] += 1
        held.append(buffer)
        return buffer
