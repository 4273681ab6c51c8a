"""Self-tests: small graphs that use one intrinsic of a back end, and compare its results with numpy's."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import numpy as np

from claret.cl_kernels.backend import Intrinsic
from claret.errors import DeviceError
from claret.geometry import FLOAT16, FLOAT32, FLOAT64, Array, DType, OperandType, Shape
from claret.runtime import ir
from claret.runtime.compiler import pipeline
from claret.runtime.execution.engine import Engine
from claret.runtime.execution.workspace import Workspace
from claret.runtime.ir.attention import attention
from claret.runtime.ir.matmuls import with_rounded_input
from claret.runtime.ir.quantized import center, dequantize_blocks, widen
from claret.runtime.opencl.runtime import Runtime
from claret.storage import STORAGE_TYPES

# As a fraction of the largest result: a few roundings. An element in the wrong place is a hundred times as far off.
_TOLERANCES: dict[OperandType, float] = {"float32": 1e-5, "tf32": 2e-3, "float16": 2e-3, "bfloat16": 2e-2}


def run_self_test(runtime: Runtime, intrinsic: Intrinsic) -> None:
    """Run an intrinsic's self-test, which raises if the results are wrong."""
    backend = runtime.backend
    if intrinsic.self_test == "matmul":
        # The first tile is the largest. It asks most of a compiler, and at these sizes a cost model may not pick it.
        largest = backend.tile_choices(intrinsic.operands)[0]
        runtime.backend = replace(backend, tuned=lambda _: largest)
    want, got = _results(None, intrinsic, FLOAT64), _results(runtime, intrinsic, FLOAT32)
    for name, expected in want.items():
        error = np.abs(got[name] - expected).max() / np.abs(expected).max()
        if not error <= _TOLERANCES[intrinsic.operands]:
            raise DeviceError(f"its results differ from numpy's by {error:.2g}")


def _results(runtime: Runtime | None, intrinsic: Intrinsic, dtype: DType) -> dict[str, Array]:
    build, shapes = _GRAPHS[intrinsic.self_test]
    random = np.random.default_rng(0)
    arrays = {str(at): random.normal(size=shape).astype(FLOAT32).astype(dtype) for at, shape in enumerate(shapes)}

    def trace(_: object) -> ir.Graph:
        with ir.originating(ir.Origin("self-test", intrinsic.self_test)):
            graph = build(*(ir.placeholder(name, x.shape, x.dtype) for name, x in arrays.items()))
        return replace(graph, precision=intrinsic.operands if runtime else "float32")

    with closing(Engine(Workspace(runtime), fallback=not runtime)) as engine:
        engine.store.assign({name: x.copy() for name, x in arrays.items()})
        outputs = engine.run((), trace, arrays)
        return {name: engine.store.copy_of(name) for name in arrays} | {f"output {x}": outputs[x] for x in outputs}


def _matmul(a: ir.Node, b: ir.Node) -> ir.Graph:
    """Operands that are rounded as they load and ones that are narrow already, in each layout, with edge tiles."""
    product = ir.matmul(a, b)
    flipped = ir.permute(product, (1, 0))
    return ir.Graph({"rows": ir.matmul(product, flipped), "columns": ir.matmul(flipped, product)})


