"""The layers that many families share. A family gives them the names that its checkpoints have."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from claret.errors import suggest
from claret.session.nn import functions
from claret.session.nn.attention import KVCache, Rotary, attention, merge_heads, split_heads
from claret.session.nn.layers import Dense, Dropout, Embedding
from claret.session.nn.modules import Module
from claret.session.nn.tensor import Tensor, constant, op

Function = Callable[[Tensor], Tensor]

_Value = TypeVar("_Value")
_LONGEST_DISTANCE = 2**20

_gelu_tanh = functools.partial(functions.gelu, approximate="tanh")
_ACTIVATIONS: dict[str, Function] = {
    "gelu": functions.gelu,
    "gelu_10": lambda x: functions.minimum(functions.gelu(x), 10),
    "gelu_accurate": _gelu_tanh,
    "gelu_fast": _gelu_tanh,
    "gelu_new": _gelu_tanh,
    "gelu_python": functions.gelu,
    "gelu_python_tanh": _gelu_tanh,
    "gelu_pytorch_tanh": _gelu_tanh,
    "hardswish": lambda x: op("HardSwish", x),
    "leaky_relu": functions.leaky_relu,
    "linear": lambda x: x,
    "mish": lambda x: x * functions.tanh(functions.softplus(x)),
    "quick_gelu": lambda x: x * functions.sigmoid(1.702 * x),
    "relu": functions.relu,
    "relu2": lambda x: functions.relu(x) * x,
    "relu6": lambda x: op("Clip", x, 0.0, 6.0),
    "sigmoid": functions.sigmoid,
    "silu": functions.silu,
    "swish": functions.silu,
    "tanh": functions.tanh,
}


def activation(name: str) -> Function:
    """The function that transformers knows by this name."""
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation {name!r} is not supported; {suggest(name, _ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def fixed(value: _Value) -> _Value:
    """A field of a Config that transformers does not read for this family, whatever config.json says."""
    return dataclasses.field(default=value, init=False)


class Attention(Module):
    """Attention with its projections.

    Args:
        names: Of the projections of queries, keys, values and the output. With two, the first packs three.
        key_heads: By default as many as `heads`.
        head_dim: By default the heads share `width`.
        key_bias: False leaves out that of the keys.
        output_bias: By default as `bias`.
        norm: Makes the norm of a head of queries, and that of keys.
        linear: The projections' class.
        scoring: The settings of `nn.attention`.
    """

    def __init__(
        self, names: Sequence[str], width: int, heads: int, *, key_heads: int | None = None,
        head_dim: int | None = None, bias: bool = True, key_bias: bool = True, output_bias: bool | None = None,
        norm: Callable[[], Function] | None = None, linear: type[Dense] = Dense, **scoring: Any,
    ) -> None:  # fmt: skip
        if not head_dim and width % heads:
            raise ValueError(f"{heads} heads do not divide a width of {width}")
        self.counts = heads, key_heads or heads, key_heads or heads
        self.head_dim = head_dim or width // heads
        self.scoring = scoring
        self.is_packed = len(names) == 2
        widths = [count * self.head_dim for count in self.counts]
        if self.is_packed:
            self.packed = linear(sum(widths), bias, name=names[0])
        else:
            self.query = linear(widths[0], bias, name=names[0])
            self.key = linear(widths[1], bias and key_bias, name=names[1])
            self.value = linear(widths[2], bias, name=names[2])
        self.output = linear(width, bias if output_bias is None else output_bias, name=names[-1])
        self.q_norm = norm() if norm else None
        self.k_norm = norm() if norm else None

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, rotate: Rotary | None = None, cache: KVCache | None = None,
        bias: Tensor | None = None, source: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Keys and values come from `source`, which is by default `x`."""
        parts = self._project(x, x if source is None else source)
        query, key, value = map(split_heads, parts, self.counts)
        if self.q_norm and self.k_norm:
            query, key = self.q_norm(query), self.k_norm(key)
        if rotate:
            query, key = rotate(query), rotate(key)
        return self.output(merge_heads(attention(query, key, value, mask=mask, bias=bias, cache=cache, **self.scoring)))

    def _project(self, x: Tensor, source: Tensor) -> list[Tensor]:
        if self.is_packed:
            return split_features(self.packed(x), [count * self.head_dim for count in self.counts])
        return [self.query(x), self.key(source), self.value(source)]


