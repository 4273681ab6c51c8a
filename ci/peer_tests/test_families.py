"""Every family and head against transformers, under seeded settings: outputs, gradients, caches and keys."""

import json
import random
import warnings

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import claret
from claret import losses
from claret.runtime.model.declarations import DROPOUT, declared_caches, declared_number
from claret.runtime.model.formats import pretrained
from claret.session.architectures import blocks, loading
from claret.session.architectures.table import FAMILIES, family_named

VOCABULARY, LENGTH = 41, 11
ACTIVATIONS = ["gelu", "gelu_new", "silu", "relu", "quick_gelu", "gelu_pytorch_tanh"]
FLAG = [False, True]
SIZES = {"hidden_size": [16, 24], "num_hidden_layers": [2, 3], "num_attention_heads": [2, 4]}
TEXT = SIZES | {
    "vocab_size": [VOCABULARY], "intermediate_size": [20], "pad_token_id": [0, 1, 3], "tie_word_embeddings": FLAG,
    "bos_token_id": [1], "eos_token_id": [2],
}  # fmt: skip
DECODER = TEXT | {
    "num_key_value_heads": [1, 2], "head_dim": [8, 12], "hidden_act": ACTIVATIONS, "rms_norm_eps": [1e-6, 1e-2],
    "max_position_embeddings": [8, 32],
}  # fmt: skip
WINDOWS = {"sliding_window": [3, 6], "use_sliding_window": [True, True, False]}
GEMMA = DECODER | {
    "sliding_window": [3, 6], "hidden_activation": ACTIVATIONS, "query_pre_attn_scalar": [3, 16],
    "attention_bias": FLAG, "attn_logit_softcapping": [None, 0.5], "final_logit_softcapping": [None, 2.0],
}  # fmt: skip
BERT = TEXT | {"hidden_act": ACTIVATIONS, "layer_norm_eps": [1e-12, 1e-2], "max_position_embeddings": [20]}
VIT = SIZES | {"hidden_act": ACTIVATIONS, "qkv_bias": FLAG, "num_channels": [1, 3], "layer_norm_eps": [1e-12, 1e-2]}
STAGES = {
    "hidden_sizes": [[8, 16], [8, 8]],
    "depths": [[1, 2], [2, 1]],
    "num_channels": [1, 3],
    "hidden_act": ACTIVATIONS,
}
CHOICES = {
    "llama": DECODER | {"attention_bias": FLAG, "mlp_bias": FLAG},
    "mistral": DECODER | {"sliding_window": [None, 4]},
    "qwen2": DECODER | WINDOWS | {"max_window_layers": [0, 1]},
    "qwen3": DECODER | WINDOWS | {"max_window_layers": [0, 1], "attention_bias": FLAG},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA | {"sliding_window_pattern": [2, 3], "use_bidirectional_attention": [False, False, True]},
    "phi3": DECODER | {
        "hidden_size": [32], "num_attention_heads": [4], "head_dim": [8], "sliding_window": [None, 4],
        "partial_rotary_factor": [1.0, 0.5], "original_max_position_embeddings": [6, 16],
    },
    "smollm3": DECODER | WINDOWS | {"no_rope_layer_interval": [2, 3], "attention_bias": FLAG, "mlp_bias": FLAG},
    "gpt2": {
        "vocab_size": [VOCABULARY], "n_embd": [16], "n_layer": [2, 3], "n_head": [2, 4], "n_inner": [None, 20],
        "n_positions": [20], "activation_function": ACTIVATIONS, "scale_attn_weights": FLAG, "pad_token_id": [0, 3],
        "scale_attn_by_inverse_layer_idx": FLAG, "tie_word_embeddings": FLAG, "layer_norm_epsilon": [1e-5, 1e-2],
    },
    "bert": BERT | {"type_vocab_size": [2, 3]},
    "roberta": BERT | {"type_vocab_size": [1, 2]},
    "xlm-roberta": BERT | {"type_vocab_size": [1, 2]},
    "distilbert": {
        "vocab_size": [VOCABULARY], "dim": [16], "hidden_dim": [20], "n_layers": [1, 2], "n_heads": [2, 4],
        "activation": ACTIVATIONS, "sinusoidal_pos_embds": FLAG, "pad_token_id": [0, 3], "tie_word_embeddings": FLAG,
    },
    "mpnet": BERT | {"relative_attention_num_buckets": [32, 40]},
    "modernbert": TEXT | {
        "local_attention": [4, 7], "global_attn_every_n_layers": [2, 3], "hidden_activation": ACTIVATIONS,
        "norm_bias": FLAG, "attention_bias": FLAG, "mlp_bias": FLAG, "decoder_bias": FLAG, "classifier_bias": FLAG,
        "classifier_pooling": ["cls", "mean"], "classifier_activation": ACTIVATIONS, "norm_eps": [1e-5, 1e-2],
        "global_rope_theta": [50.0], "local_rope_theta": [9.0],
    },
    "t5": {
        "vocab_size": [VOCABULARY], "d_model": [16], "d_kv": [4, 6], "d_ff": [20], "num_layers": [1, 2],
        "num_decoder_layers": [None, 3], "num_heads": [2, 3], "feed_forward_proj": ["relu", "gated-gelu", "gated-silu"],
        "relative_attention_num_buckets": [8, 32], "relative_attention_max_distance": [20, 128],
        "tie_word_embeddings": FLAG,
    },
    "whisper": {
        "vocab_size": [VOCABULARY], "num_mel_bins": [5, 8], "d_model": [16, 24], "max_source_positions": [6, 9],
        "max_target_positions": [7, 12], "encoder_layers": [1, 3], "decoder_layers": [1, 2], "encoder_ffn_dim": [20],
        "decoder_ffn_dim": [28], "encoder_attention_heads": [2, 4], "decoder_attention_heads": [2, 4],
        "activation_function": ACTIVATIONS, "scale_embedding": FLAG, "tie_word_embeddings": FLAG,
        "pad_token_id": [0, 3], "bos_token_id": [1], "eos_token_id": [2], "decoder_start_token_id": [1],
    },
    "vit": VIT | {
        "intermediate_size": [20], "image_size": [12, [12, 18]], "patch_size": [4, [3, 6]],
        "pooler_act": ["tanh", "relu"], "pooler_output_size": [None, 7],
    },
    "dinov2": VIT | {
        "image_size": [12, 32], "patch_size": [4, 5], "mlp_ratio": [1, 3], "use_swiglu_ffn": FLAG,
        "use_mask_token": FLAG,
    },
    "resnet": STAGES | {
        "embedding_size": [6, 8], "layer_type": ["basic", "bottleneck"], "downsample_in_first_stage": FLAG,
        "downsample_in_bottleneck": FLAG,
    },
    "segformer": STAGES | {
        "num_encoder_blocks": [2], "sr_ratios": [[2, 1], [4, 2]], "patch_sizes": [[7, 3], [4, 2]],
        "strides": [[4, 2], [3, 1]], "num_attention_heads": [[1, 2], [2, 4]], "mlp_ratios": [[1, 3]],
        "decoder_hidden_size": [6], "drop_path_rate": [0.0], "layer_norm_eps": [1e-2], "reshape_last_stage": FLAG,
    },
    "convnext": STAGES | {
        "num_stages": [2], "patch_size": [2, 4], "layer_scale_init_value": [0.0, 1.0], "layer_norm_eps": [1e-12, 1e-2],
    },
}  # fmt: skip
SCALINGS = {
    "linear": {"type": "linear", "factor": 3.0},
    "dynamic": {"rope_type": "dynamic", "factor": 3.0},
    "llama3": {
        "rope_type": "llama3", "factor": 4.0, "low_freq_factor": 0.3, "high_freq_factor": 1.0,
        "original_max_position_embeddings": 7,
    },
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    "yarn with all keys": {
        "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 6.0, "beta_slow": 2.0,
        "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False,
    },
    "longrope": {"rope_type": "longrope", "original_max_position_embeddings": 6},
}  # fmt: skip
CLASSES = [(family, name) for family in CHOICES for name in family_named(family).classes if hasattr(transformers, name)]
GENERATORS = [(family, name) for family, name in CLASSES if getattr(transformers, name).can_generate()]


