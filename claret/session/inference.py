"""Session: runs a model on a device, and holds its weights."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Self, overload

import numpy as np
from numpy.typing import ArrayLike

from claret.cl_kernels.codegen.launch import Family
from claret.errors import ClaretError, DeviceError, InputError, suggest
from claret.geometry import Array
from claret.runtime import ir
from claret.runtime.ir.evaluate import LeafReader
from claret.runtime.lowering import tracer
from claret.runtime.lowering.context import Context, Training
from claret.runtime.model import files
from claret.runtime.model.files import FilePath
from claret.runtime.model.model import Model, ModelSource, load
from claret.runtime.model.tensors import dtype_of, to_array, working_dtype
from claret.runtime.model.weights import Role
from claret.runtime.opencl import devices
from claret.runtime.opencl.allocator import MemoryUse
from claret.runtime.opencl.runtime import Runtime, target_for
from claret.runtime.passes.placement import Placement
from claret.runtime.plan.engine import Engine
from claret.session.arrays import Inputs, as_array, convert, prepare_inputs


class Session:
    """Runs a model. Calls from several threads take turns.

    `device` is "auto", "opencl", "opencl:N" or "cpu" (numpy); by default `CLARET_DEVICE`, else "auto". `kernels`
    forces the "cpu" or "gpu" kernel family. With `fallback=False`, an op that would run on numpy is a `DeviceError`.
    """

    def __init__(
        self,
        model: ModelSource,
        device: str | None = None,
        kernels: Family | None = None,
        fallback: bool = True,
        precision: str = "float32",
    ) -> None:
        if precision != "float32":
            raise InputError(f"precision must be 'float32', but is {precision!r}")
        self.model: Model = load(model)
        tracer.check_supported(self.model)
        self._engine = _open_engine(device, kernels, fallback)
        self._lock = threading.RLock()
        self._closed = False
        self._weights = {name: weight for name, weight in self.model.weights.items() if self._is_weight(name)}
        self._engine.store.assign({name: to_array(weight.tensor) for name, weight in self._weights.items()})
        self._loaded_at = self._engine.store.clock

    @property
    def device(self) -> devices.Device | None:
        """The OpenCL device, or None on numpy."""
        return self._engine.runtime.device if self._engine.runtime else None

    def run(self, inputs: Inputs) -> dict[str, Array]:
        """Fresh arrays, by name, in the model's order of outputs."""
        arrays = prepare_inputs(self.model.inputs, inputs)

        def trace(read: LeafReader) -> ir.Graph:
            context, _, outputs = self._trace(read, arrays)
            return ir.Graph(outputs, tuple(context.checks), guards=tuple(context.guards.values()))

        with self._using() as engine:
            results = engine.run("run", trace, arrays)
        for spec in self.model.outputs:
            if working_dtype(spec.dtype) == results[spec.name].dtype:
                with np.errstate(over="ignore"):
                    results[spec.name] = results[spec.name].astype(spec.dtype, copy=False)
        return results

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
        return ir.state(name, weight.shape, working_dtype(dtype_of(weight.tensor.data_type)))

    def _trace(
        self, read: LeafReader, arrays: Mapping[str, Array], training: Training | None = None
    ) -> tuple[Context, dict[str, ir.Node], dict[str, ir.Node]]:
        """The trace's context, the weights' leaves and the model's outputs."""
        inputs = {s.name: ir.placeholder(s.name, arrays[s.name].shape, arrays[s.name].dtype) for s in self.model.inputs}
        weights = {name: self._weight_leaf(name) for name in self._weights}
        context = Context(self.model.opsets.get("", tracer.OLDEST_OPSET), read, training)
        return context, weights, tracer.trace(self.model, context, inputs, weights)

    @contextmanager
    def _using(self) -> Iterator[Engine]:
        with self._lock:
            if self._closed:
                raise ClaretError("the session is closed")
            yield self._engine


def _open_engine(request: str | None, kernels: str | None, fallback: bool) -> Engine:
    family = kernels or os.environ.get("CLARET_KERNELS") or None
    if family not in (None, "cpu", "gpu"):
        raise InputError(f"kernels must be 'cpu' or 'gpu', but is {family!r}")
    request = devices.resolve(request)
    if device := devices.choose(request):
        return Engine(Runtime(device, target_for(device, family)), fallback)
    if request == "cpu":  # numpy by choice is no fallback
        return Engine(None, no_device="device='cpu' was requested")
    if not fallback:
        raise DeviceError(f"fallback=False, but every op would run on numpy: {devices.why_no_device()}")
    return Engine(None, no_device=devices.why_no_device())
