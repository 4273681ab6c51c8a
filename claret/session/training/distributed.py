"""The ranks of a data-parallel job.

Every exchange starts with a small one in which a rank can say that it has failed or is leaving, so that the others
raise instead of waiting for it.
"""

import atexit
import functools
import json
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import TracebackType
from typing import Any

import numpy as np

from claret.errors import ClaretError, InputError
from claret.geometry import Array

BUCKET_BYTES = 4 << 20

_SECONDS_TO_REPORT = 1  # on an abort, mpiexec drops the output that it has not yet passed on
_FINE, _FAILED, _LEAVING = range(3)
_groups: list["ProcessGroup"] = []


class RankFailedError(ClaretError):
    """Another rank of the job has failed or ended."""


class ProcessGroup:
    def __init__(self, comm: Any) -> None:
        if not all(hasattr(comm, name) for name in ("Dup", "Iallgather", "Split_type")):
            raise InputError(f"comm must be an mpi4py communicator, such as MPI.COMM_WORLD, but is {comm!r}")
        from mpi4py import MPI

        self._mpi = MPI
        self._comm = comm.Dup()
        self.rank = int(comm.rank)
        self.size = int(comm.size)
        machine = comm.Split_type(MPI.COMM_TYPE_SHARED)
        self.local_rank = int(machine.rank)
        machine.Free()
        self._farewell: tuple[Any, ...] = ()
        self._broken = ""
        self._depth = 0
        _groups.append(self)
        _guard_the_process()

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on any rank, it fails on all."""
        self._depth += 1
        try:
            yield
            if self._depth == 1:
                self._check()
        except RankFailedError:
            raise
        except Exception:
            if self._depth == 1 and not self._broken:
                self._statuses(_FAILED)
            raise
        finally:
            self._depth -= 1

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value, which travels as JSON."""
        text = np.frombuffer(json.dumps(value).encode() if self.rank == 0 else b"", np.uint8).copy()
        size = int(self.total([text.size])[0])
        self._comm.Bcast(text := np.resize(text, size))
        return json.loads(text.tobytes())

    def broadcast_arrays(self, arrays: Mapping[str, Array]) -> None:
        shapes = {name: list(x.shape) for name, x in arrays.items()}
        if self.broadcast(shapes) != shapes:
            raise InputError(f"rank {self.rank} has a model with other weights than rank 0's")
        self._check()
        for array in arrays.values():
            self._comm.Bcast(array.reshape(-1))

    def total(self, values: Any) -> Array:
        self._check()
        self._comm.Allreduce(self._mpi.IN_PLACE, sums := np.array(values, np.float64))
        return sums

    def gather(self, count: int) -> list[int]:
        """Each rank's."""
        return [int(x) for x in self.total(count * (np.arange(self.size) == self.rank))]

    def gather_objects(self, own: Any) -> list[Any]:
        """Each rank's. A sum comes first, since only that notices a rank that has failed."""
        self.total([0])
        return list(self._comm.allgather(own))

    def weighted_sums(self, arrays: Mapping[str, Array], factor: float) -> dict[str, Array]:
        """Small tensors travel together, and each bucket is on its way while the next is filled."""
        self._check()
        sums = dict[str, Array]()
        requests = []
        for names in _buckets(arrays):
            flat = np.concatenate([arrays[name].ravel() for name in names])
            flat *= factor
            requests.append(self._comm.Iallreduce(self._mpi.IN_PLACE, flat))
            pieces = np.split(flat, np.cumsum([arrays[name].size for name in names[:-1]], dtype=int))
            sums |= {name: piece.reshape(arrays[name].shape) for name, piece in zip(names, pieces, strict=True)}
        self._mpi.Request.Waitall(requests)
        return sums

    def leave(self) -> None:
        """It does not wait, since the ranks may close their sessions at different times."""
        if not self._broken and not self._mpi.Is_finalized():
            self._broken = "this rank has closed its session"
            mine = np.array([_LEAVING], np.int32)
            everyone = np.zeros(self.size, np.int32)
            self._farewell = self._comm.Iallgather(mine, everyone), mine, everyone

    def wait_for_the_others(self) -> None:
        if self._farewell and not self._mpi.Is_finalized():
            self._farewell[0].Wait()

    def _check(self) -> None:
        failed = [] if self._broken else np.flatnonzero(self._statuses(_FINE)).tolist()
        if self._broken or failed:
            raise RankFailedError(self._broken or f"rank {failed[0]} has failed; its own error says why")

    def _statuses(self, mine: int) -> Array:
        self._comm.Iallgather(np.array([mine], np.int32), everyone := np.zeros(self.size, np.int32)).Wait()
        if (everyone == _LEAVING).any():
            self._broken = f"rank {np.argmax(everyone == _LEAVING)} has ended, while rank {self.rank} is still training"
        return everyone


def _buckets(arrays: Mapping[str, Array]) -> Iterator[list[str]]:
    names = list[str]()
    size = 0
    for name, array in arrays.items():
        if names and (size + array.nbytes > BUCKET_BYTES or array.dtype != arrays[names[0]].dtype):
            yield names
            names = []
            size = 0
        names.append(name)
        size += array.nbytes
    if names:
        yield names


@functools.cache
def _guard_the_process() -> None:
    """An uncaught error ends the whole job, since other ranks may be waiting in the user's own MPI calls."""
    report = sys.excepthook

    def abort(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        from mpi4py import MPI

        report(kind, error, traceback)
        sys.stderr.flush()
        if MPI.COMM_WORLD.size > 1 and not isinstance(error, RankFailedError):
            time.sleep(_SECONDS_TO_REPORT)
            MPI.COMM_WORLD.Abort(1)

    def leave() -> None:
        for ranks in _groups:
            ranks.leave()
        for ranks in _groups:
            ranks.wait_for_the_others()

    sys.excepthook = abort
    atexit.register(leave)
