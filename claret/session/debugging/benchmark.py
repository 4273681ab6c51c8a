"""Times a model's runs or training steps, as a whole and node by node."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from claret.runtime.timeline import Span
from claret.session.core.session import Session

_PROFILED_RUNS = 5


@dataclass(frozen=True)
class Row:
    """The time of a node or an op type. A kernel's time counts for the first of the nodes that it serves."""

    name: str
    op: str
    ms: float
    gflops: float  # for each second


@dataclass(frozen=True)
class Measurement:
    device: str
    first_ms: float  # with planning and compiling
    runs: int
    min_ms: float
    median_ms: float
    p95_ms: float
    gflops: float
    peak_device_bytes: int
    peak_process_bytes: int
    by_node: list[Row]
    by_op: list[Row]


def measure(session: Session, work: Callable[[], object], warmup: int, runs: int) -> Measurement:
    times = []
    for _ in range(1 + warmup + runs):
        began = time.perf_counter()
        work()
        times.append((time.perf_counter() - began) * 1e3)
    count = min(runs, _PROFILED_RUNS)
    steady = times[1 + warmup :]
    with session.trace() as timeline:
        for _ in range(count):
            work()
    fastest, median, p95 = np.percentile(steady, [0, 50, 95]).tolist()
    return Measurement(
        str(session.device or "numpy"),
        times[0],
        runs,
        fastest,
        median,
        p95,
        sum(span.flops for span in timeline.spans) / count / median / 1e6,
        session.memory().peak,
        _peak_process_bytes(),
        _rows(timeline.spans, count, lambda node, op: (node, op)),
        _rows(timeline.spans, count, lambda _, op: (op, op)),
    )


def _rows(spans: Iterable[Span], runs: int, key: Callable[[str, str], tuple[str, str]]) -> list[Row]:
    sums: dict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0])
    for span in spans:
        total = sums[key(*(span.origins or [(span.name, span.activity)])[0])]
        total[0] += span.duration
        total[1] += span.flops
    rows = (
        Row(*names, nanoseconds / runs / 1e6, flops / max(nanoseconds, 1))
        for names, (nanoseconds, flops) in sums.items()
    )
    return sorted(rows, key=lambda row: -row.ms)


def _peak_process_bytes() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
