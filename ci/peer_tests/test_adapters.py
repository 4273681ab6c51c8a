"""Adapters in both directions: PEFT's in claret, and claret's in PEFT."""

import dataclasses
import random

import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers as tf
from safetensors.numpy import load_file

import claret
from claret.runtime.model.formats.peft_folder import KEYS
from claret.session.tasks.generation.decoder import Decoder
from claret.text import LanguageModel, TextEncoder

pytestmark = pytest.mark.filterwarnings("ignore", "error:.*claret")

SIZES = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
SIZES |= {
    "num_hidden_layers": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GPT2 = {"vocab_size": 40, "n_embd": 32, "n_head": 2, "n_layer": 2, "bos_token_id": 1, "eos_token_id": 2}
NETS = {  # those named "built" come from onnxruntime-genai's builder, and the others from torch.onnx.export
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES, attention_bias=True)),
    "tied llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES, tie_word_embeddings=True)),
    "gpt2": lambda: tf.GPT2LMHeadModel(tf.GPT2Config(**GPT2)),
    "bert": lambda: tf.BertModel(tf.BertConfig(**SIZES)),
    "bert classifier": lambda: tf.BertForSequenceClassification(tf.BertConfig(**SIZES)),
    "roberta classifier": lambda: tf.RobertaForSequenceClassification(tf.RobertaConfig(**SIZES)),
    "built qwen2": lambda: tf.Qwen2ForCausalLM(
        tf.Qwen2Config(**SIZES, num_key_value_heads=1, tie_word_embeddings=True)
    ),
    # The builder does not read Phi's layer_norm_eps, and takes 1e-6.
    "built phi": lambda: tf.PhiForCausalLM(tf.PhiConfig(**SIZES | {"hidden_size": 64}, layer_norm_eps=1e-6)),
    "built phi3": lambda: tf.Phi3ForCausalLM(tf.Phi3Config(**SIZES, original_max_position_embeddings=64)),
}
IDS = np.array([[5, 9, 3, 17, 30, 8]])
CHATS = [{"prompt": "w5 w9", "completion": "w3 w17"}]
LABELLED = [{"text": f"w{at + 3} w9", "label": name, "size": 10.0 * at + 0.5} for at, name in enumerate("abc")]


def test_every_key_of_loras_settings_is_classified():
    assert [x.name for x in dataclasses.fields(peft.LoraConfig) if x.name not in KEYS] == []


@dataclasses.dataclass
class Published:
    kind: str
    source: object  # PyTorch's folder
    folder: object
    net_class: type

    @property
    def output(self):
        return "last_hidden_state" if self.kind == "bert" else "logits"

    def net(self, **options):
        return self.net_class.from_pretrained(self.source, attn_implementation="eager", **options).eval()

    def open(self, adapter=None):
        return (TextEncoder if "bert" in self.kind else LanguageModel)(self.folder, adapter, device="cpu")

    def in_pytorch(self, net):
        return net.eval()(input_ids=torch.tensor(IDS))[self.output].detach().numpy()

    def in_claret(self, tuned):
        inputs = {"input_ids": IDS, "attention_mask": np.ones_like(IDS)}
        if isinstance(tuned, LanguageModel):
            inputs = Decoder(tuned.model, tuned.folder).inputs(*inputs.values())
        with claret.Session(tuned.model.cut(self.output), "cpu") as session:
            return session.run(inputs)[self.output]


def save_tokenizer(folder):
    words = ["<pad>", "<s>", "</s>", *(f"w{at}" for at in range(3, 40))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: at for at, x in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tf.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)


def export(net, file, output):
    own = net.forward
    net.forward = lambda ids, mask: own(input_ids=ids, attention_mask=mask, use_cache=False)[output]
    names = ["input_ids", "attention_mask"]
    example = torch.full((2, 5), 4), torch.tensor([[1] * 5, [1] * 4 + [0]])
    axes = {name: {0: "batch", 1: "length"} for name in names}
    torch.onnx.export(net, example, file, input_names=names, output_names=[output], dynamic_axes=axes, dynamo=False)


