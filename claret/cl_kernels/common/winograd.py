"""3x3 convolution by Winograd's method: tiles of 4x4 results for 36 products instead of 144, or 2x2 for 16."""

import functools
import math
from dataclasses import replace

import numpy as np

from claret.cl_kernels.backend import Backend, Recorder, WinogradCosts
from claret.cl_kernels.codegen.body import Body, storing_root
from claret.cl_kernels.codegen.builder import COLUMN, KernelBuilder
from claret.cl_kernels.codegen.gemm import Gemm
from claret.cl_kernels.codegen.statements import epilogue
from claret.cl_kernels.codegen.view import Storage, View
from claret.cl_kernels.common.gemm import FEW_COLUMNS, gemm
from claret.geometry import FLOAT32, Array, Shape, Window, ceil_div
from claret.symbolic import cheapest

_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2)}  # and infinity; these keep the rounding errors small
_LEAST_GAIN = 1.15
_GAP = 16  # floats
_HELD = 72  # values in a transform
_PIXELS = {0: "image", 1: COLUMN, 2: "y", 3: "x"}
_TILES = {0: "i", 1: "j", 2: "image", 3: "tile_y", 4: "tile_x", 5: COLUMN}


def tile_side(backend: Backend, x: View, filters: int, window: Window, groups: int, invariant: bool) -> int:
    """The side that costs least, or 0 where the direct method is the better one. `invariant` is about the weight."""
    is_plain = (window.kernel, window.strides, window.dilations, groups) == ((3, 3), (1, 1), (1, 1), 1)
    each = backend.winograd_costs()
    if not (each and is_plain and x.innermost == 1 and x.size and filters):
        return 0
    if x.storage.stored_as and filters <= FEW_COLUMNS:  # its float32 tiles would undo the saving, for little gain
        return 0
    extents = window.positions(x.shape[2:])
    return cheapest(_costs, each, backend.target.most_floats, invariant, filters, *x.shape[:2], *extents)


def _costs(
    each: WinogradCosts, most_floats: int, invariant: bool, filters: int, images: int, channels: int, *extents: int
) -> dict[int, float]:
    """The cost of each side of a tile, for each pair of channels."""
    weight = each.invariant_weight if invariant else each.changing_weight
    launches = each.launches / channels / filters
    costs = {0: 9 * (images * math.prod(extents) + each.invariant_weight) / _LEAST_GAIN}
    for side in _POINTS:
        tiles = math.prod(_tiles(images, extents, side))
        points = (side + 2) ** 2
        if points * max(tiles * channels, tiles * filters, channels * filters) <= most_floats:
            costs[side] = points * (tiles * (1.1 + each.tile / channels + each.tile / filters) + weight) + launches
    return costs


def conv(recorder: Recorder, body: Body, x: View, weight: View, window: Window, side: int) -> None:
    for_result, for_weight, for_input = _matrices(side)
    filters = weight.shape[0]
    tiles = _tiles(x.shape[0], window.positions(x.shape[2:]), side)
    if weight.innermost == 1:  # lanes follow the memory
        factors = _as_matrices(_spread(recorder, for_weight, side, weight, (0, 0), (filters, 1, 1)))
        factors = factors.permute((0, 1, 3, 2))
    else:
        by_channel = weight.permute((1, 0, 2, 3))
        factors = _as_matrices(_spread(recorder, for_weight, side, by_channel, (0, 0), (x.shape[1], 1, 1)))
    patches = _spread(recorder, for_input, side, x, tuple(before for before, _ in window.pads), tiles)
    products = _planes((*patches.shape[:-1], filters))
    gemm(recorder, storing_root(products), Gemm(patches, factors, batch_rank=2))
    _collect(recorder, body, for_result, products, window.positions(x.shape[2:]))


def weight_gradient(recorder: Recorder, body: Body, x: View, gradient: View, window: Window, side: int) -> None:
    """Launch the weight's gradient: the convolution's steps, with those for the result and the weight run backwards."""
    for_result, for_weight, for_input = _matrices(side)
    tiles = _tiles(x.shape[0], gradient.shape[2:], side)
    patches = _as_matrices(_spread(recorder, for_input, side, x, tuple(before for before, _ in window.pads), tiles))
    gradients = _as_matrices(_spread(recorder, for_result.T, side, gradient, (0, 0), tiles))
    sums = _planes((*patches.shape[:2], x.shape[1], 1, 1, gradient.shape[1]))
    work = Gemm(patches.permute((0, 1, 3, 2)), gradients, batch_rank=2, long_k=True)
    gemm(recorder, storing_root(_as_matrices(sums)), work)
    _collect(recorder, body.rearrange(lambda view: view.permute((1, 0, 2, 3))), for_weight.T, sums, window.kernel)


