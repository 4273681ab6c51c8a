"""Gives each of PoCL's threads a core. Linux often wakes two on the same one, and parts them milliseconds later.

PoCL's own POCL_AFFINITY does not serve: it ignores the cores that the process may use, and children would inherit it.
"""

import contextlib
import itertools
import os
import threading
from collections.abc import Sequence


def native_threads() -> set[int]:
    """The process's threads that are not Python's; none where the system does not list them."""
    with contextlib.suppress(OSError):
        return set(map(int, os.listdir("/proc/self/task"))) - {thread.native_id for thread in threading.enumerate()}
    return set()


def pin(threads: set[int], workers: Sequence[int]) -> None:
    """Only if each driver has a worker for every core. Fewer must be free to avoid other work.

    Args:
        threads: Those that the drivers have started. A driver may have one besides its workers.
        workers: How many each driver has.
    """
    if not threads or "POCL_AFFINITY" in os.environ:
        return
    cores = sorted(os.sched_getaffinity(0))
    if set(workers) == {len(cores)} and 0 <= len(threads) - sum(workers) <= len(workers):
        with contextlib.suppress(OSError):
            for thread, core in zip(sorted(threads), itertools.cycle(cores)):
                os.sched_setaffinity(thread, {core})
