"""Seeded random graphs, forward and backward, to shake the passes. Set CLARET_TEST_GRAPHS for a longer run."""

import os
import random

import pytest

from claret.runtime import ir
from tests.kernels.cases import window
from tests.support import graphs
from tests.support.models import normal


def random_graph(seed, x, weight):
    choose, pool = random.Random(seed), [x]

    def axes(x):
        return sorted(choose.sample(range(4), choose.randint(1, 3)))

    def partner(x):
        fitting = [y for y in pool if all(1 in (a, b) or a == b for a, b in zip(x.shape, y.shape, strict=True))]
        return choose.choice(fitting)

    def weights(*shape):
        size = shape[0] * shape[1] * shape[2] * shape[3]
        return ir.reshape(ir.take_range(ir.concat([weight] * -(-size // weight.size), 0), 0, range(size)), shape) * 0.3

    def cut(x):
        axis = choose.randrange(4)
        return ir.take_range(x, axis, range(x.shape[axis])[choose.choice([slice(None, None, -1), slice(0, None, 2)])])

    sliding = window((3, 2), choose.choice([(1, 1), (2, 1)]), pads=((1, 1), (1, 0)))
    moves = [
        *[lambda x: x + partner(x), lambda x: x * ir.tanh(partner(x)), lambda x: x - partner(x) * 0.5] * 3,
        lambda x: ir.where(x > 0.123, x * 0.5, partner(x)),
        ir.sigmoid,
        lambda x: x * 0.7,
        lambda x: ir.reduce_mean(x, axes(x)),
        lambda x: x - ir.reduce_mean(x * x, axes(x)) * 0.1,
        lambda x: ir.softmax(x, axes(x)),
        lambda x: ir.normalize(x, axes(x), 0.5),
        lambda x: ir.permute(x, choose.sample(range(4), 4)),
        lambda x: ir.reshape(x, choose.sample(x.shape, 4)),
        cut,
        lambda x: ir.concat([x, ir.tanh(x)], choose.randrange(4)),
        lambda x: ir.gather(x, ir.constant([0, -1, 0]), choose.randrange(4)),
        lambda x: ir.matmul(x, ir.reshape(weights(1, 1, x.shape[3], 5), (x.shape[3], 5))),
        lambda x: ir.matmul(x, ir.transpose(ir.tanh(x))) * 0.2,
        lambda x: ir.conv(x, weights(4, x.shape[1], 3, 2), sliding, 1),
        lambda x: ir.conv(x, weights(x.shape[1], 1, 3, 2), sliding, x.shape[1]),
    ]
    for _ in range(9):
        pool.append(choose.choice(moves)(choose.choice(pool[-2:])))
    return [pool[-1], pool[-2], choose.choice(pool)]


@pytest.mark.parametrize("seed", range(int(os.environ.get("CLARET_TEST_GRAPHS", "8"))))
def test_matches_numpy(seed):
    arrays = [normal(*random.Random(seed).choices([1, 2, 3, 5, 17], k=4)), normal(97)]

    def build(x, weight):
        return random_graph(seed, x, weight)

    want = graphs.run_once(None, build, graphs.widened(arrays), backward=True)
    invariant = [(), (1,), (0, 1)][seed % 3]
    got = graphs.run_once(graphs.BACKENDS[seed % 2], build, arrays, backward=True, invariant=invariant)
    graphs.assert_same(got, want, tolerance=2e-4, floor=1e-4)
