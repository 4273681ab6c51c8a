"""`claret train` on a text model, which is written as a folder."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from claret import callbacks, losses, metrics
from claret.errors import InputError
from claret.runtime.model.model import Model
from claret.session.cli import advice
from claret.session.cli.training_job import Files, Job, Settings
from claret.session.data.dataset import Dataset
from claret.session.data.loading import Reading
from claret.session.data.rows import Row, read_rows
from claret.session.tasks.opening import open_text_model
from claret.session.tasks.text.examples import Texts
from claret.session.tasks.text_encoder import TextEncoder
from claret.session.tasks.text_model import Task, TokenProgress
from claret.session.training.session import TrainSession


class TextJob(Job):
    def __init__(
        self, files: Files, reading: Reading, settings: Settings, session: dict[str, Any], device: str | None,
        text: list[str], max_length: int | None,
    ) -> None:  # fmt: skip
        super().__init__(files, reading, settings, session, device)
        if settings.augment or settings.flip or settings.restore_batch_norm:
            raise InputError("--augment, --flip and --restore-batch-norm are for images")
        self._text, self._max_length, self._model = text, max_length, open_text_model(files.model)

    def _check_outputs(self) -> None:
        if self._files.output.suffix.lower() in (".onnx", ".claret"):
            raise InputError(
                f"a text model is written as a folder, with its tokenizer; try --output {self._files.output.stem}"
            )
        self._model.folder.check_target(self._files.output)
        for folder in filter(None, (self._files.output, self._files.adapter)):
            nearest = next(x for x in (folder, *folder.absolute().parents) if x.exists())
            if not nearest.is_dir() or not os.access(nearest, os.W_OK):
                raise InputError(f"cannot write the folder {folder}: {nearest} is a file, or read-only")

    def _read(self, checkpoint: Model | None) -> tuple[Model, Dataset, Dataset | None]:
        files, settings = self._files, self._settings
        rows = read_rows(files.data, self._reading.encoding)
        held_rows = read_rows(files.validation, self._reading.encoding) if files.validation else None
        self._task = task = self._task_for(rows, held_rows)
        self._settings = replace(settings, batch_size=settings.batch_size or task.batch_size)
        data, held_out = (
            (task.data, task.held_out) if files.validation else task.data.split(settings.validation_share, self._seed)
        )
        return checkpoint or task.model, data, held_out

    def _task_for(self, rows: list[Row], held_out: list[Row] | None) -> Task:
        model, loss = self._model, self._options["loss"]
        if not isinstance(model, TextEncoder):
            if loss and type(loss) is not losses.CrossEntropy:
                raise InputError("this model trains with --loss cross-entropy")
            if self._reading.label or len(self._text) > 1:
                raise InputError("a language model learns from `messages`, `prompt` and `completion`, or one --text")
            rows, held_out = (
                [Row(x.place, {"text": x.text(self._text[0])}) if self._text else x for x in part or ()]
                for part in (rows, held_out)
            )
            return model.task(rows, held_out, self._max_length)
        is_contrastive = isinstance(loss, losses.Contrastive)
        label = None if is_contrastive else self._reading.label or next(filter(rows[0].has, ("label", "labels")), None)
        if not (label or is_contrastive):
            raise InputError("name the column of labels with --label, or pass --loss contrastive for pairs of texts")
        keeps_head = self._settings.replace_head is False and model.has_head
        task = model.task(rows, held_out, self._max_length, self._text, label, self._seed, keeps_head, loss)
        if task.fresh and model.has_head and not self._settings.replace_head:
            known, classes = model.classes, list(task.data.classes)
            if not (known and classes and self._wants_new_head(len(known), len(classes), classes)):
                raise InputError("the model's head cannot learn these labels; pass --replace-head to give it a new one")
        return task

    def _choose(self, model: Model) -> advice.Choice:
        given, self._options = self._options, self._task.completed(self._options, self._settings.lr)
        is_default_lora = not given["lora"] and not given["trainable"] and "lora" in self._options
        chosen = ["--lora all-linear"] if is_default_lora else []
        chosen += [f"--lr {self._options['optimizer'].lr:g}"] * (self._settings.lr is None)
        if chosen:
            self._say(f"chose {' '.join(chosen)}, for a pretrained transformer")
        return advice.Choice()

    def _progress_bar(self, data: Dataset) -> callbacks.ProgressBar:
        assert isinstance(data, Texts)
        return TokenProgress(data)

    def _metrics(self, loss: losses.Loss) -> Sequence[metrics.Metric]:
        return self._task.metrics

    def _savers(self, session: TrainSession) -> tuple[Callable[[Path], object], Callable[[Path], object]]:
        self._model.adopt(session)
        return self._model.save, self._model.save_adapter
