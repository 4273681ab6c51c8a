"""A model's graphs as plain Python, in one namespace, with its local functions inlined and its nodes in order."""

import functools
import itertools
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
from onnx import AttributeProto, helper

from claret import limits
from claret.errors import ModelError
from claret.geometry import Array
from claret.runtime.model.names import FreshNames
from claret.runtime.model.payloads import Payloads, values_of
from claret.runtime.model.tensors import to_array


@dataclass(frozen=True, eq=False)
class Op:
    """One node. Its tensors' names are unique in the whole model; "" is one that is left out."""

    op_type: str  # with its domain in front, unless that is the default one
    name: str
    opset: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    proto: onnx.NodeProto
    settings: Mapping[str, AttributeProto] = field(default_factory=dict)  # every attribute but the subgraphs
    bodies: Mapping[str, "Body"] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.op_type} node {self.name!r}"

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        return {name: _decode(attribute) for name, attribute in self.settings.items()}

    @property
    def reads(self) -> list[str]:
        """The node's inputs, and what its subgraphs take from around them."""
        return [*filter(None, self.inputs), *(name for body in self.bodies.values() for name in body.captures)]

    def standalone(self) -> onnx.NodeProto:
        """The node as it would be written outside any function, with its tensors named by position."""
        inputs, outputs = (
            [f"{prefix}{at}" if name else "" for at, name in enumerate(names)]
            for prefix, names in (("in", self.inputs), ("out", self.outputs))
        )
        node = helper.make_node(self.proto.op_type, inputs, outputs, domain=_domain(self.proto.domain))
        for name, attribute in self.settings.items():
            node.attribute.append(attribute)
            node.attribute[-1].name = name
        return node


Use = tuple[Op, int]  # a node, and the position of one of its inputs


class Uses(dict[str, list[Use]]):
    """The uses of each tensor that has any. Another gives an empty list."""

    def __missing__(self, name: str) -> list[Use]:
        return []


@dataclass(frozen=True, eq=False)
class Body:
    """The main graph or a subgraph."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    ops: tuple[Op, ...]  # those that the outputs need, each after the ones that it reads
    captures: tuple[str, ...]  # stored tensors, and the tensors of the graphs around it
    output_types: tuple[onnx.TypeProto, ...] = ()

    def walk(self) -> Iterable[Op]:
        """The graph's ops and those of its subgraphs."""
        for op in self.ops:
            yield op
            for body in op.bodies.values():
                yield from body.walk()


@dataclass(frozen=True, eq=False)
class Stored:
    """An initializer, or the value of a Constant node."""

    tensor: onnx.TensorProto
    is_initializer: bool
    payloads: Payloads

    @functools.cached_property
    def array(self) -> Array:
        return values_of(self.tensor, self.payloads)