def draw_settings(family, name, seed, scaling=None):
    """They have the older spellings, where there are two."""
    chance = random.Random(f"{name} {seed}")
    settings = {key: chance.choice(values) for key, values in CHOICES[family].items()}
    if "Classification" in name:
        settings["num_labels"] = chance.choice([1, 3])
    if "Segmentation" in name:  # transformers cannot undo the other setting
        settings |= {"num_labels": chance.choice([1, 3]), "reshape_last_stage": True}
    if "rms_norm_eps" in settings:
        settings["rope_theta"] = chance.choice([30.0, 1000.0])
        kinds = {"phi3": ["longrope"], "gemma3_text": ["llama3", "yarn"]}.get(family, list(SCALINGS))
        if scaling := scaling or chance.choice([None, *kinds]):
            pairs = int(settings["head_dim"] * settings.get("partial_rotary_factor", 1)) // 2
            factors = {key: [chance.uniform(1, 4) for _ in range(pairs)] for key in ("short_factor", "long_factor")}
            settings["rope_scaling"] = SCALINGS[scaling] | (factors if scaling == "longrope" else {})
    return settings


def save_network(folder, family, name, settings, keeps_spelling=False):
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(settings)))
    rates = {key: 0.0 for key, x in vars(config).items() if ("dropout" in key or "pdrop" in key) and x}
    config.update(rates := rates | ({"classifier_dropout": 0.0} if "TokenClassification" in name else {}))
    torch.manual_seed(0)
    network = getattr(transformers, name)(config)
    with torch.no_grad():
        for weight in network.parameters():
            weight += 0.15 * torch.randn_like(weight)
    network.save_pretrained(folder)
    if keeps_spelling and family != "t5":  # which always saves a tied head
        text = json.dumps(settings | rates | {"model_type": family, "architectures": [name]})
        (folder / "config.json").write_text(text)
    return getattr(transformers, name).from_pretrained(folder, attn_implementation="eager")


