"""One plan at many sizes, attention and its caches, and what keeps memory low. onnxruntime is the oracle."""

import logging

import numpy as np
import onnx
import pytest

import claret
from claret import losses
from claret.runtime.opencl.programs import programs_for
from tests.support import TRIALS, language
from tests.support.language import CACHES, VOCABULARY, decoder_inputs
from tests.support.models import TARGETS, assert_weights_equal, error, mlp, model, normal, on_every_target, serve

DECODERS = {"fused": language.fused_decoder, "decomposed": language.decomposed_decoder}
decoders = pytest.mark.parametrize("build", DECODERS.values(), ids=DECODERS)


def tokens(*shape):
    return np.random.default_rng(shape).integers(0, VOCABULARY, shape)


def recognizer():
    """Its sizes pass through strides, pools, a resize and shape arithmetic, as in a model that reads text."""
    text = """(float[N, 3, H, W] x) => (float[N, T, 5] y) {
        a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w1, b1)
        r = HardSwish(a)
        d = Conv<group = 8, pads = [1, 1, 1, 1]>(r, w2)
        p = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 1]>(d)
        u = Resize<mode = "nearest">(p, "", scales)
        g = GlobalAveragePool(u)
        m = Mul(u, g)
        c = ReduceMean<axes = [2], keepdims = 0>(m)
        t = Transpose<perm = [0, 2, 1]>(c)
        z = MatMul(t, w3)
        y = Softmax(z)
    }"""
    return model(text, w1=(8, 3, 3, 3), b1=(8,), w2=(8, 1, 3, 3), w3=(8, 5), scales=np.float32([1, 1, 1, 2]))


def image_inputs(random, size):
    return {"x": normal(size(4), 3, max(1, size(20)), max(1, size(70)))}


def text_inputs(random, size):
    ids = tokens(size(4), size(90))
    lengths = random.integers(1, max(ids.shape[1], 1) + 1, (len(ids), 1))
    return {"input_ids": ids, "attention_mask": (np.arange(ids.shape[1]) < lengths).astype(np.int64)}


