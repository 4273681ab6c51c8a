"""Runs a compiled plan."""

from collections.abc import Mapping, Sequence

import numpy as np

from claret.cl_kernels.codegen.launch import STATUS_CLEAR
from claret.geometry import INT32, Array
from claret.runtime.ir.evaluate import compute
from claret.runtime.ir.graph import Graph
from claret.runtime.ir.leaves import INPUT, STATE
from claret.runtime.ir.node import Node, Values
from claret.runtime.opencl.runtime import Runtime
from claret.runtime.plan.binding import Binding, Step, Transfer
from claret.runtime.plan.state import StateStore

_CLEAR = np.array([STATUS_CLEAR], INT32)


def read_leaf(node: Node, inputs: Mapping[str, Array], store: StateStore) -> Array:
    return inputs[node.attrs["name"]] if node.op is INPUT else store.on_host(node.attrs["name"])


class HostReplay:
    """A plan that runs on numpy alone. Each value is dropped after its last reader."""

    def __init__(self, graph: Graph, steps: Sequence[Step], store: StateStore) -> None:
        self._store = store
        self._outputs, self._errors = graph.outputs, [check.error for check in graph.checks]
        self._checks = [(code, check.failed) for code, check in enumerate(graph.checks) if not check.failed.on_device]
        self._updates = {name: x for update in graph.updates for name, x in update.items() if not x.on_device}
        last_reader = {source: at for at, step in enumerate(steps) for source in _host_reads(step)}
        self._steps: list[tuple[Step, list[Node]]] = [(step, []) for step in steps]
        for source in last_reader.keys() - set(graph.results()):
            self._steps[last_reader[source]][1].append(source)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        values: Values = {}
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
        self._has_status = bool(binding.commit) or any(check.failed.on_device for check in graph.checks)
        self._committed = [name for update in graph.updates for name, x in update.items() if x.on_device]
        self._arriving: set[Node] = set()

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        with self._runtime.running():
            self._prepare()
            if self._has_status:
                self._runtime.write(self._binding.status, _CLEAR)
            return super().run(inputs)

    def _prepare(self) -> None:
        since, store = self._prepared_at, self._store
        if since != store.clock:
            stale = (
                work for work, names in self._binding.prepare if since is None or store.changed_since(names, since)
            )
            self._runtime.enqueue(list(stale))
            self._prepared_at = store.clock

    def _execute(self, step: Step, values: Values, inputs: Mapping[str, Array]) -> None:
        if isinstance(step, list):
            self._runtime.enqueue(step)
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
            self._store.note_device_writes(self._committed)
            self._runtime.enqueue(self._binding.commit)
        status = self._runtime.read(self._binding.status, INT32, 1) if self._has_status else _CLEAR
        self._wait()
        return min(failed, int(status[0]))

    def _wait(self) -> None:
        self._runtime.finish()
        self._arriving.clear()


def _host_reads(step: Step) -> list[Node]:
    if isinstance(step, list):
        return []
    node = step.node if isinstance(step, Transfer) else step
    return [source for source in node.inputs if not source.on_device]


def _owned(value: Array) -> Array:
    """A view may look into a caller's input."""
    return value if value.flags.owndata else value.copy(order="K")
