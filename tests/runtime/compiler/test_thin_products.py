"""A CPU's GEMM adds an adapter's product to its own."""

import numpy as np
import pytest

from claret.runtime import ir
from claret.runtime.opencl import devices
from tests.support import graphs
from tests.support.models import normal


def adapted(x, weight, bias, down, up):
    return ir.tanh((ir.matmul(x, weight) + bias + ir.matmul(ir.matmul(x, down) * 0.5, up)) * 0.01)


def operands(rows, k, cols, rank):
    shapes = (*rows, k), (k, cols), (cols,), (k, rank), (rank, cols)
    return [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def count_gemms(build, arrays, **options):
    engine = graphs.open_engine("cpu")
    try:
        return sum("gemm" in launch.name for launch in graphs.planned(engine, build, arrays, **options))
    finally:
        engine.close()


@pytest.mark.parametrize(
    ("sizes", "width"), [(((2, 7), 37, 21, 3), 16), (((301,), 700, 200, 64), 8), (((1,), 37, 21, 1), 4)]
)
def test_an_adapted_layer_and_its_gradients(sizes, width, vector_width):
    """The second weight is large enough to be held in panels, and its K takes two blocks."""
    if width > devices.choose("opencl").widest_vector:
        vector_width(width)
    arrays = operands(*sizes)
    expected = graphs.run_once(None, adapted, graphs.widened(arrays), backward=True)
    got = graphs.run_once("cpu", adapted, arrays, backward=True, invariant=(1, 2), vector_width=width)
    graphs.assert_same(got, expected)


def test_an_adapter_adds_one_gemm_to_a_layer():
    assert count_gemms(adapted, operands((9,), 40, 24, 4)) == 2


def test_only_one_part_of_a_split_k_adds_the_product():
    def build(x, g, left, right):
        return ir.matmul(ir.transpose(left), ir.transpose(right)) + ir.matmul(ir.transpose(x), g)

    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate([(2000, 19), (2000, 21), (3, 19), (21, 3)])]
    x, g, left, right = graphs.widened(arrays)
    assert count_gemms(build, arrays) == 1
    graphs.assert_same(graphs.run_once("cpu", build, arrays), [x.T @ g + left.T @ right.T])


def test_a_term_with_another_use_stays_whole():
    def build(x, weight, bias, down, up):
        change = ir.matmul(ir.matmul(x, down), up)
        base = ir.matmul(x, weight) + bias
        return [base + change, base, (twice := ir.matmul(x * x, weight)) + twice + ir.matmul(ir.matmul(-x, down), up)]

    arrays = operands((9,), 40, 24, 4)
    x, weight, bias, down, up = graphs.widened(arrays)
    expected = [x @ weight + bias + x @ down @ up, x @ weight + bias, 2 * np.square(x) @ weight - x @ down @ up]
    graphs.assert_same(graphs.run_once("cpu", build, arrays), expected)