@on_every_target
@pytest.mark.parametrize(("build", "inputs_of"), [(recognizer, image_inputs), (language.encoder, text_inputs)])
def test_any_size_matches_onnxruntime(build, inputs_of, target):
    proto, random = build(), np.random.default_rng(0)
    session = claret.Session(proto, **target)
    for _ in range(TRIALS // 5):
        inputs = inputs_of(random, lambda most: int(random.choice([0, 1, *random.integers(2, most, 8)])))
        (got,) = session.run(inputs).values()
        if got.size:
            np.testing.assert_allclose(got, serve(proto, inputs)[0], atol=2e-5, strict=True)
        else:  # onnxruntime refuses some empty inputs, so it gives the other extents for one that is not
            (want,) = serve(proto, {name: np.ones(np.maximum(x.shape, 1), x.dtype) for name, x in inputs.items()})
            assert tuple(np.maximum(got.shape, 1)) == want.shape


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_one_plan_serves_every_length(kernels):
    session, random = claret.Session(language.encoder(), "opencl", kernels), np.random.default_rng(1)
    session.run(text_inputs(random, lambda most: most // 2))
    builds = programs_for(session.device).builds
    with session.trace() as timeline:
        for _ in range(20):
            session.run(text_inputs(random, lambda most: random.integers(2, most)))
    assert programs_for(session.device).builds == builds
    assert sum(span.name == "plan and compile" for span in timeline.spans) <= 1


def test_the_log_names_the_node_that_forces_a_new_plan(caplog):
    text = """(float[T] x) => (float[T] y) {
        length = Size(x)
        is_long = Greater(length, most)
        y = If(is_long) <
            then_branch = long () => (float[T] a) { a = Neg(x) }, else_branch = short () => (float[T] b) { b = Abs(x) }
        >
    }"""
    proto = model(text, most=np.int64(6))
    proto.graph.node[1].name, proto.graph.node[2].name = "by_length", "by_length_too"
    session = claret.Session(proto, "opencl")
    with caplog.at_level(logging.INFO, "claret"):
        for x in map(normal, (4, 5, 9)):
            np.testing.assert_array_equal(session.run(x)["y"], serve(proto, {"x": x})[0])
    assert len(caplog.messages) == 1
    assert "by_length" in caplog.text


@on_every_target
@pytest.mark.parametrize(
    "build",
    [*DECODERS.values(), lambda: language.fused_decoder(", local_window_size = 5", sinks=True)],
    ids=[*DECODERS, "window-and-sinks"],
)
def test_decoding_from_a_cache_matches_one_whole_run(build, target):
    proto, ids = build(), tokens(2, 40)
    want = serve(proto, decoder_inputs(proto, ids))[0]
    session = claret.Session(proto, state=CACHES, **target)
    got = [session.run(decoder_inputs(proto, ids[:, :7]))["logits"]]
    for at in range(7, 40):
        with session.trace() as timeline:
            got.append(session.run(decoder_inputs(proto, ids[:, at : at + 1], at))["logits"])
    assert error(np.concatenate(got, 1), want) < 1e-5
    assert "plan and compile" not in [span.name for span in timeline.spans]
    assert session.state()["past_key_values.0.key"].shape[2] == 40


def trainer(proto, **options):
    return claret.TrainSession(proto, losses.CrossEntropy(axis=-1, output="logits"), **options)


def served_loss(proto, inputs, labels):
    logits = serve(proto, inputs)[0].astype(float)
    return np.mean(np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, labels[..., None], -1)[..., 0])


@on_every_target
@decoders
@pytest.mark.parametrize("length", [9, 530])
def test_attentions_gradient_matches_differences_of_onnxruntimes_loss(build, length, target):
    """Past 512 queries, a device without a fused kernel takes them in blocks."""
    proto, labels = build(), tokens(1, length)[:, ::-1]
    inputs = decoder_inputs(proto, tokens(1, length))
    gradients, start = trainer(proto, **target).gradients(inputs, labels), claret.load(proto)
    for name in {"wqkv", "wq", "wk", "wv", "table"} & gradients.keys():
        size = np.linalg.norm(gradients[name])
        moved = (start.with_weights({name: start.values(name) + gradients[name] / size * x}) for x in (0.02, -0.02))
        ahead, behind = (served_loss(x.to_bytes(), inputs, labels) for x in moved)
        assert (ahead - behind) / 0.04 == pytest.approx(size, 5e-3), name


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_a_step_holds_no_score_matrix(kernels):
    proto, ids = language.fused_decoder(), tokens(1, 2048)
    with trainer(proto, device="opencl", kernels=kernels) as session:
        session.step(decoder_inputs(proto, ids), ids)
        scores = language.HEADS * 2048**2 * 4
        assert session.memory().peak < scores * {"cpu": 0.25, "gpu": 1}[kernels]  # a GPU holds a block of each of three


def deep(layers=16, width=64):
    steps = "".join(
        f"m{at} = MatMul(h{at}, w{at})  t{at} = Tanh(m{at})  h{at + 1} = Add(h{at}, t{at}) " for at in range(layers)
    )
    weights = {f"w{at}": normal(width, width, seed=at) / 16 for at in range(layers)}
    return model(f"(float[N, {width}] h0) => (float[N, {width}] h{layers}) {{ {steps} }}", **weights)


@pytest.mark.parametrize("target", list(TARGETS.values())[1:], ids=list(TARGETS)[1:])
def test_recomputing_gives_the_same_gradients_in_less_memory(target):
    found, peaks = [], []
    for recompute in False, True:
        with claret.TrainSession(deep(32), losses.MSE(), recompute=recompute, **target) as session:
            found.append(session.gradients(normal(4096, 64), normal(4096, 64, seed=1)))
            peaks.append(session.memory().peak)
    assert max(error(found[1][name], found[0][name]) for name in found[0]) < 1e-5
    assert peaks[1] < 0.6 * peaks[0]


def test_recomputing_drops_what_the_forward_pass_dropped():
    text = """(float[N, 8] x) => (float[N, 8] y) {
        a = MatMul(x, u)  b = Dropout(a, ratio)  c = Tanh(b)  d = MatMul(c, v)  e = Dropout(d, ratio)  y = MatMul(e, w)
    }"""
    proto = model(text, u=(8, 8), v=(8, 8), w=(8, 8), ratio=np.float32(0.5))
    sessions = (claret.TrainSession(proto, losses.MSE(), recompute=x, device="cpu") for x in (False, True))
    assert_weights_equal(*(session.gradients(normal(6, 8), normal(6, 8, seed=1)) for session in sessions))


def test_a_large_vocabularys_loss_is_made_in_chunks():
    rows, classes = 1024, 32768
    proto = model(
        f"(float[N, 16] x) => (float[N, {classes}] y) {{ h = MatMul(x, w)  y = MatMul(h, head) }}",
        w=(16, 16),
        head=(16, classes),
    )
    x, labels = normal(rows, 16), np.where(np.arange(rows) % 5, np.arange(rows) * 31, -100)
    logits = serve(proto, {"x": x})[0]
    shares = np.exp(logits - logits.max(1, keepdims=True))
    shares /= shares.sum(1, keepdims=True)
    shares[np.arange(rows), labels] -= 1
    head = claret.load(proto).values("head")
    want = x.T @ (shares * (labels >= 0)[:, None] @ head.T) / (labels >= 0).sum()
    with claret.TrainSession(proto, trainable="w", device="opencl") as session:
        assert error(session.gradients(x, labels)["w"], want) < 1e-4
        assert session.memory().peak < logits.nbytes * 0.7


def test_a_tied_frozen_embedding_is_held_once():
    text = (
        "(int64[N, T] ids) => (float[N, T, 8192] y) { e = Gather(table, ids)  t = Transpose(table)  y = MatMul(e, t) }"
    )
    proto = model(text, table=(8192, 128))
    with claret.Session(proto, "opencl") as session:
        for ids in tokens(1, 5), tokens(1, 1), tokens(1, 5):
            assert error(session.run(ids)["y"], serve(proto, {"ids": ids})[0]) < 1e-6
        assert session.memory().live < 1.25 * 8192 * 128 * 4
        np.testing.assert_array_equal(session.weights()["table"], claret.load(proto).values("table"))
        session.update_weights({"table": 2 * session.weights()["table"]})
        assert error(session.run(ids)["y"], 4 * serve(proto, {"ids": ids})[0]) < 1e-6


def test_a_checkpoint_may_refer_to_its_base(tmp_path):
    onnx.save(deep(4, 256), base := tmp_path / "base.onnx")
    session, x = claret.TrainSession(base, losses.MSE(), lora=claret.LoRA("w*", 2), device="cpu"), normal(4, 256)
    session.step(x, -x)
    session.save(path := tmp_path / "run.claret", base=base)
    assert path.stat().st_size < base.stat().st_size / 10
    resumed = claret.TrainSession.load(path, device="cpu")
    assert [resumed.step(x, -x) for _ in range(2)] == [session.step(x, -x) for _ in range(2)]
    onnx.save(mlp(), base)
    with pytest.raises(claret.ModelError, match=r"base\.onnx"):
        claret.TrainSession.load(path, device="cpu")


def test_the_standard_attention_op_holds_no_mask_or_scores():
    text = """(float[N, T, 64] q, float[N, T, 32] k) => (float[N, T, 64] y) {
        y = Attention<is_causal = 1, q_num_heads = 4, kv_num_heads = 2>(q, k, k)
    }"""
    proto, inputs = model(text, 23), {"q": normal(1, 1024, 64), "k": normal(1, 1024, 32)}
    with claret.Session(proto, "opencl", "cpu") as session:
        assert error(session.run(inputs)["y"], serve(proto, inputs)[0]) < 1e-5
        assert session.memory().peak < 1024**2 * 4 / 2


@on_every_target
def test_a_cache_keeps_its_plans_when_the_batch_size_changes(target):
    def converse(rows, length):
        ids = tokens(rows, length + 2)
        session.reset_state()
        got = [session.run(decoder_inputs(proto, ids[:, :length]))["logits"]]
        got += [session.run(decoder_inputs(proto, ids[:, at : at + 1], at))["logits"] for at in (length, length + 1)]
        assert error(np.concatenate(got, 1), serve(proto, decoder_inputs(proto, ids))[0]) < 1e-5

    proto = language.fused_decoder()
    session = claret.Session(proto, state=CACHES, **target)
    converse(3, 5), converse(2, 5)
    with session.trace() as timeline:
        converse(3, 6), converse(2, 7)
    assert "compile" not in {span.activity for span in timeline.spans}


@pytest.mark.parametrize("device", ["cpu", "opencl"])
@pytest.mark.parametrize(
    "head",
    [
        "y = MatMul(h, w)",
        "m = MatMul(h, w)  s = Add(m, b)  y = Tanh(s)",
        "f = Flatten<axis = 2>(h)  g = Gemm(f, w, b)  y = Reshape(g, shape)",
    ],
)
def test_only_the_last_position_of_an_output_is_computed(head, device):
    text = f"(float[2, T, 8] x) => (float[2, T, 100] y) {{ h = Softmax<axis = 1>(x)  {head} }}"
    proto = model(text, w=(8, 100), b=(100,), shape=np.int64([2, -1, 100]))
    session = claret.Session(proto, device)
    for length in 5, 1, 30:
        x = normal(2, length, 8)
        with session.trace() as timeline:
            got = session._core.run(x, last_of="y")["y"]
        np.testing.assert_allclose(got, serve(proto, {"x": x})[0][:, -1:], atol=1e-5, strict=True)
        assert sum(span.flops for span in timeline.spans) == 2 * 2 * 8 * 100
