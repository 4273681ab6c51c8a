"""Family: what config.json's `model_type` stands for."""

import dataclasses
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from claret.errors import ModelError
from claret.runtime.model.files import FilePath
from claret.runtime.model.formats.settings import SettingsKeys
from claret.session.nn.attention import KVCache
from claret.session.nn.modules import Module
from claret.session.nn.tensor import Tensor

# Every family has these, unless its own keys say otherwise. The tasks read the labels and the generation settings.
_COMMON_KEYS = SettingsKeys(
    honoured=[
        "model_type", "architectures", "id2label", "label2id", "num_labels", "_num_labels", "problem_type",
        "sentence_transformers", "sbert_ce_default_activation_function", "bos_token_id", "eos_token_id", "pad_token_id",
        "sep_token_id", "cls_token_id", "decoder_start_token_id", "max_length", "min_length", "do_sample",
        "early_stopping", "num_beams", "temperature", "top_k", "top_p", "typical_p", "repetition_penalty",
        "length_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids",
        "num_return_sequences", "forced_bos_token_id", "forced_eos_token_id", "remove_invalid_values",
        "suppress_tokens", "begin_suppress_tokens", "exponential_decay_length_penalty", "num_beam_groups",
        "diversity_penalty", "tokenizer_class",
    ],
    no_effect=[
        "_name_or_path", "name_or_path", "_commit_hash", "transformers_version", "transformers.js_config", "dtype",
        "torch_dtype", "use_cache", "output_past", "output_attentions", "output_hidden_states", "output_scores",
        "return_dict", "return_dict_in_generate", "chunk_size_feed_forward", "gradient_checkpointing",
        "initializer_range", "initializer_factor", "finetuning_task", "prefix", "task_specific_params", "torchscript",
        "use_bfloat16", "tf_legacy_loss", "is_encoder_decoder", "tie_word_embeddings", "_attn_implementation",
        "_attn_implementation_autoset", "attn_implementation", "cache_implementation", "auto_map", "unsloth_version",
        "unsloth_fixed",
    ],
    refused={
        "quantization_config": [{}],
        "quantization": [{}],
        "pruned_heads": [{}],
        "per_layer_config": [{}],
        "add_cross_attention": [False],
        "tie_encoder_decoder": [False],
        "cross_attention_hidden_size": [],
        "is_decoder": [False],
    },
)  # fmt: skip
_COMMON_OLD_WEIGHTS = {r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"}
_COMMON_IGNORED = "*rotary_emb.inv_freq", "*.position_ids", "*.num_batches_tracked"


class Graph(NamedTuple):
    """The ends of a network, as `nn.build` takes them."""

    inputs: Sequence[Tensor]
    outputs: Mapping[str, Tensor]
    caches: Sequence[KVCache] = ()


class Architecture(Module):
    """One of transformers' classes, such as BertForSequenceClassification. It is made from its family's Config."""

    def __init__(self, config: Any) -> None:
        self.config = config

    def graph(self, with_caches: bool) -> Graph:
        """The network on new inputs. Only a class that generates text has a form with caches."""
        raise NotImplementedError


@dataclass(frozen=True)
class Family:
    """A family of networks, with the ways in which its checkpoints are written.

    Attributes:
        config: A dataclass. Its fields are the keys that it honours, with transformers' defaults; `num_labels` is
            counted for it. Its `__post_init__` may fill in others, and raises a ValueError for what cannot be built.
        classes: By the names in `architectures`. The first is the one without a head.
        prefix: The attribute under which the other classes keep the first.
        keys: The keys that are neither fields nor common to all families.
        old_keys: Today's key for each older one.
        old_weights: Regular expressions over a checkpoint's names, with what they are replaced by.
        ignored: Patterns for the tensors that may go unused without a warning.
        carried: Tensors that transformers' classes have but no output uses. They are copied when a model is saved.
        ties: The original of each tensor that a checkpoint may hold as a copy, or in the original's place.
    """

    config: type[Any]
    classes: Mapping[str, Callable[[Any], Architecture]]
    prefix: str
    keys: SettingsKeys = field(default_factory=lambda: SettingsKeys(()))
    old_keys: Mapping[str, str] = field(default_factory=dict)
    old_weights: Mapping[str, str] = field(default_factory=dict)
    ignored: Sequence[str] = ()
    carried: Sequence[str] = ()
    ties: Mapping[str, str] = field(default_factory=dict)

    @property
    def base(self) -> str:
        """The name of the class without a head."""
        return next(iter(self.classes))

    @property
    def ignored_weights(self) -> list[str]:
        return [*_COMMON_IGNORED, *self.ignored, *self.carried]

    def class_for(self, ending: str) -> str | None:
        """The name of the class that has a head such as "ForSequenceClassification"."""
        return next((name for name in self.classes if name.endswith(ending)), None)

    def current_name(self, name: str) -> str:
        """A weight's name as it is spelt today."""
        for old, new in (_COMMON_OLD_WEIGHTS | dict(self.old_weights)).items():
            name = re.sub(old, new, name)
        return name

    def check_keys(self, settings: Mapping[str, Any], file: FilePath) -> None:
        """Refuse what cannot be honoured, and warn of keys that are unknown."""
        fields = [x.name for x in dataclasses.fields(self.config)]
        common = {key: x for key, x in _COMMON_KEYS.refused.items() if key not in fields and key not in self.keys}
        honoured = [*fields, *self.old_keys, *self.keys.honoured, *_COMMON_KEYS.honoured]
        no_effect = [*self.keys.no_effect, *_COMMON_KEYS.no_effect]
        SettingsKeys(honoured, no_effect, common | dict(self.keys.refused)).check(settings, file)

    def read_config(self, settings: Mapping[str, Any], file: FilePath) -> Any:
        """The Config. A null takes the default, unless the field may be None."""
        given = {**settings, **{new: settings[old] for old, new in self.old_keys.items() if old in settings}}
        if isinstance(labels := given.get("id2label"), dict) and labels:
            given["num_labels"] = len(labels)
        hints = typing.get_type_hints(self.config)
        values = {}
        for name in (x.name for x in dataclasses.fields(self.config) if x.init and x.name in given):
            if _is_a(given[name], hints[name]):
                values[name] = given[name]
            elif given[name] is not None:
                wanted = getattr(hints[name], "__name__", hints[name])
                raise ModelError(f"{file} sets {name} to {given[name]!r:.80}, which is no {wanted}")
        try:
            return self.config(**values)
        except (ValueError, TypeError, ArithmeticError, LookupError) as error:
            raise ModelError(f"{file} describes no network that claret can build: {error}") from error


def untied_settings(config: Any) -> dict[str, Any]:
    """The keys that untie a head and change nothing else. T5 would take its scale from the tie."""
    scale = {key: x for key, x in vars(config).items() if key == "scale_decoder_outputs"}
    return {"tie_word_embeddings": False, **scale}


def _is_a(value: object, hint: Any) -> bool:
    """Whether a value from JSON suits a field's type. The items of a list or a dict are not looked at."""
    origin = typing.get_origin(hint) or hint
    if origin in (types.UnionType, typing.Union):
        return any(_is_a(value, choice) for choice in typing.get_args(hint))
    if origin is typing.Literal:
        return value in typing.get_args(hint)
    if origin in (int, float):
        return isinstance(value, int | origin) and not isinstance(value, bool)
    if origin is bool:
        return value in (False, True)
    if origin in (tuple, Sequence):
        return isinstance(value, list | tuple)
    return origin is Any or isinstance(value, origin)
