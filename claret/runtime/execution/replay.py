"""Runs a plan. Whatever can be is decided beforehand, so that a run is one loop over bound functions."""

import functools
import operator
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from claret.cl_kernels.codegen.launch import STATUS_CLEAR
from claret.errors import ClaretError
from claret.geometry import INT32, Array, DType, inverse
from claret.runtime.execution.binding import Binding
from claret.runtime.execution.state import StateStore
from claret.runtime.ir.evaluate import LeafReader
from claret.runtime.ir.graph import SKIPPED
from claret.runtime.ir.leaves import INPUT, STATE
from claret.runtime.ir.node import Kind, Node
from claret.runtime.opencl.resident import DeviceArray
from claret.runtime.opencl.runtime import PartialCommitError, Runtime
from claret.runtime.plan import Compute, Download, Launches, Plan, Step, Upload
from claret.runtime.timeline import Timeline, record_span
from claret.symbolic import ShapeEnv, current, hint, is_symbolic

Feeds = Mapping[str, Any]  # arrays and DeviceArrays
NextInputs = Callable[[], list[Array]]  # gives the next run's arrays, while a device with memory of its own computes
Errors = Sequence[Callable[[LeafReader], ClaretError | None]]  # for each check's code, as in `Check`

_CLEAR, _SET = np.array([STATUS_CLEAR], INT32), np.zeros(1, INT32)
_SLOW_SECONDS = 0.25


class UnexplainedCheckError(Exception):
    """A check of a saved plan has failed. Only a trace can say what is wrong."""


class _Action(NamedTuple):
    function: Callable[..., Any]
    operands: Callable[[list[Any]], Sequence[Any]]  # picks them from the values
    result: int  # -1 for none
    dtype: DType | None  # to which the result is converted
    spent: list[int]  # the values that nothing reads after it


def read_leaf(node: Node, inputs: Feeds, store: StateStore) -> Array:
    return np.asarray(inputs[node.attrs["name"]]) if node.op is INPUT else store.on_host(node.attrs["name"])


