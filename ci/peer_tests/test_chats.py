"""Seeded chats under every template that TRL ships: the text against transformers, and the labels against TRL's."""

import functools
import json
import random
import re
import warnings
from pathlib import Path

import pytest
import tokenizers
import transformers
import trl

import claret
from claret.session.data.rows import read_rows
from claret.session.tasks.text.examples import IGNORED, Example, examples_of
from claret.session.tasks.text.folder import Folder
from claret.session.tasks.text.tokenizer import Tokenizer

TEMPLATES = sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))
KINDS = "single", "turns", "system", "reasoning", "inline_reasoning", "call", "calls", "parts", "no_thinking"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Où"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Is it <warm>?", "parameters": PARAMETERS}}
]
MARKS = re.compile(r"<[|｜][^<>\s'\"]+>|<[a-z_]+\|>|<\w+_of_\w+>|\[/?[A-Z_]{3,}\]")  # noqa: RUF001
ROLES = [f"<|{x}|>" for x in ("user", "assistant", "system", "observation")]
# Tokens at which these families' generation_config.json stops.
STOPS = {"glm": ["<|user|>", "<|observation|>"], "gptoss": ["<|return|>", "<|call|>"], "gemma4": ["<|tool_response>"]}
STOPS["diffusion_gemma"] = STOPS["gemma4"]


def write_tokenizer(folder, template):
    """One token for each byte, and for each mark of the template."""
    source = template.read_text(encoding="utf-8")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({x: at for at, x in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", *ROLES, *sorted(set(MARKS.findall(source)))])
    core.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=source, bos_token="<s>", eos_token="</s>"
    )
    theirs.save_pretrained(folder)
    stops = ["</s>", *(x for family, listed in STOPS.items() if template.stem.startswith(family) for x in listed)]
    stop_ids = [core.token_to_id(x) for x in stops]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop_ids}))
    (folder / "model.onnx").touch()
    return Tokenizer(Folder(folder / "model.onnx")), theirs, stop_ids


def make_chat(kind, seed):
    """The first word of each text tells its role: u, s and t are read, and a, r and c are written."""
    draw = random.Random(f"{kind}{seed}")

    def text(role):
        words = draw.choices(["déjà", "{{ 7 }}", "a&b", "雨", "it's", "x\ny", "1 < 2", "so"], k=draw.randint(0, 3))
        return " ".join([f"{role}{draw.randrange(10**5, 10**6)}q", *words, "end"])

    def answer():
        if kind == "inline_reasoning":
            return {"role": "assistant", "content": f"<think>\n{text('r')}\n</think>\n\n{text('a')}"}
        return {"role": "assistant", "content": text("a")} | (
            {"reasoning_content": text("r")} if kind == "reasoning" else {}
        )

    messages = [{"role": "system", "content": text("s")}] if kind == "system" else []
    for turn in range(1 if kind == "single" else draw.randint(2, 3)):
        messages.append({"role": "user", "content": text("u")})
        if kind in ("call", "calls") and turn < 2:
            names = [f"id{turn}{at}00000" for at in range(1 if kind == "call" else 2)]
            calls = [
                {"id": x, "type": "function", "function": {"name": "weather", "arguments": {"city": text("c")[:8]}}}
                for x in names
            ]
            messages.append({"role": "assistant", "content": "", "tool_calls": calls})
            messages += [{"role": "tool", "name": "weather", "tool_call_id": x, "content": text("t")} for x in names]
        messages.append(answer())
    if kind == "parts":
        messages = [x | {"content": [{"type": "text", "text": x["content"]}]} for x in messages]
    switches = {"enable_thinking": False} if kind == "no_thinking" else {}
    return {"messages": messages, "tools": TOOLS if "call" in kind else None, "chat_template_kwargs": switches}


def words_of(value, roles):
    return re.findall(rf"[{roles}]\d{{6}}q", value if isinstance(value, str) else json.dumps(value))


def their_text(theirs, row, count=None, opens=False):
    """None where the template cannot take the chat as it is: it raises, or writes a list in Python's notation."""
    messages = row["messages"][:count]
    try:
        text = theirs.apply_chat_template(
            messages, row["tools"], tokenize=False, add_generation_prompt=opens, **row["chat_template_kwargs"]
        )
    except Exception:
        return None
    return None if "'type': 'text'" in text or '"type": "text", "text"' in text else text


def examples_for(ours, row):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return examples_of(read_rows([row]), ours, ours.id_of("eos_token"), None, 10**5)


def learnt_runs(example):
    """Each run of labels, with the tokens before it."""
    starts = [at for at, x in enumerate(example.labels) if x != IGNORED and example.labels[at - 1] == IGNORED]
    return [(example.ids[:at], example.labels[at : [*example.labels, IGNORED].index(IGNORED, at)]) for at in starts]


