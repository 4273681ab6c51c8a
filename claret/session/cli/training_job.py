"""The work of `claret train`: fits the model to the data's classes, trains, and writes the results."""

import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import typer

from claret import callbacks, losses, metrics, optim
from claret.errors import ClaretError, InputError, warn
from claret.geometry import Array, ceil_div
from claret.runtime.model.files import FORMATS, check_outputs, check_writable, format_for
from claret.runtime.model.model import Model, load
from claret.runtime.model.origins import Origin
from claret.runtime.model.transforms.training_form import for_training
from claret.session.cli import advice, reports
from claret.session.cli.stopping import SaveOnSignal
from claret.session.core.session import Session
from claret.session.data import loading
from claret.session.data.augmentation import Augmentation
from claret.session.data.dataset import Dataset
from claret.session.data.loading import Reading
from claret.session.nn.heads import with_classes
from claret.session.training import checkpoints
from claret.session.training.distributed import ProcessGroup
from claret.session.training.fit.history import History, new_figure
from claret.session.training.lora import adapter_names
from claret.session.training.selection import select_trainable
from claret.session.training.session import TrainSession

_MOST_CLASSES_LISTED = 12
_MPI_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_SCHEDULES: dict[str, Callable[[float], float]] = {  # from the share of the run that is done
    "constant": lambda _: 1,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
}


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
        for path in filter(None, (self.history, self.plot, self.checkpoint)):
            check_writable(path)
        if self.checkpoint:
            format_for(self.checkpoint, None, ("claret",))
        if self.plot:
            new_figure(self.plot)

    def check_against(self, origin: Origin, labels: Path | None) -> None:
        """Refuses to write over what the run reads. It may replace its model, and the checkpoint that it resumes."""
        extras = [self.adapter, self.history, self.plot]
        check_outputs([self.output, self.checkpoint, *extras], [self.data, self.validation, labels])
        check_outputs([self.output, *extras], [self.resume])
        check_outputs(extras, [self.model, origin.path])
        if not self.resume:
            check_outputs([self.checkpoint], [self.model])
        if self.adapter:  # which is of no use without its base
            check_outputs([self.output], [origin.path])
        for path in filter(None, [self.output, self.checkpoint, *extras]):
            origin.check_unneeded(path)


@dataclass(frozen=True)
class Settings:
    """None leaves a choice to claret."""

    epochs: int | None
    batch_size: int
    max_steps: int | None
    validation_share: float
    schedule: str
    warmup_steps: int
    patience: int | None
    augment: bool
    flip: bool
    seed: int | None
    lr: float | None
    restore_batch_norm: bool | None
    replace_head: bool | None


class _Schedule(callbacks.Schedule):
    def __init__(self, settings: Settings) -> None:
        super().__init__("step")
        self._warmup, self._shape = settings.warmup_steps, _SCHEDULES[settings.schedule]

    def factor(self, done: int, progress: callbacks.Progress) -> float:
        if done < self._warmup:
            return (done + 1) / self._warmup
        return self._shape((done - self._warmup) / (progress.planned_steps - self._warmup))


