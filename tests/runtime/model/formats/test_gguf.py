"""GGUF files in and out, against the `gguf` package's reader and tables. ci/peers runs them in llama.cpp."""

import json
import struct

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from tokenizers import pre_tokenizers

import claret
from claret.runtime.model.formats.gguf import container
from claret.runtime.model.mapping import file_behind
from claret.runtime.model.sources import locate
from claret.session.tasks.text.folder import Folder
from claret.session.tasks.text.tokenizer import Tokenizer
from claret.storage import STORAGE_TYPES
from tests.runtime.model.formats.test_hub import hub  # noqa: F401
from tests.support import gguf_models as tiny
from tests.support.commands import command  # noqa: F401

IDS = [5, 300, 17, 280, 9, 310, 44, 265, 100, 7, 290, 33]
TEXT = "<|im_start|>user\n It's  2012: the rain é 你<|im_end|> in"


@pytest.fixture
def source(tmp_path):
    return tiny.write_checkpoint(tmp_path / "source")


@pytest.fixture
def file(source, tmp_path):
    return tiny.convert(source, tmp_path / "model.gguf")


def tensors_of(file):
    return {x.name: x for x in gguf.GGUFReader(file).tensors}


def types_of(file):
    return {name: x.tensor_type.name for name, x in tensors_of(file).items()}


