"""Callbacks that watch a run: they print its figures, stop it early, or save it."""

import math
import os
import re
import time
from dataclasses import dataclass
from typing import Any, Literal

from claret.errors import InputError, suggest, warn
from claret.geometry import Array
from claret.runtime.model.files import FilePath, check_writable
from claret.session.core.options import check_choice, check_real, check_whole
from claret.session.training import saving
from claret.session.training.callbacks.base import KEPT_WEIGHTS, Callback, Progress, describe
from claret.session.training.metrics.per_sample import Accuracy, Metric

Mode = Literal["auto", "min", "max"]
_HIGHER_IS_BETTER = re.compile(r"(?i)accuracy|(^|_)(acc|f1|precision|recall|auc|auroc|r2|m?iou|dice|bleu|mcc)($|_)")


class LossMonitor(Callback):
    """Prints the loss of every `every`th step, and keeps all of them in `losses`.

    Example:
        >>> monitor = callbacks.LossMonitor(every=100)
    """

    def __init__(self, every: int = 1) -> None:
        self.every = check_whole("every", every, 1)
        self.losses = list[float]()

    def on_step_end(self, progress: Progress) -> None:
        self.losses.append(progress.loss)
        if progress.total_steps % self.every == 0:
            progress.print(f"epoch {progress.epoch} step {progress.step}  loss {progress.loss:.4g}")


class TimeMonitor(Callback):
    """Prints each epoch's time, and keeps them in `seconds`.

    Example:
        >>> monitor = callbacks.TimeMonitor()
    """

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._began = 0.0, 0

    def on_epoch_begin(self, progress: Progress) -> None:
        self._began = time.perf_counter(), progress.total_steps

    def on_epoch_end(self, progress: Progress) -> None:
        self.seconds.append(seconds := time.perf_counter() - self._began[0])
        each = seconds / max(1, progress.total_steps - self._began[1])
        progress.print(f"epoch {progress.epoch}  {seconds:.2f} s, {each * 1e3:.1f} ms for each step")


class AccuracyMonitor(Callback):
    """Evaluates a data set after every `every`th epoch, prints its accuracy, and keeps them in `accuracies`.

    Example:
        >>> monitor = callbacks.AccuracyMonitor(x, labels, every=2)
    """

    def __init__(self, inputs: Any, labels: Any = None, every: int = 1, metric: Metric | None = None) -> None:
        self.every = check_whole("every", every, 1)
        self.accuracies = list[float]()
        self._data = (inputs, labels)
        self._metric = metric or Accuracy()

    def on_epoch_end(self, progress: Progress) -> None:
        if progress.epoch % self.every == 0:
            name = self._metric.name
            self.accuracies.append(progress.session.evaluate(*self._data, [self._metric])[name])
            progress.print(f"epoch {progress.epoch}  {describe({name: self.accuracies[-1]})}")


@dataclass
class _Record:
    """The best value of a figure so far. By default the figure is the validation loss, or else the loss."""

    monitor: str | None
    mode: str
    min_delta: float = 0.0
    best: float = math.inf  # negated where higher is better

    def __post_init__(self) -> None:
        self.mode = check_choice("mode", self.mode, ("auto", "min", "max"))

    def figure(self, logs: dict[str, float]) -> float:
        name = self.monitor or ("val_loss" if "val_loss" in logs else "loss")
        if name not in logs:
            raise InputError(f"there is no figure {name!r} to monitor; {suggest(name, logs)}")
        is_higher_better = self.mode == "max" or (self.mode == "auto" and _HIGHER_IS_BETTER.search(name))
        return -logs[name] if is_higher_better else logs[name]

    def is_beaten_by(self, logs: dict[str, float]) -> bool:
        """While every figure has been NaN, the latest epoch counts as the best."""
        if math.isnan(value := self.figure(logs)):
            return self.best == math.inf
        if beaten := value < self.best - self.min_delta:
            self.best = value
        return beaten


