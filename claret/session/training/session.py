"""TrainSession: a Session that also learns."""

import contextlib
import copy
import functools
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, overload

import numpy as np
from numpy.typing import ArrayLike

from claret.errors import InputError, suggest, warn
from claret.geometry import Array, ceil_div
from claret.runtime.lowering.support import may_have_gradient
from claret.runtime.model import files
from claret.runtime.model.files import FilePath
from claret.runtime.model.formats import pretrained
from claret.runtime.model.formats.gguf.container import has_gguf_suffix
from claret.runtime.model.model import Model, ModelSource, load
from claret.runtime.model.transforms.lora import files as adapter_files
from claret.runtime.model.transforms.lora import to_peft
from claret.runtime.model.transforms.lora.merging import merge
from claret.runtime.model.transforms.ties import ties_in
from claret.runtime.model.weights import Role
from claret.runtime.opencl import devices
from claret.session.core.arrays import Inputs
from claret.session.core.core import SessionCore
from claret.session.core.exporting import deliver
from claret.session.core.observing import Handle
from claret.session.core.options import check_choice, check_real, check_whole
from claret.session.core.session import Session
from claret.session.core.weights import NewWeights
from claret.session.training import checkpoints, defaults, saving
from claret.session.training.calibration import CALIBRATION_SAMPLES, calibrate
from claret.session.training.callbacks.base import Callback, Progress, ProgressBar, warn_of_unknown_events
from claret.session.training.distributed import ProcessGroup
from claret.session.training.fit.arguments import adapt_to_model, common_metadata, split_validation
from claret.session.training.fit.batches import Batch, Reader, Samples, Source
from claret.session.training.fit.history import History
from claret.session.training.fit.loop import Actions, Fit, Lookahead
from claret.session.training.fit.means import BatchResult, Means
from claret.session.training.lora import LoRA, adapter_names, request_for
from claret.session.training.losses.standard import CrossEntropy, Loss
from claret.session.training.metrics.per_sample import Metric
from claret.session.training.optimizers.standard import Adam, Optimizer
from claret.session.training.preparation import prepare
from claret.session.training.selection import Patterns
from claret.session.training.step.hooks import Hook
from claret.session.training.step.learner import Learner
from claret.session.training.step.scaling import LossScale

Labels = ArrayLike | Mapping[str, ArrayLike] | None  # a dict by output for a WeightedSum; None for a ModelOutput

_PRECISIONS = ("float32", "tf32", "bfloat16", "mixed")


