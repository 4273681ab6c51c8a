"""Opens an ONNX file that has been opened before from the cache, without parsing it or importing onnx.

The entry goes by a hash of the file's bytes, since sizes and time stamps can survive an edit. It holds the whole model,
so the session never needs the file again.
"""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from claret import limits
from claret.geometry import Array
from claret.runtime.execution import saved_plans
from claret.runtime.execution.engine import Engine
from claret.runtime.execution.replay import Feeds
from claret.runtime.ir.evaluate import Probe
from claret.runtime.ir.graph import Graph
from claret.runtime.model.files import FilePath
from claret.runtime.model.origins import Origin, origin_at
from claret.runtime.model.tensors import TensorSpec
from claret.runtime.opencl import devices
from claret.runtime.opencl.devices import Device
from claret.session.core.arrays import SessionInterface
from claret.session.core.engines import open_engine, open_workspace, plans_of
from claret.session.core.inference import Inference

if TYPE_CHECKING:
    from claret.session.core.core import SessionCore

_CHUNK = 1 << 18  # bytes; it stays in the processor's cache between the read and the hash


class RestoredInference(Inference):
    """Runs saved plans. The model is built only when something needs it, such as a trace or an export."""

    def __init__(self, engine: Engine, skeleton: Array, constants: Mapping[str, Array], origin: Origin) -> None:
        super().__init__(engine, "float32")
        self._skeleton = skeleton
        self._constants = constants
        self._origin = origin
        self._weight_names = list(engine.store.slots)

    def trace_run(self, resident: frozenset[str], arrays: Feeds, probe: Probe, last_of: str = "") -> Graph:
        return self._core.trace_run(resident, arrays, probe, last_of)

    def hand_over(self) -> "SessionCore":
        """The core that takes its place, on the same engine."""
        with self.engine.workspace.lock:
            self._core.runs = self.runs
            self._core.last_shapes = self.last_shapes
            return self._core

    @functools.cached_property
    def _core(self) -> "SessionCore":
        import onnx

        from claret.runtime.model.formats.claret_file import Extras
        from claret.runtime.model.model import Model
        from claret.session.core.core import SessionCore

        skeleton = onnx.ModelProto.FromString(self._skeleton.tobytes())
        model = Model(skeleton, self._constants, extras=Extras(origin=self._origin))
        return SessionCore(model, restored=(self.engine, self._weight_names))


def entry_for(source: object, device: str | Device | None) -> str | None:
    """The name of the cache's entry for an ONNX file as it is now. None for any other source, or too large a file."""
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    if not (isinstance(path, str) and path.lower().endswith(".onnx") and os.path.isfile(path)):
        return None
    try:
        if not 0 < os.path.getsize(path) <= limits.max_plan_bytes:
            return None
        digest = _digest_of(path)
    except OSError:
        return None
    has_device = isinstance(device, Device) or bool(devices.choose(devices.resolve(device)))  # numpy widens weights
    key = saved_plans.key_of(None, digest, has_device)
    return key and f"models/{key}"


def restore(name: str, path: FilePath, device: str | Device | None, fallback: bool) -> RestoredInference | None:
    if not ((entry := saved_plans.read(name, {})) and (saved := entry.value(0))):
        return None
    digest, specs, weights, tokens, skeleton, constants = saved
    entry.mark_used()
    for payload in constants.values():
        payload.flags.writeable = False
    engine = open_engine(open_workspace(device, None, needs_backend=False), fallback, {})
    engine.store.assign(weights, tokens)
    engine.store.frozen |= weights.keys()
    engine.saved = plans_of(engine, digest, constants, ("float32", {}, None, None, None))
    restored = RestoredInference(engine, skeleton, constants, origin_at(path))
    restored.set_interface(SessionInterface(*([TensorSpec(*fields) for fields in some] for some in specs)))
    return restored


def save(name: str, core: "SessionCore") -> None:
    """The core has just been opened, with default options, on a file that this one holds whole."""
    slots = core.engine.store.slots
    interface = core.interface
    groups = interface.inputs, interface.overridable, interface.outputs
    saved: tuple[Any, ...] = (
        core.digest,
        [[_fields_of(spec) for spec in specs] for specs in groups],
        {weight: slot.host for weight, slot in slots.items()},
        {weight: slot.token for weight, slot in slots.items()},
        np.frombuffer(core.model.skeleton.SerializeToString(), np.uint8),
        dict(core.model.payloads),
    )
    saved_plans.write(name, [saved], {})


def _fields_of(spec: TensorSpec) -> tuple[Any, ...]:
    return tuple(getattr(spec, field.name) for field in dataclasses.fields(spec))


def _digest_of(path: str) -> str:
    hashed = xxhash.xxh3_128()
    chunk = memoryview(bytearray(_CHUNK))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(chunk):
            hashed.update(chunk[:count])
    return hashed.hexdigest()
