"""Takes over the loss, optimizer and moments of a MindSpore Lite training file. Its backward nodes are not used."""

import base64
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from claret.errors import ModelError
from claret.geometry import Array
from claret.runtime.model.extras import TrainingState
from claret.runtime.model.formats.mindspore import graph, tables
from claret.runtime.model.formats.mindspore.graph import Parts
from claret.runtime.model.formats.mindspore.tables import File, Node

_LONG_AGO = 10**6  # steps, when a power of beta has become 0
_FLOAT16 = 42  # the type's number


def read_training(
    contents: bytes, name: str, loss_names: Sequence[str] | str | None
) -> tuple[onnx.ModelProto, TrainingState]:
    with tables.reading(name):
        file = tables.parse(contents, name)
        parts = graph.find_parts(file, [loss_names] if isinstance(loss_names, str) else loss_names or graph.LOSS_NAMES)
        if parts.loss is None:
            raise ModelError(
                f"{name} is for inference and has no optimizer; open it with TrainSession(model, loss, optimizer)"
            )
        network, names = graph.network_of(file, parts)
        updates = [node for node in file.nodes if node.op in graph.OPTIMIZERS and node.inputs[0] in names]
        described = [_optimizer(file, node) for node in updates]
        if any(other[0] != described[0][0] for other in described):
            raise ModelError(f"{name} gives its weights different optimizer settings, which claret does not support")
        tensors = {"step": np.array(described[0][2], np.int32)}
        for node, (_, moments, _) in zip(updates, described, strict=True):
            shape = file.tensors[node.inputs[0]].shape  # Lite walks a moment as it walks the weight, whatever its shape
            tensors |= {
                f"{moment}/{names[node.inputs[0]]}": _stored_values(file, at).reshape(shape)
                for moment, at in moments.items()
            }
        options = {"trainable": [names[node.inputs[0]] for node in updates]}
        has_halves = any(
            node.op == "Cast" and _number(file, node.inputs[1]) == _FLOAT16
            for node in graph.needed_nodes(file, parts.predictions)
        )
        precision = {"precision": "mixed" if has_halves else "float32"}
        return network, TrainingState(_loss(file, parts), described[0][0], options | precision, {}, tensors)


def _loss(file: File, parts: Parts) -> dict[str, Any]:
    if len(parts.predictions) != 1 or len(parts.labels) != 1 or parts.loss is None:
        raise ModelError(
            f"the file's loss reads {len(parts.predictions)} outputs and {len(parts.labels)} labels, but claret takes "
            "over a loss on one of each; check `loss_names`, or open it with TrainSession(model, loss, optimizer)"
        )
    last = file.makers[parts.loss]
    inputs = [parts.predictions[0], parts.labels[0]]
    if last.op == "SparseSoftmaxCrossEntropyWithLogits" and last.inputs == inputs:
        return {"kind": "CrossEntropy", "settings": {}}
    proto, _ = graph.to_onnx(file, dict(zip(inputs, ("output", "labels"), strict=True)), {parts.loss: "loss"}, set())
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    return {"kind": "Custom", "settings": {"function": {"onnx": base64.b64encode(proto.SerializeToString()).decode()}}}


def _optimizer(file: File, node: Node) -> tuple[dict[str, Any], dict[str, int], int]:
    """An optimizer's description, the tensors of its moments, and the steps that it has made."""

    def number(position: int) -> float:
        return _number(file, node.inputs[position])

    if node.op == "Adam":
        if node.settings.scalar(1, "?"):
            raise ModelError("the file's Adam uses Nesterov momentum, which claret does not support")
        # The powers of beta are stored, and multiplied once more at the start of each step.
        power = _number(file, file.makers[index].inputs[0] if (index := node.inputs[4]) in file.makers else index)
        steps = round(math.log(power) / math.log(number(7))) - (index not in file.makers) if power > 0 else _LONG_AGO
        settings = {"lr": number(5), "betas": [number(6), number(7)], "eps": number(8), "eps_before_correction": True}
        return {"kind": "Adam", "settings": settings}, {"mean": node.inputs[1], "square": node.inputs[2]}, max(steps, 0)
    if node.op == "AdamWeightDecay":  # it has no bias correction, as if it had always run
        settings = {"lr": number(3), "betas": [number(4), number(5)], "eps": number(6), "weight_decay": number(7)}
        return {"kind": "AdamW", "settings": settings}, {"mean": node.inputs[1], "square": node.inputs[2]}, _LONG_AGO
    settings = {"lr": number(2), "momentum": number(4), "nesterov": bool(node.settings.scalar(0, "?"))}
    if node.op == "ApplyMomentum":
        return {"kind": "SGD", "settings": settings}, {"velocity": node.inputs[1]}, 1
    settings |= {"dampening": node.settings.scalar(1, "f"), "weight_decay": node.settings.scalar(2, "f")}
    return {"kind": "SGD", "settings": settings}, {"velocity": node.inputs[3]}, int(not number(5))


def _stored_values(file: File, index: int) -> Array:
    if (values := file.tensors[index].values) is None:
        raise ModelError(
            "the file computes its optimizer's settings, such as a schedule, which claret does not take over"
        )
    return values.astype(np.float32)


def _number(file: File, index: int) -> float:
    return float(_stored_values(file, index).flat[0])
