"""Each family, against what transformers gave for the same checkpoint."""

import json

import numpy as np
import pytest

import claret
from claret import losses, nn
from claret.session.architectures.table import FAMILIES
from claret.text import LanguageModel
from tests.support import language
from tests.support.families import CASES, INPUTS, RECORD, inputs_of, summary, values_for, write_checkpoint
from tests.support.models import serve

RECORDED = json.loads(RECORD.read_text())


def assert_as_recorded(arrays, wanted):
    np.testing.assert_allclose(summary(arrays), wanted, rtol=0, atol=2e-4 * np.abs(wanted).max())


def run(folder, device="cpu"):
    session = claret.Session(folder, device)
    return session.run(inputs_of(session))


def trainer_for(folder, device="cpu"):
    model = claret.load(folder)
    return claret.TrainSession(model, losses.MSE(output=model.outputs[0].name), device=device)


def gradients_of(trainer):
    inputs = inputs_of(trainer)
    return trainer.gradients(inputs, 0 * trainer.run(inputs)[trainer.outputs[0].name])


def test_each_family_has_a_case():
    assert CASES.keys() == RECORDED.keys() == FAMILIES.keys()


@pytest.mark.filterwarnings("ignore:no gradient reaches.*pooler")
@pytest.mark.parametrize("family", CASES)
def test_outputs_and_gradients_are_those_of_transformers(tmp_path, family):
    model = claret.load(write_checkpoint(tmp_path, family))
    served = serve(model.to_bytes(), inputs_of(model))
    assert_as_recorded({x.name: y for x, y in zip(model.outputs, served, strict=True)}, RECORDED[family]["outputs"])
    trainer = trainer_for(tmp_path)
    assert_as_recorded(trainer.run(inputs_of(model)), RECORDED[family]["outputs"])
    assert_as_recorded(gradients_of(trainer), RECORDED[family]["gradients"])


