"""Finds the network in an .ms file, among any loss, gradient and optimizer nodes, and writes it as ONNX."""

import contextlib
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from claret.errors import ModelError
from claret.runtime.model.formats.mindspore import tables
from claret.runtime.model.formats.mindspore.ops import CONVERSIONS
from claret.runtime.model.formats.mindspore.tables import File, Node
from claret.runtime.model.formats.mindspore.writer import OPSET, Writer

LOSS_NAMES = ("loss_fct", "_loss_fn", "SigmoidCrossEntropy")
OPTIMIZERS = ("Adam", "AdamWeightDecay", "ApplyMomentum", "SGD")

_LOSS_OPS = ("CrossEntropy", "CrossEntropyWithLogits", "Loss")


@dataclass(frozen=True)
class Parts:
    """Tensors, by their indices."""

    predictions: list[int]
    loss: int | None = None
    labels: Sequence[int] = ()


def read_network(contents: bytes, name: str) -> onnx.ModelProto:
    with tables.reading(name):
        file = tables.parse(contents, name)
        return network_of(file, find_parts(file, LOSS_NAMES))[0]


def find_parts(file: File, loss_names: Sequence[str]) -> Parts:
    def is_loss(node: Node) -> bool:
        return any(part in node.name for part in loss_names) or (
            loss_names is LOSS_NAMES and node.op.endswith(_LOSS_OPS)
        )

    if not any(node.op in OPTIMIZERS for node in file.nodes):
        return Parts(file.outputs)
    backward = {
        node for node in file.nodes if "Grad" in node.op or node.name.startswith("Gradients") or node.op in OPTIMIZERS
    }
    ends = [
        index for index in file.outputs if index in file.makers and backward.isdisjoint(needed_nodes(file, [index]))
    ]
    if not (found := [index for index in ends if any(map(is_loss, needed_nodes(file, [index])))]):
        raise ModelError(
            f"the training file has no loss node with any of {list(loss_names)} in its name; pass `loss_names=`"
        )
    nodes = needed_nodes(file, found[:1])
    trained = trained_weights(file)
    after = set[int]()
    learning = set(trained)
    for node in nodes:  # the loss is its named nodes, and whatever follows them
        if is_loss(node) or not after.isdisjoint(node.inputs):
            after.update(node.outputs)
        if not learning.isdisjoint(node.inputs):
            learning.update(node.outputs)
    reads = (index for node in nodes if not after.isdisjoint(node.outputs) for index in node.inputs)
    predictions = list(
        dict.fromkeys(index for index in reads if index in learning and index in file.makers and index not in after)
    )
    network_reads = {index for node in needed_nodes(file, predictions) for index in node.inputs}
    return Parts(
        predictions,
        found[0],
        [index for index in file.inputs if index not in network_reads and any(index in node.inputs for node in nodes)],
    )


def trained_weights(file: File) -> list[int]:
    return [node.inputs[0] for node in file.nodes if node.op in OPTIMIZERS]


def needed_nodes(file: File, outputs: Iterable[int], given: Container[int] = ()) -> list[Node]:
    """The nodes that these tensors need, each after the ones that it reads."""
    done: dict[Node, None] = {}
    entered = set[Node]()
    pending = [file.makers[index] for index in outputs if index in file.makers]
    while pending:
        node = pending[-1]
        sources = (file.makers[index] for index in node.inputs if index in file.makers and index not in given)
        if not (waiting := [source for source in sources if source not in done]):
            done[pending.pop()] = None
        elif node in entered:
            raise ValueError(f"its graph has a cycle through {node.name!r}")
        else:
            entered.add(node)
            pending += reversed(waiting)
    return list(done)


def network_of(file: File, parts: Parts) -> tuple[onnx.ModelProto, dict[int, str]]:
    """The converted graph, with the ONNX name of each tensor."""
    reads = {index for node in needed_nodes(file, parts.predictions) for index in node.inputs}
    inputs = {index: file.tensors[index].name or f"input{at}" for at, index in enumerate(file.inputs) if index in reads}
    outputs = {index: file.tensors[index].name or "output" for index in parts.predictions}
    statistics = {index for node in file.nodes if node.op == "FusedBatchNorm" for index in node.inputs[1:]}
    return to_onnx(file, inputs, outputs, None if parts.loss is None else {*trained_weights(file), *statistics})


def to_onnx(
    file: File, inputs: dict[int, str], outputs: dict[int, str], trained: set[int] | None
) -> tuple[onnx.ModelProto, dict[int, str]]:
    nodes = needed_nodes(file, outputs, inputs)
    missing = defaultdict(list)
    for node in nodes:
        if node.op not in CONVERSIONS or node.is_quantized:
            missing[f"quantized {node.op}" if node.is_quantized else node.op].append(repr(node.name))
    if missing:
        listed = "; ".join(f"{op} ({', '.join(names[:5])})" for op, names in missing.items())
        raise ModelError(f"the model uses MindSpore Lite ops that claret does not support: {listed}")

    writer = Writer(file, trained)
    writer.names = {index: writer.unique(name) for index, name in inputs.items()}
    results = {index: writer.unique(name) for index, name in outputs.items()}
    for writer.current in nodes:
        made = CONVERSIONS[writer.current.op](writer, writer.current.settings, *writer.current.inputs)
        writer.names.update(zip(writer.current.outputs, made if isinstance(made, list) else [made], strict=False))
    writer.nodes += [helper.make_node("Identity", [writer.name_of(index)], [name]) for index, name in results.items()]
    declared = [_value_info(file, index, writer.names[index]) for index in inputs]
    graph = helper.make_graph(
        writer.nodes,
        file.name or "model",
        declared,
        [_value_info(file, *item, False) for item in results.items()],
        writer.initializers,
    )
    proto = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8, producer_name=file.version
    )
    with contextlib.suppress(onnx.shape_inference.InferenceError):  # the file's own shapes may be absent or stale
        for value, inferred in zip(
            proto.graph.output, onnx.shape_inference.infer_shapes(proto).graph.output, strict=True
        ):
            value.CopyFrom(inferred)
    return proto, writer.names


def _value_info(file: File, index: int, name: str, with_shape: bool = True) -> onnx.ValueInfoProto:
    tensor = file.tensors[index]
    dtype = tensor.dtype if tensor.table.scalar(1, "i") and tensor.dtype != np.float16 else np.dtype(np.float32)
    shape = [extent if extent >= 0 else None for extent in tensor.shape] if with_shape and tensor.shape else None
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
