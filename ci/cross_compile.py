"""Compiles the kernels of the case table and a training step for real GPUs, and reads each one's use of registers."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import claret
from claret.runtime.execution.proofs import backend_for
from claret.runtime.opencl import devices
from claret.runtime.opencl.programs import ProgramCache
from tests.kernels.cases import CASES
from tests.support import graphs
from tests.support.models import cnn, normal

CLANG = [
    os.environ.get("CLANG", "clang-15"),
    "-x",
    "cl",
    "-cl-std=CL1.2",
    "-O3",
    "-S",
    "-w",
    "-Xclang",
    "-cl-ext=-cl_khr_fp64",
]
LIBCLC = Path(os.environ.get("LIBCLC", "/usr/lib/clc"))
HOT = ("matmul", "conv", "softmax", "log_softmax", "normalize", "reduce", "max-pool", "sum-pool", "scatter", "gather")


class PlannedError(Exception):
    """Ends a run once its kernels are known."""


def kernels_for(vendor):
    found = {}

    def collect(_, __, launches):
        found.update({launch.name: launch.source for launch in launches})
        raise PlannedError

    ProgramCache.build = collect
    for case in (case for case in CASES if case.name.startswith(HOT)):
        with contextlib.suppress(PlannedError):
            graphs.run_once("gpu", case.build, next(case.inputs()), case.backward, vendor=vendor, largest_group=256)
    with contextlib.suppress(PlannedError):
        claret.TrainSession(cnn(), kernels="gpu").step(normal(4, 2, 6, 5), [0, 1, 2, 0])
    return backend_for(devices.choose("opencl"), "gpu").preamble + "".join(found.values())


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stderr


def compiled(text, path, library, *options):
    path.with_suffix(".cl").write_text(text)
    run(
        *CLANG,
        *options,
        "-Xclang",
        "-mlink-builtin-bitcode",
        "-Xclang",
        LIBCLC / library,
        path.with_suffix(".cl"),
        "-o",
        path,
    )
    return path


def for_nvidia(text, folder):
    """Each kernel's name, registers, and bytes of stack and spills."""
    ptx = compiled(text, folder / "nvidia.ptx", "nvptx64--nvidiacl.bc", "-target", "nvptx64--nvidiacl", "-march=sm_80")
    log = run("ptxas", "-v", "-arch=sm_80", ptx, "-o", folder / "nvidia.cubin")
    pattern = r"entry function '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers"
    return [(name, int(used), int(stack) + int(spills)) for name, stack, spills, used in re.findall(pattern, log, re.S)]


def for_amd(text, folder):
    options = ("-target", "amdgcn-mesa-mesa3d", "-mcpu=gfx906", "-nogpulib")
    listing = compiled(text, folder / "amd.s", "gfx906-amdgcn-mesa-mesa3d.bc", *options).read_text()
    pattern = r"\.amdgpu_hsa_kernel (\w+).*?; NumVgprs: (\d+).*?; ScratchSize: (\d+)"
    return [(name, int(used), int(scratch)) for name, used, scratch in re.findall(pattern, listing, re.S)]


def main():
    if missing := [tool for tool in (CLANG[0], "ptxas") if not shutil.which(tool)]:
        sys.exit(f"Install {' and '.join(missing)}; see ci/cross-compile.")
    compilers, failed = {"NVIDIA": for_nvidia, "Advanced Micro Devices": for_amd}, False
    texts = {vendor: kernels_for(vendor) for vendor in compilers}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        results = pool.map(lambda vendor: compilers[vendor](texts[vendor], Path(folder)), compilers)
        for vendor, kernels in zip(compilers, results, strict=True):
            by_template = defaultdict(list)
            for name, *use in kernels:
                by_template[name.rsplit("_", 2)[0]].append(use)
            print(vendor)
            for template, uses in sorted(by_template.items()):
                registers, scratch = map(max, zip(*uses, strict=True))
                print(f"  {template:18} {len(uses):3} kernels, up to {registers:3} registers, {scratch} B of scratch")
                failed |= scratch > 0
            failed |= len(kernels) != texts[vendor].count("#define NAME ")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
