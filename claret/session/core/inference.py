"""The way from a caller's arrays to a replayed plan, and back. It needs neither the model nor the compiler."""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from claret.errors import ClaretError, DeviceError
from claret.geometry import INT32, Shape
from claret.runtime.execution.dynamic_shapes import DynamicAxes
from claret.runtime.execution.engine import Engine, Tracer
from claret.runtime.execution.replay import Feeds, NextInputs
from claret.runtime.ir.evaluate import Probe
from claret.runtime.ir.graph import Graph, HalfOverflowError
from claret.runtime.ir.leaves import RUN_COUNT
from claret.runtime.ir.node import Origin
from claret.runtime.model.model import Model
from claret.session.core.arrays import Inputs, Outputs, SessionInterface
from claret.session.core.likeliest import restore_logits
from claret.session.core.options import check_choice, check_whole
from claret.symbolic import current

if TYPE_CHECKING:
    from claret.runtime.execution.kv_cache import StateValues
    from claret.runtime.execution.recurrent_state import RecurrentState
    from claret.session.core.group import Group
    from claret.session.core.observing import Observer

LABELS = "\0labels/"  # begins the names of the inputs that hold labels

_NONE = frozenset[Any]()
_CLOSED = "the session is closed"


class _NotPlannedError(Exception):
    """A run has a plan already, or cannot get one ahead."""