def draw_inputs(model, config):
    """The rows are whole, padded on the right and padded on the left. The first holds the padding token too."""
    chance = np.random.default_rng(0)
    mask = np.ones((3, LENGTH), np.int64)
    mask[1, -3:] = mask[2, :2] = 0
    inputs = {}
    for spec in model.inputs:
        if spec.name == "pixel_values":
            shape = [n if isinstance(n, int) else size for n, size in zip(spec.shape, (3, 0, 36, 41), strict=True)]
            inputs[spec.name] = chance.standard_normal(shape, np.float32)
        elif spec.name == "input_features":
            inputs[spec.name] = chance.standard_normal((3, *spec.shape[1:]), np.float32)
        elif spec.name == "input_ids":
            inputs[spec.name] = np.where(mask, chance.integers(4, VOCABULARY, mask.shape), config.pad_token_id)
            inputs[spec.name][0, 4] = config.pad_token_id
        elif spec.name == "decoder_input_ids":
            inputs[spec.name] = chance.integers(VOCABULARY, size=(3, 7))
        else:
            inputs[spec.name] = mask if spec.name == "attention_mask" else chance.integers(2, size=mask.shape)
    return inputs


def in_torch(network, inputs):
    return network(**{name: torch.from_numpy(x) for name, x in inputs.items()})


def assert_close(got, want, label, floor=0.0):
    assert got.shape == want.shape, label
    assert np.abs(got - want).max() <= 5e-4 * np.abs(want).max() + floor, label