def publish(kind, root):
    torch.manual_seed(0)
    net = NETS[kind]()
    for weight in net.parameters():
        weight.data += torch.randn_like(weight) / 10
    net.save_pretrained(source := root / "source")
    save_tokenizer(source)
    made = Published(kind, source, root / "built" if kind.startswith("built") else source, type(net))
    if kind.startswith("built"):
        from onnxruntime_genai.models import builder

        given = None, str(source), str(made.folder), "fp32", "cpu", str(root / "cache")
        builder.create_model(*given, **builder.parse_extra_options(*given, ["hf_token=false"]))
        save_tokenizer(made.folder)
    else:
        export(made.net(), source / "model.onnx", made.output)
    return made


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    made = {}
    return lambda kind: made.get(kind) or made.setdefault(kind, publish(kind, tmp_path_factory.mktemp("model")))


def drawn_settings(net, draw):
    """Some LoraConfig that fits the model."""
    kinds = torch.nn.Linear, tf.pytorch_utils.Conv1D
    heads = "lm_head", "classifier"
    linear = [name for name, x in net.named_modules() if isinstance(x, kinds) and not name.startswith(heads)]
    lasts = sorted({name.rpartition(".")[2] for name in linear})
    chosen = draw.sample(lasts, draw.randint(1, len(lasts)))
    table = next(name for name, x in net.named_modules() if x is net.get_input_embeddings()).rpartition(".")[2]
    ends = [table, "lm_head"] if hasattr(net, "lm_head") else [table]
    settings = {"r": draw.choice([2, 4]), "lora_alpha": draw.choice([2, 7]), "use_rslora": draw.random() < 0.3}
    settings["rank_pattern"] = draw.choice([{}, {chosen[0]: 6}, {r"\w+\.1\..*": 2, chosen[-1]: 6}])
    settings["alpha_pattern"] = draw.choice([{}, {f"^{linear[0]}": 9}, {rf"\d\.[\w.]*{chosen[0]}": 3, "proj": 1}])
    settings["init_lora_weights"] = draw.choice([True, "gaussian", "orthogonal", "pissa", "olora"])
    settings["bias"] = draw.choice(["none", "none", "lora_only", "all"])
    settings["task_type"] = "SEQ_CLS" if hasattr(net, "classifier") else None
    some_ends = draw.sample(ends, draw.randint(1, len(ends)))
    if "lm_head" in some_ends and settings["init_lora_weights"] in ("pissa", "olora"):
        settings["init_lora_weights"] = True
    return settings | draw.choice(
        [
            {"target_modules": "all-linear"},
            {"target_modules": rf".*\.[01]\..*({'|'.join(chosen)})", "exclude_modules": [linear[0]]},
            {"target_modules": chosen, "layers_to_transform": [1]},
            {"target_modules": [*chosen, *some_ends], "ensure_weight_tying": draw.random() < 0.5},
            {"target_modules": chosen, "modules_to_save": some_ends, "ensure_weight_tying": draw.random() < 0.5},
        ]
    )


def train_in_peft(net, folder, **settings):
    tuned = peft.get_peft_model(net, peft.LoraConfig(**settings))
    for name, weight in tuned.named_parameters():
        if weight.requires_grad and ("pooler" not in name or hasattr(net, "classifier")):
            weight.data += torch.randn_like(weight) / 10
    tuned.save_pretrained(folder)


def assert_loads_whole(tuned, folder):
    kept, written = peft.get_peft_model_state_dict(tuned), load_file(folder / "adapter_model.safetensors")
    loaded = {*kept, *tuned.state_dict()}
    assert [name for name in written if name not in loaded] == []
    assert [name for name in kept if "lora_" in name and name not in written] == []


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", NETS)
def test_pefts_adapter_acts_alike_in_claret_and_survives_the_way_back(published, kind, seed, tmp_path):
    model, draw = published(kind), random.Random(f"{kind} {seed}")
    torch.manual_seed(seed)
    settings = drawn_settings(net := model.net(), draw)
    if kind == "bert":  # its pooler is not exported
        settings["exclude_modules"] = [*settings.get("exclude_modules", ()), "pooler.dense"]
    train_in_peft(net, tmp_path / "theirs", **settings)
    want = model.in_pytorch(peft.PeftModel.from_pretrained(model.net(), tmp_path / "theirs"))
    tuned = model.open(tmp_path / "theirs")
    np.testing.assert_allclose(model.in_claret(tuned), want, atol=3e-4, err_msg=str(settings))
    tuned.save_adapter(tmp_path / "ours")
    again = peft.PeftModel.from_pretrained(model.net(), tmp_path / "ours")
    assert_loads_whole(again, tmp_path / "ours")
    np.testing.assert_allclose(model.in_pytorch(again), want, atol=3e-4, err_msg=str(settings))