class Inference(ABC):
    """A subclass gives it an interface, and traces the model when no plan serves."""

    def __init__(self, engine: Engine, precision: str) -> None:
        self.engine = engine
        self.precision = precision
        self.runs = 0
        self.last_shapes = dict[str, Shape]()
        self.recurrent: RecurrentState | None = None  # if the session has state
        self._state_values: StateValues | None = None
        self.before_run: Callable[[], None] | None = None
        self._observers: tuple[Observer, ...] = ()
        self._overflowed: frozenset[Origin | None] = _NONE  # the nodes whose results float16 could not hold

    def open_state(
        self, model: Model, pairs: Mapping[str, str], max_batch: int | None, max_length: int | None,
        group: "Group | None" = None,
    ) -> None:  # fmt: skip
        """It takes those options of `Session`."""
        max_batch, max_length = [
            None if x is None else check_whole(name, x, 1)
            for name, x in [("max_batch", max_batch), ("max_length", max_length)]
        ]
        self._state_values = group.state if group else None
        if pairs:
            from claret.runtime.execution.kv_cache import StateValues
            from claret.runtime.execution.recurrent_state import RecurrentState

            self._state_values = self._state_values or StateValues(self.engine.workspace)
            self.recurrent = RecurrentState(model, pairs, self.engine, self._state_values, (max_batch, max_length))

    def set_interface(self, model: Model) -> None:
        """The session feeds its state by itself."""
        pairs = self.recurrent.pairs if self.recurrent else {}
        state = [spec for spec in model.inputs if spec.name in pairs]
        self.interface = SessionInterface(
            [spec for spec in model.inputs if spec.name not in pairs],
            model.overridable + [replace(spec, optional=True) for spec in state],
            [spec for spec in model.outputs if spec.name not in pairs.values()],
        )
        self._dynamic = DynamicAxes(
            {x.name: x.shape for x in (*self.interface.inputs, *state) if x.kind == "tensor"}, LABELS
        )

    def continue_from(self, other: "Inference") -> None:
        """Take the place of one that has run the same model so far."""
        for name in "runs", "last_shapes", "recurrent", "_state_values", "_overflowed":
            setattr(self, name, getattr(other, name))

    @abstractmethod
    def trace_run(
        self, resident: frozenset[str], arrays: Feeds, probe: Probe, last_of: str = "", likeliest: int = 0
    ) -> Graph: ...

    def run(
        self, inputs: Inputs, on_device: bool | Collection[str] = False, last_of: str = "", likeliest: int = 0
    ) -> Outputs:
        """Of the output `last_of`, with the axes (batch, position, feature), only the last position is computed.

        With `likeliest`, a GPU may give -inf for all but so many of the largest values in each of its rows.
        """
        interface = self.interface
        arrays = interface.prepare(inputs, self.last_shapes)
        likeliest = self._likeliest(last_of, likeliest) if likeliest else 0
        kept = _NONE
        if on_device:
            names = [spec.name for spec in interface.outputs]
            kept = frozenset(names if on_device is True else [check_choice("on_device", x, names) for x in on_device])
        with self.engine.workspace.lock:
            results = self._run(arrays, self.replay, kept, last_of, likeliest)
            self.last_shapes = {name: arrays[name].shape for name in interface.input_names if name in arrays}
        if likeliest:
            restore_logits(last_of, results)
        return interface.present(results)

    def plan_ahead(self, runs: Iterable[tuple[Inputs, str]], likeliest: int) -> None:
        """Plan the session's first runs, each while the kernels of those before it compile. The state is reset.

        Args:
            runs: For each, inputs of the shapes that it will have, and its `last_of`.
        """

        def plan(cache_key: Hashable, trace: Tracer, arrays: Feeds, _: None = None, dynamic: bool = False) -> Feeds:
            from claret.runtime.execution.kv_cache import placeholder

            request = self._request(cache_key, trace, arrays)
            if not (graph := dynamic and self.engine.plan_ahead(*request, self._dynamic)):
                raise _NotPlannedError
            return {name: placeholder(current(x.shape), x.dtype) for name, x in graph.outputs.items()}

        if not self.runs and self.recurrent:
            with self.using(), suppress(_NotPlannedError, ClaretError, MemoryError):  # the run itself reports an error
                self.engine.store.check_files()
                try:
                    for inputs, last_of in runs:
                        arrays = self.interface.prepare(inputs, {})
                        self._run(arrays, plan, _NONE, last_of, self._likeliest(last_of, likeliest))
                finally:
                    self.recurrent.reset()

    def _likeliest(self, last_of: str, wanted: int) -> int:
        runtime = self.engine.runtime
        return wanted if last_of and runtime and (runtime.device.type == "gpu" or os.getenv("CLARET_SIMULATE")) else 0

    def _run(
        self, arrays: Feeds, replay: Callable[..., Any], kept: frozenset[str], last_of: str, likeliest: int
    ) -> dict[str, Any]:
        key = "run", kept, last_of, likeliest
        if state := self.recurrent:
            self._check_open()
            trace = functools.partial(self.trace_run, kept | state.outputs, last_of=last_of, likeliest=likeliest)
            return state.run(arrays, trace, replay, key)
        trace = functools.partial(self.trace_run, kept, arrays, last_of=last_of, likeliest=likeliest)
        return replay(key, trace, arrays, None, True)  # type: ignore[no-any-return]

    def _request(self, cache_key: Hashable, trace: Tracer, arrays: Feeds) -> tuple[Hashable, Tracer, Feeds]:
        """With what the session adds to every run."""

        def trace_graph(probe: Probe) -> Graph:
            return replace(trace(probe), overflowed=self._overflowed)

        feeds = {**arrays, RUN_COUNT: np.array(self.runs, INT32)}
        return (cache_key, self._observers, self._overflowed), trace_graph, feeds

    def replay(
        self,
        cache_key: Hashable,
        trace: Tracer,
        arrays: Feeds,
        next_inputs: NextInputs | None = None,
        dynamic: bool = False,
    ) -> dict[str, Any]:
        """`dynamic` is for a trace that gets its inputs from `trace`."""
        engine = self.engine
        store = engine.store
        workspace = engine.workspace
        with workspace.lock:
            if engine.is_closed:
                raise ClaretError(_CLOSED)
            if workspace.is_running:
                raise ClaretError("a callback cannot run the session that calls it, nor another of its group")
            self.runs = (self.runs + 1) % 2**31
            if self.before_run:
                self.before_run()
            has_files = bool(store.clock.files)
            while True:
                try:
                    workspace.is_running = engine.runtime is not None
                    if has_files:
                        store.check_files()
                    request = self._request(cache_key, trace, arrays)
                    results = engine.run(*request, next_inputs, self._dynamic if dynamic else None)
                    if has_files:
                        store.check_files()  # one may have been overwritten meanwhile
                    return results
                except MemoryError as error:
                    raise DeviceError(f"the host is out of memory ({error}); try a smaller batch") from error
                except HalfOverflowError as error:
                    if error.origin in self._overflowed:
                        raise
                    self._overflowed |= {error.origin}
                    engine.forget_plans()
                finally:
                    workspace.is_running = False

    def close(self) -> None:
        with self.engine.workspace.lock:
            if not self.engine.is_closed:
                if self._state_values and self.engine.workspace.users == 1:
                    self._state_values.close()
                self.engine.close()

    @contextmanager
    def using(self) -> Iterator[Engine]:
        with self.engine.workspace.lock:
            self._check_open()
            yield self.engine

    def _check_open(self) -> None:
        if self.engine.is_closed:
            raise ClaretError(_CLOSED)
