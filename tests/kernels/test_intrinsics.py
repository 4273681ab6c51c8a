"""Matrix and shuffle instructions in simulation, and the self-tests that stand between them and a user's results."""

import dataclasses
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

import claret
from claret import nn
from claret.cl_kernels import backends
from claret.cl_kernels.cpu import intrinsics
from claret.cl_kernels.cpu.backend import CpuBackend
from claret.cl_kernels.gpu import intrinsics as gpu_intrinsics
from claret.cl_kernels.gpu.backend import GpuBackend
from claret.runtime import ir
from claret.runtime.execution import self_test_graphs, self_tests
from claret.runtime.opencl import devices
from claret.runtime.opencl.helpers import Helpers
from tests.kernels.cases import CASES, Case
from tests.support import graphs
from tests.support.models import model, normal, serve
from tests.support.processes import ROOT, python

BY_NAME = {case.name: case for case in CASES}
WITH_UNITS = {
    "nvidia-h100": ("float16", "bfloat16", "tf32"),
    "nvidia-t4": ("float16",),
    "amd-rdna3-rocm": ("float16", "bfloat16"),
    "amd-rdna4": ("float16",),
    "amd-mi250x": ("float16", "bfloat16"),
    "intel-arc-a580": ("float16",),
    "intel-arc-b580": ("float16", "bfloat16"),
}
VENDORS = ["nvidia-h100", "amd-rdna3-rocm", "intel-arc-b580", "apple-m4"]


def whole_numbers(case):
    """Every operand type holds them, and float32 their sums, so a kernel must give the exact result."""
    return [[np.rint(x / 2 * 1.4) for x in arrays] for arrays in case.inputs()]


def compare_exactly(case, simulate, precision):
    engine = graphs.open_engine("gpu", simulate=simulate)
    for arrays in whole_numbers(case):
        want = graphs.run_once(None, case.build, graphs.widened(arrays))
        np.testing.assert_array_equal(graphs.run(engine, case.build, arrays, False, case.invariant, precision), want)
    assert any("mma" in launch.name for launch in engine.launches())
    engine.close()


def both_layouts(a, b):
    """The first product's result is stored narrow, and the others read it in each layout."""
    square = ir.sign(ir.matmul(a, b))
    return ir.matmul(square, ir.transpose(square)) + ir.matmul(ir.transpose(square), square)


@pytest.mark.parametrize(("device", "precision"), [(name, x) for name, types in WITH_UNITS.items() for x in types])
def test_each_matrix_unit_is_exact_on_integers(device, precision):
    compare_exactly(Case("", both_layouts, [[(72, 37), (37, 72)], [(21, 5), (5, 21)]]), device, precision)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["amd-rdna3-rocm", "amd-mi250x", "intel-arc-a580", "intel-arc-b580"])
def test_a_matrix_units_self_test_passes_with_its_largest_tile(device):
    runtime = graphs.open_engine("gpu", simulate=device).runtime
    unit = runtime.backend.usable_intrinsic(gpu_intrinsics.MatrixUnit)
    tile = runtime.backend.tile_choices("float16")[0]
    self_test_graphs.run_self_test(runtime, unit)
    launches = graphs.launches_of(lambda: self_test_graphs.run_self_test(runtime, unit))
    wanted = f"#define DOWN {tile.down}\n", f"#define WARP_COLS {tile.item_cols}\n"
    assert sum(all(line in launch.source for line in wanted) for launch in launches) >= 2


@pytest.mark.slow
@pytest.mark.parametrize("device", VENDORS[:3])
@pytest.mark.parametrize("name", ["matmul-batched", "conv-deep", "conv-first-layer", "conv-dilated-grouped"])
def test_matmuls_and_their_gradients_on_matrix_units(name, device):
    case = BY_NAME[name]
    arrays = next(case.inputs())
    want = graphs.run_once(None, case.build, graphs.widened(arrays), backward=True)
    got = graphs.run_once("gpu", case.build, arrays, True, precision="float16", simulate=device)
    graphs.assert_same(got, want, 2e-3)


@pytest.mark.parametrize("device", VENDORS)
@pytest.mark.parametrize("name", ["softmax-1", "reduce_sum-0", "reductions-int64", "matmul", "conv-3x3"])
def test_the_table_in_float32(name, device):
    case, engine = BY_NAME[name], graphs.open_engine("gpu", simulate=device)
    for arrays in case.inputs():
        want = graphs.run_once(None, case.build, graphs.widened(arrays), case.backward)
        graphs.assert_same(graphs.run(engine, case.build, arrays, case.backward), want, case.tolerance)
    assert not any("mma" in launch.name for launch in engine.launches())
    engine.close()


