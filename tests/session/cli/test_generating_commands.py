"""`claret chat`, and generation's options in `generate` and `run`."""

import io
import json
import shutil
import signal
import subprocess
import sys

import pytest

import claret
from claret.session.tasks.generation.loop import Answer
from tests.session.tasks.test_conversations import CAUSAL, calling_folder
from tests.session.tasks.test_generation import table_folder
from tests.support import gguf_models, language

# The last word of the prompt decides the answer: that of the first message, or the switch `last`.
FIRST_WORD = "{{ messages | map(attribute='content') | reverse | join(' ') }} {{ last }}"


@pytest.fixture(autouse=True)
def _on_numpy(monkeypatch, _clean_environment):
    monkeypatch.setenv("CLARET_DEVICE", "cpu")


def read_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def interrupt_at(monkeypatch, count):
    """Ctrl-C comes as that many tokens have been chosen."""
    extend, calls = Answer.extend, []

    def counting(self, *arguments):
        calls.append(self)
        if len(calls) == count:
            signal.raise_signal(signal.SIGINT)
        return extend(self, *arguments)

    monkeypatch.setattr(Answer, "extend", counting)
    return calls


def test_without_a_terminal_each_line_is_a_message(tmp_path, command, monkeypatch):
    table_folder(tmp_path, FIRST_WORD, config=CAUSAL)
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffvery\r\n\r\nbad\n"))
    assert command("chat base") == (0, "good film\ngood film\n")
    monkeypatch.setattr("sys.stdin", io.StringIO("very\n"))
    assert read_lines(command("chat base --system bad --json")[1]) == [{"answer": "film", "finish_reason": "stop"}]


def test_a_model_without_a_template_cannot_chat(tmp_path, command):
    table_folder(tmp_path, config=CAUSAL)
    assert "no chat template" in command("chat base")[0]


def test_at_a_terminal_neither_ctrl_c_nor_an_error_ends_the_chat(tmp_path, command, monkeypatch):
    table_folder(tmp_path, FIRST_WORD, config=CAUSAL)
    typed = iter(["one", KeyboardInterrupt(), "/clear", "bad " * 70, "", "help\\", "very", EOFError()])

    def ask(_):
        if isinstance(line := next(typed), BaseException):
            raise line
        return line

    monkeypatch.setattr("builtins.input", ask)
    monkeypatch.setattr("sys.stdin", io.StringIO())
    monkeypatch.setitem(sys.modules, "readline", None)
    for stream in sys.stdin, sys.stdout:
        monkeypatch.setattr(stream, "isatty", lambda: True)
    interrupt_at(monkeypatch, 2)
    code, printed = command("chat base")
    assert (code, printed.splitlines()[1:]) == (0, ["two three", "", "good film", ""])


def test_the_line_after_a_tool_call_is_its_result(tmp_path, command, monkeypatch):
    calling_folder(tmp_path)
    (tmp_path / "tools.json").write_text('[{"type": "function", "function": {"name": "help"}}]')
    monkeypatch.setattr("sys.stdin", io.StringIO("good\ngood\n"))
    call, answer = read_lines(command("chat base --tools tools.json")[1])
    assert (call["tool_calls"][0]["function"]["arguments"], answer["answer"]) == ({"x": 1}, "good")
    assert read_lines(command("generate base --prompt good --tools tools.json")[1])[0]["finish_reason"] == "tool_calls"
    assert claret.run("base", ["good"], tools="tools.json")[0]["tool_calls"][0]["function"]["name"] == "help"
    assert "--tools takes JSON" in command("generate base --prompt good --tools [")[0]


