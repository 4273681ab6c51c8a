"""The one table of cases for the primitives. A new primitive needs a row here; a test sees to that."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from claret.geometry import FLOAT16, FLOAT32, INT32, INT64, Window
from claret.runtime import ir
from claret.runtime.ir.attention import attention
from claret.runtime.ir.caches import continue_cache
from claret.runtime.ir.quantized import center, dequantize_blocks, widen
from claret.runtime.ir.recurrence import Recurrence
from claret.storage import STORAGE_TYPES
from tests.support.quantized import random_blocks, rounding_exactly


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable
    sizes: list  # for each run, one shape or array for each input; shapes get random floats from `low` to `high`
    low: float = -2.0
    high: float = 2.0
    backward: bool = True
    invariant: tuple = ()  # inputs held as weights, which kernels may pack ahead of time
    tolerance: float = 1e-5

    def inputs(self):
        random = np.random.default_rng(0)
        for specs in self.sizes:
            yield [
                np.asarray(random.uniform(self.low, self.high, spec), np.float32) if isinstance(spec, tuple) else spec
                for spec in specs
            ]


def integers(shape, low, high, dtype=np.int64):
    return np.random.default_rng(1).integers(low, high, shape, dtype)


ONE = [[(3, 37)], [(0, 5)], [(1,)], [(9001,)]]
TWO = [[(3, 37), (3, 37)], [(5, 1, 19), (3, 1)], [(0, 4), (4,)], [(), ()]]


def window(kernel, strides=None, dilations=None, pads=None):
    ones = (1,) * len(kernel)
    return Window(kernel, strides or ones, dilations or ones, pads or ((0, 0),) * len(kernel))


def channels_last(x):
    """The test's inputs are row-major, so this gives a kernel the layout that it has inside a network."""
    return ir.move_axis(x, -1, 1)


def conv(name, sizes, groups=1, invariant=(), first_layer=False, **geometry):
    def build(x, w):
        return ir.conv(x if first_layer else channels_last(x), w, window(w.shape[2:], **geometry), groups or w.shape[0])

    return Case(f"conv-{name}", build, sizes, invariant=invariant, backward=not invariant)


def ggml(name, *shapes):
    """A layer and an embedding, for each (rows, K). With several rows, also the backward pass."""
    storage = STORAGE_TYPES[name]

    def build(x, gradient, indices, raw):
        weight = ir.cast(widen(raw, storage), x.dtype)
        backward = [ir.matmul(gradient, weight)] if x.shape[0] > 1 else []
        return [ir.matmul(x, ir.transpose(weight)), ir.gather(weight, indices, 0), *backward]

    indices = integers(3, 0, 19, INT32)
    sizes = [[rounding_exactly(rows, k), (rows, 19), indices, random_blocks(storage, 19, k)] for rows, k in shapes]
    return Case(f"ggml-{name}", build, sizes, backward=False)


def nested_concats(x, w):
    """Parts that kernels can write in place, and ones that they cannot: read twice, reshaped, or from outside."""
    first = ir.relu(ir.conv(channels_last(x), w, window((1, 1)), 1))
    inner = ir.concat([first, ir.exp(first), first], 1)
    outer = ir.concat([ir.max_pool(inner, window((2, 2), pads=((1, 0), (0, 1)))), inner, channels_last(x)], 1)
    rows = [ir.tanh(ir.merge_axes(x, 0, -1) * n) for n in (1.0, 2.0)]
    return [outer * 2, ir.stack(rows, 0) + 1, ir.reshape(rows[0], (x.size,)) * 3]


def recurrence(state, w):
    for _ in range(5):
        state = ir.tanh(ir.matmul(state, w))
    return state


def two_stages(matrices, addends, initial, sequence):
    """Two directions, and states that are a factor, that only the cell reads, and that nothing reads."""
    size = initial.shape[2]
    loop = Recurrence(size, [False, True], initial.dtype)
    first, second, memory, spare = (loop.state(initial * scale) for scale in (1.0, 0.0, -1.0, 2.0))
    wide, narrow = (ir.split(x, x.ndim - 1, [2 * size, size]) for x in (matrices, addends))
    gate, value = loop.multiply(first, wide[0] * 0.3, narrow[0])
    loop.write(second, ir.sigmoid(gate) * first.parts[0])
    loop.write(memory, ir.where(value > 0, memory.parts[0] * 0.5, ir.tanh(value)))
    (total,) = loop.multiply(second, wide[1] * 0.3, narrow[1])
    loop.write(first, ir.tanh(total + memory.parts[0] * loop.read(sequence)[0]))
    loop.write(spare, total)
    return loop.run()[:2]


