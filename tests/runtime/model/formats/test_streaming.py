"""Files are written one tensor at a time, and a checkpoint is let go once it is read."""

import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

import claret
from claret import losses
from claret.runtime.model.formats import onnx_file
from tests.support.models import assert_weights_equal, model, normal, on_numpy_and_opencl, serve
from tests.support.node_cases import node_cases

LAYERS, WIDTH = 40, 256
BOUND = LAYERS * WIDTH * WIDTH  # bytes; a quarter of the weights


def deep(op="MatMul"):
    sides, bias = (", 1, 1", ", b{0}") if op == "Conv" else ("", "")
    body = " ".join(f"t{at + 1} = {op}(t{at}, w{at}{bias.format(at)})" for at in range(LAYERS))
    shape = (WIDTH, WIDTH, 1, 1) if op == "Conv" else (WIDTH, WIDTH)
    weights = {f"w{at}": normal(*shape, seed=at) / 16 for at in range(LAYERS)}
    weights |= {f"b{at}": (WIDTH,) for at in range(LAYERS) if bias}
    return model(f"(float[N, {WIDTH}{sides}] t0) => (float[N, {WIDTH}{sides}] t{LAYERS}) {{ {body} }}", **weights)


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@on_numpy_and_opencl
@pytest.mark.parametrize("name", ["out.onnx", "external.onnx", "out.claret", "out.safetensors"])
def test_an_export_holds_no_second_copy_of_the_weights(tmp_path, monkeypatch, device, name):
    if name == "external.onnx":
        monkeypatch.setattr(onnx_file, "LARGEST_FILE", 2**20)
    session, path = claret.Session(deep(), device), tmp_path / name
    session.run(normal(2, WIDTH))
    assert peak_of(lambda: session.export(path)) < BOUND
    if path.suffix == ".safetensors":
        assert_weights_equal(*(dict(sorted(x.items())) for x in (safetensors.numpy.load_file(path), session.weights())))
    else:
        written = onnx.load(path) if path.suffix == ".onnx" else claret.load(path).to_proto()
        assert [x.raw_data for x in written.graph.initializer] == [x.raw_data for x in deep().graph.initializer]


@pytest.mark.parametrize(("weights", "error"), [("float16", 0.01), ("int8", 0.1)])
def test_nor_does_one_in_a_narrower_type(tmp_path, weights, error):
    session, x = claret.Session(deep(), "cpu"), {"t0": normal(2, WIDTH)}
    assert peak_of(lambda: session.export(tmp_path / "out.onnx", weights=weights)) < BOUND
    (got,), (want,) = serve(str(tmp_path / "out.onnx"), x), serve(deep(), x)
    assert np.linalg.norm(got - want) < error * np.linalg.norm(want)


@pytest.mark.parametrize(
    ("op", "options"),
    [("MatMul", {}), ("MatMul", {"lora": claret.LoRA("w*", 2)}), ("Conv", {"restore_batch_norm": True})],
    ids=["plain", "lora", "restored"],
)
def test_nor_do_a_trainers_export_and_checkpoint(tmp_path, op, options):
    trainer = claret.TrainSession(deep(op), losses.MSE(), device="cpu", **options)
    x = normal(8, WIDTH).reshape(8, *trainer.inputs[0].shape[1:])
    trainer.step(x, x)
    assert peak_of(lambda: trainer.export(tmp_path / "out.onnx")) < BOUND
    assert peak_of(lambda: trainer.save(tmp_path / "run.claret")) < BOUND
    (got,), (want,) = serve(str(tmp_path / "out.onnx"), {"t0": x}), trainer.run(x).values()
    assert np.linalg.norm(got - want) < 1e-4 * np.linalg.norm(want)
    assert claret.TrainSession.load(tmp_path / "run.claret", "cpu").step(x, -x) == trainer.step(x, -x)


def test_safetensors_in_float16_keep_what_would_overflow():
    mask, w = np.float32([0, -1e9, 0]), normal(3, 3)
    proto = model("(float[N, 3] x) => (float[N, 3] y) { h = MatMul(x, w)  y = Add(h, mask) }", mask=mask, w=w)
    saved = safetensors.numpy.load(claret.Session(proto, "cpu").export(format="safetensors", weights="float16"))
    assert_weights_equal(dict(sorted(saved.items())), {"mask": mask, "w": w.astype(np.float16)})


def test_a_sessions_model_keeps_the_weights_of_its_time():
    x = normal(2, WIDTH)
    with claret.TrainSession(deep(), losses.MSE(), device="cpu") as trainer:
        before = trainer.model
        trainer.step(x, x)
    assert before.to_proto().graph.initializer == deep().graph.initializer


def test_the_bytes_are_those_that_protobuf_gives():
    nested = model(
        """(bool c) => (float[300] y) { y = If(c) <
            then_branch = a () => (float[300] p) { p = Identity(w) },
            else_branch = b () => (float[300] q) { q = Identity(v) }> }""",
        w=(300,),
    )
    nested.graph.node[0].attribute[1].g.initializer.append(onnx.numpy_helper.from_array(normal(300), "v"))
    for proto in nested, deep(), *(case.model for case in list(node_cases().values())[::10]):
        assert (loaded := claret.load(proto)).to_bytes() == loaded.to_proto().SerializeToString()


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.parametrize("opened", [claret.load, claret.Session, claret.TrainSession, claret.TrainSession.load])
def test_a_loaded_checkpoint_is_not_mapped(tmp_path, opened):
    """Windows cannot replace a mapped file, as a resumed run does."""
    path = tmp_path / "run.claret"
    with claret.TrainSession(deep(), losses.MSE(), frozen=["w1*"], device="cpu") as trainer:
        trainer.step(normal(2, WIDTH), normal(2, WIDTH))
        trainer.save(path)
        want = trainer.weights()
    kept = opened(path)
    assert str(path) not in Path("/proc/self/maps").read_text()
    path.write_bytes(b"")
    assert_weights_equal(claret.Session(getattr(kept, "model", kept), "cpu").weights(), want)
