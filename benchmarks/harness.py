"""The one method behind every race in docs/performance.md.

Each engine gets a process of its own, so that spinning thread pools do not disturb each other, and the engines take
turns. A process's time is the mean over its calls after the warm-up, so a pause for a new size counts. An engine's
figures are the best of its processes, since other tenants of a machine only ever add time.
"""

import itertools
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

ROUNDS, WARM_UP = 3, 3
LEAST_CALLS, LEAST_SECONDS = 10, 2
T = TypeVar("T")
Calls = Iterator[Callable[[], Any]]
Engine = Callable[[], Calls]  # a generator function that can be pickled; it opens its model and yields its calls


@dataclass(frozen=True)
class Measurement:
    seconds: float
    seconds_to_first_result: float
    megabytes: int  # the process's peak
    results: list[np.ndarray]  # of the warm-up, to compare with the peer's


def repeat(calls: Iterable[Callable[[], Any]]) -> Calls:
    """Cycles through calls of one size until there are enough to time."""
    cycle = itertools.cycle(calls)
    yield from itertools.islice(cycle, WARM_UP)
    deadline = time.perf_counter() + LEAST_SECONDS
    yield from itertools.islice(cycle, LEAST_CALLS)
    yield from itertools.takewhile(lambda _: time.perf_counter() < deadline, cycle)


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(engine: Engine) -> Measurement:
    opened = time.perf_counter()
    starts, ends, results = [], [], []
    for call in engine():
        starts.append(time.perf_counter())
        result = call()
        ends.append(time.perf_counter())
        if len(results) < WARM_UP:
            results.append(np.ravel(result)[:50_000].copy())
    seconds = statistics.mean(np.subtract(ends, starts)[WARM_UP:])
    return Measurement(seconds, ends[0] - opened, round(megabytes("VmHWM")), results)


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), warnings.simplefilter, ("ignore",)) as pool:
        return pool.submit(function, *arguments).result()


def race(engines: Mapping[str, Engine], rounds: int = ROUNDS) -> dict[str, Measurement]:
    runs: dict[str, list[Measurement]] = {name: [] for name in engines}
    for _, (name, engine) in itertools.product(range(rounds), engines.items()):
        runs[name].append(in_new_process(measure, engine))
    return {
        name: Measurement(
            min(run.seconds for run in done),
            min(run.seconds_to_first_result for run in done),
            min(run.megabytes for run in done),
            done[0].results,
        )
        for name, done in runs.items()
    }


def start_seconds(commands: Mapping[str, list[Any]], rounds: int = ROUNDS) -> dict[str, tuple[float, float]]:
    """For each engine's arguments to Python, the time from start to exit: with claret's cache empty, and then warm."""

    def run(arguments: list[Any]) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, *map(str, arguments)], env=variables, check=True, capture_output=True)
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | {"CLARET_CACHE_DIR": cache}
        runs = [{name: run(arguments) for name, arguments in commands.items()} for _ in range(1 + rounds)]
    return {name: (runs[0][name], min(times[name] for times in runs[1:])) for name in commands}


def describe(ours: Measurement, peer: Measurement) -> str:
    return (
        f"time {ours.seconds / peer.seconds:5.2f}x ({ours.seconds * 1e3:.1f} / {peer.seconds * 1e3:.1f} ms), "
        f"memory {ours.megabytes} / {peer.megabytes} MB"
    )
