"""Adds nodes and weights to a draft of a model."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from claret.geometry import Array
from claret.runtime.model import cutting
from claret.runtime.model.model import Model
from claret.runtime.model.payloads import graphs_in
from claret.runtime.model.structure import Op


class Editor:
    """It reaches the main graph and its subgraphs, but not into functions, which several calls may share."""

    def __init__(self, model: Model) -> None:
        self.model = model.draft()
        self.opset = model.opsets.get("", onnx.defs.onnx_opset_version())
        self._graphs: list[Any] = list(graphs_in(self.model.skeleton.graph))
        self._nodes = {id(node): node for graph in self._graphs for node in graph.node}  # which keeps the ids valid
        self._taken = {name for node in self._nodes.values() for name in (node.name, *node.input, *node.output)}
        self._taken |= {x.name for graph in self._graphs for x in (*graph.initializer, *graph.input)}
        self._added: dict[tuple[int, bool], list[onnx.NodeProto]] = {}
        self._pending: list[onnx.NodeProto] = []
        self.ops = [
            op
            for op in self.model.structure.main.walk()
            if id(op.proto) in self._nodes and op.op_type == _type_of(op.proto)
        ]

    def name(self, wanted: str) -> str:
        candidates = itertools.chain([wanted], (f"{wanted}_{n}" for n in itertools.count(2)))
        self._taken.add(name := next(name for name in candidates if name not in self._taken))
        return name

    def weight(self, wanted: str, values: Array | np.generic, exact: bool = False) -> str:
        skeleton = self.model.skeleton
        tensor = numpy_helper.from_array(np.asarray(values), wanted if exact else self.name(wanted))
        skeleton.graph.initializer.append(tensor)
        skeleton.ir_version = max(skeleton.ir_version, 4)  # before that, every initializer had to be an input too
        return tensor.name

    def node(self, op_type: str, inputs: Sequence[str], wanted: str, exact: bool = False, **attributes: Any) -> str:
        """The name of its output. The node waits for `put_before` or `put_after`."""
        output = wanted if exact else self.name(wanted)
        self._pending.append(
            helper.make_node(op_type, inputs, [output], self.name(f"{output}/{op_type}"), **attributes)
        )
        return output

    def replace(self, op: Op, op_type: str, inputs: Sequence[str], **attributes: Any) -> None:
        """The node keeps its name and its outputs."""
        node = helper.make_node(op_type, inputs, op.proto.output, op.proto.name, **attributes)
        node.metadata_props.extend(op.proto.metadata_props)
        op.proto.CopyFrom(node)

    def put_before(self, op: Op) -> None:
        self._put(op, after=False)

    def put_after(self, op: Op) -> None:
        self._put(op, after=True)

    def finish(self, prune: bool = True) -> Model:
        """With `prune`, without whatever nothing reads."""
        for graph in reversed(self._graphs):  # inner ones first, since moving a node copies its subgraphs
            nodes = [
                node
                for old in graph.node
                for node in (*self._added.get((id(old), False), ()), old, *self._added.get((id(old), True), ()))
            ]
            if len(nodes) != len(graph.node):
                copies = onnx.GraphProto(node=nodes)
                del graph.node[:]
                graph.node.extend(copies.node)
        if prune:
            cutting.prune(self.model.skeleton)
        return self.model.rebuilt()

    def _put(self, op: Op, after: bool) -> None:
        self._added.setdefault((id(op.proto), after), []).extend(self._pending)
        self._pending = []


def _type_of(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
