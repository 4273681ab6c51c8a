"""Runs a compiled plan."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from claret.cl_kernels.codegen.launch import STATUS_CLEAR
from claret.geometry import INT32, Array
from claret.runtime.execution.binding import Binding, Step, Transfer
from claret.runtime.execution.state import StateStore
from claret.runtime.ir.evaluate import compute
from claret.runtime.ir.graph import SKIPPED, Graph
from claret.runtime.ir.host import DOWNLOAD
from claret.runtime.ir.leaves import INPUT, STATE
from claret.runtime.ir.node import Kind, Node
from claret.runtime.ir.work import flops
from claret.runtime.opencl.resident import DeviceArray
from claret.runtime.opencl.runtime import Launches, PartialCommitError, Runtime
from claret.runtime.timeline import Timeline, record_span

Feeds = Mapping[str, Any]  # arrays and DeviceArrays
_Values = dict[Node, Any]

_CLEAR, _SET = np.array([STATUS_CLEAR], INT32), np.zeros(1, INT32)
_SLOW_SECONDS = 0.25


@dataclass(frozen=True)
class RunOptions:
    timeline: Timeline | None = None
    # Called while a device with memory of its own computes, for the arrays that the next run will be given.
    next_inputs: Callable[[], list[Array]] | None = None


PLAIN_RUN = RunOptions()


def read_leaf(node: Node, inputs: Feeds, store: StateStore) -> Array:
    return np.asarray(inputs[node.attrs["name"]]) if node.op is INPUT else store.on_host(node.attrs["name"])


class HostReplay:
    """A plan that runs on numpy alone. Each value is dropped after its last reader."""

    def __init__(self, graph: Graph, steps: Sequence[Step], store: StateStore) -> None:
        self._store = store
        self._outputs = graph.outputs
        self._errors = [check.error for check in graph.checks]
        self._checks = [(code, check.failed) for code, check in enumerate(graph.checks) if not check.failed.on_device]
        self._updates = {name: x for update in graph.updates for name, x in update.items() if not x.on_device}
        self._kept = {node for name in graph.resident if (node := graph.outputs[name]).op is DOWNLOAD}
        results = Counter(graph.results())
        self._unshared = {name for name, x in graph.outputs.items() if x.op is DOWNLOAD and results[x] == 1}
        last_reader = {source: at for at, step in enumerate(steps) for source in _host_reads(step)}
        self._steps: list[tuple[Step, list[Node]]] = [(step, []) for step in steps]
        for source in last_reader.keys() - set(graph.results()):
            self._steps[last_reader[source]][1].append(source)
        self._unshared -= {name for name, x in graph.outputs.items() if x in last_reader}
        self._kept -= {*last_reader, *(node for name, node in graph.outputs.items() if name not in graph.resident)}

    def run(self, inputs: Feeds, options: RunOptions = PLAIN_RUN) -> dict[str, Any]:
        values: _Values = {}
        with np.errstate(all="ignore"):
            for step, spent in self._steps:
                self._execute(step, values, inputs, options)
                for node in spent:
                    del values[node]
        failed = self._conclude(values)
        if failed != STATUS_CLEAR and (
            error := self._errors[failed](lambda leaf: read_leaf(leaf, inputs, self._store))
        ):
            raise error
        outputs = {name: _fresh(values[node], name in self._unshared) for name, node in self._outputs.items()}
        if failed != STATUS_CLEAR:
            outputs[SKIPPED] = True
        elif self._updates:
            self._store.clock.commits += 1
            self._store.assign({name: _own_copy(values[node]) for name, node in self._updates.items()})
        return outputs

    def release(self) -> None:
        """Give up whatever device memory the plan holds."""

    def _execute(self, step: Step, values: _Values, inputs: Feeds, options: RunOptions) -> None:
        assert isinstance(step, Node)
        if step.op is INPUT:
            values[step] = inputs[step.attrs["name"]]
        elif step.op is STATE:
            values[step] = self._store.on_host(step.attrs["name"])
        elif options.timeline and step.op.kind not in (Kind.LEAF, Kind.VIEW):
            origins = ((step.origin.node, step.origin.op),) if step.origin else ()
            with record_span(options.timeline, "numpy", step.op.name, origins, flops(step)):
                values[step] = compute(step, [np.asarray(values[source]) for source in step.inputs])
        else:
            values[step] = compute(step, [np.asarray(values[source]) for source in step.inputs])

    def _conclude(self, values: _Values) -> int:
        """The number of the first check that failed."""
        return next((code for code, node in self._checks if np.any(values[node])), STATUS_CLEAR)


class DeviceReplay(HostReplay):
    """Adds launches and transfers. The host waits where a numpy op needs a result, and at the end."""

    def __init__(self, graph: Graph, binding: Binding, store: StateStore, runtime: Runtime) -> None:
        super().__init__(graph, binding.steps, store)
        self.binding = binding
        self._runtime = runtime
        self._has_status = bool(binding.commit.calls) or any(check.failed.on_device for check in graph.checks)
        self._committed = [name for update in graph.updates for name, x in update.items() if x.on_device]
        self._last_launches = next((step for step in reversed(binding.steps) if isinstance(step, Launches)), None)
        self._arriving: set[Node] = set()
        self._arrays: dict[Node, Array] = {}  # of downloads that the kernels write where they belong
        self._last_time: tuple[float, int] | None = None  # the seconds and flops of the last run, if it succeeded
        self._tried_at = -1  # the state's moves, when the commit was last tried
        self._commits_unseen = False  # whether the commit follows the other launches without a wait
        self._checked = {node for _, node in self._checks}

    def run(self, inputs: Feeds, options: RunOptions = PLAIN_RUN) -> dict[str, Any]:
        began = time.perf_counter()
        last = self._last_time
        self._last_time = None
        flops = self.binding.flops + 1
        slow = not last or last[0] * max(1, flops / last[1]) > _SLOW_SECONDS
        with self._runtime.running(slow):
            self.binding.bring_up_to_date(after_failure=not last)
            is_tried = self._tried_at == self._store.clock.moves
            if self.binding.commit.calls and not is_tried:
                self._try_commit()
            # Once a plan has run, a GPU's driver refuses a launch at once, or else loses all its memory anyway.
            self._commits_unseen = is_tried and not (slow or options.timeline) and self._runtime.device.type == "gpu"
            if self._has_status:
                self._runtime.write(self.binding.status, _CLEAR)
            with self.binding.writing_to_arrays(self._kept) as self._arrays:
                outputs = super().run(inputs, options)
        self._last_time = time.perf_counter() - began, flops
        return outputs

    def release(self) -> None:
        self.binding.release()

    def _execute(self, step: Step, values: _Values, inputs: Feeds, options: RunOptions) -> None:
        runtime = self._runtime
        if isinstance(step, Launches):
            runtime.enqueue(step)
            if step is self._last_launches and options.next_inputs and runtime.uploader:
                runtime.flush()
                runtime.uploader.send_early(options.next_inputs())
            return
        if self._arriving and not self._arriving.isdisjoint(_host_reads(step)):
            self._wait()
        if not isinstance(step, Transfer):
            super()._execute(step, values, inputs, options)
            return
        node = step.node
        view = step.view
        buffer = self.binding.buffers[step.view.storage]
        if node.on_device:
            runtime.write(buffer, values[node.inputs[0]])
        elif node in self._kept:
            values[node] = runtime.keep(buffer, view.dtype, view.shape)
        else:
            values[node] = view.arrange(runtime.read(buffer, view.dtype, view.size, self._arrays.pop(node, None)))
            self._arriving.add(node)

    def _conclude(self, values: _Values) -> int:
        status = self._runtime.read(self.binding.status, INT32, 1) if self._has_status else _CLEAR
        if (
            self._commits_unseen
            and self._checked.isdisjoint(self._arriving)
            and super()._conclude(values) == STATUS_CLEAR
        ):
            self._commit()  # its kernels read the status themselves
            self._store.clock.commits -= int(status[0]) != STATUS_CLEAR
            return int(status[0])
        self._wait()  # a failed launch or Ctrl-C, up to here, leaves the state as it was
        failed = min(super()._conclude(values), int(status[0]))
        if failed == STATUS_CLEAR and self._committed:
            self._commit()
        return failed

    def _commit(self) -> None:
        self._store.clock.commits += 1
        self._store.note_device_writes(self._committed)
        try:
            self._runtime.commit(self.binding.commit)
        except PartialCommitError as error:
            self._store.clock.failure = str(error)
            self._store.check_consistent()
        self._arriving.clear()

    def _try_commit(self) -> None:
        """A driver loads a kernel and backs its buffers at the first launch. That must not fail inside an update.

        With the status word set, the commit's kernels return at once.
        """
        runtime = self._runtime
        timeline, runtime.timeline = runtime.timeline, None
        try:
            runtime.write(self.binding.status, _SET)
            runtime.finish()
            runtime.enqueue(self.binding.commit)
            runtime.finish()
        finally:
            runtime.timeline = timeline
        self._tried_at = self._store.clock.moves

    def _wait(self) -> None:
        self._runtime.finish()
        self._arriving.clear()


def _host_reads(step: Step) -> list[Node]:
    if isinstance(step, Launches):
        return []
    node = step.node if isinstance(step, Transfer) else step
    return [source for source in node.inputs if not source.on_device]


def _fresh(value: Any, is_new: bool) -> Any:
    return value if isinstance(value, DeviceArray) else np.array(value, order="C", copy=None if is_new else True)


def _own_copy(value: Array) -> Array:
    """A view may look into a caller's input."""
    return value if value.flags.owndata else value.copy(order="K")