def running_sum(x):
    loop = ir.Loop()
    total = loop.carry(ir.select(x, 0, 0))
    following = ir.tanh(total) + ir.gather(x, loop.trip, 0)
    return loop.run(x.shape[0], [following], [following * total])


def loop_shapes(steps, batch, size):
    return [(2, size, 3 * size), (steps, batch, 2, 3 * size), (batch, 2, size), (steps, batch, 1, size)]


def separable(second):
    def build(x, w, bias, depthwise):
        wide = ir.relu(ir.conv(channels_last(x), w, window(w.shape[2:]), 1) + ir.along(bias, 1, 4))
        return ir.clip(ir.conv(wide, depthwise, second, w.shape[0]), -3, 6)

    return build


def attend(query, key, value, bias=None, first=None, end=None):
    """The peak has no gradient, and the total that goes with it makes up for that."""
    values, peak, total = attention(query, key, value, 0.4, bias, first, end, zero_if_fully_masked=True)
    return [values, ir.where(total > 0, peak, 0) + ir.log(ir.where(total > 0, total, 1))]


def attend_with_dropout(query, key, value, bias=None):
    return attention(query, key, value, 0.4, bias, dropout=0.3, random_key=ir.constant(7, INT32)).values


def attend_within(query, key, value, end):
    return attend(*(ir.move_axis(x, 1, 2) for x in (query, key, value)), None, end - 70, end)


def transposed_conv(g, w):
    shape = (g.shape[0], 2 * w.shape[1], 2 * g.shape[2], 2 * g.shape[3] + 1)
    return ir.conv_input_gradient(g, w, window((4, 3), (2, 2), pads=((1, 1), (0, 0))), 2, shape)


def reduction(function, axes, sizes, **options):
    return Case(f"{function.__name__}-{''.join(map(str, axes))}", lambda x: function(x, axes), sizes, **options)


def integer_arithmetic(a, b):
    return [a + b, a - b, a * b, a / b, ir.maximum(a, b), ir.minimum(a, b), ir.absolute(a), ir.sign(a), a < b]


def bits(a, b):
    unsigned = ir.bitcast(a, np.dtype(np.uint32))
    return [f(a, b) for f in (ir.bit_and, ir.bit_or, ir.bit_xor, ir.shift_left, ir.shift_right, ir.modulo)] + [unsigned]


def logic(a, b, flag):
    return [a <= b, ir.equal(a, b) | (flag & (a < b)), ~flag, ir.non_finite(a / ir.floor(b)), ir.where(flag, a, b)]


def casts(x):
    whole = [ir.cast(x * 20, np.dtype(name)) for name in ("int8", "int16", "int32", "int64")]
    return [*whole, ir.cast(whole[2], FLOAT32), ir.cast(whole[3], INT32), ir.cast(whole[0], np.dtype(bool))]


PADS = ((1, 1), (1, 1))
ROWS = [[(5, 37)], [(0, 7)], [(3, 300)]]