class HostReplay:
    """A plan that runs on numpy alone. Each value is dropped after its last reader."""

    def __init__(self, plan: Plan, env: ShapeEnv | None, errors: Errors | None, store: StateStore) -> None:
        self.plan = plan
        self._env = env
        self._errors = errors
        self._store = store
        computed = [step for step in plan.steps if isinstance(step, Compute)]
        on_host = {value for step in computed for value in step.inputs}.union(plan.checks.values())
        self._inputs = [(x.attrs["name"], x.result, x.result in on_host) for x in computed if x.op is INPUT]
        self._invariant = [step for step in computed if step.is_invariant]
        self._ahead: list[Any] = []  # the values with which a run starts
        self._ahead_for: object = None

        steps = [x for x in plan.steps if not (isinstance(x, Compute) and (x.is_invariant or x.op is INPUT))]
        bound = list(self._bind(steps))
        self._steps = [step for step, _ in bound]
        self._actions = [action for _, action in bound]
        self._sized = [(at, x) for at, x in enumerate(self._steps) if isinstance(x, Compute) and is_symbolic(x.attrs)]
        results = Counter([*plan.outputs.values(), *plan.checks.values(), *plan.updates.values()])
        last_reader = {value: at for at, step in enumerate(self._steps) for value in _reads(step)}
        for value in last_reader.keys() - results.keys():
            self._actions[last_reader[value]].spent.append(value)
        downloaded = {step.result for step in steps if isinstance(step, Download)} - last_reader.keys()
        self._outputs = [
            (name, value, None if value in downloaded and results[value] == 1 else True)  # numpy's `copy`
            for name, value in plan.outputs.items()
        ]

    def run(
        self, inputs: Feeds, timeline: Timeline | None = None, next_inputs: NextInputs | None = None
    ) -> dict[str, Any]:
        with np.errstate(all="ignore"):
            if (now := (self._store.clock.changes, self._env and self._env.sizes)) != self._ahead_for:
                self._compute_ahead(now)
            values = self._ahead.copy()
            for name, value, is_read_here in self._inputs:
                values[value] = np.asarray(inputs[name]) if is_read_here else inputs[name]
            for function, operands, result, dtype, spent in self._timed(timeline) if timeline else self._actions:
                if dtype is None:
                    values[result] = function(*operands(values))
                else:
                    values[result] = np.asarray(function(*operands(values)), dtype)
                for value in spent:
                    values[value] = None
        failed = self._conclude(values)
        if failed != STATUS_CLEAR:
            self._raise_error(failed, inputs)
        outputs: dict[str, Any] = {}
        for name, value, copy in self._outputs:
            x = values[value]
            outputs[name] = x if type(x) is DeviceArray else np.array(x, order="C", copy=copy)
        if failed != STATUS_CLEAR:
            outputs[SKIPPED] = True
        elif self.plan.updates:
            self._store.clock.commits += 1
            self._store.assign({name: _own_copy(values[value]) for name, value in self.plan.updates.items()})
        return outputs

    def release(self) -> None:
        """Give up whatever device memory the plan holds."""

    def _bind(self, steps: Sequence[Step]) -> Iterator[tuple[Step | None, _Action]]:
        for step in steps:
            assert isinstance(step, Compute)
            yield step, self._action_of(step)

    def _action_of(self, step: Compute) -> _Action:
        return _Action(self._function_of(step), _picker(step.inputs), step.result, step.dtype, [])

    def _function_of(self, step: Compute) -> Callable[..., Any]:
        if step.op is STATE:
            return functools.partial(self._store.on_host, step.attrs["name"])
        assert step.op.numpy is not None, f"{step.op} has no numpy kernel"
        return functools.partial(step.op.numpy, **current(step.attrs)) if step.attrs else step.op.numpy

    def _compute_ahead(self, now: object) -> None:
        self._ahead_for = None
        for at, step in self._sized:
            self._actions[at] = self._actions[at]._replace(function=self._function_of(step))
        self._ahead = values = [None] * (self.plan.values + 1)  # the last takes the results that are none
        for step in self._invariant:
            operands = [values[value] for value in step.inputs]
            values[step.result] = np.asarray(self._function_of(step)(*operands), step.dtype)  # type: ignore[call-overload]
        self._ahead_for = now

    def _timed(self, timeline: Timeline) -> Iterator[_Action]:
        for step, action in zip(self._steps, self._actions, strict=True):
            if isinstance(step, Compute) and step.op.kind not in (Kind.LEAF, Kind.VIEW):
                timer = record_span(timeline, "numpy", step.op.name, step.origins, hint(step.flops))
                action = action._replace(function=timer(action.function))
            yield action

    def _conclude(self, values: list[Any]) -> int:
        """The code of the first check that failed."""
        for code, value in self.plan.checks.items():
            if values[value].any():
                return code
        return STATUS_CLEAR

    def _raise_error(self, code: int, inputs: Feeds) -> None:
        if self._errors is None:
            raise UnexplainedCheckError
        if error := self._errors[code](lambda leaf: read_leaf(leaf, inputs, self._store)):
            raise error


