"""Joins small models into one, whose kernels then share programs. Alone, each would pay a program's fixed cost."""

from collections import defaultdict
from contextlib import contextmanager

from onnx import compose, helper

import claret


def run_side_by_side(cases, **options):
    """From a model and its inputs for each name to its outputs, as a list."""
    by_opsets, results = defaultdict(list), {}
    for name, (proto, _) in cases.items():
        by_opsets[frozenset((x.domain, x.version) for x in proto.opset_import)].append(name)
    for opsets, names in by_opsets.items():
        joined = helper.make_model(helper.make_graph([], "joined", [], []))
        joined.ClearField("opset_import")
        joined.opset_import.extend(helper.make_opsetid(*opset) for opset in opsets)
        for name in names:
            joined.graph.MergeFrom(compose.add_prefix_graph(cases[name][0].graph, f"{name}/"))
        with claret.Session(joined, "opencl", **options) as session:
            outputs = session.run({f"{name}/{key}": x for name in names for key, x in cases[name][1].items()})
        results |= {name: [x for key, x in outputs.items() if key.startswith(f"{name}/")] for name in names}
    return results


@contextmanager
def naming(case):
    try:
        yield
    except AssertionError as error:
        error.add_note(f"in the case {case}")
        raise