@pytest.mark.parametrize("device", backends.SIMULATED_DEVICES)
def test_every_listed_device_has_kernels_within_its_limits(device):
    engine, case = graphs.open_engine("gpu", simulate=device), BY_NAME["conv-deep"]
    launches = graphs.planned(engine, case.build, next(case.inputs()), True, precision="float16")
    target = engine.runtime.backend.target
    assert max(launch.group_size for launch in launches) <= target.largest_group
    has_units = re.match(r"nvidia|amd-(rdna[34]|mi)|intel-arc", device)
    assert any("mma" in launch.name for launch in launches) == bool(has_units)


def wide_sums(x):
    return [ir.reduce_sum(x, [0]), ir.reduce_sum(x, [1])]


@pytest.mark.parametrize("device", ["intel-iris-xe", "amd-rdna2-rocm", "amd-mi100"])
def test_shuffles_stay_within_the_narrowest_sub_group(device, monkeypatch):
    """The driver suggests twice that size, which a kernel must not rely on."""
    x = normal(300, 900)
    want = [x.sum(0, keepdims=True), x.sum(1, keepdims=True)]

    def use(paths):
        monkeypatch.setattr(GpuBackend, "intrinsics", lambda backend: paths(backend.target))
        return graphs.run_once("gpu", wide_sums, [x], simulate=device)

    def too_wide(target):
        shuffle = gpu_intrinsics.candidates(target)[0]
        return [replace(shuffle, lanes=2 * shuffle.lanes)]

    got = use(lambda target: gpu_intrinsics.candidates(replace(target, subgroup_size=2 * target.subgroup_size)))
    graphs.assert_same(got, want)
    assert any(np.isnan(sums).all() for sums in use(too_wide))


def test_a_matrix_unit_of_another_width_fails_in_simulation(monkeypatch):
    monkeypatch.setattr(
        GpuBackend, "intrinsics", lambda x: gpu_intrinsics.candidates(replace(x.target, subgroup_size=16))
    )
    arrays = [normal(72, 37), normal(37, 72)]
    (product,) = graphs.run_once("gpu", ir.matmul, arrays, precision="bfloat16", simulate="intel-arc-a580")
    assert np.isnan(product).all()


def small_resnet():
    x = nn.Input("x", (None, 3, 12, 12))
    y = nn.relu(nn.BatchNorm()(nn.Conv2d(16, 3, padding=1)(x)))
    y = y + nn.relu(nn.Conv2d(16, 3, padding=1)(y))
    return nn.build(x, nn.Dense(5)(nn.flatten(y)))


@pytest.mark.parametrize("device", VENDORS)
def test_mixed_precision_trains_on_the_matrix_units(device, monkeypatch):
    network, x, labels = small_resnet(), normal(4, 3, 12, 12), [0, 1, 2, 4]
    want = claret.TrainSession(network, device="cpu").gradients(x, labels)
    monkeypatch.setenv("CLARET_SIMULATE", device)
    session = claret.TrainSession(network, device="opencl", precision="mixed", loss_scale=64)
    with session.trace() as timeline:
        got = session.gradients(x, labels)
    on_units = sum(span.flops for span in timeline.spans if "mma" in span.name)
    assert on_units >= 0.9 * sum(span.flops for span in timeline.spans) if device in WITH_UNITS else not on_units
    flat = [np.concatenate([gradients[name].ravel() for name in want]) for gradients in (got, want)]
    assert np.linalg.norm(flat[0] - flat[1]) < 0.02 * np.linalg.norm(flat[1])


def dense(scale=1):
    return model("(float[N, 40] x) => (float[N, 24] y) { y = MatMul(x, w) }", w=normal(40, 24, seed=1) * scale)


@pytest.mark.parametrize(("inputs", "weights"), [(1e6, 1e-4), (1e-3, 1e6)])
def test_an_operand_that_float16_cannot_hold_is_not_rounded(inputs, weights, monkeypatch):
    monkeypatch.setenv("CLARET_SIMULATE", "nvidia-h100")
    x = normal(5, 40) * inputs
    got = claret.Session(dense(weights), "opencl", precision="float16").run(x)["y"]
    graphs.assert_same([got], serve(dense(weights), {"x": x}), 2e-3)


BROKEN = """
import claret
from claret.session.cli.reports import print_devices
from tests.kernels.test_intrinsics import GpuBackend, dense, gpu_intrinsics, graphs, normal, serve

GpuBackend.intrinsics = lambda self: [x for x in gpu_intrinsics.candidates(self.target) if x.self_test == "matmul"]
x = normal(5, 40)
with claret.Session(dense(), "opencl", precision="float16") as session, session.trace() as timeline:
    graphs.assert_same([session.run(x)["y"]], serve(dense(), {"x": x}), 2e-3)
print(*(span.name for span in timeline.spans))
print_devices()
"""
LOAD, MULTIPLY = "const int g = lane / 4, t = lane % 4;", "*sum += row[k] * col[k];"


