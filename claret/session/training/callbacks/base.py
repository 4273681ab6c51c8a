"""What `fit` tells its callbacks, and the callback that shows it on the terminal."""

import difflib
import html
import importlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rich import progress as bars
from rich.console import Console

from claret.errors import suggest, warn

_REFRESH_SECONDS = 0.2
KEPT_WEIGHTS = "kept_weights"  # the entry of a callback's state that holds earlier values of the session's weights


@dataclass
class Progress:
    """Where a run of `fit` stands. Epochs and steps count from 1.

    Attributes:
        session: The `TrainSession`.
        steps: In each epoch, if the data says.
        total_steps: Those that are done, over all epochs.
        loss: That of the last step.
        logs: The loss and the metrics of this epoch so far.
        stop: Set it to end the run.
        is_chief: False on every MPI rank but 0.
        validate: Gives the figures of the validation data now. Every rank must call it.
    """

    session: Any = field(repr=False)
    epochs: int
    steps: int | None
    epoch: int = 0
    step: int = 0
    total_steps: int = 0
    loss: float = math.nan
    logs: dict[str, float] = field(default_factory=dict)
    stop: bool = False
    is_chief: bool = True
    interrupted: bool = False  # by Ctrl-C, so that the run may be saved and go on
    max_steps: int | None = None
    validate: Callable[[], dict[str, float]] = field(default=dict, repr=False)

    @property
    def planned_steps(self) -> int:
        """In the whole run; 0 if the data does not say."""
        return min(filter(None, (self.epochs * (self.steps or 0), self.max_steps)), default=0)

    def print(self, text: str) -> None:
        """Print a line, on MPI rank 0 alone."""
        if self.is_chief:
            print(text, flush=True)


class Callback:
    """The base of all callbacks. Override the events of `fit` that you need; a misspelt `on_...` gets a warning.

    Example:
        >>> class StopWhenGood(callbacks.Callback):
        ...     def on_epoch_end(self, progress):
        ...         progress.stop = progress.logs["loss"] < 0.1
        >>> history = trainer.fit(x, labels, callbacks=[StopWhenGood()])
    """

    runs_last = False

    def state(self) -> dict[str, Any]:
        """What a checkpoint should hold of this callback, as JSON can."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Called after `on_train_begin`, in a run that resumes."""

    def on_train_begin(self, progress: Progress) -> None:
        """Before the first epoch."""

    def on_epoch_begin(self, progress: Progress) -> None:
        """Before an epoch's first step."""

    def on_step_begin(self, progress: Progress) -> None:
        """Before each batch."""

    def on_step_end(self, progress: Progress) -> None:
        """After each batch. `progress.loss` is its loss."""

    def on_epoch_end(self, progress: Progress) -> None:
        """After the validation, whose figures are in `progress.logs`."""

    def on_train_end(self, progress: Progress) -> None:
        """After the run, also if it has failed."""


def warn_of_unknown_events(callback: Callback) -> None:
    events = [name for name in vars(Callback) if name.startswith("on_")]
    for name in dir(callback):
        is_like_one = name.startswith("on_") or difflib.get_close_matches(name, events, cutoff=0.85)
        if is_like_one and name not in events and callable(getattr(callback, name)):
            warn(f"{type(callback).__name__}.{name} is no event, so it is never called; {suggest(name, events)}")


class ProgressBar(Callback):
    """A bar in a terminal or a notebook, and a printed line for each epoch. `fit(progress=True)` adds one."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        self._bar = bars.Progress(
            bars.TextColumn("{task.description}"),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(),
            bars.TextColumn("{task.fields[logs]}", markup=False),
            console=console,
            transient=True,
            disable=console.is_jupyter or not console.is_terminal,
        )
        self._task = self._bar.add_task("", logs="")
        self._began = 0.0
        self._notebook = _NotebookBar() if console.is_jupyter else None

    def figures(self, progress: Progress, seconds: float) -> str:
        """What is shown of an epoch that has lasted so long."""
        return describe(progress.logs)

    def on_epoch_begin(self, progress: Progress) -> None:
        self._began = time.perf_counter()
        self._bar.reset(self._task, total=progress.steps, description=_title(progress), logs="")
        if progress.is_chief:
            self._bar.start()

    def on_step_end(self, progress: Progress) -> None:
        figures = self.figures(progress, time.perf_counter() - self._began)
        self._bar.update(self._task, completed=progress.step, logs=figures)
        if self._notebook and progress.is_chief:
            self._notebook.show(progress, figures)

    def on_epoch_end(self, progress: Progress) -> None:
        self._hide()
        seconds = time.perf_counter() - self._began
        progress.print(f"{_title(progress)}  {self.figures(progress, seconds)}  {seconds:.1f} s")

    def on_train_end(self, progress: Progress) -> None:
        self._hide()

    def _hide(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
        if self._notebook:
            self._notebook.hide()


class _NotebookBar:
    """One HTML element that is updated in place, which needs no widgets."""

    def __init__(self) -> None:
        self._display: Any = importlib.import_module("IPython.display")
        self._handle: Any = None
        self._shown_at = 0.0

    def show(self, progress: Progress, figures: str) -> None:
        if time.perf_counter() - self._shown_at > _REFRESH_SECONDS:
            amount = f' value="{progress.step}" max="{progress.steps}"' if progress.steps else ""
            bar = self._display.HTML(f"{_title(progress)} <progress{amount}></progress> {html.escape(figures)}")
            self._handle = self._handle or self._display.display(bar, display_id=True)
            self._handle.update(bar)
            self._shown_at = time.perf_counter()

    def hide(self) -> None:
        if self._handle:
            self._handle.update(self._display.HTML(""))
        self._handle = None
        self._shown_at = 0.0


def _title(progress: Progress) -> str:
    return f"epoch {progress.epoch}/{progress.epochs}"


def describe(logs: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:{'.1%' if name.endswith('accuracy') else '.4g'}}" for name, value in logs.items())
