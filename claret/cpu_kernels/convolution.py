"""Convolution and its two gradients, as BLAS matmuls over unfolded windows.

Results are channels-last in memory, which numpy's ufuncs preserve, so a network does not transpose between layers.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided

from claret.cpu_kernels.windows import interior, pad_image, padded_zeros, taps
from claret.geometry import Array, Shape, Window, filters_last, inverse


def conv(x: Array, weight: Array, window: Window, groups: int) -> Array:
    positions = window.positions(x.shape[2:])
    windows = _windows(x, window)
    if _is_depthwise(weight.shape, groups):
        per_tap = np.ascontiguousarray(weight.reshape(groups, -1).T).reshape(*window.kernel, groups)
        labels = list(range(windows.ndim))
        kept = [*labels[: x.ndim - 1], labels[-1]]
        return np.moveaxis(np.asarray(np.einsum(windows, labels, per_tap, labels[x.ndim - 1 :], kept)), -1, 1)
    product = _unfold(windows, window, groups) @ _weight_matrices(weight, groups)
    return np.moveaxis(product.swapaxes(0, 1).reshape(len(x), *positions, len(weight)), -1, 1)


def conv_input_gradient(gradient: Array, weight: Array, window: Window, groups: int, shape: Shape) -> Array:
    total = padded_zeros(shape, window, gradient)
    pixels = np.moveaxis(gradient, 1, -1)
    matrices = _pixel_matrices(gradient, groups)
    per_tap = np.ascontiguousarray(np.moveaxis(weight, (0, 1), (-2, -1)))
    for tap, sums in taps(total, window, gradient.shape[2:]):
        if _is_depthwise(weight.shape, groups):
            sums += pixels * per_tap[tap][:, 0]
        else:
            product = matrices @ per_tap[tap].reshape(groups, len(weight) // groups, weight.shape[1])
            sums += product.swapaxes(0, 1).reshape(sums.shape)
    return interior(total, window)


def conv_weight_gradient(x: Array, gradient: Array, window: Window, groups: int) -> Array:
    shape = (gradient.shape[1], x.shape[1] // groups, *window.kernel)
    windows = _windows(x, window)
    if _is_depthwise(shape, groups):
        labels = list(range(windows.ndim))
        pixels = np.ascontiguousarray(np.moveaxis(gradient, 1, -1))
        # Images are summed separately, which keeps each float32 sum short.
        sums = np.einsum(windows, labels, pixels, [*labels[: x.ndim - 1], labels[-1]], [0, *labels[x.ndim - 1 :]])
        product = sums.sum(0)
    else:
        product = (_unfold(windows, window, groups).swapaxes(1, 2) @ _pixel_matrices(gradient, groups)).swapaxes(0, 1)
    return np.asarray(product).reshape(*window.kernel, shape[1], shape[0]).transpose(inverse(filters_last(x.ndim)))


def _is_depthwise(weight_shape: Shape, groups: int) -> bool:
    return groups > 1 and weight_shape[:2] == (groups, 1)


def _windows(x: Array, window: Window) -> Array:
    """A view with the axes (N, *positions, *kernel, C)."""
    frame = pad_image(x, window)
    spatial = frame.strides[1:-1]
    steps = [pitch * step for pitch, step in zip(spatial * 2, window.strides + window.dilations, strict=True)]
    shape = (len(x), *window.positions(x.shape[2:]), *window.kernel, x.shape[1])
    return as_strided(frame, shape, (frame.strides[0], *steps, frame.strides[-1]), writeable=False)


def _unfold(windows: Array, window: Window, groups: int) -> Array:
    """(groups, pixels, taps x channels of a group)."""
    pixels = math.prod(windows.shape[: 1 + len(window.kernel)])
    channels = windows.shape[-1] // groups
    by_group = np.moveaxis(windows.reshape(*windows.shape[:-1], groups, channels), -2, 0)
    return by_group.reshape(groups, pixels, math.prod(window.kernel) * channels)


def _weight_matrices(weight: Array, groups: int) -> Array:
    """(groups, taps x channels of a group, filters of a group)."""
    rows = np.moveaxis(weight, 1, -1).reshape(groups, len(weight) // groups, math.prod(weight.shape[1:]))
    return rows.swapaxes(1, 2)


def _pixel_matrices(x: Array, groups: int) -> Array:
    """(groups, pixels, channels of a group)."""
    pixels = len(x) * math.prod(x.shape[2:])
    return np.moveaxis(x, 1, -1).reshape(pixels, groups, x.shape[1] // groups).swapaxes(0, 1)
