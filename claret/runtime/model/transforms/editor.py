"""The one way to change a model's graph."""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from claret.geometry import Array
from claret.runtime.model import cutting, declarations, payloads
from claret.runtime.model.cutting import keep_only
from claret.runtime.model.declarations import Role
from claret.runtime.model.model import Model, derive
from claret.runtime.model.names import FreshNames
from claret.runtime.model.structure import Op, Use, qualified_type
from claret.storage import Quantized


class Editor:
    """Edits a copy of a model, which shares its payloads. It reaches subgraphs, but not functions, which calls share.

    Attributes:
        model: The copy. Its analysis, like `ops`, `producers` and `uses`, describes the graph before any edit. Pass
            only its ops to the editor; each one's `proto` may be changed in place.
        ops: Those that can be edited, each after the ones that it reads.
        graph: The copy's main graph.
    """

    def __init__(self, model: Model) -> None:
        self._payloads: dict[str, Any] = {}
        self.model = derive(model, payloads.copy_proto(model.skeleton), ChainMap(self._payloads, model.payloads))  # type: ignore[arg-type]
        self.graph = self.model.skeleton.graph
        self.opset = model.opsets.get("", onnx.defs.onnx_opset_version())
        self.producers = self.model.structure.producers
        self.uses = self.model.structure.uses
        self._graphs: list[Any] = list(payloads.graphs_in(self.graph))
        self._nodes = {id(node): node for graph in self._graphs for node in graph.node}  # which keeps the ids valid
        ops = self.model.structure.main.walk()
        self.ops = [op for op in ops if id(op.proto) in self._nodes and op.op_type == qualified_type(op.proto)]
        self._names = FreshNames(x for node in self._nodes.values() for x in (node.name, *node.input, *node.output))
        self._names.taken.update(x.name for graph in self._graphs for x in (*graph.initializer, *graph.input))
        self._pending: list[onnx.NodeProto] = []
        # By the id of a node, or of the main graph for its two ends.
        self._before = defaultdict[int, list[onnx.NodeProto]](list)
        self._after = defaultdict[int, list[onnx.NodeProto]](list)
        self._removed: set[int] = set()

    def name(self, wanted: str) -> str:
        """A fresh name: `wanted`, or else that with "_2", "_3" and so on."""
        return self._names.take(wanted)

    def weight(self, wanted: str, values: Array | np.generic, exact: bool = False, role: Role | None = None) -> str:
        """Add an initializer, and return its name. A large array is kept without a copy, so it must not change."""
        tensor: onnx.TensorProto = self.graph.initializer.add(name=wanted if exact else self.name(wanted))
        payloads.fill(tensor, np.asarray(values), self._payloads)
        if role:
            declarations.declare_role(tensor, role)
        self._allow_unlisted_weights()
        return tensor.name

    def copy_weight(self, source: str, name: str) -> onnx.TensorProto:
        """Add an initializer that shares the payload and the declarations of another."""
        copy: onnx.TensorProto = self.graph.initializer.add()
        copy.CopyFrom(self.model.structure.stored[source].tensor)
        copy.name = name
        if self.model.skeleton.ir_version < 4:
            self.graph.input.append(helper.make_tensor_value_info(name, copy.data_type, list(copy.dims)))
        return copy

    def set_weight(self, name: str, values: Array | Callable[[], Array]) -> None:
        """Give a weight values of any type and shape. A function is called again at each use, to save memory."""
        tensor = self.model.structure.stored[name].tensor
        array = values() if callable(values) else values
        before = tensor.data_type, tensor.dims[:]
        made: dict[str, Array] = {}
        payloads.fill(tensor, array, made)
        self._payloads.update(payloads.as_deferred(tensor, made, values) if callable(values) else made)
        if before == (tensor.data_type, tensor.dims[:]):
            return
        for value in self.graph.value_info:  # which stays, for the exporter's note of where the weight came from
            if value.name == name:
                value.type.CopyFrom(helper.make_tensor_type_proto(tensor.data_type, array.shape))
        self.remove_inputs([name])
        self._allow_unlisted_weights()

    def set_storage(self, name: str, values: Array | Quantized) -> None:
        """Hold a weight as these values, of any storage type. To the graph, its type and shape stay the same."""
        payloads.fill_narrow(self.model.structure.stored[name].tensor, values, self._payloads)

    def remove_weights(self, names: Iterable[str]) -> None:
        """Remove initializers, whose names a new node may then take."""
        names = set(names)
        tensors = {id(self.model.structure.stored[name].tensor) for name in names}
        for graph in self._graphs:
            keep_only(graph.initializer, lambda tensor: id(tensor) not in tensors)
        self.remove_inputs(names)

    def add_input(self, value: onnx.ValueInfoProto) -> None:
        """Make a tensor the last input. A node that made it is removed."""
        if op := self.producers.get(value.name):
            self.remove(op)
        self.remove_inputs([value.name])
        keep_only(self.graph.value_info, lambda other: other.name != value.name)
        self.graph.input.append(value)

    def set_outputs(self, values: Iterable[onnx.ValueInfoProto]) -> None:
        del self.graph.output[:]
        self.graph.output.extend(values)

    def remove_inputs(self, names: Iterable[str]) -> None:
        names = set(names)
        keep_only(self.graph.input, lambda value: value.name not in names)

    def node(self, op_type: str, inputs: Sequence[str], wanted: str, exact: bool = False, **attributes: Any) -> str:
        """Make a node, and return the name of its output. The node waits for one of the `put_` methods."""
        output = wanted if exact else self.name(wanted)
        self.add(helper.make_node(op_type, inputs, [output], self.name(f"{output}/{op_type}"), **attributes))
        return output

    def add(self, *nodes: onnx.NodeProto) -> None:
        """Take whole nodes, which wait like those of `node`."""
        self._pending += nodes

    def include(self, other: Model) -> None:
        """Take another model's weights, functions and nodes, which wait like those of `node`. Names must not clash."""
        self.add(*onnx.GraphProto(node=other.skeleton.graph.node).node)
        self.graph.initializer.extend(other.skeleton.graph.initializer)
        functions = self.model.skeleton.functions
        functions.extend([function for function in other.skeleton.functions if function not in functions])
        self._payloads.update(other.payloads)
        self._allow_unlisted_weights()
        for domain, version in other.opsets.items():
            self.import_opset(domain, version)

    def put_before(self, op: Op) -> None:
        self._put(self._before[id(op.proto)])

    def put_after(self, op: Op) -> None:
        self._put(self._after[id(op.proto)])

    def put_first(self) -> None:
        self._put(self._before[id(self.graph)])

    def put_last(self) -> None:
        self._put(self._after[id(self.graph)])

    def replace(self, op: Op, op_type: str, inputs: Sequence[str], **attributes: Any) -> None:
        """Make the op another. Its node keeps its name, its outputs and its declarations."""
        node = helper.make_node(op_type, inputs, op.proto.output, op.proto.name, **attributes)
        node.metadata_props.extend(op.proto.metadata_props)
        op.proto.CopyFrom(node)

    def remove(self, op: Op) -> None:
        self._removed.add(id(op.proto))

    def redirect(self, uses: Iterable[Use], name: str) -> None:
        """Let these uses read the tensor `name`."""
        for op, position in uses:
            op.proto.input[position] = name

    def rename(self, names: Mapping[str, str]) -> None:
        """Rename tensors wherever they are made, read or described."""
        added = [*self._pending, *(x for nodes in (*self._before.values(), *self._after.values()) for x in nodes)]
        graphs = [*self._graphs, *(graph for node in added for graph in payloads.subgraphs_of(node))]
        for node in (*added, *(node for graph in graphs for node in graph.node)):
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        for graph in graphs:
            for item in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
                item.name = names.get(item.name, item.name)
        caches = declarations.declared_caches(self.graph.input)
        for value in self.graph.input:
            if caches.get(value.name) in names:
                declarations.declare_cache(value, names[caches[value.name]])

    def import_opset(self, domain: str, version: int) -> None:
        """Import a domain, unless the model has it."""
        if domain not in self.model.opsets:
            self.model.opsets[domain] = version
            self.model.skeleton.opset_import.add(domain=domain, version=version)

    def set_metadata(self, key: str, value: str | None) -> None:
        """Set one of the model's metadata properties, or remove it with None."""
        declarations.set_property(self.model.skeleton, key, value)

    def finish(self, prune: bool = True, keep_inputs: bool = True) -> Model:
        """The edited model; with `prune`, without whatever nothing reads. The editor is then spent."""
        for graph in reversed(self._graphs):  # inner ones first, since moving a node copies its subgraphs
            nodes = self._surround(graph, [new for old in graph.node for new in self._surround(old, [old])])
            if list(map(id, nodes)) != list(map(id, graph.node)):
                copies = onnx.GraphProto(node=nodes)
                del graph.node[:]
                graph.node.extend(copies.node)
        if prune:
            cutting.prune(self.model.skeleton, keep_inputs)
        skeleton = payloads.split(self.model.skeleton, self._payloads)
        return derive(self.model, skeleton, payloads.used_by(skeleton, self.model.payloads))

    def _surround(self, item: object, nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
        kept = [] if id(item) in self._removed else nodes
        return [*self._before.get(id(item), ()), *kept, *self._after.get(id(item), ())]

    def _put(self, place: list[onnx.NodeProto]) -> None:
        place += self._pending
        self._pending = []

    def _allow_unlisted_weights(self) -> None:
        """Before IR version 4, every initializer had to be an input too."""
        self.model.skeleton.ir_version = max(self.model.skeleton.ir_version, 4)
