"""Writes expressions as an ONNX model. Large arrays become its payloads as they are, and never enter the protobuf."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import onnx
from onnx import helper

from claret.errors import InputError
from claret.geometry import Array
from claret.runtime.model import payloads
from claret.runtime.model.declarations import (
    Role,
    declare_cache,
    declare_module,
    declare_role,
    declare_source_storage,
    set_property,
)
from claret.runtime.model.model import Model
from claret.runtime.model.tensors import working_dtype
from claret.session.nn import functions
from claret.session.nn.expression import (
    INPUT,
    IR_NODE,
    LATER_OUTPUT,
    UNNAMED,
    WEIGHT,
    Expression,
    Scope,
    expressions_behind,
)
from claret.session.nn.schemas import OPSET, form_in, least_opset, make_node
from claret.session.nn.tensor import Tensor, expression_of
from claret.session.nn.weights import Weights
from claret.storage import Quantized


def write_model(
    inputs: Sequence[Tensor],
    outputs: Mapping[str, Tensor],
    seed: int,
    opset: int | None = None,
    weights: Weights | None = None,
    caches: Mapping[Tensor, str] | None = None,
) -> Model:
    """`opset` is by default the first that serves. `caches` has the output for each input that is one."""
    expressions = expressions_behind(map(expression_of, outputs.values()))
    ops = [x for x in expressions if x.op_type not in (INPUT, IR_NODE, LATER_OUTPUT, WEIGHT)]
    opset = opset or max((least_opset(x) for x in ops if x.op_type not in _SUBSTITUTES), default=OPSET)
    proto = onnx.ModelProto(producer_name="claret", opset_import=[helper.make_opsetid("", opset)])
    proto.ir_version = helper.find_min_ir_version_for(list(proto.opset_import))
    domains = sorted({x.op_type.rpartition(".")[0] for x in ops} - {""})
    proto.opset_import.extend(helper.make_opsetid(domain, 1) for domain in domains)
    writer = _Writer(proto.graph, opset, seed, weights)
    for x in inputs:
        value = writer.add_input(expression_of(x))
        if caches and x in caches:
            declare_cache(value, caches[x])
    writer.add_outputs({name: expression_of(x) for name, x in outputs.items()})
    return Model(proto, writer.payloads)


class _Writer:
    def __init__(self, graph: onnx.GraphProto, opset: int, seed: int, weights: Weights | None) -> None:
        self.payloads: dict[str, Array] = {}
        self._graph = graph
        self._opset = opset
        self._random = np.random.default_rng(seed)
        self._weights = weights
        self._names: dict[Expression, list[str]] = {}  # of their outputs
        self._paths: dict[Scope, str] = {}
        self._taken: set[str] = set()
        self._counts = Counter[str]()
        graph.name = "model"

    def add_input(self, x: Expression) -> onnx.ValueInfoProto:
        self._names[x] = [name := self._reserve(x.attributes["name"])]
        self._graph.input.append(_value_info(name, x))
        return cast(onnx.ValueInfoProto, self._graph.input[-1])

    def add_outputs(self, outputs: Mapping[str, Expression]) -> None:
        for name in outputs:
            self._reserve(name)
        self._write_all(list(outputs.values()))
        for name, x in outputs.items():
            self._graph.node.append(helper.make_node("Identity", self._names[x][:1], [name], self._fresh("output")))
            self._graph.output.append(_value_info(name, x))

    def _write_all(self, results: list[Expression]) -> None:
        for x in expressions_behind(results):
            if x not in self._names:
                self._names[x] = self._write(x)

    def _write(self, x: Expression) -> list[str]:
        if x.op_type == INPUT:
            raise InputError(f"the outputs need the input {x.attributes['name']!r}, which is not among the inputs")
        if x.trace:
            raise InputError("a tensor of a loss or an update cannot be part of a model")
        if x.op_type == WEIGHT:
            return [self._write_weight(x)]
        if x.op_type == "Constant":
            return [self._write_constant(x.attributes["value"])]
        if x.op_type == LATER_OUTPUT:
            return [self._names[cast(Expression, x.sources[0])][x.attributes["position"]]]
        if (substitute := _substitute(x, self._opset)) is not None:
            self._write_all([expression_of(substitute)])
            return self._names[expression_of(substitute)]
        constants, attributes = form_in(self._opset, x)
        inputs = [self._names[source][0] if source else "" for source in x.sources]
        inputs += ["" if value is None else self._write_constant(value) for value in constants]
        node = self._add_node(x.op_type, inputs, attributes, x.output_count)
        declare_module(node, path := self._path(x.scope))
        for key, value in (x.declarations or {}).items():
            set_property(node, key, str(value))
        if x.scope and x.scope.parent:
            node.name = f"/{path}/{node.name}"
        return list(node.output)

    def _add_node(
        self, op_type: str, inputs: list[str], attributes: Mapping[str, Any], output_count: int = 1
    ) -> onnx.NodeProto:
        outputs = [self._fresh(op_type.rpartition(".")[2].lower()) for _ in range(output_count)]
        self._taken.update(outputs)
        self._graph.node.append(make_node(op_type, inputs, outputs, attributes))
        node: onnx.NodeProto = self._graph.node[-1]
        node.name = outputs[0]
        return node

    def _write_constant(self, value: Array) -> str:
        node = self._add_node("Constant", [], {"value": onnx.TensorProto()})
        payloads.fill(node.attribute[0].t, np.array(value), self.payloads)
        if value.dtype.kind == "f":
            declare_role(node.attribute[0].t, Role.CONSTANT)
        return node.name

    def _write_weight(self, x: Expression) -> str:
        name = self._reserve(self._path(x.scope))
        values = self._weights.take(name, cast(tuple[int, ...], x.dims)) if self._weights else None
        if values is None:
            values = x.attributes["initialize"](self._random)
        tensor = self._graph.initializer.add(name=name, data_type=helper.np_dtype_to_tensor_dtype(x.dtype))
        if working_dtype(values.dtype) != x.dtype:
            values = np.asarray(values, x.dtype)
        elif payloads.raw_of(values).dtype != x.dtype:
            declare_source_storage(tensor, values.storage.name if isinstance(values, Quantized) else values.dtype.name)
        payloads.fill_narrow(tensor, values, self.payloads)
        declare_role(tensor, x.attributes["role"])
        return name

    def _path(self, scope: Scope | None) -> str:
        if scope is None:
            return ""
        if scope not in self._paths:
            name = scope.name or (scope.kind and self._fresh(scope.kind))
            self._paths[scope] = ".".join(filter(None, [self._path(scope.parent), name]))
        return self._paths[scope]

    def _fresh(self, stem: str) -> str:
        while True:
            self._counts[stem] += 1
            if self._taken.isdisjoint([name := f"{stem}{self._counts[stem]}", f"{name}.weight"]):
                return name

    def _reserve(self, name: str) -> str:
        if name in self._taken:
            raise InputError(f"the name {name!r} is used twice")
        self._taken.add(name)
        return name


def _value_info(name: str, x: Expression) -> onnx.ValueInfoProto:
    dims = [None if isinstance(extent, str) and UNNAMED in extent else extent for extent in x.dims]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), dims)


def _substitute(x: Expression, opset: int) -> Tensor | None:
    """The same result from other ops, where the opset lacks this one. A head is written for its backbone's opset."""
    since, function = _SUBSTITUTES.get(x.op_type, (0, None))
    if not function or opset >= since:
        return None
    return function(*(Tensor(source) for source in x.sources if source), **x.attributes)


