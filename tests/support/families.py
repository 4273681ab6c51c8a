"""A tiny checkpoint of each family, with weights from a seed. ci/record_families.py has transformers run them."""

import json
import zlib
from pathlib import Path

import numpy as np

from claret.runtime.model.formats import safetensors_file
from claret.session.architectures import loading

RECORD = Path(__file__).parents[1] / "session" / "architectures" / "recorded.json"

_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = _SIZES | {"vocab_size": 12, "intermediate_size": 20, "pad_token_id": 1}
_DECODER = _TEXT | {"num_key_value_heads": 1, "rope_theta": 50.0}
_GEMMA = _DECODER | {"head_dim": 8, "sliding_window": 3, "query_pre_attn_scalar": 3}
_BERT = _TEXT | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "max_position_embeddings": 12}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 2]}
_TRAINED_LENGTH = {"original_max_position_embeddings": 4}
_LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 0.1, "high_freq_factor": 0.5} | _TRAINED_LENGTH
_DYNAMIC = {"type": "dynamic", "factor": 2.0}
_YARN = {"type": "yarn", "factor": 4.0} | _TRAINED_LENGTH
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 2.0], "long_factor": [3.0, 5.0]}
CASES = {
    "llama": ("LlamaForCausalLM", _DECODER | {"rope_scaling": _LLAMA3, "tie_word_embeddings": True}),
    "mistral": (
        "MistralForSequenceClassification",
        _DECODER | {"sliding_window": 3, "max_position_embeddings": 4, "rope_scaling": _DYNAMIC},
    ),
    "qwen2": ("Qwen2ForCausalLM", _DECODER | {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
    "qwen3": ("Qwen3ForCausalLM", _DECODER | {"head_dim": 6, "rope_scaling": _YARN}),
    "gemma2": ("Gemma2ForCausalLM", _GEMMA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),
    "gemma3_text": (
        "Gemma3ForCausalLM",
        _GEMMA | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "phi3": ("Phi3ForCausalLM", _DECODER | _TRAINED_LENGTH | {"partial_rotary_factor": 0.5, "rope_scaling": _LONGROPE}),
    "smollm3": ("SmolLM3ForCausalLM", _DECODER | {"no_rope_layer_interval": 2}),
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": 12, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32}
        | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    ),
    "bert": ("BertForMaskedLM", _BERT),
    "roberta": ("RobertaForSequenceClassification", _BERT | {"type_vocab_size": 1}),
    "xlm-roberta": ("XLMRobertaForTokenClassification", _BERT),
    "distilbert": (
        "DistilBertForQuestionAnswering",
        {"vocab_size": 12, "dim": 16, "hidden_dim": 20, "n_layers": 2, "n_heads": 2}
        | dict.fromkeys(["dropout", "attention_dropout", "qa_dropout"], 0.0),
    ),
    "mpnet": ("MPNetModel", _BERT),
    "modernbert": ("ModernBertForSequenceClassification", _TEXT | {"local_attention": 4, "classifier_pooling": "mean"}),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 12, "d_model": 16, "d_kv": 6, "d_ff": 20, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
        | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "relative_attention_num_buckets": 8},
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        {"vocab_size": 12, "num_mel_bins": 5, "d_model": 16, "max_source_positions": 9, "max_target_positions": 8}
        | {"encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 20, "pad_token_id": 1}
        | {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 24},
    ),
    "vit": ("ViTForImageClassification", _SIZES | {"intermediate_size": 20, "image_size": [20, 24], "patch_size": 4}),
    "dinov2": ("Dinov2ForImageClassification", _SIZES | {"image_size": 12, "patch_size": 4, "use_mask_token": False}),
    "resnet": ("ResNetForImageClassification", _STAGES | {"embedding_size": 8}),
    "convnext": ("ConvNextForImageClassification", _STAGES | {"num_stages": 2}),
    "segformer": (
        "SegformerForSemanticSegmentation",
        _STAGES | {"num_encoder_blocks": 2, "sr_ratios": [2, 1], "decoder_hidden_size": 8}
        | {"classifier_dropout_prob": 0.0, "drop_path_rate": 0.0},
    ),
}  # fmt: skip

_random = np.random.default_rng(0)
_MASK = np.array([[1] * 7, [1] * 6 + [0]])
INPUTS = {
    "input_ids": np.where(_MASK, _random.integers(2, 12, _MASK.shape), 1),
    "attention_mask": _MASK,
    "token_type_ids": _random.integers(2, size=_MASK.shape),
    "decoder_input_ids": _random.integers(12, size=(2, 5)),
    "pixel_values": _random.standard_normal((2, 3, 20, 24), np.float32),
    "input_features": _random.standard_normal((2, 5, 18), np.float32),
}


def values_for(name, shape):
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    return 1 + abs(values) if name.endswith("running_var") else values * (0.3 if len(shape) > 1 else 0.7)


def write_checkpoint(folder, family, edit=lambda weights: weights, **changes):
    name, settings = CASES[family]
    settings = {"model_type": family, "architectures": [name], **settings, **changes}
    known, name = loading.find_class(settings, family)
    graph = loading.make_graph(known, name, known.read_config(settings, family), False, family)
    weights = {key: values_for(key, shape) for key, shape in loading.weight_shapes(graph).items()}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "model.safetensors").write_bytes(safetensors_file.to_bytes(edit(weights), {"format": "pt"}))
    return folder


def inputs_of(model):
    return {spec.name: INPUTS[spec.name] for spec in model.inputs}


def summary(arrays):
    """A few numbers that depend on every element of the arrays, and on its place."""
    products = (x.reshape(-1).astype(float) @ values_for(name, (x.size, 6)) for name, x in arrays.items())
    return sum(products).tolist()
