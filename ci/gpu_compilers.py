"""Compiles OpenCL C for NVIDIA and AMD with open tools, and reads the machine code. A driver's compiler may differ."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

CLANG = os.environ.get("CLANG", "clang-15")
LIBCLC = Path(os.environ.get("LIBCLC", "/usr/lib/clc"))
ROCM_LIBRARIES = Path(os.environ.get("ROCM_LIBRARIES", "/usr/lib/x86_64-linux-gnu/amdgcn/bitcode"))
OPTIONS = ["-x", "cl", "-cl-std=CL1.2", "-cl-denorms-are-zero", "-O3", "-S", "-w", "-Xclang", "-cl-ext=-cl_khr_fp64"]
NVIDIA_UNITS = {"sm_75": (1024, 64), "sm_80": (2048, 164), "sm_90": (2048, 228)}  # work-items, and KiB of local memory


@dataclass(frozen=True)
class Kernel:
    registers: int
    scratch: int  # bytes of stack and spills
    occupancy: float  # the fraction of a compute unit's work-items that can be resident
    loops: list[list[str]]  # the opcodes of each loop, with those of the loops inside it


def compile_for(architecture, text, folder):
    """The kernels by name."""
    (path := folder / f"{architecture}.cl").write_text(text)
    return (for_nvidia if architecture in NVIDIA_UNITS else for_amd)(architecture, path)


def for_nvidia(architecture, path):
    # This clang ends at sm_86, whose PTX is also that of later chips.
    target = "-target", "nvptx64--nvidiacl", f"-march={min(architecture, 'sm_86')}", "-Xclang", "-target-feature"
    ptx = clang(path, [LIBCLC / "nvptx64--nvidiacl.bc"], *target, "-Xclang", "+ptx75")
    log = run("ptxas", "-v", f"-arch={architecture}", ptx, "-o", cubin := path.with_suffix(".cubin")).stderr
    listings = dict(re.findall(r"^\.text\.(\w+):(.*?)(?=^//-+|\Z)", run("nvdisasm", "-c", cubin).stdout, re.S | re.M))
    most_items, local_kib = NVIDIA_UNITS[architecture]
    kernels = {}
    for name, report in re.findall(r"entry function '(\w+)'(.*?Used [^\n]*)", log, re.S):
        registers = number(r"Used (\d+)", report)
        group = int(name.split("_")[-2])
        groups = min(
            65536 // (-registers // 8 * -8 * group), 1024 * local_kib // (number(r"(\d+) bytes smem", report) or 1)
        )
        loops = loops_of(listings[name], r"\*/\s+(?:@!?\w+ )?([A-Z]\w*)", r"BRA.*`\((\S+)\)")
        scratch = number(r"(\d+) bytes stack", report) + number(r"(\d+) bytes spill stores", report)
        kernels[name] = Kernel(registers, scratch, min(1, groups * group / most_items), loops)
    return kernels


def for_amd(architecture, path):
    is_cdna = architecture.startswith("gfx9")
    switches = "correctly_rounded_sqrt_on", "daz_opt_on", "finite_only_off", "unsafe_math_off", "abi_version_400"
    # The library ends at gfx10, whose routines also serve gfx11.
    switches += ("isa_version_90a", "wavefrontsize64_on") if is_cdna else ("isa_version_1030", "wavefrontsize64_off")
    names = "opencl", "ocml", "ockl", *(f"oclc_{switch}" for switch in switches)
    target = "-target", "amdgcn-amd-amdhsa", f"-mcpu={architecture}", "-nogpulib"
    if not is_cdna:  # LLVM 15 alone keeps gfx11 to half of its registers
        target += "-mllvm", "-amdgpu-limit-to-128-vgprs=false"
    listing = clang(path, [ROCM_LIBRARIES / f"{name}.bc" for name in names], *target).read_text()
    return {
        name: Kernel(
            number(r"; TotalNumVgprs: (\d+)", code) or number(r"; NumVgprs: (\d+)", code),
            number(r"; ScratchSize: (\d+)", code),
            number(r"; Occupancy: (\d+)", code) / (8 if is_cdna else 16),
            loops_of(code, r"^\t([a-z]\w*?)(?:_e32|_e64)?\b", r"s_c?branch\w* (\S+)"),
        )
        for name, code in re.findall(r"^(\w+):\s*; @(.*?; Occupancy: \d+)", listing, re.S | re.M)
    }


def loops_of(listing, opcode, branch):
    opcodes = []
    labels = {}
    ends = {}
    for line in listing.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(opcodes)
        elif found := re.search(opcode, line):
            opcodes.append(found[1])
            if (jump := re.search(branch, line)) and jump[1] in labels:
                ends[labels[jump[1]]] = len(opcodes)
    return [opcodes[start:end] for start, end in ends.items()]


def clang(path, libraries, *options):
    links = [part for library in libraries for part in ("-Xclang", "-mlink-builtin-bitcode", "-Xclang", library)]
    run(CLANG, *OPTIONS, *options, *links, path, "-o", result := path.with_suffix(".s"))
    return result


def number(pattern, text):
    return int(found[1]) if (found := re.search(pattern, text)) else 0


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr[:4000])
    return result
