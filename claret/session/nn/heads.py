"""Gives a classifier's last layer another number of classes."""

import itertools
import math

import numpy as np
from onnx import helper

from claret.errors import InputError, ModelError
from claret.geometry import Array
from claret.runtime.model.model import Model
from claret.runtime.model.structure import Op
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.transforms.weight_storage import channel_axis
from claret.runtime.model.weights import Role, source_of, walk_back
from claret.session.core.arrays import Outputs
from claret.session.core.reshaping import with_new_shapes
from claret.session.nn.transfer import trial_runs

_LAYERS = ("Gemm", "MatMul", "Conv", "ConvTranspose")
_RESIZING = "Resize", "Upsample"
_AFTER_PIXEL_SCORES = *_RESIZING, "Identity", "Cast", "Transpose", "Softmax", "LogSoftmax", "Sigmoid"
_SLICING = "Identity", "Gather", "Slice", "Squeeze", "Reshape", "Flatten", "Sigmoid"
_TRIAL_SIZES = (1, 32, 224)  # a patch embedding needs more than a pixel, and learned positions need their own size
_NO_LAST_LAYER = "cannot find the model's last layer; give it a head with claret.nn.attach"


def with_classes(model: Model, old: int, new: int, seed: int) -> tuple[Model, list[str]]:
    """The model, and the names of the weights that are new: the layer's, and those of anything after it."""
    random = np.random.default_rng(seed)
    values: dict[str, Array] = {}
    paths = _paths_to_layers(model, model.outputs[0].name)
    for op in (op for path in paths for op in path):
        for position, (weight, flipped) in enumerate(_weight_behind(x, model) for x in op.inputs):
            shape = list(model.weights[weight].shape) if weight and op.op_type not in _RESIZING else []
            if op.op_type in _LAYERS and position == 1 and len(shape) > 1:
                axis = channel_axis(op, 1, len(shape))
                shape[len(shape) - 1 - axis if flipped else axis] = new
                bound = 1 / math.sqrt(math.prod(shape) / new)
                values[weight] = random.uniform(-bound, bound, shape)
            elif old in shape and math.prod(shape) == old:
                is_factor = op.op_type == "Mul" or (op.op_type == "BatchNormalization" and position in (1, 4))
                values[weight] = np.full([new if extent == old else 1 for extent in shape], float(is_factor))
    has_layers = all(_weight_behind(path[-1].inputs[1], model)[0] for path in paths)
    if not (has_layers and any(x.ndim > 1 and x.size > new for x in values.values())):
        raise ModelError(_NO_LAST_LAYER)
    try:
        changed = with_new_shapes(_free_channels(model, paths), values, _run)
    except InputError as error:
        raise ModelError(f"{_NO_LAST_LAYER} ({error})") from error
    return changed, [name for name in values if model.weights[name].role is not Role.STATISTIC]


def _paths_to_layers(model: Model, name: str, may_branch: bool = True) -> list[list[Op]]:
    """The ops from a tensor back to its last layer. Pixels' scores may be the sum of two, as in LR-ASPP."""
    producers = model.structure.producers
    path = []
    while (op := producers.get(name)) and op.op_type != "LayerNormalization":  # which is the end of a backbone
        path.append(op)
        if op.op_type in _LAYERS:
            return [path]
        sources = [x for x in op.inputs if x in producers and not _weight_behind(x, model)[0]]
        layers = (producers.get(walk_back(x, producers, _RESIZING)[0]) for x in sources)
        if may_branch and op.op_type == "Add" and [x and x.op_type for x in layers] == ["Conv", "Conv"]:
            return [path + rest for source in sources for rest in _paths_to_layers(model, source, False)]
        may_branch = may_branch and op.op_type in _AFTER_PIXEL_SCORES
        name = next(iter(sources), "")
    raise ModelError(_NO_LAST_LAYER)


def _free_channels(model: Model, paths: list[list[Op]]) -> Model:
    """A Resize after a convolution states its result's whole shape, and with it the old number of channels."""
    names = set()
    for path in (path for path in paths if path[-1].op_type.startswith("Conv")):
        same_layout = itertools.takewhile(lambda op: op.op_type not in ("Transpose", "Reshape"), reversed(path))
        resizes = (op for op in same_layout if op.op_type == "Resize" and "axes" not in op.attributes)
        names |= {op.outputs[0] for op in resizes if any(op.inputs[3:])}
    if not names:
        return model
    editor = Editor(model)
    is_channel = np.arange(len(model.weights[_weight_behind(paths[0][-1].inputs[1], model)[0]].shape)) == 1
    for op in (op for op in editor.ops if op.outputs[0] in names):
        own = editor.node("Shape", op.inputs[:1], f"{op.inputs[0]}_shape")
        choice = editor.weight("is_channel_axis", is_channel)
        op.proto.input[3] = editor.node("Where", [choice, own, op.inputs[3]], f"{op.outputs[0]}_sizes")
        editor.put_before(op)
    return editor.finish(prune=False)


def without_slice(model: Model) -> tuple[Model, int] | None:
    """For an output of shape [N]: the model up to the [N, C] that it is cut from, under the same name, and C."""
    output = model.outputs[0]
    source, path = walk_back(output.name, model.structure.producers, _SLICING)
    if output.shape is None or len(output.shape) != 1 or not path or source not in model.structure.producers:
        return None
    shape = np.shape(_run(uncut := model.cut(source))[source])
    if len(shape) != 2:
        return None
    editor = Editor(uncut)
    editor.rename({source: output.name})
    element = editor.graph.output[0].type.tensor_type.elem_type
    editor.set_outputs([helper.make_tensor_value_info(output.name, element, [output.shape[0], shape[1]])])
    return editor.finish(), shape[1]


def _run(model: Model) -> Outputs:
    for outputs in trial_runs(model, _TRIAL_SIZES):
        return outputs
    raise ModelError("it does not run on made-up inputs")


def _weight_behind(name: str, model: Model) -> tuple[str, bool]:
    """The weight that a tensor is made from, if any, and whether it is transposed on the way."""
    name, flipped = source_of(name, model.structure.producers, ("Identity", "Cast"))
    return name if name in model.weights and model.weights[name].role is not Role.CONSTANT else "", flipped
