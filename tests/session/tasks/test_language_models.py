"""Generating and learning text. The oracle is onnxruntime, run on the whole text for each token."""

import csv
import json

import numpy as np
import onnx
import pytest
from safetensors import numpy as safetensors

import claret
from claret.runtime.opencl.programs import programs_for
from claret.session.data.rows import read_rows
from claret.session.tasks.generation.sampling import Sampling
from claret.session.tasks.text.examples import IGNORED, examples_of
from claret.session.tasks.text.tokenizer import Tokenizer
from claret.text import LanguageModel
from tests.support import language
from tests.support.language import served_answer, write_folder
from tests.support.models import error, serve

PROMPTS = ["my invoice is wrong", "help", "the screen is a very very bad screen", "one two"]
DESKS = {"invoice": "desk one", "password": "desk two", "parcel": "desk three", "screen": "desk four"}
ROWS = [{"prompt": form.format(x), "completion": y} for form in ("my {}", "help with the {}") for x, y in DESKS.items()]


def four_bit_decoder():
    return claret.quantize(language.fused_decoder(), weight_bits=4).to_proto()


FORMS = {"fused": language.fused_decoder, "decomposed": language.decomposed_decoder, "int4": four_bit_decoder}


@pytest.fixture(autouse=True)
def _on_numpy(monkeypatch, _clean_environment):
    monkeypatch.setenv("CLARET_DEVICE", "cpu")


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "base", language.fused_decoder())


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("device", ["cpu", "opencl"])
@pytest.mark.parametrize(("form", "file"), [("fused", "model.onnx"), ("decomposed", "onnx/model.onnx")])
def test_each_answer_of_a_batch_is_onnxruntimes(form, file, device, tmp_path):
    folder = write_folder(tmp_path / "base", FORMS[form](), file=file)
    want = [served_answer(folder / file, prompt) for prompt in PROMPTS]
    with LanguageModel(folder, device=device) as model:
        assert model.generate(PROMPTS, max_new_tokens=8) == want
        assert "".join(model.stream(PROMPTS[0], max_new_tokens=8)) == want[0]
    assert len(set(want)) > 1


def test_sampling_follows_its_seed_alone_and_in_a_batch(folder):
    model, settings = LanguageModel(folder), {"temperature": 1.5, "top_p": 0.95, "max_new_tokens": 10}
    alone = [model.generate(prompt, seed=3, **settings) for prompt in PROMPTS]
    assert model.generate(PROMPTS, seed=3, **settings) == alone != model.generate(PROMPTS, seed=4, **settings)


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"temperature": 1}, [0.1, 0.5, 0.15, 0.25]),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_p": 0.8}, [0, 5 / 9, 1.5 / 9, 2.5 / 9]),
        ({"min_p": 0.4}, [0, 2 / 3, 0, 1 / 3]),
        ({"temperature": 0.5, "top_k": 2}, [0, 0.8, 0, 0.2]),
    ],
)
def test_tokens_are_drawn_in_their_shares(settings, shares):
    logits, random = np.log([0.1, 0.5, 0.15, 0.25]), np.random.default_rng(0)
    picks = [Sampling(**settings).pick(logits, random) for _ in range(4000)]
    np.testing.assert_allclose(np.bincount(picks, minlength=4) / 4000, shares, atol=0.025)


def test_a_stop_string_ends_the_answer_and_is_never_streamed(folder):
    model = LanguageModel(folder)
    whole = model.generate(PROMPTS[0], max_new_tokens=8)
    stop = " ".join(whole.split()[2:4])
    assert "".join(model.stream(PROMPTS[0], max_new_tokens=8, stop=stop)) == whole[: whole.index(stop)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate("one " * 70), "from 1 to 63 tokens"),
        (lambda model: model.generate("one", temprature=1), "temperature"),
        (lambda model: model.generate([{"role": "user"}]), "messages must be"),
        (lambda model: model.load_adapter("nowhere"), "no adapter at nowhere"),
    ],
)
def test_a_bad_request_is_named(folder, call, message):
    with pytest.raises(claret.InputError, match=message):
        call(LanguageModel(folder))


