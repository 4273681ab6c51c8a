"""Session: runs a model on a device, and holds its weights."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Self, overload

import numpy as np
from numpy.typing import ArrayLike

from claret.cl_kernels.codegen.launch import Family
from claret.errors import ClaretError, InputError, suggest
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
from claret.runtime.model.tensors import to_array, working_dtype
from claret.runtime.model.weights import Role
from claret.runtime.opencl import devices
from claret.runtime.opencl.allocator import MemoryUse
from claret.runtime.passes.placement import Pins, Placement
from claret.runtime.plan.engine import Engine, Tracer
from claret.session.arrays import Inputs, Outputs, as_array, convert, prepare_inputs, present_outputs
from claret.session.engines import checked_pins, open_engine


class Session:
    """Runs a model. Calls from several threads take turns.

    `device` is "auto", "opencl", "opencl:N" or "cpu" (numpy); by default `CLARET_DEVICE`, else "auto". `kernels`
    forces the "cpu" or "gpu" kernel family. With `fallback=False`, an op that would run on numpy is a `DeviceError`.
    `pin` maps node names or op types to "opencl" or "cpu".
    """

    def __init__(
        self,
        model: ModelSource,
        device: str | None = None,
        kernels: Family | None = None,
        fallback: bool = True,
        precision: str = "float32",
        *,
        pin: Pins | None = None,
    ) -> None:
        if precision != "float32":
            raise InputError(f"precision must be 'float32', but is {precision!r}")
        self.model: Model = load(model)
        check_supported(self.model)
        self._tracer, self._runs = BatchTracer(self.model), 0
        self._engine = open_engine(device, kernels, fallback, checked_pins(pin, self.model))
        self._lock = threading.RLock()
        self._closed = False
        self._weights = {name: weight for name, weight in self.model.weights.items() if self._is_weight(name)}
        self._engine.store.assign({name: to_array(weight.tensor) for name, weight in self._weights.items()})
        self._loaded_at = self._engine.store.clock

    @property
    def device(self) -> devices.Device | None:
        """The OpenCL device, or None on numpy."""
        return self._engine.runtime.device if self._engine.runtime else None

    def run(self, inputs: Inputs) -> Outputs:
        """Fresh arrays, by name, in the model's order of outputs. A sequence is a list, and an empty optional None."""
        arrays = prepare_inputs(self.model, inputs)
        return present_outputs(self.model, self._replay("run", functools.partial(self._trace_run, arrays), arrays))

    def preview(self, inputs: Inputs) -> list[Placement]:
        """What `placement` would say after a run on these inputs. No kernel is compiled."""
        arrays = prepare_inputs(self.model, inputs)
        with self._using() as engine:
            return engine.preview(functools.partial(self._trace_run, arrays), arrays | {RUN_COUNT: np.zeros((), INT32)})

    def placement(self) -> list[Placement]:
        """Where each node of the last run or step ran, and why. Nodes that were folded away have no record."""
        return list(self._engine.placements)

    def memory(self) -> MemoryUse:
        """The session's device memory; zeros on numpy."""
        return self._engine.runtime.allocator.use if self._engine.runtime else MemoryUse()

    def weights(self) -> dict[str, Array]:
        """Copies of the weights, under the file's names and in its layouts."""
        with self._using() as engine:
            return {name: engine.store.copy_of(name) for name in self._weights}

    def update_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Replace some weights with arrays of the same shapes: all of them or, after an error, none."""
        values = {}
        for name, value in weights.items():
            if name not in self._weights:
                raise InputError(f"the model has no weight {name!r}; {suggest(str(name), self._weights)}")
            leaf, what = self._weight_leaf(name), f"the weight {name!r}"
            array = as_array(value, what)
            if array.shape != leaf.shape:
                raise InputError(f"{what} must have the shape {list(leaf.shape)}, but has {list(array.shape)}")
            values[name] = np.array(convert(array, leaf.dtype, what))
        with self._using() as engine:
            engine.store.assign(values)

    @overload
    def export(self, path: None = None, format: str | None = None) -> bytes: ...

    @overload
    def export(self, path: FilePath, format: str | None = None) -> None: ...

    def export(self, path: FilePath | None = None, format: str | None = None) -> bytes | None:
        """The model's own graph with the current weights, as a plain ONNX file or, with no path, its bytes."""
        files.check_format(path, format)
        with self._using() as engine:
            changed = (name for name in self._weights if engine.store.changed_since([name], self._loaded_at))
            model = self.model.with_weights({name: engine.store.copy_of(name) for name in changed})
        if path is None:
            return model.to_bytes()
        model.save(path, format)
        return None

    def close(self) -> None:
        """Release the weights and all device memory. Closing twice is harmless."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _is_weight(self, name: str) -> bool:
        return self.model.weights[name].role is not Role.CONSTANT

    def _weight_leaf(self, name: str) -> ir.Node:
        weight = self._weights[name]
        return ir.state(name, weight.shape, working_dtype(weight.dtype))

    def _replay(self, purpose: Hashable, trace: Tracer, arrays: Mapping[str, Array]) -> dict[str, Array]:
        with self._using() as engine:
            self._runs = (self._runs + 1) % 2**31
            return engine.run(purpose, trace, {**arrays, RUN_COUNT: np.array(self._runs, INT32)})

    def _trace_run(self, arrays: Mapping[str, Array], probe: Probe) -> ir.Graph:
        context, _, outputs = self._trace(probe, arrays)
        return ir.Graph(flatten(outputs, ir.constant([], BOOL)), tuple(context.checks))

    def _trace(
        self,
        probe: Probe,
        arrays: Mapping[str, Array],
        training: Training | None = None,
        watchers: Callable[[], list[Watcher]] = list,
    ) -> tuple[Context, dict[str, ir.Node], dict[str, Value]]:
        """The trace's context, the weights' leaves and the model's outputs."""
        leaves = {name: ir.placeholder(name, array.shape, array.dtype) for name, array in arrays.items()}
        specs = self.model.inputs + [spec for spec in self.model.overridable if spec.name in leaves]
        inputs = unflatten((spec.name for spec in specs), leaves)
        weights = {name: self._weight_leaf(name) for name in self._weights}
        context, outputs = self._tracer.trace(lambda: Context(probe, training, watchers()), inputs, weights)
        return context, weights, outputs

    @contextmanager
    def _using(self) -> Iterator[Engine]:
        with self._lock:
            if self._closed:
                raise ClaretError("the session is closed")
            yield self._engine
