"""Saves a checkpoint when `claret train` is told to stop."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from claret.session.training.callbacks.base import Callback, Progress
from claret.session.training.distributed import ProcessGroup
from claret.session.training.fit.interrupts import handling


class SaveOnSignal(Callback):
    """For Ctrl-C and SIGTERM. The step in hand ends first, so that the checkpoint is exact."""

    runs_last = True

    def __init__(self, path: Path, ranks: ProcessGroup | None) -> None:
        self._path, self._ranks, self._heard = path, ranks, 0

    def on_step_end(self, progress: Progress) -> None:
        if number := max(self._ranks.gather(self._heard)) if self._ranks else self._heard:
            progress.session.save(self._path)
            progress.print(f"saved {self._path}; to go on, run the same command with --resume {self._path}")
            raise typer.Exit(128 + number)

    @contextmanager
    def listening(self) -> Iterator[None]:
        with handling(signal.SIGINT, self._hear), handling(signal.SIGTERM, self._hear):
            yield

    def _hear(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self._heard:
            raise KeyboardInterrupt
        if not self._heard:
            again = "; press Ctrl-C again to quit without a checkpoint" * (number == signal.SIGINT)
            os.write(2, f"\nstopping after this step{again}\n".encode())
        self._heard = number
