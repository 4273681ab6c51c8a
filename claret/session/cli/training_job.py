"""The work of `claret train`: fits the model to the data's classes, trains, and writes the results."""

import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import typer

from claret import callbacks, losses, metrics
from claret.errors import ClaretError, InputError
from claret.runtime.model.files import check_writable, format_for
from claret.runtime.model.model import Model, load
from claret.session.building.heads import with_classes
from claret.session.cli import reports
from claret.session.datasets import loading
from claret.session.datasets.csv_table import folded
from claret.session.datasets.loading import Dataset, Reading
from claret.session.inference import Session
from claret.session.training.history import new_figure
from claret.session.training.session import TrainSession
from claret.session.training.team import Team

_INTERRUPTED = 130
_MOST_CLASSES_LISTED = 12
_MPI_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")


@dataclass(frozen=True)
class Files:
    model: Path
    data: Path
    validation: Path | None
    resume: Path | None
    output: Path
    adapter: Path | None
    history: Path | None
    plot: Path | None
    checkpoint: Path | None

    def check(self) -> None:
        format_for(self.output, None)
        for path in filter(None, (self.output, self.adapter, self.history, self.plot, self.checkpoint)):
            check_writable(path)
        if self.checkpoint:
            format_for(self.checkpoint, None, ("claret",))
        if self.plot:
            new_figure(self.plot)


class _StoppedError(Exception):
    """The user has pressed Ctrl-C."""


class _StopOnCtrlC(callbacks.Callback):
    """The step in hand ends first, so that the checkpoint is exact. A second Ctrl-C does not wait."""

    runs_last, pressed = True, False

    def __init__(self, team: Team | None) -> None:
        self._team = team

    def on_step_end(self, progress: callbacks.Progress) -> None:
        if self._team.total([self.pressed])[0] if self._team else self.pressed:
            raise _StoppedError

    @contextmanager
    def listening(self) -> Iterator[None]:
        def press(*_: object) -> None:
            self.pressed = True
            signal.signal(signal.SIGINT, before)
            os.write(2, b"\nstopping after this step; press Ctrl-C again to quit without a checkpoint\n")

        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGINT, press)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)


