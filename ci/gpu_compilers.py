"""Calls the compiler of each maker's OpenCL driver, from the folder that ci/fetch-compilers fills.

    python gpu_compilers.py CHIP FILE.cl OPTION ...

That prints the machine code, with the compiler's account of it. The libraries get a process of their own, since AMD's
needs a newer C library than the system may have, and any of them may crash.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_LIBRARIES = "sid/usr/lib/x86_64-linux-gnu"


class BuildError(Exception):
    """The message is the compiler's."""


def maker_of(chip):
    return "nvidia" if chip.startswith("sm_") else "amd" if chip.startswith("gfx") else "intel"


def folder():
    return Path(os.environ["CLARET_COMPILERS"]).absolute()


def compile_for(chip, path, options):
    """The listing of a source file."""
    loader = _loader() if maker_of(chip) == "amd" else []
    return _run(*loader, os.path.realpath(sys.executable), "-I", "-S", __file__, chip, path, *options.split())


def _for_nvidia(chip, path, options, scratch):
    """The driver's front end makes PTX through an exported, undocumented function."""
    library = ctypes.CDLL(_find("nvidia/**/libnvidia-nvvm.so.*.*"))
    text = path.read_bytes()
    log = ctypes.c_char_p()
    ptx = ctypes.c_char_p()
    words = " ".join([*options, "-cl-nv-arch", chip, "-nv-m64", "-cl-nv-cstd=CL1.2"]).encode()
    texts = ctypes.byref(ctypes.c_char_p(text))
    lengths = ctypes.byref(ctypes.c_size_t(len(text)))
    if library.NvCliCompileProgram(texts, 1, lengths, words, ctypes.byref(log), ctypes.byref(ptx)):
        raise BuildError((log.value or b"").decode(errors="replace"))
    (scratch / "ptx").write_bytes(ptx.value)
    account = _run(_find("cuda/**/bin/ptxas"), "-v", f"-arch={chip}", scratch / "ptx", "-o", scratch / "cubin")
    return account + _run(_find("cuda/**/bin/nvdisasm"), "-c", scratch / "cubin")


class _Comgr:
    """AMD's code object manager. The numbers are those of amd_comgr.h."""

    SOURCE, LOG = 1, 5
    OPENCL_1_2 = 1
    TO_BITCODE_WITH_LIBRARIES, LINK_BITCODE, TO_ASSEMBLY = 12, 3, 5

    def __init__(self, chip):
        os.environ["AMD_COMGR_CACHE"] = "0"
        self._library = ctypes.CDLL(_find(f"{_LIBRARIES}/libamd_comgr.so.3"))
        self._isa = f"amdgcn-amd-amdhsa--{chip}".encode()

    def source(self, text):
        data = self._create("create_data", self.SOURCE)
        self._call("set_data", data, ctypes.c_size_t(len(text)), text)
        self._call("set_data_name", data, b"kernel.cl")
        data_set = self._create("create_data_set")
        self._call("data_set_add", data_set, data)
        return data_set

    def do(self, action, inputs, *options):
        info = self._create("create_action_info")
        words = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
        self._call("action_info_set_option_list", info, words, ctypes.c_size_t(len(options)))
        self._call("action_info_set_language", info, self.OPENCL_1_2)
        self._call("action_info_set_isa_name", info, self._isa)
        self._call("action_info_set_logging", info, True)
        outputs = self._create("create_data_set")
        if self._call("do_action", action, info, inputs, outputs):
            raise BuildError(self.read(outputs, self.LOG))
        return outputs

    def read(self, data_set, kind):
        data = self._create("action_data_get_data", data_set, kind, ctypes.c_size_t(0))
        size = ctypes.c_size_t()
        self._call("get_data", data, ctypes.byref(size), None)
        text = ctypes.create_string_buffer(size.value)
        self._call("get_data", data, ctypes.byref(size), text)
        return text.raw.decode(errors="replace")

    def _create(self, function, *arguments):
        handle = ctypes.c_uint64()
        self._call(function, *arguments, ctypes.byref(handle))
        return handle

    def _call(self, function, *arguments):
        return getattr(self._library, f"amd_comgr_{function}")(*arguments)


def _for_amd(chip, path, options, scratch):
    """The steps of ROCm's OpenCL runtime. Its precompiled header serves only where comgr is installed."""
    comgr = _Comgr(chip)
    header = "-include", _find("sid/usr/lib/llvm-*/lib/clang/*/include/opencl-c.h", min)
    source = comgr.source(path.read_bytes())
    bitcode = comgr.do(comgr.TO_BITCODE_WITH_LIBRARIES, source, "-O3", *header, *options, "-mllvm", "-amdgpu-prelink")
    linked = comgr.do(comgr.LINK_BITCODE, bitcode)
    assembly = comgr.do(comgr.TO_ASSEMBLY, linked, "-O3", "-mllvm", "-amdgpu-internalize-symbols")
    return comgr.read(assembly, comgr.SOURCE)


def _for_intel(chip, path, options, scratch):
    ocloc = *_loader(), _find("sid/usr/bin/ocloc-*")
    target = "-output", "kernel", "-output_no_suffix", "-out_dir", scratch
    _run(*ocloc, "compile", "-file", path, "-device", chip, "-options", " ".join(options), *target)
    _run(*ocloc, "disasm", "-file", scratch / "kernel.bin", "-device", chip, "-dump", scratch)
    code = [file for file in scratch.glob(".text.*.asm") if "Intel_Symbol_Table" not in file.name]
    return "".join(file.read_text() for file in (scratch / ".ze_info", *code))


def _loader():
    return [_find(f"{_LIBRARIES}/ld-linux-x86-64.so.2"), "--library-path", folder() / _LIBRARIES]


def _find(pattern, choose=max):
    if not (found := list(folder().glob(pattern))):
        raise BuildError(f"{folder()} lacks {pattern}; remove that folder, and run ci/cross-compile")
    return str(choose(found))


def _run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise BuildError((result.stdout + result.stderr).strip() or f"it ended with status {result.returncode}")
    return result.stderr + result.stdout


def main(chip, path, *options):
    compiler = {"nvidia": _for_nvidia, "amd": _for_amd, "intel": _for_intel}[maker_of(chip)]
    with tempfile.TemporaryDirectory() as scratch:
        try:
            print(compiler(chip, Path(path), options, Path(scratch)))
        except BuildError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