@pytest.mark.parametrize(("family", "device"), [("phi3", "cpu"), ("gpt2", "cpu"), ("t5", "cpu"), ("t5", "opencl")])
def test_a_batch_of_answers_is_what_each_would_be_alone_without_caches(tmp_path, family, device):
    """Phi-3's pass the length at which its rotary frequencies change."""
    tokenizer = language.tokenizer()
    write_checkpoint(
        tmp_path, family, vocab_size=language.VOCABULARY, decoder_start_token_id=0, suppress_tokens=[0, 1, 2, 3, 4, 5]
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    prompts = ["my parcel", "the screen is", "help with my invoice one two"]
    answers = LanguageModel(tmp_path, device=device).generate(prompts, max_new_tokens=5)
    session = claret.Session(tmp_path, "cpu")
    for prompt, answer in zip(prompts, answers, strict=True):
        ids = tokenizer.encode(prompt).ids
        new = []
        for _ in range(5):
            given = (
                {"input_ids": [ids], "decoder_input_ids": [[0, *new]]} if family == "t5" else {"input_ids": [ids + new]}
            )
            logits = session.run(given | {"attention_mask": np.ones_like(given["input_ids"])})["logits"]
            new.append(6 + int(logits[0, -1, 6:].argmax()))
        assert answer.strip() == tokenizer.decode(new)


def test_older_names_of_weights_and_stored_buffers_are_read(tmp_path):
    def as_in_2019(weights):
        older = {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
            for name, x in weights.items()
        }
        return older | {
            "bert.embeddings.position_ids": np.arange(12),
            "bert.pooler.dense.bias": np.zeros(16, np.float32),
        }

    assert_as_recorded(run(write_checkpoint(tmp_path, "bert", as_in_2019)), RECORDED["bert"]["outputs"])


def test_an_encoder_that_was_saved_without_its_pooler_has_no_such_output(tmp_path):
    write_checkpoint(tmp_path, "mpnet", lambda weights: {k: x for k, x in weights.items() if "pooler" not in k})
    assert list(run(tmp_path)) == ["last_hidden_state"]


def test_a_weight_that_no_output_needs_is_saved_again(tmp_path):
    token = {"dinov2.embeddings.mask_token": values_for("token", (1, 16))}
    source = write_checkpoint(tmp_path / "source", "dinov2", lambda weights: weights | token, use_mask_token=True)
    trainer_for(source).export(tmp_path / "saved", format="transformers")
    assert b"dinov2.embeddings.mask_token" in (tmp_path / "saved" / "model.safetensors").read_bytes()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_tied", [True, False])
def test_a_decoders_bias_is_read_under_either_name_and_its_own_wins(tmp_path, is_tied):
    """transformers 4 saved one of the two if they were shared, and both if they had come apart."""

    def edit(weights):
        bias = values_for("cls.predictions.bias", (12,))
        if is_tied:
            return weights | {"cls.predictions.bias": 0 * bias, "cls.predictions.decoder.bias": bias}
        del weights["cls.predictions.decoder.bias"]
        table = weights["bert.embeddings.word_embeddings.weight"]
        return weights | {"cls.predictions.bias": bias, "cls.predictions.decoder.weight": table}

    source = write_checkpoint(tmp_path / "source", "bert", edit, tie_word_embeddings=is_tied)
    assert_as_recorded(run(source), RECORDED["bert"]["outputs"])
    trainer_for(source).export(tmp_path / "saved", format="transformers")
    assert_as_recorded(run(tmp_path / "saved"), RECORDED["bert"]["outputs"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_tied", [True, False])
def test_a_t5_whose_halves_have_different_tables_is_refused(tmp_path, is_tied):
    def with_table(factor):
        def edit(weights):
            return weights | {"decoder.embed_tokens.weight": factor * weights["shared.weight"]}

        return write_checkpoint(tmp_path / str(factor), "t5", edit, tie_word_embeddings=is_tied)

    claret.load(with_table(1))
    with pytest.raises(claret.ModelError, match=r"other values in 'decoder\.embed_tokens\.weight'"):
        claret.load(with_table(2))


def test_an_untied_t5_takes_its_table_from_the_encoder(tmp_path):
    def edit(weights):
        return {name.replace("shared", "encoder.embed_tokens"): x for name, x in weights.items()}

    assert_as_recorded(run(write_checkpoint(tmp_path, "t5", edit)), RECORDED["t5"]["outputs"])


def test_t5_keeps_its_scale_when_its_head_is_untied(tmp_path):
    head = {"lm_head.weight": values_for("head", (12, 16))}
    source = write_checkpoint(tmp_path / "source", "t5", lambda weights: weights | head, tie_word_embeddings=True)
    trainer_for(source).export(tmp_path / "saved", format="transformers")
    np.testing.assert_array_equal(run(tmp_path / "saved")["logits"], run(source)["logits"])


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"hidden_act": "xielu"}, "xielu"),
        ("llama", {"rope_scaling": {"type": "mrope"}}, "mrope"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "needs factor"),
        ("llama", {"rope_theta": 0}, "rope_theta"),
        ("llama", {"head_dim": 10**12}, "features"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"pad_token_id": 12}, "padding index 12"),
        ("qwen2", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ("phi3", {"partial_rotary_factor": 1.0}, "short_factor must have 4"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"num_attention_heads": 3}, "3 heads do not divide"),
        ("t5", {"relative_attention_max_distance": 10**12}, "distances"),
        ("resnet", {"layer_type": "wide"}, "layer_type"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(tmp_path, family, changes, cause):
    file = write_checkpoint(tmp_path, family) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(claret.ModelError, match=cause):
        claret.load(tmp_path)


@pytest.mark.parametrize(
    ("family", "key", "rate"),
    [("llama", "attention_dropout", 0.5), ("convnext", "drop_path_rate", 0.5), ("whisper", "encoder_layerdrop", 0.9)],
)
def test_dropout_changes_only_training(tmp_path, family, key, rate):
    trainer = trainer_for(write_checkpoint(tmp_path, family, **{key: rate}))
    assert_as_recorded(trainer.run(inputs_of(trainer)), RECORDED[family]["outputs"])
    assert not np.allclose(summary(gradients_of(trainer)), RECORDED[family]["gradients"], rtol=0.01)


def test_attention_with_next_to_no_dropout_has_the_fused_gradients(tmp_path):
    trainer = trainer_for(write_checkpoint(tmp_path, "gemma2", attention_dropout=1e-9))
    assert_as_recorded(gradients_of(trainer), RECORDED["gemma2"]["gradients"])
    left_padded = inputs_of(trainer) | {"attention_mask": INPUTS["attention_mask"][:, ::-1].copy()}
    assert np.isfinite(summary(trainer.gradients(left_padded, np.zeros((2, 7, 12), np.float32)))).all()


def test_a_padding_row_gets_no_gradient():
    ids = nn.Input("ids", (None, 3), np.int64)
    trainer = claret.TrainSession(nn.build(ids, nn.Embedding(3, 2, -1, name="t")(ids)), losses.MSE(), device="cpu")
    gradient = trainer.gradients(np.array([[0, 1, 2]]), np.zeros((1, 3, 2), np.float32))["t.weight"]
    assert gradient.any(1).tolist() == [True, True, False]
