"""How far a device's result lies from numpy's."""

import numpy as np

from claret.geometry import Array

_MASK_MAGNITUDE = 1e30  # attention masks hold the most negative float, which would hide every other difference
_NOISE = 1e-7


def typical_size(values: Array) -> float:
    sizes = np.abs(values[np.abs(values) < _MASK_MAGNITUDE])
    return float(sizes.mean(dtype=np.float64)) if sizes.size else 0.0


@np.errstate(all="ignore")
def difference(got: Array, want: Array, floor: float = _NOISE) -> float:
    """The largest error, relative to its element plus a typical one. For integers, the fraction that differ."""
    if got.shape != want.shape:
        return np.inf
    if want.dtype.kind != "f":
        return float(np.mean(got != want)) if want.size and not want.dtype.hasobject else 0.0
    got, want = got.astype(np.float64), want.astype(np.float64)
    errors = np.abs(got - want) / (np.abs(want) + typical_size(want) + floor)
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    return float(np.where(same, 0, np.where(np.isnan(errors), np.inf, errors)).max(initial=0))