class MLP(Module):
    """Two linear layers with an activation between them.

    Args:
        names: Of the gate, if it has a layer of its own; of the layer up; and of the layer down.
        is_gated: Whether the activation is that of a gate. Without a name, the gate is the first half of the layer up.
        dropout: Comes before the layer down.
    """

    def __init__(
        self, names: Sequence[str], width: int, inner_width: int, function: str, *, is_gated: bool = False,
        bias: bool = True, dropout: float = 0.0, linear: type[Dense] = Dense,
    ) -> None:  # fmt: skip
        self.is_packed = is_gated and len(names) == 2
        self.gate = linear(inner_width, bias, name=names[0]) if len(names) == 3 else None
        self.up = linear(2 * inner_width if self.is_packed else inner_width, bias, name=names[-2])
        self.down = linear(width, bias, name=names[-1])
        self.activation = activation(function)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate:
            inner = self.activation(self.gate(x)) * self.up(x)
        elif self.is_packed:
            gate, up = split_features(self.up(x), [self.up.features // 2] * 2)
            inner = self.activation(gate) * up
        else:
            inner = self.activation(self.up(x))
        return self.down(self.dropout(inner))


def uncached_states(states: Tensor, cache: KVCache, heads: int, head_dim: int) -> Tensor:
    """An encoder's states in the first run, which caches their keys and values; in later runs, none."""
    shape = states.shape[0], heads, 0, head_dim
    past_keys, _ = cache.open(shape, shape, states.dtype)
    return states[:, past_keys.shape[2] :]


def split_features(x: Tensor, widths: Sequence[int]) -> list[Tensor]:
    ends = np.cumsum(widths).tolist()
    return [x[..., end - width : end] for width, end in zip(widths, ends, strict=True)]


def drop_path(x: Tensor, share: float) -> Tensor:
    """In a training step, drops whole samples of a residual branch."""
    return x * Dropout(share)(functions.expand(1.0, (x.shape[0], *[1] * (x.ndim - 1)))) if share else x


def relative_bias(
    table: Embedding, queries: int, keys: int, buckets: int, max_distance: int, causal: bool = False
) -> Tensor:
    """The bias of the scores in T5 and MPNet. Near distances each have a row of the table, and far ones share rows.

    The last query is level with the last key.
    """
    per_side = buckets if causal else buckets // 2
    exact = per_side // 2
    if not 0 < exact < max_distance <= _LONGEST_DISTANCE:
        raise ValueError(f"{buckets} buckets do not suit distances of up to {max_distance}")
    offsets = np.arange(-max_distance, max_distance + 1)  # of the key from the query
    distances = np.maximum(-offsets, 0) if causal else abs(offsets)
    # In float32, since some distances lie on the edge between two buckets.
    logarithms = np.log(np.maximum(distances, exact).astype(np.float32) / np.float32(exact), dtype=np.float64)
    shares = logarithms.astype(np.float32) / np.float32(np.log(max_distance / exact))
    far = np.minimum(exact + (shares * np.float32(per_side - exact)).astype(np.int64), per_side - 1)
    rows = np.where(distances < exact, distances, far) + (0 if causal else per_side * (offsets > 0))
    places = functions.arange(keys) - (functions.arange(queries)[:, None] + (keys - queries))
    places = functions.minimum(functions.maximum(places, -max_distance), max_distance) + max_distance
    return table(constant(rows)).T[:, places][None]
