"""Compiles the kernels of large layers and of the case table for real GPUs, and judges their machine code."""

import argparse
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
from gpu_compilers import CLANG, compile_for

import claret
from claret.cl_kernels.gpu import known_devices
from claret.runtime import ir
from claret.runtime.ir.attention import attention
from claret.runtime.opencl import devices
from claret.runtime.opencl.targets import target_of
from tests.kernels.cases import CASES, PADS, channels_last, window
from tests.support import graphs
from tests.support.models import normal

DEVICES = {
    "sm_75": "nvidia-t4",
    "sm_80": "nvidia-a100",
    "sm_90": "nvidia-h100",
    "gfx90a": "amd-mi250x",
    "gfx1100": "amd-rdna3-rocm",
}
HOT = ("matmul", "conv", "softmax", "log_softmax", "normalize", "reduce", "max-pool", "sum-pool", "scatter", "gather")
HOT += ("attention",)
MULTIPLIES = ("FFMA", "HMMA", "v_fma", "v_pk_fma", "v_dual_fma", "v_mfma", "v_wmma")


def strided_conv(x, w):
    """A convolution with a stride, so that Winograd's method does not take its place."""
    return ir.conv(channels_last(x), w, window((3, 3), (2, 2), pads=PADS), 1)


def two_convs(x, w):
    return ir.conv(strided_conv(x, w), w, window((3, 3), pads=PADS), 1)


def of_narrow_operands(a, b):
    return ir.matmul(ir.matmul(a, b), ir.matmul(b, a))


def causal_attention(query, key, value):
    return attention(query, key, value, 0.125, end=ir.positions(query.shape[2], 2, 4) + 1).values


def deep_network():
    y = x = claret.nn.Input("x", (None, 8))
    for _ in range(4):
        y = claret.nn.Dense(8)(y)
    return claret.nn.build(x, y)


SQUARES = [(4096, 4096)] * 2
IMAGES = [(64, 56, 56, 256), (256, 256, 3, 3)]
# Each is a graph, its inputs' shapes and its precision. The kernel of its last launch is the one that is shown.
LAYERS = {
    "float32 matmul": (ir.matmul, SQUARES, "float32"),
    "float32 3x3 convolution": (strided_conv, IMAGES, "float32"),
    "float16 matmul": (of_narrow_operands, SQUARES, "float16"),
    "float16 matmul of floats": (ir.matmul, SQUARES, "float16"),
    "float16 3x3 convolution": (two_convs, IMAGES, "float16"),
    "bfloat16 matmul": (of_narrow_operands, SQUARES, "bfloat16"),
    "tf32 matmul": (ir.matmul, SQUARES, "tf32"),
    "attention, heads of 64": (causal_attention, [(8, 12, 512, 64)] * 3, "float32"),
    "attention, heads of 128": (causal_attention, [(8, 12, 512, 128)] * 3, "float32"),
    "addition": (lambda a, b: a + b, SQUARES, "float32"),
}
LEAST_FRACTIONS = {"float32 matmul": 0.85, "float32 3x3 convolution": 0.75, "float16 matmul": 0.35}  # on sm_80
MOST_FOR_AN_ADDITION = 5  # instructions for each element


def program_for(architecture):
    """Its source, and the name of each layer's kernel."""
    target = replace(
        known_devices.simulate(target_of(devices.choose("opencl")), DEVICES[architecture]), simulated=False
    )
    engine = graphs.open_engine("gpu", **vars(target))
    launches = []
    shown = {}
    for title, (build, shapes, precision) in LAYERS.items():
        arrays = [np.broadcast_to(np.float32(0), shape) for shape in shapes]
        weights = (1,) if shapes is IMAGES else ()
        launches += graphs.planned(engine, build, arrays, invariant=weights, precision=precision)
        shown[title] = launches[-1].name
        launches += graphs.planned(engine, build, arrays, backward=True, invariant=weights, precision=precision)
    for case in (case for case in CASES if case.name.startswith(HOT)):
        launches += graphs.planned(engine, case.build, next(case.inputs()), case.backward)
    trainer = claret.TrainSession(deep_network(), optimizer=claret.optim.AdamW(), kernels="gpu")
    trainer._core.engine.runtime.backend = engine.runtime.backend
    launches += graphs.launches_of(lambda: trainer.step(normal(4, 8), [0, 1, 2, 0]))
    sources = {launch.name: launch.source for launch in launches}
    return engine.runtime.backend.preamble + "".join(sources.values()), shown, set(sources)


def multiplies(loop):
    return sum(opcode.startswith(MULTIPLIES) for opcode in loop)


def report(architecture, kernels, shown):
    """Whether all is well."""
    print(architecture)
    by_template = defaultdict(list)
    well = True
    for name, kernel in kernels.items():
        by_template[name.rsplit("_", 2)[0]].append(kernel)
    for template, alike in sorted(by_template.items()):
        registers, scratch = max(x.registers for x in alike), max(x.scratch for x in alike)
        print(f"  {template:26} {len(alike):3} kernels, up to {registers:3} registers, {scratch} B of scratch")
        well &= not scratch
    for title, name in shown.items():
        kernel = kernels[name]
        if title == "addition":
            loop = min((loop for loop in kernel.loops if len(loop) > 2), key=len)
            figure = f"{len(loop) / 4:.2f} an element"
            missed = len(loop) / 4 > MOST_FOR_AN_ADDITION
        else:
            loop = max(kernel.loops, key=lambda loop: (multiplies(loop), len(loop)))
            fraction = multiplies(loop) / len(loop)
            figure = f"{fraction:.1%} multiplies"
            missed = fraction < LEAST_FRACTIONS.get(title, 0)
        missed &= architecture == "sm_80"
        mix = ", ".join(f"{count} {opcode}" for opcode, count in Counter(loop).most_common(6))
        print(f"  {title:26} {kernel.registers:3} registers, {kernel.occupancy:4.0%} occupancy, {figure}")
        print(f"  {'':26} {len(loop)} in its loop: {mix}{'; this misses its goal' if missed else ''}")
        well &= not missed
    return well


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", default=list(DEVICES), help=", ".join(DEVICES))
    parser.add_argument("--keep", type=Path, help="a folder for the sources and listings")
    args = parser.parse_args()
    if missing := [tool for tool in (CLANG, "ptxas", "nvdisasm") if not shutil.which(tool)]:
        sys.exit(f"Install {' and '.join(missing)}; see ci/cross-compile.")
    programs = {architecture: program_for(architecture) for architecture in args.architectures}
    well = True
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda x: compile_for(x, programs[x][0], args.keep or Path(folder)), programs)
        for (architecture, (_, shown, names)), kernels in zip(programs.items(), results, strict=True):
            well &= report(architecture, {name: kernels[name] for name in names}, shown)
    return int(not well)


if __name__ == "__main__":
    sys.exit(main())
