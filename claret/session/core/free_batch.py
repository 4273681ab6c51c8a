"""Rewrites a model that was exported for one batch size, so that any runtime takes any other."""

import numpy as np
import onnx

from claret.errors import ClaretError, ModelError
from claret.geometry import Array, Shape
from claret.runtime import ir
from claret.runtime.ir.evaluate import Probe, evaluate
from claret.runtime.lowering import tracer
from claret.runtime.lowering.batch import BatchTracer
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.stretching import Stretch
from claret.runtime.model.model import Model
from claret.runtime.model.structure import Op
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.transforms.transform import Snapshot, Transform
from claret.session.core.samples import sample_inputs

_AXIS = "batch"
_FREE_EXTENT = 64  # for the other dynamic axes in a trace

_Shapes = dict[str, Shape]  # of the outputs


class FreeBatch(Transform):
    """Writes as nodes the stretches by which a session takes another batch size."""

    def to_file(self, snapshot: Snapshot) -> Snapshot:
        editor = Editor(snapshot.model)
        first = next((spec for spec in editor.model.inputs if spec.shape), None)
        if not first or not first.shape:
            raise ModelError("dynamic_batch needs an input that declares its shape")
        names = [spec.name for spec in editor.model.inputs if spec.shape and spec.shape[0] == first.shape[0]]
        native = first.shape[0] if isinstance(first.shape[0], int) else 1
        size = 3 * native
        try:
            small, _ = _trace(editor.model, names, native)
            large, stretches = _trace(editor.model, names, size)
            for op in editor.ops:
                for stretch in stretches.get(op, ()):
                    _write(editor, op, stretch, first.name, size)
            _declare(editor.graph, names, native, small, large)
            free = editor.finish()
            result, _ = _trace(free, names, size, may_stretch=False)
        except ClaretError as error:
            raise ModelError(f"the batch axis cannot be made free: {error}") from error
        if stuck := [name for name in large if result.get(name) != large[name]]:
            raise ModelError(f"the batch axis cannot be made free: the output {stuck[0]!r} would not follow it")
        return Snapshot(snapshot.values, lambda: free)


def _trace(
    model: Model, names: list[str], batch: int, may_stretch: bool = True
) -> tuple[_Shapes, dict[Op, list[Stretch]]]:
    specs = (spec for spec in model.inputs if spec.name in names)
    given = {x.name: (batch, *(n if isinstance(n, int) else _FREE_EXTENT for n in (x.shape or ())[1:])) for x in specs}
    arrays = sample_inputs(model, given)

    def read(leaf: ir.Node) -> Array:
        return np.asarray(arrays[leaf.attrs["name"]]) if leaf.attrs["name"] in arrays else np.zeros((), leaf.dtype)

    def context() -> Context:
        return Context(Probe(read, lambda node: evaluate(node, read)))

    inputs = {name: ir.placeholder(name, x.shape, x.dtype) for name, x in arrays.items()}
    batches = BatchTracer(model)
    outputs = batches.trace(context, inputs, {})[1] if may_stretch else tracer.trace(model, context(), inputs, {})
    return {name: x.shape for name, x in outputs.items() if isinstance(x, ir.Node)}, batches.stretches


def _write(editor: Editor, op: Op, stretch: Stretch, source: str, size: int) -> None:
    """The stretch was found at a batch of `size`, which the input `source` holds."""

    def constant(values: object) -> str:
        return editor.weight("batch_constant", np.array(values, np.int64))

    batch = editor.node("Gather", [editor.node("Shape", [source], "input_shape"), constant([0])], "batch_size")
    extent = editor.node("Mul", [batch, constant([stretch.extent // size])], "batch_extent")
    if not stretch.is_shape:
        zero = onnx.numpy_helper.from_array(np.zeros(1, np.int64))
        firsts = editor.node("ConstantOfShape", [extent], "batch_zeros", value=zero)
        shared = op.proto.input[stretch.position]
        op.proto.input[stretch.position] = editor.node("Gather", [shared, firsts], "for_each_sample", axis=stretch.axis)
    elif op.op_type != "Flatten" and (stored := editor.model.structure.stored.get(op.inputs[stretch.position])):
        is_batch = (np.arange(len(stored.array)) == stretch.axis) & (stored.array > 0)  # 0 and -1 follow by themselves
        others = constant(np.where(is_batch, 0, stored.array))
        placed = editor.node("Mul", [extent, constant(is_batch)], "batch_entry")
        op.proto.input[stretch.position] = editor.node("Add", [placed, others], "batch_shape")
    editor.put_before(op)


def _declare(graph: onnx.GraphProto, names: list[str], native: int, small: _Shapes, large: _Shapes) -> None:
    stored = {tensor.name for tensor in graph.initializer}
    for value in graph.value_info:
        if value.name not in stored and value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    for value in (*graph.input, *graph.output):
        before = (native,) if value.name in names else small.get(value.name, ())
        after = (0,) if value.name in names else large.get(value.name, ())
        for dim, was, extent in zip(value.type.tensor_type.shape.dim, before, after, strict=False):
            if was != extent and not dim.dim_param:
                dim.dim_param = _AXIS if was == native else f"{value.name}_rows"
