"""Reads PoCL's x86 code. One spilled sum leaves a product right, at a third of its speed."""

import platform
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from claret.runtime import ir
from claret.runtime.execution.proofs import backend_for
from claret.runtime.opencl import devices
from claret.runtime.opencl.programs import ProgramCache
from tests.support import graphs

EPILOGUES = {
    "gelu": lambda x: x * (ir.erf(x / 1.4142135) + 1) * 0.5,
    "gelu-tanh": lambda x: x * (ir.tanh(0.7978846 * (x + 0.044715 * x * x * x)) + 1) * 0.5,
    "silu": lambda x: x * ir.sigmoid(x),
}


def innermost_loops(library):
    listing = subprocess.check_output(["objdump", "--disassemble", "--no-show-raw-insn", library], text=True)
    straight = {}  # the instructions since the last jump, by address
    for address, instruction in re.findall(r"^ +([0-9a-f]+):\s+(.*)", listing, re.MULTILINE):
        straight[address] = instruction
        if jump := re.match(r"j\w+\s+(\S+)", instruction):
            if jump[1] in straight:
                yield list(straight.values())[list(straight).index(jump[1]) :]
            straight = {}


def is_tile(loop):
    return sum(line.startswith("vfmadd231") for line in loop) >= 8


@pytest.mark.parametrize("name", EPILOGUES)
def test_a_product_keeps_its_sums_in_registers(name, monkeypatch):
    backend = backend_for(devices.choose("opencl"), "cpu")
    if platform.machine() != "x86_64" or not backend.target.coherent_groups or not shutil.which("objdump"):
        pytest.skip("it needs PoCL on x86-64, and objdump")
    if backend.vector_width != 8 or " avx2 " not in Path("/proc/cpuinfo").read_text():
        pytest.skip("only AVX2 is short of registers")
    names, kernel = [], ProgramCache.kernel
    monkeypatch.setattr(ProgramCache, "kernel", lambda *given: names.append(given[-1].name) or kernel(*given))
    arrays = [np.ones(shape, np.float32) for shape in [(128, 384), (384, 1536), (1536,)]]
    graphs.run_once("cpu", lambda x, w, bias: EPILOGUES[name](ir.matmul(x, w) + bias), arrays, invariant=(1, 2))

    product = next(name for name in names if "gemm" in name)
    library = re.findall(rf"/.*/{product}\.so", Path("/proc/self/maps").read_text())[0]
    tiles = list(filter(is_tile, innermost_loops(library)))
    assert tiles
    assert not [line for loop in tiles for line in loop if re.search(r"[yz]mm\d+,\S*\(%r[sb]p\)", line)]
