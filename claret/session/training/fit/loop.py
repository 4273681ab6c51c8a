"""The epochs of `fit`, in a form that can be saved and taken up again."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from claret.errors import InputError, warn
from claret.session.training.callbacks.base import Callback, Progress
from claret.session.training.distributed import ProcessGroup
from claret.session.training.fit.batches import Batch, Source
from claret.session.training.fit.history import History
from claret.session.training.fit.interrupts import finishing
from claret.session.training.fit.means import BatchResult, Means


class Lookahead(Iterator[Batch | None]):
    """Lets a step read the next batch while it waits for the device. A failure to do so waits for that batch's turn."""

    def __init__(self, batches: Iterator[Batch | None]) -> None:
        self._batches = batches
        self._ahead = list[Batch | Exception | None]()

    def peek(self) -> Batch | None:
        if not self._ahead:
            try:
                self._ahead.append(next(self._batches))
            except Exception as error:
                self._ahead.append(error)
        return ahead if isinstance(ahead := self._ahead[0], Batch) else None

    def __next__(self) -> Batch | None:
        if isinstance(item := self._ahead.pop() if self._ahead else next(self._batches), Exception):
            raise item
        return item


@dataclass(frozen=True)
class Actions:
    """What a run asks of its session."""

    step: Callable[[Batch | None, Lookahead], BatchResult]
    flush: Callable[[], None]  # applies the accumulated gradients
    validate: Callable[[], dict[str, float]]
    version: Callable[[], Hashable]  # changes when a step has taken effect


