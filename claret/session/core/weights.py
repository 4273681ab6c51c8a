"""A session's weights: how they enter its store, change, and leave it again."""

import os
from collections.abc import Container, Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from claret.errors import InputError, ModelError, suggest
from claret.geometry import FLOAT16, FLOAT32, Array
from claret.runtime import ir
from claret.runtime.compiler.passes.narrow_weights import SMALLEST_NARROW_WEIGHT
from claret.runtime.execution.state import StateStore
from claret.runtime.model import payloads
from claret.runtime.model.files import FilePath
from claret.runtime.model.model import Model
from claret.runtime.model.tensors import working_dtype
from claret.runtime.model.transforms.lora.files import read_weights
from claret.runtime.model.transforms.weight_storage import can_hold
from claret.runtime.model.weights import Role
from claret.session.core.arrays import as_array, convert
from claret.session.core.group import Group

NewWeights = Mapping[str, ArrayLike] | FilePath | bytes  # or a safetensors file, or PEFT's folder

_LARGEST_HALF = float(np.finfo(FLOAT16).max)


class Weights:
    """The store owns the values. `model` has only the other tensors', so that the host holds no second copy."""

    def __init__(self, store: StateStore, half: bool) -> None:
        """With `half`, large weights are stored as float16."""
        self.names = dict[str, None]()
        self._store = store
        self._half = half
        self._exact: dict[str, Array] = {}  # what was rounded for the store, to be given back as it came

    def take_over(self, model: Model, names: Iterable[str]) -> None:
        """The store has their values already."""
        self.names = dict.fromkeys(names)
        self.adopt(model)

    def load(self, model: Model, also: Container[str], group: Group | None) -> None:
        """`also` names Constant nodes that count as weights."""
        store = self._store
        self.names = dict.fromkeys(
            name for name, x in model.weights.items() if x.role is not Role.CONSTANT or name in also
        )
        values = {name: model.values(name) for name in self.names}
        tokens = {
            name: payloads.key_of(model.weights[name].tensor) or payloads.content_key(x) for name, x in values.items()
        }
        tokens |= {
            name: f"{tokens[name]} from {model.weights[name].dtype}"
            for name in values
            if model.weights[name].dtype != values[name].dtype
        }
        linked = self._link(group, values, tokens) if group else []
        self.assign({name: x for name, x in values.items() if name not in linked}, tokens)
        if group:
            group.weights |= {x: (store.slots[x], tokens[x]) for x in values if x not in linked and group.shares(x)}
        store.frozen |= {name for name in values if not (group and group.shares(name))}
        self.adopt(model)
        store.watch_files([*values.values(), *self.model.payloads.values()])

    def adopt(self, model: Model) -> None:
        others = (stored.tensor for name, stored in model.structure.stored.items() if name not in self.names)
        self.model = Model(model.skeleton, {key: model.payloads[key] for key in map(payloads.key_of, others) if key})

    def leaf(self, name: str) -> ir.Node:
        slot = self._store.slots[name]
        return ir.cast(ir.state(name, slot.shape, slot.dtype), working_dtype(slot.dtype))

    def copy_of(self, name: str) -> Array:
        if name in self._exact:
            return np.array(self._exact[name])
        return self._store.copy_of(name)

    def current(self) -> payloads.Fetched:
        return payloads.Fetched.by(self.copy_of, self.names)

    def read(self, weights: NewWeights) -> dict[str, Array]:
        if isinstance(weights, str | bytes | os.PathLike):
            return read_weights(weights, self.model, self.current())
        if not isinstance(weights, Mapping):
            raise InputError(f"weights must be a dict by name, or a safetensors file, but is {type(weights).__name__}")
        return {name: as_array(value, f"the weight {name!r}") for name, value in weights.items()}

    def check(self, weights: NewWeights) -> dict[str, Array]:
        """Return fresh arrays of the right types. Their shapes are not checked."""
        values = {}
        for name, value in self.read(weights).items():
            if name not in self.names:
                raise InputError(f"the model has no weight {name!r}; {suggest(str(name), self.names)}")
            what = f"the weight {name!r}"
            values[name] = np.array(convert(value, working_dtype(self.model.weights[name].dtype), what), order="C")
            if self._store.slots[name].dtype == FLOAT16 and not _fits_half(values[name]):
                raise InputError(f"{what} has values past {_LARGEST_HALF:g}, which precision='float16' cannot hold")
        return values

    def assign(self, values: Mapping[str, Array], tokens: Mapping[str, str] | None = None) -> None:
        stored = dict(values)
        for name, x in values.items():
            if self._store.slots[name].dtype == FLOAT16 if name in self._store else self._is_halved(x):
                self._exact[name] = x
                stored[name] = x.astype(FLOAT16)
        self._store.assign(stored, tokens or {name: payloads.content_key(x) for name, x in values.items()})

    def _is_halved(self, value: Array) -> bool:
        is_large = value.dtype == FLOAT32 and value.size >= SMALLEST_NARROW_WEIGHT
        return self._half and is_large and can_hold("float16", value)

    def _link(self, group: Group, values: Mapping[str, Array], tokens: Mapping[str, str]) -> list[str]:
        known = {name: group.weights[name] for name in values if name in group.weights and group.weights[name][0].users}
        for name, (slot, _) in known.items():
            self._store.link(name, slot)
        for name, (slot, token) in known.items():
            if slot.shape != values[name].shape or not (
                token == tokens[name] or np.array_equal(self.copy_of(name), values[name])
            ):
                self._store.remove(known)
                raise ModelError(
                    f"the group already has a weight {name!r} with other values; if the name is the same by chance, "
                    "leave it out of the group's `share` patterns"
                )
        return list(known)


def _fits_half(value: Array) -> bool:
    return bool(np.abs(value).max(initial=0, where=np.isfinite(value)) <= _LARGEST_HALF)
