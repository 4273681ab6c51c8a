"""Sliding windows over channels-last arrays, and max pooling. Python loops over a window's taps, never its pixels."""

from collections.abc import Iterator

import numpy as np

from claret.geometry import Array, Shape, Window


def pad_image(x: Array, window: Window, fill: float = 0) -> Array:
    """An (N, C, *spatial) array as (N, *spatial, C), with the window's padding around it."""
    if not any(map(any, window.pads)):
        return np.moveaxis(x, 1, -1)
    result = padded_zeros(x.shape, window, x)
    if fill:
        result.fill(fill)
    interior(result, window)[...] = x
    return result


def padded_zeros(shape: Shape, window: Window, like: Array) -> Array:
    extents = (extent + sum(pad) for extent, pad in zip(shape[2:], window.pads, strict=True))
    return np.zeros((shape[0], *extents, shape[1]), like.dtype)


def interior(frame: Array, window: Window) -> Array:
    """The inverse of `pad_image`, as a view."""
    spans = zip(frame.shape[1:-1], window.pads, strict=True)
    inside = (slice(before, extent - after) for extent, (before, after) in spans)
    return np.moveaxis(frame[:, *inside], -1, 1)


def taps(frame: Array, window: Window, positions: Shape) -> Iterator[tuple[Shape, Array]]:
    """Each tap of the window, with a view of the pixels that it visits."""
    for tap in np.ndindex(*window.kernel):
        axes = zip(tap, window.dilations, window.strides, positions, strict=True)
        visited = (slice(at * gap, at * gap + count * stride, stride) for at, gap, stride, count in axes)
        yield tap, frame[:, *visited]


def max_pool(x: Array, window: Window) -> Array:
    visits = taps(pad_image(x, window, -np.inf), window, window.positions(x.shape[2:]))
    largest = next(visits)[1].copy()
    for _, pixels in visits:
        np.maximum(largest, pixels, out=largest)
    return np.moveaxis(largest, -1, 1)


def max_pool_gradient(x: Array, gradient: Array, window: Window) -> Array:
    """Each window's gradient goes to the first of its largest pixels."""
    largest, remaining = np.moveaxis(max_pool(x, window), 1, -1), np.moveaxis(gradient, 1, -1)
    frame = pad_image(x, window, -np.inf)
    total = padded_zeros(x.shape, window, gradient)
    positions = gradient.shape[2:]
    for (_, pixels), (_, sums) in zip(taps(frame, window, positions), taps(total, window, positions), strict=True):
        wins = pixels == largest
        sums += np.where(wins, remaining, 0)
        remaining = np.where(wins, 0, remaining)
    return interior(total, window)
