"""Puts the standardization of a network's columns and targets into its graph, so that any runtime serves raw values."""

from collections.abc import Sequence

import numpy as np

from claret.geometry import Array
from claret.runtime.model.declarations import Role
from claret.runtime.model.model import Model, load
from claret.runtime.model.payloads import Fetched
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.transforms.lora.merging import merge
from claret.runtime.model.weights import source_of
from claret.session.data.dataset import Dataset

OUTPUT_WEIGHTS = "claret.output_std", "claret.output_mean"

_MOST_ROWS = 20_000  # that the statistics are taken over
_MOST_VALUES = 2**24
_LARGEST = 10  # the root mean square of a column that needs no scaling
_SMALLEST = 1e-2
_PASS_THROUGH = "Identity", "Cast", "Dropout", "Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"
_LINEAR = "Gemm", "MatMul", "Conv", "GRU", "LSTM", "RNN"


def read_columns(model: Model, samples: Dataset) -> Array | None:
    """Some rows of the model's input, if that is a table or sequences, and goes straight into linear layers."""
    spec = model.inputs[0]
    shape = spec.shape or ()
    if len(model.inputs) > 1 or len(shape) not in (2, 3) or spec.dtype.kind != "f" or samples.names:
        return None
    names = [spec.name]
    for name in names:
        for op, _ in model.structure.uses[name]:
            if op.op_type in _PASS_THROUGH:
                names.append(op.outputs[0])
            elif op.op_type not in (*_LINEAR, "Shape"):
                return None
    count = _MOST_VALUES // (samples.take(np.arange(1))[0][spec.name].size or 1)
    rows = np.unique(np.linspace(0, len(samples) - 1, max(2, min(count, _MOST_ROWS))).astype(int))
    columns = samples.take(rows)[0][spec.name]
    if columns.ndim != len(shape) or columns.dtype.kind not in "fiu" or not np.isfinite(columns).all():
        return None
    return steps_as_rows(columns, shape)


def steps_as_rows(values: Array, shape: Sequence[object]) -> Array:
    """The steps of a sequence of any length share their statistics. `shape` is the model's own for these values."""
    for axis in range(1, 3) if len(shape) == 3 else ():
        if not isinstance(shape[axis], int):
            values = np.concatenate(np.split(values, values.shape[axis], axis))
    return values


def is_raw(table: Array) -> bool:
    """Whether a column is large or tiny. One that is mostly 0, as at the edge of an image, is not tiny."""
    sizes = np.sqrt(np.square(table, dtype=float).mean(0))
    return bool(((sizes > _LARGEST) | ((sizes < _SMALLEST) & ((table != 0).mean(0) > 0.5))).any())


def statistics(table: Array) -> tuple[Array, Array]:
    """Each column's mean and spread. The spread keeps a rare value from becoming huge, and is 1 for a constant."""
    extents = table.max(0).astype(float) - table.min(0)
    spreads = np.maximum(table.std(0, dtype=float), extents / _LARGEST)
    return table.mean(0, dtype=float), np.where(extents > 0, spreads, 1)


def with_input_scale(model: Model, mean: Array, std: Array) -> Model:
    editor = Editor(model)
    spec = model.inputs[0]
    result = spec.name
    for op_type, name, values in ("Sub", "claret.input_mean", mean), ("Div", "claret.input_std", std):
        weight = editor.weight(name, values.astype(spec.dtype), role=Role.BUFFER)
        result = editor.node(op_type, [result, weight], f"{name}_applied")
    editor.redirect(editor.uses[spec.name], result)
    editor.put_first()
    return editor.finish()


def with_output_scale(model: Model, output: str, mean: Array, std: Array) -> Model:
    """The output keeps its name. The statistics have its shape, without the batch."""
    editor = Editor(model)
    dtype = next(spec.dtype for spec in model.outputs if spec.name == output)
    factor, offset = (
        editor.weight(name, values.astype(dtype), exact=True, role=Role.BUFFER)
        for name, values in zip(OUTPUT_WEIGHTS, (std, mean), strict=True)
    )
    last = editor.producers[output]
    unscaled = editor.name(f"unscaled_{output}")
    last.proto.output[list(last.proto.output).index(output)] = unscaled
    editor.node("Add", [editor.node("Mul", [unscaled, factor], f"spread_{output}"), offset], output, exact=True)
    editor.put_after(last)
    return editor.finish()


def fold_output_scale(model: Model) -> Model:
    """The model with its output's scale in its last layer, a `Dense`, for a format that has no graph to hold it."""
    if OUTPUT_WEIGHTS[0] not in model.weights:
        return model
    model = merge(model, Fetched.by(model.values, model.weights))[0]
    std, mean = map(model.values, OUTPUT_WEIGHTS)
    editor = Editor(model)
    scale, shift = (editor.uses[name][0][0] for name in OUTPUT_WEIGHTS)
    layer = editor.producers[source_of(scale.inputs[0], editor.producers)[0]]
    weight, bias = layer.inputs[1:]
    for op in scale, shift:
        editor.replace(op, "Identity", op.inputs[:1])
    return load(editor.finish(), {weight: model.values(weight) * std[:, None], bias: model.values(bias) * std + mean})
