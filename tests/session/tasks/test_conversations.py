"""Conversations, their caches, log-probabilities and tool calls."""

import json

import numpy as np
import onnx
import pytest

import claret
from claret.session.tasks.text.chat_template import ChatTemplate
from claret.session.tasks.text.tool_calls import split_calls
from claret.text import LanguageModel
from tests.session.tasks.test_generation import ID, table_decoder, table_folder
from tests.support import gguf_models, language
from tests.support.language import write_folder
from tests.support.models import serve

CAUSAL = {"architectures": ["TableForCausalLM"], "eos_token_id": 1, "max_position_embeddings": 64}
TURNS = ["my invoice is wrong", "help", "the screen is a very bad screen"]
# Like the templates of models that think, it writes an answer in another way once it is no longer the last.
REWRITING = language.TEMPLATE.replace(
    "{{ m.content }}", "{{ 'good' if m.role == 'assistant' and loop.revindex > 2 else m.content }}"
)


def served_logprobs(folder, ids):
    proto = onnx.load(folder / "model.onnx")
    logits = serve(proto, language.decoder_inputs(proto, np.array([ids])))[0][0]
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


@pytest.mark.parametrize(
    ("form", "template", "device"),
    [
        (language.fused_decoder, language.TEMPLATE, "cpu"),
        (language.decomposed_decoder, REWRITING, "cpu"),
        (language.fused_decoder, REWRITING, None),
    ],
)
def test_a_chat_reads_only_what_is_new_and_has_onnxruntimes_probabilities(tmp_path, form, template, device):
    folder = write_folder(tmp_path / "base", form(), template)
    model = LanguageModel(folder, device=device)
    chat = model.chat(min_new_tokens=4, max_new_tokens=4, logprobs=2, suppress_tokens=list(range(6)))
    cached = []
    for text in TURNS:
        reply = chat.send(text)
        prompt = language.tokenizer().encode(model.tokenizer.render(chat.messages[:-1], True)).ids
        new = [x.id for x in reply.logprobs]
        want = served_logprobs(folder, prompt + new)[len(prompt) - 1 : -1]
        np.testing.assert_allclose([x.logprob for x in reply.logprobs], want[range(4), new], atol=1e-4)
        assert [[y.id for y in x.top] for x in reply.logprobs] == np.argsort(-want)[:, :2].tolist()
        assert ("".join(x.token for x in reply.logprobs).strip(), reply.finish_reason) == (reply.text, "length")
        cached.append(model.usage.cached_tokens)
    assert cached == [0, 10, 7 if template == REWRITING else 19]


def test_caches_do_not_outlive_other_prompts_or_other_weights(tmp_path):
    source = gguf_models.write_checkpoint(tmp_path / "source")
    for name, size in ("first", 0.1), ("second", 0.3):
        with gguf_models.with_random_adapter(source, size=size) as trainer:
            trainer.save_adapter(f"{tmp_path}/{name}/")
    messages = [{"role": role, "content": "the rain"} for role in ("user", "assistant", "user")]

    def ask(model):
        return [x.logprob for x in model.respond(messages, max_new_tokens=3, logprobs=0).logprobs]

    model = LanguageModel(source, tmp_path / "first", device="cpu")
    first = ask(model)
    assert ask(model) == pytest.approx(first, abs=1e-4)
    assert model.usage.cached_tokens == model.usage.prompt_tokens - 1
    model.generate(["the rain", "the"], max_new_tokens=3)
    assert ask(model) == first
    model.load_adapter(tmp_path / "second")
    assert ask(model) == ask(LanguageModel(source, tmp_path / "second", device="cpu")) != first


def test_a_long_chat_forgets_its_oldest_turns_but_not_its_system_message(tmp_path):
    template = "{% if messages[0].role != 'system' %}{{ raise_exception('lost') }}{% endif %}" + language.TEMPLATE
    model = LanguageModel(table_folder(tmp_path, template), device="cpu")
    chat = model.chat("help", max_new_tokens=8)
    with pytest.warns(UserWarning, match="forgets its first") as heard:
        lengths = [chat.send("my invoice is wrong") and model.usage.prompt_tokens for _ in range(12)]
    assert 40 < max(lengths) <= 56
    assert (len(chat.messages), len(heard)) == (25, 4)
    with pytest.raises(claret.InputError, match="does not fit"):
        chat.send("help " * 70)
    assert len(chat.messages) == 25


