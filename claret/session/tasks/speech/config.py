"""Whisper's generation settings, and the tokens that open a transcript."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from claret.errors import InputError, ModelError, suggest
from claret.runtime.model.formats.settings import SettingsKeys
from claret.session.core.options import check_choice
from claret.session.tasks.generation.config import GENERATION_KEYS, GenerationConfig
from claret.session.tasks.speech.languages import LANGUAGES, language_code
from claret.session.tasks.text.folder import Folder

if TYPE_CHECKING:  # only text models need its library
    from claret.session.tasks.text.tokenizer import Tokenizer

THRESHOLDS = "no_speech_threshold", "logprob_threshold"

_TASKS = "transcribe", "translate"
_LEAST_MULTILINGUAL_VOCABULARY = 51865  # an English-only model has the tokens of languages too, but one word less


class SpeechConfig(GenerationConfig):
    """An older folder lacks the ids of the special tokens, so they are then looked up in its tokenizer."""

    KEYS = SettingsKeys(
        honoured=(
            *GENERATION_KEYS.honoured, *THRESHOLDS, "forced_decoder_ids", "language", "task", "lang_to_id",
            "task_to_id", "is_multilingual", "no_timestamps_token_id", "return_timestamps",
            "max_initial_timestamp_index",
        ),
        # These serve the times of single words, prompts, and retries at a list of temperatures.
        no_effect=(
            *GENERATION_KEYS.no_effect, "alignment_heads", "return_token_timestamps", "num_frames", "prev_sot_token_id",
            "prompt_condition_type", "compression_ratio_threshold",
        ),
        refused={
            **{key: x for key, x in GENERATION_KEYS.refused.items() if key != "forced_decoder_ids"},
            "stop_strings": ([],),
            "condition_on_prev_tokens": (False,),
            "force_unique_generate_call": (False,),
            "_detect_timestamp_from_logprob": (True,),
        },
    )  # fmt: skip

    def __init__(self, folder: Folder, tokenizer: Tokenizer) -> None:
        super().__init__(folder)
        self._library = tokenizer.library

    def entry(self, name: str, kind: Any) -> Any:
        """A setting of this type, or None."""
        if (value := self._entries.get(name)) is not None and not isinstance(value, kind):
            raise ModelError(f"in {self._file}, {name} cannot be {value!r:.80}")
        return value

    @functools.cached_property
    def language_ids(self) -> dict[str, int]:
        """By their codes. An English-only model has none."""
        listed = self.entry("lang_to_id", dict)
        is_multilingual = self.entry("is_multilingual", bool)
        if is_multilingual is None:
            is_multilingual = listed or (self._folder.setting("vocab_size") or 0) >= _LEAST_MULTILINGUAL_VOCABULARY
        if not is_multilingual:
            return {}
        if listed:
            self._check_ids("lang_to_id", list(listed.values()))
            return {language_code(token): at for token, at in listed.items()}
        return {code: at for code in LANGUAGES if (at := self._library.token_to_id(f"<|{code}|>")) is not None}

    @functools.cached_property
    def no_timestamps_id(self) -> int:
        """The token before it stands for no speech, and those after it for times."""
        return self._find_token("notimestamps", self.entry("no_timestamps_token_id", int))

    @functools.cached_property
    def default_language(self) -> str | None:
        """None has the model detect it."""
        if not self.language_ids:
            return "en"
        if not (named := self.entry("language", str)):
            return next((code for code, at in self.language_ids.items() if at in self._forced_ids), None)
        try:
            return self.check_language(named)
        except InputError as error:
            raise ModelError(f"in {self._file}, {error}") from None

    def check_language(self, name: str) -> str:
        """Its code, if the model knows it."""
        if not isinstance(name, str):
            raise InputError(f"a language is a code or a name, such as en or English, not {name!r:.80}")
        code = language_code(name)
        if not self.language_ids and code != "en":
            raise InputError(f"the model knows only English, not {name!r}")
        if self.language_ids and code not in self.language_ids:
            raise InputError(f"the model does not know the language {name!r}; {suggest(code, self.language_ids)}")
        return code

    def prompt(self, language: str | None, task: str | None, has_timestamps: bool) -> list[int | None]:
        """The tokens before the text. None is the place of a language that the model shall choose."""
        last = [] if has_timestamps else [self.no_timestamps_id]
        task = check_choice("task", task or self._default_task, _TASKS)
        if self.language_ids:
            return [self.start_id, self.language_ids[language] if language else None, self._task_id(task), *last]
        if task != "transcribe":
            raise InputError("the model knows only English, so it cannot translate")
        return [self.start_id, *last]

    @functools.cached_property
    def _default_task(self) -> str:
        translates = self.language_ids and self._forced_ids and self._task_id("translate") in self._forced_ids
        return self.entry("task", str) or ("translate" if translates else "transcribe")

    @functools.cached_property
    def _forced_ids(self) -> list[int]:
        """The older way to name a language and a task. It counts only where neither is named."""
        if self.entry("language", str) or self.entry("task", str):
            return []
        pairs = self._folder.setting("forced_decoder_ids") or []
        known = [None, self.no_timestamps_id, *self.language_ids.values()]
        known += map(self._task_id, _TASKS if self.language_ids else ())
        if not (isinstance(pairs, list) and all(isinstance(x, list) and len(x) == 2 and x[1] in known for x in pairs)):
            raise ModelError(f"in {self._folder.root}, forced_decoder_ids may name only a language and a task")
        return [token for _, token in pairs]

    def _task_id(self, task: str) -> int:
        return self._find_token(task, (self.entry("task_to_id", dict) or {}).get(task))

    def _find_token(self, name: str, listed: Any) -> int:
        found = self._library.token_to_id(f"<|{name}|>") if listed is None else listed
        if not isinstance(found, int):
            raise ModelError(f"neither {self._file} nor the tokenizer has the token <|{name}|>")
        return found
