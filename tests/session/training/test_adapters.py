import json

import numpy as np
import pytest

import claret
from claret import losses, optim
from tests.support.models import error, mlp, model, normal, serve

X, WANTED = normal(12, 5), normal(12, 3)


def trainer(proto, lora):
    return claret.TrainSession(proto, losses.MSE(), optim.Adam(0.05), lora=lora, device="cpu")


def test_a_layer_in_both_branches_of_an_if_has_one_adapter():
    text = """(float[N, 5] x, bool first) => (float[N, 3] y) {
        y = If(first) <
            then_branch = one () => (float[N, 3] a) { a = MatMul(x, w) },
            else_branch = other () => (float[N, 3] a) { a = MatMul(x, w) }
        >
    }"""
    session = trainer(model(text, w=(5, 3)), claret.LoRA("w", 2))
    before = session.run({"x": X, "first": np.array(False)})["y"]
    for _ in range(3):
        session.step({"x": X, "first": np.array(True)}, WANTED)
    trained, other = (serve(session.export(), {"x": X, "first": np.array(x)})[0] for x in (True, False))
    assert len(session.trainable) == 2
    assert error(other, trained) < 1e-6 < 0.05 < error(other, before)


def test_dropout_acts_on_the_adapter_in_training_alone():
    session = trainer(mlp(), claret.LoRA("fc*.weight", 2, dropout=0.5))
    assert session.step(X, WANTED) == pytest.approx(np.mean((serve(mlp(), {"x": X})[0] - WANTED) ** 2))
    session.optimizer.lr = 0
    assert len({session.step(X, WANTED) for _ in range(3)}) == 3
    assert error(serve(session.export(), {"x": X})[0], session.run(X)["y"]) < 1e-6


def test_a_fused_attention_gets_an_adapter_for_each_projection():
    text = "(float[N, T, 8] x) => (float[N, T, 8] y) { y = com.microsoft.Attention<num_heads = 2>(x, qkv, bias) }"
    session, x = trainer(model(text, qkv=(8, 24), bias=(24,)), claret.LoRA(["query", "value"], 2)), normal(2, 6, 8)
    assert session.step(x, -x) > session.step(x, -x)
    changed = claret.load(tuned := session.export()).values("qkv") != session.weights()["qkv"]
    assert changed.any(0).tolist() == [True] * 8 + [False] * 8 + [True] * 8
    assert error(serve(tuned, {"x": x})[0], session.run(x)["y"]) < 1e-5


def test_pefts_folder_restores_a_session_with_another_alpha(tmp_path):
    session = trainer(mlp(), claret.LoRA("fc*.weight", 2, alpha=8))
    session.step(X, WANTED)
    session.save_adapter(tmp_path / "adapter", "peft")
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["target_modules"]) == (2, 8, ["fc1", "fc2"])
    other = trainer(mlp(), claret.LoRA("fc*.weight", 4, alpha=1))
    other.update_weights(tmp_path / "adapter")
    assert error(other.run(X)["y"], session.run(X)["y"]) < 1e-6
