"""What inference and training share: an engine, the weights in it, and the way from a model to a replayed plan."""

import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import cast

from claret import limits
from claret.errors import InputError
from claret.geometry import BOOL, Array, OperandType
from claret.runtime import ir
from claret.runtime.compiler.passes.placement import Pins
from claret.runtime.execution.replay import Feeds
from claret.runtime.ir.evaluate import Probe
from claret.runtime.ir.flattening import flatten, unflatten
from claret.runtime.ir.leaves import StateKey
from claret.runtime.lowering.batch import BatchTracer
from claret.runtime.lowering.context import Context, Training, Watcher
from claret.runtime.lowering.registry import CUSTOM_OPS
from claret.runtime.lowering.support import check_supported
from claret.runtime.lowering.values import Value
from claret.runtime.model.files import FilePath
from claret.runtime.model.mapping import check_readable
from claret.runtime.model.model import Model, ModelSource, load
from claret.runtime.model.transforms.holding import hold_as
from claret.runtime.model.transforms.transform import Snapshot, Transform, from_file, to_file
from claret.runtime.opencl.devices import Device
from claret.runtime.opencl.helpers import in_background
from claret.session.core.arrays import Outputs
from claret.session.core.dumps import Dump, Dumper
from claret.session.core.engines import check_pairs, checked_pins, open_engine, open_workspace, plans_of
from claret.session.core.group import Group
from claret.session.core.inference import Inference
from claret.session.core.last_position import last_position
from claret.session.core.likeliest import keep_likeliest
from claret.session.core.observing import Handle, Observer
from claret.session.core.options import check_choice
from claret.session.core.reshaping import with_new_shapes
from claret.session.core.samples import sample_inputs
from claret.session.core.weights import NewWeights, Weights


