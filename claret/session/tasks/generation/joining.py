"""Joins an encoder's file and its decoder's into one model, so that they train together, and splits them again."""

import onnx
from onnx import compose, helper

from claret.errors import ModelError
from claret.runtime.model import payloads
from claret.runtime.model.cutting import keep_only, prune
from claret.runtime.model.model import Model
from claret.session.tasks.generation.decoder import ENCODER_IDS, ENCODER_MASK, ENCODER_STATES

_INPUTS = {"input_ids": ENCODER_IDS, "attention_mask": ENCODER_MASK}
_ENCODER_OUTPUT = "claret.encoder_output"  # in the metadata


def join(encoder: Model, decoder: Model) -> Model:
    """The encoder's names get the prefix that its layers have in PyTorch, so that adapters match."""
    if sorted(spec.name for spec in encoder.inputs) != sorted(_INPUTS) or encoder.opsets[""] != decoder.opsets[""]:
        raise ModelError("the encoder must take input_ids and attention_mask, and have its decoder's opset")
    scopes = (op.proto.name.partition("/decoder/") for op in decoder.structure.ops)
    prefix = f"{next((outer for outer, found, _ in scopes if found), '').strip('/').replace('/', '.')}.encoder.".lstrip(
        "."
    )
    skeleton, graph = payloads.copied(decoder.skeleton), payloads.copied(encoder.skeleton).graph
    if not all(tensor.name.startswith(prefix) for tensor in graph.initializer if ".lora_" not in tensor.name):
        compose.add_prefix_graph(graph, prefix, inplace=True)
    _rename(graph, {own: new for old, new in _INPUTS.items() for own in (old, prefix + old)})
    output = graph.output[0].name
    _rename(graph, {output: ENCODER_STATES})
    nodes = [*graph.node, *skeleton.graph.node]
    keep_only(skeleton.graph.input, lambda value: value.name not in (ENCODER_STATES, ENCODER_MASK))
    skeleton.graph.input.extend(graph.input)
    skeleton.graph.value_info.append(graph.output[0])
    skeleton.graph.initializer.extend(graph.initializer)
    ordered = onnx.GraphProto(node=nodes)
    skeleton.graph.ClearField("node")
    skeleton.graph.node.extend(ordered.node)
    skeleton.opset_import.extend(helper.make_opsetid(*x) for x in encoder.opsets.items() if x[0] not in decoder.opsets)
    model = Model(skeleton, {**encoder.payloads, **decoder.payloads})
    return model.with_metadata({_ENCODER_OUTPUT: output.removeprefix(prefix)})


def split(model: Model) -> tuple[Model | None, Model]:
    """The encoder, if it has one, and the decoder."""
    if not (output := model.metadata.get(_ENCODER_OUTPUT)):
        return None, model
    encoder, decoder = payloads.copied(model.skeleton), payloads.copied(model.skeleton)
    states = next(value for value in model.skeleton.graph.value_info if value.name == ENCODER_STATES)
    encoder.graph.ClearField("output")
    encoder.graph.output.append(states)
    prune(encoder, keep_inputs=False)
    _rename(encoder.graph, {ENCODER_STATES: output} | {new: old for old, new in _INPUTS.items()})
    keep_only(decoder.graph.node, lambda node: ENCODER_STATES not in node.output)
    keep_only(decoder.graph.input, lambda value: value.name != ENCODER_IDS)
    decoder.graph.input.append(states)
    prune(decoder)
    for part in encoder, decoder:
        keep_only(part.graph.value_info, lambda value: value.name != ENCODER_STATES)
        keep_only(part.metadata_props, lambda entry: entry.key != _ENCODER_OUTPUT)
    return Model(encoder, payloads.used_by(encoder, model.payloads)), Model(
        decoder, payloads.used_by(decoder, model.payloads)
    )


def _rename(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    for node in (node for inner in payloads.graphs_in(graph) for node in inner.node):
        node.input[:], node.output[:] = (
            [names.get(name, name) for name in given] for given in (node.input, node.output)
        )
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = names.get(value.name, value.name)
