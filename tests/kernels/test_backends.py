"""A back end and a pass can be added from outside, and nothing beyond `cl_kernels` knows the two that exist."""

import dataclasses
import re

import numpy as np
import pytest

import claret
from claret.cl_kernels import backends
from claret.cl_kernels.codegen.body import Apply, Body, Store, load
from claret.cl_kernels.common import gemm
from claret.cl_kernels.gpu.backend import GpuBackend
from claret.geometry import FLOAT32
from claret.runtime import ir
from claret.runtime.compiler import pipeline
from claret.runtime.compiler.rewrite import Rules, op, value
from claret.runtime.ir.node import PRIMITIVES, Primitive, several_results
from claret.runtime.lowering.registry import LOWERINGS
from tests.support.models import cnn, model, normal, serve
from tests.support.processes import ROOT

NAIVE_GEMM = """
KERNEL {
    BEGIN
    const int lanes = 1, part = 0;
    idx batch = ITEM;
    if (batch >= items) return;
    PEEL(col, batch, col_count);
    PEEL(row, batch, row_count);
    SPLIT_BATCH
    SPLIT_ROW
    float root = 0;
    for (idx k = 0; k < k_count; k++)
        root += A[A_BATCH(batch) + A_ROW(row) + A_K(k)] * B[B_BATCH(batch) + B_K(k) + B_COL(col)];
    EPILOGUE
    END
}
"""

SUM_AND_DIFFERENCE = Primitive(
    "sum_and_difference",
    ir.Kind.OPAQUE,
    lambda a, b, result: (a + b, a - b)[result],
    lambda g, y, a, b, result: [g, -g if result else g],
)
del PRIMITIVES[SUM_AND_DIFFERENCE.name]


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """It has a GEMM of its own, keeps images channels first, and leaves sums to numpy."""
    (template := tmp_path / "toy" / "naive.cl").parent.mkdir()
    template.write_text(NAIVE_GEMM)

    class Toy(GpuBackend):
        name = "toy"
        pads_in_loads = False

        def unsupported_reason(self, op, result, operands, attrs):
            return "it is only a toy" if op == "sum" else super().unsupported_reason(op, result, operands, attrs)

        def image_order(self, rank):
            return tuple(range(rank))

        def launch_gemm(self, recorder, body, work):
            kernel, b = recorder.kernel(str(template), width=1), work.b
            gemm.define_loops(kernel, body, work)
            gemm.define_sums(kernel, body, work, split_k=1)
            gemm.define_a(kernel, work)
            gemm.define_offset(kernel, "B_BATCH", b, work.batch_axes, b.offset)
            gemm.define_offset(kernel, "B_K", b, work.b_k_axes)
            gemm.define_offset(kernel, "B_COL", b, range(b.ndim - 1, b.ndim))
            kernel.define(A=kernel.pointer(work.a.storage), B=kernel.pointer(b.storage))
            kernel.launch_items(work.batches * work.rows * work.cols)

        def launch_opaque(self, recorder, op, results, operands, attrs):
            if op != SUM_AND_DIFFERENCE.name:
                return super().launch_opaque(recorder, op, results, operands, attrs)
            values = [Apply(FLOAT32, code, operands=tuple(map(load, operands))) for code in ("{0} + {1}", "{0} - {1}")]
            body = Body(tuple(Store(values[at], view) for at, view in results.items()))
            return self.launch_elementwise(recorder, body, operands[0].shape)

    monkeypatch.setitem(backends.BACKENDS, Toy.name, Toy)


def test_a_toy_backend_runs_and_trains(toy):
    x, labels = normal(4, 2, 6, 5), [0, 1, 2, 0]
    with claret.TrainSession(cnn(), device="opencl", kernels="toy") as session:
        with session.trace() as timeline:
            np.testing.assert_allclose(session.run(x)["y"], serve(cnn(), {"x": x})[0], atol=1e-5)
        assert {span.name.split("_")[0] for span in timeline.spans if span.flops} == {"toy"}
        assert {(p.op, p.reason) for p in session.placement() if p.device == "cpu"} >= {
            ("GlobalAveragePool", "it is only a toy")
        }
        got, want = session.gradients(x, labels), claret.TrainSession(cnn(), device="cpu").gradients(x, labels)
    for name, gradient in want.items():
        np.testing.assert_allclose(got[name], gradient, atol=1e-5)


