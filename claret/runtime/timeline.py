"""A record of what ran, and when."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, get_args

from claret.runtime.model.files import FilePath, replacing

Activity = Literal["kernel", "transfer", "numpy", "compile"]


@dataclass(frozen=True)
class Span:
    """One kernel, transfer, numpy op or compile in a `Timeline`. Its start and duration are in nanoseconds."""

    activity: Activity
    name: str
    start: int  # nanoseconds, on the clock of time.perf_counter_ns
    duration: int
    origins: tuple[tuple[str, str], ...] = ()  # the names and types of the model's nodes, the main one first
    flops: int = 0
    shape_key: str = ""
    buffer_bytes: int = 0  # of all that a kernel is given; one that picks rows from a table reads less


@dataclass
class Timeline:
    """What `Session.trace` records.

    Attributes:
        spans: Each `Span`.
    """

    spans: list[Span] = field(default_factory=list)

    def save(self, path: FilePath) -> None:
        """Write it as a Chrome trace, which Perfetto opens."""
        first = min((span.start for span in self.spans), default=0)
        tracks = get_args(Activity)
        events: list[dict[str, object]] = [
            {"ph": "M", "pid": 1, "tid": number, "name": "thread_name", "args": {"name": track}}
            for number, track in enumerate(tracks, 1)
        ]
        for span in self.spans:
            details = {"work": span.name, "nodes": [f"{op} {node}" for node, op in span.origins], "flops": span.flops}
            place = {"pid": 1, "tid": tracks.index(span.activity) + 1, "ts": (span.start - first) / 1e3}
            name = span.origins[0][0] if span.origins else span.name
            events.append(
                {"ph": "X", "name": name, "cat": span.activity, **place, "dur": span.duration / 1e3, "args": details}
            )
        with replacing(path) as file:
            file.write(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode())


@contextmanager
def record_span(
    timeline: Timeline, activity: Activity, name: str, origins: tuple[tuple[str, str], ...] = (), flops: int = 0
) -> Iterator[None]:
    start = time.perf_counter_ns()
    yield
    timeline.spans.append(Span(activity, name, start, time.perf_counter_ns() - start, origins, flops))