def _tiles(images: int, extents: Shape, side: int) -> Shape:
    return (images, *(ceil_div(extent, side) for extent in extents))


def _planes(shape: Shape, invariant: bool = False) -> View:
    """A transform touches all planes at one position. A gap after each keeps those out of one set of the cache."""
    pitch = math.prod(shape[2:]) + _GAP
    dense = View.over(Storage(FLOAT32, shape[0] * shape[1] * pitch, invariant), shape)
    return replace(dense, strides=(shape[1] * pitch, pitch, *dense.strides[2:]))


def _as_matrices(transformed: View) -> View:
    matrices = transformed.reshape((*transformed.shape[:2], math.prod(transformed.shape[2:-1]), transformed.shape[-1]))
    assert matrices is not None
    return matrices


def _collect(recorder: Recorder, body: Body, matrix: Array, products: View, extents: Shape) -> None:
    kernel = _start(recorder, matrix, len(matrix), (0, 0))
    kernel.sizes(height=extents[0], width=extents[1])
    kernel.define(
        LOAD=kernel.load(products, kernel.address(products, _TILES)), FETCH=kernel.prefetch([products], _TILES)
    )
    kernel.define(EMIT=f"if (y < height && x < width) {epilogue(kernel, body, _PIXELS)}")
    _launch(recorder, kernel, products.shape)


def _spread(recorder: Recorder, matrix: Array, side: int, source: View, pads: Shape, tiles: Shape) -> View:
    target = _planes((side + 2, side + 2, *tiles, source.shape[1]), source.invariant)
    kernel = _start(recorder, matrix, side, pads)
    kernel.sizes(height=source.shape[2], width=source.shape[3])
    pixel = kernel.load(source, kernel.address(source, _PIXELS))
    kernel.define(LOAD=f"((uint)y < (uint)height && (uint)x < (uint)width ? {pixel} : (FLOATS)0)")
    kernel.define(EMIT=kernel.store(target, kernel.address(target, _TILES), "root"))
    kernel.define(FETCH=kernel.prefetch([target], _TILES))
    _launch(recorder, kernel, target.shape)
    return target


def _start(recorder: Recorder, matrix: Array, side: int, pads: Shape) -> KernelBuilder:
    kernel = recorder.kernel("common/winograd.cl", recorder.backend.width_holding(_HELD))
    rows = ", ".join("{" + ", ".join(f"{value:.9e}f" for value in row) + "}" for row in matrix)
    kernel.define(MATRIX=f"{{{rows}}}", SIDE_OUT=len(matrix), SIDE_IN=matrix.shape[1], STEP=side)
    kernel.define(UNROLL_RESULT="NO_UNROLL" if kernel.width > 1 else "UNROLL")  # vector epilogues are long
    kernel.sizes(pad_y=pads[0], pad_x=pads[1])
    return kernel


def _launch(recorder: Recorder, kernel: KernelBuilder, shape: Shape) -> None:
    images, tiles_y, tiles_x, channels = shape[2:]
    col_block = channels if kernel.width > 1 else 1
    kernel.sizes(tiles_y=tiles_y, tiles_x=tiles_x, col_count=channels, col_block=col_block)
    kernel.define(WHOLE_VECTORS=channels % kernel.width == 0)
    kernel.launch_items(images * tiles_y * tiles_x * channels // col_block)


@functools.cache
def _matrices(side: int) -> tuple[Array, Array, Array]:
    """The transforms of the result, the weight and the input, by Toom and Cook's evaluation at the points."""
    points = np.array(_POINTS[side], float)

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    scales = np.array([*(np.prod(np.delete(point - points, at)) for at, point in enumerate(points)), 1])[:, None]
    return evaluation(side).T, evaluation(3) / scales, np.round(np.linalg.inv(evaluation(side + 2)).T * scales, 9)