def distance(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.parametrize("name", tiny.MODELS)
def test_a_family_keeps_its_logits_under_llama_cpps_names(tmp_path, name):
    source = tiny.write_checkpoint(tmp_path / "source", name)
    file = tiny.convert(source, tmp_path / "model.gguf")
    architecture = container.read(file).metadata["general.architecture"]
    table = gguf.get_tensor_name_map({x: key for key, x in gguf.MODEL_ARCH_NAMES.items()}[architecture], 4)
    weights = safetensors.numpy.load_file(source / "model.safetensors")
    written = {x for x in tensors_of(file) if not x.startswith("rope_")}
    assert written == {table.get_name(x, (".weight", ".bias")) for x in weights}
    assert weights.keys() <= claret.load(file).weights.keys()
    assert distance(tiny.logits(file, IDS), tiny.logits(source, IDS)) < 1e-4


@pytest.mark.parametrize(
    ("name", "ours", "theirs", "change"),
    [
        ("llama", "model.layers.1.self_attn.k_proj", "blk.1.attn_k", lambda x: x.reshape(2, 2, 8, 64).swapaxes(1, 2)),
        ("qwen2", "model.layers.1.self_attn.k_proj", "blk.1.attn_k", lambda x: x),
        ("gemma2", "model.layers.0.post_attention_layernorm", "blk.0.post_attention_norm", lambda x: x + 1),
        ("gemma3", "model.layers.0.self_attn.q_norm", "blk.0.attn_q_norm", lambda x: (x + 1) * (32 / 256) ** 0.5),
        ("gpt2", "transformer.h.0.mlp.c_fc", "blk.0.ffn_up", lambda x: x.T),
    ],
)
def test_a_weight_is_laid_out_for_llama_cpp(tmp_path, name, ours, theirs, change):
    source = tiny.write_checkpoint(tmp_path / "source", name)
    weight = safetensors.numpy.load_file(source / "model.safetensors")[f"{ours}.weight"]
    written = tensors_of(tiny.convert(source, tmp_path / "model.gguf"))[f"{theirs}.weight"]
    np.testing.assert_allclose(written.data.ravel(), change(weight).ravel(), rtol=1e-6)


def test_llama3s_factors_are_read_as_its_scaling(tmp_path):
    file = tiny.convert(tiny.write_checkpoint(tmp_path / "source", "llama3", rope_theta=5e5), tmp_path / "model.gguf")
    factors = tensors_of(file)["rope_freqs.weight"].data
    np.testing.assert_allclose(factors, [1, 1, 1, 1, 2.6945, 8, 8, 8], rtol=1e-4)
    assert tiny.LLAMA3.items() <= Folder(file).json("config.json")["rope_parameters"].items()


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_quantized_weights_stay_mapped_and_keep_their_bytes(tmp_path, name):
    source = tiny.write_checkpoint(tmp_path / "source", name)
    file = tiny.convert(source, tmp_path / "model.gguf", "int4")
    kinds = types_of(file)
    assert [kinds[f"{x}.weight"] for x in ("blk.0.ffn_up", "token_embd", "output_norm")] == ["Q4_0", "Q8_0", "F32"]
    model = claret.load(file)
    up = model.stored_values(
        "model.layers.0.mlp.up_proj.weight" if name == "llama" else "transformer.h.0.mlp.c_fc.weight"
    )
    assert file_behind(up.raw) is not None
    assert distance(tiny.logits(file, IDS), tiny.logits(source, IDS)) < 0.4
    copy = tensors_of(tiny.convert(file, tmp_path / "copy.gguf"))
    assert all(np.array_equal(x.data, copy[key].data) for key, x in tensors_of(file).items())


def test_a_float32_matrix_among_quantized_ones_keeps_its_bytes(source, tmp_path):
    name, mixed = "blk.0.ffn_up.weight", tmp_path / "mixed.gguf"
    quantized, exact = (container.read(tiny.convert(source, tmp_path / f"{x}.gguf", x)) for x in ("int4", "float32"))
    entries = {
        key: container.Entry(x.shape, getattr(x, "storage", STORAGE_TYPES["float32"]), lambda x=x: x)
        for key, x in (quantized.tensors | {name: exact.tensors[name]}).items()
    }
    container.write(mixed, quantized.metadata, entries)
    copy = tensors_of(tiny.convert(mixed, tmp_path / "copy.gguf"))
    assert all(np.array_equal(x.data, copy[key].data) for key, x in tensors_of(mixed).items())


def test_weights_keep_their_type_or_take_one_that_fits_their_rows(tmp_path):
    source = tiny.write_checkpoint(tmp_path / "source", dtype=ml_dtypes.bfloat16, intermediate_size=40)
    assert set(types_of(tiny.convert(source, tmp_path / "a.gguf")).values()) == {"BF16", "F32"}
    kinds = types_of(tiny.convert(source, tmp_path / "b.gguf", "q5_1"))
    assert (kinds["blk.0.ffn_up.weight"], kinds["blk.0.ffn_down.weight"]) == ("Q5_1", "F16")
    with pytest.raises(claret.InputError, match=r"Q4_K.*llama-quantize"):
        tiny.convert(source, tmp_path / "c.gguf", "Q4_K")


@pytest.mark.parametrize("weights", ["int4", "int8"])
def test_merging_keeps_changes_that_are_smaller_than_a_step(source, tmp_path, weights):
    base = tiny.convert(source, tmp_path / "base.gguf", weights)
    with tiny.with_random_adapter(base, "*up_proj*", size=0.01) as trainer:
        trainer.export(tmp_path / "merged.gguf")
        trainer.export(tmp_path / "exact.gguf", weights="float32")
        with pytest.warns(UserWarning, match="rounding to Q4_0 undoes"):
            trainer.export(tmp_path / "lossy.gguf", weights="int4")
    kinds = types_of(tmp_path / "merged.gguf")
    assert kinds == types_of(base) | {f"blk.{at}.ffn_up.weight": "Q8_0" for at in (0, 1)}
    before, merged, exact = (
        claret.load(tmp_path / f"{x}.gguf").values("model.layers.0.mlp.up_proj.weight")
        for x in ("base", "merged", "exact")
    )
    assert np.vdot(merged - before, exact - before) / np.sum((exact - before) ** 2) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2"])
def test_an_adapter_is_read_back(tmp_path, name):
    source = tiny.write_checkpoint(tmp_path / "source", name)
    base = tiny.convert(source, tmp_path / "base.gguf")
    with tiny.with_random_adapter(source) as trainer:
        trainer.save_adapter(adapter := tmp_path / "adapter.gguf")
        want = trainer.run(tiny.inputs_for(IDS))["logits"]
    assert gguf.GGUFReader(adapter).fields["adapter.lora.alpha"].contents() == 12
    with claret.TrainSession(base, claret.losses.MSE(), device="cpu", lora=claret.LoRA("all-linear", 4)) as other:
        other.update_weights(adapter)
        assert distance(other.run(tiny.inputs_for(IDS))["logits"], want) < 1e-4
    with pytest.raises(claret.ModelError, match="is an adapter; pass its base"):
        claret.load(adapter)
    with pytest.raises(claret.InputError, match="is not a LoRA adapter"):
        claret.text.LanguageModel(base, base, device="cpu")


@pytest.mark.parametrize("adapter", ["adapter.gguf", "adapter/"])
def test_an_adapters_base_is_not_overwritten(source, tmp_path, adapter):
    base = tiny.convert(source, tmp_path / "base.gguf")
    before = base.read_bytes()
    with tiny.with_random_adapter(base) as trainer:
        trainer.save_adapter(f"{tmp_path}/{adapter}")
        with pytest.raises(claret.InputError, match="needs the weights in it"):
            trainer.export(base)
    model = claret.text.LanguageModel(base, tmp_path / adapter, device="cpu")
    with pytest.raises(claret.InputError, match="holds the base weights"):
        model.save_adapter(base)
    model.save_adapter(tmp_path / f"second_{adapter}")
    with pytest.raises(claret.InputError, match="needs the weights in it"):
        model.save(base)
    assert base.read_bytes() == before


def test_the_commands_train_a_file_and_answer_from_it(command, source, tmp_path):  # noqa: F811
    assert not command("convert source model --format gguf --weights int4")[0]
    chat = [{"role": "user", "content": "the rain"}, {"role": "assistant", "content": "in the plain"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    (tmp_path / "chat_template.jinja").write_text("{{ raise_exception('of another model') }}")
    train = "train model --data chats.jsonl --device cpu --validation-share 0 --epochs 25 --lr 0.02"
    assert not command(f"{train} --adapter adapter.gguf")[0]
    assert not command("convert tuned.gguf folder --format transformers")[0]
    assert not command("convert tuned.gguf served --format onnx")[0]
    for model in "tuned.gguf", "model --adapter adapter.gguf", "folder", "served":
        assert command([*f"generate {model} --device cpu --prompt".split(), "the rain"])[1].strip() == "in the plain"
    for options, message in ("--trainable *norm*", "cannot hold"), ("--lora lm_head", "cannot add an adapter"):
        failure, printed = command(f"{train} --adapter a.gguf --output b.gguf {options}")
        assert message in failure
        assert "training" not in printed


@pytest.mark.parametrize(
    ("make", "kind", "pre"),
    [
        (tiny.byte_level, "gpt2", "gpt-2"),
        (
            lambda: tiny.byte_level(
                pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
            ),
            "gpt2",
            "smollm",
        ),
        (tiny.sentencepiece, "llama", "default"),
        (lambda: tiny.sentencepiece(marks_start=False), "llama", "default"),
    ],
)
def test_a_tokenizer_makes_the_same_tokens(tmp_path, make, kind, pre):
    library = make()
    library.add_tokens([tokenizers.AddedToken("rain é", normalized=False)])
    file = tiny.convert(tiny.write_checkpoint(tmp_path / "source", tokenizer=library), tmp_path / "model.gguf")
    fields = gguf.GGUFReader(file).fields
    assert [fields[f"tokenizer.ggml.{key}"].contents() for key in ("model", "pre")] == [kind, pre]
    assert len(fields["tokenizer.ggml.tokens"].contents()) == tiny.VOCABULARY
    ours = Tokenizer(Folder(file))
    assert ours.encode(TEXT).ids == library.encode(TEXT).ids
    assert ours.decode(ours.encode("It's  2012: é 你").ids) == "It's  2012: é 你"
    assert ours.template.sources == {"default": tiny.TEMPLATE}


def test_an_end_of_turns_that_llama_cpp_does_not_know_is_named(source, tmp_path):
    (source / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("<|im_end|>", "<unk>"))
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "temperature": 0.7}))
    file = tiny.convert(source, tmp_path / "model.gguf")
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.eot_token_id"].contents() == 0
    assert Folder(file).json("generation_config.json") == {
        "temperature": 0.7,
        "bos_token_id": 1,
        "eos_token_id": [2, 0, 4],
    }


