"""Attention, with its rotary positions and its cache. Heads have the axes (batch, head, position, feature)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from claret.errors import InputError
from claret.runtime.model.declarations import DROPOUT
from claret.session.core.options import check_real, check_whole
from claret.session.nn import functions
from claret.session.nn.expression import INPUT, Expression, shape_text
from claret.session.nn.sizes import Size, dims_of
from claret.session.nn.tensor import Tensor, constant, expression_of, op_outputs


def split_heads(x: Tensor, count: int) -> Tensor:
    """From (batch, position, features) to `count` heads."""
    if x.ndim != 3:
        raise InputError(f"heads are split from (batch, position, features), not from {shape_text(x.shape)}")
    features = -1 if isinstance(x.shape[2], Size) else x.shape[2] // check_whole("count", count, 1)
    return functions.transpose(functions.reshape(x, (0, 0, count, features or -1)), (0, 2, 1, 3))


def merge_heads(heads: Tensor) -> Tensor:
    """From heads back to (batch, position, features)."""
    return functions.reshape(functions.transpose(heads, (0, 2, 1, 3)), (0, 0, -1))


class Rotary:
    """Rotary positions. One is made for a whole network, and is called on each layer's queries and keys.

    Args:
        positions: Integers of shape (batch, position) or (position,).
        frequencies: One for each pair of features, or a row of them for each sample. A head's features past those
            pairs stay as they are.
        scale: A factor of the sines and cosines.
        interleaved: Whether a pair is two neighbours, and not a feature from each half.

    Example:
        >>> rotate = nn.Rotary(nn.arange(8), 10000 ** (-np.arange(4) / 4))
        >>> rotate(image).shape
        ('batch', 3, 8, 8)
    """

    def __init__(
        self, positions: Tensor, frequencies: ArrayLike | Tensor, scale: float = 1.0, interleaved: bool = False
    ) -> None:
        rates = constant(frequencies, np.float32)
        if positions.ndim not in (1, 2) or rates.ndim not in (1, 2):
            raise InputError(f"Rotary needs rows of positions and a list of frequencies, not {positions} and {rates}")
        angles = positions[..., None, :, None].astype(np.float32) * (rates[:, None, None] if rates.ndim == 2 else rates)
        self._cos = functions.cos(angles) if scale == 1 else functions.cos(angles) * scale
        self._sin = functions.sin(angles) if scale == 1 else functions.sin(angles) * scale
        self._interleaved = interleaved

    def __call__(self, heads: Tensor) -> Tensor:
        pairs = self._cos.shape[-1]
        width = 2 * pairs
        if heads.ndim != 4 or heads.shape[3] < width:
            raise InputError(f"Rotary needs heads of at least {width} features, but gets {shape_text(heads.shape)}")
        if self._interleaved:
            first, second = heads[..., 0:width:2], heads[..., 1:width:2]
        else:
            first, second = heads[..., :pairs], heads[..., pairs:width]
        parts = [first * self._cos - second * self._sin, second * self._cos + first * self._sin]
        if self._interleaved:
            parts = [functions.reshape(functions.concat([x[..., None] for x in parts], -1), (0, 0, 0, -1))]
        if heads.shape[3] > width:
            parts.append(heads[..., width:])
        return functions.concat(parts, -1)


class KVCache:
    """The keys and values that one attention keeps from run to run. It takes its sizes from them.

    Given to `build`, it adds the inputs `past_key_values.NAME.key` and `.value`, and the outputs `present.NAME.key`
    and `.value`. A session with those as its `state` writes the cache in place.

    Args:
        name: Stands for NAME.
        length: The name of the inputs' dynamic axis. Caches that differ in length need different ones.

    Attributes:
        past: Those inputs by name, once `attention` has used the cache.
        present: Those outputs.

    Example:
        >>> cache = nn.KVCache(0)
        >>> network = nn.build(image, nn.attention(image, image, image, causal=True, cache=cache), caches=[cache])
        >>> network.inputs[1].name, network.outputs[1].name
        ('past_key_values.0.key', 'present.0.key')
    """

    def __init__(self, name: str | int, length: str = "past_length") -> None:
        self.name = name
        self.past: dict[str, Tensor] = {}
        self.present: dict[str, Tensor] = {}
        self._length = length

    def open(self, key_shape: Sequence[int], value_shape: Sequence[int], dtype: DTypeLike) -> list[Tensor]:
        """The past keys and values, for heads of these shapes. It serves where their length is needed early."""
        for part, (batch, heads, _, features) in ("key", key_shape), ("value", value_shape):
            name = f"past_key_values.{self.name}.{part}"
            dims = dims_of([batch, heads, self._length, features])
            self.past.setdefault(name, Tensor(Expression(INPUT, (), {"name": name}, dims, np.dtype(dtype))))
        return list(self.past.values())


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    dropout: float = 0.0,
    cache: KVCache | None = None,
) -> Tensor:
    """Scaled dot-product attention on heads. Consecutive query heads may share one head of keys and values.

    Args:
        query: Heads, of shape (batch, head, position, feature).
        key: Heads.
        value: Heads.
        mask: Zero for the keys that are hidden, such as padding on either side. Its shape is (batch, key) or
            (batch, query, key), with the cached keys.
        causal: Whether a query sees no later keys. The first query is level with the first key that is not cached.
        window: A query sees only the keys that are fewer than this many positions away.
        bias: Added to the scores, of shape (batch, head, query, key), to which it broadcasts.
        scale: A factor of the scores. By default 1 over the root of the number of features.
        softcap: Bounds the scores by a tanh.
        dropout: The share of the probabilities that a training step drops.
        cache: Has the earlier keys and values, and takes these.

    Example:
        >>> nn.attention(image, image[:, :1], image[:, :1], causal=True).shape
        ('batch', 3, 8, 8)
    """
    _check_heads(query, key, value)
    if cache and cache.present:
        raise InputError(f"the cache {cache.name!r} is used twice; each attention needs its own")
    past = cache.open(key.shape, value.shape, key.dtype) if cache else []
    start = past[0].shape[2] if past else 0
    queries = query.shape[2]
    keys = start + key.shape[2] if past else key.shape[2]
    visible = None if mask is None else _mask_for_heads(mask)
    if window is not None:
        distances = functions.arange(queries)[:, None] + start - functions.arange(keys)
        is_near = abs(distances) < check_whole("window", window, 1)
        visible = is_near if visible is None else visible & is_near
    if bias is not None:
        bias = bias.astype(query.dtype)
        visible = bias if visible is None else functions.where(visible, bias, -math.inf)
    if visible is not None:  # onnxruntime does not broadcast the last two axes
        visible = functions.expand(visible, (1, 1, queries, keys))
    settings: dict[str, Any] = {"is_causal": int(causal), "softcap": float(softcap)}
    if scale is not None:
        settings["scale"] = float(scale)
    shapes = [(*query.shape[:3], value.shape[3]), *((*x.shape[:2], keys, x.shape[3]) for x in past)]
    heads, *present = op_outputs("Attention", len(shapes), query, key, value, visible, *past, shapes=shapes, **settings)
    if check_real("dropout", dropout, below=1):
        expression_of(heads).declarations = {DROPOUT: dropout}
    if cache:
        cache.present = {f"present.{cache.name}.key": present[0], f"present.{cache.name}.value": present[1]}
    return heads


def _check_heads(query: Tensor, key: Tensor, value: Tensor) -> None:
    are_heads = all(x.ndim == 4 and not any(isinstance(n, Size) for n in x.shape[1::2]) for x in (query, key, value))
    if not are_heads or query.shape[1] % key.shape[1] or key.shape[1::2] != (value.shape[1], query.shape[3]):
        shapes = ", ".join(shape_text(x.shape) for x in (query, key, value))
        raise InputError(f"attention needs heads of (batch, head, position, feature) that fit, but gets {shapes}")


def _mask_for_heads(mask: Tensor) -> Tensor:
    if mask.ndim not in (2, 3):
        raise InputError(f"a mask has the axes (batch, key) or (batch, query, key), not {shape_text(mask.shape)}")
    return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]).astype(bool)
