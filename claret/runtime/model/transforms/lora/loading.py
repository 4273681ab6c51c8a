"""Gives a model the adapter of PEFT's folder, and takes adapters off again."""

import numpy as np

from claret.errors import InputError
from claret.geometry import Array
from claret.runtime.model.analysis.layers import EMBEDDINGS, Finder, Layer
from claret.runtime.model.formats.peft_folder import PeftAdapter
from claret.runtime.model.model import Model, load
from claret.runtime.model.payloads import Fetched, key_of
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.transforms.lora import from_peft
from claret.runtime.model.transforms.lora.adding import Place, Request, add_adapters
from claret.runtime.model.transforms.lora.parameters import Parameters, is_head
from claret.runtime.model.transforms.lora.record import adapters_of, changes_of, record_adapters, values_for
from claret.runtime.model.transforms.training_form import for_training


def with_adapter(model: Model, adapter: PeftAdapter, family: str) -> tuple[Model, list[str]]:
    """The model with this adapter, and the names of the weights that it replaces."""
    if adapter.tensors:  # one of two weights that the exporter stored as one may get a new value
        model = for_training(model, separate_merged=True)
    parameters = Parameters(model, family)
    placed = from_peft.place(adapter, parameters, _values_of(model))
    if shared := [name for name in placed.tensors if from_peft.lacks_own_floats(name, placed, parameters)]:
        model = _with_own_floats(shared, parameters)
        parameters = Parameters(model, family)
    replaced = from_peft.whole_weights(placed, parameters, _values_of(model))
    rank = max(change.rank for change in placed.changes.values())
    scale = abs(next(iter(placed.changes.values())).scale) or 1

    def choose(layers: list[Layer], _: Finder) -> set[Place]:
        return {(x.identity, part.columns) for x in layers for part in x.parts if part.module in placed.changes}

    model = add_adapters(model, Request(choose, rank, scale, dropout=0.0, random=np.random.default_rng(0)))
    return load(model, replaced | values_for(placed.changes, model)), list(replaced)


def without_adapters(model: Model) -> Model:
    if not (adapters := adapters_of(model)):
        return model
    editor = Editor(model)
    finder = Finder(editor.model.structure)
    for x in {x.base: x for x in adapters}.values():
        editor.replace(finder.follow(x.base, x.result), "Identity", [editor.producers[x.base].proto.output[0]])
    record_adapters(editor, [])
    return editor.finish()


def updates_for(graph: Model, current: Model, wanted: Model) -> dict[str, Array] | None:
    """The weights that turn a session on `graph` from computing `current` to `wanted`. None if no weights can."""
    shapes = [{name: x.shape for name, x in model.weights.items() if ".lora_" not in name} for model in (graph, wanted)]
    if shapes[0] != shapes[1] or graph.outputs != wanted.outputs:
        return None
    try:
        matrices = values_for(changes_of(wanted), graph)
    except InputError:  # the graph lacks an adapter, or its rank is too low
        return None
    return matrices | {name: wanted.values(name) for name in shapes[1] if _differs(name, current, wanted)}


def _differs(name: str, first: Model, second: Model) -> bool:
    key = key_of(first.weights[name].tensor)
    if key and key == key_of(second.weights[name].tensor):
        return False
    return not np.array_equal(first.values(name), second.values(name), equal_nan=True)


def _values_of(model: Model) -> Fetched:
    return Fetched.by(model.values, model.weights)


def _with_own_floats(names: list[str], parameters: Parameters) -> Model:
    """A head or an embedding that is quantized, or tied, gets a weight to itself. Any other is left as it is."""
    editor = parameters.editor
    for module in (name.removesuffix(".weight") for name in names):
        if not (layers := parameters.layers.get(module)):
            continue
        weight = editor.weight(f"{module}.weight_own", np.zeros(layers[0].shape, layers[0].dtype))
        for layer in layers:
            inputs = layer.op.proto.input
            has_no_bias = layer.kind == "MatMul" or (layer.kind == "MatMulNBits" and not any(inputs[5:]))
            if layer.kind in EMBEDDINGS:
                editor.replace(layer.op, "Gather", [weight, inputs[1]])
            elif has_no_bias and is_head(module.rpartition(".")[2]):
                editor.replace(layer.op, "MatMul", [inputs[0], weight])
    return editor.finish()