@pytest.mark.parametrize("options", [{"device": "cpu"}, {"device": "opencl", "kernels": "toy"}])
def test_one_launch_makes_several_results(toy, monkeypatch, options):
    def lower(_, a, b):
        return several_results(SUM_AND_DIFFERENCE, (a, b), *[(a.shape, a.dtype)] * 2)

    monkeypatch.setitem(LOWERINGS, "Split", dataclasses.replace(LOWERINGS["Split"], lower=lower))
    network = model("(float[2] x) => (float[2] y) { s, d = Split(x, w) y = Mul(s, d) }", w=np.float32([1, 2]))
    x = np.float32([5, 7])
    session = claret.TrainSession(network, claret.losses.MSE(), trainable=["w"], **options)
    with session.trace() as timeline:
        assert session.run(x)["y"].tolist() == [24, 45]
    assert sum(span.activity == "kernel" for span in timeline.spans) == 2 * bool(session.device)
    assert session.gradients(x, np.float32([23, 44]))["w"].tolist() == [-2, -4]


def test_a_recomputed_node_is_not_merged():
    x = ir.placeholder("x", (2,), FLOAT32)
    graph = ir.Graph({"a": ir.exp(x), "b": ir.exp(x), "c": dataclasses.replace(ir.exp(x), recomputed=True)})
    a, b, c = pipeline.simplify_graph(graph).outputs.values()
    assert a is b is not c


@pytest.mark.parametrize("square", ["Pow(c, two)", "Mul(c, c)"])
@pytest.mark.parametrize("axis", [1, 0])
def test_a_spelled_out_layer_norm_is_recognized(monkeypatch, square, axis):
    """With its second mean over another axis, it is none."""
    network = model(
        f"""(float[4, 4] x) => (float[4, 4] y) {{
            two = Constant<value = float {{2}}>() guard = Constant<value = float {{0.001}}>()
            last = Constant<value = int64[1] {{1}}>() other = Constant<value = int64[1] {{{axis}}}>()
            t = Mul(x, w) m = ReduceMean(t, last) c = Sub(t, m) s = {square} v = ReduceMean(s, other)
            e = Add(v, guard) d = Sqrt(e) y = Div(c, d) }}""",
        opset=18,
        w=normal(4, seed=1),
    )
    x, labels, found, normalize = normal(4, 4), normal(4, 4, seed=2), [], ir.normalize
    monkeypatch.setattr(ir, "normalize", lambda *arguments: found.append(1) or normalize(*arguments))

    def trainer():
        return claret.TrainSession(network, claret.losses.MSE(), trainable=["w"], device="cpu")

    np.testing.assert_allclose(trainer().run(x)["y"], serve(network, {"x": x})[0], atol=1e-5)
    got = trainer().gradients(x, labels)["w"]
    assert bool(found) == (axis == 1)
    monkeypatch.setattr(pipeline, "PASSES", [each for each in pipeline.PASSES if each.stage != "recognize"])
    np.testing.assert_allclose(got, trainer().gradients(x, labels)["w"], atol=1e-5)


def test_a_pass_before_differentiation_gives_its_primitives_gradient(monkeypatch):
    """Written out, the derivative of log(exp(x)) is NaN once exp overflows."""
    network = model("(float[N, 2] x) => (float[N, 2] y) { t = Mul(x, w) e = Exp(t) y = Log(e) }", w=np.float32([1, 2]))
    x, labels = np.float32([[100, 1]]), np.zeros((1, 2), np.float32)
    cancel = Rules((op("log", op("exp", value("x"))), lambda x: x))
    added = pipeline.Pass("recognize", "cancel", lambda graph, _: cancel(graph))
    monkeypatch.setattr(pipeline, "PASSES", [added, *pipeline.PASSES])
    session = claret.TrainSession(network, claret.losses.MSE(), trainable=["w"], device="cpu")
    assert session.run(x)["y"].tolist() == [[100, 2]]
    assert session.gradients(x, labels)["w"].tolist() == [10000, 2]


def test_patterns_with_one_name_match_one_node():
    a, b = (ir.placeholder(name, (2,), np.dtype(np.float32)) for name in "ab")
    rules = Rules((op("subtract", value("x"), value("x")), lambda x: x * 0))
    assert (rules.replacement(a - b), rules.replacement(a - a).op.name) == (None, "multiply")


def test_nothing_outside_the_kernels_asks_which_backend_it_has():
    asking = re.compile(r"backend\.name|target\.type|CpuBackend|GpuBackend")
    others = [path for path in (ROOT / "claret").rglob("*.py") if "cl_kernels" not in path.parts]
    assert others
    assert [path.name for path in others if asking.search(path.read_text())] == []
