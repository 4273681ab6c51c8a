"""Callbacks before and after a model's nodes."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from claret.errors import InputError, suggest
from claret.geometry import BOOL, Array
from claret.runtime.ir import Node
from claret.runtime.ir.host import user_call
from claret.runtime.lowering.context import Context, Watcher, run_count
from claret.runtime.lowering.values import Value
from claret.runtime.model.model import Model
from claret.runtime.model.structure import Op


@dataclass(frozen=True)
class NodeEvent:
    """What a function of `Session.add_node_callback` gets.

    The arrays are read-only, and valid during the call. One that is left out, or is no tensor, is None.
    """

    node: str
    op: str
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    inputs: list[Array | None]
    outputs: list[Array | None]  # empty before the node has run


NodeCallback = Callable[[NodeEvent], object]


class Handle:
    """Undoes a registration, by `remove()` or at the end of a `with` block."""

    def __init__(self, undo: Callable[[], object]) -> None:
        self._undo: Callable[[], object] | None = undo

    def remove(self) -> None:
        """Undo it now. A second call is harmless."""
        undo = self._undo
        self._undo = None
        if undo:
            undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


@dataclass(frozen=True, eq=False)
class Observer(Watcher):
    call_before: NodeCallback | None
    call_after: NodeCallback | None
    nodes: frozenset[str] | None = None  # names and op types
    with_inputs: bool = True

    def before(self, context: Context, inputs: list[Value]) -> list[Value]:
        self._call(self.call_before, context, inputs, [])
        return inputs

    def after(self, context: Context, inputs: list[Value], outputs: list[Value]) -> list[Value]:
        self._call(self.call_after, context, inputs if self.with_inputs else [], outputs[: len(context.node.outputs)])
        return outputs

    def _call(self, callback: NodeCallback | None, context: Context, inputs: list[Value], outputs: list[Value]) -> None:
        op = context.node
        if callback and (self.nodes is None or op.name in self.nodes or op.op_type in self.nodes):
            values = [*inputs, *outputs]
            tell = functools.partial(_tell, callback, op, [isinstance(x, Node) for x in values], len(inputs))
            context.effects.append(
                user_call(tell, [run_count(), *(x for x in values if isinstance(x, Node))], (), BOOL)
            )


def chosen_nodes(names: Collection[str] | None, model: Model) -> frozenset[str] | None:
    if names is None:
        return None
    wanted = [names] if isinstance(names, str) else list(names)
    known = dict.fromkeys(name for op in model.structure.ops for name in (op.name, op.op_type))
    if strays := [name for name in wanted if name not in known]:
        raise InputError(f"the model has no node or op type {strays[0]!r}; {suggest(str(strays[0]), known)}")
    return frozenset(wanted)


def _tell(callback: NodeCallback, op: Op, present: Sequence[bool], count: int, _: Array, *arrays: Array) -> Array:
    views = (
        np.lib.stride_tricks.as_strided(x, writeable=False) if x.dtype.isbuiltin == 1 and not x.dtype.hasobject else x
        for x in arrays
    )
    values = [next(views) if is_tensor else None for is_tensor in present]
    callback(NodeEvent(op.name, op.op_type, op.inputs, op.outputs, values[:count], values[count:]))
    return np.zeros((), BOOL)
