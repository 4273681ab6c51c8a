"""A back end and a pass can be added from outside, and nothing beyond `cl_kernels` knows the two that exist."""

import re

import numpy as np
import pytest

import claret
from claret.cl_kernels import backends
from claret.cl_kernels.common import gemm
from claret.cl_kernels.gpu.backend import GpuBackend
from claret.runtime import ir
from claret.runtime.compiler import pipeline
from claret.runtime.compiler.rewrite import Rules, op, value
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


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """It has a GEMM of its own, keeps images channels first, and leaves sums to numpy."""
    (template := tmp_path / "toy" / "naive.cl").parent.mkdir()
    template.write_text(NAIVE_GEMM)

    class Toy(GpuBackend):
        name = "toy"

        def obstacle(self, op, result, operands, attrs):
            return "it is only a toy" if op == "sum" else super().obstacle(op, result, operands, attrs)

        def image_order(self, rank):
            return tuple(range(rank))

        def launch_gemm(self, recorder, body, work):
            kernel, b = recorder.kernel(str(template)), work.b
            gemm.define_loops(kernel, body, work)
            gemm.define_sums(kernel, body, work, split_k=1)
            gemm.define_a(kernel, work)
            gemm.define_offset(kernel, "B_BATCH", b, work.batch_axes, b.offset)
            gemm.define_offset(kernel, "B_K", b, work.b_k_axes)
            gemm.define_offset(kernel, "B_COL", b, range(b.ndim - 1, b.ndim))
            kernel.define(A=kernel.pointer(work.a.storage), B=kernel.pointer(b.storage))
            kernel.launch_items(work.batches * work.rows * work.cols)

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


def test_a_pass_before_differentiation_gives_its_primitives_gradient(monkeypatch):
    """Written out, the derivative of log(exp(x)) is NaN once exp overflows."""
    network = model("(float[N, 2] x) => (float[N, 2] y) { t = Mul(x, w) e = Exp(t) y = Log(e) }", w=np.float32([1, 2]))
    x, labels = np.float32([[100, 1]]), np.zeros((1, 2), np.float32)
    cancel = Rules((op("log", op("exp", value("x"))), lambda x: x))
    monkeypatch.setattr(pipeline, "BEFORE_DIFFERENTIATION", [cancel])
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