def _integers(x: ir.Node) -> ir.Graph:
    """Each kernel that uses the instruction. Each block of the rows reaches 127, so rounding changes nothing."""
    random = np.random.default_rng(0)
    shape = (x.shape[1], 72)
    rows = ir.cast(ir.where(x < 0, -127, ir.floor(ir.clip(x, 0, 1) * 64) * 2 - 1), FLOAT32)
    quantized = ir.constant(random.integers(0, 256, math.prod(shape) // 2, np.uint8))
    blocks = dequantize_blocks(quantized, ir.constant(random.random(math.prod(shape) // 32), FLOAT32), 4, 32, 8)

    def by_bytes(bound: int, zero: int) -> ir.Node:
        weight = ir.cast(ir.constant(random.integers(-bound, bound, shape, np.int8)), FLOAT32)
        product = ir.matmul(center(rows + 128, 3, signed=False), center(weight, zero, signed=True))
        return ir.with_integer_sums(product)

    def by_blocks(rows: ir.Node) -> ir.Node:
        return with_rounded_input(ir.matmul(rows, ir.transpose(ir.reshape(blocks, shape[::-1]))))

    one_row = ir.take_ranges(rows, [range(1), range(shape[0])])
    products = {"8 bits": by_bytes(128, 5), "7 bits": by_bytes(64, 0), "blocks": by_blocks(rows)}
    return ir.Graph(products | {"one row": by_blocks(one_row)})


def _attention(query: ir.Node, key: ir.Node, value: ir.Node, bias: ir.Node, gradient: ir.Node) -> ir.Graph:
    """With its gradients: shared heads, a causal mask and a bias, over several ragged rounds."""
    queries, keys = query.shape[2], key.shape[2]
    end = ir.positions(queries, 2, 4) + (keys - queries + 1)
    values = attention(query, key, value, query.shape[3] ** -0.5, bias, end=end).values
    gradients = pipeline.differentiate(ir.total(values * gradient), [query, key, value])
    return ir.Graph({str(at): x for at, x in enumerate([values, *gradients]) if x})


def _reductions(x: ir.Node) -> ir.Graph:
    return ir.Graph({"rows": ir.softmax(x, [1]), "columns": ir.reduce_sum(x, [0])})


def _decoding(x: ir.Node, cache: ir.Node, columns: ir.Node, rows: ir.Node) -> ir.Graph:
    """A decoder's layer for one token, with a matrix of each layout, and a batch of rows."""
    random = np.random.default_rng(0)
    width = x.shape[-1]

    def in_blocks() -> ir.Node:
        packed = ir.constant(random.integers(0, 256, width * width // 2, np.uint8))
        scales = ir.constant(random.random(width * width // 32) / 64, FLOAT32)
        weight = ir.reshape(dequantize_blocks(packed, scales, 4, 32, 7.5), (width, width))
        return ir.cast(ir.transpose(weight), x.dtype)

    def in_ggml(name: str, count: int) -> ir.Node:
        storage = STORAGE_TYPES[name]
        raw = random.integers(0, 256, storage.raw_shape((count, width)), np.uint8)
        halves = raw.reshape(-1, storage.block_bytes).view(FLOAT16)
        halves[:, [at // 2 for at in (storage.scale_at, storage.offset_at) if at is not None]] = 2**-13
        return ir.cast(ir.transpose(widen(ir.constant(raw), storage)), x.dtype)

    def turn(heads: ir.Node) -> ir.Node:
        first, second = ir.split(heads, 3, [heads.shape[3] // 2] * 2)
        return ir.concat([first - second, second + first], 3)

    normalized = ir.normalize(x, [2], 1e-5)
    query = ir.reshape(ir.matmul(normalized, in_ggml("Q4_K", width)), (1, 4, 1, width // 4))
    key = ir.reshape(ir.matmul(normalized, in_ggml("Q6_K", width // 2)), (1, 2, 1, width // 4))
    keys = ir.concat([cache, turn(key)], 2)
    heads = attention(turn(query), keys, keys, 0.1, first=ir.constant(3, np.dtype(np.int32))).values
    hidden = ir.normalize(x + ir.matmul(ir.reshape(heads, x.shape), columns) / 16, [2], 1e-5)
    gated = ir.sigmoid(ir.matmul(hidden, in_blocks())) * ir.matmul(hidden, in_blocks())
    return ir.Graph({"heads": heads, "token": gated, "batch": ir.matmul(rows, in_ggml("Q8_0", 70))})


def _updates(*gradients: ir.Node) -> ir.Graph:
    weights = {str(at): ir.state(str(at), x.shape, x.dtype) for at, x in enumerate(gradients)}
    pairs = zip(weights.items(), gradients, strict=True)
    return ir.Graph({}, updates=tuple({name: x - g * g} for (name, x), g in pairs), volatile=frozenset(weights))


_GRAPHS: dict[str, tuple[Callable[..., ir.Graph], list[Shape]]] = {
    "matmul": (_matmul, [(152, 75), (75, 136)]),
    "attention": (_attention, [(1, 2, 70, 40), (1, 1, 83, 40), (1, 1, 83, 40), (1, 1, 1, 83), (1, 2, 70, 40)]),
    "integers": (_integers, [(37, 320)]),
    "reductions": (_reductions, [(70, 2500)]),
    "decoding": (_decoding, [(1, 1, 256), (1, 2, 150, 64), (256, 256), (5, 256)]),
    "updates": (_updates, [(5 + 37 * at,) for at in range(50)]),  # more than one launch can hold
}