class EarlyStopping(Callback):
    """Ends the run when a figure has stopped improving.

    Args:
        monitor: By default the validation loss, or else the loss.
        patience: How many epochs in a row may fail to improve it.
        min_delta: The least change that counts.
        mode: "min", "max", or "auto" to go by the figure's name.
        restore_best: Whether the run ends with the best epoch's weights.

    Raises:
        InputError: The run has no such figure.

    Example:
        >>> history = trainer.fit(x, labels, epochs=9, callbacks=[callbacks.EarlyStopping(patience=2)])
    """

    def __init__(
        self,
        monitor: str | None = None,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: Mode = "auto",
        restore_best: bool = False,
    ) -> None:
        self._record = _Record(monitor, mode, check_real("min_delta", min_delta))
        self._patience = check_whole("patience", patience, 0)
        self._restore_best = restore_best
        self._waited = 0
        self._weights = dict[str, Array]()
        self.best_epoch = 0
        self.restored = False

    def state(self) -> dict[str, Any]:
        state = {"best": self._record.best, "waited": self._waited, "best_epoch": self.best_epoch}
        return {**state, KEPT_WEIGHTS: self._weights}

    def restore(self, state: dict[str, Any]) -> None:
        self._record.best = state["best"]
        self._waited = state["waited"]
        self.best_epoch = state["best_epoch"]
        self._weights = state.get(KEPT_WEIGHTS, {}) if self._restore_best else {}

    def on_train_begin(self, progress: Progress) -> None:
        self._record.best = math.inf
        self._waited = 0
        self._weights = {}

    def on_epoch_end(self, progress: Progress) -> None:
        if math.isnan(self._record.figure(progress.logs)):
            return
        if self._record.is_beaten_by(progress.logs):
            self._waited = 0
            self.best_epoch = progress.epoch
            self._weights = progress.session.weights() if self._restore_best else {}
        else:
            self._waited += 1
            progress.stop |= self._waited >= self._patience

    def on_train_end(self, progress: Progress) -> None:
        self.restored = bool(self._weights and self._waited and not progress.interrupted)
        if self.restored:
            progress.session.update_weights(self._weights)


class Checkpoint(Callback):
    """Saves the session during `fit`.

    Args:
        path: A .claret file. `{epoch}` and `{step}` in it keep the files apart.
        every: How many epochs or steps lie between two saves.
        unit: "epoch" or "step".
        keep_best: True, or a figure's name, saves only after an epoch that has improved it.
        monitor: That figure, which implies `keep_best`. By default the validation loss, or else the loss.
        mode: "min", "max", or "auto" to go by the figure's name.
        base: As in `TrainSession.save`.

    Raises:
        InputError: The run has no such figure.

    Example:
        >>> history = trainer.fit(x, labels, callbacks=[callbacks.Checkpoint("best.claret", keep_best="loss")])
    """

    runs_last = True

    def __init__(
        self,
        path: FilePath,
        every: int = 1,
        unit: Literal["epoch", "step"] = "epoch",
        keep_best: bool | str | None = None,
        monitor: str | None = None,
        mode: Mode = "auto",
        base: FilePath | None = None,
    ) -> None:
        self._path = os.fspath(path)
        self._every = check_whole("every", every, 1)
        if keep_best is None:
            keep_best = bool(monitor)
        self._unit = check_choice("unit", unit, ["epoch"] if keep_best else ["epoch", "step"])
        named = keep_best if isinstance(keep_best, str) else None
        if named and monitor not in (None, named):
            raise InputError(f"keep_best names {named!r}, but monitor names {monitor!r}; give only one")
        if monitor and not keep_best:
            warn(f"monitor={monitor!r} has no effect with keep_best=False")
        self._record = _Record(named or monitor, mode) if keep_best else None
        self._base = base

    def state(self) -> dict[str, Any]:
        return {"best": self._record.best if self._record else math.inf}

    def restore(self, state: dict[str, Any]) -> None:
        if self._record:
            self._record.best = state["best"]

    def on_train_begin(self, progress: Progress) -> None:
        if progress.is_chief:
            check_writable(self._path_for(progress))
            saving.check_target(progress.session._core, self._path_for(progress), self._base)

    def on_step_end(self, progress: Progress) -> None:
        if self._unit == "step" and progress.total_steps % self._every == 0:
            progress.session.save(self._path_for(progress), self._base)

    def on_epoch_end(self, progress: Progress) -> None:
        is_due = self._unit == "epoch" and progress.epoch % self._every == 0
        if is_due and (self._record is None or self._record.is_beaten_by(progress.logs)):
            progress.session.save(self._path_for(progress), self._base)

    def _path_for(self, progress: Progress) -> str:
        return self._path.replace("{epoch}", str(progress.epoch)).replace("{step}", str(progress.total_steps))