class Fit:
    def __init__(
        self,
        source: Source,
        progress: Progress,
        means: Means,
        callbacks: Sequence[Callback],
        random: np.random.Generator | None,
        ranks: ProcessGroup | None,
    ) -> None:
        self.history = History()
        self.finished = False
        self._stopped_in_a_step = False
        self._source = source
        self._progress = progress
        self._means = means
        self._random = random
        self._ranks = ranks
        self._callbacks = sorted(callbacks, key=lambda callback: callback.runs_last)
        self._epochs_done = self._steps_done = 0
        self._note_random_state()
        self._saved_callbacks: list[Any] = []
        self._partial: dict[str, float] = {}  # the figures of an epoch that was stopped

    def position(self) -> dict[str, Any]:
        return {
            "steps": self._source.steps,
            "epochs_done": self._epochs_done,
            "steps_done": self._steps_done,
            "total_steps": self._progress.total_steps,
            "random": self._random_state,
            "sums": self._means.sums.tolist(),
            "history": {name: list(values) for name, values in self.history.items()},
            "callbacks": [[type(x).__name__, state] for x in self._callbacks if (state := x.state())],
        }

    def restore(self, position: Mapping[str, Any]) -> None:
        if position["steps"] != self._source.steps:
            raise InputError(
                f"the saved run has {position['steps']} batches in an epoch, but this one has {self._source.steps}; "
                "use the same data and batch size, or pass resume=False"
            )
        self._epochs_done = position["epochs_done"]
        self._steps_done = position["steps_done"]
        self._progress.total_steps = position["total_steps"]
        self._saved_callbacks = list(position["callbacks"])
        self.history.update({name: list(values) for name, values in position["history"].items()})
        if np.shape(position["sums"]) == self._means.sums.shape:
            self._means.sums[:] = position["sums"]
        if self._random and position["random"]:
            self._random.bit_generator.state = self._random_state = position["random"]

    def run(self, actions: Actions) -> History:
        progress = self._progress
        progress.validate = actions.validate
        self._agree(progress.epochs, "epochs")
        self._agree(-1 if progress.steps is None else progress.steps, "batches in an epoch")
        try:
            self._tell("on_train_begin")
            for callback in self._callbacks:
                if saved := next((x for x in self._saved_callbacks if x[0] == type(callback).__name__), None):
                    self._saved_callbacks.remove(saved)
                    callback.restore(saved[1])
            while self._epochs_done < progress.epochs and not (progress.stop or self._is_at_limit()):
                progress.epoch = self._epochs_done + 1
                progress.step = self._steps_done
                progress.logs = self._means.values() if self._steps_done else {}
                whole = self._tell("on_epoch_begin") and self._run_steps(actions)
                if whole and not progress.logs:
                    raise InputError(f"the data gave no batches in epoch {progress.epoch}")
                if progress.logs:
                    progress.logs |= self._means.over_the_set(self._ranks)
                    progress.logs |= {f"val_{name}": value for name, value in actions.validate().items()}
                    self._warn_of_nan()
                    with finishing():
                        self._end_epoch(whole)
                    self._tell("on_epoch_end")
            is_cut_short = self._stopped_in_a_step and self._epochs_done < progress.epochs
            self.finished = not (self._steps_done or is_cut_short)
        except KeyboardInterrupt:
            progress.interrupted = True
            raise
        finally:
            for callback in self._callbacks:
                callback.on_train_end(progress)
        return History(self.history | {name: [*self.history.get(name, ()), x] for name, x in self._partial.items()})

    def _run_steps(self, actions: Actions) -> bool:
        """Whether the epoch came to its end."""
        progress = self._progress
        batches = Lookahead(self._source.epoch(self._random, self._steps_done, progress.epoch))
        for batch in batches:
            progress.step = self._steps_done + 1
            self._agree(progress.step, "batches (so far)")
            if not self._tell("on_step_begin"):
                self._stopped_in_a_step = True
                return False
            with finishing(actions.version):
                self._record(actions.step(batch, batches), batch)
                if progress.step == progress.steps or self._is_at_limit():
                    actions.flush()
            if not self._tell("on_step_end"):
                self._stopped_in_a_step = True
                return progress.step == progress.steps
            if self._is_at_limit():
                return True
        self._agree(self._steps_done, "batches (so far)")
        with finishing(actions.version):
            actions.flush()  # where the data has not said how many batches it has
        return True

    def _is_at_limit(self) -> bool:
        return self._progress.total_steps >= (self._progress.max_steps or math.inf)

    def _record(self, result: BatchResult, batch: Batch | None) -> None:
        progress = self._progress
        self._steps_done = progress.step
        progress.total_steps += 1
        progress.loss = result.loss
        sums = np.zeros_like(self._means.sums) if batch is None else self._means.measure(result, batch)
        self._means.sums += self._ranks.total(sums) if self._ranks else sums
        progress.logs = self._means.values()

    def _end_epoch(self, whole: bool) -> None:
        """A part of an epoch is reported, but stays open for a run that resumes."""
        self._partial = {} if whole else dict(self._progress.logs)
        if whole:
            for name, value in self._progress.logs.items():
                self.history.setdefault(name, []).append(value)
            self._epochs_done = self._progress.epoch
            self._steps_done = 0
            self._means.clear()
            self._note_random_state()

    def _warn_of_nan(self) -> None:
        logs = self._progress.logs
        if self._progress.is_chief and (names := [name for name, value in logs.items() if math.isnan(value)]):
            warn(f"{names[0]} is NaN, so it cannot tell the best epoch; check the data for NaN, and that it has labels")

    def _agree(self, count: int, what: str) -> None:
        """Ranks that took different numbers of steps would wait for each other."""
        if self._ranks and len(set(counts := self._ranks.gather(count))) > 1:
            raise InputError(
                f"every rank needs the same number of {what}, but they have {counts}; give them shards of one size, or "
                "all the data with shard=True"
            )

    def _note_random_state(self) -> None:
        self._random_state = self._random.bit_generator.state if self._random else None

    def _tell(self, event: str) -> bool:
        """Whether to go on."""
        for callback in self._callbacks:
            getattr(callback, event)(self._progress)
        if self._ranks:
            self._progress.stop = bool(self._ranks.total([self._progress.stop])[0])
        return not self._progress.stop
