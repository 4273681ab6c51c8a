"""What a decoder's graph takes and gives, as it declares or as its inputs' names say."""

import re
from collections.abc import Sequence

import numpy as np

from claret.errors import ModelError
from claret.geometry import Array
from claret.runtime.model.model import Model
from claret.runtime.model.tensors import TensorSpec, working_dtype
from claret.session.tasks.text.folder import Folder
from claret.session.tasks.text.padding import mask_of, pad_rows

ENCODER_STATES, ENCODER_MASK, ENCODER_IDS = "encoder_hidden_states", "encoder_attention_mask", "encoder_input_ids"
ENCODER_FEATURES = "input_features"

_KNOWN = (
    "input_ids", "attention_mask", "position_ids", "cache_position", "token_type_ids", "use_cache_branch",
    "num_logits_to_keep", "logits_to_keep", ENCODER_STATES, ENCODER_MASK, ENCODER_IDS, ENCODER_FEATURES,
)  # fmt: skip


def is_decoder(model: Model, folder: Folder) -> bool:
    names = [spec.name for spec in model.inputs]
    architectures = " ".join(folder.setting("architectures") or ())
    if ENCODER_STATES in names or _caches_of(model):
        return True
    return any(x.name == "logits" for x in model.outputs) and bool(re.search("ForCausalLM|LMHeadModel", architectures))


def _caches_of(model: Model) -> dict[str, str]:
    pasts = (spec.name for spec in model.inputs if spec.name.startswith("past"))
    by_name = {name: re.sub("^past(_key_values)?", "present", name) for name in pasts}
    return model.caches or by_name


class Decoder:
    def __init__(self, model: Model, folder: Folder) -> None:
        self._folder = folder
        self._specs = {spec.name: spec for spec in model.inputs}
        outputs = [spec.name for spec in model.outputs]
        op_types = model.op_types
        self.caches = _caches_of(model)
        strays = [name for name in self._specs if name not in _KNOWN and self.caches.get(name) not in outputs]
        if strays or "input_ids" not in self._specs or "logits" not in outputs:
            problem = (
                f"has the unknown input {strays[0]!r}" if strays else "lacks the input input_ids or the output logits"
            )
            raise ModelError(f"{folder.file} {problem}; a language model takes tokens, a mask, positions and caches")
        # GroupQueryAttention takes each row's length from the mask's sum, and so expects the padding last.
        self.pads_on_the_left = "GroupQueryAttention" not in op_types
        has_positions = not self.pads_on_the_left or "position_ids" in self._specs or ENCODER_MASK in self._specs
        # One scale for a whole batch would make a row's result depend on the others.
        self.mixes_rows = not op_types.isdisjoint(("DynamicQuantizeLinear", "DynamicQuantizeMatMul"))
        has_mask = not self._specs.keys().isdisjoint(("attention_mask", ENCODER_MASK))
        self.takes_batches = has_positions and has_mask and not self.mixes_rows
        # A merged export's branch for caches was traced with one token, and an encoder's states change with the prompt.
        is_plain = self._specs.keys().isdisjoint(("use_cache_branch", ENCODER_STATES))
        self._continues_prompts = bool(self.caches) and is_plain and not self.mixes_rows
        shape = next(spec.shape for spec in model.outputs if spec.name == "logits") or ()
        self.scores_only_last = len(shape) == 2 or (len(shape) == 3 and shape[1] == 1)
        rope = folder.setting("rope_scaling", "rope_parameters")
        self.short_length = None  # up to which LongRoPE uses its short factors
        if isinstance(rope, dict) and "long_factor" in rope and self.pads_on_the_left:
            key = "original_max_position_embeddings"
            self.short_length = folder.setting(key) or rope.get(key)

    def outgrows_caches(self, mask: Array) -> bool:
        """Whether a row's last token changes its rotary frequencies, so that its cached keys no longer serve."""
        return self.short_length is not None and bool((mask[mask[:, -1] > 0, :-1].sum(1) == self.short_length).any())

    def count_reusable(self, cached: Sequence[int], prompt: Sequence[int]) -> int:
        """How many of the cached tokens serve for this prompt. Its last must run, to give logits."""
        short = self.short_length
        if not self._continues_prompts or (short is not None and (len(cached) > short) != (len(prompt) > short)):
            return 0
        count = min(len(cached), len(prompt) - 1)
        return next((at for at in range(count) if cached[at] != prompt[at]), count)

    def inputs(self, ids: Array, mask: Array, **more: Array) -> dict[str, Array]:
        """The graph's inputs. `mask` covers the cached positions too; if there are none, the caches are empty."""
        rows, count = ids.shape
        is_first = ids.shape[1] == mask.shape[1]
        known = {
            "input_ids": ids,
            "attention_mask": mask,
            "position_ids": np.maximum(mask.cumsum(1) - 1, 0)[:, -count:],
            "cache_position": np.arange(mask.shape[1])[-count:],
            "token_type_ids": np.zeros_like(ids),
            "use_cache_branch": np.array([not is_first]),
            **dict.fromkeys(("num_logits_to_keep", "logits_to_keep"), np.array(0)),
        }
        empty = {name: self._empty_cache(self._specs[name], rows) for name in self.caches if is_first}
        return {name: x for name, x in (known | more).items() if name in self._specs} | empty

    def training_inputs(self, ids: Sequence[Sequence[int]], sources: Sequence[Sequence[int]]) -> dict[str, Array]:
        more = {ENCODER_IDS: pad_rows(sources, 0), ENCODER_MASK: mask_of(sources)} if any(sources) else {}
        return self.inputs(pad_rows(ids, 0), mask_of(ids), **more)

    def _empty_cache(self, spec: TensorSpec, rows: int) -> Array:
        """A cache of no positions. Its usual axes are (batch, head, position, feature)."""
        shape = list(spec.shape or [None] * 4)
        setting = self._folder.setting
        heads = setting("num_attention_heads", "num_heads", "n_head", "decoder_attention_heads")
        width = setting("hidden_size", "d_model", "n_embd")
        shape[0] = rows
        shape[-2] = 0
        if not isinstance(shape[-1], int):
            shape[-1] = setting("head_size", "head_dim", "d_kv") or (heads and width and width // heads)
        if len(shape) == 4 and not isinstance(shape[1], int):
            shape[1] = setting("num_key_value_heads") or heads
        if not all(isinstance(extent, int) for extent in shape):
            raise ModelError(f"neither the graph nor config.json gives the heads of {spec.name!r}, {spec.shape_text}")
        return np.zeros(shape, working_dtype(spec.dtype))  # type: ignore[arg-type]