def test_a_template_runs_in_a_sandbox_and_a_prompt_is_no_template(folder, tmp_path):
    assert "{{ 6 * 7 }}" in LanguageModel(folder).tokenizer.render([{"role": "user", "content": "{{ 6 * 7 }}"}], True)
    unsafe = write_folder(tmp_path / "unsafe", language.fused_decoder(), "{{ messages.__class__.__mro__ }}")
    with pytest.raises(claret.InputError, match="unsafe"):
        LanguageModel(unsafe).generate("one")


def test_only_answers_have_labels(folder):
    turns = zip(
        ["system", "user", "assistant", "user", "assistant"], ["help", "one", "two", "three", "desk four"], strict=True
    )
    rows = read_rows([{"messages": [{"role": role, "content": text} for role, text in turns]}, {"text": "a film"}])
    tokenizer = LanguageModel(folder).tokenizer
    labelled = (
        [tokenizer.library.id_to_token(x) for x in example.labels if x != IGNORED]
        for example in examples_of(rows, tokenizer, 1, None, 60)
    )
    assert list(labelled) == [["two", "<end>", "desk", "four", "<end>"], ["a", "film", "<end>"]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "one"', "line 3 is not JSON"),
        ('{"prompt": "one"}', "line 3 has no 'completion'"),
        ('{"prompt": "one", "completion": null}', "line 3 has nothing in 'completion'"),
        ('{"question": "one"}', "line 3 needs `messages`"),
        ('{"messages": [{"role": "user", "content": "one"}]}', "line 3 has no answer"),
        ("[1]", "line 3 must be an object"),
    ],
)
def test_a_bad_row_is_named_by_its_line(folder, tmp_path, line, message):
    (data := tmp_path / "rows.jsonl").write_text(f"{json.dumps(ROWS[0])}\n\n{line}\n")
    with pytest.raises(claret.InputError, match=message):
        LanguageModel(folder).fit(data)


def test_long_rows_are_counted(folder):
    with pytest.warns(UserWarning, match="4 of 8 rows are longer than 8 tokens"):
        LanguageModel(folder).fit(ROWS, max_steps=1, max_length=8)


def test_a_table_gives_the_rows_of_a_jsonl_file(tmp_path):
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Prompt", "COMPLETION"], [], *(row.values() for row in ROWS)])
    texts = (
        [(x.text("prompt"), x.text("completion")) for x in read_rows(data)] for data in (tmp_path / "rows.csv", ROWS)
    )
    assert next(texts) == next(texts)


@pytest.mark.parametrize("form", FORMS)
def test_the_commands_tune_a_folder_that_onnxruntime_serves(form, command, tmp_path):
    write_folder(tmp_path / "base", FORMS[form]())
    write_lines(tmp_path / "rows.jsonl", ROWS)
    options = "--lr 0.03 --epochs 40 --validation-share 0 --lora-rank 16 --adapter adapter"
    assert not command(f"train base --data rows.jsonl --output tuned {options}")[0]
    for row in ROWS:
        assert served_answer(tmp_path / "tuned/model.onnx", row["prompt"]) == row["completion"]
    kinds = [{x.op_type for x in onnx.load(tmp_path / name / "model.onnx").graph.node} for name in ("base", "tuned")]
    assert kinds[0] <= kinds[1] if form == "int4" else kinds[0] == kinds[1]
    for model in "tuned", "base --adapter adapter":
        assert command(["generate", *model.split(), "--prompt", "my parcel"])[1] == "desk three\n"
    assert not command("run tuned --input rows.jsonl --output answers.csv")[0]
    with (tmp_path / "answers.csv").open() as file:
        assert [row["answer"] for row in csv.DictReader(file)] == [row["completion"] for row in ROWS]


def test_python_and_the_command_train_alike(folder, command, tmp_path):
    write_lines(tmp_path / "rows.jsonl", ROWS)
    assert not command("train base --data rows.jsonl --lr 0.03 --validation-share 0 --history theirs.csv")[0]
    LanguageModel(folder).fit(ROWS, lr=0.03).to_csv("fit.csv")
    claret.train(folder, ROWS, lr=0.03, validation_share=0, output="ours", history="train.csv")
    assert len({(tmp_path / f"{name}.csv").read_text() for name in ("theirs", "fit", "train")}) == 1


