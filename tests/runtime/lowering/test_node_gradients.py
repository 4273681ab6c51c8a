"""The gradient of every float case among ONNX's node tests, against finite differences."""

import re

import claret
from claret.runtime.lowering.registry import LOWERINGS
from tests.runtime.lowering.single_ops import CASES
from tests.support.differences import check_gradients
from tests.support.node_cases import arrays, node_cases


def every_case():
    for name, case in node_cases().items():
        names = [value.name for value in case.model.graph.input]
        yield name, case.model, dict(zip(names, arrays(case.data_sets[0][0]), strict=False))
    for name, case in CASES.items():
        yield name, *case


def test_every_gradient_that_the_registry_claims_matches_finite_differences():
    failures, proven = {}, []
    for name, proto, inputs in every_case():
        ops = {op.op_type for op in claret.load(proto).structure.main.walk()}
        if any(LOWERINGS[op].route in ("numpy", "reference") and not LOWERINGS[op].gradient for op in ops):
            continue
        try:
            if check_gradients(proto, inputs):
                proven.append(ops)
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {' '.join(str(error).split())[:250]}"
    assert failures == {}
    assert len(proven) > 1400
    claimed = {op for op, entry in LOWERINGS.items() if entry.gradient}
    # Rounding has no differences to compare with; test_quantization.py checks what passes straight through it.
    assert {op for op in claimed - set().union(*proven) if not re.search("Quantize|Integer|QLinear", op)} == set()
    assert [ops for ops in proven if ops.isdisjoint(claimed)] == []
