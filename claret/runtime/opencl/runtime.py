"""One session's in-order queue and allocator on a device."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import numpy as np

from claret.cl_kernels.codegen.launch import EVERY_STEP
from claret.errors import DeviceError, InputError
from claret.geometry import Array, DType, Shape, ceil_div
from claret.runtime.opencl import driver, events
from claret.runtime.opencl.allocator import Allocator, Buffer
from claret.runtime.opencl.devices import Device, handle_of, lanes_of
from claret.runtime.opencl.programs import programs_for
from claret.runtime.opencl.resident import DeviceArray, buffer_of
from claret.runtime.opencl.uploads import Uploader
from claret.runtime.plan import Call, Origins
from claret.runtime.timeline import Span, Timeline
from claret.symbolic import current, hint

if TYPE_CHECKING:
    from claret.cl_kernels.backend import Backend

_Arguments = tuple[Any, tuple[int], tuple[int]]  # a kernel, with its global and local size

# A system resets a GPU whose launch takes 2 seconds. This is a quarter of a second at a tenth of the peak, at 1 GHz.
_MOST_FLOPS_FOR_A_LANE = 5 * 10**7


class GroupTooLargeError(DeviceError):
    """A kernel needs so many registers that the device cannot run as large a work-group of it as of others."""

    def __init__(self, device: Device, call: Call, allowed: int) -> None:
        super().__init__(f"{device} runs {call.name} in groups of at most {allowed}, not {call.group_size}")
        self.allowed = allowed


class PartialCommitError(DeviceError):
    """Some of the launches that write state have run, and the others will not."""


class BoundCalls(NamedTuple):
    """Calls whose kernels have their arguments."""

    described: Sequence[Call]
    calls: list[_Arguments]
    repeats: int = 1

    @property
    def steps(self) -> list[Call]:
        return [step for call in self.described for step in call.steps or [call]]

    def resize(self) -> None:
        """Remake the calls for the sizes of this run."""
        for at, call in enumerate(self.described):
            if type(call.groups) is not int:
                self.calls[at] = _with_sizes(self.calls[at][0], call)

    def single_calls(self) -> Iterator[_Arguments]:
        """A call for each of the `steps`, to be made before the next is asked for."""
        for described, call in zip(self.described, self.calls, strict=True):
            if not described.steps:
                yield call
                continue
            try:
                for step in range(len(described.steps)):
                    call[0].set_arg(0, np.int32(step))
                    yield call
            finally:
                call[0].set_arg(0, EVERY_STEP)


class Runtime:
    def __init__(self, device: Device, backend: "Backend | Callable[[], Backend]") -> None:
        """A back end that is given as a function is made when a plan first has to be compiled."""
        import pyopencl as cl

        self.device = device
        self.has_own_backend = False  # whether a caller has replaced it, as the tuner does
        self.timeline: Timeline | None = None
        self.next_inputs: Callable[[], list[Array]] | None = None
        self._backend = backend
        self._cl = cl
        try:
            self.programs = programs_for(device)
            self._queue = cl.CommandQueue(self.programs.context)
        except cl.Error as error:
            raise DeviceError(f"{device} could not be opened: {error}") from error
        self.allocator = Allocator(device, self._queue)
        self.uploader = Uploader(device, self.programs.context, self.allocator) if device.discrete else None
        self._launch = functools.partial(cl.enqueue_nd_range_kernel, self._queue)
        self._is_coherent = device.is_coherent
        # The events that `finish` has yet to check, with what they stand for. A transfer's keeps its array alive.
        self._in_flight: list[tuple[list[Any], Sequence[Call | str]]] = []
        self._reads: list[tuple[Array, Buffer]] = []  # what `finish` copies by itself, from a coherent device
        self._timed: list[tuple[Any, Span]] = []
        self._slow = self._abandoned = False
        self._lanes = lanes_of(device) if device.type != "cpu" else 0
        self._most_flops = self._lanes * _MOST_FLOPS_FOR_A_LANE or math.inf  # of one launch
        self._is_long = False  # whether the work may have a launch that must be cut into parts
        self._launched = False  # since the last wait that was open to Ctrl-C
        driver.never_release_in_a_fork(self)

    @property
    def backend(self) -> "Backend":
        if callable(self._backend):
            self._backend = self._backend()
        return self._backend

    @backend.setter
    def backend(self, backend: "Backend") -> None:
        self._backend = backend
        self.has_own_backend = True

    def limit_groups(self, largest: int) -> None:
        self._backend = replace(self.backend, target=replace(self.backend.target, largest_group=largest))

    def bind(self, calls: Sequence[Call], buffers: Mapping[int, Buffer], repeats: int = 1) -> BoundCalls:
        """The caller keeps the buffers allocated for as long as it may enqueue the result."""
        bound = []
        for call in calls:
            kernel = self.programs.kernel(call.digest, call.name)
            if call.group_size > 1 and (allowed := self._largest_group_of(kernel)) < call.group_size:
                raise GroupTooLargeError(self.device, call, allowed)
            if call.standalone and kernel.num_args != len(call.arguments):
                count = len(call.arguments)
                raise InputError(f"the kernel {call.name} has {kernel.num_args} parameters, but gets {count}")
            for position, argument in enumerate(call.arguments):
                kernel.set_arg(position, buffers[argument].handle if type(argument) is int else argument)
            bound.append(_with_sizes(kernel, call))
        return BoundCalls(calls, bound, repeats)

    def enqueue(self, launches: BoundCalls) -> None:
        self._launched = True
        if self._reads:
            self._enqueue_reads()
        for _ in range(launches.repeats):
            # No bytecode runs between the launches. That is fast, and Ctrl-C cannot cut a weight update in two.
            if self._is_long:
                self._enqueue_in_parts(launches)
            elif self.timeline is None:
                self._in_flight.append((list(itertools.starmap(self._launch, launches.calls)), launches.described))
            else:
                self._enqueue_timed(launches)

    def _enqueue_timed(self, launches: BoundCalls) -> None:
        now = time.perf_counter_ns()
        started = list(itertools.starmap(self._timed_launch, launches.single_calls()))
        self._in_flight.append((started, launches.steps))
        for event, call in zip(started, launches.steps, strict=True):
            self._timed.append((event, _span(call, now)))

    def _enqueue_in_parts(self, launches: BoundCalls) -> None:
        """Each part is a run of whole work-groups, so the bits are the same. A watchdog times each flush by itself."""
        work: dict[Origins, int] = {}  # one launch has the flops of all that share its nodes
        for call in launches.described:
            work[call.origins] = max(work.get(call.origins, 0), hint(call.flops))
        unflushed = 0
        for call, arguments in zip(launches.described, launches.calls, strict=True):
            parts = self._parts_of(call, work[call.origins])
            for part in parts:
                if len(parts) > 1:
                    self._enqueue_part(call, arguments[0], part)
                elif self.timeline:
                    self._enqueue_timed(BoundCalls([call], [arguments]))
                else:
                    self._in_flight.append(([self._launch(*arguments)], [call]))
                unflushed += work[call.origins] // len(parts)
                if unflushed > self._most_flops / 2:
                    self._current_queue.flush()
                    unflushed = 0

    def _parts_of(self, call: Call, flops: int) -> list[range]:
        """A part that leaves most of the device idle would end no sooner."""
        groups = hint(call.groups)
        if flops <= self._most_flops or call.standalone or call.steps or not groups:
            return [range(groups)]
        length = max(int(groups * self._most_flops / flops), ceil_div(self._lanes, call.group_size))
        return [range(first, min(first + length, groups)) for first in range(0, groups, length)]

    def _enqueue_part(self, call: Call, kernel: Any, groups: range) -> None:
        now = time.perf_counter_ns()
        launch = self._timed_launch if self.timeline else self._launch
        size = call.group_size
        event = launch(kernel, (len(groups) * size,), (size,), (groups.start * size,))
        self._in_flight.append(([event], [call]))
        if self.timeline:
            self._timed.append((event, _span(call, now, len(groups), hint(call.groups))))

    def commit(self, launches: BoundCalls) -> None:
        """Run launches that write state in place, each independent of the others. Those that fail get a second try."""
        self._slow = self._is_long = False  # they are short, and must not be left in flight
        left = launches if self.timeline else self._failures_of(launches)  # it also ends all earlier work
        if not left.calls:
            return
        try:
            if self.timeline or len(left.calls) < len(launches.calls):
                self.enqueue(left)
                self.finish()
                return
        except (DeviceError, self._cl.Error) as error:
            raise self._partial_commit(error) from error
        raise events.explain(self.device, f"{_title(left.described[0])} could not be run on {self.device}")

    def _partial_commit(self, error: Exception) -> PartialCommitError:
        cause = error if isinstance(error, DeviceError) else events.driver_error(self.device, error)
        return PartialCommitError(f"{self.device} failed in the middle of an update ({cause})")

    def _failures_of(self, launches: BoundCalls) -> BoundCalls:
        self._enqueue_reads()
        started: list[Any] = []
        with contextlib.suppress(self._cl.Error):
            started.extend(itertools.starmap(self._launch, launches.calls))
        try:
            self.finish()
        except (DeviceError, self._cl.Error) as error:
            raise self._partial_commit(error) from error
        failed = [at for at, status in enumerate(map(events.status_of, started)) if status < 0]
        failed += range(len(started), len(launches.calls))
        return BoundCalls([launches.described[at] for at in failed], [launches.calls[at] for at in failed])

    def write(self, buffer: Buffer, value: Array | DeviceArray) -> None:
        """The value must stay unchanged until `finish`."""
        if not value.nbytes:
            return
        if self._reads:
            self._enqueue_reads()
        if self.holds(value):
            self._copy_on_device(buffer.handle, buffer_of(value), value.nbytes)
        elif self._is_coherent and not (self._in_flight or self.timeline):
            memory = self.allocator.memory_of(buffer) if buffer.memory is None else buffer.memory
            np.ndarray(value.shape, value.dtype, memory)[...] = value
        elif self.uploader:
            for event in self.uploader.write(self._current_queue, buffer, np.ascontiguousarray(value)):
                self._track(event, "upload")
        else:
            array = np.ascontiguousarray(value)
            self._track(self._cl.enqueue_copy(self._current_queue, buffer.handle, array, is_blocking=False), "upload")

    def holds(self, value: object) -> TypeGuard[DeviceArray]:
        return isinstance(value, DeviceArray) and buffer_of(value).context == self.programs.context

    def write_rows(self, buffer: Buffer, value: DeviceArray, axis: int, room: int) -> None:
        """Copy a value that it `holds` into a row-major tensor that is longer along one axis."""
        if value.nbytes:
            rows = math.prod(value.shape[:axis])
            width = value.nbytes // rows
            copy = self._cl.enqueue_copy(
                self._current_queue, buffer.handle, buffer_of(value), src_origin=(0, 0), dst_origin=(0, 0),
                region=(width, rows), src_pitches=(width,), dst_pitches=(width // value.shape[axis] * room,),
            )  # fmt: skip
            self._track(copy, "copy on the device")

    def keep(self, buffer: Buffer, dtype: DType, shape: Shape) -> DeviceArray:
        """A copy that stays on the device, and is ready by the time that `finish` returns."""
        nbytes = math.prod(shape) * dtype.itemsize
        kept = DeviceArray(current(shape), dtype, self.allocator.allocate_unpooled(nbytes))
        if nbytes:
            self._copy_on_device(buffer_of(kept), buffer.handle, nbytes)
        return kept

    def read(self, buffer: Buffer, dtype: DType, count: int, into: Array | None = None) -> Array:
        """The array is filled by the time that `finish` returns. Nothing is copied into a buffer's own array."""
        array = np.empty(count, dtype) if into is None else into
        if count:
            self._reads.append((array, buffer))
            if not self._is_coherent or self.timeline or into is not None:
                self._enqueue_reads()
        return array

    def send_next_inputs(self) -> None:
        if self.next_inputs and self.uploader:
            self._current_queue.flush()
            self.uploader.send_early(self.next_inputs())

    def pause_if_slow(self) -> None:
        if self._slow and self._launched:
            marker = self._cl.enqueue_marker(self._current_queue)
            self._current_queue.flush()
            events.wait_interruptibly(marker)
            self._launched = False

    def finish(self) -> None:
        """Wait for all work. If any of it has failed, that is a DeviceError."""
        if self._slow:
            self.pause_if_slow()
        try:
            self._current_queue.finish()
        finally:
            in_flight = self._in_flight
            reads = self._reads
            timed = self._timed
            self._in_flight = []
            self._reads = []
            self._timed = []
            self._abandoned = False
        if self.uploader:
            self.uploader.recycle()
        for ended, described in in_flight:
            if (at := events.first_failed(ended)) is not None:
                driver.check_usable(self._queue)  # or an earlier context's failure would be laid on the new one
                raise events.failure(self.device, _title(described[at]), ended[at])
        for array, buffer in reads:
            memory = self.allocator.memory_of(buffer) if buffer.memory is None else buffer.memory
            array[:] = np.ndarray(array.shape, array.dtype, memory)
        if timed and self.timeline:
            first, span = timed[0]
            to_host = span.start - first.profile.queued
            for event, span in timed:
                start, end = event.profile.start, event.profile.end
                self.timeline.spans.append(replace(span, start=start + to_host, duration=end - start))

    def begin(self, slow: bool, flops: int = 0) -> None:
        """Start some work, and pass any error of it to `abandon`. The wait for `slow` work is open to Ctrl-C."""
        driver.check_usable(self._queue)
        if self._abandoned or self.timeline:
            self._slow = True
            self._drain()
            self._queue.finish()
        self._slow = slow
        self._is_long = flops > self._most_flops

    def abandon(self, error: BaseException) -> None:
        """Leaves no work in flight, except after Ctrl-C, and raises a driver's error as claret's."""
        if driver.is_forked():
            return
        self._abandoned = True
        self._reads = []
        if not isinstance(error, KeyboardInterrupt):
            self._drain()
        if isinstance(error, self._cl.Error):
            driver.check_usable(self._queue)
            raise events.driver_error(self.device, error) from error

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            self.begin(slow=True)
            yield
        except BaseException as error:
            self.abandon(error)
            raise

    def close(self) -> None:
        if driver.is_forked():
            return
        if not self._abandoned:  # otherwise the driver frees each buffer when the kernels that use it have ended
            self._drain()
        if self.uploader:
            self.uploader.close()
        self.allocator.close()

    @property
    def _current_queue(self) -> Any:
        return self._queue if self.timeline is None else self._timed_queue

    @functools.cached_property
    def _timed_queue(self) -> Any:
        """A second queue, since timing costs every launch a little."""
        return self._cl.CommandQueue(self.programs.context, None, self._cl.command_queue_properties.PROFILING_ENABLE)

    @functools.cached_property
    def _timed_launch(self) -> Any:
        return functools.partial(self._cl.enqueue_nd_range_kernel, self._timed_queue)

    def _drain(self) -> None:
        """Wait for work whose results nobody wants."""
        with contextlib.suppress(DeviceError, self._cl.Error):
            self.finish()

    def _enqueue_reads(self) -> None:
        """As commands, since later ones may write to their buffers."""
        reads, self._reads = self._reads, []
        for array, buffer in reads:
            self.pause_if_slow()  # nothing can interrupt the wait for a copy in flight, not even the process's exit
            self._track(self._cl.enqueue_copy(self._current_queue, array, buffer.handle, is_blocking=False), "download")

    def _copy_on_device(self, target: Any, source: Any, nbytes: int) -> None:
        self._track(self._cl.enqueue_copy(self._current_queue, target, source, byte_count=nbytes), "copy on the device")

    def _track(self, event: Any, direction: str) -> None:
        self._in_flight.append(([event], [direction]))
        if self.timeline:
            self._timed.append((event, Span("transfer", direction, time.perf_counter_ns(), 0)))

    def _largest_group_of(self, kernel: Any) -> int:
        return int(kernel.get_work_group_info(self._cl.kernel_work_group_info.WORK_GROUP_SIZE, handle_of(self.device)))


def _with_sizes(kernel: Any, call: Call) -> _Arguments:
    return kernel, (hint(call.groups) * call.group_size,), (call.group_size,)


def _span(call: Call, start: int, groups: int = 1, of: int = 1) -> Span:
    """A part of a launch has its share of the flops and bytes."""
    flops = hint(call.flops) * groups // of
    nbytes = sum(current(call.buffer_bytes)) * groups // of
    return Span("kernel", call.name, start, 0, call.origins, flops, call.shape_key, nbytes)


def _title(command: Call | str) -> str:
    if isinstance(command, str):
        return f"a transfer ({command})"
    origins = (command.steps[0] if command.steps else command).origins
    return f"the kernel {command.name}" + "".join(f" of {op} node {node!r}" for node, op in origins[:1])
