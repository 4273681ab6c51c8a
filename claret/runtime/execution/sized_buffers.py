"""The buffers of a plan that follow its inputs' sizes."""

from collections import defaultdict
from collections.abc import Sequence

from claret.cl_kernels.codegen.view import Storage
from claret.runtime.compiler.memory import assign_slots
from claret.runtime.execution.shared import SharedBuffers
from claret.runtime.opencl.allocator import Buffer
from claret.runtime.opencl.runtime import Runtime
from claret.symbolic import Deferred, hint, structure

_HEADROOM = 1.125  # of a buffer that has had to grow, so that a growing cache does not move it at every token


class Temporaries:
    """A tensor keeps its slot at every size, since its lifetime is the same."""

    def __init__(self, uses: Sequence[Sequence[Storage]], shared: SharedBuffers) -> None:
        self._shared = shared
        self._held = list[Buffer]()
        self._buffers: dict[Storage, Buffer] = {}
        self.slots, sizes = assign_slots(uses)
        self._needs: list[dict[object, int]] = [{} for _ in sizes]
        for storage, slot in self.slots.items():
            self._needs[slot][structure(storage.nbytes)] = storage.nbytes

    def current_buffers(self) -> dict[Storage, Buffer]:
        """The buffers for this run's sizes. It is the same object as the last time, unless one has changed."""
        sizes = [max(map(hint, needs.values())) for needs in self._needs]
        if self._held:
            pairs = list(zip(sizes, (buffer.nbytes for buffer in self._held), strict=True))
            if all(size <= room for size, room in pairs):
                return self._buffers
            most = self._shared.allocator.largest_buffer
            sizes = [room if size <= room else max(size, min(most, int(size * _HEADROOM))) for size, room in pairs]
            self.release()
            self._shared.allocator.trim()  # what was outgrown is of no more use
        taken = list[Buffer]()
        try:
            held = self._shared.workspace(sizes, taken)
        except BaseException:
            self._shared.release(taken)
            raise
        self._buffers = {storage: held[slot] for storage, slot in self.slots.items()}
        self._held = held
        return self._buffers

    def release(self) -> None:
        self._shared.release(self._held)


class SizeTables:
    """Kernels' tables and other functions of sizes. Equal ones, as in the layers of a transformer, share a buffer."""

    def __init__(self, storages: Sequence[Storage], runtime: Runtime) -> None:
        self._runtime = runtime
        self._buffers = dict[Deferred, Buffer]()
        self._users: dict[Deferred, list[Storage]] = defaultdict(list)
        for storage in storages:
            assert storage.deferred
            self._users[storage.deferred].append(storage)

    def current_buffers(self) -> dict[Storage, Buffer]:
        allocator = self._runtime.allocator
        for table, users in self._users.items():
            old = self._buffers.get(table)
            nbytes = hint(users[0].nbytes)
            if old is None or old.nbytes < nbytes:
                self._buffers[table] = allocator.allocate(int(nbytes * _HEADROOM) if old else nbytes)
                if old:
                    allocator.free(old)
        return {storage: self._buffers[table] for table, users in self._users.items() for storage in users}

    def upload(self) -> None:
        for table, buffer in self._buffers.items():
            self._runtime.write(buffer, table())

    def release(self) -> None:
        while self._buffers:
            self._runtime.allocator.free(self._buffers.popitem()[1])