class Job:
    def __init__(
        self, files: Files, reading: Reading, settings: Settings, session: dict[str, Any], device: str | None
    ) -> None:
        self._files, self._reading, self._settings, self._options = files, reading, settings, session
        self._device, self._comm, self._seed = device, _communicator(), settings.seed or 0
        self._ranks = self._comm and ProcessGroup(self._comm)
        self._is_chief = not (self._ranks and self._ranks.rank)

    def run(self) -> None:
        files = self._files
        with self._ranks.together() if self._ranks else nullcontext():
            if self._is_chief:
                files.check()
                self._check_outputs()
            if saved := load(files.resume) if files.resume else None:
                self._take_seed_from(saved)
            model, data, held_out = self._read(saved)
            files.check_against(model.extras.origin, self._reading.labels_file)
            choice = advice.Choice() if files.resume else self._choose(model)
        shared: dict[str, Any] = {"device": self._device, "comm": self._comm, "seed": self._seed}
        with (
            TrainSession.load(model, **shared)
            if files.resume
            else TrainSession(model, **self._options, **shared, restore_batch_norm=choice.restore_batch_norm) as session
        ):
            del model, saved
            if self._is_chief:
                reports.print_skipped(data.skipped)
            counts = f"{len(data):,} samples, {len(held_out or ()):,} held out"
            self._say(f"training {len(session.trainable)} weight tensors on {reports.device_name(session)}: {counts}")
            history, epoch = self._train(session, data, held_out)
            if self._is_chief:
                self._write(session, history)
                self._judge(session, {name: x[epoch - 1] for name, x in history.items()}, data, held_out, choice)

    def _check_outputs(self) -> None:
        format_for(
            self._files.output, None, ("onnx", "claret", "ms") if self._files.model.suffix.lower() == ".ms" else FORMATS
        )
        for path in filter(None, (self._files.output, self._files.adapter)):
            check_writable(path)

    def _take_seed_from(self, checkpoint: Model) -> None:
        """With another seed, rows that have been trained on would be held out."""
        seed = checkpoints.seed_of(checkpoint, self._seed)
        if seed is None:
            warn(f"{self._files.resume} was begun with another seed; pass that --seed to hold out the same samples")
        elif seed != self._seed:
            self._say(f"going on with the checkpoint's seed, {seed}")
            self._seed = seed

    def _read(self, checkpoint: Model | None) -> tuple[Model, Dataset, Dataset | None]:
        """The model, fitted to the data; the data to train on; and what is held out."""
        files, settings = self._files, self._settings
        model = checkpoint or load(files.model)
        augmentation = Augmentation(settings.augment, settings.flip, self._seed)
        reading = replace(self._reading, augmentation=augmentation if settings.augment or settings.flip else None)
        data = loading.read_dataset(files.data, model, reading, labelled=True)
        if files.resume:
            classes = loading.stored(model, loading.CLASSES) or []
        else:
            model, classes = self._fitted(model, data)
        if not files.validation:
            return model, *data.numbered(classes).split(settings.validation_share, self._seed)
        held_out = loading.read_dataset(files.validation, model, self._reading, labelled=True)
        return model, data.numbered(classes), held_out.numbered(classes)

    def _choose(self, model: Model) -> advice.Choice:
        """Also sets the optimizer's rate, and says what no option has decided."""
        options, settings = self._options, self._settings
        if options["lora"] or adapter_names(model):
            return advice.Choice(restore_batch_norm=bool(settings.restore_batch_norm))
        model = for_training(model, options["separate_merged"])
        trainable = select_trainable(model, options["trainable"], options["frozen"])
        batch_size = settings.batch_size // (self._ranks.size if self._ranks else 1)
        choice, chosen = advice.choose(model, trainable, batch_size, settings.restore_batch_norm), []
        if not isinstance(options["optimizer"], optim.Adam):
            choice = replace(choice, lr=advice.USUAL_RATE)
        if settings.restore_batch_norm is None and choice.restore_batch_norm:
            chosen.append("--restore-batch-norm")
        if settings.lr is None and choice.lr != advice.USUAL_RATE:
            options["optimizer"].lr = choice.lr
            chosen.append(f"--lr {choice.lr:g}")
        if chosen:
            self._say(f"chose {' '.join(chosen)}, for {choice.kind}")
        return choice

    def _train(self, session: TrainSession, data: Dataset, held_out: Dataset | None) -> tuple[History, int]:
        """With the number of the epoch whose weights the session has."""
        files, settings = self._files, self._settings
        path = files.checkpoint or files.resume or files.output.with_suffix(".checkpoint.claret")
        stopper, early = SaveOnSignal(path, self._ranks), None
        listeners: list[callbacks.Callback] = [self._progress_bar(data)]
        if settings.schedule != "constant" or settings.warmup_steps:
            listeners.append(_Schedule(settings))
        if settings.patience:
            listeners.append(early := callbacks.EarlyStopping(patience=settings.patience, restore_best=True))
        if files.checkpoint:
            listeners.append(callbacks.Checkpoint(files.checkpoint))
        with stopper.listening():
            history = session.fit(
                data, None, settings.epochs, settings.batch_size, held_out, self._metrics(session.loss),
                [*listeners, stopper], max_steps=settings.max_steps,
            )  # fmt: skip
        last = len(history.get("loss", ()))
        if (
            early
            and early.best_epoch
            and last - early.best_epoch >= (settings.patience or 0)
            and last != settings.epochs
        ):
            self._say(f"stopped early, after {settings.patience} epoch(s) with no lower loss")
        if early and early.restored:
            self._say(f"kept the weights of epoch {early.best_epoch}, the best")
            return history, early.best_epoch
        if early and 0 < early.best_epoch < last:
            self._say(f"kept the last weights, since the checkpoint lacks those of the best epoch, {early.best_epoch}")
        return history, last

    def _progress_bar(self, data: Dataset) -> callbacks.ProgressBar:
        return callbacks.ProgressBar()

    def _metrics(self, loss: losses.Loss) -> Sequence[metrics.Metric]:
        has_classes = isinstance(loss, losses.NLL | losses.BinaryCrossEntropy | losses.BCEWithLogits)
        return [metrics.Accuracy()] if has_classes else []

    def _savers(self, session: TrainSession) -> tuple[Callable[[Path], object], Callable[[Path], object]]:
        """For the model, and for its adapters."""
        return session.export, session.save_adapter

    def _write(self, session: TrainSession, history: History) -> None:
        files = self._files
        reports.print_fallbacks(session)
        save, save_adapter = self._savers(session)
        writers: list[tuple[Path | None, Callable[[Path], object]]] = [
            (files.output, save),
            (files.adapter, save_adapter),
            (files.history, history.to_csv),
            (files.plot, history.plot),
        ]
        for target, write in writers:
            if target:
                write(target)
                print(f"wrote {target}", flush=True)

    def _judge(
        self,
        session: TrainSession,
        figures: dict[str, float],
        data: Dataset,
        held_out: Dataset | None,
        choice: advice.Choice,
    ) -> None:
        def classes(samples: Dataset) -> Array:
            assert samples.labels is not None
            labels = samples.labels[samples.rows]
            if not isinstance(session.loss, losses.NLL):
                return np.asarray(labels > 0.5)
            is_one_hot = labels.ndim > 1 and labels.shape[1] > 1 and np.allclose(labels.sum(1), 1, atol=1e-2)
            return np.asarray(labels.argmax(1)) if is_one_hot else labels

        if "accuracy" in figures:
            settings = self._settings
            updates = (settings.epochs or 3) * ceil_div(len(data), settings.batch_size * self._options["accumulate"])
            outcome = advice.Outcome(
                figures, classes(data), None if held_out is None else classes(held_out), updates, session.optimizer.lr
            )
            if complaint := outcome.complaint(choice):
                print(f"warning: {complaint}", file=sys.stderr)

    def _fitted(self, model: Model, data: Dataset) -> tuple[Model, list[str]]:
        """The model with a head for the data's classes, and with their names and the preparation in its metadata."""
        known, loss = loading.stored(model, loading.CLASSES) or [], self._options["loss"]
        classes = data.classes_given(known)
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
                model, fresh = with_classes(model, has, needs, self._seed)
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
        problem, answer = f"the data has {needs} classes{listed}, but the model has {has}", self._settings.replace_head
        if answer is None and sys.stdin is not None and sys.stdin.isatty() and not self._ranks:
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


def _communicator() -> Any:
    """None unless mpiexec has started several ranks."""
    if all(os.environ.get(name, "1") == "1" for name in _MPI_SIZES):
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ClaretError(f"training under mpiexec needs mpi4py and an MPI library: {error}") from error
    return MPI.COMM_WORLD
