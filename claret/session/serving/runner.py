"""Runner: serves requests from any number of threads on a pool of sessions."""

import contextlib
import os
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from claret.errors import ClaretError, DeviceError, InputError
from claret.geometry import Array
from claret.runtime.model.model import ModelSource, load
from claret.runtime.opencl import devices
from claret.runtime.opencl.allocator import MemoryUse
from claret.session.core.arrays import Inputs, Outputs, copy_of
from claret.session.core.options import check_whole
from claret.session.core.session import Session
from claret.session.core.weights import NewWeights


class Runner:
    """Serves requests from many threads. The workers on one device share one copy of the weights.

    Args:
        model: As for `Session`.
        workers: How many requests are served at once.
        device: As for `Session`, or a list, over which the workers are dealt.
        queue_size: How many more requests can wait. By default two for each worker.
        **options: Those of `Session`.

    Example:
        >>> with claret.Runner("model.onnx", workers=2) as runner:
        ...     runner.submit({"x": x}).result()["output"].shape
        (12, 3)
    """

    def __init__(
        self,
        model: ModelSource,
        workers: int = 2,
        device: str | Sequence[str] | None = None,
        *,
        queue_size: int | None = None,
        **options: Any,
    ) -> None:
        workers = check_whole("workers", workers, 1)
        waiting = 2 * workers if queue_size is None else check_whole("queue_size", queue_size, 0)
        if refused := sorted({"state", "group"} & {name for name, value in options.items() if value}):
            raise InputError(f"a Runner's requests are independent, so it takes no `{refused[0]}`")
        requests = [device] if device is None or isinstance(device, str) else list(device)
        if not requests:
            raise InputError("device must name at least one device")
        places = [place for request in requests for place in devices.by_memory_node(devices.resolve(request), workers)]
        loaded = load(model)
        with contextlib.ExitStack() as opened:
            self._sessions = [
                opened.enter_context(Session(loaded, places[at % len(places)], **options)) for at in range(workers)
            ]
            opened.pop_all()
        self._idle: queue.SimpleQueue[Session] = queue.SimpleQueue()
        for session in self._sessions:
            self._idle.put(session)
        self._room = threading.Semaphore(workers + waiting)
        self._pool = ThreadPoolExecutor(workers, "claret")
        self._process = os.getpid()

    def submit(self, inputs: Inputs) -> "Future[Outputs]":
        """Blocks while the queue is full. Inputs are copied, so the caller may reuse them at once."""
        try:
            copied = copy_of(inputs, "the input")
        except Exception as error:  # it goes to its own request, as any other does
            refused: Future[Outputs] = Future()
            refused.set_exception(error)
            return refused
        return self._enqueue(copied)

    def run(self, inputs: Inputs) -> Outputs:
        """Submit a request, and wait for its outputs."""
        return self._enqueue(inputs).result()

    def update_weights(self, weights: NewWeights) -> None:
        """Every request sees the weights wholly before or wholly after this."""
        with contextlib.ExitStack() as paused:
            for session in self._sessions:
                paused.enter_context(session._core.using())
            for commit in [session._core.prepare_update(weights) for session in self._sessions]:
                commit()

    def weights(self) -> dict[str, Array]:
        """Copies of the weights."""
        return self._sessions[0].weights()

    def memory(self) -> list[MemoryUse]:
        """Each worker's."""
        return [session.memory() for session in self._sessions]

    def close(self, cancel: bool = False) -> None:
        """Serve the requests that are waiting, or cancel them, and then release everything."""
        self._pool.shutdown(cancel_futures=cancel)
        for session in self._sessions:
            session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(cancel=kind is KeyboardInterrupt)

    def _enqueue(self, inputs: Inputs) -> "Future[Outputs]":
        if os.getpid() != self._process:
            raise DeviceError("a Runner's threads do not survive fork; use multiprocessing's 'spawn' start method")
        self._room.acquire()
        try:
            future = self._pool.submit(self._serve, inputs)
        except RuntimeError:
            self._room.release()
            raise ClaretError("the runner is closed") from None
        future.add_done_callback(lambda _: self._room.release())
        return future

    def _serve(self, inputs: Inputs) -> Outputs:
        session = self._idle.get()
        try:
            return session.run(inputs)
        finally:
            self._idle.put(session)
