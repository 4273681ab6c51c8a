"""The instructions beyond portable OpenCL that a device may have. Each must pass a self-test there first."""

import functools
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from claret.cl_kernels.backend import IntegerDot, Intrinsic
from claret.cl_kernels.target import Target
from claret.geometry import OperandType

Macros = dict[str, str | int]

_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "tf32": "tf32"}
_16_BITS: tuple[OperandType, ...] = ("float16", "bfloat16")
_INTEL_SHUFFLE_LANES = 8  # its compiler picks 8, 16 or 32 for each kernel, and demanding more makes some spill


@dataclass(frozen=True)
class JoinedUpdates(Intrinsic):
    """Some drivers take fewer buffers in one launch than OpenCL promises."""

    self_test: ClassVar[str] = "updates"


@dataclass(frozen=True)
class Shuffle(Intrinsic):
    """A reduction demands no sub-group size, so `lanes` is the least that the maker's compiler can pick."""

    self_test: ClassVar[str] = "reductions"

    vendor: str
    lanes: int
    simulated_lanes: int  # 0 on a real device

    @property
    def macros(self) -> Macros:
        return {self.vendor: 1, "SHUFFLE_LANES": self.lanes, "SIMULATED": self.simulated_lanes}


@dataclass(frozen=True)
class MatrixUnit(Intrinsic):
    """Its kernel demands sub-groups of `lanes`, and does not build without them."""

    self_test: ClassVar[str] = "matmul"

    vendor: str
    lanes: int
    simulated_lanes: int  # 0 on a real device
    shape: tuple[int, int, int]  # M, N and K
    instruction: str
    copies: int = 1  # how many lanes hold each element of an operand
    has_ldmatrix: bool = False

    @property
    def element_bytes(self) -> int:
        return 4 if self.operands == "tf32" else 2

    @property
    def macros(self) -> Macros:
        is_bf16 = self.operands == "bfloat16"
        macros: Macros = {self.vendor: 1, "SUBGROUP": self.lanes, "COPIES": self.copies}
        macros |= {"SIMULATED": self.simulated_lanes}
        macros |= {f"UNIT_{axis}": extent for axis, extent in zip("MNK", self.shape, strict=True)}
        macros |= {"INSTRUCTION": self.instruction, "HAS_LDMATRIX": self.has_ldmatrix, "IS_BF16": is_bf16}
        return macros | {"PTX_TYPE": f'"{_PTX_TYPES[self.operands]}"', "ELEMENT_TYPE": "short" if is_bf16 else "half"}


@dataclass(frozen=True)
class AttentionUnit(Intrinsic):
    """A matrix unit as attention uses it: with shuffles, and with its sums for the next instruction's operand."""

    self_test: ClassVar[str] = "attention"

    unit: MatrixUnit


@functools.cache
def candidates(target: Target) -> list[Intrinsic]:
    by_vendor = [*_nvidia(target), *_amd(target), *_intel(target), *_integer_dots(target)]
    units = (x for x in by_vendor if isinstance(x, MatrixUnit) and x.operands in _16_BITS)
    for_attention = [AttentionUnit(f"attention by {unit.name}", unit.operands, unit) for unit in units]
    return [*by_vendor, *for_attention, JoinedUpdates("one launch for many weights' updates", "float32")]


def _nvidia(target: Target) -> list[Intrinsic]:
    if not target.architecture.startswith("sm_"):
        return []
    capability = int(target.architecture[3:])
    common = "NVIDIA", 32, target.simulated_lanes
    steps: dict[OperandType, int] = {"float16": 8} if capability >= 75 else {}
    steps |= {"float16": 16, "bfloat16": 16, "tf32": 8} if capability >= 80 else {}
    found: list[Intrinsic] = [Shuffle("shfl.sync in reductions", "float32", *common)]
    for operands, k in steps.items():
        instruction = f'"mma.sync.aligned.m16n8k{k}.row.col.f32{f".{_PTX_TYPES[operands]}" * 2}.f32"'
        plain = MatrixUnit(f"mma.sync on {operands}", operands, *common, (16, 8, k), instruction)
        found += [replace(plain, name=f"{plain.name}, with ldmatrix", has_ldmatrix=True), plain]
    return found


