"""TrainSession: a Session that also learns."""

import functools
import itertools
from collections.abc import Container, Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from claret.cl_kernels.codegen.launch import Family
from claret.errors import InputError, ModelError, suggest, warn
from claret.geometry import FLOAT32, FLOAT64, INT32, Array
from claret.runtime import ir
from claret.runtime.ir.evaluate import Probe
from claret.runtime.lowering.context import Training
from claret.runtime.lowering.support import may_have_gradient
from claret.runtime.model.model import ModelSource, load
from claret.runtime.model.training_form import for_training
from claret.runtime.model.weights import Role
from claret.runtime.passes import autodiff
from claret.runtime.passes.placement import Pins
from claret.session.arrays import Inputs, as_array, as_tensor, by_name, convert, prepare_inputs
from claret.session.inference import Session
from claret.session.training import step_graph
from claret.session.training.callbacks import Callback, Progress
from claret.session.training.fit import BatchResult, Dataset, History, Means, batch_rows, run_epochs
from claret.session.training.losses import CrossEntropy, Loss
from claret.session.training.metrics import Metric
from claret.session.training.optimizers import Adam, Optimizer
from claret.session.training.options import check_whole
from claret.session.training.selection import Patterns, select_trainable, warn_of_merged
from claret.session.training.step_graph import LABELS, STEP

Purpose = Literal["step", "gradients", "evaluate"]


class TrainSession(Session):
    """Fine-tunes a model. `run`, `evaluate` and `export` see the network in evaluation mode.

    The defaults are `CrossEntropy()` and `Adam()`. `trainable` and `frozen` are glob patterns over weight names.
    `seed` fixes Dropout's masks and the shuffling in `fit`. Weights that the exporter merged because they were equal
    train as one, with a warning; `separate_merged=True` gives each its own copy, and False only ends the warning.
    The other arguments are those of `Session`.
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
        separate_merged: bool | None = None,
        device: str | None = None,
        kernels: Family | None = None,
        fallback: bool = True,
        precision: str = "float32",
        pin: Pins | None = None,
    ) -> None:
        self._loss = CrossEntropy() if loss is None else loss
        self._optimizer = Adam() if optimizer is None else optimizer
        if not isinstance(self._loss, Loss):
            raise InputError(f"loss must be an object from claret.losses, such as CrossEntropy(), but is {loss!r}")
        if not isinstance(self._optimizer, Optimizer):
            raise InputError(f"optimizer must be an object from claret.optim, such as Adam(), but is {optimizer!r}")
        prepared = for_training(load(model), bool(separate_merged))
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
        super().__init__(prepared, device, kernels, fallback, precision, pin=pin)
        self._engine.store.assign({STEP: np.zeros((), INT32)})
        if separate_merged is None:
            warn_of_merged(self.model, self._trainable)
        reached = may_have_gradient(self.model, self._output)
        if not reached.isdisjoint(self._trainable):  # else the first step is an error
            self._warn_of_unreached(reached)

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
            prepare_inputs(self.model, held_out.inputs)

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
        return Dataset(
            {spec.name: as_tensor(spec, x) for spec, x in by_name(self.model, inputs).items() if x is not None},
            as_array(labels, "labels"),
        )

    def _run_batch(self, purpose: Purpose, with_output: bool, batch: Dataset) -> BatchResult:
        results = self._run_labelled(purpose, batch.inputs, batch.labels, with_output)
        return BatchResult(float(results["loss"]), float(results["weight"]), results.get("output"))

    def _run_labelled(
        self, purpose: Purpose, inputs: Inputs, labels: ArrayLike, with_output: bool = False
    ) -> dict[str, Array]:
        arrays, targets = prepare_inputs(self.model, inputs), as_array(labels, "labels")
        if not targets.size:
            raise InputError(f"a batch must hold at least one label, but labels have the shape {list(targets.shape)}")
        arrays[LABELS] = convert(targets, INT32 if targets.dtype.kind in "biu" else self._label_dtype, "labels")
        with self._using() as engine:
            if (settings := self._optimizer.settings()) != self._settings:
                values = np.array(list(settings.values()))
                engine.store.assign({step_graph.settings_name(t): values.astype(t) for t in (FLOAT32, FLOAT64)})
                self._settings = settings
            trace = functools.partial(self._trace_labelled, purpose, with_output, arrays)
            return self._replay((purpose, with_output, self._optimizer.structure()), trace, arrays)

    def _trace_labelled(self, purpose: Purpose, with_output: bool, arrays: dict[str, Array], probe: Probe) -> ir.Graph:
        key = ir.mix(step_graph.step_counter(), self._dropout_key)
        training = None if purpose == "evaluate" else Training(frozenset(self._trainable), key)
        context, weights, outputs = self._trace(probe, arrays, training)
        if not isinstance(output := outputs[self._output], ir.Node):
            raise ModelError(f"the output {self._output!r} is not a tensor; name another with the loss's `output=`")
        objective = step_graph.objective(self._loss, self._output, output, arrays[LABELS])
        checks = (*context.checks, *objective.checks)
        results = {"loss": objective.value, "weight": objective.weight}
        if with_output:
            results["output"] = output
        if purpose == "evaluate":
            return ir.Graph(results, checks)

        gradients = self._differentiate(objective.value, weights)
        if purpose == "gradients":
            return ir.Graph(gradients, checks, volatile=frozenset([STEP, *self._trainable]))
        checks += tuple(step_graph.finite_checks(objective.value, gradients, context.updates))
        learning = step_graph.optimizer_updates(self._optimizer, weights, gradients, self._engine.store)
        updates = (*context.updates, *learning)
        return ir.Graph(results, checks, updates, frozenset(itertools.chain(*updates)))

    def _differentiate(self, loss: ir.Node, weights: dict[str, ir.Node]) -> dict[str, ir.Node]:
        found = autodiff.gradients(loss, [weights[name] for name in self._trainable])
        gradients = {name: gradient for name, gradient in zip(self._trainable, found, strict=True) if gradient}
        if not gradients:
            raise ModelError(f"no trainable weight affects the output {self._output!r} in a way that has a gradient")
        self._warn_of_unreached(gradients)
        return gradients

    def _warn_of_unreached(self, reached: Container[str]) -> None:
        """The graph shows most of these. A trace adds those in an untaken branch or behind a flat function."""
        if unreached := [name for name in self._trainable if name not in reached and name not in self._unreached]:
            self._unreached.update(unreached)
            warn(f"no gradient reaches these weights, so they will not change: {unreached}")
