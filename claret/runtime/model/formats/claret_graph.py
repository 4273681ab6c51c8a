"""Between an ONNX skeleton and the tables of claret.fbs."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx
from google.protobuf.message import Message

from claret.runtime.model import payloads
from claret.runtime.model.formats.flatbuffer import Record

Fields = dict[str, Any]


def _rest(message: Any, *taken: str) -> bytes | None:
    others = type(message)(**{field.name: value for field, value in message.ListFields() if field.name not in taken})
    return others.SerializeToString() or None


def _nonempty_fields(message: Any, *names: str) -> list[str]:
    """An empty string stays in `rest`, which tells it from an absent one."""
    return [name for name in names if getattr(message, name)]


def _optional(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


class Encoder:
    def __init__(self) -> None:
        self.blobs: dict[str, int] = {}  # by payload key

    def blob(self, key: str) -> int:
        return self.blobs.setdefault(key, len(self.blobs))

    def model(self, proto: onnx.ModelProto) -> Fields:
        return {
            "ir_version": proto.ir_version,
            "opsets": [{"domain": _optional(x, "domain"), "version": x.version} for x in proto.opset_import],
            "graph": self._graph(proto.graph),
            "functions": [{"nodes": self._nodes(x.node), "rest": _rest(x, "node")} for x in proto.functions],
            "rest": _rest(proto, "ir_version", "opset_import", "graph", "functions"),
        }

    def tensor(self, tensor: onnx.TensorProto) -> Fields:
        key = payloads.key_of(tensor)
        location = ["external_data", "data_location"] if key else []
        return {
            "name": tensor.name,
            "element_type": tensor.data_type,
            "shape": tensor.dims,
            "blob": self.blob(key) if key else None,
            "rest": _rest(tensor, "data_type", "dims", *_nonempty_fields(tensor, "name"), *location),
        }

    def _graph(self, graph: onnx.GraphProto) -> Fields:
        return {
            "name": graph.name,
            "inputs": list(map(self._value, graph.input)),
            "outputs": list(map(self._value, graph.output)),
            "initializers": list(map(self.tensor, graph.initializer)),
            "nodes": self._nodes(graph.node),
            "rest": _rest(graph, "input", "output", "initializer", "node", *_nonempty_fields(graph, "name")),
        }

    def _value(self, value: onnx.ValueInfoProto) -> Fields:
        tensor = value.type.tensor_type
        if not tensor.elem_type or value.type.denotation or any(dim.denotation for dim in tensor.shape.dim):
            return {"name": value.name, "rest": _rest(value, "name")}
        shape = [{"extent": _optional(x, "dim_value"), "name": _optional(x, "dim_param")} for x in tensor.shape.dim]
        return {
            "name": value.name,
            "element_type": tensor.elem_type,
            "shape": shape if tensor.HasField("shape") else None,
            "rest": _rest(value, "name", "type"),
        }

    def _attribute(self, item: onnx.AttributeProto) -> Fields:
        return {
            "name": item.name,
            "kind": item.type,
            "integer": _optional(item, "i"),
            "integers": item.ints or None,
            "tensor": self.tensor(item.t) if item.HasField("t") else None,
            "graph": self._graph(item.g) if item.HasField("g") else None,
            "rest": _rest(item, "name", "type", "i", "ints", "t", "g"),
        }

    def _nodes(self, nodes: Sequence[onnx.NodeProto]) -> Fields:
        texts: dict[str, int] = {}
        attributes: dict[bytes, int] = {}

        def number(values: Iterable[Any], numbering: dict[Any, int] = texts) -> list[int]:
            return [numbering.setdefault(value, len(numbering)) for value in values]

        taken = ("op_type", "input", "output", "attribute")
        rests = [_rest(node, *taken, *_nonempty_fields(node, "name", "domain")) or b"" for node in nodes]
        return {
            "op_types": number(node.op_type for node in nodes),
            "domains": number(node.domain for node in nodes),
            "names": number(node.name for node in nodes),
            "input_counts": [len(node.input) for node in nodes],
            "inputs": number(name for node in nodes for name in node.input),
            "output_counts": [len(node.output) for node in nodes],
            "outputs": number(name for node in nodes for name in node.output),
            "attribute_counts": [len(node.attribute) for node in nodes],
            "attributes": number((item.SerializeToString() for node in nodes for item in node.attribute), attributes),
            "distinct_attributes": [self._attribute(onnx.AttributeProto.FromString(item)) for item in attributes],
            "rest_sizes": list(map(len, rests)),
            "rests": b"".join(rests),
            "texts": json.dumps(list(texts)).encode(),
        }


def _restore(message: Message, table: Record, name: str | None = None) -> None:
    message.MergeFromString(table.rest)
    if name:
        message.name = name


def _runs(values: Iterable[Any], counts: list[int]) -> Iterator[list[Any]]:
    flat = iter(values)
    return (list(itertools.islice(flat, count)) for count in counts)


class Decoder:
    def __init__(self, keys: list[str]) -> None:
        self._keys = keys  # of the blobs

    def model(self, table: Record) -> onnx.ModelProto:
        _restore(proto := onnx.ModelProto(ir_version=table.ir_version), table)
        for opset in table.opsets:
            proto.opset_import.add(domain=opset.domain, version=opset.version)
        self._graph(proto.graph, table.graph)
        for function in table.functions:
            _restore(added := proto.functions.add(), function)
            self._nodes(added.node, function.nodes)
        return proto

    def tensor(self, tensor: onnx.TensorProto, table: Record) -> onnx.TensorProto:
        _restore(tensor, table, table.name)
        tensor.data_type = table.element_type
        tensor.dims.extend(table.shape)
        if (blob := table.blob) >= 0:
            payloads.mark(tensor, self._keys[blob])
        return tensor

    def _graph(self, graph: onnx.GraphProto, table: Record) -> None:
        _restore(graph, table, table.name)
        for value in table.inputs:
            self._value(graph.input.add(), value)
        for value in table.outputs:
            self._value(graph.output.add(), value)
        for tensor in table.initializers:
            self.tensor(graph.initializer.add(), tensor)
        self._nodes(graph.node, table.nodes)

    def _value(self, value: onnx.ValueInfoProto, table: Record) -> None:
        _restore(value, table, table.name)
        if element_type := table.element_type:
            value.type.tensor_type.elem_type = element_type
            if table.has("shape"):
                value.type.tensor_type.shape.SetInParent()
            for dimension in table.shape:
                value.type.tensor_type.shape.dim.add(dim_value=dimension.extent, dim_param=dimension.name)

    def _attribute(self, table: Record) -> onnx.AttributeProto:
        item = onnx.AttributeProto(type=table.kind or None, i=table.integer, ints=table.integers)
        _restore(item, table, table.name)
        if tensor := table.tensor:
            self.tensor(item.t, tensor)
        if graph := table.graph:
            self._graph(item.g, graph)
        return item

    def _nodes(self, nodes: Any, table: Record) -> None:
        text = json.loads(table.texts).__getitem__
        attribute = list(map(self._attribute, table.distinct_attributes)).__getitem__
        rests = table.rests
        for op_type, domain, name, inputs, outputs, own, (start, end) in zip(
            map(text, table.op_types),
            map(text, table.domains),
            map(text, table.names),
            _runs(map(text, table.inputs), table.input_counts),
            _runs(map(text, table.outputs), table.output_counts),
            _runs(map(attribute, table.attributes), table.attribute_counts),
            itertools.pairwise(itertools.accumulate(table.rest_sizes, initial=0)),
            strict=True,
        ):
            node = nodes.add(
                op_type=op_type, domain=domain or None, name=name or None, input=inputs, output=outputs, attribute=own
            )
            if end > start:
                node.MergeFromString(rests[start:end])