class TrainSession(Session):
    """Fine-tunes a model. It has every method of `Session`; `run`, `evaluate` and `export` see evaluation mode.

    Args:
        model: As for `Session`.
        loss: By default `CrossEntropy()`.
        optimizer: By default `Adam()`, whose rate `fit` lowers for a pretrained network that needs it.
        trainable: Glob patterns over the names of the weights that train. By default the model's parameters do.
        frozen: Patterns over those that do not.
        accumulate: Updates on every nth step, as one step on the n batches would.
        seed: Fixes Dropout's masks and the shuffling in `fit`.
        comm: An mpi4py communicator, for data-parallel training.
        clip_norm: Bounds the global norm of each update's gradients.
        lora: Trains adapters instead of the weights.
        loss_scale: "dynamic" or a number, for `precision="mixed"`.
        separate_merged: Whether weights that the exporter stored once, being equal, train apart. By default the file
            decides, with a warning where it cannot.
        tie_weights: Whether a weight that the exporter stored twice trains as one. The default is likewise.
        restore_batch_norm: Trains with a BatchNorm after each convolution that has none. `weights`, `model` and
            `export` fold those away. By default `fit` restores them in a deep network that has lost its own.
        recompute: Keeps few activations, and computes the others again in the backward pass.
        **options: Those of `Session`. `precision` is "float32", "tf32", "bfloat16" or "mixed".

    Raises:
        InputError: A pattern matches nothing, or an option is wrong.
        ModelError: The file is damaged, or has an op that is not supported.

    Example:
        >>> with claret.TrainSession("model.onnx", losses.CrossEntropy(), optim.Adam(lr=1e-3)) as trainer:
        ...     history = trainer.fit(x, labels, epochs=2)
        ...     trainer.export("tuned.onnx")
    """

    def __init__(
        self,
        model: ModelSource,
        loss: Loss | None = None,
        optimizer: Optimizer | None = None,
        trainable: Patterns = None,
        frozen: Patterns = None,
        accumulate: int = 1,
        seed: int = 0,
        comm: Any = None,
        *,
        clip_norm: float | None = None,
        lora: LoRA | None = None,
        loss_scale: float | str = "dynamic",
        separate_merged: bool | None = None,
        tie_weights: bool | None = None,
        restore_batch_norm: bool | None = None,
        recompute: bool = False,
        **options: Any,
    ) -> None:
        self._ranks = None if comm is None else ProcessGroup(comm)
        with self._together():
            arguments = {"optimizer": optimizer, "restore_batch_norm": restore_batch_norm}
            self._undecided = {name for name, value in arguments.items() if value is None}  # and so left to `fit`
            self._is_in_group = bool(options.get("group"))
            optimizer = Adam() if optimizer is None else optimizer
            self._loss = CrossEntropy() if loss is None else loss
            if not isinstance(self._loss, Loss):
                raise InputError(f"loss must be an object from claret.losses, such as CrossEntropy(), but is {loss!r}")
            if not isinstance(optimizer, Optimizer):
                raise InputError(f"optimizer must be an object from claret.optim, such as Adam(), but is {optimizer!r}")
            scale = LossScale.of(loss_scale)
            accumulate = check_whole("accumulate", accumulate, 1)
            seed = check_whole("seed", seed, 0)
            self.seed: int = self._ranks.broadcast(seed) if self._ranks else seed
            self._random = np.random.default_rng(self.seed)
            dropout_key = checkpoints.first_draw(self._random)

            source = load(model)
            prepared = prepare(
                source,
                trainable,
                frozen,
                None if lora is None else request_for(lora, self._random),
                separate_merged=separate_merged,
                tie_weights=tie_weights,
                restore_batch_norm=bool(restore_batch_norm),
                is_in_group=self._is_in_group,
            )
            parts = parts_by_output(self._loss, prepared.model)
            self._trainable = dict.fromkeys(prepared.trainable)
            self._restored = prepared.restored
            self._adapters = adapter_names(prepared.model)

            if self._ranks and not self._is_in_group:
                device = devices.resolve(options.get("device"))
                options["device"] = devices.for_local_rank(device, self._ranks.local_rank)
            self._core = SessionCore(prepared.model, trainable=self._trainable, precisions=_PRECISIONS, **options)
            self._core.transforms = prepared.transforms
            self._core.source = source.extras.source_only()
            self._core.writes_files = self._writes_files
            with self._core.using():
                self._learner = Learner(
                    self._core,
                    parts,
                    optimizer,
                    self.trainable,
                    accumulate,
                    scale if self.precision == "mixed" else None,
                    self._ranks,
                )
                if self._ranks:
                    keys = self._ranks.gather_objects(self._core.weights.narrow)
                    same = {name for name, key in keys[0].items() if all(own.get(name) == key for own in keys)}
                    current = self._core.weights.current()
                    weights = {name: current[name] for name in current if name not in same}
                    self._ranks.broadcast_arrays(weights)
                    self._core.update_weights(weights)
            self._learner.dropout_key = dropout_key
            self._learner.recompute = bool(recompute)
            self.clip_norm = clip_norm
            labelled = [key for name, (part, _) in parts.items() for key in part.label_names(name)]
            self._reader = Reader(self._core.model, labelled)
            self._first_output = next(iter(parts))
            self._fit: Fit | None = None
            self._saved_position: dict[str, Any] | None = None

            for warning in prepared.warnings if self._writes_files else ():
                warn(warning)
            self._learner.warn_of_unclear_detach()
            reached = set[str]().union(*(may_have_gradient(self._core.model, name) for name in parts))
            if not reached.isdisjoint(self._trainable):  # else the first step is an error
                self._learner.warn_of_unreached(reached)

    @classmethod
    def load(cls, source: ModelSource, device: str | None = None, **options: Any) -> Self:
        """Go on from a file that `save` wrote, or from a MindSpore Lite training file.

        Keywords override what the file says. For the latter kind, `loss_names` are the parts of names that mark its
        loss nodes.
        """
        model, state = checkpoints.read(source, options.pop("loss_names", None))
        with checkpoints.validating(given := options | {"device": device}):
            session = cls(model, **checkpoints.session_options(state, given))
            session._random.bit_generator.state = state.progress.get("random", session._random.bit_generator.state)
            session._saved_position = state.progress.get("fit")
            session._undecided = set(state.progress.get("undecided", ())) - given.keys()
            checkpoints.restore_progress(session._learner, state.progress, given)
        checkpoints.restore_tensors(session._core, session._learner, state)
        return session

    @property
    def loss(self) -> Loss:
        """The loss, as it was given."""
        return self._loss

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer. Its settings, such as `lr`, may be changed between steps."""
        return self._learner.optimizer

    @property
    def trainable(self) -> list[str]:
        """The names of the weights that train."""
        return list(self._trainable)

    @property
    def clip_norm(self) -> float | None:
        """The bound on the gradients' global norm. It may be changed between steps."""
        return self._learner.clip_norm

    @clip_norm.setter
    def clip_norm(self, value: float | None) -> None:
        self._learner.clip_norm = None if value is None else check_real("clip_norm", value)

    @property
    def loss_scale(self) -> float:
        """The current loss scale; 1 outside mixed precision."""
        return self._learner.scale.value if self._learner.scale else 1.0

    @property
    def skipped_steps(self) -> int:
        """How many steps in mixed precision have overflowed, and so changed nothing."""
        return self._learner.scale.skipped if self._learner.scale else 0

    def update_weights(self, weights: NewWeights) -> None:
        """As in `Session`. A restored BatchNorm starts afresh when its convolution gets new weights."""
        with self._core.using():
            before = self._core.model
            super().update_weights(weights)
            if self._core.model is not before:  # after new shapes, the learner must read the graph again
                self._learner.add_trainable(self.trainable)

    def step(self, inputs: Inputs, labels: Labels = None) -> float:
        """Forward, backward and update. Returns the loss before the update. After an error, nothing has changed.

        Raises:
            InputError: An input or a label is wrong.
            NonFiniteError: The loss, a gradient or a statistic is NaN or infinite.

        Example:
            >>> trainer.step(x, labels) > trainer.step(x, labels)
            True
        """
        with self._together():
            return self._step(self._batch(inputs, labels)).loss

    def gradients(self, inputs: Inputs, labels: Labels = None) -> dict[str, Array]:
        """The gradients that `step` would find, by weight name, before any clipping. Changes no state."""
        return self._gradients(self._batch(inputs, labels))

    def input_gradients(self, inputs: Inputs, labels: Labels = None) -> dict[str, Array]:
        """The loss's gradients by the floating-point inputs, of the model as it is served: in evaluation mode."""
        floats = [
            spec
            for spec in self._core.model.inputs
            if "float" in spec.dtype.name and spec.kind == "tensor" and not spec.optional
        ]
        if not floats:
            raise InputError("the model has no floating-point input; register a hook on the tensor that you are after")
        return self._gradients(self._batch(inputs, labels), tuple(spec.name for spec in floats))

    def apply_gradients(self, gradients: Mapping[str, ArrayLike]) -> None:
        """One update of the weights that are named. Over MPI, each rank passes its own, and their mean is applied."""
        with self._together(), self._core.using() as engine:
            values = self._core.weights.check(gradients)
            for name, x in values.items():
                if name not in self._trainable:
                    raise InputError(f"there is a gradient for {name!r}, which is not trainable")
                if x.shape != (shape := engine.store.slots[name].shape):
                    raise InputError(
                        f"the gradient of {name!r} must have the shape {list(shape)}, but has {list(x.shape)}"
                    )
            values = {name: values[name] for name in self.trainable if name in values}
            if values:
                means = self._ranks.weighted_sums(values, 1 / self._ranks.size) if self._ranks else values
                self._learner.apply("update", means, {})

    def register_hook(self, name: str, fn: Hook) -> Handle:
        """Call `fn` with the gradient of a weight, an input or any named tensor. It returns a replacement, or None."""
        roles = self._core.model.weights
        known = [name for name in self._core.weights.names if roles[name].role is not Role.STATISTIC]
        known += [spec.name for spec in self._core.model.inputs if "float" in spec.dtype.name]
        known += [name for op in self._core.model.structure.main.walk() for name in op.outputs if name]
        if name not in known:
            raise InputError(f"the model has no tensor {name!r} with a gradient; {suggest(str(name), known)}")
        if not callable(fn):
            raise InputError(f"a hook must be a function, but is {fn!r}")
        return self._learner.hooks.add(name, fn)

    def evaluate(
        self, inputs: Any, labels: Labels = None, metrics: Sequence[Metric] = (), batch_size: int = 32
    ) -> dict[str, float]:
        """The loss and each metric over a data set, which is given as for `fit`.

        Example:
            >>> list(trainer.evaluate(x, labels, metrics=[metrics.Accuracy()]))
            ['loss', 'accuracy']
        """
        inputs = adapt_to_model(inputs, self._core.metadata)
        source = Source(self._reader, inputs, labels, check_whole("batch_size", batch_size, 1))
        return self._evaluate(source, metrics, None)

    def fit(
        self,
        inputs: Any,
        labels: Labels = None,
        epochs: int | None = None,
        batch_size: int = 32,
        validation: Any = None,
        metrics: Sequence[Metric] = (),
        callbacks: Sequence[Callback] = (),
        shuffle: bool = True,
        *,
        max_steps: int | None = None,
        progress: bool = False,
        resume: bool = True,
        shard: bool = True,
    ) -> History:
        """Train on a data set.

        The first call also makes the choices that save a pretrained network, where the session's arguments left them
        open: `restore_batch_norm`, and the rate of the default optimizer.

        Args:
            inputs: Arrays, a `Samples`, or an iterable of batches.
            labels: Those of the arrays. A loss that needs none takes none.
            epochs: By default 3, or as many as `max_steps` needs.
            batch_size: For arrays and `Samples`.
            validation: A pair of inputs and labels, a `Samples` or an iterable. It is evaluated after each epoch.
            metrics: Objects from `claret.metrics`.
            callbacks: Objects from `claret.callbacks`.
            shuffle: Whether each epoch has a new order.
            max_steps: Ends the run after so many batches.
            progress: Shows a bar, in a terminal or a notebook.
            resume: Whether a session from `load` goes on with the run that it was saved in.
            shard: Whether each batch is divided among the MPI ranks.

        Raises:
            InputError: The data does not fit the model.
            NonFiniteError: Training has diverged. The weights are those of the step before.

        Example:
            >>> len(trainer.fit(x, labels, batch_size=4, max_steps=6)["loss"])
            2
        """
        with self._together():
            ranks = self._ranks
            batch_size = check_whole("batch_size", batch_size, 1)
            share = (ranks.rank, ranks.size) if ranks and shard else (0, 1)
            inputs = adapt_to_model(inputs, self._core.metadata)
            validation = adapt_to_model(validation, {**self._core.metadata, **common_metadata(inputs, None)})
            source = Source(self._reader, inputs, labels, batch_size, share)
            if self._undecided:
                size = source.first_batch_size() if defaults.is_folded(self._core.model) else batch_size
                self._choose_defaults(size, "optimizer" in self._undecided and self.optimizer.lr == defaults.USUAL_RATE)
            if any(weight.role is Role.STATISTIC for weight in self._core.model.weights.values()):
                source.smallest = 2 * share[1]  # BatchNorm cannot train on one sample
            held_out = (
                None if validation is None else Source(self._reader, *split_validation(validation), batch_size, share)
            )
            max_steps = None if max_steps is None else check_whole("max_steps", max_steps, 1)
            if epochs is None:
                epochs = ceil_div(max_steps, source.steps or (1 if source.lasts else max_steps)) if max_steps else 3
            if check_whole("epochs", epochs, 0) > 1 and not (source.lasts and (held_out is None or held_out.lasts)):
                raise InputError(
                    "an iterator can be read for only one epoch; pass a list, or an object that can be iterated again"
                )
            if strangers := [callback for callback in callbacks if not isinstance(callback, Callback)]:
                raise InputError(f"callbacks must derive from claret.callbacks.Callback, but one is {strangers[0]!r}")
            for callback in callbacks:
                warn_of_unknown_events(callback)
            if held_out and (first := held_out.first()) is not None:  # so that a mistake shows now, not in an hour
                self._learner.prepare(first)
            self._core.metadata |= common_metadata(inputs, validation)

            watched = self._outputs_for(metrics)
            state = Progress(self, epochs, source.steps, is_chief=self._writes_files, max_steps=max_steps)
            listeners = [*callbacks, ProgressBar()] if progress else callbacks
            run = Fit(source, state, Means(metrics, watched), listeners, self._random if shuffle else None, ranks)
            if resume and self._saved_position:
                run.restore(self._saved_position)
            self._fit = run
            self._saved_position = None
            if source.lasts:
                self._calibrate(source.sample(CALIBRATION_SAMPLES))
            actions = Actions(
                lambda batch, batches: self._step(batch, watched, batches),
                self._learner.flush,
                functools.partial(self._evaluate, held_out, metrics, ranks) if held_out else dict,
                self._learner.version,
            )
            return run.run(actions)

    @overload
    def save(self, path: None = None, base: FilePath | None = None) -> bytes: ...

    @overload
    def save(self, path: FilePath, base: FilePath | None = None) -> None: ...

    def save(self, path: FilePath | None = None, base: FilePath | None = None) -> bytes | None:
        """Write the model with all that training needs to go on.

        Args:
            path: A .claret file. Without one, the bytes are returned.
            base: The file that the model came from. Weights that have not changed are then left out, and `load` takes
                them from there after checking their hashes.

        Example:
            >>> trainer.save("run.claret")
            >>> trainer = claret.TrainSession.load("run.claret")
        """
        if path is not None and files.format_for(path, None, ("claret",)) and not self._writes_files:
            return None
        with self._core.using():
            position = self._fit.position() if self._fit and not self._fit.finished else self._saved_position
            options = {"trainable": self.trainable, "seed": self.seed}
            progress = {
                "random": self._random.bit_generator.state,
                "fit": position,
                "undecided": sorted(self._undecided),
            }
            model = checkpoints.capture(self._core, self._learner, self._loss, options, progress)
            return saving.write_checkpoint(self._core, model, path, base)

    def adapter(self, merged: bool = False) -> dict[str, Array]:
        """The LoRA weights. With `merged`: the base weights that they change, for a session on the base model."""
        if not self._adapters:
            raise InputError("the session has no adapters; open it with `lora=`")
        with self._core.using():
            snapshot = self._core.to_file()
            copies = [tie.copy for tie in ties_in(self._core.model) if tie.original in self._trainable]
            own = {name: snapshot.values[name] for name in (*self._trainable, *copies)}
            if not merged:
                return own
            _, changed = merge(snapshot.model, snapshot.values)
            return {name: x for name, x in own.items() if name not in self._adapters} | dict(changed)

    def save_adapter(self, path: FilePath, format: str | None = None) -> None:
        """Write the weights that train beside a frozen base, which `update_weights` takes back.

        `format` is "safetensors", "gguf" for llama.cpp's LoRA file, or "peft" for PEFT's folder. The second is the
        default for a path that ends in `.gguf`, and the last for one that is a folder, or ends in a slash.
        """
        is_folder = os.path.isdir(path) or os.fspath(path).endswith(("/", os.sep))
        usual = "peft" if is_folder else "gguf" if has_gguf_suffix(path) else "safetensors"
        format = check_choice("format", format or usual, ("safetensors", "gguf", "peft"))
        if not self._writes_files:
            return
        with self._core.using(), saving.writing_adapter(self._core, path):
            if format == "gguf":
                pretrained.architectures("gguf_weights").write_adapter(path, self._core.to_file().model, self.trainable)
            elif format == "peft":
                model = self._core.to_file().model
                origin = to_peft.origin_beside(model, self._core.source.origin)
                to_peft.write(path, model, self.adapter().keys(), origin)
            else:
                deliver(adapter_files.to_bytes(self.adapter(), self._core.model), path)

    def close(self) -> None:
        super().close()
        if self._ranks:
            self._ranks.leave()

    @property
    def _writes_files(self) -> bool:
        return not (self._ranks and self._ranks.rank)

    def _together(self) -> contextlib.AbstractContextManager[None]:
        return self._ranks.together() if self._ranks else contextlib.nullcontext()

    def _batch(self, inputs: Inputs, labels: Labels) -> Batch:
        return Batch(inputs, self._reader.labels(labels))

    def _step(self, batch: Batch | None, outputs: tuple[str, ...] = (), ahead: Lookahead | None = None) -> BatchResult:
        self._calibrate([batch])
        return self._learner.step(batch, outputs, ahead)

    def _gradients(self, batch: Batch, wanted: tuple[str, ...] = ()) -> dict[str, Array]:
        with self._together() if self._restored.may_be_uncalibrated else contextlib.nullcontext():
            self._calibrate([batch])
        return self._learner.gradients(batch, wanted)

    def _calibrate(self, batches: Iterable[Batch | None]) -> None:
        if self._restored.may_be_uncalibrated:
            calibrate(self._core, self._restored, self._trainable, batches, self._ranks)

    def _rows_ahead(self, samples: Samples, batch_size: int, max_steps: int | None) -> Array:
        """The samples that `fit` would train on if it were called now. They must be the same in each epoch."""
        position = self._saved_position or {}
        random = copy.deepcopy(self._random)
        random.bit_generator.state = position.get("random") or random.bit_generator.state
        batches = Source(self._reader, samples, None, batch_size).draw_batches(samples, random)
        batches = batches[position.get("steps_done", 0) :]
        if max_steps is None or (count := max(max_steps - position.get("total_steps", 0), 0)) > len(batches):
            return np.arange(len(samples))
        return np.concatenate([np.zeros(0, int), *batches[:count]])

    def _choose_defaults(self, batch_size: int, set_rate: bool) -> defaults.Choice:
        """Settle what the arguments left open. Every rank calls it, with the size of its own part of a batch."""
        # The other members of a group would run the convolutions without their BatchNorm.
        is_open = "restore_batch_norm" in self._undecided and not (self._restored.layers or self._is_in_group)
        self._undecided.clear()
        if self._adapters:
            return defaults.Choice()
        with self._together(), self._core.using():
            batch_size = min(self._ranks.gather(batch_size)) if self._ranks else batch_size
            restore = None if is_open else bool(self._restored.layers)
            values = self._core.weights.current()
            choice = defaults.choose(self._core.model, values, self._trainable, batch_size, restore)
            if is_open and choice.restore_batch_norm:
                self._restored.targets = self._trainable
                self._core.extend(self._restored.apply)
                self._trainable = dict.fromkeys(self._restored.with_parameters(self._trainable))
                self._learner.add_trainable(self.trainable)
        if not isinstance(self.optimizer, Adam):
            choice = replace(choice, lr=defaults.USUAL_RATE)
        elif set_rate and choice.kind:
            self.optimizer.lr = choice.lr
        if choice.kind:
            message = "training %s, with restore_batch_norm=%s and lr=%g"
            logging.getLogger("claret").info(message, choice.kind, choice.restore_batch_norm, self.optimizer.lr)
        return choice

    def _outputs_for(self, metrics: Sequence[Metric]) -> tuple[str, ...]:
        names = ["loss"]
        outputs = [*(spec.name for spec in self._core.model.outputs), *self.loss.extra_outputs]
        for metric in metrics:
            if not isinstance(metric, Metric) or metric.name in names:
                raise InputError(f"metrics must be claret.metrics objects with distinct names, but one is {metric!r}")
            if metric.output not in (None, *outputs):
                raise InputError(f"the model has no output {metric.output!r}; {suggest(str(metric.output), outputs)}")
            names.append(metric.name)
        return tuple(metric.output or self._first_output for metric in metrics)

    def _evaluate(self, source: Source, metrics: Sequence[Metric], ranks: ProcessGroup | None) -> dict[str, float]:
        means = Means(metrics, watched := self._outputs_for(metrics))
        for batch in source.epoch():
            if batch is not None:
                means.sums += means.measure(self._learner.evaluate(batch, watched), batch)
        means.sums = ranks.total(means.sums) if ranks else means.sums
        return means.values() | means.over_the_set(ranks)


def parts_by_output(loss: Loss, model: Model) -> dict[str, tuple[Loss, float]]:
    outputs = [spec.name for spec in model.outputs]
    parts = {part.output or outputs[0]: (part, factor) for part, factor in loss.parts()}
    if strays := [name for name in parts if name not in outputs]:
        raise InputError(f"the model has no output {strays[0]!r}; {suggest(strays[0], outputs)}")
    return parts