def _amd(target: Target) -> list[Intrinsic]:
    if not (chip := target.architecture).startswith("gfx"):
        return []
    # RDNA runs waves of 32 or 64, whichever its driver reports, and in both ds_bpermute reaches 32 lanes.
    common = "AMD", 32 if chip.startswith("gfx1") else 64, target.simulated_lanes
    builtins: dict[OperandType, str] = {}
    if chip.startswith(("gfx11", "gfx12")):
        ending = "_gfx12" if chip.startswith("gfx12") else ""
        builtins = {kind: f"wmma_f32_16x16x16_{_PTX_TYPES[kind]}_w32{ending}" for kind in _16_BITS}
    elif chip.startswith(("gfx908", "gfx90a", "gfx94", "gfx95")):
        builtins = {"float16": "mfma_f32_16x16x16f16"}
        builtins |= {"bfloat16": "mfma_f32_16x16x16bf16_1k"} if chip != "gfx908" else {}
    copies = 2 if chip.startswith("gfx11") else 1
    units = (
        MatrixUnit(f"{name[:4]} on {kind}", kind, *common, (16, 16, 16), f"__builtin_amdgcn_{name}", copies)
        for kind, name in builtins.items()
    )
    return [Shuffle("ds_bpermute in reductions", "float32", *common), *units]


def _intel(target: Target) -> list[Intrinsic]:
    if "cl_intel_subgroups" not in target.extensions or target.type != "gpu" or not target.subgroup_size:
        return []
    shuffle = Shuffle(
        "sub-group shuffles in reductions", "float32", "INTEL", _INTEL_SHUFFLE_LANES, target.simulated_lanes
    )
    found: list[Intrinsic] = [shuffle]
    common = "INTEL", target.subgroup_size, target.simulated_lanes
    for kind in _16_BITS if "cl_intel_subgroup_matrix_multiply_accumulate" in target.extensions else ():
        function = f"intel_sub_group_{_PTX_TYPES[kind]}_{_PTX_TYPES[kind]}_matrix_mad_k16"
        found.append(MatrixUnit(f"matrix_mad on {kind}", kind, *common, (8, target.subgroup_size, 16), function))
    return found


def _integer_dots(target: Target) -> list[Intrinsic]:
    """Each takes signed bytes on the right."""
    chip = target.architecture
    extensions = target.extensions
    known = [
        (chip.startswith("sm_") and int(chip[3:]) >= 61, "dp4a", "uchar",
         '__asm__("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));'),
        (chip.startswith(("gfx11", "gfx12")), "v_dot4_i32_iu8", "uchar",
         "sum = __builtin_amdgcn_sudot4(false, a, true, b, sum, false);"),
        (chip.startswith(("gfx906", "gfx908", "gfx90a", "gfx94", "gfx95", "gfx103")), "v_dot4_i32_i8", "char",
         "sum = __builtin_amdgcn_sdot4(a, b, sum, false);"),
        ("cl_khr_integer_dot_product" in extensions, "dot_acc_sat_4x8packed", "uchar",
         "sum = dot_acc_sat_4x8packed_us_int(as_uint(a), as_uint(b), sum);"),
        ("cl_arm_integer_dot_product_accumulate_int8" in extensions, "arm_dot_acc", "char",
         "sum = arm_dot_acc(as_char4(a), as_char4(b), sum);"),
    ]  # fmt: skip

    def path(name: str, left: str, code: str) -> IntegerDot:
        plain = f"sum += {' + '.join(f'as_{left}4(a).{lane} * as_char4(b).{lane}' for lane in 'xyzw')};"
        types = np.dtype(np.uint8 if left == "uchar" else np.int8), np.dtype(np.int8)
        return IntegerDot(f"{name} on bytes", "float32", *types, plain if target.simulated else code)

    return [path(*described) for is_there, *described in known if is_there]
