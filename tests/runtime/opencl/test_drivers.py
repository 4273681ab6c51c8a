"""Finding, ranking and installing drivers."""

import dataclasses
import hashlib
import importlib
import io
import json
import os
import pty
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import onnx
import pytest

import claret
from claret.runtime.opencl import devices, hardware, icd, install
from claret.runtime.opencl.probe import SelfTestResult
from tests.support.models import mlp
from tests.support.processes import NO_DRIVER, python

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def device(name, type, vendor="", compute_units=8, discrete=False, problem="", **more):
    fields = {"name": name, "type": type, "vendor": vendor, "compute_units": compute_units, "discrete": discrete}
    made = dataclasses.replace(claret.devices()[0], **{"platform": vendor} | fields | more)
    made.__dict__["_self_test"] = SelfTestResult(problem)
    return made


def pocl(version, **more):
    return device(f"PoCL {version}", "cpu", platform="Portable Computing Language", driver=version, **more)


def test_devices_are_ranked_by_what_they_can_do(monkeypatch):
    best_first = [
        device("RTX 3090", "gpu", "NVIDIA Corporation", 82, discrete=True),
        device("Arc A580", "gpu", "Intel(R) Corporation", 384, discrete=True),
        device("Iris Xe", "gpu", "Intel(R) Corporation", 96),
        pocl("7.1"),
        pocl("3.0-rc2"),
        device("Xeon", "cpu", "Intel(R) Corporation"),
    ]
    emulators = [device("Intel(R) FPGA Emulation Device", "accelerator", discrete=True), device("llvmpipe", "gpu")]
    for at, expected in enumerate(best_first):
        monkeypatch.setattr(devices, "devices", lambda at=at: emulators + best_first[at:][::-1])
        assert devices.choose("auto").name == expected.name
    monkeypatch.setattr(devices, "devices", lambda: emulators)
    assert (devices.choose("auto"), devices.choose("opencl")) == (None, emulators[0])


def test_a_gpu_whose_driver_fails_gives_way_with_a_warning(monkeypatch, caplog):
    found = [device("RTX 3090", "gpu", "NVIDIA", problem="it crashed"), pocl("7.1")]
    monkeypatch.setattr(devices, "devices", lambda: found)
    assert devices.choose("auto").name == "PoCL 7.1"
    assert "(RTX 3090) cannot be used: it crashed" in caplog.text


def machine(root, *paths, pci=()):
    files = dict.fromkeys(paths, "")
    for slot, (kind, vendor) in enumerate(pci):
        files |= {f"sys/bus/pci/devices/{slot}/class": f"{kind}\n", f"sys/bus/pci/devices/{slot}/vendor": f"{vendor}\n"}
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    return root


def test_a_gpu_without_a_driver_is_named_with_the_cure(tmp_path):
    laptop = machine(tmp_path / "laptop", pci=[("0x030200", "0x10de"), ("0x030000", "0x8086"), ("0x040300", "0x1002")])
    (note,) = hardware.gpus_without_a_driver([device("Iris Xe", "gpu", "Intel(R) Corporation"), pocl("7.1")], laptop)
    assert "NVIDIA GPU is present" in note
    assert "libnvidia-opencl.so.1" in note
    wsl = machine(tmp_path / "wsl", "dev/dxg", "usr/lib/wsl/lib/libcuda.so.1")
    assert "pocl-cuda" in hardware.gpus_without_a_driver([], wsl)[0]
    assert "WSL2" in hardware.gpus_without_a_driver([], machine(tmp_path / "other", "dev/dxg"))[0]
    assert hardware.gpus_without_a_driver([], machine(tmp_path / "server", pci=[("0x030000", "0x1a03")])) == []


def working_library():
    """That of the PoCL which runs the tests."""
    if not (version := devices.choose("opencl").pocl_version):
        pytest.skip("the tests do not run on PoCL")
    loaded = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    paths = [x for x in loaded if Path(x).name.startswith("libpocl-" if version < (4,) else "libpocl.so")]
    return next(x for x in paths if "devices" not in x)


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """A machine on which no driver works: the system has none, and pyopencl's loader cannot find the bundled one."""
    (empty := tmp_path / "empty").mkdir()
    (empty / "sitecustomize.py").write_text(
        "import os\n"
        "put = os.putenv\n"
        "os.putenv = lambda name, value: put(name, b'/nonexistent' if name == b'PYOPENCL_HOME' else value)\n"
    )
    library = working_library()
    for name in "OCL_ICD_VENDORS", "OCL_ICD_FILENAMES":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(empty), os.environ.get("PYTHONPATH")])))
    monkeypatch.setenv("OPENCL_VENDOR_PATH", str(empty))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.chdir(tmp_path)
    return library


def mirror(folder, library):
    """A conda channel whose pocl-cpu names this library. Returns the package's path."""
    index = {"name": "pocl-cpu", "version": "7.1", "build": "0", "build_number": 0, "depends": [], "subdir": "noarch"}
    paths = {"paths_version": 1, "paths": [{"_path": "etc/OpenCL/vendors/pocl.icd", "path_type": "hardlink"}]}
    files = {"info/index.json": json.dumps(index), "info/paths.json": json.dumps(paths)}
    (package := folder / "noarch" / "pocl-cpu-7.1-0.tar.bz2").parent.mkdir(parents=True)
    with tarfile.open(package, "w:bz2") as archive:
        for name, text in (files | {"etc/OpenCL/vendors/pocl.icd": library}).items():
            (entry := tarfile.TarInfo(name)).size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    record = index | {"sha256": hashlib.sha256(package.read_bytes()).hexdigest(), "size": package.stat().st_size}
    (package.parent / "repodata.json").write_text(json.dumps({"packages": {package.name: record}}))
    return package