def test_a_model_without_a_tokenizer_is_written_with_a_warning(source, tmp_path):
    (source / "tokenizer.json").unlink()
    with pytest.warns(UserWarning, match="no tokenizer"):
        file = tiny.convert(source, tmp_path / "model.gguf")
    assert distance(tiny.logits(file, IDS), tiny.logits(source, IDS)) < 1e-5


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "use_sliding_window"),
        ("qwen2", {"rope_scaling": tiny.YARN | {"beta_fast": 8}}, "beta_fast"),
        ("qwen2", {"head_dim": 32}, "head_dim=32"),
        ("phi3", {"head_dim": 32, "rope_scaling": None}, "head_dim=32"),
        ("gemma3", {"rope_scaling": tiny.YARN | {"attention_factor": 1.4}}, "attention_factor"),
        ("qwen3", {"attention_bias": True}, "no place for the weight"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("gemma2", {"tie_word_embeddings": False}, "lm_head"),
        ("llama", {"tokenizer": tiny.byte_level(pre_tokenizers.Whitespace())}, "pre-tokenizer"),
    ],
)
def test_what_llama_cpp_would_run_otherwise_is_refused(tmp_path, name, changes, message):
    with pytest.raises(claret.InputError, match=message):
        tiny.convert(tiny.write_checkpoint(tmp_path / "source", name, **changes), tmp_path / "model.gguf")
    assert [x.name for x in tmp_path.iterdir()] == ["source"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "window"), [("mistral", None), ("gemma3", None), ("gemma2", 256)])
