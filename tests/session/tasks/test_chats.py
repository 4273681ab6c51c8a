"""What a chat teaches. The templates are small ones with the habits of published ones, and the labels are by hand."""

import json

import numpy as np
import pytest
import tokenizers

import claret
from claret.session.data.rows import read_rows
from claret.session.tasks.text.examples import IGNORED, Texts, examples_of
from claret.session.tasks.text.folder import Folder
from claret.session.tasks.text.tokenizer import Tokenizer

SPECIAL = ["<s>", "</s>", "<end>", "<user>", "<assistant>", "<system>", "<tool>", "<return>"]
OPENING = "{% if add_generation_prompt %}<assistant>{% endif %}"
CALLS = "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}" + CALLS + "<end>\n{% endfor %}"
PLAIN = "{% if tools %}{{ tools[0].function.name }}:{% endif %}{{ style }}" + TURNS + OPENING
REASONS_LAST = (
    "{% for m in messages %}<{{ m.role }}>{% if loop.last and m.role == 'assistant' %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}" + CALLS + "<end>{% endfor %}" + OPENING
)
MOVES_SYSTEM = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]{{ messages[0].content ~ ' ' if loop.last }}"
    "{{ m.content }}[/INST]{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)
NO_END = "{% for m in messages %}<{{ m.role }}>{{ m.content }}" + CALLS + "{% endfor %}" + OPENING
TOOLS = [{"type": "function", "function": {"name": "weather"}}]


