"""DPO's loss, against numpy on the logits of each sequence alone."""

import logging

import numpy as np
import pytest

import claret
from claret.session.training.losses.preference import DPO
from tests.support import gguf_models, language
from tests.support.models import model, normal, serve

BETA = 0.3


def make_batch(sizes, classes, seed=0):
    """`sizes` has the tokens of each pair's prompt, and of its two answers."""
    random = np.random.default_rng(seed)
    prompts = [random.integers(3, classes, size[0]).tolist() for size in sizes]
    rows = [
        (x, random.integers(3, classes, size[at]).tolist())
        for at in (1, 2)
        for x, size in zip(prompts, sizes, strict=True)
    ]
    ids = np.zeros((len(rows), max(len(x + y) for x, y in rows) - 1), np.int64)
    mask, targets = np.zeros_like(ids), np.full_like(ids, -100)
    for at, (prompt, answer) in enumerate(rows):
        count = len(prompt + answer) - 1
        ids[at, :count], mask[at, :count] = (prompt + answer)[:-1], 1
        targets[at, len(prompt) - 1 : count] = answer
    return ids, mask, targets


def logprobs_of(logits, targets):
    logarithms = logits - np.logaddexp.reduce(logits.astype(float), -1, keepdims=True)
    return (np.take_along_axis(logarithms, np.maximum(targets, 0)[..., None], -1)[..., 0] * (targets >= 0)).sum(-1)


def loss_of(logprobs, reference):
    chosen, rejected = np.split(BETA * (logprobs - reference), 2)
    return np.logaddexp(0, rejected - chosen).mean()


@pytest.mark.parametrize("name", ["llama with biases", "gemma2", "gpt2", "fused", "decomposed"])
@pytest.mark.parametrize("packs_tokens", [True, False])
def test_the_loss_and_its_gradient_are_those_of_the_sequences_alone(tmp_path, name, packs_tokens):
    is_onnx = name in ("fused", "decomposed")
    source = (
        getattr(language, f"{name}_decoder")() if is_onnx else gguf_models.write_checkpoint(tmp_path / "base", name)
    )

    def inputs_for(ids, mask):
        return (language.decoder_inputs(source, ids) if is_onnx else {"input_ids": ids}) | {"attention_mask": mask}

    ids, mask, targets = make_batch([(4, 2, 5), (7, 3, 1), (1, 2, 2)], language.VOCABULARY)
    loss = DPO(BETA, packs_tokens)
    with claret.TrainSession(source, loss, device="cpu") as trainer:

        def score():
            runs = (
                trainer.run(inputs_for(x[None, : y.sum()], y[None, : y.sum()])) for x, y in zip(ids, mask, strict=True)
            )
            return np.array(
                [logprobs_of(x["logits"][0], y[: x["logits"].shape[1]]) for x, y in zip(runs, targets, strict=True)]
            )

        reference = score() + normal(6)
        batch = inputs_for(ids, mask), loss.make_labels(ids, mask, targets, reference)
        assert trainer.evaluate([batch])["loss"] == pytest.approx(loss_of(score(), reference), rel=1e-4)
        weights, gradients = trainer.weights(), trainer.gradients(*batch)
        norm = np.sqrt(sum(np.square(x).sum() for x in gradients.values()))
        values = []
        for step in 2e-3, -2e-3:
            trainer.update_weights({key: weights[key] + step * x / norm for key, x in gradients.items()})
            values.append(loss_of(score(), reference))
        assert (values[0] - values[1]) / 4e-3 == pytest.approx(norm, rel=3e-3)


def test_a_large_vocabulary_is_made_in_chunks_and_only_for_answers(caplog):
    classes = 32768
    text = f"""(int64[N, T] ids) => (float[N, T, {classes}] logits) {{
        e = Gather(table, ids)  h = MatMul(e, w)  raw = MatMul(h, head)  logits = Tanh(raw)
    }}"""
    proto = model(text, table=(64, 8), w=(8, 8), head=(8, classes))
    table, head = map(claret.load(proto).values, ("table", "head"))
    ids, mask, targets = make_batch([(600, 300, 200), (20, 100, 450)], 64)
    is_answer = targets >= 0
    logits = serve(proto, {"ids": ids[is_answer][None]})[0][0]
    shares = np.exp(logits)
    shares /= shares.sum(1, keepdims=True)
    rows, owners = np.arange(len(logits)), np.nonzero(is_answer)[0]
    gains = normal(4)
    reference = np.bincount(owners, np.log(shares[rows, targets[is_answer]])) - gains
    slopes = BETA / 2 / (1 + np.exp(BETA * (gains[:2] - gains[2:])))
    shares[rows, targets[is_answer]] -= 1
    by_hidden = (shares * (1 - logits**2)) @ head.T * np.concatenate([slopes, -slopes])[owners, None]
    want = table[ids[is_answer]].T @ by_hidden
    loss = DPO(BETA)
    with claret.TrainSession(proto, loss, trainable="w", device="opencl") as trainer:
        got = trainer.gradients(ids, loss.make_labels(ids, mask, targets, reference))["w"]
        np.testing.assert_allclose(got, want, atol=2e-3 * abs(want).max())
        assert trainer.memory().peak < logits.nbytes
        ids, mask, targets = make_batch([(500, 310, 220), (30, 120, 440)], 64)
        with caplog.at_level(logging.INFO, "claret"):
            trainer.gradients(ids, loss.make_labels(ids, mask, targets, reference))
        assert "plan" not in caplog.text
