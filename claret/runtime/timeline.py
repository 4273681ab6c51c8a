"""A record of what ran, and when."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

Activity = Literal["kernel", "transfer", "numpy", "compile"]


@dataclass(frozen=True)
class Span:
    activity: Activity
    name: str
    start: int  # nanoseconds, on the clock of time.perf_counter_ns
    duration: int
    origins: tuple[tuple[str, str], ...] = ()  # the names and types of the model's nodes, the main one first
    flops: int = 0
    shape_key: str = ""


@dataclass
class Timeline:
    spans: list[Span] = field(default_factory=list)

    @contextmanager
    def timing(
        self, activity: Activity, name: str, origins: tuple[tuple[str, str], ...] = (), flops: int = 0
    ) -> Iterator[None]:
        start = time.perf_counter_ns()
        yield
        self.spans.append(Span(activity, name, start, time.perf_counter_ns() - start, origins, flops))
