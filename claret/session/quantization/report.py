"""What quantizing has cost."""

from collections.abc import Iterable, Mapping

import numpy as np
from onnx import helper

from claret.geometry import Array
from claret.runtime.model.model import Model
from claret.runtime.model.transforms.batch_norm import fold_batch_norm
from claret.runtime.model.transforms.editor import Editor
from claret.session.core.arrays import Inputs
from claret.session.core.observing import NodeEvent
from claret.session.core.session import Session
from claret.session.quantization.quantizer import LAYERS
from claret.session.training.losses.labels import fitting_axes
from claret.session.training.metrics.per_sample import Accuracy


def relative_error(got: Array, want: Array) -> float:
    return float(np.linalg.norm(np.subtract(got, want, dtype=float)) / (np.linalg.norm(want.astype(float)) or 1))


def compare_outputs(
    original: Model, quantized: Model, batches: Iterable[tuple[Inputs, Array | None]], device: str | None
) -> tuple[float, list[float]]:
    """The first output's relative error, and both accuracies if the labels are classes."""
    squares = np.zeros(2)
    hits = np.zeros((2, 2))
    with Session(original, device) as before, Session(quantized, device) as after:
        for inputs, labels in batches:
            want, got = (np.asarray(next(iter(session.run(inputs).values())), float) for session in (before, after))
            squares += np.square(got - want).sum(), np.square(want).sum()
            if labels is not None and (labels == np.rint(labels)).all() and labels.size < want.size:
                if want.ndim == 3 and len(fitting_axes(want.shape, labels.shape)) > 1:
                    continue  # no loss says which axis has the classes
                hits += [Accuracy().measure(output, labels) for output in (want, got)]
    return float(np.sqrt(squares[0] / (squares[1] or 1))), [right / count for right, count in hits if count]


def layer_errors(original: Model, quantized: Model, inputs: Inputs) -> dict[str, float]:
    """By node: the error of its output that its own quantizing makes, with the original's tensors going in."""
    seen: dict[str, NodeEvent] = {}
    made = quantized.structure.producers
    if any(op.op_type == "Conv" and op.outputs[0] not in made for op in original.structure.main.ops):
        original = fold_batch_norm(original)
    layers = {op.outputs[0]: op for op in original.structure.main.ops if op.op_type in LAYERS}

    def keep(event: NodeEvent) -> None:
        if event.output_names[0] in layers:
            first_input, first_output = np.array(event.inputs[0]), np.array(event.outputs[0])
            seen[event.output_names[0]] = NodeEvent(
                event.node, event.op, event.input_names, (), [first_input], [first_output]
            )

    with (
        Session(original, "cpu") as session,
        session.add_node_callback(after=keep, nodes={op.op_type for op in layers.values()}),
    ):
        session.run(inputs)
    errors = {}
    for name, event in seen.items():
        (x,) = event.inputs
        (y,) = event.outputs
        assert x is not None
        assert y is not None
        with Session(_layer_alone(quantized, event.input_names[0], x, name), "cpu") as session:
            feeds: Mapping[str, Array] = {event.input_names[0]: x}
            if [spec.name for spec in session.inputs] == list(feeds):
                errors[event.node] = relative_error(session.run(feeds)[name], y)
    return errors


def _layer_alone(model: Model, source: str, like: Array, result: str) -> Model:
    editor = Editor(model)
    editor.add_input(helper.make_tensor_value_info(source, helper.np_dtype_to_tensor_dtype(like.dtype), like.shape))
    editor.set_outputs([helper.make_empty_tensor_value_info(result)])
    return editor.finish(keep_inputs=False)