class Job:
    def __init__(
        self, files: Files, reading: Reading, session: dict[str, Any], device: str | None, replace_head: bool | None
    ) -> None:
        self._files, self._reading, self._options, self._device = files, reading, session, device
        self._replace_head, self._comm = replace_head, _communicator()
        self._team = self._comm and Team(self._comm)
        self._is_chief = not (self._team and self._team.rank)

    def run(self, epochs: int, batch_size: int, validation_share: float) -> None:
        files = self._files
        with self._team.together() if self._team else nullcontext():
            if self._is_chief:
                files.check()
            model = load(files.resume or files.model)
            data = loading.read_dataset(files.data, model, self._reading, labelled=True)
            model, classes = (
                self._fitted(model, data) if not files.resume else (model, loading.stored(model, loading.CLASSES) or [])
            )
            data, held_out = data.numbered(classes).split(
                0 if files.validation else validation_share, self._options["seed"]
            )
            if files.validation:
                held_out = loading.read_dataset(files.validation, model, self._reading, labelled=True).numbered(classes)
        shared: dict[str, Any] = {"device": self._device, "comm": self._comm}
        with (
            TrainSession.load(model, **shared)
            if files.resume
            else TrainSession(model, **self._options, **shared) as session
        ):
            del model
            if self._is_chief:
                reports.print_skipped(data.skipped)
            counts = f"{len(data):,} samples, {len(held_out or ()):,} held out"
            self._say(f"training {len(session.trainable)} weight tensors on {reports.device_name(session)}: {counts}")
            self._train(session, data, held_out, epochs, batch_size)

    def _train(
        self, session: TrainSession, data: Dataset, held_out: Dataset | None, epochs: int, batch_size: int
    ) -> None:
        files, stopper = self._files, _StopOnCtrlC(self._team)
        listeners = [
            callbacks.ProgressBar(),
            *([callbacks.Checkpoint(files.checkpoint)] if files.checkpoint else []),
            stopper,
        ]
        try:
            with stopper.listening():
                history = session.fit(data, None, epochs, batch_size, held_out, _metrics_for(session.loss), listeners)
        except _StoppedError:
            session.save(path := files.checkpoint or files.resume or files.output.with_suffix(".checkpoint.claret"))
            self._say(f"saved {path}; to go on, run the same command with --resume {path}")
            raise typer.Exit(_INTERRUPTED) from None
        if not self._is_chief:
            return
        reports.print_fallbacks(session)
        writers: list[tuple[Path | None, Callable[[Path], object]]] = [
            (files.output, session.export),
            (files.adapter, session.save_adapter),
            (files.history, history.to_csv),
            (files.plot, history.plot),
        ]
        for target, write in writers:
            if target:
                write(target)
                print(f"wrote {target}")

    def _fitted(self, model: Model, data: Dataset) -> tuple[Model, list[str]]:
        """The model with a head for the data's classes, and with their names and the preparation in its metadata."""
        classes, known, loss = data.class_names(), loading.stored(model, loading.CLASSES) or [], self._options["loss"]
        if set(map(folded, classes)) <= set(map(folded, known)):
            classes = known
        assert data.labels is not None
        if isinstance(loss, losses.NLL) and data.labels.ndim == 1 and len(data):
            with Session(model, "cpu") as trial:
                has = int(np.prod(np.shape(next(iter(trial.run(data.take(np.arange(1))[0]).values())))[1:]))
            needs = len(classes) if data.class_names() else max(has, int(np.nan_to_num(data.labels).max()) + 1)
            if needs < 2:
                raise InputError(
                    f"{self._files.data} has only the class {classes[0]!r}, but a classifier needs two"
                    if classes
                    else "the model has one output; use --loss bce-with-logits or --loss mse"
                )
            if needs != has and self._wants_new_head(has, needs, data.class_names()):
                model, fresh = with_classes(model, has, needs, self._options["seed"])
                self._say(reports.printable(f"replaced the head: {', '.join(fresh)}"))
                classes = classes if data.class_names() else []
                if self._options["trainable"] or self._options["lora"]:
                    self._options["trainable"] = [*(self._options["trainable"] or ()), *fresh]
            elif classes:
                classes = [*classes, *(f"class {at}" for at in range(len(classes), has))]
        elif data.class_names() and not (
            isinstance(loss, losses.BCEWithLogits | losses.BinaryCrossEntropy) and len(classes) == 2
        ):
            raise InputError(f"the labels are names, such as {classes[0]!r}, so they need --loss cross-entropy")
        return model.with_metadata(
            {**data.metadata, **({loading.CLASSES: json.dumps(classes)} if classes or known else {})}
        ), classes

    def _wants_new_head(self, has: int, needs: int, names: list[str]) -> bool:
        listed = f" ({', '.join(map(repr, names))})" * (0 < len(names) <= _MOST_CLASSES_LISTED)  # one may be a typo
        problem, answer = f"the data has {needs} classes{listed}, but the model has {has}", self._replace_head
        if answer is None and sys.stdin is not None and sys.stdin.isatty() and not self._team:
            answer = typer.confirm(f"{problem}. Replace its last layer with a new one?", default=True)
        if answer is None or (not answer and needs > has):
            raise InputError(
                f"{problem}; pass --replace-head to give it a new last layer"
                + ", or --no-replace-head to keep it" * (needs < has)
            )
        return answer

    def _say(self, text: str) -> None:
        if self._is_chief:
            print(text, flush=True)


def _metrics_for(loss: losses.Loss) -> list[metrics.Metric]:
    if isinstance(loss, losses.NLL):
        return [metrics.Accuracy()]
    thresholds = {losses.BinaryCrossEntropy: 0.5, losses.BCEWithLogits: 0.0}
    return [metrics.Accuracy(threshold) for kind, threshold in thresholds.items() if isinstance(loss, kind)]


def _communicator() -> Any:
    """None unless mpiexec has started several ranks."""
    if all(os.environ.get(name, "1") == "1" for name in _MPI_SIZES):
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ClaretError(f"training under mpiexec needs mpi4py and an MPI library: {error}") from error
    return MPI.COMM_WORLD
