"""The progress of a job: a bar for any long work, and the callbacks that it adds to `fit`."""

import math
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from rich import progress as bars
from rich.console import Console

from claret.session.data.dataset import Dataset
from claret.session.training.callbacks.base import Callback, Progress, ProgressBar
from claret.session.training.callbacks.schedules import Schedule

_Item = TypeVar("_Item")

_SHAPES: dict[str, Callable[[float], float]] = {  # from the share of the run that is done
    "constant": lambda _: 1,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
}


def track(items: Iterable[_Item], total: int | None, description: str, is_shown: bool = True) -> Generator[_Item]:
    """The items, while a terminal shows how many have been taken."""
    console = Console(stderr=True)
    if not (is_shown and console.is_terminal):
        yield from items
        return
    columns = bars.TextColumn(description), bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn()
    with bars.Progress(*columns, console=console, transient=True) as bar:
        yield from bar.track(items, total)


def make_schedule(shape: str | None, warmup_steps: int) -> Schedule | None:
    return _Schedule(shape or "constant", warmup_steps) if warmup_steps or shape not in (None, "constant") else None


class _Schedule(Schedule):
    """Checkpoints hold its state under this name."""

    def __init__(self, shape: str, warmup_steps: int) -> None:
        super().__init__("step")
        self._shape = _SHAPES[shape]
        self._warmup = warmup_steps

    def factor(self, done: int, progress: Progress) -> float:
        if done < self._warmup:
            return (done + 1) / self._warmup
        return self._shape((done - self._warmup) / (progress.planned_steps - self._warmup))


class TokenProgress(ProgressBar):
    """A bar that for texts also shows the tokens per second, without padding."""

    def __init__(self, data: Dataset) -> None:
        super().__init__()
        lengths = None if data.names else data.lengths()  # files, such as clips of speech, are no texts
        self._tokens = 0 if lengths is None else int(lengths.sum())
        self._first_step = 0

    def on_epoch_begin(self, progress: Progress) -> None:
        super().on_epoch_begin(progress)
        self._first_step = progress.step

    def figures(self, progress: Progress, seconds: float) -> str:
        done = self._tokens * (progress.step - self._first_step) / (progress.steps or 1)
        speed = f"  {done / seconds:,.0f} tokens/s" if self._tokens else ""
        return super().figures(progress, seconds) + speed


class StepWatch(Callback):
    has_stepped = False
    total_steps = 0  # with those before a checkpoint

    def on_step_end(self, progress: Progress) -> None:
        self.has_stepped = True

    def on_train_end(self, progress: Progress) -> None:
        self.total_steps = progress.total_steps
