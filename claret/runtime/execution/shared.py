"""Device buffers that have several users.

The plans of a session share their temporaries, so that a new input shape costs little memory. Weights, and whatever
is made from them, have keys that stand for their contents, and all sessions on a device share those.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import replace

from claret.geometry import Array
from claret.runtime.execution.scratch import Scratch
from claret.runtime.model.mapping import file_behind
from claret.runtime.opencl.allocator import Allocator, Buffer, MemoryUse


class _Keyed:
    """One device's keyed buffers. References are weak, so a session that is dropped unclosed gives its share up."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.buffers: weakref.WeakValueDictionary[Hashable, Buffer] = weakref.WeakValueDictionary()
        self.holders: weakref.WeakKeyDictionary[Buffer, weakref.WeakSet[SharedBuffers]] = weakref.WeakKeyDictionary()


_by_context: dict[Hashable, _Keyed] = {}


class SharedBuffers:
    """Counts each buffer's users, and returns it to the pool with the last."""

    def __init__(self, allocator: Allocator, context: Hashable) -> None:
        self.allocator = allocator
        self.scratch = Scratch(allocator)
        self._keyed = _by_context.setdefault(context, _Keyed())
        self._users: Counter[Buffer] = Counter()
        self._keys: dict[Buffer, Hashable] = {}

    @property
    def use(self) -> MemoryUse:
        with self._keyed.lock:
            shared = sum(buffer.nbytes for buffer in self._keys if len(self._keyed.holders[buffer]) > 1)
        return replace(self.allocator.use, shared=shared)

    def filling(self) -> AbstractContextManager[object]:
        """Other sessions see a keyed buffer only once it has its contents."""
        return self._keyed.lock

    def keyed_buffer(
        self, key: Hashable, nbytes: int, held: list[Buffer], fill: Callable[[Buffer], None] | None = None,
        same_as: Array | None = None,
    ) -> Buffer:  # fmt: skip
        """Call it inside `filling`. `same_as` is an array that has the contents already, and never changes."""
        if (file := file_behind(same_as)) is not None and self.allocator.shares_memory(nbytes):
            key = (key, file.identity)  # the buffer may be the file itself, which other files' sessions do not watch
        if (buffer := self._keyed.buffers.get(key)) is None:
            buffer = (None if same_as is None else self.allocator.borrow(same_as)) or self._new_buffer(nbytes, fill)
            self._keyed.buffers[key], self._keyed.holders[buffer] = buffer, weakref.WeakSet()
        elif buffer not in self._keys:
            self.allocator.adopt(buffer)
        self._keyed.holders[buffer].add(self)
        self._keys[buffer] = key
        return self.hold(buffer, held)

    def hold(self, buffer: Buffer, held: list[Buffer]) -> Buffer:
        self._users[buffer] += 1
        held.append(buffer)
        return buffer

    def release(self, held: list[Buffer]) -> None:
        """Empties the list."""
        with self._keyed.lock:
            while held:
                self._users[buffer := held.pop()] -= 1
                if not self._users[buffer]:
                    del self._users[buffer]
                    self._give_up(buffer)

    def close(self) -> None:
        self.release(list(self._users.elements()))

    def _new_buffer(self, nbytes: int, fill: Callable[[Buffer], None] | None) -> Buffer:
        return self.allocator.allocate_filled(nbytes, fill) if fill else self.allocator.allocate(nbytes)

    def _give_up(self, buffer: Buffer) -> None:
        if buffer in self._keys:
            key = self._keys.pop(buffer)
            holders = self._keyed.holders[buffer]
            holders.discard(self)
            if holders:
                self.allocator.disown(buffer)
                return
            del self._keyed.buffers[key], self._keyed.holders[buffer]
        self.allocator.free(buffer)