def claret_command(*arguments, **environment):
    return python("-m", "claret", *arguments, **environment)


@linux_only
def test_an_install_survives_a_broken_download_and_is_found_from_then_on(bare, tmp_path):
    package, command = mirror(tmp_path / "mirror", bare), ["driver", "install", "--channel", tmp_path / "mirror"]
    whole = package.read_bytes()
    package.write_bytes(whole[: len(whole) // 2])
    failed = claret_command(*command)
    assert failed.returncode == 1
    assert "pocl-opencl-icd" in failed.stderr
    assert "Traceback" not in failed.stderr
    assert "claret driver install" in claret_command("devices").stdout

    package.write_bytes(whole)
    done = claret_command(*command)
    assert "the default device is opencl:0" in done.stdout, done.stderr
    assert "works, so nothing was installed" in claret_command(*command).stdout

    package.unlink()
    assert claret_command(*command, "--force").returncode == 1
    onnx.save(mlp(), "model.onnx")
    run = "import claret; claret.Session('model.onnx', 'opencl', fallback=False).run([[1, 2, 3, 4, 5]])"
    assert python("-c", run).returncode == 0
    assert "no OpenCL driver" in python("-c", run, **NO_DRIVER).stderr


@linux_only
@pytest.mark.parametrize("answer", ["y", "n"])
def test_on_a_terminal_a_command_offers_the_install_and_goes_on(bare, tmp_path, answer):
    mirror(tmp_path / "mirror", bare)
    onnx.save(mlp(), "model.onnx")
    script = "import sys; from claret.session.cli import app, drivers; drivers._CHANNEL = './mirror'; app.main()"
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{answer}\n".encode())
    line = [sys.executable, "-c", script, "inspect", "model.onnx"]
    done = subprocess.run(line, stdin=terminal, stderr=terminal, stdout=subprocess.PIPE, text=True, timeout=120)
    shown = os.read(keyboard, 65536).decode()
    os.close(keyboard), os.close(terminal)
    assert "Download PoCL" in shown
    assert f"Placement on {'opencl:0' if answer == 'y' else 'numpy'}" in done.stdout
    assert icd.install_folder().exists() == (answer == "y")


@linux_only
def test_nvidias_library_is_found_without_an_icd_file_and_only_once_with_one(bare, tmp_path):
    def platforms(**environment):
        listing = "import claret; print(*(device.platform for device in claret.devices()), sep=';')"
        return python("-c", listing, LD_LIBRARY_PATH=libraries, **environment).stdout.strip().split(";")

    # A library that only loads PoCL stands in for it.
    stub = ["cc", "-shared", "-o", "libnvidia-opencl.so.1", "-Wl,--no-as-needed", bare]
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    subprocess.run(stub, check=True)
    libraries = f"{tmp_path}:{Path(bare).parent}"
    assert platforms() == ["Portable Computing Language"]
    (tmp_path / "empty" / "nvidia.icd").write_text("libnvidia-opencl.so.1\n")
    assert platforms() == ["Portable Computing Language"]
    assert platforms(**NO_DRIVER) == [""]


def test_other_drivers_stay_visible(monkeypatch):
    monkeypatch.delenv("OCL_ICD_VENDORS", raising=False)
    monkeypatch.setenv("OCL_ICD_FILENAMES", "libintelocl.so")
    (name, libraries), *others = icd.loader_settings().items()
    assert (name, libraries.split(os.pathsep)[0], others) == ("OCL_ICD_FILENAMES", "libintelocl.so", [])


@pytest.mark.parametrize(
    ("system", "machine", "cure"),
    [("darwin", "arm64", "conda install"), ("win32", "ARM64", "GPU's OpenCL"), ("win32", "AMD64", "ordinary terminal")],
)
def test_an_install_that_could_not_work_says_at_once_what_does(monkeypatch, tmp_path, system, machine, cure):
    (tmp_path / "_cl.cpython-312-darwin.so").write_bytes(b"\0/System/Library/Frameworks/OpenCL.framework/OpenCL\0")
    monkeypatch.delenv("OCL_ICD_VENDORS", raising=False)
    monkeypatch.setattr(importlib.import_module("pyopencl").__spec__, "origin", str(tmp_path / "__init__.py"))
    monkeypatch.setattr(icd, "SYSTEM", system)
    monkeypatch.setattr(icd, "install_folder", lambda: tmp_path / "driver")
    monkeypatch.setattr(install.platform, "machine", lambda: machine)
    monkeypatch.setattr(install, "_is_administrator", lambda: True)
    with pytest.raises(claret.DeviceError, match=cure):
        install.install(str(tmp_path / "mirror"), pytest.fail)
    assert not (tmp_path / "driver").exists()


def test_on_windows_the_loader_gets_the_dll_and_the_folder_of_those_it_needs(monkeypatch, tmp_path):
    monkeypatch.delenv("OCL_ICD_VENDORS", raising=False)
    monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)
    monkeypatch.setattr(icd, "SYSTEM", "win32")
    monkeypatch.setattr(icd, "install_folder", lambda: tmp_path)
    monkeypatch.setattr(install.platform, "machine", lambda: "AMD64")
    monkeypatch.setattr(install, "_is_administrator", lambda: False)
    monkeypatch.setattr(install, "_download", lambda _, __, staging, ___: machine(staging, "Library/bin/pocl.dll"))
    monkeypatch.setattr(install, "_device_in_a_new_process", str)
    install.install("a channel", print)
    settings, folder = icd.loader_settings(), tmp_path / "pocl" / "Library" / "bin"
    assert settings["OCL_ICD_FILENAMES"] == str(folder / "pocl.dll")
    assert settings["PATH"].split(os.pathsep)[-1] == str(folder)
