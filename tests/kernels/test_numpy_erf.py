"""The numpy back end's erf, against the C library's."""

import math

import numpy as np
import pytest

from claret.cpu_kernels.elementwise import erf


@pytest.mark.parametrize(("dtype", "ulps"), [(np.float32, 0.501), (np.float64, 3)])
def test_erf_is_right_to_the_last_digits(dtype, ulps):
    x = np.concatenate([np.linspace(-7, 7, 100_003), np.geomspace(1e-37, 1, 50_000)]).astype(dtype)
    want = np.array(list(map(math.erf, x)))
    got = erf(x)
    assert got.dtype == dtype
    assert (abs(got - want) <= ulps * np.spacing(abs(got)).astype(float)).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erf_keeps_special_values_and_shapes(dtype):
    x = np.array([[np.nan, np.inf, -np.inf], [-0.0, 0.0, np.finfo(dtype).max]], dtype)
    np.testing.assert_array_equal(erf(x.T), [[np.nan, 0], [1, 0], [-1, 1]])
    assert np.signbit(erf(x)[1]).tolist() == [True, False, False]
    assert erf(x[:0]).shape == (0, 3)
    assert erf(np.array(9, dtype)).shape == ()
