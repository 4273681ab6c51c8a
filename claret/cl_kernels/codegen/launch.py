"""What the launchers produce."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from claret.cl_kernels.codegen.view import Storage

STATUS_CLEAR = 2**31 - 1  # the status word while no check has failed
EVERY_STEP = np.int32(-1)  # a joined launch's first argument, which may instead number one step to run alone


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

    @property
    def storages(self) -> tuple[Storage, ...]:
        return tuple(argument for argument in self.arguments if isinstance(argument, Storage))
