"""Saves a checkpoint when `claret train` is told to stop."""

import os
import signal
from contextlib import ExitStack

from claret.session.tasks.job import Job
from claret.session.training.callbacks.base import Callback, Progress
from claret.session.training.fit.interrupts import handling


class SaveOnSignal(Callback):
    """A callback for Ctrl-C and SIGTERM. The step in hand ends first, so that the checkpoint is exact."""

    runs_last = True

    def __init__(self, job: Job) -> None:
        self._job = job
        self._heard = 0
        self._handlers = ExitStack()

    def on_train_begin(self, progress: Progress) -> None:
        for number in signal.SIGINT, signal.SIGTERM:
            self._handlers.enter_context(handling(number, self._hear))

    def on_step_end(self, progress: Progress) -> None:
        ranks = self._job.ranks
        if number := max(ranks.gather(self._heard)) if ranks else self._heard:
            path = self._job.checkpoint_path
            progress.session.save(path)
            progress.print(f"saved {path}; to go on, run the same command with --resume {path}")
            raise SystemExit(128 + number)

    def on_train_end(self, progress: Progress) -> None:
        self._handlers.close()

    def _hear(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self._heard:
            raise KeyboardInterrupt
        if not self._heard:
            again = "; press Ctrl-C again to quit without a checkpoint" if number == signal.SIGINT else ""
            os.write(2, f"\nstopping after this step{again}\n".encode())
        self._heard = number
