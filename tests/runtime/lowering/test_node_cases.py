"""ONNX's node tests: all of them on numpy, and one for each op on OpenCL."""

import inspect
import os
import runpy
from pathlib import Path

import numpy as np
import pytest
from onnx import defs, helper
from onnx.backend.test.runner import Runner

import claret
from claret import onnx_backend
from claret.runtime.lowering.registry import LOWERINGS
from tests.runtime.lowering.known_failures import is_known_failure
from tests.support.node_cases import arrays, node_cases
from tests.support.side_by_side import naming, run_side_by_side


def failure(case):
    try:
        for inputs, outputs in case.data_sets:
            got = onnx_backend.run_model(case.model, arrays(inputs))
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


def cases_for_opencl():
    """The first case of each op that has one. With CLARET_TEST_ALL_CASES, all of them."""
    chosen = {}
    for name, case in sorted(node_cases().items()):
        if not is_known_failure(name):
            chosen.setdefault(
                name if os.environ.get("CLARET_TEST_ALL_CASES") else case.model.graph.node[0].op_type, name
            )
    return list(chosen.values())


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
@pytest.mark.parametrize("share", range(2))
def test_every_op_on_opencl(share, kernels):
    cases = {name: node_cases()[name] for name in cases_for_opencl()[share::2]}
    assert len(cases) > 80

    def feeds(case):
        return dict(zip((x.name for x in case.model.graph.input), arrays(case.data_sets[0][0]), strict=True))

    results = run_side_by_side({name: (case.model, feeds(case)) for name, case in cases.items()}, kernels=kernels)
    for name, case in cases.items():
        with np.errstate(all="ignore"), naming(name):
            Runner.assert_similar_outputs(arrays(case.data_sets[0][1]), results[name], case.rtol, case.atol)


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
    script = runpy.run_path(str(Path(__file__).parents[3] / "ci" / "ops_page.py"))
    assert script["PATH"].read_text() == script["page"](), "run: python ci/ops_page.py"


def test_the_backend_runs_a_lone_node():
    (y,) = onnx_backend.run_node(helper.make_node("Sub", ["a", "b"], ["y"]), [np.float32([3, 4]), np.float32([1])])
    np.testing.assert_array_equal(y, np.float32([2, 3]), strict=True)
    assert not onnx_backend.supports_device("CUDA")
