"""A merged encoder-decoder, as optimum writes T5. The oracle is onnxruntime, on the branch without a cache."""

import json

import numpy as np
import onnx
import pytest

import claret
from claret.session.tasks.generation import joining
from claret.session.training.lora import adapter_names
from claret.text import LanguageModel
from tests.support import language
from tests.support.language import VOCABULARY, WIDTH
from tests.support.models import model, normal, serve

ROWS = [{"prompt": x, "completion": y} for x, y in [("my parcel", "desk one"), ("help with the screen", "two")]]
NAMES = {"own": "past_key_values.0.decoder.key", "cross": "past_key_values.0.encoder.key"}
NAMES |= {"next_own": "present.0.decoder.key", "next_cross": "present.0.encoder.key"}


def merged_decoder():
    """With a cache, the branch gives an empty stand-in for the encoder's. Both branches use the same names."""
    results = f"(float[N, T, {VOCABULARY}] scores, float[N, 1, S, {WIDTH}] kept, float[N, 1, E, {WIDTH}] crossed)"
    rest = """
        q = MatMul(seen, wq)
        keys = Squeeze(memory, one)
        kt = Transpose<perm = [0, 2, 1]>(keys)
        products = MatMul(q, kt)
        wide = Unsqueeze(encoder_attention_mask, one)
        is_token = Cast<to = 9>(wide)
        masked = Where(is_token, products, lowest)
        shares = Softmax(masked)
        mixed = MatMul(shares, keys)
        h = Add(mixed, q)
        g = MatMul(h, wo)
        t = Tanh(g)
        scores = MatMul(t, head)
    """
    text = f"""(
        int64[N, T] input_ids, int64[N, E] encoder_attention_mask, float[N, E, {WIDTH}] encoder_hidden_states,
        float[N, 1, P, {WIDTH}] own, float[N, 1, F, {WIDTH}] cross, bool[1] use_cache_branch
    ) => (float[N, T, {VOCABULARY}] logits, float[N, 1, S, {WIDTH}] next_own, float[N, 1, G, {WIDTH}] next_cross) {{
        logits, next_own, next_cross = If(use_cache_branch) <
            then_branch = later () => {results} {{
                e = Gather(table, input_ids)
                new = Unsqueeze(e, one)
                kept = Concat<axis = 2>(own, new)
                seen = ReduceSum<keepdims = 0>(kept, two)
                memory = Identity(cross)
                crossed = Identity(stand_in)
                {rest}
            }},
            else_branch = first () => {results} {{
                e = Gather(table, input_ids)
                kept = Unsqueeze(e, one)
                seen = CumSum(e, axis)
                projected = MatMul(encoder_hidden_states, wk)
                memory = Unsqueeze(projected, one)
                crossed = Identity(memory)
                {rest}
            }}
        >
    }}"""
    weights = {f"w{x}": normal(WIDTH, WIDTH, seed=ord(x)) / 6 for x in "qko"}
    weights |= {"table": (VOCABULARY, WIDTH), "head": (WIDTH, VOCABULARY), "lowest": np.float32(-1e9)}
    weights |= {"one": np.int64([1]), "two": np.int64([2]), "axis": np.int64(1)}
    proto = model(text, **weights, stand_in=np.zeros((0, 1, 1, WIDTH), np.float32))
    for graph in proto.graph, *(branch.g for branch in proto.graph.node[0].attribute):
        language.rename(graph, NAMES)
    return proto


@pytest.fixture
def folder(tmp_path):
    folder = language.write_folder(tmp_path / "base", merged_decoder(), None, "decoder_model_merged.onnx")
    onnx.save(language.encoder(), folder / "encoder_model.onnx")
    (folder / "config.json").write_text(json.dumps({"eos_token_id": 1, "decoder_start_token_id": 0}))
    return folder


def served_answer(folder, prompt, most=6, start=(0,)):
    ids, answer = np.array([language.tokenizer().encode(prompt).ids]), list(start)
    (states,) = serve(folder / "encoder_model.onnx", {"input_ids": ids, "attention_mask": np.ones_like(ids)})
    given = {"encoder_hidden_states": states, "encoder_attention_mask": np.ones_like(ids), "use_cache_branch": [False]}
    given |= dict.fromkeys((NAMES["own"], NAMES["cross"]), np.zeros((1, 1, 0, WIDTH), np.float32))
    while len(answer) <= most and answer[-1] != 1:
        logits = serve(folder / "decoder_model_merged.onnx", given | {"input_ids": np.array([answer])})[0]
        answer.append(int(logits[0, -1].argmax()))
    return language.tokenizer().decode(answer)


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_each_answer_of_a_batch_is_onnxruntimes(folder, device):
    prompts = [row["prompt"] for row in ROWS]
    with LanguageModel(folder, device=device) as tuned:
        answers = tuned.generate(prompts, max_new_tokens=6)
    assert [answer.strip() for answer in answers] == [served_answer(folder, prompt) for prompt in prompts]


def test_an_answer_begins_with_the_published_start_and_first_token(folder):
    (folder / "generation_config.json").write_text(json.dumps({"decoder_start_token_id": 3, "forced_bos_token_id": 9}))
    answer = LanguageModel(folder, device="cpu").generate("my parcel", max_new_tokens=6)
    assert answer == served_answer(folder, "my parcel", start=[3, 9])
    assert answer != served_answer(folder, "my parcel", start=[0, 9])


def test_both_halves_learn_and_are_saved_apart(folder, tmp_path):
    tuned = LanguageModel(folder, device="cpu")
    tuned.fit(ROWS, epochs=40, lr=0.03)
    tuned.save(tmp_path / "tuned")
    for row in ROWS:
        assert served_answer(tmp_path / "tuned", row["prompt"]) == row["completion"]
        assert LanguageModel(tmp_path / "tuned", device="cpu").generate(row["prompt"]).strip() == row["completion"]
    before, after = (claret.load(x / "encoder_model.onnx") for x in (folder, tmp_path / "tuned"))
    assert not np.array_equal(before.values("wq"), after.values("encoder.wq"))


def test_preferences_are_learnt(folder):
    model = LanguageModel(folder, device="cpu")
    history = model.fit([{"prompt": "my parcel", "chosen": "desk one", "rejected": "a bad film"}], epochs=3, lr=0.03)
    assert history["loss"][-1] < 0.6 < history["loss"][0] == pytest.approx(np.log(2), abs=1e-4)


def test_an_encoder_with_adapters_keeps_its_names_when_it_is_joined_again(folder):
    tuned = LanguageModel(folder, device="cpu")
    tuned.fit(ROWS, max_steps=1, lora_alpha=2)
    encoder, decoder = joining.split(tuned.model)
    assert adapter_names(encoder)
    assert joining.join(encoder, decoder).weights.keys() == tuned.model.weights.keys()
