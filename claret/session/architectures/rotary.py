"""Rotary positions as config.json describes them, with each kind of scaling."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from claret.errors import suggest
from claret.geometry import Array
from claret.runtime.model.formats.settings import SettingsKeys
from claret.session.nn import functions
from claret.session.nn.attention import Rotary
from claret.session.nn.tensor import Tensor

FULL, SLIDING = "full_attention", "sliding_attention"  # the types of layers

_WIDEST_HEAD = 2**16


def check_layer_types(layer_types: Sequence[str], count: int) -> None:
    if len(layer_types) != count or any(kind not in (FULL, SLIDING) for kind in layer_types):
        raise ValueError(f"layer_types must have {FULL!r} or {SLIDING!r} for each of {count} layers")


def parameters_for(layer_type: str, parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    """`rope_parameters` has one set for all layers, or one for each type."""
    is_nested = parameters and (FULL in parameters or SLIDING in parameters)
    own = dict((parameters.get(layer_type) if parameters and is_nested else parameters) or {})
    if "type" in own:
        own.setdefault("rope_type", own.pop("type"))
    return {key: value for key, value in own.items() if value is not None}


@dataclass(frozen=True)
class Rope:
    """The keys of `rope_parameters`, and the sizes that they refer to."""

    head_dim: int
    max_position_embeddings: int
    rope_theta: float
    rope_type: str = "default"
    partial_rotary_factor: float = 1.0
    factor: float | None = None
    original_max_position_embeddings: int | None = None
    attention_factor: float | None = None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    beta_fast: float = 32
    beta_slow: float = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True
    short_factor: Sequence[float] | None = None
    long_factor: Sequence[float] | None = None

    @classmethod
    def read(cls, parameters: Mapping[str, Any], head_dim: int, max_position_embeddings: int) -> Self:
        names = [x.name for x in dataclasses.fields(cls)[2:]]
        keys = SettingsKeys(names, no_effect=["finetuned", "max_position_embeddings"], refused={"mrope_section": []})
        keys.check(parameters, "config.json's rotary scaling")
        return cls(head_dim, max_position_embeddings, **{key: parameters[key] for key in names if key in parameters})

    def __post_init__(self) -> None:
        if self.rope_type not in _NEEDED:
            raise ValueError(f"the rope_type {self.rope_type!r} is not supported; {suggest(self.rope_type, _NEEDED)}")
        if missing := [key for key in _NEEDED[self.rope_type] if getattr(self, key) is None]:
            raise ValueError(f"the rope_type {self.rope_type!r} needs {missing[0]}")
        for key in "rope_theta", "partial_rotary_factor", "factor", "short_factor", "long_factor":
            if (value := getattr(self, key)) is not None and not np.all(np.greater(value, 0) & np.isfinite(value)):
                raise ValueError(f"{key} must be above 0, but is {value!r:.80}")
        if not 2 <= self._width <= self.head_dim <= _WIDEST_HEAD:
            raise ValueError(f"rotary positions cannot turn {self._width} of a head's {self.head_dim} features")

    def rotary(self, positions: Tensor) -> Rotary:
        """The dynamic kinds go by each sample's own length."""
        frequencies = 1 / np.float32(self.rope_theta) ** self._exponents
        length = functions.max(positions.astype(np.float32), -1, keepdims=True) + 1
        match self.rope_type:
            case "linear":
                return Rotary(positions, frequencies / self._factor)
            case "dynamic":
                growth = functions.maximum(length / self.max_position_embeddings, 1) * self._factor - (self._factor - 1)
                return Rotary(positions, growth ** (self._exponents * self._width / (2 - self._width)) * frequencies)
            case "llama3":
                turns = self._trained_length * frequencies / math.tau
                kept = _ramp(turns, self.low_freq_factor or 0, self.high_freq_factor or 0)
                return Rotary(positions, self._interpolate(frequencies, 1 - kept))
            case "yarn":
                return Rotary(positions, self._interpolate(frequencies, self._yarn_shares()), self._yarn_scale())
            case "longrope":
                short, long = (frequencies / self._per_pair(key) for key in ("short_factor", "long_factor"))
                scale = math.sqrt(1 + math.log(max(self._factor, 1)) / math.log(self._trained_length))
                chosen = functions.where(length > self._trained_length, long, short)
                return Rotary(positions, chosen, self.attention_factor or scale)
        return Rotary(positions, frequencies)

    @property
    def _width(self) -> int:
        return int(self.head_dim * self.partial_rotary_factor)

    @property
    def _exponents(self) -> Array:
        """In float32, as checkpoints were trained."""
        return np.arange(0, self._width, 2, dtype=np.float32) / self._width

    @property
    def _trained_length(self) -> int:
        return self.original_max_position_embeddings or self.max_position_embeddings

    @property
    def _factor(self) -> float:
        return self.factor or self.max_position_embeddings / self._trained_length

    def _per_pair(self, key: str) -> Array:
        if (factors := np.asarray(getattr(self, key), np.float32)).shape != self._exponents.shape:
            raise ValueError(f"{key} must have {len(self._exponents)} numbers, but has {factors.size}")
        return factors

    def _interpolate(self, frequencies: Array, shares: Array) -> Array:
        """Each frequency, slowed by its share of the factor."""
        return np.asarray(frequencies * (1 - shares) + frequencies / self._factor * shares, np.float32)

    def _yarn_shares(self) -> Array:
        """They rise from the pair that turns `beta_fast` times in the trained length to that of `beta_slow`."""
        low, high = (
            self._width * math.log(self._trained_length / (turns * math.tau)) / (2 * math.log(self.rope_theta))
            for turns in (self.beta_fast or 32, self.beta_slow or 1)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        return _ramp(np.arange(len(self._exponents)), max(low, 0), min(high, self._width - 1))

    def _yarn_scale(self) -> float:
        growth = 0.1 * math.log(max(self._factor, 1))
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return self.attention_factor or 1 + growth


def _ramp(x: Array, low: float, high: float) -> Array:
    return np.clip((x - low) / (high - low or 0.001), 0, 1)


# The kinds of scaling, and the keys that each cannot do without.
_NEEDED: dict[str, Sequence[str]] = {
    "default": [],
    "linear": ["factor"],
    "dynamic": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor"],
    "yarn": [],
    "longrope": ["short_factor", "long_factor"],
}
