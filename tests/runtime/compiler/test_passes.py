"""The list of passes, and the printer."""

import inspect
import pkgutil
import re

import numpy as np
import pytest

import claret
from claret.runtime import ir
from claret.runtime.compiler import passes, pipeline
from claret.runtime.ir.printer import format_graph
from claret.symbolic import ShapeEnv
from tests.support import graphs, language
from tests.support.models import cnn, model, normal, serve
from tests.support.processes import ROOT

NAMES = [each.name for each in pipeline.PASSES]


def test_the_list_and_the_manual_have_every_pass():
    listed = "".join(inspect.getsource(each.run) for each in pipeline.PASSES)
    assert [x.name for x in pkgutil.iter_modules(passes.__path__) if f" {x.name}." not in listed] == []
    page = (ROOT / "docs" / "architecture.md").read_text()
    assert re.findall(r"^\| ([a-z]+) \| `(\w+)` \|", page, re.MULTILINE) == [each[:2] for each in pipeline.PASSES]


def test_the_printer_shows_symbolic_sizes_and_adds_no_guard():
    env = ShapeEnv([5])
    x = ir.placeholder("x", (*env.symbols, 2), np.dtype(np.float32))
    with ir.originating(ir.Origin("norm", "ReduceSum")):
        y = ir.reduce_sum(x, [0])
    graph = ir.Graph({"y": y}, updates=({"w": ir.constant([1, 2], np.int32)},))
    guards = list(env.guards)
    assert format_graph(graph).splitlines() == [
        "%0: float32[~5, 2] = input(name='x')",
        "%1: float32[1, 2] = sum(%0, axes=(0,))  # ReduceSum node 'norm'",
        "%2: int32[2] = constant(value=[1, 2])",
        "update 'w' = %2",
        "output 'y' = %1",
    ]
    assert env.guards == guards


def test_a_training_step_prints_after_every_pass(monkeypatch, capsys):
    monkeypatch.setenv("CLARET_PRINT_IR", "all")
    session = claret.TrainSession(cnn(), device="opencl", precision="mixed")
    graphs.launches_of(lambda: session.step(normal(4, 2, 6, 5), [0, 1, 2, 0]))
    text = capsys.readouterr().err
    assert set(re.findall(r"^# after (\w+)", text, re.MULTILINE)) == {"lowering", *NAMES} - {"round"}
    assert re.search(r"conv_weight_gradient\(.* on device", text.partition("# after fuse")[2])


def test_printing_makes_no_more_plans(monkeypatch, capsys):
    monkeypatch.setenv("CLARET_PRINT_IR", "lowering, round")
    session = claret.Session(language.fused_decoder(), "cpu", state=language.CACHES)
    for length in 5, 6, 7:
        session.reset_state()
        session.run(dict.fromkeys(["input_ids", "attention_mask"], np.ones((1, length), np.int64)))
        assert ("# after round" in capsys.readouterr().err) == (length == 5)


def test_an_unknown_pass_is_refused(monkeypatch):
    monkeypatch.setenv("CLARET_PRINT_IR", "fusion")
    with pytest.raises(claret.InputError, match=r"'fusion'.*fuse"):
        claret.Session(cnn(), "cpu").run(normal(1, 2, 6, 5))


@pytest.mark.parametrize(
    ("divisor", "divides"), [(2**0.5, False), (-300, False), (0, True), (1e-40, True), (3e38, True), (np.nan, True)]
)
def test_a_division_under_erf_becomes_a_product_where_the_reciprocal_is_accurate(monkeypatch, capsys, divisor, divides):
    monkeypatch.setenv("CLARET_PRINT_IR", "composites")
    network = model("(float[5] x) => (float[5] y) { c = Constant<value_float = 1.0>() t = Div(x, c) y = Erf(t) }")
    network.graph.node[0].attribute[0].f = divisor
    x = np.float32([-1.1, -0.3, 0, 1e-3, 0.9]) * np.float32(divisor or 1)
    got = claret.Session(network, "cpu").run(x)["y"]
    np.testing.assert_allclose(got, serve(network, {"x": x})[0], rtol=1e-6)
    assert ("divide(" in capsys.readouterr().err) == divides
