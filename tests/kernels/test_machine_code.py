"""Reads PoCL's x86 code. One spilled sum leaves a product right, at a third of its speed."""

import itertools
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from claret.runtime import ir
from claret.runtime.opencl import devices
from claret.runtime.opencl.programs import ProgramCache
from tests.kernels.cases import CASES
from tests.support import graphs
from tests.support.models import normal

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


@pytest.fixture(autouse=True)
def pocl_on_x86():
    has_tools = devices.choose("opencl").pocl_version and shutil.which("objdump")
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not has_tools or not has_flag("avx2"):
        pytest.skip("it needs PoCL on Linux with AVX2, and objdump")


def has_flag(name):
    return name in Path("/proc/cpuinfo").read_text().split()


def test_a_compiler_that_takes_the_processor_for_an_older_one_builds_for_avx512():
    """Such a compiler refuses any built-in function on 16 lanes. The kernels are not run."""
    engine = graphs.open_engine("cpu", vector_width=16, avx512=True)
    elementwise = itertools.takewhile(lambda case: case.name != "reshape", CASES)
    launches = [launch for case in elementwise for launch in graphs.planned(engine, case.build, next(case.inputs()))]
    narrowed = [lambda x: ir.matmul(product := ir.matmul(x, x), product), [normal(32, 32)]]
    launches += graphs.planned(engine, *narrowed, precision="float16")
    assert any("ANY_16" in launch.source for launch in launches)  # its check for overflow
    (programs := ProgramCache(devices.choose("opencl"))).build(engine.runtime.backend, launches)
    assert all(programs.kernel(programs.key(engine.runtime.backend, launch), launch.name) for launch in launches)


def test_a_long_epilogue_on_two_vectors_may_call_built_in_functions():
    def mish(a, b):
        return ir.tanh(ir.log1p(ir.exp(product := ir.matmul(a, b)))) * ir.sqrt(ir.absolute(product))

    arrays = [normal(13, 8), normal(8, 64)]
    got = graphs.run_once("cpu", mish, arrays, vector_width=8, avx512=False)
    graphs.assert_same(got, graphs.run_once(None, mish, graphs.widened(arrays)))


@pytest.mark.parametrize("name", EPILOGUES)
def test_a_product_keeps_its_sums_in_the_widest_registers(name, monkeypatch):
    names, kernel = [], ProgramCache.kernel
    monkeypatch.setattr(ProgramCache, "kernel", lambda *given: names.append(given[-1]) or kernel(*given))
    arrays = [np.ones(shape, np.float32) for shape in [(128, 384), (384, 1536), (1536,)]]
    graphs.run_once("cpu", lambda x, w, bias: EPILOGUES[name](ir.matmul(x, w) + bias), arrays, invariant=(1, 2))

    product = next(name for name in names if "gemm" in name)
    library = re.findall(rf"/.*/{product}\.so", Path("/proc/self/maps").read_text())[0]
    tiles = list(filter(is_tile, innermost_loops(library)))
    assert tiles
    assert ("zmm" in str(tiles)) == has_flag("avx512vl")
    assert not [line for loop in tiles for line in loop if re.search(r"[yz]mm\d+,\S*\(%r[sb]p\)", line)]
