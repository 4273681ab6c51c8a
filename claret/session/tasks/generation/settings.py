"""The settings of one call that generates: the user's, over those that were published with the model."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from claret.errors import InputError, suggest
from claret.session.core.options import check_real, check_whole
from claret.session.tasks.generation.sampling import Sampling

DEFAULT_NEW_TOKENS = 256


@dataclass(frozen=True)
class GenerationSettings:
    """The settings of a call. Their names and meanings are those of transformers, but for the first three."""

    sampling: Sampling
    stop: Sequence[str] = ()  # left out of the answer, unlike `stop_strings`
    logprobs: int | None = None  # how many of the likeliest tokens are recorded beside each chosen one
    stop_strings: Sequence[str] = ()
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    sequence_bias: Sequence[tuple[list[int], float]] = ()
    repetition_penalty: float = 1.0
    encoder_repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    bad_words_ids: Sequence[list[int]] = ()
    forced_bos_token_id: Sequence[int] = ()
    forced_eos_token_id: Sequence[int] = ()
    remove_invalid_values: bool = False
    exponential_decay_length_penalty: tuple[int, float] | None = None
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()

    def count_new_tokens(self, prompt_length: int) -> int:
        """The most tokens that an answer may have."""
        if self.max_new_tokens or not self.max_length:
            return self.max_new_tokens or DEFAULT_NEW_TOKENS
        if prompt_length >= self.max_length:
            raise InputError(
                f"a prompt of {prompt_length:,} tokens leaves no room under the model's max_length of "
                f"{self.max_length:,}; give max_new_tokens"
            )
        return self.max_length - prompt_length


def combine_settings(published: Mapping[str, Any], arguments: Mapping[str, Any]) -> GenerationSettings:
    """The arguments over the published settings. One that is None counts as not given."""
    if strays := [name for name in arguments if name not in CHECKS]:
        raise InputError(f"there is no setting {strays[0]!r}; {suggest(strays[0], CHECKS)}")
    given = {name: check_setting(name, value) for name, value in arguments.items() if value is not None}
    settings = {**published, **given}
    drawing = {field.name: settings.pop(field.name) for field in fields(Sampling) if field.name in settings}
    if not (given.get("top_k") or given.keys() & (drawing.keys() - {"top_k", "seed"})):
        drawing["temperature"] = 0
    return GenerationSettings(Sampling(**drawing), **settings)


def check_setting(name: str, value: Any) -> Any:
    """The value in the form that `GenerationSettings` holds."""
    try:
        return CHECKS[name](name, value)
    except (TypeError, ValueError):
        raise InputError(f"{name} cannot be {value!r:.80}") from None


_check_count = functools.partial(check_whole, least=0)
_check_fraction = functools.partial(check_real, at_most=1)


def _check_penalty(name: str, value: Any) -> float:
    if check_real(name, value) > 0:
        return float(value)
    raise InputError(f"{name} must be above 0, where 1 is no penalty, but is {value!r}")


def _check_strings(name: str, value: Any) -> list[str]:
    texts = [value] if isinstance(value, str) else list(value)
    if not all(isinstance(text, str) and text for text in texts):
        raise InputError(f"{name} must be strings that are not empty, but is {value!r:.80}")
    return texts


def _check_tokens(name: str, value: Any) -> list[int]:
    return [_check_count(f"each token of {name}", token) for token in ([value] if isinstance(value, int) else value)]


def _check_word(name: str, value: Any) -> list[int]:
    if not value or not isinstance(value, list):
        raise ValueError
    return _check_tokens(name, value)


def _check_biases(name: str, value: Any) -> list[tuple[list[int], float]]:
    """Sequences with their biases. The last entry for a sequence counts."""
    biases = {tuple(_check_word(name, word)): float(bias) for word, bias in value}
    if not all(bias < math.inf for bias in biases.values()):
        raise ValueError
    return [(list(word), bias) for word, bias in biases.items()]


def _check_decay(name: str, value: Any) -> tuple[int, float]:
    start, factor = value
    return _check_count(name, start), check_real(name, factor)


CHECKS: Mapping[str, Callable[[str, Any], Any]] = {
    "stop": _check_strings,
    "logprobs": _check_count,
    "stop_strings": _check_strings,
    "max_new_tokens": functools.partial(check_whole, least=1),
    "max_length": functools.partial(check_whole, least=1),
    "min_new_tokens": _check_count,
    "min_length": _check_count,
    "sequence_bias": _check_biases,
    "repetition_penalty": _check_penalty,
    "encoder_repetition_penalty": _check_penalty,
    "no_repeat_ngram_size": _check_count,
    "encoder_no_repeat_ngram_size": _check_count,
    "bad_words_ids": lambda name, words: [_check_word(name, word) for word in words],
    "forced_bos_token_id": _check_tokens,
    "forced_eos_token_id": _check_tokens,
    "remove_invalid_values": lambda _, value: value is True,
    "exponential_decay_length_penalty": _check_decay,
    "suppress_tokens": _check_tokens,
    "begin_suppress_tokens": _check_tokens,
    "temperature": check_real,
    "top_h": _check_fraction,
    "top_k": _check_count,
    "top_p": _check_fraction,
    "min_p": _check_fraction,
    "typical_p": _check_fraction,
    "epsilon_cutoff": check_real,
    "eta_cutoff": check_real,
    "seed": _check_count,
}