@pytest.mark.parametrize("trainable", [None, "*"])
@pytest.mark.parametrize("kind", NETS)
def test_clarets_adapter_loads_whole_with_autopeftmodel(published, kind, trainable, tmp_path):
    model = published(kind)
    tuned, options = model.open(), {"epochs": 2, "lr": 0.01, "trainable": trainable, "tie_weights": True}
    if kind == "bert":
        data, auto = [{"a": "w3 w4", "b": "w5"}, {"a": "w6", "b": "w7"}], peft.AutoPeftModelForFeatureExtraction
    elif "classifier" in kind:
        data, auto = LABELLED, peft.AutoPeftModelForSequenceClassification
        options |= {"text": "text", "label": "label"}
    else:
        data, auto = CHATS, peft.AutoPeftModelForCausalLM
    tuned.fit(data, lora=claret.LoRA("all-linear", 2, 6), **options)
    tuned.fit(data, lora=claret.LoRA("all-linear", 3), **options | {"trainable": None})
    tuned.save_adapter(tmp_path, str(model.source) if kind.startswith("built") else None)
    more = {"num_labels": 3, "ignore_mismatched_sizes": True} if "classifier" in kind else {}
    theirs = auto.from_pretrained(tmp_path, attn_implementation="eager", **more)
    assert_loads_whole(theirs, tmp_path)
    np.testing.assert_allclose(model.in_pytorch(theirs), model.in_claret(tuned), atol=3e-4)
    np.testing.assert_allclose(model.in_claret(model.open(tmp_path)), model.in_claret(tuned), atol=3e-4)


def test_a_regressions_adapter_gives_the_same_numbers_in_peft(published, tmp_path):
    model = published("bert classifier")
    tuned = model.open()
    tuned.fit(LABELLED, "text", "size", epochs=2, lr=0.01, lora=claret.LoRA("all-linear"))
    tuned.save_adapter(tmp_path)
    options = {"num_labels": 1, "ignore_mismatched_sizes": True}
    theirs = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path, **options)
    np.testing.assert_allclose(model.in_pytorch(theirs), model.in_claret(tuned), rtol=1e-4)


def test_the_adapter_of_an_attached_head_gives_the_tuned_states_in_peft(published, tmp_path):
    model = published("bert")
    tuned = model.open()
    tuned.fit(LABELLED, "text", "label", epochs=2, lr=0.01, lora=claret.LoRA("all-linear"))
    tuned.save_adapter(tmp_path)
    states = model.in_pytorch(peft.AutoPeftModelForFeatureExtraction.from_pretrained(tmp_path))
    head = load_file(tmp_path / "adapter_model.safetensors")
    weight, bias = (head[f"base_model.model.head.classifier.{name}"] for name in ("weight", "bias"))
    with claret.Session(tuned.model, "cpu") as session:
        want = session.run({"input_ids": IDS, "attention_mask": np.ones_like(IDS)})["logits"]
    np.testing.assert_allclose(states.mean(1) @ weight.T + bias, want, atol=1e-4)


@pytest.mark.parametrize("kind", ["bert classifier", "roberta classifier"])
def test_pefts_classifier_may_have_other_classes_than_the_base(published, kind, tmp_path):
    model, options = published(kind), {"num_labels": 5, "ignore_mismatched_sizes": True}
    train_in_peft(model.net(**options), tmp_path, task_type="SEQ_CLS", target_modules=["query"])
    want = model.in_pytorch(peft.PeftModel.from_pretrained(model.net(**options), tmp_path))
    tuned = model.open(tmp_path)
    assert tuned.classes == list("01234")
    np.testing.assert_allclose(model.in_claret(tuned), want, atol=3e-4)