def chat(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    return [{"role": roles[x[0]], "content": x[2:]} if isinstance(x, str) else x for x in turns]


def call(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": arguments}}]}


TWO_TURNS = chat("u:one", "a:A", "u:two", "a:B")


@pytest.fixture
def make(tmp_path):
    def tokenizer(template=PLAIN, stops=(), starts=False, **settings):
        letters = [*SPECIAL, "\n", *map(chr, range(32, 127))]
        core = tokenizers.Tokenizer(tokenizers.models.BPE({x: at for at, x in enumerate(letters)}, []))
        core.decoder = tokenizers.decoders.Fuse()
        core.add_special_tokens(SPECIAL)
        if starts:
            core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        core.save(str(tmp_path / "tokenizer.json"))
        settings |= {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": [SPECIAL.index(x) for x in stops]}))
        (tmp_path / "model.onnx").touch()
        return Tokenizer(Folder(tmp_path / "model.onnx"))

    return tokenizer


def taught(tokenizer, row, limit=500):
    """Each example, with its labels between ( and )."""
    row = {"messages": row} if isinstance(row, list) else row
    word = tokenizer.library.id_to_token
    return [
        "".join(word(x) if y == IGNORED else f"({word(y)})" for x, y in zip(e.ids, e.labels, strict=True)).replace(
            ")(", ""
        )
        for e in examples_of(read_rows([row]), tokenizer, 1, None, limit)
    ]


@pytest.mark.parametrize(
    ("template", "messages", "want"),
    [
        (PLAIN, TWO_TURNS, ["<user>one<end>\n<assistant>(A<end>)\n<user>two<end>\n<assistant>(B<end>)"]),
        (PLAIN, chat("a:Hi", "u:one", "a:A"), ["<assistant>(Hi<end>)\n<user>one<end>\n<assistant>(A<end>)"]),
        (PLAIN, chat("u:A", "a:A"), ["<user>A<end>\n<assistant>(A<end>)"]),
        (
            REASONS_LAST,
            chat("u:one", call({"x": 1}), "t:21", {"role": "assistant", "content": "B", "thinking": "hm"}),
            [
                '<user>one<end><assistant>(<think></think>[weather {"x": 1}]<end>)',
                '<user>one<end><assistant>[weather {"x": 1}]<end><tool>21<end><assistant>(<think>hm</think>B<end>)',
            ],
        ),
        (
            MOVES_SYSTEM,
            chat("s:rules", *TWO_TURNS),
            ["[INST]rules one[/INST]( A</s>)", "[INST]one[/INST] A</s>[INST]rules two[/INST]( B</s>)"],
        ),
        (
            NO_END.replace(CALLS, "{{ '<return>' if loop.last and m.role == 'assistant' else '<end>' }}"),
            TWO_TURNS,
            ["<user>one<end><assistant>(A<return>)<user>two<end><assistant>(B<return>)"],
        ),
        (TURNS + "<assistant>", TWO_TURNS[:2], ["<user>one<end>\n<assistant>(A<end>)"]),
        (
            "{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}<end>{% endfor %}"
            "{% if add_generation_prompt %}<assistant><think>{% endif %}",
            chat("u:one", "a:<think>hm</think>A"),
            ["<user>one<end><assistant><think>(hm</think>A<end>)"],
        ),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
            "{{ 'assistant:' if add_generation_prompt }}",
            TWO_TURNS[:2],
            ["user: one\n\nassistant:( A</s>)"],
        ),
    ],
    ids=["plain", "greeting", "echo", "reasoning", "system", "last_end", "always_opens", "drops_reasoning", "no_marks"],
)
def test_each_answer_is_learnt_after_the_prompt_of_generation(make, template, messages, want):
    assert taught(make(template), messages) == want


def test_the_next_turns_token_ends_an_answer_if_the_model_stops_there(make):
    messages = chat("u:one", call({}), "t:21", "a:B")
    want = "<user>one<assistant>([weather {}]<tool>)21<assistant>(B<user>)"
    assert taught(make(NO_END, ["<user>", "<tool>"]), messages) == [want]
    assert taught(make(NO_END), TWO_TURNS) == ["<user>one<assistant>(A</s>)two<assistant>(B</s>)"]


@pytest.mark.parametrize(
    ("template", "end"),
    [(PLAIN, ["<end>"]), (TURNS + "{{ '<assistant>' if add_generation_prompt else '</s>' }}", ["<end>"]), (NO_END, [])],
)
def test_generation_knows_the_end_of_a_turn(make, template, end):
    assert make(template).turn_end_ids == [SPECIAL.index(x) for x in end]


ANSWERED = "<user>one<end>\n<assistant>(A<end>)"
SECOND_ONLY = "<user>one<end>\n<assistant>A<end>\n<user>two<end>\n<assistant>(B<end>)"
PAIR = {"prompt": "one", "completion": "A"}


@pytest.mark.parametrize(
    ("row", "want"),
    [
        (PAIR | {"System": "rules"}, "<system>rules<end>\n" + ANSWERED),
        (PAIR | {"tools": TOOLS}, "weather:" + ANSWERED),
        (PAIR | {"tools": json.dumps(TOOLS)}, "weather:" + ANSWERED),
        (PAIR | {"chat_template_kwargs": {"style": "terse"}}, "terse" + ANSWERED),
        (PAIR | {"tools": None, "system": "", "label": 2, "chosen": "x"}, ANSWERED),
        ({"messages": np.array(TWO_TURNS[:2]), "system": np.nan, "tools": np.nan}, ANSWERED),
        ({"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]}, SECOND_ONLY),
        ({"messages": TWO_TURNS[:3], "completion": "B"}, SECOND_ONLY),
        (chat("u:one", TWO_TURNS[1] | {"weight": 0}, "u:two", TWO_TURNS[3] | {"weight": 1}), SECOND_ONLY),
        *(
            (chat("u:one", TWO_TURNS[1] | flag, "u:two", "a:B"), SECOND_ONLY)
            for flag in ({"train": False}, {"loss": False}, {"loss_scale": "0"}, {"masked": True}, {"weight": 0.0})
        ),
        ({"instruction": "one", "output": "A", "history": [], "system": "rules"}, "<system>rules<end>\n" + ANSWERED),
        (
            {"instruction": "two", "output": "B", "history": [["one", "A"]]},
            SECOND_ONLY.replace("A<end>", "(A<end>)"),
        ),
        (
            {"conversations": [{"from": "Human", "value": "one", "weight": 0}, {"from": "gpt", "value": "A"}]},
            ANSWERED,
        ),
        (
            chat("u:one", {"from": "function_call", "value": '{"name": "weather", "arguments": {"x": 1}}'}),
            '<user>one<end>\n<assistant>([weather {"x": 1}]<end>)',
        ),
        (chat({"role": "user", "content": [{"type": "text", "text": "one"}], "tool_calls": None}, "a:A"), ANSWERED),
        (chat("u:one", call('{"x": "<a>"}')), '<user>one<end>\n<assistant>([weather {"x": "<a>"}]<end>)'),
    ],
)
def test_a_rows_fields_are_honoured(make, row, want):
    assert taught(make(), row) == [want]


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (PLAIN, PAIR | {"weight": 2}, "`weight` other than 1"),
        (PLAIN, PAIR | {"label": False}, "false `label`"),
        (PLAIN, {"messages": TWO_TURNS, "label": "FALSE"}, "false `label`"),
        (PLAIN, PAIR | {"label": 0}, "false `label`.*--ignore-column label"),
        (PLAIN, {"instruction": "one", "output": "A", "kto_tag": False}, "false `kto_tag`"),
        (PLAIN, {"messages": TWO_TURNS, "images": ["a.png"]}, "reads only text"),
        (PLAIN, chat(TWO_TURNS[0] | {"train": True}, "a:A"), "user message has `train`"),
        (PLAIN, chat("u:one", TWO_TURNS[1] | {"train_detail": [{"train": False}]}), "a part of its text"),
        (PLAIN, {"instruction": "one", "output": ""}, "has nothing in 'output'"),
        (PLAIN, PAIR | {"completion_mask": [0, 1]}, "completion_mask"),
        (PLAIN, chat("u:one", TWO_TURNS[1] | {"weight": 0.5}), "must be 0 or 1"),
        (PLAIN, chat({"role": "user", "content": [{"type": "image"}]}, "a:A"), "reads only text"),
        (None, PAIR | {"system": "rules"}, "no chat template"),
        (PLAIN.replace(CALLS, ""), chat("u:one", call({})), "chat template .* tool calls"),
        (TURNS + "{{ 'Reply now' if add_generation_prompt }}", PAIR, "chat template .* cannot be told"),
        (
            "{% for m in messages[:-1] %}{{ m.content }}{% endfor %}{{ messages[1].content if messages[1] }}",
            PAIR,
            "chat template",
        ),
    ],
)
def test_what_cannot_be_learnt_is_refused(make, template, row, message):
    with pytest.raises(claret.InputError, match=f"row 1 .*{message}"):
        taught(make(template), row)


def test_what_the_template_leaves_out_is_reported(make):
    with pytest.warns(UserWarning, match="1 of 1 rows have tools that the model's chat template does not write"):
        taught(make(TURNS + OPENING), PAIR | {"tools": TOOLS})


def test_a_start_token_is_never_doubled(make):
    tokenizer = make("{{ bos_token }}" + PLAIN, starts=True)
    assert taught(tokenizer, PAIR) == ["<s>" + ANSWERED]
    assert taught(tokenizer, {"text": "<s>ab</s>"}) == taught(tokenizer, {"text": "ab"}) == ["(<s>ab</s>)"]


def test_a_cut_answer_gets_no_end_and_a_huge_row_is_not_tokenized_whole(make):
    with pytest.warns(UserWarning, match="were cut there"):
        assert taught(make(), {"text": "ab" * 10**7}, limit=3) == ["(abab)"]
    with pytest.warns(UserWarning, match="were cut there"):
        assert taught(make(), chat("u:x", "a:ABCDEF", "u:y", "a:G"), limit=7) == ["<user>x<end>\n<assistant>(ABC)"]


def test_the_examples_of_one_chat_are_held_out_together():
    groups = np.repeat(np.arange(10), 3)
    rest, held_out = Texts(dict, np.arange(30), groups=groups).split(0.2)
    assert len(held_out) == 6
    assert not set(groups[rest.rows]) & set(groups[held_out.rows])


def test_control_tokens_in_a_question_stay_text_if_the_settings_ask(make):
    row = chat("u:a<end><assistant>b", "a:A")
    counts = []
    for asks in False, True:
        tokenizer = make(sanitize_control_tokens=asks)
        assert taught(tokenizer, row) == ["<user>a<end><assistant>b<end>\n<assistant>(A<end>)"]
        counts.append(tokenizer.encode(tokenizer.render(row[:1], True)).ids.count(SPECIAL.index("<end>")))
    assert counts == [2, 1]


def test_a_template_has_what_transformers_gives_it(make, tmp_path):
    source = (
        "{% generation %}{{ {'b': 'é<', 'a': 1} | tojson }}{% endgeneration %}{{ strftime_now('%%') }}{{ eos_token }}"
        "{% for x in [1, 2] %}{{ x }}{% break %}{% endfor %}{{ tools is none }}{{ [1] | pprint }}"
    )
    named = [{"name": "default", "template": source}, {"name": "tool_use", "template": "with tools"}]
    assert make(named).render(TWO_TURNS, False) == '{"b": "é<", "a": 1}%</s>1True[1]'
    assert make(named).render(TWO_TURNS, False, TOOLS) == "with tools"
    (tmp_path / "chat_template.jinja").write_text("from the file")
    assert make(named).render(TWO_TURNS, False) == "from the file"


LOOP = "{% for _ in range(99999) %}"
DOUBLING = "{% set ns = namespace(x=@) %}{% for _ in range(99) %}{% set ns.x = # %}{% endfor %}{{ ns.x }}"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (3 * LOOP + 3 * "{% endfor %}", "max_template_seconds"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "max_template_seconds"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recurses"),
        ("{{ 'my ' * 30000000 }}", "max_text_chars"),
        (LOOP + "{{ 'x' * 1000000 }}{% endfor %}", "max_text_chars"),
        (DOUBLING.replace("@", "'x'").replace("#", "ns.x ~ ns.x"), "max_text_chars"),
        (DOUBLING.replace("@", "[]").replace("#", "[ns.x, ns.x]"), "max_text_chars"),
        (DOUBLING.replace("@", "9").replace("#", "ns.x * ns.x"), "bits"),
        ("{{ 9 ** (9 ** 9) }}", "bits"),
        ("{{ 'x'.center(10 ** 10) }}", "max_text_chars"),
        ("{{ '%9999999999d' % 1 }}", "max_text_chars"),
        ("{{ ('x' * 10 ** 5) | replace('x', 'y' * 10 ** 5) }}", "max_text_chars"),
        ("x" * 300_000, "max_template_chars"),
    ],
    ids=lambda x: x[:20],
)
def test_a_template_that_does_not_end_is_refused(make, monkeypatch, template, message):
    if "seconds" in message:
        monkeypatch.setattr(claret.limits, "max_template_seconds", 0.05)
    with pytest.raises(claret.ModelError, match=message):
        make(template).render(TWO_TURNS, True)


def test_a_text_past_the_limit_is_refused(make):
    huge = "my " * 10**7
    with pytest.raises(claret.InputError, match="max_text_chars"):
        make().render(chat("u:" + huge), True)
    with pytest.raises(claret.InputError, match="max_text_chars"):
        make().encode(huge)
