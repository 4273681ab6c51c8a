"""Cuts a graph down to what some of its tensors need."""

import contextlib
from collections.abc import Callable
from typing import Any

import onnx

from claret.errors import InputError, suggest
from claret.runtime.model.payloads import copy_proto, graphs_in, subgraphs_of


def cut(skeleton: onnx.ModelProto, outputs: list[str]) -> onnx.ModelProto:
    result = copy_proto(skeleton)
    graph = result.graph
    described = _value_infos(skeleton)
    known = dict.fromkeys([*(name for node in graph.node for name in node.output if name), *described])
    if not outputs or len(set(outputs)) != len(outputs):
        raise InputError(f"outputs must name at least one tensor, and each once, but is {outputs}")
    if strays := [name for name in outputs if name not in known]:
        raise InputError(f"the model has no tensor {strays[0]!r}; {suggest(str(strays[0]), known)}")
    del graph.output[:]
    graph.output.extend(described.get(name, onnx.ValueInfoProto(name=name)) for name in outputs)
    prune(result, keep_inputs=False)
    return result


def _value_infos(skeleton: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    """The main graph's tensors whose types ONNX can infer."""
    graph = skeleton.graph
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        graph = onnx.shape_inference.infer_shapes(skeleton, data_prop=True).graph
    stored = (onnx.helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in graph.initializer)
    return {value.name: value for value in (*stored, *graph.value_info, *skeleton.graph.input, *skeleton.graph.output)}


def prune(skeleton: onnx.ModelProto, keep_inputs: bool = True) -> None:
    """Drop the nodes, weights and functions that no output needs."""
    graph = skeleton.graph
    for inner in reversed(list(graphs_in(graph))[1:]):
        _drop_unread_nodes(inner)
    producers = {name: node for node in graph.node for name in node.output if name}
    needed = set[str]()
    pending = [value.name for value in graph.output]
    while pending:
        if (name := pending.pop()) and name not in needed:
            needed.add(name)
            pending += reads_of(producers[name]) if name in producers else ()
    weights = {tensor.name for tensor in graph.initializer}
    outputs = {value.name for value in graph.output}
    keep_only(graph.node, lambda node: not needed.isdisjoint(node.output))
    keep_only(graph.initializer, lambda tensor: tensor.name in needed)
    keep_only(graph.sparse_initializer, lambda sparse: sparse.values.name in needed)
    keep_only(graph.input, lambda value: value.name in needed or (keep_inputs and value.name not in weights))
    keep_only(graph.value_info, lambda value: value.name in needed and value.name not in outputs)

    functions = {(x.domain, x.name): x for x in skeleton.functions}
    bodies = list(graphs_in(graph))
    called: set[tuple[str, str]] = set()
    for body in bodies:
        for key in {(node.domain, node.op_type) for node in body.node} & functions.keys() - called:
            called.add(key)
            bodies += graphs_in(functions[key])
    keep_only(skeleton.functions, lambda function: (function.domain, function.name) in called)


def _drop_unread_nodes(subgraph: Any) -> None:
    """A subgraph's nodes come before their readers, as ONNX demands."""
    needed = {value.name for value in subgraph.output}
    for node in reversed(subgraph.node):
        if not needed.isdisjoint(filter(None, node.output)):
            needed.update(reads_of(node))
    keep_only(subgraph.node, lambda node: not needed.isdisjoint(node.output))


def reads_of(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and every name that its subgraphs use."""
    inside = list(subgraphs_of(node))
    returned = (value.name for graph in inside for value in graph.output if not isinstance(value, str))
    return [*node.input, *returned, *(name for graph in inside for inner in graph.node for name in inner.input)]


def keep_only(items: Any, wanted: Callable[[Any], bool]) -> None:
    for position in reversed(range(len(items))):
        if not wanted(items[position]):
            del items[position]
