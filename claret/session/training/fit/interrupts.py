"""Keeps Ctrl-C from falling between a step's update and the record of it."""

import signal
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def handling(number: signal.Signals, handler: Callable[..., object]) -> Iterator[None]:
    """Only the main thread hears signals."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL if before is None else before)


@contextmanager
def finishing(version: Callable[[], Hashable] | None = None) -> Iterator[None]:
    """Ctrl-C waits for the end of the block once `version` has changed in it; without a `version`, from its start."""
    usual = signal.getsignal(signal.SIGINT)
    first = version and version()
    if not callable(usual):
        yield
        return
    deferred: list[Any] = []

    def on_interrupt(*arguments: Any) -> None:
        if version and version() == first:
            usual(*arguments)
        else:
            deferred.append(arguments)

    with handling(signal.SIGINT, on_interrupt):
        yield
    for arguments in deferred:
        usual(*arguments)
