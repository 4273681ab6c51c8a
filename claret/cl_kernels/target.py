"""What a device can do, as data. A test can describe any device with it."""

from dataclasses import dataclass
from typing import Literal

MAX_ELEMENTS = 2**31 - 2**20  # positions are int32, and the last tile or work-group reaches past the end


@dataclass(frozen=True)
class Target:
    type: Literal["gpu", "cpu", "accelerator"]
    vendor: str  # with the device's name
    compute_units: int
    vector_width: int  # the floats in a SIMD register that the driver can compile for
    largest_group: int  # work-items
    local_memory: int  # bytes
    largest_buffer: int  # bytes
    exact_division: bool  # whether division and square roots can be rounded correctly
    coherent_groups: bool  # whether work-groups see each other's stores within a launch
    architecture: str = ""  # such as sm_90 or gfx1100
    subgroup_size: int = 0  # as the driver suggests it; a compiler may pick another for a kernel that demands none
    extensions: tuple[str, ...] = ()  # of OpenCL; for a CPU, its dot product instructions too
    simulated: bool = False  # whether another driver stands in for it, with its special instructions in plain C
    simulated_lanes: int = 0  # the narrowest sub-group that the simulated device's compiler may pick
    avx512: bool = False  # whether its driver can use those registers, if only in functions that ask for them
    parses_header: bool = False  # whether its compiler reads opencl-c.h for each program, unless told not to

    @property
    def most_floats(self) -> int:
        """The most floats in one buffer. A launcher that would need more scratch memory takes another method."""
        return min(MAX_ELEMENTS, self.largest_buffer // 4)
