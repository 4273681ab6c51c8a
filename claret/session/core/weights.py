"""A session's weights: how they enter its store, change, and leave it again."""

import functools
import os
from collections.abc import Container, Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from claret.errors import InputError, ModelError, suggest
from claret.geometry import FLOAT16, FLOAT32, Array
from claret.runtime import ir
from claret.runtime.compiler.passes.narrow_weights import SMALLEST_NARROW_WEIGHT
from claret.runtime.execution.state import StateStore
from claret.runtime.ir.quantized import widen
from claret.runtime.model import payloads
from claret.runtime.model.declarations import declared_storage
from claret.runtime.model.files import FilePath
from claret.runtime.model.mapping import file_behind
from claret.runtime.model.model import Model
from claret.runtime.model.tensors import working_dtype
from claret.runtime.model.transforms.lora.files import read_weights
from claret.runtime.model.transforms.weight_storage import can_hold
from claret.runtime.model.weights import Role, Weight
from claret.session.core.arrays import as_array, convert
from claret.session.core.group import Group
from claret.storage import STORAGE_TYPES, Quantized, StorageType

NewWeights = Mapping[str, ArrayLike] | FilePath | bytes  # or a safetensors file, or PEFT's folder

_LARGEST_HALF = float(np.finfo(FLOAT16).max)


