"""Session: runs a model on a device, and holds its weights."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, overload

from claret.errors import InputError
from claret.geometry import Array
from claret.runtime.model import files
from claret.runtime.model.files import FilePath
from claret.runtime.model.tensors import TensorSpec
from claret.runtime.opencl.allocator import MemoryUse
from claret.runtime.opencl.devices import Device
from claret.runtime.plan import TOO_SMALL, DeviceNeededError, Placement
from claret.runtime.timeline import Timeline
from claret.session.core import batches, saved_models, saved_sessions
from claret.session.core.arrays import Inputs, Outputs, prepare_inputs
from claret.session.core.engines import NOT_YET, may_wait_for_device
from claret.session.core.inference import Inference
from claret.session.core.options import check_whole

if TYPE_CHECKING:  # these need onnx or the compiler, which a session that replays saved plans never imports
    from claret.runtime.compiler.passes.placement import Pins
    from claret.runtime.model.model import Model, ModelSource
    from claret.session.core.core import SessionCore
    from claret.session.core.dumps import Dump
    from claret.session.core.group import Group
    from claret.session.core.observing import Handle, NodeCallback
    from claret.session.core.weights import NewWeights


class Session:
    """Runs a model on a device, and holds its weights. Calls from several threads take turns.

    Args:
        model: A path, a folder, an `hf://` name, bytes, an `onnx.ModelProto` or a `Model`.
        device: "auto", "opencl", "opencl:N", or "cpu" for numpy. By default `CLARET_DEVICE`, else "auto".
        kernels: "cpu" or "gpu" forces that back end on any OpenCL device.
        fallback: With False, an op that would run on numpy is an error.
        precision: "float32", "tf32", "bfloat16" or "float16". Sums are always float32.
        weights: Holds the frozen matrices as "int4", "int8", "float16" or "bfloat16". By default, as they came.
        state: Maps inputs to the outputs that become their next values, such as a KV cache.
        max_length: The room that a cache gets at once. By default it grows as needed.
        max_batch: The same for its first axis.
        group: A `Group`, whose members share weights and state.
        pin: Maps node names or op types to "opencl" or "cpu".
        dump: A `Dump`, or a JSON file of its settings.
        use_binaries: Runs the machine code in a .claret file. Pass it only for files that you trust.

    Raises:
        ModelError: The file is damaged, or has an op that is not supported.
        DeviceError: The device is missing, or cannot do the work.
        InputError: An option is wrong.

    Example:
        >>> with claret.Session("model.onnx") as session:
        ...     session.run({"x": x})["output"].shape
        (12, 3)
    """

    _reopen: Callable[[], Inference] | None = None  # for a small model that has not needed its device yet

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
    ) -> None:
        loaded = saved_models.open_model(model)
        options = saved_sessions.Options(device, fallback, precision, state, max_length, max_batch)
        more: dict[str, Any] = {"kernels": kernels, "group": group, "pin": pin, "dump": dump, "weights": weights}
        if use_binaries or any(x is not None for x in more.values()) or os.environ.get("CLARET_DUMP_CONFIG"):
            from claret.session.core.core import SessionCore

            self._core = SessionCore(loaded, **options._asdict(), **more, use_binaries=use_binaries, saves_plans=True)
        elif fallback and precision == "float32" and not state and may_wait_for_device(device, loaded):
            self._inference = saved_sessions.open_inference(loaded, options._replace(device=NOT_YET))
            self._reopen = functools.partial(saved_sessions.open_inference, loaded, options)
        else:
            self._inference = saved_sessions.open_inference(loaded, options)

    @functools.cached_property
    def _inference(self) -> Inference:
        """What runs the model: the core, or the part of it that the cache has given."""
        return self._core

    @functools.cached_property
    def _core(self) -> SessionCore:
        if isinstance(self._with_device(), saved_sessions.RestoredInference):
            self._inference = self._inference.hand_over()  # type: ignore[attr-defined]
        return self._inference  # type: ignore[return-value]

    def _with_device(self) -> Inference:
        """`_inference`, once a session that has waited for its device has opened it."""
        waiting = self._inference
        if (reopen := self._reopen) and waiting.engine.workspace.no_device == TOO_SMALL:
            with waiting.engine.workspace.lock:
                if self._inference is waiting:
                    opened = reopen()
                    opened.continue_from(waiting)
                    opened.engine.last_placements = waiting.engine.last_placements
                    self._inference = opened  # first, so that no thread finds neither it nor the way to it
                    self._reopen = None
        return self._inference

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self.device or 'numpy'}, {self.precision}: {repr(self._core.model)[7:-1]}>"

    @property
    def precision(self) -> str:
        """The precision, as it was given."""
        return self._inference.precision

    @property
    def device(self) -> Device | None:
        """The OpenCL device, or None on numpy."""
        return runtime.device if (runtime := self._with_device().engine.runtime) else None

    @property
    def inputs(self) -> list[TensorSpec]:
        """What `run` needs."""
        return list(self._inference.interface.inputs)

    @property
    def outputs(self) -> list[TensorSpec]:
        """What `run` gives."""
        return list(self._inference.interface.outputs)

    @property
    def model(self) -> Model:
        """A new Model, with a copy of the current weights."""
        with self._core.using():
            return self._core.to_file().model.in_memory()

    def run(self, inputs: Inputs, on_device: bool | Collection[str] = False) -> Outputs:
        """Run the model once.

        Args:
            inputs: Arrays by name, or one array for a model with one input. Anything with DLPack serves too.
            on_device: True, or some outputs' names, leaves those on the device as `DeviceArray`s.

        Returns:
            Fresh arrays by name, in the model's order of outputs. A sequence is a list, and an empty optional is None.

        Raises:
            InputError: An input is missing, or has the wrong shape or type, or an index is out of range.
        """
        try:
            return self._inference.run(inputs, on_device)
        except DeviceNeededError:
            pass
        return self._with_device().run(inputs, on_device)

    def predict(self, inputs: Inputs, batch_size: int = 32) -> Outputs:
        """`run`, batch by batch, with the results joined along their first axis.

        Raises:
            InputError: An output has no row for each sample, or the session has `state`.

        Example:
            >>> session.predict(x, batch_size=5)["output"].shape
            (12, 3)
        """
        if self._inference.recurrent:
            raise InputError("a session with `state` would carry it from batch to batch; call `run` instead")
        return batches.predict(self.run, self._inference.interface, inputs, check_whole("batch_size", batch_size, 1))

    def preview(self, inputs: Inputs) -> list[Placement]:
        """What `placement` would say after a run on these inputs. No kernel is compiled."""
        arrays = prepare_inputs(self._core.model, inputs)
        with self._core.using() as engine:
            return engine.preview(functools.partial(self._core.trace_run, frozenset(), arrays), arrays)

    def placement(self) -> list[Placement]:
        """Where each node of the last run or step ran, and why. Nodes that were folded away have no record."""
        return self._inference.engine.placements

    def memory(self) -> MemoryUse:
        """The session's device memory, or its group's; zeros on numpy."""
        return self._inference.engine.memory

    def weights(self) -> dict[str, Array]:
        """Copies of the weights, under the file's names and in its layouts."""
        with self._core.using():
            return dict(self._core.to_file().values)

    def update_weights(self, weights: NewWeights) -> None:
        """Replace some weights: all of them or, after an error, none.

        Args:
            weights: Arrays by name, a safetensors file, or PEFT's folder. A weight may get another shape if the graph
                still holds together.

        Raises:
            InputError: A name is unknown, or a value does not fit.

        Example:
            >>> session.update_weights({"dense2.bias": [0.0, 1.0, 2.0]})
        """
        with self._core.using():
            self._core.update_weights(self._core.from_file(weights))

    def state(self) -> dict[str, Array]:
        """Copies of the state that the next run starts from; none at first."""
        inference = self._inference
        with inference.using():
            return inference.recurrent.read(inference.replay) if inference.recurrent else {}

    def reset_state(self) -> None:
        """Forget the state, so that the next run starts from zeros and empty caches."""
        with self._inference.using():
            if state := self._inference.recurrent:
                state.reset()

    @overload
    def export(
        self,
        path: None = None,
        format: str | None = None,
        outputs: Sequence[str] | None = None,
        weights: str | None = None,
        *,
        dynamic_batch: bool = False,
    ) -> bytes: ...

    @overload
    def export(
        self,
        path: FilePath,
        format: str | None = None,
        outputs: Sequence[str] | None = None,
        weights: str | None = None,
        *,
        dynamic_batch: bool = False,
    ) -> None: ...

    def export(
        self,
        path: FilePath | None = None,
        format: str | None = None,
        outputs: Sequence[str] | None = None,
        weights: str | None = None,
        *,
        dynamic_batch: bool = False,
    ) -> bytes | None:
        """Write the model's own graph with the current weights.

        Args:
            path: Without one, the bytes are returned.
            format: "onnx", "claret", "safetensors" for the weights alone, "transformers" for a folder like the
                checkpoint that was read, "gguf" for such a language model, or "ms" for a model that was read from
                such a file. By default the path's suffix.
            outputs: Cuts the model down to these tensors.
            weights: Stores them as "float32", "float16", "int8" or "int4".
            dynamic_batch: Frees a batch size that the exporter fixed.

        Raises:
            InputError: The path cannot be written, or an option does not suit the format.
            ModelError: The batch axis cannot be made free.

        Example:
            >>> session.export("half.onnx", weights="float16")
        """
        from claret.runtime.model.transforms.transform import to_file
        from claret.session.core import exporting
        from claret.session.core.free_batch import FreeBatch

        format = files.format_for(path, format, exporting.FORMATS)
        if path is not None and not self._core.writes_files:
            return None
        with self._core.using():
            if path is not None:
                self._core.source.origin.check_unneeded(path)
            if format == "ms" and (outputs or weights or dynamic_batch):
                raise InputError(
                    "an .ms file keeps its graph and its types, so leave out outputs, weights and dynamic_batch"
                )
            transforms = [FreeBatch(), *self._core.transforms] if dynamic_batch else self._core.transforms
            snapshot = to_file(transforms, self._core.snapshot())
            if format != "ms":
                return exporting.export(snapshot.model, snapshot.values, path, format, outputs, weights)
            values = {name: snapshot.values[name] for name in snapshot.values if name in snapshot.model.weights}
            return exporting.export_mindspore(self._core.source, values, path)

    def add_node_callback(
        self,
        before: NodeCallback | None = None,
        after: NodeCallback | None = None,
        nodes: Collection[str] | None = None,
    ) -> Handle:
        """Have each node, or those with these names or op types, reported with its tensors. They are not fused."""
        from claret.session.core.observing import Observer, chosen_nodes

        return self._core.observe(Observer(before, after, chosen_nodes(nodes, self._core.model)))

    @contextmanager
    def trace(self, path: FilePath | None = None) -> Iterator[Timeline]:
        """Record the kernels, transfers, numpy ops and compiles of a `with` block, and write them as a Chrome trace.

        Example:
            >>> with session.trace("trace.json") as timeline:
            ...     outputs = session.run(x)
        """
        self._with_device().engine.timeline = timeline = Timeline()
        try:
            yield timeline
        finally:
            self._inference.engine.timeline = None
            if path is not None:
                timeline.save(path)

    def close(self) -> None:
        """Release the weights and all device memory. Closing twice is harmless."""
        self._reopen = None
        self._inference.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
