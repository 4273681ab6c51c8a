"""Rewrites a model that was exported for one batch size, so that any runtime takes any other."""

from collections.abc import Mapping

import numpy as np
import onnx

from claret.errors import ClaretError, ModelError
from claret.geometry import Array, Shape
from claret.runtime import ir
from claret.runtime.ir.evaluate import Probe, evaluate
from claret.runtime.lowering import tracer
from claret.runtime.lowering.batch import BatchTracer
from claret.runtime.lowering.context import Context, Watcher
from claret.runtime.lowering.values import Value
from claret.runtime.model.model import Model
from claret.runtime.model.structure import Op
from claret.runtime.model.transforms.editor import Editor
from claret.session.core.samples import sample_inputs

_SHAPE_INPUTS = {"Reshape": 1, "Expand": 1, "Resize": 3}
_STATE_INPUTS = {"LSTM": (5, 6), "GRU": (5,), "RNN": (5,)}
_AXIS = "batch"
_FREE_EXTENT = 64  # for the other dynamic axes in a trial


class _Shapes(Watcher, dict[str, Shape]):
    def after(self, context: Context, inputs: list[Value], outputs: list[Value]) -> list[Value]:
        tensors = (*zip(context.node.inputs, inputs, strict=False), *zip(context.node.outputs, outputs, strict=False))
        self.update((name, x.shape) for name, x in tensors if isinstance(x, ir.Node))
        return outputs


def with_free_batch(model: Model) -> Model:
    """A session knows how to stretch the batch. Traces at two sizes show where it does, and nodes are put there."""
    if not (first := next((spec for spec in model.inputs if spec.shape), None)) or not first.shape:
        raise ModelError("dynamic_batch needs an input that declares its shape")
    declared = first.shape[0]
    names = [spec.name for spec in model.inputs if spec.shape and spec.shape[0] == declared]
    native, editor = declared if isinstance(declared, int) else 1, Editor(model)
    try:
        small, large = (_traced(model, names, size, stretch=True) for size in (native, 3 * native))
        for op in editor.ops:
            _stretch(editor, op, small, large, first.name, native)
        _declare(editor.model.skeleton.graph, names, small, large)
        result = _traced(free := editor.finish(), names, 3 * native, stretch=False)
    except ClaretError as error:
        raise ModelError(f"the batch axis cannot be made free: {error}") from error
    if stuck := [x.name for x in model.outputs if result.get(x.name) != large.get(x.name)]:
        raise ModelError(f"the batch axis cannot be made free: the output {stuck[0]!r} would not follow it")
    return free


def _traced(model: Model, names: list[str], batch: int, stretch: bool) -> _Shapes:
    specs = (spec for spec in model.inputs if spec.name in names)
    given = {x.name: (batch, *(n if isinstance(n, int) else _FREE_EXTENT for n in (x.shape or ())[1:])) for x in specs}
    arrays, shapes = sample_inputs(model, given), _Shapes()

    def read(leaf: ir.Node) -> Array:
        return np.asarray(arrays[leaf.attrs["name"]]) if leaf.attrs["name"] in arrays else np.zeros((), leaf.dtype)

    def context() -> Context:
        return Context(Probe(read, lambda node: evaluate(node, read)), watchers=[shapes])

    inputs = {name: ir.placeholder(name, x.shape, x.dtype) for name, x in arrays.items()}
    outputs = (
        BatchTracer(model).trace(context, inputs, {})[1] if stretch else tracer.trace(model, context(), inputs, {})
    )
    shapes.update((name, x.shape) for name, x in outputs.items() if isinstance(x, ir.Node))
    return shapes


def _grown_axis(name: str, small: Mapping[str, Shape], large: Mapping[str, Shape]) -> int | None:
    pairs = enumerate(zip(small.get(name, ()), large.get(name, ()), strict=False))
    return next((axis for axis, (before, after) in pairs if before != after), None)


def _stretch(editor: Editor, op: Op, small: _Shapes, large: _Shapes, source: str, native: int) -> None:
    def constant(values: object) -> str:
        return editor.weight("batch_constant", np.array(values, np.int64))

    def batch() -> str:
        return editor.node("Gather", [editor.node("Shape", [source], "input_shape"), constant([0])], "batch_size")

    if (axis := _grown_axis(op.outputs[0], small, large)) is None:
        return
    position, stored = _SHAPE_INPUTS.get(op.op_type, len(op.inputs)), editor.model.structure.stored
    if op.inputs[position:] and op.inputs[position] in stored:
        target = stored[op.inputs[position]].array
        at = axis - len(small[op.outputs[0]]) + len(target)
        if at >= 0 and target[at] > (op.op_type == "Expand") and target[at] % native == 0:
            is_batch = np.arange(len(target)) == at
            scaled = editor.node("Mul", [batch(), constant(is_batch * target // native)], "batch_extent")
            op.proto.input[position] = editor.node("Add", [scaled, constant(~is_batch * target)], "batch_shape")
    positions = range(len(op.inputs)) if op.op_type == "Concat" else _STATE_INPUTS.get(op.op_type, ())
    if op.op_type == "Concat" and axis == op.attributes["axis"] % len(small[op.outputs[0]]):
        positions = ()
    for position in positions:  # a class token or an initial state, which is the same for every sample
        if (name := [*op.inputs, "", "", "", ""][position]) and small.get(name) == large.get(name):
            along = axis if op.op_type == "Concat" else 1 - op.attributes.get("layout", 0)
            zero = onnx.numpy_helper.from_array(np.zeros(1, np.int64))
            firsts = editor.node("ConstantOfShape", [batch()], "batch_zeros", value=zero)
            op.proto.input[position] = editor.node(
                "Gather", [op.proto.input[position], firsts], "for_each_sample", axis=along
            )
    editor.put_before(op)


def _declare(graph: onnx.GraphProto, names: list[str], small: _Shapes, large: _Shapes) -> None:
    stored = {tensor.name for tensor in graph.initializer}
    for value in graph.value_info:
        if value.name not in stored and value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    for value in (*graph.input, *graph.output):
        axis, dims = (
            0 if value.name in names else _grown_axis(value.name, small, large),
            value.type.tensor_type.shape.dim,
        )
        if axis is not None and axis < len(dims) and not dims[axis].dim_param:
            is_batch = value.name in names or small[value.name][axis] == small.get(names[0], (1,))[0]
            dims[axis].dim_param = _AXIS if is_batch else f"{value.name}_rows"
