"""Session: runs a model on a device, and holds its weights."""

import functools
import os
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Self, overload

import numpy as np

from claret.cl_kernels.codegen.launch import Family
from claret.errors import ClaretError, DeviceError, InputError
from claret.geometry import BOOL, INT32, Array
from claret.runtime import ir
from claret.runtime.ir.evaluate import Probe
from claret.runtime.lowering.batch import BatchTracer
from claret.runtime.lowering.context import RUN_COUNT, Context, Training, Watcher
from claret.runtime.lowering.support import check_supported
from claret.runtime.lowering.values import Value, flatten, unflatten
from claret.runtime.model import files
from claret.runtime.model.files import FilePath
from claret.runtime.model.model import Model, ModelSource, load
from claret.runtime.model.payloads import Fetched
from claret.runtime.model.tensors import TensorSpec
from claret.runtime.opencl.allocator import MemoryUse
from claret.runtime.opencl.devices import Device
from claret.runtime.passes.half_storage import HalfOverflowError
from claret.runtime.passes.placement import Pins, Placement
from claret.runtime.plan.engine import Engine, Tracer
from claret.runtime.plan.replay import Feeds
from claret.runtime.timeline import Timeline
from claret.session import exporting
from claret.session.arrays import Inputs, Interface, Outputs, prepare_inputs, present_outputs
from claret.session.caches import Carried
from claret.session.carried import CarriedState, check_pairs
from claret.session.dumps import Dump, Dumper
from claret.session.engines import checked_pins, open_engine, open_workspace
from claret.session.group import Group
from claret.session.observing import Handle, NodeCallback, Observer, chosen_nodes
from claret.session.options import check_choice, check_whole
from claret.session.reshaping import with_new_shapes
from claret.session.samples import sample_inputs
from claret.session.weights import NewWeights, Weights


