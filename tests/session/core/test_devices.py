import numpy as np
import pytest

import claret
from tests.support.models import mlp
from tests.support.processes import NO_DRIVER, ROOT, python

TRAIN = """
import sys, claret
from tests.support.models import mlp, normal
for _ in range(2):
    session = claret.TrainSession(mlp(), device=sys.argv[1])
    losses = [session.step(normal(3, 5), [0, 1, 2]) for _ in range(5)]
    assert losses[-1] < losses[0]
    assert {record.device for record in session.placement()} == {"cpu"}
"""


def test_without_a_driver_auto_trains_on_numpy_and_says_so_once():
    result = python("-c", TRAIN + "assert claret.devices() == []", "auto", cwd=ROOT, **NO_DRIVER)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("running on numpy, because no OpenCL driver was found") == 1
    assert "`claret driver install`" in result.stderr
    assert "times as long" in result.stderr


def test_numpy_by_choice_is_silent_and_imports_no_driver_or_peer():
    result = python("-c", TRAIN + "assert not {'pyopencl', 'torch'} & sys.modules.keys()", "cpu", cwd=ROOT)
    assert result.returncode == 0, result.stderr
    assert "numpy" not in result.stderr


def test_importing_claret_loads_nothing_heavy():
    result = python("-c", "import sys, claret.session.cli.app; print({'onnx', 'numpy', 'pyopencl'} & set(sys.modules))")
    assert result.stdout == "set()\n"


def test_optimizers_load_no_onnx():
    assert python("-c", "import sys, claret.optim; print('onnx' in sys.modules)").stdout == "False\n"


def test_running_a_plain_model_loads_no_library_for_text_or_tables(tmp_path):
    x = claret.nn.Input("x", (None, 2))
    claret.nn.build(x, claret.nn.gelu(claret.nn.Dense(3)(x))).save(tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", np.ones((1, 2), np.float32))
    program = (
        "import sys; from claret.session.cli.app import app; app(standalone_mode=False);"
        "print({'tokenizers', 'jinja2', 'pyarrow', 'scipy', 'onnx_ir'} & sys.modules.keys())"
    )
    result = python("-c", program, "run", tmp_path / "model.onnx", "--input", tmp_path / "x.npy", "--device", "cpu")
    assert result.stdout.endswith("set()\n"), result.stderr


def test_every_public_name_loads():
    assert all(getattr(claret, name) for name in claret.__all__)


def test_the_environment_gives_defaults_and_arguments_override_them(monkeypatch):
    monkeypatch.setenv("CLARET_DEVICE", "cpu")
    assert claret.Session(mlp()).device is None
    usable = next(device for device in claret.devices() if not device.problem)
    assert claret.Session(mlp(), device=usable.id).device == usable
    monkeypatch.setenv("CLARET_KERNELS", "tpu")
    with pytest.raises(claret.InputError, match="'tpu'"):
        claret.Session(mlp())


def test_a_missing_linker_gives_numpy_and_the_cure_instead_of_an_abort(tmp_path):
    if not claret.Session(mlp()).device.driver.startswith("3."):
        pytest.skip("only PoCL 3 calls the linker")
    folders = dict.fromkeys(["PATH", "POCL_CACHE_DIR", "XDG_DATA_HOME"], str(tmp_path))
    result = python("-c", TRAIN, "auto", cwd=ROOT, **folders)
    assert result.returncode == 0, result.stderr
    assert "install binutils" in result.stderr
