"""What the launchers produce."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from claret.cl_kernels.codegen.view import Storage
from claret.symbolic import hint

STATUS_CLEAR = 2**31 - 1  # the status word while no check has failed
EVERY_STEP = np.int32(-1)  # a joined launch's first argument, which may instead number one step to run alone


@dataclass(frozen=True)
class ShapeKey:
    """Gives what a GEMM's tile is tuned for, at this run's sizes."""

    kind: str
    sizes: tuple[int, ...]

    def __call__(self) -> str:
        return f"{self.kind} {'x'.join(str(hint(size)) for size in self.sizes)}"


class Repeat:
    """Consecutive launches that have the same one are enqueued `count` times."""

    def __init__(self, count: int) -> None:
        self.count = count


class JoinedProgram(NamedTuple):
    """A kernel that can stand for any run of some others."""

    name: str
    source: str
    kinds: tuple[str, ...]  # their names


class Mergeable(NamedTuple):
    """Of a launch whose kernel can become a function of a merged one."""

    reads: tuple[Storage, ...]  # with whatever it overwrites of an earlier launch's results
    scratch_bytes: int  # of local memory, all of which it declares by LOCAL_MEMORY


@dataclass(frozen=True)
class Launch:
    name: str  # holds a digest of the source, so equal names are equal kernels
    source: str
    arguments: tuple[Storage | np.generic | None, ...]
    writes: tuple[Storage, ...]
    groups: int
    group_size: int
    sizes: tuple[int, ...] = ()  # the contents of its table, which is its last argument
    shape_key: Callable[[], str] = str  # of a GEMM: what its tile is tuned for
    standalone: bool = False  # the source is a user's whole program
    flops: int = 0
    origins: tuple[tuple[str, str], ...] = ()  # the names and types of the model's nodes that it works for
    steps: tuple["Launch", ...] = ()  # the launches that were joined into this one
    repeat: Repeat | None = None
    mergeable: Mergeable | None = None

    @property
    def storages(self) -> tuple[Storage, ...]:
        return tuple(argument for argument in self.arguments if isinstance(argument, Storage))