@dataclass(frozen=True)
class _Scope:
    names: ChainMap[str, str]  # from the file's names to the unique ones
    opsets: Mapping[str, int]
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)  # of the function call that it is in
    function: str = ""  # a prefix for the names of stored tensors, which all calls share
    call: str = ""  # a prefix for every other name
    depth: int = 0

    def inner(self, **changes: Any) -> "_Scope":
        if self.depth >= limits.max_nesting:
            raise ModelError(
                limits.exceeded("max_nesting", "subgraphs or functions nest too deeply, or one calls itself")
            )
        return replace(self, **{"names": self.names.new_child(), "depth": self.depth + 1, **changes})

    def resolve(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(self.names.get(name, name) for name in names)


class Structure:
    """The main graph keeps its names. Elsewhere a name that is taken gets "#2", "#3" and so on."""

    def __init__(
        self,
        graph: onnx.GraphProto,
        opsets: Mapping[str, int],
        functions: Iterable[onnx.FunctionProto] = (),
        payloads: Payloads | None = None,
    ) -> None:
        self._payloads = {} if payloads is None else payloads
        self.stored: dict[str, Stored] = {}
        self.ops: list[Op] = []  # of all graphs, needed or not
        self._functions = {(_domain(item.domain), item.name, item.overload): item for item in functions}
        self._names = FreshNames(separator="#")
        self._count: int = 0
        self._stored_names: dict[int, str] = {}  # by the identity of a tensor, which `stored` keeps alive
        self.main = self._body(graph, _Scope(ChainMap(), opsets))

    @property
    def names(self) -> set[str]:
        """The names of all tensors."""
        return self._names.taken

    @functools.cached_property
    def producers(self) -> dict[str, Op]:
        return {name: op for op in self.ops for name in op.outputs if name}

    @functools.cached_property
    def uses(self) -> Uses:
        uses = Uses()
        for op in self.ops:
            for position, name in enumerate(op.inputs):
                uses.setdefault(name, []).append((op, position))
        return uses

    def _body(self, graph: onnx.GraphProto, scope: _Scope) -> Body:
        for tensor in graph.initializer:
            self._store(tensor.name, tensor, True, scope)
        nodes = [
            *(helper.make_node("Constant", [], [x.values.name], sparse_value=x) for x in graph.sparse_initializer),
            *graph.node,
        ]
        held = {*scope.names.maps[0], *(sparse.values.name for sparse in graph.sparse_initializer)}
        inputs = tuple(self._declare(value.name, scope) for value in graph.input if value.name not in held)
        ops = self._ops(nodes, scope)
        outputs = scope.resolve(value.name for value in graph.output)
        needed = _needed_ops(ops, outputs)
        local = {*inputs, *(name for op in needed for name in op.outputs)}
        read = dict.fromkeys(itertools.chain(*(op.reads for op in needed), outputs))
        captures = tuple(name for name in read if name not in local)
        return Body(inputs, outputs, needed, captures, tuple(value.type for value in graph.output))

    def _ops(self, nodes: Sequence[onnx.NodeProto], scope: _Scope) -> list[Op]:
        pending = []
        self._count += len(nodes)
        if self._count > limits.max_nodes:
            raise ModelError(limits.exceeded("max_nodes", f"the model has at least {self._count:,} nodes"))
        for node in nodes:  # names first, since a file may list a node before the ones that it reads
            attributes = _attributes(node, scope)
            if twice := [name for name in node.output if name and name in scope.names.maps[0]]:
                raise ModelError(f"the model makes the tensor {twice[0]!r} twice")
            if node.op_type == "Constant" and "value" in attributes and node.output:
                self._store(node.output[0], attributes["value"].t, False, scope)
            else:
                pending.append((node, attributes, tuple(name and self._declare(name, scope) for name in node.output)))

        ops = []
        for node, attributes, outputs in pending:
            name = scope.call + (node.name or next(filter(None, node.output), ""))
            domain = _domain(node.domain)
            opset = scope.opsets.get(domain, 1 if domain else onnx.defs.onnx_opset_version())
            op = Op(qualified_type(node), name, opset, scope.resolve(node.input), outputs, node, attributes)
            if function := self._functions.get((domain, node.op_type, node.overload)):
                ops += self._inline(op, function, scope)
                continue
            graphs = {key: attributes.pop(key).g for key in list(attributes) if attributes[key].HasField("g")}
            ops.append(replace(op, bodies={key: self._body(graph, scope.inner()) for key, graph in graphs.items()}))
            self.ops.append(ops[-1])
        return ops

    def _inline(self, call: Op, function: onnx.FunctionProto, outer: _Scope) -> list[Op]:
        scope = outer.inner(
            names=ChainMap(
                {}, dict(zip(function.input, itertools.chain(call.inputs, itertools.repeat("")), strict=False))
            ),
            opsets={**outer.opsets, **opsets_of(function.opset_import)},
            arguments={**{default.name: default for default in function.attribute_proto}, **call.settings},
            function=f"{function.name}/",
            call=f"{call.name}/",
        )
        ops = self._ops(function.node, scope)
        returns = [
            replace(call, op_type="Identity", inputs=(inside,), outputs=(outside,), settings={})
            for inside, outside in zip(scope.resolve(function.output), call.outputs, strict=False)
            if outside
        ]
        self.ops += returns
        return ops + returns

    def _store(self, name: str, tensor: onnx.TensorProto, is_initializer: bool, scope: _Scope) -> None:
        if id(tensor) not in self._stored_names:
            unique = scope.names.maps[0].get(name) or self._names.take(scope.function + name)
            self._stored_names.pop(id(self.stored[unique].tensor) if unique in self.stored else 0, None)
            self._stored_names[id(tensor)] = unique
            self.stored[unique] = Stored(tensor, is_initializer, self._payloads)
        scope.names[name] = self._stored_names[id(tensor)]

    def _declare(self, name: str, scope: _Scope) -> str:
        scope.names[name] = self._names.take(scope.call + name)
        return scope.names[name]


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """Where a domain is imported twice the last one counts, as in onnxruntime."""
    return {_domain(entry.domain): entry.version for entry in imports}


def qualified_type(node: onnx.NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if _domain(node.domain) else node.op_type


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _attributes(node: onnx.NodeProto, scope: _Scope) -> dict[str, AttributeProto]:
    """In a function, an attribute may refer to one of the call's, and is absent if the call has none."""
    found = {
        item.name: scope.arguments.get(item.ref_attr_name) if item.ref_attr_name else item for item in node.attribute
    }
    return {name: attribute for name, attribute in found.items() if attribute is not None}


def _decode(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRING:
        return value.decode()
    if attribute.type == AttributeProto.STRINGS:
        return [item.decode() for item in value]
    return to_array(value) if attribute.type == AttributeProto.TENSOR else value


def _needed_ops(ops: list[Op], outputs: Iterable[str]) -> tuple[Op, ...]:
    """The ops that the outputs need, in the file's order wherever that is a valid one."""
    producers = {name: op for op in ops for name in op.outputs if name}
    sources: dict[Op, list[Op]] = {}
    pending = [producers[name] for name in outputs if name in producers]
    while pending:
        if (op := pending.pop()) not in sources:
            sources[op] = [producers[name] for name in op.reads if name in producers]
            pending += sources[op]

    done: dict[Op, None] = {}
    entered: set[Op] = set()
    pending = [op for op in reversed(ops) if op in sources]
    while pending:
        op = pending[-1]
        if not (waiting := [source for source in sources[op] if source not in done]):
            done[pending.pop()] = None
        elif op in entered:
            raise ModelError(f"the model's graph has a cycle through {op}")
        else:
            entered.add(op)
            pending += waiting
    return tuple(done)
