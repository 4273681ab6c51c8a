"""What `fit` tells its callbacks, and the callback that shows it on the terminal."""

import math
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rich import progress as bars
from rich.console import Console

if TYPE_CHECKING:
    from claret.session.training.session import TrainSession


@dataclass
class Progress:
    """Where a run of `fit` stands. Epochs and steps count from 1."""

    session: "TrainSession" = field(repr=False)
    epochs: int
    steps: int | None  # in each epoch, if the data says
    epoch: int = 0
    step: int = 0
    total_steps: int = 0  # done so far, over all epochs
    loss: float = math.nan  # of the last step
    logs: dict[str, float] = field(default_factory=dict)  # the loss and metrics of this epoch so far
    stop: bool = False  # set it to end the run
    is_chief: bool = True  # False on every MPI rank but 0
    interrupted: bool = False  # by Ctrl-C, so that the run may be saved and go on

    def print(self, text: str) -> None:
        if self.is_chief:
            print(text, flush=True)


class Callback:
    """Override the events that you need. `on_train_end` is called also when the run fails."""

    runs_last = False

    def state(self) -> dict[str, Any]:
        """What a checkpoint should hold of this callback, as JSON can."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Called after `on_train_begin`, in a run that resumes."""

    def on_train_begin(self, progress: Progress) -> None: ...

    def on_epoch_begin(self, progress: Progress) -> None: ...

    def on_step_begin(self, progress: Progress) -> None: ...

    def on_step_end(self, progress: Progress) -> None: ...

    def on_epoch_end(self, progress: Progress) -> None: ...

    def on_train_end(self, progress: Progress) -> None: ...


class ProgressBar(Callback):
    """A bar on standard error, if that is a terminal, and a line on standard output for each epoch."""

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
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", logs="")
        self._began = 0.0

    def on_epoch_begin(self, progress: Progress) -> None:
        self._began = time.perf_counter()
        self._bar.reset(self._task, total=progress.steps, description=_title(progress), logs="")
        if progress.is_chief:
            self._bar.start()

    def on_step_end(self, progress: Progress) -> None:
        self._bar.update(self._task, completed=progress.step, logs=describe(progress.logs))

    def on_epoch_end(self, progress: Progress) -> None:
        self._hide()
        progress.print(f"{_title(progress)}  {describe(progress.logs)}  {time.perf_counter() - self._began:.1f} s")

    def on_train_end(self, progress: Progress) -> None:
        self._hide()

    def _hide(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


def _title(progress: Progress) -> str:
    return f"epoch {progress.epoch}/{progress.epochs}"


def describe(logs: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:{'.1%' if name.endswith('accuracy') else '.4g'}}" for name, value in logs.items())
