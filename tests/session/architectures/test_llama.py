"""The Llama, against one in numpy."""

import fnmatch
from unittest import mock

import numpy as np
import onnx
import pytest
from scipy import special

import claret
from claret import nn, optim
from claret.runtime.execution import cache_in_place
from claret.runtime.model.declarations import declared_caches
from claret.runtime.model.transforms.weight_storage import with_storage
from claret.session.architectures import llama
from tests.support.models import normal, on_numpy_and_opencl, serve

CONFIG = llama.Config(40, 32, 64, 2, 4, 2, 8, rope_theta=100.0, tie_word_embeddings=True)
LAYER = {
    "input_layernorm": (32,), "post_attention_layernorm": (32,), "self_attn.q_proj": (32, 32),
    "self_attn.k_proj": (16, 32), "self_attn.v_proj": (16, 32), "self_attn.o_proj": (32, 32),
    "mlp.gate_proj": (64, 32), "mlp.up_proj": (64, 32), "mlp.down_proj": (32, 64),
}  # fmt: skip
SHAPES = {"embed_tokens": (40, 32), "norm": (32,)} | {f"layers.{at}.{x}": n for at in (0, 1) for x, n in LAYER.items()}
WEIGHTS = {f"model.{name}.weight": normal(*shape, seed=at) / 4 for at, (name, shape) in enumerate(SHAPES.items())}
IDS = np.random.default_rng(0).integers(40, size=(2, 7))
MASK = np.array([[1] * 7, [0, 0] + [1] * 5])


def in_numpy(ids):
    """The logits of one row without padding."""

    def linear(x, name):
        return x @ WEIGHTS[f"model.{name}.weight"].T.astype(float)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * WEIGHTS[f"model.{name}.weight"]

    def rotate(x):
        turns = np.exp(1j * np.arange(len(ids))[:, None, None] * 100 ** -(np.arange(4) / 4))
        turned = (x[..., :4] + 1j * x[..., 4:]) * turns
        return np.concatenate([turned.real, turned.imag], -1)

    x = WEIGHTS["model.embed_tokens.weight"][ids].astype(float)
    for layer in "layers.0", "layers.1":
        y = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(y, f"{layer}.self_attn.{part}_proj").reshape(len(ids), -1, 8) for part in "qkv")
        scores = np.einsum("qhf,khf->hqk", rotate(q), rotate(k).repeat(2, 1)) / 8**0.5
        probabilities = special.softmax(np.where(np.tri(len(ids)), scores, -np.inf), -1)
        heads = np.einsum("hqk,khf->qhf", probabilities, v.repeat(2, 1))
        x = x + linear(heads.reshape(len(ids), -1), f"{layer}.self_attn.o_proj")
        y = norm(x, f"{layer}.post_attention_layernorm")
        gate = linear(y, f"{layer}.mlp.gate_proj")
        x = x + linear(gate * special.expit(gate) * linear(y, f"{layer}.mlp.up_proj"), f"{layer}.mlp.down_proj")
    return linear(norm(x, "norm"), "embed_tokens")


def build(with_caches=False, config=CONFIG):
    graph = llama.FAMILY.classes["LlamaForCausalLM"](config).graph(with_caches)
    return nn.build(graph.inputs, graph.outputs, weights=WEIGHTS, caches=graph.caches)


def assert_right(logits, mask):
    for row, ids, kept in zip(logits, IDS, mask > 0, strict=True):
        np.testing.assert_allclose(row[kept], in_numpy(ids[kept]), atol=1e-5)


@pytest.mark.parametrize("mask", [MASK, MASK[:, ::-1].copy()], ids=["left", "right"])
def test_padded_rows_give_their_own_logits_here_and_in_onnxruntime(mask):
    model, inputs = build(), {"input_ids": IDS, "attention_mask": mask}
    onnx.checker.check_model(model.to_proto(), full_check=True)
    assert_right(claret.Session(model, "cpu").run(inputs)["logits"], mask)
    assert_right(serve(model.to_bytes(), inputs)[0], mask)


def steps():
    positions = np.maximum(MASK.cumsum(1) - 1, 0)
    for start, end in (0, 4), (4, 6), (6, 7):
        yield {"input_ids": IDS[:, start:end], "attention_mask": MASK[:, :end], "position_ids": positions[:, start:end]}


def caches_of(model):
    return declared_caches(model.skeleton.graph.input)


def empty_caches(model):
    return {name: np.zeros((2, 2, 0, 8), np.float32) for name in caches_of(model)}


@on_numpy_and_opencl
def test_caches_continue_a_prompt_in_place(device, monkeypatch):
    monkeypatch.setattr(cache_in_place, "with_appends", appends := mock.Mock(wraps=cache_in_place.with_appends))
    model = build(with_caches=True)
    session = claret.Session(model, device, state=caches_of(model))
    first, *later = steps()
    with session.trace() as timeline:
        logits = [session.run(inputs)["logits"] for inputs in (first | empty_caches(model), *later)]
    assert_right(np.concatenate(logits, 1), MASK)
    assert len(appends.call_args.args[1]) == 4
    assert device == "cpu" or any("attention" in span.name for span in timeline.spans)


def test_caches_continue_a_prompt_in_onnxruntime():
    model = build(with_caches=True)
    caches, logits = empty_caches(model), []
    for inputs in steps():
        first, *presents = serve(model.to_bytes(), inputs | caches)
        caches = dict(zip(caches, presents, strict=True))
        logits.append(first)
    assert_right(np.concatenate(logits, 1), MASK)


def test_it_trains_whole_and_by_lora_with_one_plan_for_all_lengths():
    inputs, labels = {"input_ids": IDS, "attention_mask": MASK}, np.where(MASK, np.roll(IDS, -1, 1), -100)
    assert sorted(claret.TrainSession(build(), device="cpu").trainable) == sorted(WEIGHTS)
    session = claret.TrainSession(build(), optimizer=optim.Adam(0.03), lora=claret.LoRA("all-linear"), device="cpu")
    adapted = {name.rpartition(".")[0] for name in session.trainable}
    assert adapted == set(fnmatch.filter(WEIGHTS, "*_proj.weight"))
    with session.trace() as timeline:
        losses = [session.step({k: x[:, :n] for k, x in inputs.items()}, labels[:, :n]) for n in [7, 6, 5, 7] * 3]
    assert losses[-1] < losses[0] * 0.9
    assert sum(span.name == "plan and compile" for span in timeline.spans) == 1


@pytest.mark.parametrize(
    ("storage", "op_type", "error"), [("int8", "DequantizeLinear", 0.02), ("int4", "MatMulNBits", 0.25)]
)
def test_its_weights_can_be_stored_narrow(storage, op_type, error):
    model = with_storage(build(), storage)
    assert sum(op.proto.op_type == op_type for op in model.structure.ops) >= 10  # keys and values are too small
    logits = claret.Session(model, "cpu").run({"input_ids": IDS, "attention_mask": MASK})["logits"][0]
    assert np.linalg.norm(logits - in_numpy(IDS[0])) < error * np.linalg.norm(logits)


def test_an_untied_head_has_its_own_weight():
    config = llama.Config(40, 32, 64, 2, 4, 2, 8)
    with pytest.raises(claret.ModelError, match=r"'lm_head\.weight' is missing"):
        build(config=config)
