"""Opens a session on a saved model with the weights as an earlier one has held them, so that no graph is needed."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from claret.runtime.execution import saved_plans
from claret.runtime.execution.engine import Engine
from claret.runtime.execution.replay import Feeds
from claret.runtime.ir.evaluate import Probe
from claret.runtime.ir.graph import Graph
from claret.runtime.model.model import Model
from claret.runtime.opencl import devices
from claret.runtime.opencl.devices import Device
from claret.session.core.engines import NOT_YET, check_pairs, open_engine, open_workspace, plans_of
from claret.session.core.inference import Inference
from claret.session.core.saved_models import SavedModel

if TYPE_CHECKING:
    from claret.session.core.core import SessionCore


class Options(NamedTuple):
    """Those of a session that can be restored."""

    device: str | Device | None
    fallback: bool
    precision: str
    state: Mapping[str, str] | None
    max_length: int | None
    max_batch: int | None


class RestoredInference(Inference):
    """Runs saved plans. The core is built only when something needs it, such as a trace or an export.

    Attributes:
        model: It lacks the values of the weights, which the engine holds.
    """

    def __init__(self, engine: Engine, model: Model, options: Options, narrow: dict[str, str]) -> None:
        super().__init__(engine, options.precision)
        self.model = model
        self._held = {str(name): narrow.get(str(name)) for name in engine.store.slots}
        self.open_state(model, options.state or {}, options.max_batch, options.max_length)
        self.set_interface(model)

    def trace_run(self, resident: frozenset[str], arrays: Feeds, probe: Probe, *more: Any, **named: Any) -> Graph:
        return self._core.trace_run(resident, arrays, probe, *more, **named)

    def hand_over(self) -> SessionCore:
        """The core that takes its place, on the same engine."""
        with self.engine.workspace.lock:
            self._core.continue_from(self)
            return self._core

    @functools.cached_property
    def _core(self) -> SessionCore:
        from claret.session.core.core import SessionCore

        return SessionCore(self.model, precision=self.precision, restored=self, held=self._held)


def open_inference(model: Model, options: Options) -> Inference:
    """From the cache if it can, or else as a core, which it saves."""
    devices.start_self_test("cpu" if options.device == NOT_YET else options.device)
    if restored := _restore(model, options):
        return restored
    from claret.session.core.core import SessionCore

    _save(model, options, core := SessionCore(model, **options._asdict(), saves_plans=True))
    return core


def _restore(model: Model, options: Options) -> RestoredInference | None:
    if not (isinstance(model, SavedModel) and (name := _name_of(model, options))):
        return None
    if not ((entry := saved_plans.read(name, model.payloads)) and (saved := entry.value(0))):
        return None
    weights, tokens, narrow, kept = saved
    entry.mark_used()
    pairs = options.state or {}
    check_pairs(pairs, model, in_group=False)
    rest = model.with_payloads(kept)
    engine = open_engine(open_workspace(options.device, None, needs_backend=False), options.fallback, {})
    try:
        engine.store.assign(weights, tokens)
        engine.store.frozen |= weights.keys()
        engine.store.watch_files([*weights.values(), *rest.payloads.values()])
        restored = RestoredInference(engine, rest, options, narrow)
    except BaseException:
        engine.close()
        raise
    settings = options.precision, dict(pairs), options.max_length, options.max_batch, None
    engine.saved = plans_of(engine, model.digest, rest.payloads, settings)
    return restored


def _save(model: Model, options: Options, core: SessionCore) -> None:
    """The core has just been opened on this model."""
    if model.is_saved and core.engine.saved and not core.weights.has_rounded and (name := _name_of(model, options)):
        slots = core.engine.store.slots
        weights = {weight: slot.host for weight, slot in slots.items()}
        tokens = {weight: slot.token for weight, slot in slots.items()}
        saved_plans.write(name, [(weights, tokens, core.weights.narrow, list(core.model.payloads))], model.payloads)


def _name_of(model: Model, options: Options) -> str | None:
    device = options.device
    has_device = device != NOT_YET and (isinstance(device, Device) or bool(devices.choose(devices.resolve(device))))
    key = saved_plans.key_of(None, "weights", model.digest, has_device, options.precision)  # numpy widens weights
    return key and f"models/{key}"