def compare(folder, network):
    with warnings.catch_warnings(action="error"):
        model = claret.load(folder)
    inputs = draw_inputs(model, network.config)
    wanted = in_torch(network.eval(), inputs)
    served = onnxruntime.InferenceSession(model.to_bytes()).run(None, inputs)
    mask = inputs.get("attention_mask")
    for (name, got), from_onnxruntime in zip(claret.Session(model, "cpu").run(inputs).items(), served, strict=True):
        seen = mask > 0 if got.shape[:2] == np.shape(mask) else ...
        for x in got, from_onnxruntime:
            assert_close(x[seen], wanted[name].detach().numpy()[seen], name)

    if mask is not None:  # a query that sees only padding has no set result, so none may
        inputs["attention_mask"] = np.ones_like(mask)
        inputs["attention_mask"][1, -1] = 0
    name = model.outputs[0].name
    output = in_torch(network.train(), inputs)[name]
    target = torch.randn_like(output)
    torch.nn.functional.mse_loss(output, target).backward()
    for weight in network.parameters():  # saving gives the gradients the names that the file has
        weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    network.save_pretrained(folder / "gradients")
    expected = load_file(folder / "gradients" / "model.safetensors")
    gradients = claret.TrainSession(model, losses.MSE(output=name), device="cpu").gradients(inputs, target.numpy())
    largest = max(np.abs(x).max() for x in gradients.values())
    for key, want in expected.items():
        if not key.endswith(("running_mean", "running_var", "num_batches_tracked")):
            assert_close(gradients.get(key, 0 * want), want, key, 2e-5 * largest)


def test_every_family_has_settings():
    assert CHOICES.keys() == FAMILIES.keys()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("family", "name"), CLASSES)
def test_outputs_and_gradients(tmp_path, family, name, seed):
    compare(tmp_path, save_network(tmp_path, family, name, draw_settings(family, name, seed), seed % 2))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("scaling", SCALINGS)
def test_rotary_scaling(tmp_path, scaling, seed):
    settings = draw_settings("llama", "LlamaModel", seed, scaling) | {"max_position_embeddings": 8}
    compare(tmp_path, save_network(tmp_path, "llama", "LlamaModel", settings, seed % 2))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("family", "name"), GENERATORS)
def test_caches(tmp_path, family, name, seed):
    """Rows that are padded on the left, in three runs. The rotary frequencies do not change on the way."""
    lengths = {"max_position_embeddings": 32, "original_max_position_embeddings": 16}
    settings = draw_settings(family, name, seed)
    settings |= lengths if "rope_theta" in settings else {}
    settings.pop("use_bidirectional_attention", None)
    network = save_network(tmp_path, family, name, settings).eval()
    model = loading.build(pretrained.read_folder(tmp_path / pretrained.WEIGHTS), with_caches=True)
    given = draw_inputs(claret.load(tmp_path), network.config)
    if family == "whisper":
        fixed = {"input_features": given["input_features"]}
        steps = {"input_ids": given["decoder_input_ids"], "position_ids": np.tile(np.arange(7), (3, 1))}
    elif ids := given.get("decoder_input_ids", np.array([])).tolist():
        fixed = {"encoder_input_ids": given["input_ids"], "encoder_attention_mask": given["attention_mask"]}
        steps = {"input_ids": np.array(ids), "attention_mask": np.ones_like(ids)}
    else:
        fixed = {}
        steps = given = given | {"position_ids": np.maximum(given["attention_mask"].cumsum(1) - 1, 0)}
    caches = declared_caches(model.skeleton.graph.input)
    past = {x.name: np.zeros((3, x.shape[1], 0, x.shape[3]), np.float32) for x in model.inputs if x.name in caches}
    session = claret.Session(model, "cpu", state=caches)
    logits = []
    for start, end in (0, 4), (4, 5), (5, None):
        inputs = {key: x[:, 0 if key == "attention_mask" else start : end] for key, x in steps.items()}
        logits.append(session.run(inputs | fixed | ({} if start else past))["logits"])
    seen = steps["attention_mask"] > 0 if "attention_mask" in steps else ...
    assert_close(np.concatenate(logits, 1)[seen], in_torch(network, given).logits.detach().numpy()[seen], name)