def test_a_window_that_no_layer_has_is_not_written(tmp_path, name, window):
    source = tiny.write_checkpoint(tmp_path / "source", name, sliding_window=5, layer_types=["full_attention"] * 2)
    file = tiny.convert(source, tmp_path / "model.gguf")
    windows = [x for key, x in container.read(file).metadata.items() if ".sliding_window" in key]
    assert windows == ([window] if window else [])
    assert distance(tiny.logits(file, IDS), tiny.logits(source, IDS)) < 1e-4


def test_a_window_that_llama_cpp_ignores_is_kept_with_a_warning(tmp_path):
    source = tiny.write_checkpoint(tmp_path / "source", "mistral", sliding_window=5)
    with pytest.warns(UserWarning, match="past 5 tokens"):
        file = tiny.convert(source, tmp_path / "model.gguf")
    assert distance(tiny.logits(file, IDS), tiny.logits(source, IDS)) < 1e-4


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba'"),
        ({"llama.expert_count": np.uint32(8)}, "llama.expert_count"),
        ({"llama.block_count": np.uint32(2**31)}, "llama.block_count"),
        ({"llama.block_count": np.uint32(3)}, "blk.2."),
        ({"llama.attention.head_count": np.array([4, 4], np.int32)}, "llama.attention.head_count"),
        ({"llama.rope.dimension_count": np.uint32(8)}, "rope.dimension_count"),
        ({"llama.rope.scaling.type": "novel"}, "'novel'"),
        ({"llama.feed_forward_length": np.uint32(64)}, r"mlp.gate_proj.weight' \(blk.0.ffn_gate.weight\)"),
        ({"tokenizer.ggml.model": "t5"}, "'t5'"),
        ({"tokenizer.ggml.pre": "viking"}, "'viking'"),
        ({"tokenizer.ggml.token_type": np.ones(3, np.int32)}, "token_type"),
    ],
)
def test_metadata_that_cannot_be_honoured_is_refused(file, entries, message):
    tiny.rewrite(file, container.read(file).metadata | entries)
    with pytest.raises(claret.ModelError, match=message):
        claret.text.LanguageModel(file, device="cpu")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("lacking", [("attn_output.bias",), ("attn_q.bias", "ffn_up.bias")])
