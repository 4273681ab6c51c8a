"""TrainSession: a Session that also learns."""

import functools
import itertools
import warnings
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from claret.cl_kernels.codegen.launch import Family
from claret.errors import InputError, ModelError, suggest
from claret.geometry import FLOAT32, FLOAT64, INT32, Array
from claret.runtime import ir
from claret.runtime.ir.evaluate import LeafReader
from claret.runtime.lowering.context import Training
from claret.runtime.model.model import ModelSource, load
from claret.runtime.model.training_form import for_training
from claret.runtime.model.weights import Role
from claret.runtime.passes import autodiff
from claret.session.arrays import Inputs, as_array, by_name, convert, prepare_inputs
from claret.session.inference import Session
from claret.session.training import step_graph
from claret.session.training.callbacks import Callback, Progress
from claret.session.training.fit import BatchResult, Dataset, History, Means, batch_rows, run_epochs
from claret.session.training.losses import CrossEntropy, Loss
from claret.session.training.metrics import Metric
from claret.session.training.optimizers import Adam, Optimizer
from claret.session.training.options import check_whole
from claret.session.training.selection import Patterns, select_trainable
from claret.session.training.step_graph import LABELS, STEP

Purpose = Literal["step", "gradients", "evaluate"]


class TrainSession(Session):
    """Fine-tunes a model. `run`, `evaluate` and `export` see the network in evaluation mode.

    The defaults are `CrossEntropy()` and `Adam()`. `trainable` and `frozen` are glob patterns over weight names.
    `seed` fixes Dropout's masks and the shuffling in `fit`. The other arguments are those of `Session`.
    """

    def __init__(
        self,
        model: ModelSource,
        loss: Loss | None = None,
        optimizer: Optimizer | None = None,
        trainable: Patterns = None,
        frozen: Patterns = None,
        *,
        seed: int = 0,
        device: str | None = None,
        kernels: Family | None = None,
        fallback: bool = True,
        precision: str = "float32",
    ) -> None:
        self._loss = CrossEntropy() if loss is None else loss
        self._optimizer = Adam() if optimizer is None else optimizer
        if not isinstance(self._loss, Loss):
            raise InputError(f"loss must be an object from claret.losses, such as CrossEntropy(), but is {loss!r}")
        if not isinstance(self._optimizer, Optimizer):
            raise InputError(f"optimizer must be an object from claret.optim, such as Adam(), but is {optimizer!r}")
        prepared = for_training(load(model))
        outputs = {spec.name: spec for spec in prepared.outputs}
        self._output = self._loss.output or next(iter(outputs))
        if self._output not in outputs:
            raise InputError(f"the model has no output {self._output!r}; {suggest(self._output, outputs)}")
        self._label_dtype = FLOAT64 if outputs[self._output].dtype == FLOAT64 else FLOAT32
        self._trainable = dict.fromkeys(select_trainable(prepared, trainable, frozen))
        self._random = np.random.default_rng(check_whole("seed", seed, 0))
        self._dropout_key = int(self._random.integers(2**31))
        self._settings: dict[str, float] = {}
        self._unreached: set[str] = set()
        super().__init__(prepared, device, kernels, fallback, precision)
        self._engine.store.assign({STEP: np.zeros((), INT32)})

    @property
    def loss(self) -> Loss:
        return self._loss

    @property
    def optimizer(self) -> Optimizer:
        """Its settings, such as `lr`, may be changed between steps."""
        return self._optimizer

    @property
    def trainable(self) -> list[str]:
        """The names of the weights that train."""
        return list(self._trainable)

    def step(self, inputs: Inputs, labels: ArrayLike) -> float:
        """Forward, backward and update. Returns the loss before the update. After an error, nothing has changed."""
        return float(self._run_labelled("step", inputs, labels)["loss"])

    def gradients(self, inputs: Inputs, labels: ArrayLike) -> dict[str, Array]:
        """The gradients that `step` would apply, by weight name. Changes no state."""
        return self._run_labelled("gradients", inputs, labels)

    def evaluate(
        self, inputs: Inputs, labels: ArrayLike, metrics: Sequence[Metric] = (), batch_size: int = 32
    ) -> dict[str, float]:
        """The loss and each metric over a data set."""
        data, means = self._dataset(inputs, labels), Means(metrics)
        for rows in batch_rows(np.arange(len(data)), check_whole("batch_size", batch_size, 1)):
            batch = data.take(rows)
            means.add(self._run_batch("evaluate", bool(metrics), batch), batch.labels)
        return means.values()

    def fit(
        self,
        inputs: Inputs,
        labels: ArrayLike,
        epochs: int = 3,
        batch_size: int = 32,
        validation: tuple[Inputs, ArrayLike] | None = None,
        metrics: Sequence[Metric] = (),
        callbacks: Sequence[Callback] = (),
        shuffle: bool = True,
    ) -> History:
        """Train on every sample `epochs` times. `validation`, a pair of inputs and labels, is evaluated after each."""
        data, batch_size = self._dataset(inputs, labels), check_whole("batch_size", batch_size, 1)
        if strangers := [callback for callback in callbacks if not isinstance(callback, Callback)]:
            raise InputError(f"callbacks must derive from claret.callbacks.Callback, but one is {strangers[0]!r}")
        if validation is not None:
            if not isinstance(validation, tuple | list) or len(validation) != 2:
                raise InputError(f"validation must be a pair (inputs, labels), but is {type(validation).__name__}")
            held_out = self._dataset(*validation).take(np.arange(1))  # so that a mistake shows now, not in an hour
            prepare_inputs(self.model.inputs, held_out.inputs)

        # BatchNorm cannot train on one sample, so a lone last one joins the batch before it.
        lone_sample_ok = all(weight.role is not Role.STATISTIC for weight in self._weights.values())
        cut = functools.partial(batch_rows, batch_size=batch_size, lone_sample_ok=lone_sample_ok)
        arrange = self._random.permutation if shuffle else np.arange
        return run_epochs(
            functools.partial(self._run_batch, "step", bool(metrics)),
            data,
            (cut(arrange(len(data))) for _ in itertools.count()),
            Progress(check_whole("epochs", epochs, 0), len(cut(np.arange(len(data))))),
            metrics,
            callbacks,
            lambda: {} if validation is None else self.evaluate(*validation, metrics, batch_size),
        )

    def _is_weight(self, name: str) -> bool:
        return name in self._trainable or super()._is_weight(name)

    def _dataset(self, inputs: Inputs, labels: ArrayLike) -> Dataset:
        return Dataset(by_name(self.model.inputs, inputs), as_array(labels, "labels"))

    def _run_batch(self, purpose: Purpose, with_output: bool, batch: Dataset) -> BatchResult:
        results = self._run_labelled(purpose, batch.inputs, batch.labels, with_output)
        return BatchResult(float(results["loss"]), float(results["weight"]), results.get("output"))

    def _run_labelled(
        self, purpose: Purpose, inputs: Inputs, labels: ArrayLike, with_output: bool = False
    ) -> dict[str, Array]:
        arrays, targets = prepare_inputs(self.model.inputs, inputs), as_array(labels, "labels")
        if not targets.size:
            raise InputError(f"a batch must hold at least one label, but labels have the shape {list(targets.shape)}")
        arrays[LABELS] = convert(targets, INT32 if targets.dtype.kind in "biu" else self._label_dtype, "labels")
        with self._using() as engine:
            if (settings := self._optimizer.settings()) != self._settings:
                values = np.array(list(settings.values()))
                engine.store.assign({step_graph.settings_name(t): values.astype(t) for t in (FLOAT32, FLOAT64)})
                self._settings = settings
            trace = functools.partial(self._trace_labelled, purpose, with_output, arrays)
            return engine.run((purpose, with_output, self._optimizer.structure()), trace, arrays)

    def _trace_labelled(
        self, purpose: Purpose, with_output: bool, arrays: dict[str, Array], read: LeafReader
    ) -> ir.Graph:
        key = ir.mix(step_graph.step_counter(), self._dropout_key)
        training = None if purpose == "evaluate" else Training(frozenset(self._trainable), key)
        context, weights, outputs = self._trace(read, arrays, training)
        objective = step_graph.objective(self._loss, self._output, outputs[self._output], arrays[LABELS])
        checks, guards = (*context.checks, *objective.checks), tuple(context.guards.values())
        results = {"loss": objective.value, "weight": objective.weight}
        if with_output:
            results["output"] = outputs[self._output]
        if purpose == "evaluate":
            return ir.Graph(results, checks, guards=guards)

        gradients = self._differentiate(objective.value, weights)
        if purpose == "gradients":
            return ir.Graph(gradients, checks, guards=guards, volatile=frozenset([STEP, *self._trainable]))
        checks += tuple(step_graph.finite_checks(objective.value, gradients, context.updates))
        learning = step_graph.optimizer_updates(self._optimizer, weights, gradients, self._engine.store)
        updates = (*context.updates, *learning)
        return ir.Graph(results, checks, updates, guards, frozenset(itertools.chain(*updates)))

    def _differentiate(self, loss: ir.Node, weights: dict[str, ir.Node]) -> dict[str, ir.Node]:
        found = autodiff.gradients(loss, [weights[name] for name in self._trainable])
        gradients = {name: gradient for name, gradient in zip(self._trainable, found, strict=True) if gradient}
        if not gradients:
            raise ModelError(f"no trainable weight affects the output {self._output!r} in a way that has a gradient")
        if unreached := [name for name in self._trainable if name not in gradients and name not in self._unreached]:
            self._unreached.update(unreached)
            warnings.warn(f"no gradient reaches these weights, so they will not change: {unreached}", stacklevel=7)
        return gradients
