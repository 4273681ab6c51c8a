"""Runs a compiled plan."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from claret.cl_kernels.codegen.launch import STATUS_CLEAR
from claret.geometry import INT32, Array
from claret.runtime.ir.evaluate import compute
from claret.runtime.ir.graph import Graph
from claret.runtime.ir.leaves import INPUT, STATE
from claret.runtime.ir.node import Kind, Node, Values
from claret.runtime.ir.work import flops
from claret.runtime.opencl.runtime import Launches, Runtime
from claret.runtime.plan.binding import Binding, Step, Transfer
from claret.runtime.plan.state import StateStore
from claret.runtime.timeline import Timeline

_CLEAR = np.array([STATUS_CLEAR], INT32)
_SLOW_SECONDS = 0.25


@dataclass(frozen=True)
class RunOptions:
    timeline: Timeline | None = None
    # Called while a device with memory of its own computes, for the arrays that the next run will be given.
    next_inputs: Callable[[], list[Array]] | None = None


PLAIN_RUN = RunOptions()


def read_leaf(node: Node, inputs: Mapping[str, Array], store: StateStore) -> Array:
    return inputs[node.attrs["name"]] if node.op is INPUT else store.on_host(node.attrs["name"])


class HostReplay:
    """A plan that runs on numpy alone. Each value is dropped after its last reader."""

    def __init__(self, graph: Graph, steps: Sequence[Step], store: StateStore) -> None:
        self._store, self._options = store, PLAIN_RUN
        self._outputs, self._errors = graph.outputs, [check.error for check in graph.checks]
        self._checks = [(code, check.failed) for code, check in enumerate(graph.checks) if not check.failed.on_device]
        self._updates = {name: x for update in graph.updates for name, x in update.items() if not x.on_device}
        last_reader = {source: at for at, step in enumerate(steps) for source in _host_reads(step)}
        self._steps: list[tuple[Step, list[Node]]] = [(step, []) for step in steps]
        for source in last_reader.keys() - set(graph.results()):
            self._steps[last_reader[source]][1].append(source)

    def run(self, inputs: Mapping[str, Array], options: RunOptions = PLAIN_RUN) -> dict[str, Array]:
        values: Values = {}
        self._options = options
        with np.errstate(all="ignore"):
            for step, spent in self._steps:
                self._execute(step, values, inputs)
                for node in spent:
                    del values[node]
        failed = self._conclude(values)
        if failed != STATUS_CLEAR:
            raise self._errors[failed](lambda leaf: read_leaf(leaf, inputs, self._store))
        outputs = {name: np.array(values[node], order="C") for name, node in self._outputs.items()}
        if self._updates:
            self._store.assign({name: _owned(values[node]) for name, node in self._updates.items()})
        return outputs

    def _execute(self, step: Step, values: Values, inputs: Mapping[str, Array]) -> None:
        assert isinstance(step, Node)
        if step.op in (INPUT, STATE):
            values[step] = read_leaf(step, inputs, self._store)
        elif (timeline := self._options.timeline) and step.op.kind not in (Kind.LEAF, Kind.VIEW):
            origins = ((step.origin.node, step.origin.op),) if step.origin else ()
            with timeline.timing("numpy", step.op.name, origins, flops(step)):
                values[step] = compute(step, [values[source] for source in step.inputs])
        else:
            values[step] = compute(step, [values[source] for source in step.inputs])

    def _conclude(self, values: Values) -> int:
        """The number of the first check that failed."""
        return next((code for code, node in self._checks if values[node].any()), STATUS_CLEAR)


class DeviceReplay(HostReplay):
    """Adds launches and transfers. The host waits only where a numpy op needs a result, and at the end."""

    def __init__(self, graph: Graph, binding: Binding, store: StateStore, runtime: Runtime) -> None:
        super().__init__(graph, binding.steps, store)
        self._binding, self._runtime = binding, runtime
        self._prepared_at: int | None = None
        self._has_status = bool(binding.commit.calls) or any(check.failed.on_device for check in graph.checks)
        self._committed = [name for update in graph.updates for name, x in update.items() if x.on_device]
        self._last_launches = next((step for step in reversed(binding.steps) if isinstance(step, Launches)), None)
        self._arriving: set[Node] = set()
        self._slow = True  # until a run shows otherwise

    def run(self, inputs: Mapping[str, Array], options: RunOptions = PLAIN_RUN) -> dict[str, Array]:
        began, slow, self._slow = time.perf_counter(), self._slow, True
        with self._runtime.running(slow):
            self._prepare()
            if self._has_status:
                self._runtime.write(self._binding.status, _CLEAR)
            outputs = super().run(inputs, options)
        self._slow = time.perf_counter() - began > _SLOW_SECONDS
        return outputs

    def _prepare(self) -> None:
        since, store = self._prepared_at, self._store
        if since != store.clock:
            for work, names in self._binding.prepare:
                if since is None or store.changed_since(names, since):
                    self._runtime.enqueue(work)
            self._prepared_at = store.clock

    def _execute(self, step: Step, values: Values, inputs: Mapping[str, Array]) -> None:
        if isinstance(step, Launches):
            self._runtime.enqueue(step)
            if step is self._last_launches and self._options.next_inputs and self._runtime.uploader:
                self._runtime.flush()
                self._runtime.uploader.send_early(self._options.next_inputs())
            return
        if self._arriving and not self._arriving.isdisjoint(_host_reads(step)):
            self._wait()
        if not isinstance(step, Transfer):
            super()._execute(step, values, inputs)
        elif step.node.on_device:
            self._runtime.write(step.buffer, np.ascontiguousarray(values[step.node.inputs[0]]))
        else:
            values[step.node] = step.view.arrange(self._runtime.read(step.buffer, step.view.dtype, step.view.size))
            self._arriving.add(step.node)

    def _conclude(self, values: Values) -> int:
        failed = super()._conclude(values)
        if failed == STATUS_CLEAR and self._committed:
            self._runtime.pause_if_slow()  # so that Ctrl-C during the step leaves the state as it was
            self._store.note_device_writes(self._committed)
            self._runtime.enqueue(self._binding.commit)
        status = self._runtime.read(self._binding.status, INT32, 1) if self._has_status else _CLEAR
        self._wait()
        return min(failed, int(status[0]))

    def _wait(self) -> None:
        self._runtime.finish()
        self._arriving.clear()


def _host_reads(step: Step) -> list[Node]:
    if isinstance(step, Launches):
        return []
    node = step.node if isinstance(step, Transfer) else step
    return [source for source in node.inputs if not source.on_device]


def _owned(value: Array) -> Array:
    """A view may look into a caller's input."""
    return value if value.flags.owndata else value.copy(order="K")
