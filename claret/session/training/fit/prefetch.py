"""Reads ahead in threads, so that the device does not wait for files."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_THREADS = min(8, os.cpu_count() or 1)


def prefetch(read: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """`map`, with a result in the making for each thread. An error comes at its item's turn."""
    pool = ThreadPoolExecutor(_THREADS, "claret-reader")
    ahead = collections.deque[Future[_Result]]()
    try:
        for item in items:
            ahead.append(pool.submit(read, item))
            if len(ahead) > _THREADS:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
