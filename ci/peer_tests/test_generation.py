"""Generation against transformers, under seeded settings."""

import json
import random
import warnings

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from claret.session.tasks.generation.config import GENERATION_KEYS
from claret.session.tasks.generation.sampling import Sampling
from claret.text import LanguageModel

SPECIAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LETTERS = "abcdefghi"
VOCABULARY = len(SPECIAL) + len(LETTERS)  # so small that repeats and ends are common


def letter_tokenizer():
    names = [*SPECIAL.values(), *LETTERS]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({name: at for at, name in enumerate(names)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **SPECIAL)


class Call(torch.nn.Module):
    def __init__(self, net, function):
        super().__init__()
        self.net = net
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(net, function, file, inputs, output):
    axes = {name: {0: "batch", 1: f"{name}_length"} for name in inputs}
    names = {"input_names": list(inputs), "output_names": [output], "dynamic_axes": axes}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Call(net, function).eval(), tuple(inputs.values()), str(file), dynamo=False, **names)


IDS_EXAMPLE, MASK_EXAMPLE = torch.full((2, 5), 4), torch.tensor([[1] * 5, [1] * 4 + [0]])


def write_decoder(folder):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.3, **sizes, **IDS)
    net = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()

    def decode(ids, mask, positions):
        return net(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=False).logits

    inputs = {"input_ids": IDS_EXAMPLE, "attention_mask": MASK_EXAMPLE, "position_ids": torch.arange(5).repeat(2, 1)}
    export(net, decode, folder / "model.onnx", inputs, "logits")
    return net


def write_encoder_decoder(folder):
    sizes = {f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in [("layers", 1), ("ffn_dim", 32)]}
    config = transformers.BartConfig(vocab_size=VOCABULARY, d_model=32, init_std=0.3, **sizes, **IDS)
    net = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager").eval()

    def encode(ids, mask):
        return net.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state

    def decode(ids, states, mask):
        return net(decoder_input_ids=ids, encoder_outputs=(states,), attention_mask=mask, use_cache=False).logits

    inputs = {"input_ids": IDS_EXAMPLE, "attention_mask": MASK_EXAMPLE}
    export(net, encode, folder / "encoder_model.onnx", inputs, "last_hidden_state")
    inputs = {"input_ids": IDS_EXAMPLE[:, :3], "encoder_hidden_states": torch.randn(2, 5, 32)}
    export(net, decode, folder / "decoder_model.onnx", inputs | {"encoder_attention_mask": MASK_EXAMPLE}, "logits")
    return net


@pytest.fixture(scope="module", params=[write_decoder, write_encoder_decoder])
def published(request, tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("model")
    net = request.param(folder)
    net.config.save_pretrained(folder)
    letter_tokenizer().save_pretrained(folder)
    return net, folder


def draw_settings(draw):
    def tokens(most):
        return draw.sample(range(2, VOCABULARY), draw.randint(1, most))

    choices = {
        "min_length": draw.randint(1, 9),
        "min_new_tokens": draw.randint(1, 6),
        "repetition_penalty": draw.choice([0.7, 1.3, 3.0]),
        "encoder_repetition_penalty": draw.choice([0.5, 2.0]),
        "no_repeat_ngram_size": draw.randint(2, 3),
        "encoder_no_repeat_ngram_size": draw.randint(2, 3),
        "bad_words_ids": [tokens(3) for _ in range(3)],
        "sequence_bias": [[tokens(2), draw.uniform(-4, 4)] for _ in range(4)],
        "forced_bos_token_id": draw.randrange(3, VOCABULARY),
        "forced_eos_token_id": 2,
        "exponential_decay_length_penalty": [draw.randint(0, 4), 1.5],
        "suppress_tokens": draw.sample(range(3, VOCABULARY), 2),
        "begin_suppress_tokens": tokens(3),
        "stop_strings": ["".join(draw.choices(LETTERS, k=draw.randint(1, 2))) for _ in range(3)],
        "decoder_start_token_id": draw.randrange(VOCABULARY),
        "renormalize_logits": True,
        "remove_invalid_values": True,
    }
    settings = dict(draw.sample(sorted(choices.items()), draw.randint(1, 5)))
    if settings.get("forced_bos_token_id") in settings.get("suppress_tokens", ()):  # transformers refuses that
        del settings["suppress_tokens"]
    return IDS | settings | {draw.choice(["max_length", "max_new_tokens"]): draw.randint(9, 12)}


@pytest.mark.parametrize("seed", range(60))
def test_greedy_text_is_that_of_transformers(published, seed):
    net, folder = published
    draw = random.Random(seed)
    settings = draw_settings(draw)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    net.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    tokenizer = letter_tokenizer()
    prompts = ["".join(draw.choices(LETTERS, k=length)) for length in (1, 3, 6)]
    want = []
    for prompt in prompts:
        made = net.generate(torch.tensor([tokenizer.encode(prompt)]), tokenizer=tokenizer)[0]
        first = 1 if net.config.is_encoder_decoder else len(prompt)
        want.append(tokenizer.decode(made[first:], skip_special_tokens=True))
    assert LanguageModel(folder, device="cpu").generate(prompts) == want, settings


@pytest.mark.parametrize("seed", range(100))
def test_sampling_has_the_probabilities_of_transformers(seed):
    draw = random.Random(seed)
    choices = {name: draw.uniform(0.05, 0.95) for name in ("top_h", "top_p", "min_p", "typical_p")}
    choices |= {name: draw.uniform(0.001, 0.1) for name in ("epsilon_cutoff", "eta_cutoff")}
    choices |= {"temperature": draw.uniform(0.3, 2), "top_k": draw.randint(1, 200)}
    settings = dict(draw.sample(sorted(choices.items()), draw.randint(1, 4)))
    config = transformers.GenerationConfig(do_sample=True, **settings)
    warp = transformers.GenerationMixin()._get_logits_processor(config)
    scores = np.random.default_rng(seed).normal(scale=2, size=150)
    want = warp(None, torch.tensor(scores[None])).softmax(-1)[0].numpy()
    tokens, probabilities = Sampling(**settings).distribution(scores)
    np.testing.assert_allclose(np.bincount(tokens, probabilities, len(scores)), want, atol=1e-9, err_msg=str(settings))


def test_each_key_of_generation_config_is_classified():
    assert [key for key in vars(transformers.GenerationConfig()) if key not in GENERATION_KEYS] == []
