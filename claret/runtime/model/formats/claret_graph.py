"""Between an ONNX skeleton and the tables of claret.fbs."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message

from claret.runtime.model import payloads
from claret.runtime.model.formats import claret_generated

schema: Any = claret_generated


def _rest(message: Any, *taken: str) -> Any:
    others = type(message)(**{field.name: value for field, value in message.ListFields() if field.name not in taken})
    return np.frombuffer(data, np.uint8) if (data := others.SerializeToString()) else None


def table_of(kind: str, /, **fields: Any) -> Any:
    table = getattr(schema, f"{kind}T")()
    vars(table).update(fields)
    return table


def _nonempty_fields(message: Any, *names: str) -> list[str]:
    """An empty string stays in `rest`, which tells it from an absent one."""
    return [name for name in names if getattr(message, name)]


class Encoder:
    def __init__(self) -> None:
        self.blobs: dict[str, int] = {}  # by payload key

    def blob(self, key: str) -> int:
        return self.blobs.setdefault(key, len(self.blobs))

    def model(self, proto: onnx.ModelProto) -> Any:
        return table_of(
            "Model",
            irVersion=proto.ir_version,
            opsets=[
                table_of("Opset", domain=x.domain if x.HasField("domain") else None, version=x.version)
                for x in proto.opset_import
            ],
            graph=self._graph(proto.graph),
            functions=[table_of("Function", nodes=self._nodes(x.node), rest=_rest(x, "node")) for x in proto.functions],
            rest=_rest(proto, "ir_version", "opset_import", "graph", "functions"),
        )

    def tensor(self, tensor: onnx.TensorProto) -> Any:
        key = payloads.key_of(tensor)
        rest = _rest(
            tensor,
            "data_type",
            "dims",
            *_nonempty_fields(tensor, "name"),
            *("external_data", "data_location") * bool(key),
        )
        fields = {"name": tensor.name, "elementType": tensor.data_type, "shape": list(tensor.dims)}
        return table_of("Tensor", **fields, blob=self.blob(key) if key else -1, rest=rest)

    def _graph(self, graph: onnx.GraphProto) -> Any:
        return table_of(
            "Graph",
            name=graph.name,
            inputs=list(map(self._value, graph.input)),
            outputs=list(map(self._value, graph.output)),
            initializers=list(map(self.tensor, graph.initializer)),
            nodes=self._nodes(graph.node),
            rest=_rest(graph, "input", "output", "initializer", "node", *_nonempty_fields(graph, "name")),
        )

    def _value(self, value: onnx.ValueInfoProto) -> Any:
        tensor = value.type.tensor_type
        if not tensor.elem_type or value.type.denotation or any(dim.denotation for dim in tensor.shape.dim):
            return table_of("Value", name=value.name, rest=_rest(value, "name"))
        shape = [
            table_of(
                "Dimension",
                extent=x.dim_value if x.HasField("dim_value") else None,
                name=x.dim_param if x.HasField("dim_param") else None,
            )
            for x in tensor.shape.dim
        ]
        fields = {"elementType": tensor.elem_type, "shape": shape if tensor.HasField("shape") else None}
        return table_of("Value", name=value.name, **fields, rest=_rest(value, "name", "type"))

    def _attribute(self, item: onnx.AttributeProto) -> Any:
        return table_of(
            "Attribute",
            name=item.name,
            kind=item.type,
            integer=item.i if item.HasField("i") else None,
            integers=list(item.ints) or None,
            tensor=self.tensor(item.t) if item.HasField("t") else None,
            graph=self._graph(item.g) if item.HasField("g") else None,
            rest=_rest(item, "name", "type", "i", "ints", "t", "g"),
        )

    def _nodes(self, nodes: Sequence[onnx.NodeProto]) -> Any:
        texts: dict[str, int] = {}
        attributes: dict[bytes, int] = {}

        def column(values: Iterable[Any], numbering: dict[Any, int] | None = None) -> Any:
            numbers = values if numbering is None else (numbering.setdefault(x, len(numbering)) for x in values)
            return np.fromiter(numbers, np.uint32)

        taken = ("op_type", "input", "output", "attribute")
        rests = [
            b"" if (x := _rest(node, *taken, *_nonempty_fields(node, "name", "domain"))) is None else x.tobytes()
            for node in nodes
        ]
        return table_of(
            "Nodes",
            opTypes=column((node.op_type for node in nodes), texts),
            domains=column((node.domain for node in nodes), texts),
            names=column((node.name for node in nodes), texts),
            inputCounts=column(len(node.input) for node in nodes),
            inputs=column((name for node in nodes for name in node.input), texts),
            outputCounts=column(len(node.output) for node in nodes),
            outputs=column((name for node in nodes for name in node.output), texts),
            attributeCounts=column(len(node.attribute) for node in nodes),
            attributes=column((item.SerializeToString() for node in nodes for item in node.attribute), attributes),
            distinctAttributes=[self._attribute(onnx.AttributeProto.FromString(item)) for item in attributes],
            restSizes=column(map(len, rests)),
            rests=np.frombuffer(b"".join(rests), np.uint8),
            texts=np.frombuffer(json.dumps(list(texts)).encode(), np.uint8),
        )


def each(table: Any, field: str) -> Iterator[Any]:
    return map(getattr(table, field), range(getattr(table, f"{field}Length")()))


def _array(table: Any, field: str) -> Any:
    """The generated code gives 0 for an absent vector."""
    vector = getattr(table, f"{field}AsNumpy")()
    return np.zeros(0, np.uint8) if isinstance(vector, int) else vector


def _restore(message: Message, table: Any, name: bytes | None = None) -> None:
    message.MergeFromString(_array(table, "Rest").tobytes())
    if name:
        message.name = name.decode()


def _runs(values: Iterable[Any], counts: Any) -> Iterator[list[Any]]:
    flat = iter(values)
    return (list(itertools.islice(flat, count)) for count in counts.tolist())


class Decoder:
    def __init__(self, keys: list[str]) -> None:
        self._keys = keys  # of the blobs

    def model(self, table: Any) -> onnx.ModelProto:
        _restore(proto := onnx.ModelProto(ir_version=table.IrVersion()), table)
        for opset in each(table, "Opsets"):
            proto.opset_import.add(domain=opset.Domain(), version=opset.Version())
        self._graph(proto.graph, table.Graph())
        for function in each(table, "Functions"):
            _restore(added := proto.functions.add(), function)
            self._nodes(added.node, function.Nodes())
        return proto

    def tensor(self, tensor: onnx.TensorProto, table: Any) -> onnx.TensorProto:
        _restore(tensor, table, table.Name())
        tensor.data_type = table.ElementType()
        tensor.dims.extend(_array(table, "Shape").tolist())
        if (blob := table.Blob()) >= 0:
            payloads.mark(tensor, self._keys[blob])
        return tensor

    def _graph(self, graph: onnx.GraphProto, table: Any) -> None:
        _restore(graph, table, table.Name())
        for field, values in ("Inputs", graph.input), ("Outputs", graph.output):
            for value in each(table, field):
                self._value(values.add(), value)
        for tensor in each(table, "Initializers"):
            self.tensor(graph.initializer.add(), tensor)
        self._nodes(graph.node, table.Nodes())

    def _value(self, value: onnx.ValueInfoProto, table: Any) -> None:
        _restore(value, table, table.Name())
        if element_type := table.ElementType():
            value.type.tensor_type.elem_type = element_type
            if not table.ShapeIsNone():
                value.type.tensor_type.shape.SetInParent()
            for dimension in each(table, "Shape"):
                value.type.tensor_type.shape.dim.add(dim_value=dimension.Extent(), dim_param=dimension.Name())

    def _attribute(self, table: Any) -> onnx.AttributeProto:
        item = onnx.AttributeProto(
            type=table.Kind() or None, i=table.Integer(), ints=_array(table, "Integers").tolist()
        )
        _restore(item, table, table.Name())
        if tensor := table.Tensor():
            self.tensor(item.t, tensor)
        if graph := table.Graph():
            self._graph(item.g, graph)
        return item

    def _nodes(self, nodes: Any, table: Any) -> None:
        texts = json.loads(_array(table, "Texts").tobytes())
        attributes = list(map(self._attribute, each(table, "DistinctAttributes")))

        def column(field: str, meanings: list[Any] = texts) -> Iterator[Any]:
            return map(meanings.__getitem__, _array(table, field).tolist())

        rests = _array(table, "Rests").tobytes()
        ends = np.cumsum(_array(table, "RestSizes")).tolist()
        for op_type, domain, name, inputs, outputs, own, (start, end) in zip(
            column("OpTypes"),
            column("Domains"),
            column("Names"),
            _runs(column("Inputs"), _array(table, "InputCounts")),
            _runs(column("Outputs"), _array(table, "OutputCounts")),
            _runs(column("Attributes", attributes), _array(table, "AttributeCounts")),
            itertools.pairwise([0, *ends]),
            strict=True,
        ):
            node = nodes.add(
                op_type=op_type, domain=domain or None, name=name or None, input=inputs, output=outputs, attribute=own
            )
            if end > start:
                node.MergeFromString(rests[start:end])
