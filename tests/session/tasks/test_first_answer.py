"""A first answer plans its second token while the kernels of its prompt compile."""

import pytest

import claret
from claret.runtime.execution import compiling
from claret.runtime.execution.engine import Engine
from claret.runtime.execution.state import StateStore
from claret.runtime.opencl import programs
from claret.runtime.opencl.programs import ProgramCache
from claret.session.core.inference import Inference
from claret.text import LanguageModel
from tests.support import gguf_models, language
from tests.support.processes import ROOT, python

PROMPT = "my invoice is wrong"


@pytest.fixture(params=[language.fused_decoder, language.decomposed_decoder])
def folder(request, tmp_path):
    return language.write_folder(tmp_path / "model", request.param())


@pytest.fixture
def events(monkeypatch):
    seen, plan, run = [], compiling.compile_graph, Engine.run
    monkeypatch.setattr(compiling, "compile_graph", lambda *given: seen.append("plan") or plan(*given))
    monkeypatch.setattr(Engine, "run", lambda *given: seen.append("run") or run(*given))
    return seen


def logprobs(folder, tokens=4):
    reply = LanguageModel(folder, device="opencl").respond(PROMPT, max_new_tokens=tokens, logprobs=3)
    return [(x.token, [other.logprob for other in x.top]) for x in reply.logprobs]


def test_both_plans_are_made_before_the_first_run_and_change_no_bit(folder, events, monkeypatch):
    ahead = logprobs(folder)
    assert events == ["plan", "plan", *["run"] * len(ahead)]
    events.clear()
    monkeypatch.setattr(Inference, "plan_ahead", lambda *_: None)
    assert logprobs(folder) == ahead
    assert events[:4] == ["run", "plan", "run", "plan"]


def test_an_answer_of_one_token_makes_one_plan(folder, events):
    logprobs(folder, 1)
    assert events == ["run", "plan"]


def test_a_second_process_restores_what_was_planned_ahead(folder, events, monkeypatch):
    monkeypatch.setattr(claret.limits, "max_plan_bytes", 2**24)
    first = logprobs(folder)
    events.clear()
    assert (logprobs(folder), set(events)) == (first, {"run"})


def test_a_compile_that_fails_in_the_background_is_reported_by_the_run(folder, monkeypatch):
    model = LanguageModel(folder, device="opencl")
    with monkeypatch.context() as patch:
        patch.setattr(ProgramCache, "_missing", lambda _, __, launches: {"new": next(iter(launches))})
        patch.setattr(programs, "_texts", lambda _, new: {tuple(new): "no such type;"} if new else {})
        with pytest.raises(claret.DeviceError, match="could not compile"):
            model.generate(PROMPT, max_new_tokens=4)
    assert model.generate(PROMPT, max_new_tokens=4) == LanguageModel(folder, device="cpu").generate(
        PROMPT, max_new_tokens=4
    )


CUT_SHORT = """
import os, sys
from claret.text import LanguageModel
model = LanguageModel(sys.argv[1], device="opencl")
model._open_runtime()
os.truncate(sys.argv[1], 0)
model.generate("the rain in", chat=False, max_new_tokens=4)
"""


def test_a_file_that_was_cut_short_is_not_read_ahead(tmp_path):
    checkpoint = gguf_models.write_checkpoint(tmp_path / "model", "llama")
    result = python("-c", CUT_SHORT, gguf_models.convert(checkpoint, tmp_path / "model.gguf", "int4"), cwd=ROOT)
    assert (result.returncode, "model.gguf was overwritten" in result.stderr) == (1, True)


def test_a_lack_of_memory_is_reported_by_the_run(folder, monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(StateStore, "on_device", fail)
    with pytest.raises(claret.DeviceError, match="out of memory"):
        logprobs(folder)
