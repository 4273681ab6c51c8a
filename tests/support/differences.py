"""Checks a model's gradients by its float inputs against central differences in float64."""

import numpy as np

import claret
from claret.geometry import FLOAT16, FLOAT32, FLOAT64
from claret.runtime import ir
from claret.runtime.compiler.passes import autodiff
from claret.runtime.ir.evaluate import Probe, evaluate
from claret.runtime.ir.flattening import flatten, unflatten
from claret.runtime.ir.leaves import RUN_COUNT
from claret.runtime.ir.loops import Body
from claret.runtime.ir.node import Node, in_order
from claret.runtime.lowering import tracer
from claret.runtime.lowering.context import Context
from claret.session.core.arrays import prepare_inputs

STEP = 1e-7
FLOATS = (FLOAT32, FLOAT64)


@np.errstate(all="ignore")
def check_gradients(proto, inputs):
    """Whether there was a gradient other than zero. A graph that rounds on purpose has no differences to compare."""
    model, random = claret.load(proto), np.random.default_rng(0)
    point = prepare_inputs(model, inputs)
    leaves = {name: ir.placeholder(name, x.shape, x.dtype) for name, x in point.items()}
    point[RUN_COUNT], settings = np.int32(0), set()

    def at(changes):
        return lambda leaf: (point | changes)[leaf.attrs["name"]]

    def measure(node):
        if node.dtype.kind == "f":  # such as Resize's scales
            settings.update(in_order([node]))
        return evaluate(node, at({}))

    def trace():
        given = unflatten([spec.name for spec in model.inputs], leaves)
        outputs = tracer.trace(model, Context(Probe(measure, measure)), given, {})
        return [y for y in flatten(outputs, ir.constant(False)).values() if y.dtype in FLOATS]

    trace()
    sources = {name: x for name, x in leaves.items() if x.dtype in FLOATS and x not in settings}
    for name, x in sources.items():  # test cases sit on kinks and ties on purpose
        point[name] = point[name] * random.uniform(0.99, 0.999, x.shape) + random.uniform(1e-4, 1e-3, x.shape)
    results = trace()
    rounds = any(x.dtype == FLOAT16 or x.op.name == "straight_through" for x in in_order(results))
    if rounds or not results or not sources:
        return False
    wide = _in_float64([*results, *sources.values()])
    total = sum(ir.total(wide[y] * ir.constant(random.uniform(0.5, 1.5, y.shape))) for y in results)
    if not np.isfinite(evaluate(total, at({}), known := {})):
        return False

    slopes = []
    for name, gradient in zip(sources, autodiff.gradients(total, [wide[x] for x in sources.values()]), strict=True):
        direction = random.normal(size=point[name].shape)
        ahead, behind = (evaluate(total, at({name: point[name] + step * direction})) for step in (STEP, -STEP))
        slopes.append(0.0 if gradient is None else (evaluate(gradient, at({}), known) * direction).sum())
        np.testing.assert_allclose(
            slopes[-1], (ahead - behind) / (2 * STEP), 1e-4, 1e-7 * (1 + abs(ahead)), err_msg=name
        )
    return any(slopes)


def _body_in_float64(body):
    wide = _in_float64(list(body.graph.outputs.values()))
    return Body(ir.Graph({name: wide[y] for name, y in body.graph.outputs.items()}), body.carried)


def _in_float64(results):
    new, bodies = {}, {}
    for node in in_order(results):
        dtype = FLOAT64 if node.dtype == FLOAT32 else node.dtype
        attrs = node.attrs | {"dtype": dtype} if "dtype" in node.attrs else node.attrs
        if body := attrs.get("body"):
            attrs = attrs | {"body": bodies.setdefault(body, _body_in_float64(body))}
        new[node] = Node(node.op, tuple(new[x] for x in node.inputs), node.shape, dtype, attrs)
    return new
