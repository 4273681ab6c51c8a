"""Oclgrind finds the races, overruns, divergent barriers and misalignment that a CPU driver forgives."""

import os
import platform
import sys

import pytest

from tests.support.processes import ROOT, python

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="Oclgrind has a wheel only for Linux x86-64"
)
SETTINGS = {
    "DATA_RACES": "1",
    "UNIFORM_WRITES": "1",
    "MAX_WGSIZE": "256",
    "LOCAL_MEM_SIZE": "32768",
    "NUM_THREADS": "1",
}


def check(*work, **settings):
    environment = {f"OCLGRIND_{name}": value for name, value in (SETTINGS | settings).items()} | {
        "CLARET_GPU_BUILD_OPTIONS": ""
    }
    environment["OCL_ICD_VENDORS"] = str(next(ROOT.joinpath(sys.prefix).glob("lib/*/site-packages/pyopencl/.libs")))
    environment["XDG_DATA_HOME"] = os.devnull  # an installed PoCL's LLVM would crash Oclgrind's
    result = python("-m", "tests.kernels.under_oclgrind", *work, cwd=ROOT, **environment)
    assert (result.returncode, result.stderr) == (0, ""), (
        f"{result.stdout[-60:]}\n{result.stderr[:2000]}\n{result.stderr[-2000:]}"
    )


@pytest.mark.slow
@pytest.mark.parametrize("share", range(8))
def test_the_case_table_is_clean(share):
    check("table", share, 8)


@pytest.mark.parametrize("side", [2, 4])
def test_winograd_and_its_gradients_are_clean(side):
    check("winograd", side)


@pytest.mark.parametrize("device", ["nvidia-h100", "amd-mi250x", "intel-arc-b580"])
def test_the_simulated_intrinsics_are_clean(device):
    check("special", device, LOCAL_MEM_SIZE="131072")  # the simulation keeps fragments there


@pytest.mark.parametrize("device", [pytest.param("nvidia-h100", marks=pytest.mark.slow), "intel-iris-xe"])
def test_the_kernels_for_decoding_are_clean(device):
    check("decoding", device)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "head"), [("nvidia-h100", 24), ("amd-rdna3-rocm", 128), ("intel-arc-a580", 24), ("intel-iris-xe", 8)]
)
def test_attention_and_its_gradients_are_clean(device, head):
    check("attention", device, head, LOCAL_MEM_SIZE="131072")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "weight"), [("intel-iris-xe", "ONNX"), ("amd-rdna2-rocm", "Q5_1"), ("amd-rdna3-rocm", "Q4_0")]
)
def test_a_prompt_on_quantized_weights_is_clean(device, weight):
    check("prompt", device, weight, LOCAL_MEM_SIZE="131072")


def test_a_training_step_is_clean():
    check("step")


def test_a_planted_race_fails():
    with pytest.raises(AssertionError, match="data race"):
        check("planted", "gpu/butterfly.cl", "barrier(CLK_LOCAL_MEM_FENCE);", "")


def test_a_planted_overrun_fails():
    with pytest.raises(AssertionError, match=r"Invalid (read|write)"):
        check("planted", "gpu/rows.cl", "lanes = LEAST(col_end - col, W)", "lanes = W")
