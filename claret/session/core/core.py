"""What inference and training share: an engine, the weights in it, and the way from a model to a replayed plan."""

import functools
import os
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from claret.errors import ClaretError, DeviceError, InputError
from claret.geometry import BOOL, INT32, Array, OperandType
from claret.runtime import ir
from claret.runtime.compiler.passes.placement import Pins
from claret.runtime.compiler.passes.precision import HalfOverflowError
from claret.runtime.execution.dynamic_shapes import DynamicAxes
from claret.runtime.execution.engine import Engine, Tracer
from claret.runtime.execution.kv_cache import StateValues
from claret.runtime.execution.recurrent_state import RecurrentState
from claret.runtime.execution.replay import Feeds
from claret.runtime.ir.evaluate import Probe
from claret.runtime.ir.leaves import StateKey
from claret.runtime.lowering.batch import BatchTracer
from claret.runtime.lowering.context import RUN_COUNT, Context, Training, Watcher
from claret.runtime.lowering.support import check_supported
from claret.runtime.lowering.values import Value, flatten, unflatten
from claret.runtime.model.files import FilePath
from claret.runtime.model.mapping import check_readable
from claret.runtime.model.model import Model, ModelSource, load
from claret.runtime.model.transforms.transform import Snapshot, Transform, from_file, to_file
from claret.runtime.opencl.devices import Device
from claret.session.core.arrays import Inputs, Interface, Outputs, prepare_inputs, present_outputs
from claret.session.core.dumps import Dump, Dumper
from claret.session.core.engines import check_pairs, checked_pins, open_engine, open_workspace
from claret.session.core.group import Group
from claret.session.core.observing import Handle, Observer
from claret.session.core.options import check_choice, check_whole
from claret.session.core.reshaping import with_new_shapes
from claret.session.core.samples import sample_inputs
from claret.session.core.weights import NewWeights, Weights

LABELS = "\0labels/"  # begins the names of the inputs that hold labels