def _layer_norm(x: Tensor, scale: Tensor, bias: Tensor | None = None, axis: int = -1, **settings: float) -> Tensor:
    axes = range(axis % x.ndim, x.ndim)
    y = _rms_norm(x - functions.mean(x, axes, keepdims=True), scale, axis, **settings)
    return y if bias is None else y + bias


def _rms_norm(x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    return x / functions.sqrt(functions.mean(x * x, range(axis % x.ndim, x.ndim), keepdims=True) + epsilon) * scale


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return functions.gelu(x)
    return x * 0.5 * (1 + functions.tanh((x + x * x * x * 0.044715) * np.sqrt(2 / np.pi)))


def _on_last_axis(function: Callable[..., Tensor]) -> Callable[..., Tensor | None]:
    """Before opset 13, a softmax took all axes from its own on."""

    def substitute(x: Tensor, axis: int = 1) -> Tensor | None:
        order = list(range(x.ndim))
        order[axis], order[-1] = order[-1], order[axis]
        return None if order == sorted(order) else functions.transpose(function(functions.transpose(x, order)), order)

    return substitute


_NEVER = 2**31
# The first opset that has an op, and what serves before it.
_SUBSTITUTES: dict[str, tuple[int, Callable[..., Tensor | None]]] = {
    "Equal": (11, lambda a, b: ~((a < b) | (a > b)) if a.dtype.kind == "f" else None),
    "Expm1": (_NEVER, lambda x: functions.exp(x) - 1),
    "Gelu": (20, _gelu),
    "GreaterOrEqual": (12, lambda a, b: ~(a < b)),
    "LayerNormalization": (17, _layer_norm),
    "LessOrEqual": (12, lambda a, b: ~(a > b)),
    "Log1p": (_NEVER, lambda x: functions.log(x + 1)),
    "LogSoftmax": (13, _on_last_axis(functions.log_softmax)),
    "RMSNormalization": (23, _rms_norm),
    "Softmax": (13, _on_last_axis(functions.softmax)),
}
