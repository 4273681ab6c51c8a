"""What the launchers produce, and what they know about the device."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from claret.cl_kernels.codegen.view import Storage, View

Family = Literal["cpu", "gpu"]

STATUS_CLEAR = 2**31 - 1  # the status word while no check has failed
MAX_ELEMENTS = 2**31 - 1  # extents, strides and offsets are passed as int32


Tile = tuple[int, ...]  # see launchers/tiles.py


@dataclass(frozen=True)
class Target:
    family: Family
    vector_width: int  # floats in a vector: 4, 8 or 16 for the CPU family, 1 for the GPU family
    compute_units: int
    group_size: int  # the largest work-group to use: a power of two, and 1 for the CPU family
    local_memory: int = 32768  # bytes
    vendor: str = ""
    tuned: Callable[[str], Tile | None] = lambda shape_key: None
    build_options: str = ""  # the user's and this family's, beside those of every program
    chains: bool = False  # whether work-groups see each other's stores within a launch: see launchers/chains.py
    largest_buffer: int = 2**63  # bytes

    @property
    def most_floats(self) -> int:
        """In one buffer. A launcher whose scratch would be larger takes another method."""
        return min(MAX_ELEMENTS, self.largest_buffer // 4)


@dataclass(frozen=True)
class Launch:
    name: str  # holds a digest of the source, so equal names are equal kernels
    source: str
    arguments: tuple[Storage | np.generic | None, ...]
    writes: tuple[Storage, ...]
    groups: int
    group_size: int
    standalone: bool = False  # the source is a user's whole program
    flops: int = 0
    shape_key: str = ""  # of a product: what its tile is tuned for
    origins: tuple[tuple[str, str], ...] = ()  # the names and types of the model's nodes that it works for
    steps: tuple["Launch", ...] = ()  # of a chain: the launches that it stands for

    @property
    def storages(self) -> tuple[Storage, ...]:
        return tuple(argument for argument in self.arguments if isinstance(argument, Storage))


@dataclass
class Recorder:
    """Collects the launches of one plan, in order."""

    target: Target
    launches: list[Launch] = field(default_factory=list)
    copies: dict[Hashable, View] = field(default_factory=dict)  # padded and packed operands, for their next reader
    uses: Counter[View] = field(default_factory=Counter)  # of each product's right operand, so far
