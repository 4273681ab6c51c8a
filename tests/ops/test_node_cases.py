"""ONNX's node tests: all of them on numpy, and a fixed sample on OpenCL."""

import inspect
import os
import runpy
import zlib
from pathlib import Path

import numpy as np
import pytest
from onnx import defs, helper
from onnx.backend.test.runner import Runner

import claret
from claret import onnx_backend
from claret.runtime.lowering.registry import LOWERINGS
from tests.ops.known_failures import is_known_failure
from tests.support.node_cases import arrays, node_cases

ONE_IN = int(os.environ.get("CLARET_TEST_ONE_IN", "32"))


def failure(case, **options):
    try:
        for inputs, outputs in case.data_sets:
            got = onnx_backend.run_model(case.model, arrays(inputs), **options)
            with np.errstate(all="ignore"):
                Runner.assert_similar_outputs(arrays(outputs), list(got), case.rtol, case.atol)
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[:300]}"
    return None


def test_every_case_on_numpy(monkeypatch):
    monkeypatch.setenv("CLARET_DEVICE", "cpu")
    results = {name: failure(case) for name, case in node_cases().items()}
    assert len(results) > 1500
    assert {name: problem for name, problem in results.items() if problem and not is_known_failure(name)} == {}
    assert [name for name, problem in results.items() if not problem and is_known_failure(name)] == []


@pytest.mark.parametrize("share", range(4))
def test_a_sample_on_opencl(monkeypatch, share):
    monkeypatch.setenv("CLARET_DEVICE", "opencl")
    sample = [name for name in node_cases() if zlib.crc32(name.encode()) % ONE_IN == 0 and not is_known_failure(name)]
    results = {name: failure(node_cases()[name], kernels=("cpu", "gpu")[share % 2]) for name in sample[share::4]}
    assert results
    assert {name: problem for name, problem in results.items() if problem} == {}


def test_the_reference_implementation_serves_few_cases():
    def uses_reference(case):
        return any(LOWERINGS[op.op_type].route == "reference" for op in claret.load(case.model).structure.main.walk())

    assert sum(map(uses_reference, node_cases().values())) <= 0.05 * len(node_cases())


def test_lowerings_accept_the_attributes_of_every_opset():
    missing = set()
    for schema in defs.get_all_schemas_with_history():
        if schema.domain or schema.name not in LOWERINGS:
            continue
        if schema.since_version < 7 and defs.get_schema(schema.name, 7).since_version != schema.since_version:
            continue
        parameters = inspect.signature(inspect.unwrap(LOWERINGS[schema.name].lower)).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            missing |= {f"{schema.name}-{schema.since_version}.{x}" for x in schema.attributes if x not in parameters}
    assert missing == set()


def test_the_ops_page_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "ci" / "ops_page.py"))
    assert script["PATH"].read_text() == script["page"](), "run: python ci/ops_page.py"


def test_the_backend_runs_a_lone_node():
    (y,) = onnx_backend.run_node(helper.make_node("Sub", ["a", "b"], ["y"]), [np.float32([3, 4]), np.float32([1])])
    np.testing.assert_array_equal(y, np.float32([2, 3]), strict=True)
    assert not onnx_backend.supports_device("CUDA")