class Session:
    """Runs a model. Calls from several threads take turns.

    `device` is "auto", "opencl", "opencl:N" or "cpu" (numpy); by default `CLARET_DEVICE`, else "auto". `kernels`
    forces the "cpu" or "gpu" kernel family. With `fallback=False`, an op that would run on numpy is a `DeviceError`.
    `precision="float16"` stores weights and activations in half the memory; what overflows is kept in float32.

    `state` maps inputs to the outputs that become their next values; `max_length` and `max_batch` size a cache among
    them. `pin` maps node names or op types to "opencl" or "cpu". `dump` is a `Dump` or a JSON file of its settings.
    `use_binaries=True` runs the machine code in a .claret file, so pass it only for files that you trust.
    """

    _PRECISIONS = ("float32", "float16")
    _constants_as_weights: Collection[str] = ()

    def __init__(
        self,
        model: ModelSource,
        device: str | Device | None = None,
        kernels: Family | None = None,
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
    ) -> None:
        self.precision = check_choice("precision", precision, self._PRECISIONS)
        loaded, pairs = load(model), state or {}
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
        dump, pins = dump or os.environ.get("CLARET_DUMP_CONFIG"), checked_pins(pin, loaded)
        self._dumper = Dumper(dump, loaded) if dump else None
        self._observers = (self._dumper.observer,) if self._dumper else tuple[Observer, ...]()
        self._runs, self._closed, self._last_shapes = 0, False, dict[str, tuple[int, ...]]()
        self._overflowed = frozenset[ir.Origin | None]()  # the nodes whose results float16 could not hold

        workspace = group.join() if group else open_workspace(device, kernels)
        with workspace.lock:
            self._engine = open_engine(workspace, fallback, pins)
            self._carried_values = group.carried if group else Carried(workspace)
            try:
                self._weights = Weights(
                    loaded, self._constants_as_weights, self._engine.store, self.precision == "float16", group
                )
            except BaseException:
                self.close()
                raise
        self._carried = CarriedState(loaded, pairs, self._engine, self._carried_values, (limits[0], limits[1]))
        self._adopt_model()
        if use_binaries and (runtime := self._engine.runtime):
            binaries = loaded.extras.programs.get(runtime.device.identity, {})
            runtime.programs.adopt({kernels: bytes(binary) for kernels, binary in binaries.items()})

    @property
    def device(self) -> Device | None:
        """The OpenCL device, or None on numpy."""
        return self._engine.runtime.device if self._engine.runtime else None

    @property
    def inputs(self) -> list[TensorSpec]:
        """What `run` needs."""
        return list(self._interface.inputs)

    @property
    def outputs(self) -> list[TensorSpec]:
        return list(self._interface.outputs)

    @property
    def model(self) -> Model:
        """A new Model, with a copy of the current weights."""
        with self._using():
            return self._snapshot()[0].in_memory()

    def run(self, inputs: Inputs, on_device: bool | Collection[str] = False) -> Outputs:
        """Fresh arrays, by name, in the model's order of outputs. A sequence is a list, and an empty optional None.

        With `on_device`, all outputs or the named ones are left there, as `DeviceArray`s.
        """
        arrays, names = prepare_inputs(self._interface, inputs), [spec.name for spec in self._interface.outputs]
        kept = frozenset(names if on_device is True else [check_choice("on_device", x, names) for x in on_device or ()])
        trace = functools.partial(self._trace_run, kept | set(self._carried.pairs.values()))
        with self._using():
            if self._carried.pairs:
                results = self._carried.run(arrays, trace, self._replay, ("run", kept, self._observers))
            else:
                results = self._replay(("run", kept), functools.partial(trace, arrays), arrays)
            self._last_shapes = {spec.name: arrays[spec.name].shape for spec in self.inputs if spec.name in arrays}
            return present_outputs(self._interface, results)

    def preview(self, inputs: Inputs) -> list[Placement]:
        """What `placement` would say after a run on these inputs. No kernel is compiled."""
        arrays = prepare_inputs(self._model, inputs)
        with self._using() as engine:
            return engine.preview(functools.partial(self._trace_run, frozenset(), arrays), arrays)

    def placement(self) -> list[Placement]:
        """Where each node of the last run or step ran, and why. Nodes that were folded away have no record."""
        return self._engine.placements

    def memory(self) -> MemoryUse:
        """The session's device memory, or its group's; zeros on numpy."""
        return self._engine.memory

    def weights(self) -> dict[str, Array]:
        """Copies of the weights, under the file's names and in its layouts."""
        with self._using():
            return {name: self._weights.copy_of(name) for name in self._weights.names}

    def update_weights(self, weights: NewWeights) -> None:
        """Replace some weights, from a dict or a safetensors file: all of them or, after an error, none.

        A weight may get another shape if the graph still holds together.
        """
        with self._using():
            self._prepare_update(weights)()

    def state(self) -> dict[str, Array]:
        """Copies of the state that the next run starts from; none at first."""
        with self._using():
            return self._carried.read(self._replay)

    def reset_state(self) -> None:
        with self._using():
            self._carried.reset()

    @overload
    def export(
        self,
        path: None = None,
        format: str | None = None,
        outputs: Sequence[str] | None = None,
        weights: str | None = None,
    ) -> bytes: ...

    @overload
    def export(
        self,
        path: FilePath,
        format: str | None = None,
        outputs: Sequence[str] | None = None,
        weights: str | None = None,
    ) -> None: ...

    def export(
        self,
        path: FilePath | None = None,
        format: str | None = None,
        outputs: Sequence[str] | None = None,
        weights: str | None = None,
    ) -> bytes | None:
        """The model's own graph with the current weights, as a file or, with no path, its bytes.

        `format` is "onnx", "claret", or "safetensors" for the weights alone; by default the path's suffix. `outputs`
        cuts the model down to these tensors. `weights` stores them as "float32", "float16" or "int8".
        """
        format = files.format_for(path, format, exporting.FORMATS)
        if path is not None and not self._writes_files:
            return None
        with self._using():
            return exporting.export(*self._for_export(), path, format, outputs, weights)

    def add_node_callback(
        self,
        before: NodeCallback | None = None,
        after: NodeCallback | None = None,
        nodes: Collection[str] | None = None,
    ) -> Handle:
        """Have each node, or those with these names or op types, reported with its tensors. They are not fused."""
        return self._observe(Observer(before, after, chosen_nodes(nodes, self._model)))

    @contextmanager
    def trace(self, path: FilePath | None = None) -> Iterator[Timeline]:
        """Record the kernels, transfers, numpy ops and compiles of a `with` block, and write them as a Chrome trace."""
        self._engine.timeline = timeline = Timeline()
        try:
            yield timeline
        finally:
            self._engine.timeline = None
            if path is not None:
                timeline.save(path)

    def close(self) -> None:
        """Release the weights and all device memory. Closing twice is harmless."""
        with self._engine.workspace.lock:
            if not self._closed:
                self._closed = True
                if self._engine.workspace.users == 1:
                    self._carried_values.close()
                self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _writes_files(self) -> bool:
        return True

    def _adopt_model(self) -> None:
        self._model = model = self._weights.model
        self._tracer, pairs = BatchTracer(model), self._carried.pairs
        self._interface: Interface = SimpleNamespace(
            inputs=[spec for spec in model.inputs if spec.name not in pairs],
            overridable=model.overridable + [replace(x, optional=True) for x in model.inputs if x.name in pairs],
            outputs=[spec for spec in model.outputs if spec.name not in pairs.values()],
        )

    def _snapshot(self) -> tuple[Model, Fetched]:
        """Both read a weight from the session at each use, so they are good only inside the caller's `_using`."""
        values = Fetched.by(self._weights.copy_of, self._weights.names)
        return self._model.with_weights(values), values

    def _for_export(self) -> tuple[Model, Fetched]:
        return self._snapshot()

    def _prepare_update(self, weights: NewWeights) -> Callable[[], None]:
        """Does all that can fail, and returns the rest."""
        values, slots = self._weights.checked(weights), self._engine.store.slots
        if not (reshaped := [name for name, x in values.items() if x.shape != slots[name].shape]):
            return functools.partial(self._weights.assign, values)
        if shared := [name for name in reshaped if slots[name].users > 1]:
            raise InputError(f"the weight {shared[0]!r} is shared in a group, so it must keep its shape")

        def run(model: Model) -> Outputs:
            with Session(model, "cpu") as trial:
                return trial.run(sample_inputs(model, self._last_shapes))

        return functools.partial(self._reshape, with_new_shapes(self._snapshot()[0], values, run), values, reshaped)

    def _reshape(self, model: Model, values: Mapping[str, Array], reshaped: list[str]) -> None:
        self._engine.forget_plans()
        self._carried.forget_plans()
        self._weights.assign(values)
        self._weights.adopt(model)
        self._adopt_model()

    def _observe(self, observer: Observer) -> Handle:
        def remove() -> None:
            self._observers = tuple(other for other in self._observers if other is not observer)

        self._observers += (observer,)
        return Handle(remove)

    def _replay(
        self, purpose: Hashable, trace: Tracer, arrays: Feeds, next_inputs: Callable[[], list[Array]] | None = None
    ) -> dict[str, Any]:
        with self._using() as engine:
            self._runs = (self._runs + 1) % 2**31
            if self._dumper:
                self._dumper.start_run()
            feeds = {**arrays, RUN_COUNT: np.array(self._runs, INT32)}

            def traced(probe: Probe) -> ir.Graph:
                return replace(trace(probe), overflowed=self._overflowed)

            while True:
                try:
                    return engine.run((purpose, self._observers), traced, feeds, next_inputs)
                except MemoryError as error:
                    raise DeviceError(f"the host is out of memory ({error}); try a smaller batch") from error
                except HalfOverflowError as error:
                    if error.origin in self._overflowed:
                        raise
                    self._overflowed |= {error.origin}
                    engine.forget_plans()

    def _trace_run(self, resident: frozenset[str], arrays: Feeds, probe: Probe) -> ir.Graph:
        context, _, outputs = self._trace(probe, arrays)
        results = flatten(outputs, ir.constant([], BOOL))
        return context.graph(results, resident=resident.intersection(results), half=self.precision == "float16")

    def _trace(
        self,
        probe: Probe,
        arrays: Feeds,
        training: Training | None = None,
        watchers: Callable[[], list[Watcher]] = list,
    ) -> tuple[Context, dict[str, ir.Node], dict[str, Value]]:
        """The trace's context, the leaves of the weights and inputs, and the model's outputs."""
        leaves = {name: ir.placeholder(name, array.shape, array.dtype) for name, array in arrays.items()}
        specs = self._model.inputs + [spec for spec in self._model.overridable if spec.name in leaves]
        inputs = unflatten((spec.name for spec in specs), leaves)
        weights = {name: self._weights.leaf(name) for name in self._weights.names}
        context, outputs = self._tracer.trace(
            lambda: Context(probe, training, [*watchers(), *self._observers]), inputs, weights
        )
        return context, leaves | weights, outputs

    @contextmanager
    def _using(self) -> Iterator[Engine]:
        with self._engine.workspace.lock:
            if self._closed:
                raise ClaretError("the session is closed")
            yield self._engine
