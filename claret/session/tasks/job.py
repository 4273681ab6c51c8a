"""The training job, which the command, `claret.train` and the text models' `fit` all run."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from claret.errors import ClaretError, InputError, NonFiniteError, suggest, warn
from claret.geometry import ceil_div
from claret.runtime.model.files import FilePath, check_outputs, check_writable, format_for
from claret.runtime.model.formats import hub
from claret.runtime.model.model import Model, ModelSource, load
from claret.runtime.model.sources import locate, read_pretrained
from claret.session.architectures.saving import is_pretrained
from claret.session.data.row import Row
from claret.session.data.rows import Data
from claret.session.tasks.advice import find_complaint
from claret.session.tasks.held_out import HeldOutStart
from claret.session.tasks.job_data import JobData, describe_skipped
from claret.session.tasks.kinds.table import choose_task
from claret.session.tasks.kinds.task import Task, Training
from claret.session.tasks.memory import advising_on_memory, check_fits
from claret.session.tasks.options import TrainOptions
from claret.session.tasks.pipelines import gguf_output
from claret.session.tasks.pipelines.opening import open_pipeline
from claret.session.tasks.pipelines.pipeline import Pipeline
from claret.session.tasks.progress import StepWatch, TokenProgress, make_schedule
from claret.session.tasks.report import compare
from claret.session.tasks.trainers import open_trainer
from claret.session.training import checkpoints
from claret.session.training.callbacks.base import Callback
from claret.session.training.callbacks.monitors import Checkpoint, EarlyStopping
from claret.session.training.distributed import ProcessGroup
from claret.session.training.fit.history import History, new_figure
from claret.session.training.fit.interrupts import finishing
from claret.session.training.losses.composed import Standardized
from claret.session.training.session import TrainSession

_MPI_SIZES = "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"


def train(model: ModelSource, data: Data, options: TrainOptions | None = None, **keywords: Any) -> History:
    """Fine-tune a model and write it, as the command `claret train` does and with the same defaults.

    Args:
        model: A file or a folder, `hf://OWNER/REPO/PATH`, or a `Model`.
        data: A file or a folder, as for the command. For a text model, a list of dicts serves too.
        options: The job's options.
        **keywords: Fields of `TrainOptions`, which count before those of `options`.

    Raises:
        InputError: An option or the data is wrong, or the model needs `replace_head=True`.

    Example:
        >>> history = claret.train("model.onnx", "data.npz", epochs=2, output="tuned.onnx", progress=False)
        >>> list(history)
        ['loss', 'accuracy', 'val_loss', 'val_accuracy']
    """
    if strays := [name for name in keywords if name not in TrainOptions.__dataclass_fields__]:
        raise InputError(f"there is no option {strays[0]!r}; {suggest(strays[0], TrainOptions.__dataclass_fields__)}")
    return Job(model, data, replace(options or TrainOptions(), **keywords)).run()


class Job:
    """Prepares a task, trains it, and writes the results.

    Args:
        model: An open pipeline is trained in place, and is written only if the options name an output.
        say: Shows a line to the user.
        confirm: Puts a question to the user, and gives None if there is nobody to ask.
    """

    def __init__(
        self, model: ModelSource | Pipeline, data: Data | Sequence[Row], options: TrainOptions,
        say: Callable[[str], object] = print, confirm: Callable[[str], bool | None] = lambda _: None,
    ) -> None:  # fmt: skip
        self._model = model
        self._data = data
        comm = options.comm or (None if isinstance(model, Pipeline) else _find_communicator())
        self.options = replace(options, comm=comm, loss=options.make_loss(), seed=options.seed or 0)
        self.ranks = ProcessGroup(comm) if comm else None
        self._is_chief = not (self.ranks and self.ranks.rank)
        self._say = say if self._is_chief and options.progress else lambda _: None
        self._confirm = (lambda _: None) if self.ranks else confirm

    @property
    def checkpoint_path(self) -> Path:
        """Where a run that is stopped should be saved."""
        options = self.options
        return Path(
            options.checkpoint or options.resume or Path(options.output or "tuned").with_suffix(".checkpoint.claret")
        )

    def run(self, *listeners: Callback) -> History:
        with self.ranks.together() if self.ranks else nullcontext():
            checkpoint = self._read_checkpoint(self.options.resume) if self.options.resume else None
            task = self._open_task(checkpoint)
            training = self._prepare(task, checkpoint)
        pipeline = task.pipeline
        pipeline.close()
        trainer, choice = open_trainer(task, training, checkpoint, self.ranks, self._say)
        saved = checkpoints.callback_states(checkpoint) if checkpoint else None
        del checkpoint
        with trainer, advising_on_memory():
            check_fits(trainer, trainer.trainable, len(trainer.optimizer.moment_names()))
            if self._is_chief:
                gguf_output.check_run(trainer, self.options.output, self.options.adapter)
            counts = f"{len(training.data):,} samples, {len(training.held_out or ()):,} held out"
            self._say(f"training {len(trainer.trainable)} weight tensors on {trainer.device or 'numpy'}: {counts}")
            own = task.begin_training(trainer, training, saved, self.ranks)
            watch = StepWatch()
            start = HeldOutStart(bool(training.fresh))
            try:
                history, epoch = self._fit(trainer, training, start, [watch, *own, *listeners])
            except BaseException as error:
                if watch.has_stepped and not isinstance(error, NonFiniteError):  # a diverged model is not worth keeping
                    with finishing():
                        pipeline.adopt(trainer)
                raise
            with finishing():
                with trainer._core.using() as engine:
                    engine.release_temporaries()  # so that writing does not add to the peak
                pipeline.adopt(trainer)
            figures = {name: x[min(epoch, len(x)) - 1] for name, x in history.items()}
            after = {name.removeprefix("val_"): x for name, x in figures.items() if name.startswith("val_")}
            history.before, history.after = (x | task.derive_figures(x) if x else {} for x in (start.figures, after))
            if self._is_chief:
                self._write(pipeline, history)
            if self._is_chief and self.options.progress:
                self._report(trainer, history, start.has_new_head)
                updates = ceil_div(watch.total_steps, self.options.accumulate)
                if complaint := find_complaint(training, figures, updates, trainer.optimizer.lr, choice):
                    print(f"warning: {complaint}", file=sys.stderr)
        return history

    def _read_checkpoint(self, path: FilePath) -> Model:
        """The job takes the checkpoint's loss and seed. Another seed would hold out rows that have been trained on."""
        checkpoint = load(path)
        state = checkpoints.read(checkpoint, None)[1]
        seed = checkpoints.seed_of(checkpoint, self.options.seed or 0)
        if seed is None:
            warn(f"{path} was begun with another seed; pass that --seed to hold out the same samples")
        elif seed != self.options.seed:
            self._say(f"going on with the checkpoint's seed, {seed}")
            self.options.seed = seed
        loss = checkpoints.session_options(state, {"optimizer": None})["loss"]
        self.options.loss = loss.loss if isinstance(loss, Standardized) else loss
        self._find_source(checkpoint)
        return checkpoint

    def _find_source(self, checkpoint: Model) -> None:
        """A run goes on with the kind of model that it began with, and is saved with that model's other files."""
        folder = self._model.model.extras.origin.folder if isinstance(self._model, Pipeline) else None
        if isinstance(self._model, str | os.PathLike) and is_pretrained(checkpoint):
            source = read_pretrained(locate(self._model))
            folder = source.folder if source else None
        elif isinstance(self._model, str | os.PathLike) and hub.uri_of(self._model):
            self._model = locate(self._model, prefers_onnx=True)
        if folder and is_pretrained(checkpoint):
            checkpoint.extras = replace(checkpoint.extras, origin=replace(checkpoint.extras.origin, folder=folder))

    def _open_task(self, checkpoint: Model | None) -> Task:
        model = self._model
        options = self.options
        pipeline = model if isinstance(model, Pipeline) else open_pipeline(model, self._data, options, None, checkpoint)
        if checkpoint:  # whose head, classes and scaling are settled
            pipeline.resume(checkpoint)
            options = replace(options, replace_head=False, scale=False)
        if pipeline is not model:
            options = options.with_defaults({"output": pipeline.defaults["output"]})
        if self._is_chief:
            pipeline.check_options(options)
            self._check_files(options, pipeline.model)
        data = JobData(self._data, pipeline.model, options, confirm=self._confirm, outputs=[options.history])
        task = choose_task(pipeline, data)
        defaults = {**pipeline.defaults, **task.DEFAULTS, "output": None}
        self.options = options.with_defaults(defaults | ({} if options.callbacks is None else {"schedule": "constant"}))
        task.options = task.data.options = self.options
        return task

    def _check_files(self, options: TrainOptions, model: Model) -> None:
        """Refuse to write over what the run reads. It may replace its model, and the checkpoint that it resumes."""
        for path in filter(None, (options.history, options.plot, options.checkpoint)):
            check_writable(path)
        if options.checkpoint:
            format_for(options.checkpoint, None, ("claret",))
        if options.plot:
            new_figure(options.plot)
        origin = model.extras.origin
        source, data, validation = (
            x if isinstance(x, str | os.PathLike) else None for x in (self._model, self._data, options.validation_data)
        )
        extras = [options.adapter, options.history, options.plot]
        check_outputs([options.output, options.checkpoint, *extras], [data, validation, options.labels])
        check_outputs([options.output, *extras], [options.resume])
        check_outputs(extras, [source, origin.path])
        if not options.resume:
            check_outputs([options.checkpoint], [source])
        if options.adapter:  # which is of no use without its base
            check_outputs([options.output], [origin.path])
        for path in filter(None, [options.output, options.checkpoint, *extras]):
            origin.check_unneeded(path)

    def _prepare(self, task: Task, checkpoint: Model | None) -> Training:
        assert not isinstance(self.options.loss, str)
        training = task.prepare(self.options.loss)
        for note in describe_skipped(training.data):
            self._say(note)
        if checkpoint and (state := checkpoint.extras.training):
            if saved := (state.progress.get("fit") or {}).get("history"):  # a history has one set of columns
                training = replace(training, metrics=[x for x in training.metrics if x.name in saved])
        else:
            if training.fresh:
                self._say(f"replaced the head: {', '.join(training.fresh)}")
            for note in training.notes:
                self._say(note)
        if training.held_out is None:
            data, held_out = training.data.split(self.options.validation_share, self.options.seed or 0)
            training = replace(training, data=data, held_out=held_out)
        return training

    def _fit(
        self, trainer: TrainSession, training: Training, start: HeldOutStart, listeners: Sequence[Callback]
    ) -> tuple[History, int]:
        """The history, and the number of the epoch whose weights the session has."""
        options = self.options
        early = EarlyStopping(patience=options.patience, restore_best=True) if options.patience else None
        own = [
            start,
            TokenProgress(training.data) if options.progress else None,
            make_schedule(options.schedule, options.warmup_steps),
            early,
            Checkpoint(options.checkpoint) if options.checkpoint else None,
        ]
        history = trainer.fit(
            training.data, None, options.epochs, options.batch_size or 1, training.held_out, training.metrics,
            [*filter(None, own), *listeners, *(options.callbacks or ())], max_steps=options.max_steps,
        )  # fmt: skip
        last = len(history.get("loss", ()))
        if not (early and early.best_epoch):
            return history, last
        if last - early.best_epoch >= (options.patience or 0) and last != options.epochs:
            self._say(f"stopped early, after {options.patience} epoch(s) with no lower loss")
        if early.restored:
            self._say(f"kept the weights of epoch {early.best_epoch}, the best")
            return history, early.best_epoch
        if early.best_epoch < last:
            self._say(f"kept the last weights, since the checkpoint lacks those of the best epoch, {early.best_epoch}")
        return history, last

    def _write(self, pipeline: Pipeline, history: History) -> None:
        options = self.options
        writers: list[tuple[FilePath | None, Callable[[FilePath], object]]] = [
            (options.output, pipeline.save),
            (options.adapter, pipeline.save_adapter),
            (options.history, history.to_csv),
            (options.plot, history.plot),
        ]
        for target, write in writers:
            if target:
                write(target)
                self._say(f"wrote {target}")

    def _report(self, trainer: TrainSession, history: History, has_new_head: bool) -> None:
        """Say what ran on numpy though there is a device, and what training has done to the held-out figures."""
        reasons = Counter(record.reason for record in trainer.placement() if record.device == "cpu")
        for reason, count in reasons.items() if trainer.device else ():
            self._say(f"{count} node(s) ran on numpy: {reason}")
        for line in compare(history.before, history.after, has_new_head) if history.after else ():
            self._say(line)


def _find_communicator() -> Any:
    """None unless mpiexec has started several ranks."""
    if all(os.environ.get(name, "1") == "1" for name in _MPI_SIZES):
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ClaretError(f"training under mpiexec needs mpi4py and an MPI library: {error}") from error
    return MPI.COMM_WORLD
