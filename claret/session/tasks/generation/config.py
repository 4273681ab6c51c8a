"""Reads and writes the generation settings of a model's folder: those of transformers, and of onnxruntime-genai."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from claret.errors import InputError, ModelError, warn
from claret.runtime.model.formats.settings import SettingsKeys
from claret.session.tasks.generation.settings import CHECKS, check_setting
from claret.session.tasks.text.folder import Folder

_GENERATION, _GENAI, _CONFIG = "generation_config.json", "genai_config.json", "config.json"

# Decoding is greedy unless the user asks to sample, and gives one answer.
_STRATEGIES = (
    "do_sample", "num_beams", "num_beam_groups", "diversity_penalty", "length_penalty", "early_stopping",
    "penalty_alpha", "num_return_sequences",
)  # fmt: skip
_SPEED = (
    "use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory", "prefill_chunk_size",
    "compile_config", "disable_compile", "continuous_batching_config", "use_mtp", "speculation_type", "is_assistant",
    "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold", "assistant_early_exit",
    "assistant_lookbehind", "assistant_ensemble_weight", "target_lookbehind", "prompt_lookup_num_tokens",
    "max_matching_ngram_size",
)  # fmt: skip
_RECORDS = (
    "output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate",
    "return_legacy_cache", "renormalize_logits", "transformers_version", "_from_model_config", "_commit_hash",
)  # fmt: skip
_TOKEN_IDS = "eos_token_id", "bos_token_id", "pad_token_id", "decoder_start_token_id"

_PUBLISHED = [name for name in CHECKS if name not in ("seed", "stop", "logprobs")]

GENERATION_KEYS = SettingsKeys(
    honoured=(*_PUBLISHED, *_TOKEN_IDS, "force_bos_token_to_be_generated"),
    no_effect=(*_STRATEGIES, *_SPEED, *_RECORDS),
    refused={
        "guidance_scale": (1,),
        "token_healing": (False,),
        "constraints": ([],),
        "force_words_ids": ([],),
        "forced_decoder_ids": ([],),
        "dola_layers": (),
        "watermarking_config": (),
        "max_time": (),  # an answer would depend on the device, and on the rest of its batch
    },
)

# What onnxruntime-genai's builder writes where the model has no setting of its own.
_SEARCH_DEFAULTS = {
    "min_length": 0, "no_repeat_ngram_size": 0, "repetition_penalty": 1, "temperature": 1, "top_k": 50, "top_p": 1,
}  # fmt: skip
SEARCH_KEYS = SettingsKeys(
    honoured=(*_SEARCH_DEFAULTS, "max_length", "random_seed"),
    no_effect=(
        *_STRATEGIES, "batch_size", "past_present_share_buffer", "chunk_size", "blank_penalty", "audio_interleaved",
        "audio_temperature", "audio_top_k",
    ),
)  # fmt: skip

# Values that leave a setting open. Some files ask for greedy decoding so, which must not undo a request to sample.
_UNSET = {"top_k": (-1, 1), "temperature": (0,), "top_p": (0,), "max_length": (0,), "seed": (-1,)}
_OLD_DEFAULT_LENGTH = 20  # which old releases of transformers wrote into config.json unasked


class GenerationConfig:
    """A folder's generation settings. Only `read` refuses any, so a model with such settings still trains."""

    KEYS = GENERATION_KEYS

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        has_own_file = folder.has(_GENERATION)
        self._file = folder.root / (_GENERATION if has_own_file else _CONFIG)
        self._entries = folder.json(_GENERATION) if has_own_file else _entries_of_model(folder.json(_CONFIG), self.KEYS)
        genai = folder.json(_GENAI)
        self._genai_model: dict[str, Any] = genai.get("model") or {}
        self._search: dict[str, Any] = genai.get("search") or {}

    @property
    def end_ids(self) -> list[int]:
        named = [*_as_list(self._entries.get("eos_token_id")), *_as_list(self._genai_model.get("eos_token_id"))]
        return self._check_ids("eos_token_id", named or _as_list(self._folder.setting("eos_token_id")))

    @property
    def start_id(self) -> int:
        """The first token of an encoder-decoder's answers."""
        names = "decoder_start_token_id", "bos_token_id"
        choices = [*map(self._entries.get, names), self._folder.setting(*names, "pad_token_id")]
        for choice in choices:
            if ids := self._check_ids(names[0], _as_list(choice)):
                return ids[0]
        raise ModelError(f"{self._file} needs a decoder_start_token_id, since the model is an encoder-decoder")

    def read(self) -> dict[str, Any]:
        """The settings that the files give, under transformers' names."""
        self.KEYS.check(self._entries, self._file)
        self._warn_of_search()
        own = _check_values({name: self._entries.get(name) for name in _PUBLISHED}, self._file)
        if self._entries.get("force_bos_token_to_be_generated"):
            own |= _check_values({"forced_bos_token_id": self._entries.get("bos_token_id")}, self._file)
        if "bad_words_ids" in own:
            ends = [[token] for token in self.end_ids]
            own["bad_words_ids"] = [word for word in own["bad_words_ids"] if word not in ends]
        search = self._read_search()
        chosen = {name: value for name, value in search.items() if value != _SEARCH_DEFAULTS.get(name)}
        return search | own | chosen

    def changes_for(self, end_ids: Sequence[int]) -> dict[str, dict[str, Any]]:
        """The entries, by file, that make other runtimes stop at these tokens."""
        changes: dict[str, dict[str, Any]] = {}
        if not set(end_ids) <= set(_as_list(self._entries.get("eos_token_id"))):
            # A new file hides the settings in config.json, so it must repeat them.
            changes[_GENERATION] = self._entries | {"eos_token_id": list(end_ids)}
        if self._genai_model and not set(end_ids) <= set(_as_list(self._genai_model.get("eos_token_id"))):
            changes[_GENAI] = {"model": self._genai_model | {"eos_token_id": list(end_ids)}}
        return changes

    def _warn_of_search(self) -> None:
        for name, greedy in ("num_beams", 1), ("penalty_alpha", 0):
            if (value := self._entries.get(name) or self._search.get(name)) not in (None, 0, greedy):
                warn(
                    f"{self._folder.root} asks for a search, with {name}={value!r}, but claret takes the likeliest "
                    "token each time, so its answers may differ from the publisher's"
                )

    def _read_search(self) -> dict[str, Any]:
        file = self._folder.root / _GENAI
        SEARCH_KEYS.check(self._search, file)
        search = {name: self._search.get(name) for name in (*_SEARCH_DEFAULTS, "max_length")}
        if search["max_length"] == self._genai_model.get("context_length"):  # the builder's default
            del search["max_length"]
        return _check_values(search | {"seed": self._search.get("random_seed")}, file)

    def _check_ids(self, name: str, ids: list[Any]) -> list[int]:
        if not all(isinstance(token, int) for token in ids):
            raise ModelError(f"in {self._folder.root}, {name} must be the ids of tokens, but is {ids!r:.80}")
        return [token for token in dict.fromkeys(ids) if token >= 0]


def _entries_of_model(config: Mapping[str, Any], keys: SettingsKeys) -> dict[str, Any]:
    """The generation settings in a config.json. Those of its decoder's section count second."""
    sections = (config.get(name) for name in ("decoder", "generator", "text_config"))
    inner = next((section for section in sections if section and isinstance(section, dict)), {})
    entries = {name: value for name, value in (*inner.items(), *config.items()) if name in keys and value is not None}
    if entries.get("max_length") == _OLD_DEFAULT_LENGTH:
        del entries["max_length"]
    return entries


def _check_values(entries: Mapping[str, Any], file: Path) -> dict[str, Any]:
    given = {name: value for name, value in entries.items() if value not in (None, *_UNSET.get(name, ()))}
    try:
        return {name: check_setting(name, value) for name, value in given.items()}
    except InputError as error:
        raise ModelError(f"in {file}, {error}") from None


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