def test_a_chat_keeps_an_answer_that_was_stopped(tmp_path):
    chat = LanguageModel(table_folder(tmp_path, language.TEMPLATE), device="cpu").chat()
    stream = chat.stream("help")
    next(stream)
    stream.close()
    assert (chat.messages[-1], chat.reply.finish_reason) == ({"role": "assistant", "content": "desk"}, "interrupted")


def test_log_probabilities_are_the_models_own_whatever_the_penalty(tmp_path):
    model = LanguageModel(table_folder(tmp_path), device="cpu")
    (token,) = model.respond("one", max_new_tokens=1, logprobs=1, suppress_tokens=[ID["two"]]).logprobs
    total = np.log(np.exp(4) + np.exp(3) + len(ID) - 2)
    assert (token.token, token.top[0].token) == (" good", " two")
    assert (token.logprob, token.top[0].logprob) == pytest.approx((3 - total, 4 - total))


PAIRS = "{% for key, x in call.arguments.items() %}@{% endfor %}"
CALL_FORMS = [
    '<call>\n{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}\n</call>',
    "{{ call | tojson }} ",
    "[CALLS]{{ call.name }}[ARGS]{{ call.arguments | tojson }}",
    "<call>{{ call.name }}(" + PAIRS.replace("@", "{{ key }}={{ x | tojson }}{{ ', ' if not loop.last }}") + ")</call>",
    "<call={{ call.name }}>\n"
    + PAIRS.replace("@", "<arg={{ key }}>\n{{ x if x is string else x | tojson }}\n</arg>\n")
    + "</call>",
    "<call>{{ call.name }}{{ '{' }}"
    + PAIRS.replace("@", "{{ key }}:{{ '<q>' + x + '<q>' if x is string else x | tojson }}{{ ',' if not loop.last }}")
    + "}</call>",
]


def calling_template(form):
    calls = "{% for call in m.tool_calls | map(attribute='function') %}" + form + "{% endfor %}"
    return language.TEMPLATE.replace("{{ m.content }}", "{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}")


@pytest.mark.parametrize("form", CALL_FORMS)
def test_tool_calls_are_read_in_the_form_that_the_template_writes(form):
    template = ChatTemplate({"default": calling_template(form)}, {}, "the template")
    properties = {"code": {"type": "string"}, "count": {"type": "integer"}}
    tools = [{"name": "get"}, {"name": "get_all", "parameters": {"properties": properties}}]
    arguments = {"code": "007", "note": 'a (b), "c": {get}\nd', "count": 3, "more": {"x": [1, None], "y": True}}
    made = [{"name": "get_all", "arguments": arguments}, {"name": "get", "arguments": {}}]
    calls = [{"type": "function", "function": x} for x in made]
    written = template.render([{"role": "assistant", "content": "I get it. ", "tool_calls": calls}], False)
    text = written.removeprefix("<assistant> ").removesuffix(" <end> ")
    assert split_calls(template, text, tools) == ("I get it.", calls)
    for unread in text[: text.index("007")], "Use get or get_all.", text + "</think> No.":
        assert split_calls(template, unread, tools) == (unread, [])
    assert split_calls(template, text, [{"name": "other"}]) == (text, [])


def calling_folder(path):
    """A model that calls `help` after a user's message, and says "good" after a tool's."""
    call = '{"name":"help","arguments":{"x":1}}'
    ids = {x: at for at, x in enumerate([*language.SPECIAL, "good", "bad", call])}
    successors = {"<assistant>": "<system>", "<system>": call, call: "<end>", "bad": "good", "good": "<end>"}
    template = calling_template("<system> {{ call | tojson }}") + "{{ 'bad' if messages[-1].role == 'tool' }}"
    folder = write_folder(path / "base", table_decoder(successors, ids), template)
    settings = json.loads((folder / "tokenizer.json").read_text())
    settings["model"]["vocab"] = ids
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(CAUSAL))
    return folder


def test_a_call_that_begins_with_a_special_token_goes_back_into_the_chat(tmp_path):
    chat = LanguageModel(calling_folder(tmp_path), device="cpu").chat(tools=[{"name": "help"}])
    reply = chat.send("good")
    (call,) = reply.tool_calls
    assert (reply.text, reply.finish_reason) == ("", "tool_calls")
    assert call["function"] == {"name": "help", "arguments": {"x": 1}}
    assert chat.send({"role": "tool", "tool_call_id": call["id"], "content": "bad"}).text == "good"