@pytest.mark.parametrize(("family", "name"), CLASSES)
def test_dropout_comes_as_often_at_each_rate(tmp_path, monkeypatch, family, name):
    config = transformers.AutoConfig.for_model(family, **draw_settings(family, name, 0))
    keys = [key for key in vars(config) if "dropout" in key or "pdrop" in key]
    config.update({key: (at + 1) / 16 for at, key in enumerate(keys)})
    network = getattr(transformers, name)(config)
    network.save_pretrained(tmp_path)
    model = claret.load(tmp_path)
    wanted = []
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, p, *_, **__: wanted.append(p) or x)
    network.set_attn_implementation("eager")
    in_torch(network.train(), draw_inputs(model, config))
    ops = model.structure.ops
    rates = [float(model.structure.stored[op.inputs[1]].array) for op in ops if op.op_type == "Dropout"]
    rates += [declared_number(op.proto, DROPOUT) for op in ops]
    assert sorted(filter(None, rates)) == pytest.approx(sorted(filter(None, wanted)))


@pytest.mark.parametrize(("family", "name"), CLASSES)
def test_a_saved_folder_loads_whole(tmp_path, family, name):
    network = save_network(tmp_path / "source", family, name, draw_settings(family, name, 0))
    model = claret.load(tmp_path / "source")
    claret.TrainSession(model, losses.MSE(output=model.outputs[0].name), device="cpu").export(
        tmp_path / "saved", format="transformers"
    )
    saved, report = type(network).from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert not report["missing_keys"] | report["unexpected_keys"]
    torch.testing.assert_close(saved.state_dict(), network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", CHOICES)
def test_each_key_is_classified_and_has_its_default(family):
    settings = transformers.AutoConfig.for_model(family).to_dict()
    known = family_named(family)
    with warnings.catch_warnings(action="error"):
        known.check_keys(
            {key: 0 if x is None and key != "classifier_dropout" else x for key, x in settings.items()}, family
        )
    graphs = [known.classes[known.base](known.read_config(x, family)) for x in ({}, settings)]
    unlisted = "rope_parameters", "layer_types", "no_rope_layers", "pooler_output_size", "num_decoder_layers"
    default, spelt_out = ({k: x for k, x in vars(graph.config).items() if k not in unlisted} for graph in graphs)
    assert json.dumps(default) == json.dumps(spelt_out)


@pytest.mark.parametrize("name", transformers.activations.ACT2CLS)
def test_activations(name):
    if name in ("laplace", "prelu", "sqrtsoftplus", "xielu"):
        with pytest.raises(ValueError, match=name):
            blocks.activation(name)
        return
    x = np.linspace(-12, 12, 50, dtype=np.float32)[None]
    given = claret.nn.Input("x", (None, 50))
    got = claret.Session(claret.nn.build(given, blocks.activation(name)(given)), "cpu").run({"x": x})["output"]
    np.testing.assert_allclose(got, transformers.activations.ACT2FN[name](torch.from_numpy(x)), 1e-5, 1e-5)


@pytest.mark.parametrize("causal", FLAG)
@pytest.mark.parametrize(("buckets", "distance"), [(32, 128), (64, 256), (16, 64), (32, 100), (12, 27), (128, 1024)])
def test_the_buckets_of_distances(buckets, distance, causal):
    rows = claret.nn.Input("rows", (None,))
    bias = blocks.relative_bias(claret.nn.Embedding(buckets, 1, name="t"), 300, 1200, buckets, distance, causal)
    model = claret.nn.build(rows, bias, weights={"t.weight": np.arange(buckets, dtype=np.float32)[:, None]})
    offsets = torch.arange(1200) - torch.arange(900, 1200)[:, None]
    bucket_of = transformers.models.t5.modeling_t5.T5Attention._relative_position_bucket
    got = claret.Session(model, "cpu").run({"rows": np.zeros(1, np.float32)})["output"][0, 0]
    np.testing.assert_array_equal(got, bucket_of(offsets, not causal, buckets, distance))
