"""Puts a new head on a backbone."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import onnx
from onnx import compose, helper, version_converter

from claret.errors import ClaretError, InputError, ModelError
from claret.runtime.model import payloads
from claret.runtime.model.declarations import declare_module, declared_module
from claret.runtime.model.model import Model, ModelSource, load
from claret.runtime.model.tensors import TensorSpec, spec_of
from claret.runtime.model.transforms.editor import Editor
from claret.session.core.arrays import Outputs
from claret.session.core.samples import sample_inputs
from claret.session.core.session import Session
from claret.session.nn.graph import Input, named_outputs
from claret.session.nn.schemas import OPSET
from claret.session.nn.tensor import Tensor
from claret.session.nn.writer import write_model

Head = Callable[..., Tensor | Mapping[str, Tensor]]

_PREFIX = "head."


def attach(backbone: ModelSource, head: Head | Model, at: str | list[str] | None = None, seed: int = 0) -> Model:
    """Put a head on a backbone, as one model. `trainable=["head.*"]` then freezes the backbone.

    Args:
        backbone: A model, as for `Session`.
        head: A layer, a function of tensors, or a Model with an input for each. Its weights' names get "head." in
            front.
        at: The backbone's tensors that the head reads. By default its outputs.
        seed: Fixes the head's first weights.

    Raises:
        InputError: The backbone has no such tensor.

    Example:
        >>> nn.attach("model.onnx", nn.Dense(5), at="relu1").outputs[0].shape
        ('batch', 5)
    """
    base = load(backbone) if at is None else load(backbone).cut(at)
    opset, specs = base.opsets.get("", OPSET), _with_shapes(base)
    proto = _convert_opset(head.to_proto(), opset) if isinstance(head, Model) else _written(head, specs, opset, seed)
    weights = {tensor.name for tensor in proto.graph.initializer}
    needs = [spec_of(value) for value in proto.graph.input if value.name not in weights]
    if len(needs) != len(specs) or not all(map(_fits, specs, needs)):
        has, wants = (", ".join(spec.type_text for spec in group) for group in (specs, needs))
        raise InputError(f"the backbone gives {has}, but the head takes {wants}")

    taken = base.structure.names
    prefix = _PREFIX
    while any(name.startswith(prefix) for name in taken):  # the backbone has a head already
        prefix += _PREFIX
    names = [value.name for value in proto.graph.output]
    compose.add_prefix_graph(proto.graph, prefix, inplace=True)
    for node in proto.graph.node:
        if module := declared_module(node):
            declare_module(node, prefix + module)

    editor = Editor(base)
    editor.import_opset("", opset)
    editor.add(*(helper.make_node("Identity", [x.name], [prefix + y.name]) for x, y in zip(specs, needs, strict=True)))
    editor.include(load(proto))
    editor.set_outputs(proto.graph.output)
    for name, value in zip(names, editor.graph.output, strict=True):
        if name not in taken:
            editor.add(helper.make_node("Identity", [value.name], [name]))
            value.name = name
    editor.put_last()
    return editor.finish(prune=False)


def trial_runs(model: Model, sizes: tuple[int, ...]) -> Iterator[Outputs]:
    """The outputs on made-up inputs, for each of these sizes of the open axes that the model takes."""
    with Session(model, "cpu") as session:
        for size in sizes:
            shapes = {
                x.name: tuple(
                    n if isinstance(n, int) else size if at else min(size, 2) for at, n in enumerate(x.shape or ())
                )
                for x in model.inputs
            }
            with contextlib.suppress(ClaretError):
                yield session.run(sample_inputs(model, shapes))


def _with_shapes(model: Model) -> list[TensorSpec]:
    """Where ONNX cannot infer a shape, two runs of different sizes show which axes are fixed."""
    if all(
        spec.shape and all(isinstance(extent, int) for extent in spec.shape[-1:] + spec.shape[1:2])
        for spec in model.outputs
    ):
        return model.outputs
    runs = list(trial_runs(model, (1, 32, 64)))
    specs = []
    for spec in model.outputs:
        seen = [np.shape(run[spec.name]) for run in runs]
        if not seen and spec.shape is None:
            raise ModelError(f"cannot tell the shape of {spec.name!r}: the backbone does not run on made-up inputs")
        fixed = tuple(n[0] if at and len(set(n)) == 1 else None for at, n in enumerate(zip(*seen, strict=True)))
        specs.append(TensorSpec(spec.name, fixed, runs[0][spec.name].dtype) if seen else spec)
    return specs


def _written(head: Head, specs: list[TensorSpec], opset: int, seed: int) -> onnx.ModelProto:
    if not callable(head):
        raise InputError(f"the head must be a layer, a function or a Model, but is {type(head).__name__}")
    inputs = [Input(f"input{at}", ("batch", *(x.shape or ())[1:]), x.dtype) for at, x in enumerate(specs, 1)]
    return write_model(inputs, named_outputs(head(*inputs)), seed, opset).to_proto()


def _convert_opset(head: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """Most ops mean the same over many opsets, and then there is nothing to convert."""
    own = next((entry.version for entry in head.opset_import if not entry.domain), opset)
    nodes = (node for graph in payloads.graphs_in(head.graph) for node in graph.node if not node.domain)
    if own > opset and all(_reads_alike(node, opset) for node in nodes):
        return head
    try:
        return head if own == opset else version_converter.convert_version(head, opset)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise ModelError(
            f"the head's opset {own} cannot become the backbone's {opset}; pass its layers instead: {error}"
        ) from error


def _reads_alike(node: onnx.NodeProto, opset: int) -> bool:
    if not onnx.defs.has(node.op_type, opset):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)
    has_same_form = schema.min_input <= len(node.input) <= schema.max_input and all(
        x.name in schema.attributes for x in node.attribute
    )
    return has_same_form and not (
        opset < 13 and node.op_type in ("Softmax", "LogSoftmax", "Hardmax") and not node.attribute
    )


def _fits(given: TensorSpec, needed: TensorSpec) -> bool:
    if given.shape is None or needed.shape is None:
        return given.dtype == needed.dtype
    pairs = zip(given.shape[1:], needed.shape[1:], strict=False)
    agree = all(a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int))
    return given.dtype == needed.dtype and len(given.shape) == len(needed.shape) and agree