class SessionCore(Inference):
    """The core takes the options of `Session`.

    Args:
        trainable: The weights that plans will write.
        saves_plans: For a session whose every trace is `trace_run`.
        restored: What has run the model so far, and whose engine holds the weights.
        held: Those weights, as `Weights.take_over` takes them. The model then lacks their values.
    """

    def __init__(
        self,
        model: ModelSource,
        device: str | Device | None = None,
        kernels: str | None = None,
        fallback: bool = True,
        precision: str = "float32",
        state: Mapping[str, str] | None = None,
        *,
        max_length: int | None = None,
        max_batch: int | None = None,
        group: Group | None = None,
        pin: Pins | None = None,
        dump: Dump | FilePath | None = None,
        use_binaries: bool = False,
        weights: str | None = None,
        trainable: Collection[str] = (),
        precisions: Sequence[str] = ("float32", "tf32", "bfloat16", "float16"),
        saves_plans: bool = False,
        restored: Inference | None = None,
        held: Mapping[str, str | None] | None = None,
    ) -> None:
        precision = check_choice("precision", precision, precisions)
        self.operands = cast(OperandType, "float16" if precision == "mixed" else precision)
        loaded = load(model)
        pairs = state or {}
        check_supported(loaded)
        check_pairs(pairs, loaded, group is not None)
        source = loaded
        if weights is not None:
            loaded = hold_as(loaded, weights, trainable)
        if group and (device or kernels):
            raise InputError(
                "a session in a group runs on the group's device, so pass `device` and `kernels` to the group"
            )
        dump = dump or os.environ.get("CLARET_DUMP_CONFIG")
        pins = checked_pins(pin, loaded)
        dumper = Dumper(dump, loaded) if dump else None
        self.metadata: dict[str, str] = {}  # joins the model's own in every snapshot
        self.writes_files = True
        self.source = source.extras.source_only()
        self.transforms: Sequence[Transform] = ()  # those that have made the model from the file's

        workspace = (
            restored.engine.workspace if restored else group._join() if group else open_workspace(device, kernels)
        )
        with workspace.lock:
            super().__init__(restored.engine if restored else open_engine(workspace, fallback, pins), precision)
            self.weights = Weights(self.engine.store, precision == "float16")
            try:
                if restored:
                    self.continue_from(restored)
                    self.weights.take_over(loaded, held or {})
                else:
                    self.open_state(loaded, pairs, max_batch, max_length, group)
                    self.weights.load(loaded, trainable, group, has_device=self.engine.runtime is not None)
            except BaseException:
                self.close()
                raise
        if dumper:
            self._observers = (dumper.observer,)
            self.before_run = dumper.start_run
        self._adopt_model()
        if (runtime := self.engine.runtime) and runtime.device.type == "cpu" and not restored and loaded.is_quantized:
            in_background(runtime.backend.integer_dot)  # whose self-test then runs beside the first trace
        if use_binaries and (runtime := self.engine.runtime):
            binaries = source.extras.programs.get(runtime.device.identity, {})
            for binary in binaries.values():
                check_readable(binary)
            runtime.programs.adopt({kernels: bytes(binary) for kernels, binary in binaries.items()})
        if saves_plans and not group and _may_save_plans(loaded):
            options = precision, dict(pairs), max_length, max_batch, kernels
            self.engine.saved = plans_of(self.engine, loaded.digest, self.model.payloads, options)

    def _adopt_model(self) -> None:
        self.model = self.weights.model
        self._tracer = BatchTracer(self.model)
        self.set_interface(self.model)

    def snapshot(self) -> Snapshot:
        """The model as the session runs it. It reads from the session, so it is good only inside `using`."""

        def make_model() -> Model:
            model = self.weights.to_model()
            model.extras = replace(model.extras, origin=self.source.origin)  # whose folder has the model's settings
            return model.with_metadata(self.metadata) if self.metadata else model

        return Snapshot(self.weights.current(), make_model)

    def to_file(self) -> Snapshot:
        """The snapshot that users see: under the file's names, but with the visible transforms in place."""
        return to_file([transform for transform in self.transforms if not transform.is_visible], self.snapshot())

    def from_file(self, weights: NewWeights) -> dict[str, Array]:
        return from_file(self.transforms, self.weights.read(weights), self.weights.current())

    def extend(self, edit: Callable[[Model], Model]) -> None:
        """Change the graph of an open session, by an edit that may add weights but changes none."""
        model = edit(self.snapshot().model)
        added = {name: model.values(name) for name in model.weights if name not in self.model.weights}
        self.weights.names |= dict.fromkeys(added)
        self._replace_model(model, added)

    def note_saved(self, path: FilePath, needed: Sequence[FilePath]) -> None:
        """From now on, the session does not overwrite what this file needs."""
        self.source = replace(self.source, origin=self.source.origin.with_file(path, needed))

    def update_weights(self, weights: NewWeights) -> None:
        with self.using():
            self.prepare_update(weights)()

    def prepare_update(self, weights: NewWeights) -> Callable[[], None]:
        """Do the part of an update that can fail, and return the rest."""
        values = self.weights.changes_among(self.weights.check(weights))
        slots = self.engine.store.slots
        if not (reshaped := [name for name, x in values.items() if x.shape != self.model.weights[name].shape]):
            if self.weights.narrow.keys().isdisjoint(values):
                return functools.partial(self.weights.assign, values)
            return functools.partial(self._replace_model, self.model, values)
        if shared := [name for name in reshaped if slots[name].users > 1]:
            raise InputError(f"the weight {shared[0]!r} is shared in a group, so it must keep its shape")

        def run(model: Model) -> Outputs:
            with closing(SessionCore(model, "cpu")) as trial:
                return trial.run(sample_inputs(model, self.last_shapes))

        model = with_new_shapes(self.snapshot().model, values, run)
        return functools.partial(self._replace_model, model, values, reshaped)

    def _replace_model(self, model: Model, values: Mapping[str, Array], reshaped: Collection[str] = ()) -> None:
        """What an optimizer keeps for a reshaped weight no longer fits, and goes."""
        self.engine.saved = None  # they are another model's
        self.engine.forget_plans()
        if self.recurrent:
            self.recurrent.forget_plans()
        store = self.engine.store
        store.remove(key for key in store.slots if isinstance(key, StateKey) and key.weight in reshaped)
        self.weights.drop_narrow(values)
        self.weights.assign(values)
        self.weights.adopt(model)
        self._adopt_model()

    def observe(self, observer: Observer) -> Handle:
        def remove() -> None:
            self._observers = tuple(other for other in self._observers if other is not observer)

        self._observers += (observer,)
        return Handle(remove)

    def trace_run(
        self, resident: frozenset[str], arrays: Feeds, probe: Probe, last_of: str = "", likeliest: int = 0
    ) -> ir.Graph:
        context, _, outputs = self.trace(probe, arrays)
        results = flatten(outputs, ir.constant([], BOOL))
        if last_of:
            results[last_of] = last_position(results[last_of])
        if likeliest:
            results |= keep_likeliest(last_of, results[last_of], likeliest)
        return context.graph(results, resident=resident.intersection(results), precision=self.operands)

    def trace(
        self,
        probe: Probe,
        arrays: Feeds,
        training: Training | None = None,
        watchers: Callable[[], list[Watcher]] = list,
    ) -> tuple[Context, dict[str, ir.Node], dict[str, Value]]:
        """The trace's context, the leaves of the weights and inputs, and the model's outputs."""
        leaves = {name: ir.placeholder(name, probe.shapes.get(name, x.shape), x.dtype) for name, x in arrays.items()}
        specs = self.model.inputs + [spec for spec in self.model.overridable if spec.name in leaves]
        inputs = unflatten((spec.name for spec in specs), leaves)
        weights = {name: self.weights.leaf(name) for name in self.weights.names}
        context, outputs = self._tracer.trace(
            lambda: Context(probe, training, [*watchers(), *self._observers]), inputs, weights
        )
        return context, leaves | weights, outputs


def _may_save_plans(model: Model) -> bool:
    """Nothing of a model from memory goes to disk. A user's op may mean something else in the next process."""
    has_custom_op = any(op.op_type in CUSTOM_OPS for op in model.structure.ops)
    return bool(limits.max_plan_bytes and model.extras.origin.path and not has_custom_op)