CASES = [
    *(
        Case(name, getattr(ir, name), ONE)
        for name in ("absolute", "relu", "exp", "expm1", "sin", "cos", "tanh", "sigmoid", "erf")
    ),
    Case("trigonometry", lambda x: [ir.tan(x), ir.asin(x), ir.acos(x), ir.atan(x)], ONE, low=-0.9, high=0.9),
    Case("hyperbolic", lambda x: [ir.sinh(x), ir.cosh(x), ir.asinh(x), ir.acosh(x + 2), ir.atanh(x)], ONE, -0.9, 0.9),
    Case("remainder", lambda a, b: [ir.remainder(a - 1.5, b), ir.modulo(a - 1.5, b)], TWO, low=0.3),
    Case("straight-through", lambda x: [ir.straight_through(x * x, x * x), ir.in_place_of(-x, -x)], ONE),
    Case("bits", bits, [[integers((3, 37), -999, 999, INT32), integers((37,), 0, 9, INT32)]], backward=False),
    *(Case(name, getattr(ir, name), ONE, low=0.1) for name in ("sqrt", "log", "log1p")),
    Case("steps", lambda x: [ir.floor(x), ir.ceil(x), ir.rint(x), ir.sign(x), -x], ONE),
    Case("add-subtract-multiply", lambda a, b: [a + b, a - b, a * b], TWO),
    Case("divide-power", lambda a, b: [a / b, ir.power(a, b)], TWO, low=0.3),
    Case("power-of-two", ir.power, [[(3, 37), np.array([[2], [3], [2]], np.float32)]], backward=False),
    Case("maximum-minimum", lambda a, b: [ir.maximum(a, b), ir.minimum(a, b)], TWO),
    Case("hard-tanh", lambda a, b: ir.hard_tanh(a, b - 1, b + 0.5), TWO),
    Case("clip-multiply-add", lambda a, b: [ir.clip(a, b - 1, b + 0.5), ir.multiply_add(a, b, a)], TWO),
    Case("logic", logic, [[(3, 37), (37,), integers((3, 37), 0, 2, bool)], [(0,), (0,), np.zeros(0, bool)]]),
    Case("casts", casts, ONE, backward=False),
    Case("cast-half", lambda x: [ir.cast(x, FLOAT16), ir.cast(ir.cast(x, FLOAT16), FLOAT32)], ONE, backward=False),
    *(
        Case(
            f"arithmetic-{dtype}",
            integer_arithmetic,
            [[integers((3, 37), low, 99, dtype), np.arange(low, low + 37, dtype=dtype)]],
            backward=False,
        )
        for dtype, low in (("int32", -20), ("int64", -20), ("uint8", 0))
    ),
    Case(
        "random",
        lambda x, key: ir.random_uniform(x.shape, key, FLOAT32),
        [[size[0], np.array(5, INT32)] for size in ONE],
        backward=False,
    ),
    Case("positions", lambda x: x * ir.cast(ir.positions(x.shape[0], 0, 2) + ir.iota(x.shape), x.dtype), ROWS),
    # Views
    Case("reshape", lambda x: ir.exp(ir.reshape(ir.permute(x, (1, 0, 2)), (x.size,))), [[(3, 5, 7)], [(2, 0, 3)]]),
    Case("permute", lambda x: ir.permute(x, (2, 0, 1)), [[(3, 19, 7)], [(2, 0, 3)]]),
    Case("broadcast", lambda x: ir.broadcast(x, (3, x.shape[0], 5, 19)), [[(7, 1, 19)], [(0, 1, 1)]]),
    Case(
        "slice",
        lambda x: ir.take_ranges(x, [range(n)[s] for n, s in zip(x.shape, np.s_[1:, ::-2, 2::3], strict=True)]),
        [[(3, 7, 61)], [(1, 4, 5)]],
    ),
    Case("split", lambda x: [ir.exp(part) for part in ir.split(x, 1, [2, 0, x.shape[1] - 2])], ROWS),
    Case("pad", lambda x: ir.pad(x, [(1, 0), (2, 3)]), ROWS),
    Case(
        "concat",
        lambda a, b: ir.concat([a, b, a], 1),
        [[(3, 5, 19), (3, 2, 19)], [(2, 0, 3), (2, 4, 3)], [(0, 1, 3), (0, 2, 3)]],
    ),
    # Reductions: along rows, along columns, over both, and long enough to be cut into parts
    reduction(ir.reduce_sum, (1,), [*ROWS, [(4, 0)], [(2, 70001)]]),
    reduction(ir.reduce_sum, (0,), [*ROWS, [(4, 0)], [(1500, 19)], [(3, 700)]]),
    reduction(ir.reduce_sum, (0, 2), [[(5, 3, 19)], [(0, 3, 2)], [(700, 3, 101)]]),
    reduction(ir.reduce_sum, (1, 3), [[(2, 5, 3, 4, 19)]]),
    reduction(ir.reduce_max, (1,), [*ROWS, [(4, 0)]]),
    reduction(ir.reduce_min, (0,), [*ROWS, [(1500, 19)]]),
    *(
        Case(
            f"reductions-{dtype}",
            lambda x: [f(x, [axis]) for axis in (0, 1) for f in (ir.reduce_sum, ir.reduce_max, ir.reduce_min)],
            [[integers((7, 37), -99, 99, dtype)], [np.zeros((0, 3), dtype)]],
            backward=False,
        )
        for dtype in (INT32, INT64)
    ),
    reduction(ir.softmax, (1,), ROWS, low=-9, high=9),
    reduction(ir.log_softmax, (1,), [[(5, 37)], [(0, 7)], [(2, 7, 19)]], low=-9, high=9),
    Case("normalize-rows", lambda x: ir.normalize(x, [1], 1e-5), ROWS, tolerance=1e-4),
    Case(
        "normalize-channels",
        lambda x: ir.normalize(channels_last(x), [0, 2], 1e-5),
        [[(5, 7, 19)], [(0, 2, 3)]],
        tolerance=1e-4,
    ),
    # Indexing
    Case(
        "gather-rows",
        lambda x, i: ir.exp(ir.gather(x, i, 0)),
        [[(7, 37), integers((3, 5), -7, 7)], [(7, 3), integers((0, 2), 0, 7)], [(7, 0), integers((2, 2), 0, 7)]],
    ),
    Case(
        "gather-last",
        lambda x, i: ir.gather(x, i, 2),
        [[(2, 3, 7), integers((19,), 0, 7, INT32)], [(2, 3, 7), np.array(-1, INT32)]],
    ),
    *(
        Case(
            f"scatter-{combine}",
            lambda x, i, combine=combine: ir.scatter(x, i, 1, 5, combine),
            [[(3, 11, 19), integers((11,), -5, 5)], [(3, 0, 2), integers((0,), 0, 5)], [(1, 40), integers(40, 0, 5)]],
        )
        for combine in ("sum", "product", "max", "min")
    ),
    Case(
        "argsort",
        lambda x: [ir.argsort(ir.floor(x * 3)), ir.argsort(x, descending=True)],
        [[(3, 37)], [(0, 5)], [(2, 1)], [(1, 9001)], [np.float32([[1, np.nan, -np.inf, 1, np.nan]])]],
        backward=False,
    ),
    # Matrix products: edge tiles, several blocks of depth, each operand's layouts, and packed weights
    Case(
        "matmul",
        ir.matmul,
        [[(13, 37), (37, 61)], [(1, 5), (5, 61)], [(0, 5), (5, 61)], [(4, 0), (0, 61)], [(301, 1100), (1100, 61)]],
    ),
    Case("matmul-aligned", ir.matmul, [[(12, 40), (40, 68)], [(1, 1024), (1024, 8)]]),
    Case(
        "matmul-integer-sums",
        lambda a, b: [
            y := ir.with_integer_sums(ir.matmul(ir.cast(a, FLOAT32), ir.cast(b, FLOAT32))),
            ir.cast(y, FLOAT32),
        ],
        [[integers((3, 700), 200, 256, np.uint8), integers((700, 9), 200, 256, np.uint8)]],
        backward=False,
    ),
    Case("matmul-one-column", ir.matmul, [[(13, 37), (37,)], [(3, 5), (5, 0)]]),
    Case(
        "matmul-transposed",
        lambda a, b: ir.matmul(ir.transpose(a), ir.transpose(b)),
        [[(37, 13), (29, 37)], [(600, 7), (29, 600)]],
    ),
    Case(
        "matmul-one-row",
        lambda a, b, c: [ir.tanh(ir.matmul(a, b) / 99), ir.matmul(a, ir.transpose(c))],
        [
            [(3, 1, 37), (3, 37, 149), (3, 149, 37)],
            [(2, 1, 600), (2, 600, 5), (2, 5, 600)],
            [(2, 1, 64), (2, 64, 64), (2, 128, 64)],
            [(2, 1, 0), (2, 0, 5), (2, 5, 0)],
        ],
    ),
    Case("matmul-wide-gradient", ir.matmul, [[(5, 16), (16, 385)], [(530, 48), (48, 384)]]),
    Case("matmul-strided", lambda a, b: ir.matmul(a, ir.select(b, 2, 1)), [[(3, 7, 19), (19, 21, 2)]]),
    Case("matmul-batched", ir.matmul, [[(2, 3, 7, 19), (3, 19, 35)], [(0, 3, 7, 19), (3, 19, 35)]]),
    Case(
        "matmul-into-transposed",
        lambda a, b: ir.reshape(ir.transpose(ir.matmul(a, b)), (3, 35 * 7)),
        [[(3, 7, 19), (3, 19, 35)]],
        backward=False,
    ),
    Case(
        "matmul-packed",
        lambda a, b: ir.relu(ir.matmul(a, b)),
        [[(13, 1100), (1100, 135)], [(1, 300), (300, 21)], [(1, 600), (600, 235)]],
        invariant=(1,),
        backward=False,
    ),
    # Convolutions
    conv(
        "3x3",
        [[(2, 9, 7, 5), (19, 5, 3, 3)], [(0, 4, 4, 5), (19, 5, 3, 3)], [(3, 20, 23, 5), (19, 5, 3, 3)]],
        pads=PADS,
    ),
    conv("deep", [[(2, 4, 3, 70), (67, 70, 3, 3)]], pads=PADS),
    conv("first-layer", [[(2, 3, 11, 9), (7, 3, 5, 4)]], first_layer=True, strides=(2, 2), pads=((2, 1), (0, 3))),
    conv("pointwise-strided", [[(2, 7, 6, 5), (9, 5, 1, 1)]], strides=(2, 3)),
    conv(
        "dilated-grouped",
        [[(2, 11, 13, 6), (9, 2, 3, 2)]],
        groups=3,
        strides=(2, 3),
        dilations=(2, 2),
        pads=((3, 0), (1, 2)),
    ),
    conv("1d", [[(3, 17, 4), (5, 4, 5)]], strides=(3,), pads=((4, 6),)),
    conv(
        "few-channels",  # its input's gradient goes by col2im on a CPU
        [[(2, 9, 8, 3), (70, 3, 4, 3)], [(1, 5, 6, 1), (90, 1, 3, 5)]],
        strides=(2, 3),
        pads=((1, 2), (0, 1)),
    ),
    conv("3d", [[(2, 4, 5, 3, 2), (3, 2, 2, 3, 2)]], pads=((1, 0), (1, 1), (0, 1))),
    conv(
        "winograd",
        [[(1, 13, 12, 32), (32, 32, 3, 3)], [(2, 26, 23, 32), (48, 32, 3, 3)]],
        invariant=(1,),
        pads=((1, 1), (2, 0)),
    ),
    conv("winograd-training", [[(3, 20, 19, 21), (29, 21, 3, 3)]], pads=((0, 3), (1, 1))),
    conv("packed", [[(2, 9, 7, 6), (42, 3, 3, 3)]], groups=2, invariant=(1,), pads=PADS),
    conv("depthwise", [[(2, 9, 7, 19), (19, 1, 3, 3)], [(0, 4, 4, 3), (3, 1, 3, 3)]], groups=None, pads=PADS),
    conv(
        "depthwise-overhanging", [[(2, 6, 11, 9), (9, 1, 2, 3)]], groups=None, dilations=(2, 1), pads=((4, 0), (1, 5))
    ),
    conv(
        "depthwise-strided",
        [[(2, 19, 12, 9), (19, 1, 3, 2)]],
        groups=None,
        first_layer=True,
        strides=(2, 3),
        dilations=(2, 1),
        pads=((2, 1), (0, 1)),
    ),
    conv(
        "depthwise-3d",
        [[(2, 4, 5, 3, 5), (5, 1, 2, 3, 2)]],
        groups=None,
        strides=(2, 1, 1),
        pads=((1, 0), (1, 1), (0, 1)),
    ),
    Case(
        "conv-separable",
        separable(window((3, 3), pads=PADS)),
        [[(2, 9, 10, 5), (32, 5, 1, 1), (32,), (32, 1, 3, 3)], [(1, 1, 2, 5), (16, 5, 1, 1), (16,), (16, 1, 3, 3)]],
        backward=False,
        invariant=(1, 2, 3),
    ),
    Case(
        "conv-separable-strips",
        separable(window((3, 2), (2, 3), (1, 2), ((4, 1), (0, 3)))),
        [[(1, 23, 150, 1), (16, 1, 2, 1), (16,), (16, 1, 3, 2)]],
        backward=False,
        invariant=(1,),
    ),
    Case(
        "conv-separable-odd",  # a last vector that is short or absent, lines too long for a strip, and only padding
        separable(window((5, 3), pads=((2, 6), (1, 4)))),
        [[(1, 2, n, 3), (c, 3, 1, 1), (c,), (c, 1, 5, 3)] for n, c in [(450, 37), (3, 5), (9, 40)]],
        backward=False,
        invariant=(1, 2, 3),
    ),
    Case("concat-in-place", nested_concats, [[(2, 4, 3, 5), (7, 5, 1, 1)], [(1, 1, 2, 5), (7, 5, 1, 1)]], -1, 1),
    Case("matmul-recurrent", recurrence, [[(3, 21), (21, 21)], [(1, 21), (21, 21)]], -0.5, 0.5),
    Case("recurrence", two_stages, [loop_shapes(*x) for x in [(4, 3, 5), (2, 0, 5), (3, 37, 5), (3, 1, 133)]], -1, 1),
    Case("loop", running_sum, [[(4, 19)], [(2, 0)]]),
    Case("conv-transposed", transposed_conv, [[(2, 6, 3, 5), (6, 5, 4, 3)], [(0, 6, 3, 5), (6, 5, 4, 3)]]),
    # Attention: ragged blocks, shared heads, biases and windows, and queries that see nothing
    Case("attention", attend, [[(2, 2, 37, 19), (2, 2, 70, 19), (2, 2, 70, 5)], [(0, 2, 3, 4)] * 3], -1, 1),
    Case("attention-padded", attend, [[(2, 3, 9, 16), (2, 3, 11, 16), (2, 3, 11, 16), (2, 1, 1, 11)]]),
    Case("attention-biased", attend, [[(1, 4, 5, 8), (1, 2, 67, 8), (1, 2, 67, 8), (4, 5, 67)]]),
    Case(
        "attention-window",
        attend_within,
        [[(2, 21, 3, 8), (2, 150, 1, 8), (2, 150, 1, 40), integers((2, 1, 21, 1), -9, 160, INT32)]],
    ),
    Case(
        "attention-in-groups",  # several groups of queries share each head of keys, in parts
        attend_within,
        [
            [(1, n, 2 * heads, 4), *[(1, n, heads, 4)] * 2, np.arange(1, n + 1, dtype=INT32).reshape(1, 1, -1, 1)]
            for n, heads in [(230, 3), (67, 1)]
        ],
        -1,
        1,
    ),
    Case(
        "attention-dropout",
        attend_with_dropout,
        [[(2, 4, 37, 9), (2, 2, 70, 9), (2, 2, 70, 5), (2, 1, 1, 70)], [(1, 1, 530, 4), (1, 1, 9, 4), (1, 1, 9, 4)]],
        -1,
        1,
    ),
    Case(
        "attention-usual-heads",  # with 16 lanes, each of these sizes has a tile of its own
        attend_within,
        [[(1, 61, 2, 64), (1, 61, 1, 64), (1, 61, 1, 80), np.arange(1, 62, dtype=INT32).reshape(1, 1, -1, 1)]],
        -0.5,
        0.5,
    ),
    Case("attention-wide", attend, [[(1, 1, 70, 200), (1, 1, 50, 200), (1, 1, 50, 130)]], -0.3, 0.3),
    Case(
        "cache-continued",
        lambda past, new, starts: continue_cache(past, new, starts, 2),
        [[(2, 3, 5, 4), (2, 3, 2, 4), np.int32([5, 1])]],
    ),
    Case("centered", lambda x, zero: center(x, zero, signed=True), TWO[:2]),
    Case(
        "dequantize-blocks",
        lambda levels, scales, zeros: dequantize_blocks(levels, scales, 4, 16, zeros),
        [[integers(40, 0, 256, np.uint8), (5,), (5,)]],
    ),
    *(ggml(name, (1, 96), (7, 96), (7, 1056)) for name in ("Q8_0", "Q5_0")),
    *(ggml(name, (1, 256), (1, 1280), (7, 1280)) for name in ("Q6_K", "Q4_K")),
    *(ggml(name, (1, 96)) for name in ("Q4_0", "Q4_1", "Q5_1")),
    *(ggml(name, (1, 512)) for name in ("Q5_K", "Q3_K", "Q2_K")),
    # Pooling
    Case(
        "max-pool",
        lambda x: ir.max_pool(channels_last(x), window((3, 3), (2, 2), pads=PADS)),
        [[(2, 9, 8, 19)], [(0, 4, 4, 3)]],
    ),
    Case("max-pool-1d", lambda x: ir.max_pool(x, window((3,), (1,), (2,), ((1, 2),))), [[(2, 3, 11)]]),
    Case(
        "sum-pool",
        lambda x: ir.sum_pool(channels_last(x), window((2, 3), (2, 2), pads=PADS)),
        [[(2, 9, 8, 19)], [(2, 5, 4, 1)]],
    ),
]
