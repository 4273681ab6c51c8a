"""Logs for TensorBoard."""

import os
from typing import Any

from claret.errors import InputError
from claret.runtime.model.files import FilePath
from claret.session.core.options import check_whole
from claret.session.training.callbacks.base import Callback, Progress


class TensorBoard(Callback):
    """Writes the loss and the rate of every `every`th step, and each epoch's figures, for `tensorboard --logdir`.

    Example:
        >>> history = trainer.fit(x, labels, callbacks=[callbacks.TensorBoard("runs/first")])
    """

    def __init__(self, folder: FilePath, every: int = 1) -> None:
        self._folder = os.path.abspath(folder)
        self._every = check_whole("every", every, 1)
        self._writer: Any = None

    def on_train_begin(self, progress: Progress) -> None:
        from tensorboardX import SummaryWriter

        try:
            self._writer = SummaryWriter(self._folder) if progress.is_chief else None
        except OSError as error:
            raise InputError(f"cannot write logs to {self._folder}: {error.strerror}") from error

    def on_step_end(self, progress: Progress) -> None:
        if self._writer and progress.total_steps % self._every == 0:
            self._writer.add_scalar("step/loss", progress.loss, progress.total_steps)
            self._writer.add_scalar("step/lr", progress.session.optimizer.lr, progress.total_steps)

    def on_epoch_end(self, progress: Progress) -> None:
        for name, value in progress.logs.items() if self._writer else ():
            self._writer.add_scalar(f"epoch/{name}", value, progress.epoch)

    def on_train_end(self, progress: Progress) -> None:
        if self._writer:
            self._writer.close()
