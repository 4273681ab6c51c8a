"""Backward hooks: the user's functions, called on gradients in the middle of a step."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from claret.errors import InputError
from claret.geometry import Array
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.ir.elementwise import tap
from claret.runtime.ir.host import user_call
from claret.runtime.lowering.context import Context, Watcher, run_count
from claret.runtime.lowering.values import Value
from claret.session.core.arrays import as_array
from claret.session.core.observing import Handle

Hook = Callable[[Array], ArrayLike | None]


class Hooks:
    def __init__(self) -> None:
        self._by_name: dict[str, dict[object, Hook]] = {}

    @property
    def names(self) -> frozenset[str]:
        return frozenset(name for name, hooks in self._by_name.items() if hooks)

    def add(self, name: str, hook: Hook) -> Handle:
        hooks = self._by_name.setdefault(name, {})
        key = object()
        hooks[key] = hook
        return Handle(functools.partial(hooks.pop, key))

    def apply(self, name: str, gradient: Node) -> Node:
        if not self._by_name.get(name):
            return gradient
        return user_call(functools.partial(self._call, name), [gradient, run_count()], gradient.shape, gradient.dtype)

    def _call(self, name: str, gradient: Array, _: Array) -> Array:
        current = np.array(gradient, order="C")
        for hook in list(self._by_name[name].values()):
            if (result := hook(current)) is not None:
                if (replacement := as_array(result, f"what a hook on {name!r} returns")).shape != gradient.shape:
                    raise InputError(
                        f"a hook on {name!r} must give the shape {list(gradient.shape)}, not {list(replacement.shape)}"
                    )
                current = np.array(replacement, gradient.dtype)
        return current


class Tapper(Watcher):
    """Puts a tap on each hooked tensor that a node makes. Hooks see gradients without the loss scale."""

    def __init__(self, hooks: Hooks, scale: Node | None) -> None:
        self.tapped: list[Node] = []
        self._hooks = hooks
        self._names = hooks.names
        self._scale = scale
        self.follows_each_trip = bool(self._names)

    def after(self, context: Context, inputs: list[Value], outputs: list[Value]) -> list[Value]:
        for at, (name, y) in enumerate(zip(context.node.outputs, outputs, strict=False)):
            if name in self._names:
                if not isinstance(y, Node) or y.dtype.kind != "f":
                    raise InputError(f"{name!r} has a hook, but is not a tensor of floats, so it has no gradient")
                self.tapped.append(y)
                outputs[at] = tap(y, functools.partial(self._run_hooks, name))
        return outputs

    def _run_hooks(self, name: str, gradient: Node) -> Node:
        if self._scale is None:
            return self._hooks.apply(name, gradient)
        scale = ir.cast(self._scale, gradient.dtype)
        return self._hooks.apply(name, gradient / scale) * scale
