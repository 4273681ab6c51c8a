"""Drives the table of cases: numpy in float64 is the reference, and finite differences check its derivatives."""

import numpy as np
import pytest

from claret.cl_kernels.cpu.backend import CpuBackend
from claret.geometry import FLOAT32, FLOAT64
from claret.runtime import ir
from claret.runtime.compiler.passes import autodiff
from claret.runtime.execution.self_tests import backend_for
from claret.runtime.ir.node import PRIMITIVES, Kind, in_order
from claret.runtime.opencl import devices
from tests.kernels.cases import CASES, Case
from tests.support import graphs
from tests.support.quantized import PLAIN_DOT

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def compare(case, backend, **target):
    engine = graphs.open_engine(backend, **target)
    for arrays in case.inputs():
        want = graphs.run_once(None, case.build, graphs.widened(arrays), case.backward)
        graphs.assert_same(graphs.run(engine, case.build, arrays, case.backward, case.invariant), want, case.tolerance)
    engine.close()


@every_case
@pytest.mark.parametrize("backend", [None, *graphs.BACKENDS], ids=["numpy", "cpu-backend", "gpu-backend"])
def test_matches_float64(case, backend):
    compare(case, backend)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "logic",
        "softmax-1",
        "matmul-transposed",
        "matmul-packed",
        "matmul-one-row",
        "conv-depthwise",
        "conv-separable",
        "attention-window",
        "recurrence",
    ],
)
@pytest.mark.parametrize(
    ("backend", "target"),
    [
        *(("cpu", {"vector_width": width}) for width in (4, 8, 16)),
        ("gpu", {"largest_group": 1}),
        ("gpu", {"largest_group": 64, "local_memory": 16384, "vendor": "NVIDIA"}),
    ],
    ids=str,
)
def test_matches_on_other_hardware(name, backend, target, vector_width):
    if target.get("vector_width", 0) > devices.choose("opencl").widest_vector:
        vector_width(target["vector_width"])
    compare(next(case for case in CASES if case.name == name), backend, **target)


@pytest.mark.parametrize(("name", "width"), [("ggml-Q6_K", 4), ("ggml-Q8_0", 16)])
def test_ggml_in_integers_at_other_vector_widths(name, width, vector_width, monkeypatch):
    monkeypatch.setattr(CpuBackend, "integer_dot", lambda _: PLAIN_DOT)
    vector_width(width)
    compare(next(case for case in CASES if case.name == name), "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("backend", graphs.BACKENDS)
def test_every_tile_that_the_tuner_may_choose(backend):
    case = Case("tiles", ir.matmul, [[(140, 44), (44, 132)], [(13, 37), (37, 61)]], backward=False)
    long_epilogue = Case("tiles", lambda a, b: ir.erf(ir.matmul(a, b) / 9), [[(13, 8), (8, 176)]], backward=False)
    for tile in backend_for(devices.choose("opencl"), backend).tile_choices():
        compare(case, backend, tuned=lambda _, tile=tile: tile)
        compare(long_epilogue, backend, tuned=lambda _, tile=tile: tile)


@pytest.mark.parametrize("case", [case for case in CASES if case.backward], ids=lambda case: case.name)
def test_derivative_by_finite_differences(case):
    random, step, engine = np.random.default_rng(2), 1e-7, graphs.open_engine(None)
    for arrays in map(graphs.widened, case.inputs()):
        floats = [at for at, array in enumerate(arrays) if array.dtype.kind == "f"]
        gradients = graphs.run(engine, case.build, arrays, backward=True)[-len(floats) :]
        for at, gradient in zip(floats * 2, gradients * 2, strict=True):
            direction = random.normal(size=gradient.shape)
            ahead, behind = (
                graphs.run(engine, case.build, [*arrays[:at], np.asarray(moved), *arrays[at + 1 :]])
                for moved in (arrays[at] + step * direction, arrays[at] - step * direction)
            )
            changes = [
                np.subtract(a, b, out=np.zeros(a.shape), where=a != b)
                for a, b in zip(ahead, behind, strict=True)
                if a.dtype.kind == "f"
            ]
            slope = graphs.projection(changes) / (2 * step)
            assert slope == pytest.approx((gradient * direction).sum(), abs=1e-6 * (np.linalg.norm(gradient) + 1))


def test_cast_passes_its_gradient_between_float_types():
    x = np.linspace(-1, 1, 5, dtype=FLOAT32)
    result, gradient = graphs.run_once(None, lambda x: ir.exp(ir.cast(x, FLOAT64)), [x], backward=True)
    assert gradient.dtype == FLOAT32
    np.testing.assert_allclose(gradient, np.exp(x) * graphs.weights_for(result), rtol=1e-6)


def test_the_table_covers_every_primitive_and_derivative():
    used, differentiated = set(), {"cast"}  # a cast between floats has the test above
    for case in CASES:
        leaves = [ir.placeholder("", array.shape, array.dtype) for array in next(case.inputs())]
        results = graphs.as_list(case.build(*leaves))
        if case.backward:
            differentiated |= {node.op.name for node in in_order(results)}
            floats = [leaf for leaf in leaves if leaf.dtype.kind == "f"]
            results += [g for y in results if y.dtype.kind == "f" for g in autodiff.gradients(y, floats) if g]
        used |= {node.op.name for node in in_order(results)}
    not_kernels = {name for name, op in PRIMITIVES.items() if op.kind in (Kind.HOST, Kind.TRANSFER)} | {"state", "copy"}
    not_kernels |= {
        "append",
        "computed",
        "custom",
        "tap",
    }  # they need state or a user's code, and are tested through sessions
    assert PRIMITIVES.keys() - used == not_kernels
    assert {
        name for name, op in PRIMITIVES.items() if op.derivative or op.joint_derivative
    } - not_kernels <= differentiated