class SessionCore:
    """The core takes the options of `Session`. `constants` names the Constant nodes that count as weights."""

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
        constants: Collection[str] = (),
        precisions: Sequence[str] = ("float32", "tf32", "bfloat16", "float16"),
    ) -> None:
        self.precision = check_choice("precision", precision, precisions)
        self.operands = cast(OperandType, "float16" if self.precision == "mixed" else self.precision)
        loaded = load(model)
        pairs = state or {}
        check_supported(loaded)
        check_pairs(pairs, loaded, group is not None)
        limits = [
            None if x is None else check_whole(name, x, 1)
            for name, x in [("max_batch", max_batch), ("max_length", max_length)]
        ]
        if group and (device or kernels):
            raise InputError(
                "a session in a group runs on the group's device, so pass `device` and `kernels` to the group"
            )
        dump = dump or os.environ.get("CLARET_DUMP_CONFIG")
        pins = checked_pins(pin, loaded)
        self._dumper = Dumper(dump, loaded) if dump else None
        self._observers = (self._dumper.observer,) if self._dumper else tuple[Observer, ...]()
        self.runs = 0
        self._closed = False
        self._last_shapes = dict[str, tuple[int, ...]]()
        self._overflowed = frozenset[ir.Origin | None]()  # the nodes whose results float16 could not hold
        self.metadata: dict[str, str] = {}  # joins the model's own in every snapshot
        self.writes_files = True
        self.source = loaded.extras.source_only()
        self.transforms: Sequence[Transform] = ()  # those that have made the model from the file's

        workspace = group._join() if group else open_workspace(device, kernels)
        with workspace.lock:
            self.engine = open_engine(workspace, fallback, pins)
            self._state_values = group.state if group else StateValues(workspace)
            try:
                self.weights = Weights(loaded, constants, self.engine.store, self.precision == "float16", group)
            except BaseException:
                self.close()
                raise
        self.recurrent = RecurrentState(loaded, pairs, self.engine, self._state_values, (limits[0], limits[1]))
        self._adopt_model()
        if use_binaries and (runtime := self.engine.runtime):
            binaries = loaded.extras.programs.get(runtime.device.identity, {})
            for binary in binaries.values():
                check_readable(binary)
            runtime.programs.adopt({kernels: bytes(binary) for kernels, binary in binaries.items()})

    def run(self, inputs: Inputs, on_device: bool | Collection[str] = False) -> Outputs:
        arrays = prepare_inputs(self.interface, inputs)
        names = [spec.name for spec in self.interface.outputs]
        kept = frozenset(names if on_device is True else [check_choice("on_device", x, names) for x in on_device or ()])
        trace = functools.partial(self.trace_run, kept | set(self.recurrent.pairs.values()))
        with self.using():
            if self.recurrent.pairs:
                results = self.recurrent.run(arrays, trace, self.replay, ("run", kept, self._observers))
            else:
                results = self.replay(("run", kept), functools.partial(trace, arrays), arrays, dynamic=True)
            self._last_shapes = {
                spec.name: arrays[spec.name].shape for spec in self.interface.inputs if spec.name in arrays
            }
            return present_outputs(self.interface, results)

    def close(self) -> None:
        with self.engine.workspace.lock:
            if not self._closed:
                self._closed = True
                if self.engine.workspace.users == 1:
                    self._state_values.close()
                self.engine.close()

    def _adopt_model(self) -> None:
        self.model = model = self.weights.model
        self._tracer = BatchTracer(model)
        pairs = self.recurrent.pairs
        self._dynamic = DynamicAxes({spec.name: spec.shape for spec in model.inputs if spec.kind == "tensor"}, LABELS)
        self.interface: Interface = SimpleNamespace(
            inputs=[spec for spec in model.inputs if spec.name not in pairs],
            overridable=model.overridable + [replace(x, optional=True) for x in model.inputs if x.name in pairs],
            outputs=[spec for spec in model.outputs if spec.name not in pairs.values()],
        )

    def snapshot(self) -> Snapshot:
        """The model as the session runs it. It reads from the session, so it is good only inside `using`."""
        values = self.weights.current()

        def make_model() -> Model:
            model = self.model.with_weights(values)
            return model.with_metadata(self.metadata) if self.metadata else model

        return Snapshot(values, make_model)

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
        values = self.weights.check(weights)
        slots = self.engine.store.slots
        if not (reshaped := [name for name, x in values.items() if x.shape != slots[name].shape]):
            return functools.partial(self.weights.assign, values)
        if shared := [name for name in reshaped if slots[name].users > 1]:
            raise InputError(f"the weight {shared[0]!r} is shared in a group, so it must keep its shape")

        def run(model: Model) -> Outputs:
            with closing(SessionCore(model, "cpu")) as trial:
                return trial.run(sample_inputs(model, self._last_shapes))

        model = with_new_shapes(self.snapshot().model, values, run)
        return functools.partial(self._replace_model, model, values, reshaped)

    def _replace_model(self, model: Model, values: Mapping[str, Array], reshaped: Collection[str] = ()) -> None:
        """What an optimizer keeps for a reshaped weight no longer fits, and goes."""
        self.engine.forget_plans()
        self.recurrent.forget_plans()
        store = self.engine.store
        store.remove(key for key in store.slots if isinstance(key, StateKey) and key.weight in reshaped)
        self.weights.assign(values)
        self.weights.adopt(model)
        self._adopt_model()

    def observe(self, observer: Observer) -> Handle:
        def remove() -> None:
            self._observers = tuple(other for other in self._observers if other is not observer)

        self._observers += (observer,)
        return Handle(remove)

    def replay(
        self,
        cache_key: Hashable,
        trace: Tracer,
        arrays: Feeds,
        next_inputs: Callable[[], list[Array]] | None = None,
        dynamic: bool = False,
    ) -> dict[str, Any]:
        """`dynamic` is for a trace that gets its inputs from `trace`."""
        with self.using() as engine:
            self.runs = (self.runs + 1) % 2**31
            if self._dumper:
                self._dumper.start_run()
            feeds = {**arrays, RUN_COUNT: np.array(self.runs, INT32)}

            def trace_graph(probe: Probe) -> ir.Graph:
                return replace(trace(probe), overflowed=self._overflowed)

            while True:
                try:
                    engine.store.check_files()
                    results = engine.run(
                        (cache_key, self._observers),
                        trace_graph,
                        feeds,
                        next_inputs,
                        self._dynamic if dynamic else None,
                    )
                    engine.store.check_files()  # one may have been overwritten meanwhile
                    return results
                except MemoryError as error:
                    raise DeviceError(f"the host is out of memory ({error}); try a smaller batch") from error
                except HalfOverflowError as error:
                    if error.origin in self._overflowed:
                        raise
                    self._overflowed |= {error.origin}
                    engine.forget_plans()

    def trace_run(self, resident: frozenset[str], arrays: Feeds, probe: Probe) -> ir.Graph:
        context, _, outputs = self.trace(probe, arrays)
        results = flatten(outputs, ir.constant([], BOOL))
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

    @contextmanager
    def using(self) -> Iterator[Engine]:
        with self.engine.workspace.lock:
            if self._closed:
                raise ClaretError("the session is closed")
            yield self.engine