class DeviceReplay(HostReplay):
    """Adds launches and transfers. The host waits where a numpy op needs a result, and at the end."""

    def __init__(
        self,
        plan: Plan,
        env: ShapeEnv | None,
        errors: Errors | None,
        store: StateStore,
        runtime: Runtime,
        binding: Binding,
    ) -> None:
        self.binding = binding
        self._runtime = runtime
        self._has_status = bool(plan.commit or plan.checks_on_device)
        self._last_time: tuple[float, int] | None = None  # the seconds and flops of the last run, if it succeeded
        self._tried_at = -1  # the state's moves, when the commit was last tried
        self._commits_unseen = False  # whether the commit follows the other launches without a wait
        self._checks_arrive_late = False  # whether the host checks a value of the last downloads
        super().__init__(plan, env, errors, store)

    def run(
        self, inputs: Feeds, timeline: Timeline | None = None, next_inputs: NextInputs | None = None
    ) -> dict[str, Any]:
        began = time.perf_counter()
        runtime = self._runtime
        binding = self.binding
        last = self._last_time
        self._last_time = None
        flops = hint(self.plan.flops) + 1
        slow = not last or last[0] * max(1, flops / last[1]) > _SLOW_SECONDS
        runtime.timeline = timeline
        runtime.next_inputs = next_inputs
        try:
            runtime.begin(slow, flops)
            binding.bring_up_to_date(after_failure=not last)
            if self.plan.commit:
                self._prepare_commit(may_hurry=not (slow or timeline))
            if self._has_status:
                binding.upload(0, _CLEAR)
            if binding.large_downloads and not timeline:
                with binding.writing_to_arrays():
                    outputs = super().run(inputs)
            else:
                outputs = super().run(inputs, timeline)
        except BaseException as error:
            runtime.abandon(error)
            raise
        finally:
            runtime.next_inputs = None
        self._last_time = time.perf_counter() - began, flops
        return outputs

    def release(self) -> None:
        self.binding.release()

    def _bind(self, steps: Sequence[Step]) -> Iterator[tuple[Step | None, _Action]]:
        runtime = self._runtime
        binding = self.binding
        launches = iter(binding.launches)
        arriving = set[int]()
        is_packing = self.plan.packs_uploads
        for step in steps:
            if is_packing and isinstance(step, Launches | Download):
                is_packing = False
                yield None, _device_action(binding.send_packed)
            if not arriving.isdisjoint(_reads(step)):
                arriving.clear()
                yield None, _device_action(runtime.finish)
            if isinstance(step, Compute):
                yield step, self._action_of(step)
            elif isinstance(step, Upload):
                yield step, _device_action(functools.partial(binding.upload, step.buffer), step.value)
            elif isinstance(step, Download):
                arriving.add(step.result)
                axes = None if step.order == tuple(range(len(step.order))) else inverse(step.order)
                yield step, _device_action(functools.partial(binding.download, step, axes), result=step.result)
            else:
                assert isinstance(step, Launches)
                yield step, _device_action(functools.partial(runtime.enqueue, bound := next(launches)))
                if runtime.uploader and bound is binding.launches[-1]:
                    yield None, _device_action(runtime.send_next_inputs)
        self._checks_arrive_late = not arriving.isdisjoint(self.plan.checks.values())

    def _conclude(self, values: list[Any]) -> int:
        status = self._runtime.read(self.binding.buffers[0], INT32, 1) if self._has_status else _CLEAR
        if self._commits_unseen and super()._conclude(values) == STATUS_CLEAR:
            self._commit()  # its kernels read the status themselves
            self._store.clock.commits -= int(status[0]) != STATUS_CLEAR
            return int(status[0])
        self._runtime.finish()  # a failed launch or Ctrl-C, up to here, leaves the state as it was
        failed = min(super()._conclude(values), int(status[0])) if self.plan.checks else int(status[0])
        if failed == STATUS_CLEAR and self.plan.committed:
            self._commit()
        return failed

    def _commit(self) -> None:
        self._store.clock.commits += 1
        self._store.note_device_writes(self.plan.committed)
        try:
            self._runtime.commit(self.binding.commit)
        except PartialCommitError as error:
            self._store.clock.failure = str(error)
            self._store.check_consistent()

    def _prepare_commit(self, may_hurry: bool) -> None:
        is_tried = self._tried_at == self._store.clock.moves
        if not is_tried:
            self._try_commit()
        # Once a plan has run, a GPU's driver refuses a launch at once, or else loses all its memory anyway.
        is_gpu = self._runtime.device.type == "gpu"
        self._commits_unseen = is_tried and may_hurry and is_gpu and not self._checks_arrive_late

    def _try_commit(self) -> None:
        """A driver loads a kernel and backs its buffers at the first launch. That must not fail inside an update.

        With the status word set, the commit's kernels return at once.
        """
        runtime = self._runtime
        timeline, runtime.timeline = runtime.timeline, None
        try:
            runtime.write(self.binding.buffers[0], _SET)
            runtime.finish()
            runtime.enqueue(self.binding.commit)
            runtime.finish()
        finally:
            runtime.timeline = timeline
        self._tried_at = self._store.clock.moves


def _device_action(function: Callable[..., Any], *inputs: int, result: int = -1) -> _Action:
    return _Action(function, _picker(inputs), result, None, [])


def _picker(inputs: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """itemgetter gives a sequence for several positions, or for a slice."""
    if len(inputs) > 1:
        return operator.itemgetter(*inputs)
    return operator.itemgetter(slice(inputs[0], inputs[0] + 1) if inputs else slice(0))


def _reads(step: Step | None) -> Sequence[int]:
    return step.inputs if isinstance(step, Compute) else [step.value] if isinstance(step, Upload) else ()


def _own_copy(value: Array) -> Array:
    """A view may look into a caller's input."""
    return value if value.flags.owndata else value.copy(order="K")