def test_run_takes_generates_options_and_a_rows_own_count_first(tmp_path, command):
    table_folder(tmp_path, FIRST_WORD, config=CAUSAL)
    rows = [
        {"messages": [{"role": "user", "content": "bad"}], "answer": 1},
        {"messages": [{"role": "system", "content": "one"}, {"role": "user", "content": "bad"}]},
        {"prompt": "bad", "chat_template_kwargs": {"last": "a"}},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert not command("run base --input rows.jsonl --output a.jsonl --system very --max-new-tokens 2 --logprobs 0")[0]
    written = read_lines((tmp_path / "a.jsonl").read_text())
    assert [row["answer"] for row in written] == ["good film", "two three", "very good"]
    assert (written[0]["given_answer"], list(written[0]["logprobs"][0])) == (1, ["token", "id", "logprob"])
    assert (
        command(["generate", "base", "--prompt", "bad", "--chat-template-kwargs", '{"last": "very"}'])[1]
        == "good film\n"
    )


def test_a_row_that_is_too_long_is_named_before_any_is_answered(tmp_path, monkeypatch):
    calls = interrupt_at(monkeypatch, 0)
    with pytest.raises(claret.InputError, match=r"row 2 .* tokens"):
        claret.run(table_folder(tmp_path, config=CAUSAL), ["bad", "bad " * 70])
    assert not calls


def test_generations_options_are_refused_for_other_models(tmp_path):
    with pytest.raises(claret.InputError, match="--top-p is for language models"):
        claret.run(language.write_folder(tmp_path / "base", language.encoder()), ["bad"], top_p=0.5)


def test_a_run_goes_on_only_with_the_same_model_adapter_and_options(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    base = gguf_models.write_checkpoint(tmp_path / "base", num_hidden_layers=1)
    rows = [{"prompt": "the rain", "completion": "stays"}, {"prompt": "the user", "completion": "says"}]
    for name, lr in ("one", 1e-2), ("two", 2e-2):
        claret.train(base, rows, output=f"tuned_{name}", adapter=name, lr=lr, max_steps=1, progress=False)
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    same = {"adapter": "one", "max_new_tokens": 1, "temperature": 0}
    want = list(claret.run(base, rows, **same))
    calls = interrupt_at(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="--resume"):
        claret.run(base, rows, "a.jsonl", batch_size=1, **same)
    partial = tmp_path / "a.jsonl.partial.jsonl"
    kept = partial.read_bytes() + b'{"half a li'
    partial.write_bytes(kept)
    shutil.copytree(base, "edited")
    (tmp_path / "edited/generation_config.json").write_text('{"repetition_penalty": 2.0}')
    for model, changes, cause in [
        ("tuned_one", {}, "by another model"),
        ("edited", {}, "with another generation_config.json"),
        (base, {"adapter": "two"}, "with another --adapter"),
        (base, {"adapter": None}, "with an --adapter"),
        (base, {"max_new_tokens": 2}, "with --max-new-tokens 1, but this run is with --max-new-tokens 2"),
        (base, {"temperature": None}, "with --temperature 0, but this run is without"),
        (base, {"system": "say"}, "without --system"),
        (base, {"chat": False}, "this run is with --no-chat"),
        (base, {"weights": "int8"}, "without --weights"),
    ]:
        with pytest.raises(claret.InputError, match=cause):
            claret.run(model, rows, "a.jsonl", resume=True, **same | changes)
        assert (partial.read_bytes(), (tmp_path / "a.jsonl").exists()) == (kept, False)
    partial.write_bytes(kept.partition(b"\n")[2])
    with pytest.raises(claret.InputError, match="does not say which model"):
        claret.run(base, rows, "a.jsonl", resume=True, **same)
    partial.write_bytes(kept)
    base.rename("moved")
    options = "--adapter one --max-new-tokens 1 --temperature 0"
    assert not command(f"run moved --input rows.jsonl --output a.jsonl --resume {options}")[0]
    assert (read_lines((tmp_path / "a.jsonl").read_text()), len(calls)) == (want, 3)


def test_a_run_that_is_stopped_keeps_its_answers_and_goes_on(tmp_path, monkeypatch):
    folder = table_folder(tmp_path, config=CAUSAL)
    rows = [{"text": text, "answer": "x"} for text in ("a very", "bad", "bad", "good", "bad")]
    output, partial = tmp_path / "a.jsonl", tmp_path / "a.jsonl.partial.jsonl"
    want = list(claret.run(folder, rows))
    calls = interrupt_at(monkeypatch, 5)
    with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="--resume"):
        claret.run(folder, rows, output, batch_size=2)
    assert read_lines(partial.read_text())[1:] == want[1:3]
    with pytest.raises(claret.InputError, match="pass --resume"):
        claret.run(folder, rows, output)
    with pytest.raises(claret.InputError, match="line 3 is for other input"):
        claret.run(folder, rows[:2], output, resume=True)
    with partial.open("a") as file:
        file.write('{"text": "go')
    claret.run(folder, rows, output, resume=True)
    assert (read_lines(output.read_text()), len(set(calls[5:])), partial.exists()) == (want, 3, False)


def test_generate_does_not_import_the_tasks(tmp_path):
    script = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from claret.__main__ import main; main()"
    )
    arguments = ["generate", table_folder(tmp_path), "--prompt", "bad"]
    printed = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).split()
    assert printed[0] == "film"
    assert not [name for name in printed if name.startswith("claret.session.tasks.kinds")]
