"""Each template's header lists exactly the macros that it takes from Python."""

import re

import pytest

from claret.cl_kernels.codegen import source
from claret.runtime import ir
from tests.kernels.cases import CASES
from tests.support import graphs
from tests.support.models import normal
from tests.support.processes import ROOT

FILES = sorted(f"{path.parent.name}/{path.name}" for path in (ROOT / "claret" / "cl_kernels").rglob("*.cl"))
TEMPLATES = [path for path in FILES if re.search(r"KERNEL \{$|^__kernel", source.read(path), re.MULTILINE)]
OF_OPENCL = {"INFINITY", "NAN", "CLK_LOCAL_MEM_FENCE", "CLK_GLOBAL_MEM_FENCE", "OPENCL", "EXTENSION"}


def code(path):
    return re.sub(r'//.*|/\*.*?\*/|"[^"\n]*"', "", source.read(path)).replace("\\\n", "")


def defined(path):
    return set(re.findall(r"^#define (\w+)", code(path), re.MULTILINE))


COMMON = {"W", *source.header("codegen/prelude.cl"), *defined("codegen/prelude.cl"), *defined("gpu/prelude.cl")}


def words(path):
    """Without macros' parameters, and what is pasted together."""
    found = set()
    for line in code(path).splitlines():
        parameters = re.match(r"#define \w+\((.*?)\)", line)
        found |= set(re.findall(r"(?<![#\w])\w+\b(?!##)", line)).difference(
            parameters[1].split(", ") if parameters else ()
        )
    return found


def pasted(path):
    """From each name that ## can make, to the word that it is made of."""
    text, operands = code(path), {word for word in words(path) if word.isupper()} | {"n"}
    forms = {"{}" + suffix for suffix in re.findall(r"##(_\w+)", text)}
    forms |= {prefix + "{}" for prefix in re.findall(r"(\w+_)##", text)}
    return {form.format(word): word for form in forms for word in operands}


@pytest.mark.parametrize("path", TEMPLATES)
def test_a_header_lists_what_its_template_reads(path):
    header, made = set(source.header(path)), pasted(path)
    operands = {made[name] for name in (header | defined(path)) & made.keys()}
    read = {word for word in words(path) if re.fullmatch(r"[A-Z][A-Z\d_]*", word)}
    assert read - defined(path) - COMMON - OF_OPENCL - operands - header == set()
    assert header - words(path) - made.keys() == set()


def test_a_header_lists_the_names_that_are_pasted_together(monkeypatch):
    given, instantiate = {}, source.instantiate

    def record(path, defines):
        given.setdefault(path, set()).update(re.sub(r"_\d+$", "_n", name.partition("(")[0]) for name in defines)
        return instantiate(path, defines)

    monkeypatch.setattr(source, "instantiate", record)
    for engine in map(graphs.open_engine, graphs.BACKENDS):
        for case in CASES:
            if case.name.startswith(("attention", "conv-depthwise", "conv-1d", "softmax")):
                graphs.planned(engine, case.build, next(case.inputs()), case.backward)
    engine = graphs.open_engine("gpu", simulate="nvidia-h100")
    graphs.planned(engine, ir.matmul, [normal(72, 72)] * 2, precision="float16")
    assert {"cpu/attention.cl", "cpu/rows.cl", "common/window.cl", "gpu/gemm.cl", "gpu/mma.cl"} <= given.keys()
    for path in given.keys() & TEMPLATES:
        assert (given[path] & pasted(path).keys()) - source.header(path).keys() == set(), path


def test_a_launcher_that_leaves_a_macro_out_is_told():
    with pytest.raises(TypeError, match=r"gpu/map\.cl takes the macros HAS_ROWS,"):
        source.instantiate("gpu/map.cl", {"SPLIT_ROW": "", "BODY": ""})