def test_run_prompts_with_a_rows_system_message_tools_and_messages(command, monkeypatch, tmp_path):
    template = "{% for tool in tools or [] %}{{ tool.name }} {% endfor %}" + language.TEMPLATE
    write_folder(tmp_path / "base", language.fused_decoder(), template)
    chat = [{"role": role, "content": text} for role, text in [("user", "one"), ("assistant", "two")] * 2]
    rows = [
        {"system": "help", "prompt": "my parcel"},
        {"messages": chat, "tools": [{"name": "desk"}]},
        {"messages": chat[:1], "weight": 2},
    ]
    write_lines(tmp_path / "rows.jsonl", rows)
    seen = []
    monkeypatch.setattr(Tokenizer, "text_ids", lambda _, text, *__, **___: seen.append(text) or [4])
    assert not command("run base --input rows.jsonl")[0]
    assert {text.strip() for text in seen} == {
        "<system> help <end> <user> my parcel <end> <assistant>",
        "desk <user> one <end> <assistant> two <end> <user> one <end> <assistant>",
        "<user> one <end> <assistant>",
    }


def test_the_models_own_folder_is_never_overwritten(folder):
    with pytest.raises(claret.InputError, match="own folder"):
        LanguageModel(folder).save(folder)


def write_peft(folder, shapes, rank=2, alpha=6, seed=0):
    """As PEFT writes it. Gives the change to each module's weight, in PyTorch's layout."""
    random, tensors, changes = np.random.default_rng(seed), {}, {}
    for module, (outputs, inputs) in shapes.items():
        a, b = (random.normal(size=shape).astype(np.float32) / 5 for shape in [(rank, inputs), (outputs, rank)])
        stem = f"base_model.model.model.layers.0.{module}"
        tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
        changes[module] = b @ a * (alpha / rank)
    folder.mkdir()
    safetensors.save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": alpha}))
    return changes


SHAPES = {"self_attn.q_proj": (64, 32), "self_attn.v_proj": (32, 32), "mlp.down_proj": (32, 64)}


def test_pefts_adapter_reaches_the_parts_of_a_packed_layer_and_is_written_back(folder, tmp_path):
    changes, base = write_peft(tmp_path / "peft", SHAPES), claret.load(folder)
    packed = np.hstack([changes["self_attn.q_proj"].T, np.zeros((32, 32)), changes["self_attn.v_proj"].T])
    want = base.with_weights(
        {"wqkv": base.values("wqkv") + packed, "wd": base.values("wd") + changes["mlp.down_proj"].T}
    )
    model = LanguageModel(folder, tmp_path / "peft")
    inputs = language.decoder_inputs(base.to_proto(), np.arange(12)[None])
    assert error(serve(model.model.to_bytes(), inputs)[0], serve(want.to_bytes(), inputs)[0]) < 1e-5

    model.save_adapter(tmp_path / "again")
    tensors = safetensors.load_file(tmp_path / "again/adapter_model.safetensors")
    config = json.loads((tmp_path / "again/adapter_config.json").read_text())
    for module, change in changes.items():
        a, b = (tensors[f"base_model.model.model.layers.0.{module}.lora_{side}.weight"] for side in "AB")
        assert error(b @ a * config["lora_alpha"] / config["r"], change) < 1e-6


def test_swapping_adapters_compiles_nothing(folder, tmp_path):
    for seed in range(2):
        write_peft(tmp_path / f"peft{seed}", SHAPES, seed=seed)
    want = [LanguageModel(folder, x).generate(PROMPTS[0], max_new_tokens=8) for x in (tmp_path / "peft1", None)]
    with LanguageModel(folder, tmp_path / "peft0", device="opencl") as model:
        got = [model.generate(PROMPTS[0], max_new_tokens=8)]
        builds = programs_for(claret.devices()[0]).builds
        for adapter in tmp_path / "peft1", None:
            model.load_adapter(adapter)
            got.append(model.generate(PROMPTS[0], max_new_tokens=8))
    assert programs_for(claret.devices()[0]).builds == builds
    assert got[0] not in want
    assert got[1:] == want


def test_an_adapter_for_another_model_is_refused(folder, tmp_path):
    write_peft(tmp_path / "wide", {"mlp.down_proj": (48, 64)})
    with pytest.raises(claret.InputError, match=r"down_proj.*shape"):
        LanguageModel(folder, tmp_path / "wide")
