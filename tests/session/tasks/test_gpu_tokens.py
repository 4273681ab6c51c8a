"""Generation on a simulated GPU: the same tokens as on numpy, in few launches and transfers."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest

import claret
from claret.runtime import ir
from claret.runtime.execution import self_tests
from claret.runtime.opencl.runtime import Runtime
from claret.session.core import likeliest
from claret.session.tasks.generation.sampling import Sampling
from tests.support import gguf_models, graphs
from tests.support.models import normal

VOCABULARY = 8200  # enough for the device to choose, and no multiple of its blocks
SAMPLING = {"top_k": 40, "temperature": 2.0, "seed": 1}


@pytest.fixture(autouse=True)
def _simulated(monkeypatch):
    monkeypatch.setenv("CLARET_SIMULATE", "apple-m4")
    monkeypatch.setattr(self_tests, "_self_test", lambda *_: "")
    monkeypatch.setattr(self_tests, "_failures", {})


def last_token(model, prompt, **settings):
    """The answer, the activities of its last token, and the bytes that this downloads."""
    session = model._open_runtime().decoder
    run = session._inference.run
    seen = []

    def traced(*arguments, **options):
        with (
            session.trace() as timeline,
            mock.patch.object(Runtime, "read", autospec=True, side_effect=Runtime.read) as read,
        ):
            outputs = run(*arguments, **options)
        nbytes = sum(call.args[2].itemsize * call.args[3] for call in read.call_args_list)
        seen.append((Counter(span.activity for span in timeline.spans), nbytes))
        return outputs

    with mock.patch.object(session._inference, "run", traced):
        return model.generate(prompt, chat=False, max_new_tokens=7, **settings), *seen[-1]


def checkpoint(folder, name):
    return gguf_models.write_checkpoint(folder / "model", name, vocab_size=VOCABULARY)


@pytest.fixture
def chosen(monkeypatch):
    """The tokens' numbers, since the tokenizer has no text for most."""
    tokens, pick = [], Sampling.pick
    monkeypatch.setattr(Sampling, "pick", lambda *arguments: tokens.append(pick(*arguments)) or tokens[-1])
    return tokens


@pytest.mark.parametrize(
    ("name", "as_gguf", "prompt", "settings", "most_bytes"),
    [
        ("qwen3", True, "the rain in", {}, 12),
        pytest.param("gemma2", False, ["the rain in the north", "and"], SAMPLING, 5000, marks=pytest.mark.slow),
        pytest.param("phi3", True, "the rain in", {"repetition_penalty": 1.5}, 40000, marks=pytest.mark.slow),
        pytest.param("gemma3", True, "the rain in", {}, 12, marks=pytest.mark.slow),
        pytest.param("gpt2", False, "the rain in", {}, 12, marks=pytest.mark.slow),
    ],
)
def test_a_token_is_numpys_and_takes_few_launches(tmp_path, chosen, name, as_gguf, prompt, settings, most_bytes):
    source = checkpoint(tmp_path, name)
    source = gguf_models.convert(source, tmp_path / "model.gguf", "int4") if as_gguf else source
    claret.text.LanguageModel(source, device="cpu").generate(prompt, chat=False, max_new_tokens=7, **settings)
    want = chosen.copy()
    chosen.clear()
    _, activities, nbytes = last_token(claret.text.LanguageModel(source, device="opencl"), prompt, **settings)
    assert chosen == want
    assert activities["kernel"] <= 15 + 9
    assert activities["transfer"] <= 3
    assert nbytes <= most_bytes


def test_a_prompt_in_float16_has_a_plan(tmp_path, monkeypatch):
    """Its rotated heads are a concat that is stored in 16 bits."""
    monkeypatch.setenv("CLARET_SIMULATE", "nvidia-h100")
    model = claret.text.LanguageModel(checkpoint(tmp_path, "llama"), device="opencl", precision="float16")
    assert graphs.launches_of(lambda: model.generate("the rain in the north", chat=False))


@pytest.mark.parametrize("count", [1, likeliest.MOST_TOKENS])
@pytest.mark.parametrize("vocabulary", [8192, VOCABULARY + 3])
def test_the_likeliest_logits_arrive_with_ties_and_nan(count, vocabulary):
    logits = np.rint(normal(4, 1, vocabulary) * 4)
    logits[1, 0, -1] = 99
    logits[2, 0, 5000] = np.nan
    logits[3, 0, 3:] = -np.inf
    outputs = likeliest.keep_likeliest("logits", ir.placeholder("x", logits.shape, logits.dtype), count)
    sent = graphs.run_once(None, lambda x: list(likeliest.keep_likeliest("logits", x, count).values()), [logits])
    likeliest.restore_logits("logits", results := dict(zip(outputs, sent, strict=True)))
    got = results["logits"]
    assert np.isnan(got[2]).any()
    got, logits = np.delete(got, 2, 0), np.delete(logits, 2, 0)
    np.testing.assert_array_equal(got.argmax(2), logits.argmax(2))
    np.testing.assert_array_equal(np.sort(got)[..., -count:], np.sort(logits)[..., -count:])
    assert ((got == logits) | (got == -np.inf)).all()
