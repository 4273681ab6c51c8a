"""What OpenCL lets other devices do: reject reserved words, refuse large buffers, and round division loosely."""

import dataclasses
import re
from importlib import resources

import numpy as np
import pytest

from claret.cl_kernels.cpu.backend import CpuBackend
from claret.cl_kernels.gpu.backend import GpuBackend
from claret.runtime import ir
from claret.runtime.opencl import devices
from claret.runtime.opencl.targets import target_of
from tests.kernels.cases import CASES, PADS, channels_last, window
from tests.support import graphs
from tests.support.models import normal

# The kernels spell address spaces with two underscores, so the short forms could only be names.
RESERVED = re.compile(
    r"\b(?:(?:quad|ulonglong)\d*|bool\d+|(?:float|double)\d+x\d+|complex|imaginary|long\s+long"
    r"|global|local|constant|private|generic|kernel|read_only|write_only|read_write|uniform|pipe|vec_step"
    r"|image[123]d\w*_t|(?:sampler|event|queue|ndrange|clk_event|reserve_id)_t|asm|typeof|auto|register|extern)\b"
)
TYPE = r"(?:bool|(?:half|u?char|u?short|u?int|u?long|float|double)(?:2|3|4|8|16)?)"
TYPE_AS_NAME = re.compile(rf"\b(?:{TYPE}|idx|FLOATS|U?INTS)[ *]+{TYPE}\b|\b{TYPE}\s*[=\[]")


def reserved_words(source):
    code = re.sub(r"//.*", "", source)
    return RESERVED.findall(code) + TYPE_AS_NAME.findall(code)


def test_no_template_uses_a_reserved_word():
    assert reserved_words("const uint quad = 1; const int half = n / 2; // a local") == ["quad", "int half"]
    files = list(resources.files("claret.cl_kernels").rglob("*.cl"))
    assert files
    assert {file.name: words for file in files if (words := reserved_words(file.read_text()))} == {}


def planned(backend, build, arrays, backward=False, invariant=(), **target):
    return graphs.launches_of(lambda: graphs.run_once(backend, build, arrays, backward, invariant, **target))


@pytest.mark.parametrize("backend", graphs.BACKENDS)
def test_no_generated_kernel_uses_a_reserved_word(backend):
    for case in CASES:
        launches = planned(backend, case.build, next(iter(case.inputs())), case.backward, case.invariant)
        assert [word for source in {x.source for x in launches} for word in reserved_words(source)] == [], case.name


def dense_conv(x, w):
    return ir.conv(channels_last(x), w, window((3, 3), pads=PADS), 1)


def depthwise_conv(x, w):
    return ir.conv(channels_last(x), w, window((3, 3)), 16)


# Each is a graph, its inputs' shapes, those that are weights, and a limit in floats that its tensors keep to.
SCRATCH = {
    "winograd": (dense_conv, [(2, 16, 16, 64), (64, 64, 3, 3)], (), 2 * 64 * 20 * 20),
    "winograd-weight": (dense_conv, [(1, 16, 16, 96), (96, 96, 3, 3)], (1,), 96 * 96 * 9),
    "packed-panels": (ir.matmul, [(3, 500), (500, 1)], (1,), 1500),
    "depthwise-partial-sums": (depthwise_conv, [(4, 16, 3, 16), (16, 1, 3, 3)], (), 4 * 18 * 5 * 16),
}


@pytest.mark.parametrize("backend", graphs.BACKENDS)
@pytest.mark.parametrize("name", SCRATCH)
def test_scratch_fits_the_largest_buffer(name, backend, monkeypatch):
    monkeypatch.setattr(GpuBackend, "winograd_costs", CpuBackend.winograd_costs)  # by which it pays at these sizes
    build, shapes, invariant, floats = SCRATCH[name]
    arrays = [normal(*shape) for shape in shapes]

    def largest(**target):
        launches = planned(backend, build, arrays, True, invariant, compute_units=64, **target)
        return max(storage.nbytes for launch in launches for storage in launch.storages if storage.dtype.kind == "f")

    assert largest() > 4 * floats or (name, backend) == ("packed-panels", "gpu")
    assert largest(largest_buffer=4 * floats) <= 4 * floats
    got = graphs.run_once(backend, build, arrays, True, invariant, compute_units=64, largest_buffer=4 * floats)
    graphs.assert_same(got, graphs.run_once(None, build, graphs.widened(arrays), True))


def test_the_target_knows_the_largest_buffer():
    assert target_of(dataclasses.replace(devices.choose("opencl"), largest_buffer=4096)).most_floats == 1024


def test_division_and_roots_are_refined_where_the_device_rounds_loosely():
    counts, divisors = (grid.ravel() for grid in np.mgrid[-130:130, 1:100].astype(np.float32))
    edges = np.float32([0, 1, -1, 3e38, np.inf, -np.inf, np.nan])
    a = np.concatenate([counts * divisors, (counts + 0.5) * divisors, normal(5000), np.tile(edges, 7)])
    b = np.concatenate([divisors, divisors, normal(5000, seed=1), np.repeat(edges, 7)])
    quotients, roots = graphs.run_once("gpu", lambda a, b: [a / b, ir.sqrt(a)], [a, b], exact_division=False)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(quotients, a / b, rtol=0, atol=np.finfo(np.float32).tiny)
        np.testing.assert_array_equal(roots, np.sqrt(a))