@pytest.mark.parametrize(
    ("right", "wrong", "reason", "kernel"),
    [
        (LOAD, "const int g = lane / 4, t = 3 - lane % 4 / 2;", "results differ from numpy's", "gpu_mma"),
        (LOAD, LOAD + " *(volatile __global int *)(size_t)k_count = 0;", "crashed", "gpu_mma"),
        (MULTIPLY, "no_such_instruction();", "no_such_instruction", "gpu_gemm"),
    ],
    ids=["wrong", "crashing", "unknown"],
)
def test_a_broken_intrinsic_gives_way_to_the_next(tmp_path, right, wrong, reason, kernel):
    """A copy of the package is broken, since the self-test runs in a process of its own."""
    if reason == "crashed" and devices.choose("opencl").type != "cpu":
        pytest.skip("only a CPU's driver crashes at a bad address")
    path = shutil.copytree(ROOT / "claret", tmp_path / "claret") / "cl_kernels/gpu/simulation.cl"
    assert right in path.read_text()
    path.write_text(path.read_text().replace(right, wrong))
    result = python("-c", BROKEN, cwd=tmp_path, PYTHONPATH=str(ROOT), CLARET_SIMULATE="nvidia-t4")
    assert result.returncode == 0, result.stderr
    assert kernel in result.stdout
    assert re.search(f"does not use mma.sync on float16, with ldmatrix: .*{reason}", result.stdout)
    assert ("uses mma.sync on float16: it passed" in result.stdout) == (kernel == "gpu_mma")


def test_a_self_tests_result_is_kept_for_later_processes(monkeypatch):
    monkeypatch.setenv("CLARET_SIMULATE", "nvidia-h100")
    backend = self_tests.backend_for(devices.choose("opencl"), None)
    shuffle = backend.intrinsics()[0]
    assert backend.self_test_failure(shuffle) == ""
    monkeypatch.setattr(self_tests, "_failures", {})
    monkeypatch.setattr(Helpers, "run", lambda *_: pytest.fail("it was tried again"))
    assert backend.self_test_failure(shuffle) == ""


def test_an_intrinsic_that_cannot_be_tested_is_not_used(monkeypatch, tmp_path):
    monkeypatch.setenv("CLARET_SIMULATE", "amd-mi100")
    backend = self_tests.backend_for(devices.choose("opencl"), None)
    monkeypatch.setenv("CLARET_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(self_tests, "_failures", {})
    monkeypatch.setattr(Helpers, "run", lambda *_: None)
    assert not backend.multiplies_in("float16")
    assert not (tmp_path / "self_tests").exists()


def test_an_unknown_device_cannot_be_simulated(monkeypatch):
    monkeypatch.setenv("CLARET_SIMULATE", "nvidia-h10")
    with pytest.raises(claret.InputError, match="nvidia-h100"):
        claret.Session(dense(), "opencl")


def test_one_launch_updates_many_weights():
    y = x = nn.Input("x", (None, 8))
    for _ in range(30):
        y = y + nn.tanh(nn.Dense(8)(y)) * 0.1
    network, batch = nn.build(x, y), (normal(4, 8), [0, 1, 2, 3])
    device, host = (claret.TrainSession(network, device=name, kernels="gpu") for name in ("opencl", "cpu"))
    with device.trace() as timeline:
        device.step(*batch), host.step(*batch)
    assert 0 < sum(any(node == "optimizer" for node, _ in span.origins) for span in timeline.spans) < 10
    graphs.assert_same(list(device.weights().values()), list(host.weights().values()), 1e-4, floor=1e-5)


def test_each_kernel_and_form_of_an_integer_instruction_matches_numpy(monkeypatch):
    dot = next(path for path in intrinsics.candidates(("avx2",), 8) if path.small_code)
    monkeypatch.setattr(CpuBackend, "integer_dot", lambda _: dot)
    launches = graphs.launches_of(lambda: self_test_graphs.run_self_test(graphs.open_engine("cpu").runtime, dot))
    forms = {
        (launch.name.rsplit("_", 2)[0], code)
        for launch in launches
        for code in (dot.code, dot.small_code, *dot.short_codes)
        if code in launch.source
    }
    small = {(name, dot.small_code) for name in ("cpu_gemm", "cpu_quantized_row")}
    assert forms == {("cpu_gemm", dot.code), *small, *(("cpu_blocks", code) for code in dot.short_codes)}


@pytest.mark.parametrize("form", ["code", "small_code", "signed_code", "short_codes"])
def test_the_self_test_of_an_integer_instruction_finds_a_fault_in_each_form(form):
    device = devices.choose("opencl")
    backend = self_tests.backend_for(device, "cpu")
    dot = next((x for x in backend.intrinsics() if "AVX2" in x.name), None)
    if not (dot and getattr(dot, form)):
        pytest.skip("the processor lacks it")
    code = getattr(dot, form)
    broken = (code[0], "") if form == "short_codes" else code.replace("vpaddd", "vpaddw")

    def run(dot):
        return devices.run_self_test(device.index, backend.self_test_program(dot), backend.build_options)

    assert run(dot) == b"1"
    with pytest.raises(RuntimeError, match="right result"):
        run(dataclasses.replace(dot, **{form: broken}))