def check_chat(ours, theirs, stop_ids, row):
    """Gives whether the chat could be compared."""
    messages = row["messages"]
    places = [at for at, x in enumerate(messages) if x["role"] == "assistant"]
    pairs = [(their_text(theirs, row, at, True), their_text(theirs, row, at + 1)) for at in places]
    is_whole = all(
        prompt and through and all(x in through for x in words_of(messages[at], "ac"))
        for at, (prompt, through) in zip(places, pairs, strict=True)
    )
    if is_whole:
        for opens, count in (False, None), (True, places[-1]):
            got = ours.render(messages[:count], opens, row["tools"], **row["chat_template_kwargs"])
            assert got == their_text(theirs, row, count, opens)
    try:
        runs = [run for example in examples_for(ours, row) for run in learnt_runs(example)]
    except claret.InputError as error:
        if is_whole or "chat template" not in str(error):
            raise
        return False

    assert len(runs) == len(places)
    for at, (prompt, through), (read, learnt) in zip(places, pairs, runs, strict=True):
        text = theirs.decode(learnt)
        assert words_of(text, "ustac") == words_of(messages[at], "ac"), text
        assert {*stop_ids, *ours.turn_end_ids} & set(learnt[-3:]), text
        if not is_whole:
            continue
        if words_of(messages[at], "r") and theirs.decode(read) != prompt:
            prompt = their_text(
                theirs, row | {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}}, at, True
            )
        assert theirs.decode(read) == prompt
        if through.startswith(prompt) and words_of(text, "r") == words_of(through[len(prompt) :], "r"):
            # This is TRL's completion mask, but for an end token, and for what follows that.
            completion = through[len(prompt) :]
            assert completion.startswith(theirs.decode(learnt[:-1])), text
            assert set(words_of(completion, "r")) <= set(words_of(text, "r"))
    return is_whole


@pytest.fixture(scope="module")
def tokenizers_for(tmp_path_factory):
    return functools.lru_cache(1)(lambda template: write_tokenizer(tmp_path_factory.mktemp(template.stem), template))


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda x: x.stem)
def test_each_answer_is_learnt_after_transformers_prompt(template, tokenizers_for):
    compared = [check_chat(*tokenizers_for(template), make_chat(kind, template.stem)) for kind in KINDS]
    assert any(compared)


def odd_chats():
    """A greeting, two answers in a row, a late system message, a question at the end, and a call with words."""
    question, answer, *later = make_chat("turns", 0)["messages"][:4]
    system = make_chat("system", 0)["messages"][0]
    plain = [
        [answer, *later],
        [system, answer, *later],
        [question, answer, later[1]],
        [question, answer, system, *later],
        [question, answer, later[0]],
    ]
    asked, call, result, last = make_chat("call", 0)["messages"][:4]
    with_tools = [
        [system, asked, call | {"content": answer["content"]}, result, last],
        [asked, call | {"reasoning_content": "r123456q"}, result | {"content": {"text": result["content"]}}, last],
    ]
    return [{"messages": x} for x in plain] + [{"messages": x, "tools": TOOLS} for x in with_tools]


@pytest.mark.parametrize("template", [x for x in TEMPLATES if not x.stem.endswith("_training")], ids=lambda x: x.stem)
def test_an_odd_chat_teaches_only_its_answers_or_is_refused(template, tokenizers_for):
    ours, theirs, _ = tokenizers_for(template)
    for row in odd_chats():
        try:
            labels = [x for example in examples_for(ours, row) for x in example.labels if x != IGNORED]
        except claret.InputError as error:
            if "chat template" not in str(error):
                raise
            continue
        learnt = words_of(theirs.decode(labels), "ustac")
        answers = [x for x in row["messages"] if x["role"] == "assistant"]
        needed = [word for x in answers for word in words_of(x.get("tool_calls") or x["content"], "ac")]
        assert len(learnt) == len(set(learnt)), row
        assert set(needed) <= set(learnt) <= set(words_of(answers, "ac")), row


@pytest.mark.parametrize("template", [x for x in TEMPLATES if x.stem.endswith("_training")], ids=lambda x: x.stem)
def test_the_labels_are_trls_assistant_mask(template, tokenizers_for):
    """TRL's marks differ from template to template in whether they hold the role's header and trailing spaces."""
    ours, theirs, stop_ids = tokenizers_for(template)
    row = next(
        x for x in (make_chat(kind, 1) for kind in ("turns", "parts")) if words_of(their_text(theirs, x) or "", "a")
    )
    found = theirs.apply_chat_template(row["messages"], return_assistant_tokens_mask=True, return_dict=True)
    masked = [x if counts else IGNORED for x, counts in zip(found["input_ids"], found["assistant_masks"], strict=True)]
    want = learnt_runs(Example(found["input_ids"], masked))
    got = [run for example in examples_for(ours, row) for run in learnt_runs(example)]
    assert len(got) == len(want)
    for (_, learnt), (_, marked) in zip(got, want, strict=True):
        through_end = next(at for at, x in enumerate(learnt) if x in (*stop_ids, *ours.turn_end_ids))
        text, their_mask = theirs.decode(learnt[:through_end]), theirs.decode(marked)
        assert text[text.index(words_of(text, "a")[0]) :].strip() in their_mask
        assert words_of(text, "usta") == words_of(their_mask, "usta")
