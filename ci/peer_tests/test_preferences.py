"""DPO against TRL's trainer: the losses of several steps, and the weights after them."""

import datasets
import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers as tf
import trl

from claret.text import LanguageModel

WORDS = ["<pad>", "<end>", "<user>", "<assistant>", "<system>", *"abcdefghij"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end>{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
STEPS, RATE, BETA = 4, 0.02, 0.3


@pytest.fixture(autouse=True)
def _on_numpy(monkeypatch, tmp_path):
    monkeypatch.setenv("CLARET_DEVICE", "cpu")
    monkeypatch.chdir(tmp_path)


def save_base(family, template):
    torch.manual_seed(0)
    more = {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16} if family != "gpt2" else {}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    config = tf.AutoConfig.for_model(family, vocab_size=len(WORDS), **ids, **SIZES, **more)
    tf.AutoModelForCausalLM.from_config(config).save_pretrained("base")
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: at for at, x in enumerate(WORDS)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(WORDS[:5])
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained("base")
    return tokenizer


def make_rows(form):
    random = np.random.default_rng(0)

    def text(first):
        return " ".join([first, *random.choice(WORDS[5:], random.integers(1, 7))])

    for _ in range(5):
        parts = {"prompt": text("a"), "chosen": " " + text("b"), "rejected": " " + text("c")}
        if "messages" in form:
            parts = {
                key: [{"role": "user" if key == "prompt" else "assistant", "content": x}] for key, x in parts.items()
            }
        yield {key: parts["prompt"] + parts[key] for key in ("chosen", "rejected")} if "implicit" in form else parts


@pytest.mark.parametrize(
    ("family", "form", "has_adapter"),
    [
        ("llama", "messages", True),
        ("llama", "implicit messages", False),
        ("gemma2", "texts", True),
        ("gpt2", "implicit texts", False),  # which has dropout
    ],
)
def test_steps_are_those_of_trl(family, form, has_adapter):
    tokenizer = save_base(family, TEMPLATE if "messages" in form else None)
    rows = list(make_rows(form))
    net = tf.AutoModelForCausalLM.from_pretrained("base", attn_implementation="eager")
    if has_adapter:  # one that changes the model, and so belongs to the reference
        net = peft.get_peft_model(net, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
        net.save_pretrained("adapter")
    ours = LanguageModel("base", "adapter" if has_adapter else None)
    shared = {"batch_size": len(rows), "lr": RATE, "beta": BETA, "optimizer": "sgd", "schedule": "constant"}
    history = ours.fit(rows, STEPS, trainable=None if has_adapter else "*", **shared)
    ours.save("tuned")

    config = trl.DPOConfig(
        "trl", per_device_train_batch_size=len(rows), num_train_epochs=STEPS, learning_rate=RATE, beta=BETA,
        lr_scheduler_type="constant", logging_steps=1, save_strategy="no", report_to=[], use_cpu=True, bf16=False,
        optim="sgd", disable_tqdm=True,
    )  # fmt: skip
    reference = None if has_adapter else tf.AutoModelForCausalLM.from_pretrained("base", attn_implementation="eager")
    trainer = trl.DPOTrainer(
        net, reference, config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    trainer.train()
    logs = trainer.state.log_history[:STEPS]
    assert history["loss"] == pytest.approx([x["loss"] for x in logs], abs=2e-4)
    assert history["accuracy"][1:] == pytest.approx([x["rewards/accuracies"] for x in logs[1:]])
    assert history["loss"][-1] < 0.65
    want = (net.merge_and_unload() if has_adapter else net).state_dict()
    for name, value in tf.AutoModelForCausalLM.from_pretrained("tuned").state_dict().items():
        np.testing.assert_allclose(value, want[name], atol=2e-5, err_msg=name)