class Weights:
    """The store owns the values. `model` has only the other tensors', so that the host holds no second copy.

    Attributes:
        narrow: The payload's key for each frozen matrix that is in a narrower type than float32, and unchanged.
    """

    def __init__(self, store: StateStore, half: bool) -> None:
        """With `half`, large weights are stored as float16."""
        self.names = dict[str, None]()
        self.narrow: dict[str, str] = {}
        self._store = store
        self._half = half
        self._exact: dict[str, Array] = {}  # what was rounded for the store, to be given back as it came

    @property
    def has_rounded(self) -> bool:
        """Whether the store has some weight less exactly than it came."""
        return bool(self._exact)

    def take_over(self, model: Model, held: Mapping[str, str | None]) -> None:
        """`held` has the weights that the store has already, each with its payload's key if it is narrow."""
        self.names = dict.fromkeys(held)
        self.narrow = {name: key for name, key in held.items() if key}
        self.adopt(model)

    def load(self, model: Model, trainable: Container[str], group: Group | None, has_device: bool) -> None:
        """A Constant node is a weight only if it is `trainable`."""
        store = self._store
        self.names = dict.fromkeys(
            name for name, x in model.weights.items() if x.role is not Role.CONSTANT or name in trainable
        )
        frozen = {name for name in self.names if name not in trainable and not (group and group.shares(name))}
        self.narrow = {name: key for name in frozen if (key := _narrow_key(model.weights[name]))}
        values = {
            name: _for_store(model, name, has_device) if name in self.narrow else model.values(name)
            for name in self.names
        }
        tokens = {
            name: payloads.key_of(model.weights[name].tensor) or payloads.content_key(x) for name, x in values.items()
        }
        tokens |= {
            name: f"{tokens[name]} from {weight.storage} {declared_storage(weight.tensor)[1]}"
            for name in values
            if (weight := model.weights[name]).storage != values[name].dtype.name
        }
        linked = self._link(group, values, tokens) if group else []
        self.assign({name: x for name, x in values.items() if name not in linked}, tokens)
        if group:
            group.weights |= {x: (store.slots[x], tokens[x]) for x in values if x not in linked and group.shares(x)}
        store.frozen |= frozen
        self.adopt(model)
        store.watch_files([*values.values(), *self.model.payloads.values()])

    def adopt(self, model: Model) -> None:
        stored = model.structure.stored
        others = (stored[name].tensor for name in stored if name not in self.names or self._keeps_payload(model, name))
        self.model = Model(model.skeleton, {key: model.payloads[key] for key in map(payloads.key_of, others) if key})

    def leaf(self, name: str) -> ir.Node:
        slot = self._store.slots[name]
        state = ir.state(name, slot.shape, slot.dtype)
        storage, is_transposed = self._quantization(name)
        if not storage:
            return ir.cast(state, working_dtype(slot.dtype))
        return ir.transpose(widen(state, storage)) if is_transposed else widen(state, storage)

    def copy_of(self, name: str) -> Array:
        if name in self._exact:
            return np.array(self._exact[name])
        held = self._store.copy_of(name)
        storage, is_transposed = self._quantization(name)
        return (
            np.asarray(Quantized(storage, held, is_transposed))
            if storage
            else held.astype(working_dtype(held.dtype), copy=False)
        )

    def to_model(self) -> Model:
        """The model with the current weights, which it fetches from the store. The narrow ones stay narrow."""

        def fetch(name: str) -> Array:
            dtype = STORAGE_TYPES[self.model.weights[name].storage].dtype
            return payloads.bytes_of(self._store.copy_of(name).astype(dtype, copy=False))

        unchanged = {
            key: payloads.Deferred(
                payloads.payload_size(self.model.weights[name].tensor), functools.partial(fetch, name)
            )
            for name, key in self.narrow.items()
            if key not in self.model.payloads
        }
        model = Model(self.model.skeleton, {**self.model.payloads, **unchanged})
        return model.with_weights(payloads.Fetched.by(self.copy_of, (x for x in self.names if x not in self.narrow)))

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
            if name in self._exact and not _fits_half(values[name]):
                raise InputError(f"{what} has values past {_LARGEST_HALF:g}, which precision='float16' cannot hold")
        return values

    def assign(self, values: Mapping[str, Array], tokens: Mapping[str, str] | None = None) -> None:
        stored = dict(values)
        for name, x in values.items():
            if name in self._exact if name in self._store else name not in self.narrow and self._is_halved(x):
                self._exact[name] = x
                stored[name] = x.astype(FLOAT16)
        self._store.assign(stored, tokens or {name: payloads.content_key(x) for name, x in values.items()})

    def changes_among(self, values: Mapping[str, Array]) -> dict[str, Array]:
        """Leaves out the narrow weights that have these values already, so that they stay narrow."""
        same = {name for name in values.keys() & self.narrow.keys() if np.array_equal(values[name], self.copy_of(name))}
        return {name: x for name, x in values.items() if name not in same}

    def drop_narrow(self, names: Iterable[str]) -> None:
        """Make room for new values, which are held as float32. No plan may still read these weights."""
        for name in self.narrow.keys() & names:
            del self.narrow[name]
            self._store.remove([name])

    def _keeps_payload(self, model: Model, name: str) -> bool:
        """A mapped payload costs no memory, and a CPU reads a quantized one in place. Saving then needs no copy."""
        payload = model.payloads.get(self.narrow.get(name, ""))
        if not isinstance(payload, np.ndarray):
            return False
        return file_behind(payload) is not None or STORAGE_TYPES[model.weights[name].storage].is_quantized

    def _quantization(self, name: str) -> tuple[StorageType | None, bool]:
        """The quantized type that the store has a weight in, if any, and whether that is of its transpose."""
        if name in self.narrow and STORAGE_TYPES[self.model.weights[name].storage].is_quantized:
            return declared_storage(self.model.weights[name].tensor)
        return None, False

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


def _narrow_key(weight: Weight) -> str | None:
    """Other tensors than the layers' matrices are small, or are widened ahead of time for their kernels."""
    is_narrow = weight.storage in STORAGE_TYPES and weight.storage != "float32"
    is_matrix = len(weight.shape) == 2 and weight.role is Role.PARAMETER
    return payloads.key_of(weight.tensor) if is_narrow and is_matrix else None


def _for_store(model: Model, name: str, has_device: bool) -> Array:
    """numpy would widen 16-bit floats at each run, which takes several times as long as to multiply by them."""
    stored = model.stored_values(name)
    if isinstance(stored, Quantized):
        return stored.raw
    return stored if has_device and stored.size >= SMALLEST_NARROW_WEIGHT else model.values(name)


def _fits_half(value: Array) -> bool:
    return bool(np.abs(value).max(initial=0, where=np.isfinite(value)) <= _LARGEST_HALF)
