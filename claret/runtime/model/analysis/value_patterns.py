"""Values that a formula gives and training does not. Each test reads a bounded part of its tensor."""

import numpy as np

from claret.errors import ModelError
from claret.geometry import FLOAT64, Array
from claret.runtime.model import payloads
from claret.runtime.model.structure import Stored
from claret.runtime.model.tensors import dtype_of, stored_array

_SAMPLE = 4096  # values
_ROWS = 16
_ROUND_BITS = 5  # of mantissa; weights that were once bfloat16 have 8
_MASKED = 100  # the mildest fill that is in use for "do not attend"
_TOLERANCE = 3e-3  # wide enough for float16


def stored_values(stored: Stored) -> Array:
    """In the file's type, so that nothing is converted. Empty for a tensor that is damaged or not at hand."""
    tensor = stored.tensor
    try:
        if (key := payloads.key_of(tensor)) is None:
            return stored_array(tensor)
        return payloads.fetch_bytes(stored.payloads[key]).view(dtype_of(tensor.data_type)).reshape(tuple(tensor.dims))
    except (KeyError, ValueError, ModelError):
        return np.zeros(0)


def sample_of(values: Array) -> Array:
    """The first and the last values."""
    flat = values.reshape(-1)
    return (np.concatenate([flat[:_SAMPLE], flat[-_SAMPLE:]]) if flat.size > 2 * _SAMPLE else flat).astype(FLOAT64)


def is_uniform(sample: Array) -> bool:
    """As a new bias or scale is."""
    return sample.size > 0 and bool(sample.min() == sample.max())


def is_additive_mask(sample: Array) -> bool:
    """Zeros and one large fill, which is positive in a mask that is subtracted."""
    if not sample.size or not (fill := np.abs(sample).max()) >= _MASKED:
        return False
    return bool(sample.min() < -1e8 or (not sample.all() and (np.abs(sample[sample != 0]) == fill).all()))


def is_binary_mask(sample: Array) -> bool:
    return bool(((sample == 0) | (sample == 1)).all() and sample.any() and not sample.all())


def are_round(sample: Array) -> bool:
    """Whole numbers and short binary fractions, as in a grid or a filter that was written down, and not all alike."""
    if not sample.size or is_uniform(sample) or not np.isfinite(sample).all():
        return False
    return bool(((sample % 1 == 0) | (np.frexp(sample)[0] * 2**_ROUND_BITS % 1 == 0)).all())


def are_frequencies(sample: Array) -> bool:
    """Positive and strictly rising or falling, apart from repeats."""
    steps = np.diff(list(dict.fromkeys(sample.tolist())))
    return steps.size > 0 and bool(sample.min() >= 0 and ((steps > 0).all() or (steps < 0).all()))


def is_root_of_size(sample: Array) -> bool:
    """The square root of a head's size, its inverse, or the root of that for each of query and key."""
    if sample.size != 1 or not 1e-3 < (value := float(sample[0])) < 1e3:
        return False
    return any(size > 1.5 and abs(size - round(size)) < 1e-3 * min(size, 50) for size in value ** np.array([2, -2, -4]))


def is_pixel_range(sample: Array) -> bool:
    return sample.size == 1 and bool(np.isclose(sample, [255, 127.5, 1 / 255, 1 / 127.5], rtol=1e-3).any())


def is_sinusoidal(values: Array) -> bool:
    """A table of sines or cosines of the position, which may run along either of the last two axes."""
    table = values.squeeze()
    if table.ndim < 2 or not table.size:
        return False
    table = table[(0,) * (table.ndim - 2)]
    start = 2 if len(table) >= 8 else 0  # the first rows may be for padding or a class token
    rows = table[start : start + _ROWS].astype(FLOAT64)
    if not 0.5 < np.abs(rows).max() <= 1 + _TOLERANCE:
        return False
    pairs = np.abs(np.square(rows).mean(1) - 0.5).max() < _TOLERANCE / 10  # each sine has its cosine
    return bool(pairs and np.ptp(rows, axis=0).any()) or _oscillates(rows) or _oscillates(rows[:, :_ROWS].T)


def _oscillates(rows: Array) -> bool:
    """Whatever its phase, a sinusoid has x[p - 1] + x[p + 1] = c * x[p], with one c for each column."""
    if len(rows) < 4 or rows.size < 16 or np.ptp(rows, axis=0).max() < 0.5:
        return False
    inner = rows[1:-1]
    around = rows[:-2] + rows[2:]
    factors = (inner * around).sum(0) / np.maximum(np.square(inner).sum(0), 1e-30)
    return bool(np.abs(around - factors * inner).max() < _TOLERANCE and factors.min() < 2 - _TOLERANCE)
