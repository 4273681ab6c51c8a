"""What the launchers produce, and what they know about the device."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

from claret.cl_kernels.codegen.view import Storage, View

Family = Literal["cpu", "gpu"]

STATUS_CLEAR = 2**31 - 1  # the status word while no check has failed
MAX_ELEMENTS = 2**31 - 1  # extents, strides and offsets are passed as int32


@dataclass(frozen=True)
class Target:
    family: Family
    vector_width: int  # floats in a vector: 4, 8 or 16 for the CPU family, 1 for the GPU family
    compute_units: int
    group_size: int  # the largest work-group to use: a power of two, and 1 for the CPU family


@dataclass(frozen=True)
class Launch:
    name: str  # holds a digest of the source, so equal names are equal kernels
    source: str
    arguments: tuple[Storage, ...]
    writes: tuple[Storage, ...]
    groups: int
    group_size: int


@dataclass
class Recorder:
    """Collects the launches of one plan, in order."""

    target: Target
    launches: list[Launch] = field(default_factory=list)
    copies: dict[Hashable, View] = field(default_factory=dict)  # padded and packed operands, for their next reader