def test_a_llama_may_have_only_some_biases(tmp_path, lacking):
    file = tiny.convert(tiny.write_checkpoint(tmp_path / "source", "llama with biases"), tmp_path / "model.gguf")
    tiny.rewrite(file, change=lambda tensors: tensors | {k: 0 * x for k, x in tensors.items() if k.endswith(lacking)})
    want = tiny.logits(file, IDS)
    metadata = container.read(file).metadata | {"llama.attention.sliding_window": np.uint32(200)}
    tiny.rewrite(file, metadata, lambda tensors: {k: x for k, x in tensors.items() if not k.endswith(lacking)})
    assert distance(tiny.logits(file, IDS), want) < 1e-6
    tiny.rewrite(file, change=lambda tensors: {k: x for k, x in tensors.items() if k != "blk.0.attn_v.bias"})
    with pytest.raises(claret.ModelError, match=r"blk\.0\.attn_v\.bias"):
        claret.load(file)


def test_unknown_metadata_and_tensors_are_named(file):
    tiny.rewrite(file, container.read(file).metadata | {"llama.novelty": np.uint32(1), "general.license": "mit"})
    with pytest.warns(UserWarning, match=r"ignores: llama\.novelty$"):
        claret.load(file)
    tiny.rewrite(file, change=lambda tensors: tensors | {"blk.0.attn_q.scale": np.ones(1, np.float32)})
    with pytest.warns(UserWarning, match="novelty"), pytest.raises(claret.ModelError, match=r"blk\.0\.attn_q\.scale"):
        claret.load(file)


def test_a_file_that_is_cut_anywhere_is_refused(file):
    whole = file.read_bytes()
    for end in (4, 10, 30, *range(100, 12_000, 397), len(whole) // 2, len(whole) - 40):
        file.write_bytes(whole[:end])
        with pytest.raises(claret.ModelError, match=r"model\.gguf is damaged or cut short"):
            claret.load(file)


@pytest.mark.parametrize(
    ("anchor", "offset", "value", "message"),
    [
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "header claims"),
        (b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 2**40), "tokenizer.ggml.tokens' claims"),
        (b"tokenizer.ggml.tokens", 16, struct.pack("<Q", 2**64 - 1), "tokenizer.ggml.tokens' runs past"),
        (b"blk.1.ffn_up.weight", 4, struct.pack("<Q", 2**50), "blk.1.ffn_up.weight' of shape"),
        (b"blk.1.ffn_up.weight", 20, struct.pack("<I", 20), "blk.1.ffn_up.weight' as IQ4_NL"),
        (b"blk.1.ffn_up.weight", 20, struct.pack("<I", 12), "no whole blocks of Q4_K"),
        (b"blk.1.ffn_up.weight", 24, struct.pack("<Q", 0), "overlaps"),
    ],
)
def test_a_header_that_is_wrong_is_refused(file, anchor, offset, value, message):
    whole = bytearray(file.read_bytes())
    start = whole.index(anchor) + len(anchor) + offset
    whole[start : start + len(value)] = value
    file.write_bytes(whole)
    with pytest.raises(claret.ModelError, match=message):
        claret.load(file)


def test_shards_are_fetched_from_the_hub_and_read_together(hub, file):  # noqa: F811
    hub.publish({"other-Q8_0.gguf": 0, "mmproj-F16.gguf": 0})
    reader = gguf.GGUFReader(file)
    writer = gguf.GGUFWriter(hub.folder / "model.gguf", "llama", split_max_tensors=12)
    for key, field in list(reader.fields.items())[4:]:
        writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    shards = [f"model-0000{n}-of-00002.gguf" for n in (1, 2)]
    with pytest.raises(claret.ModelError, match=f"name one of them: {shards[0]}, other-Q8_0.gguf$"):
        locate("hf://owner/repo")
    np.testing.assert_array_equal(tiny.logits(f"hf://owner/repo/{shards[0]}", IDS), tiny.logits(file, IDS))
    assert hub.downloaded() == set(shards)
    (hub.folder / shards[1]).unlink()
    with pytest.raises(claret.ModelError, match=f"{shards[1]}, which is missing"):
        claret.load(hub.folder / shards[0])
