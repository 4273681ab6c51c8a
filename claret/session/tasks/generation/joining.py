"""Joins an encoder's file and its decoder's into one model, so that they train together, and splits them again."""

from onnx import compose, helper

from claret.errors import ModelError
from claret.runtime.model.extras import Extras
from claret.runtime.model.model import Model
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.transforms.lora.loading import without_adapters
from claret.session.tasks.generation.decoder import ENCODER_FEATURES, ENCODER_IDS, ENCODER_MASK, ENCODER_STATES

_INPUTS = {"input_ids": ENCODER_IDS, "attention_mask": ENCODER_MASK, ENCODER_FEATURES: ENCODER_FEATURES}
_KINDS_OF_INPUTS = {"input_ids", "attention_mask"}, {ENCODER_FEATURES}
_ENCODER_OUTPUT = "claret.encoder_output"  # in the metadata


def join(encoder: Model, decoder: Model) -> Model:
    """The encoder's names get the prefix that its layers have in PyTorch, so that adapters match."""
    if {spec.name for spec in encoder.inputs} not in _KINDS_OF_INPUTS or encoder.opsets[""] != decoder.opsets[""]:
        raise ModelError(
            "the encoder must take input_ids and attention_mask, or input_features, and have its decoder's opset"
        )
    scopes = (op.proto.name.partition("/decoder/") for op in decoder.structure.ops)
    outer = next((outer for outer, found, _ in scopes if found), "")
    prefix = f"{outer.strip('/').replace('/', '.')}.encoder.".lstrip(".")
    part = Editor(encoder)
    if not all(tensor.name.startswith(prefix) for tensor in without_adapters(encoder).skeleton.graph.initializer):
        compose.add_prefix_graph(part.graph, prefix, inplace=True)
    output = part.graph.output[0].name
    part.rename({own: new for old, new in _INPUTS.items() for own in (old, prefix + old)} | {output: ENCODER_STATES})

    editor = Editor(decoder)
    editor.remove_inputs([ENCODER_STATES, ENCODER_MASK])
    editor.graph.input.extend(part.graph.input)
    editor.graph.value_info.append(part.graph.output[0])
    editor.include(part.finish(prune=False))
    editor.put_first()
    editor.set_metadata(_ENCODER_OUTPUT, output.removeprefix(prefix))
    joined = editor.finish(prune=False)
    joined.extras = Extras(origin=decoder.extras.origin.with_part(encoder.extras.origin))
    return joined


def mark_encoder(model: Model) -> Model:
    """The joined form of a network that was built whole, and gives its encoder's states as an output."""
    editor = Editor(model)
    states = next(value for value in editor.graph.output if value.name == ENCODER_STATES)
    editor.graph.value_info.append(states)
    copy = editor.producers[ENCODER_STATES]
    editor.redirect([use for use in editor.uses[copy.inputs[0]] if use[0] is not copy], ENCODER_STATES)
    editor.set_outputs([value for value in model.skeleton.graph.output if value.name != ENCODER_STATES])
    editor.remove(copy)
    editor.add(helper.make_node("Identity", copy.inputs[:1], [ENCODER_STATES]))
    editor.put_after(editor.producers[copy.inputs[0]])
    editor.set_metadata(_ENCODER_OUTPUT, "last_hidden_state")
    return editor.finish(prune=False)


def split(model: Model) -> tuple[Model | None, Model]:
    """The encoder, if it has one, and the decoder."""
    if not (output := model.metadata.get(_ENCODER_OUTPUT)):
        return None, model
    states = next(value for value in model.skeleton.graph.value_info if value.name == ENCODER_STATES)
    encoder = Editor(model)
    encoder.set_outputs([states])
    encoder = Editor(encoder.finish(keep_inputs=False))  # the decoder's inputs have the names that it gets back
    encoder.rename({ENCODER_STATES: output} | {new: old for old, new in _INPUTS.items()})
    encoder.set_metadata(_ENCODER_OUTPUT, None)
    decoder = Editor(model)
    decoder.remove_inputs([ENCODER_IDS, ENCODER_FEATURES])
    decoder.add_input(states)
    decoder.set_metadata(_ENCODER_OUTPUT, None)
    return encoder.finish(), decoder.finish()
