"""3x3 convolution by Winograd's method: tiles of 4x4 results for 36 products instead of 144, or 2x2 for 16."""

import functools

import numpy as np

from claret.cl_kernels.codegen.body import Body, storing_anchor
from claret.cl_kernels.codegen.builder import COLUMN, KernelBuilder
from claret.cl_kernels.codegen.launch import Recorder
from claret.cl_kernels.codegen.statements import epilogue
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.launchers.contraction import Contraction, contract
from claret.geometry import FLOAT32, Array, Shape, Window, ceil_div

_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2)}  # and infinity; these keep the rounding errors small
# Transformed weights are up to four times as large, so each must serve this many tiles of an image to pay.
_FEWEST_TILES = 40
_FEWEST_CHANNELS, _CHANNEL_MULTIPLE = 32, 16
_PIXELS = {0: "image", 1: COLUMN, 2: "y", 3: "x"}
_TILES = {0: "i", 1: "j", 2: "image", 3: "tile_y", 4: "tile_x", 5: COLUMN}


def tile_side(x: View, weight: View, window: Window, groups: int) -> int:
    """0 where the direct method is the better one. A weight that changes would be transformed on every run."""
    is_plain = (window.kernel, window.strides, window.dilations, groups) == ((3, 3), (1, 1), (1, 1), 1)
    is_wide = all(count >= _FEWEST_CHANNELS and count % _CHANNEL_MULTIPLE == 0 for count in weight.shape[:2])
    if not (is_plain and is_wide and weight.storage.steady and x.innermost == 1 and x.size) or x.storage.halved:
        return 0
    height, width = window.positions(x.shape[2:])
    return next((side for side in (4, 2) if ceil_div(height, side) * ceil_div(width, side) >= _FEWEST_TILES), 0)


def conv(recorder: Recorder, body: Body, x: View, weight: View, window: Window, side: int) -> None:
    (filters, channels), extents, span = weight.shape[:2], window.positions(x.shape[2:]), side + 2
    tiles = (x.shape[0], *(ceil_div(extent, side) for extent in extents))
    for_result, for_weight, for_input = _matrices(side)
    factors = View.fresh((span, span, channels, 1, 1, filters), FLOAT32, steady=True)
    patches, products = (View.fresh((span, span, *tiles, count), FLOAT32) for count in (channels, filters))
    _spread(recorder, for_weight, side, weight.permute((1, 0, 2, 3)), (0, 0), factors)
    _spread(recorder, for_input, side, x, tuple(before for before, _ in window.pads), patches)
    matrices = factors.reshape((span, span, channels, filters))
    assert matrices is not None
    contract(recorder, storing_anchor(products), Contraction(patches, matrices, batch_rank=2))

    kernel = _start(recorder, for_result, side, (0, 0))
    kernel.sizes(height=extents[0], width=extents[1])
    kernel.define(LOAD=kernel.load(products, kernel.address(products, _TILES)))
    kernel.define(EMIT=f"if (y < height && x < width) {epilogue(kernel, body, _PIXELS)}")
    _launch(recorder, kernel, products.shape)


def _spread(recorder: Recorder, matrix: Array, side: int, source: View, pads: Shape, target: View) -> None:
    kernel = _start(recorder, matrix, side, pads)
    kernel.sizes(height=source.shape[2], width=source.shape[3])
    pixel = kernel.load(source, kernel.address(source, _PIXELS))
    kernel.define(LOAD=f"((uint)y < (uint)height && (uint)x < (uint)width ? {pixel} : (FLOATS)0)")
    kernel.define(EMIT=kernel.store(target, kernel.address(target, _TILES), "anchor"))
    _launch(recorder, kernel, target.shape)


def _start(recorder: Recorder, matrix: Array, side: int, pads: Shape) -> KernelBuilder:
    kernel = KernelBuilder(recorder, "winograd.cl", recorder.target.vector_width)
    rows = ", ".join("{" + ", ".join(f"{value:.9e}f" for value in row) + "}" for row in matrix)
    kernel.define(MATRIX=f"{{{rows}}}", SIDE_OUT=len(matrix), SIDE_IN=matrix.shape[1], STEP=side)
    kernel.define(UNROLL_RESULT="NO_UNROLL" if recorder.target.family == "cpu" else "UNROLL")
    kernel.sizes(pad_y=pads[0], pad_x=pads[1])
    return kernel


def _launch(recorder: Recorder, kernel: KernelBuilder, shape: Shape) -> None:
    images, tiles_y, tiles_x, channels = shape[2:]
    col_block = channels if recorder.target.family == "cpu" else 1
    kernel.sizes(tiles_y=tiles_y, tiles_x=tiles_x, col_count=channels, col_block=col_block)
    kernel.launch_items(images * tiles_y * tiles_x * channels // col_block)


@functools.cache
def _matrices(side: int) -> tuple[Array, Array, Array]:
    """For the result, the weight and the input, by Toom and Cook's evaluation at the points."""
    points = np.array(_POINTS[side], float)

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    scales = np.array([*(np.prod(np.delete(point - points, at)) for at, point in enumerate(points)), 1])[:, None]
    return evaluation(side).T, evaluation(3) / scales, np.round(np.linalg.inv(evaluation(side + 2)).T * scales, 9)
