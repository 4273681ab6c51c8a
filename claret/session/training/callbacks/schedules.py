"""Learning-rate schedules. Each scales the rate that the optimizer had when the run began, and puts it back."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal

from claret.errors import InputError
from claret.session.core.options import check_choice, check_real, check_whole
from claret.session.training.callbacks.base import Callback, Progress

Unit = Literal["epoch", "step"]


class Schedule(Callback, ABC):
    """The base of the schedules. It scales the rate that a run began with by `factor`, and restores it at the end.

    Args:
        unit: "epoch" or "step".
    """

    def __init__(self, unit: Unit) -> None:
        self._unit = check_choice("unit", unit, ("epoch", "step"))
        self._base = math.nan

    @abstractmethod
    def factor(self, done: int, progress: Progress) -> float:
        """After this many epochs or steps."""

    def state(self) -> dict[str, Any]:
        return {"base": self._base}

    def restore(self, state: dict[str, Any]) -> None:
        self._base = state["base"]

    def on_train_begin(self, progress: Progress) -> None:
        self._base = progress.session.optimizer.lr

    def on_step_begin(self, progress: Progress) -> None:
        done = progress.total_steps if self._unit == "step" else progress.epoch - 1
        progress.session.optimizer.schedule_factor = factor = self.factor(done, progress)
        progress.session.optimizer.lr = self._base * factor

    def on_train_end(self, progress: Progress) -> None:
        if not math.isnan(self._base):
            progress.session.optimizer.lr = self._base
            progress.session.optimizer.schedule_factor = 1.0


class StepLR(Schedule):
    """Multiplies the rate by `gamma` after every `step_size` epochs, or steps.

    Example:
        >>> history = trainer.fit(x, labels, callbacks=[callbacks.StepLR(2, gamma=0.5)])
    """

    def __init__(self, step_size: int, gamma: float = 0.1, unit: Unit = "epoch") -> None:
        super().__init__(unit)
        self._step_size = check_whole("step_size", step_size, 1)
        self._gamma = check_real("gamma", gamma)

    def factor(self, done: int, progress: Progress) -> float:
        return self._gamma ** (done // self._step_size)


class MultiplicativeLR(Schedule):
    """Multiplies the rate after each epoch or step, by a number or by a function of how many are done.

    Example:
        >>> history = trainer.fit(x, labels, callbacks=[callbacks.MultiplicativeLR(0.9)])
    """

    def __init__(self, factor: float | Callable[[int], float], unit: Unit = "epoch") -> None:
        super().__init__(unit)
        self._function = factor if callable(factor) else lambda _: check_real("factor", factor)
        self._products = [1.0]

    def factor(self, done: int, progress: Progress) -> float:
        while len(self._products) <= done:
            self._products.append(self._products[-1] * self._function(len(self._products)))
        return self._products[done]


class CosineLR(Schedule):
    """Rises to the full rate over `warmup_steps`, then falls to `min_lr` by `total_steps`, or by the end of the run.

    Example:
        >>> history = trainer.fit(x, labels, batch_size=4, callbacks=[callbacks.CosineLR(warmup_steps=2)])
    """

    def __init__(self, warmup_steps: int = 0, total_steps: int | None = None, min_lr: float = 0.0) -> None:
        super().__init__("step")
        self._warmup = check_whole("warmup_steps", warmup_steps, 0)
        self._floor = check_real("min_lr", min_lr)
        self._total = total_steps and check_whole("total_steps", total_steps, 1)

    def factor(self, done: int, progress: Progress) -> float:
        if not (total := self._total or progress.planned_steps):
            raise InputError("CosineLR needs total_steps, since the data does not say how many batches it has")
        if done < self._warmup:
            return (done + 1) / self._warmup
        wave = (1 + math.cos(math.pi * min(1, (done - self._warmup) / max(1, total - self._warmup)))) / 2
        return wave + (1 - wave) * self._floor / (self._base or 1)


class LambdaLR(Schedule):
    """Scales the rate by `function` of how many epochs, or with `unit="step"` steps, are done.

    Example:
        >>> history = trainer.fit(x, labels, callbacks=[callbacks.LambdaLR(lambda done: 1 / (1 + done))])
    """

    def __init__(self, function: Callable[[int], float], unit: Unit = "epoch") -> None:
        super().__init__(unit)
        self._function = function

    def factor(self, done: int, progress: Progress) -> float:
        return self._function(done)
