"""Prediction: a head gives each sample one class, several, or numbers. Arrays, tables, images and texts share it."""

import json

import numpy as np

from claret.geometry import Array
from claret.runtime.model.model import Model, load
from claret.session.nn import functions
from claret.session.nn.tensor import Tensor
from claret.session.tasks.kinds.task import Answers, Task, Training
from claret.session.tasks.labels.choice import choose_problem_type, match_problem_type
from claret.session.tasks.labels.problem_types import (
    Classification,
    ProblemType,
    Regression,
    SingleLabel,
    are_distributions,
)
from claret.session.tasks.pipelines import scaling
from claret.session.tasks.pipelines.network import Network
from claret.session.tasks.pipelines.pipeline import CONFIG, Predictor
from claret.session.training.fit.batches import CLASSES
from claret.session.training.losses.standard import NLL, Loss, Terms

_UNEXPLAINED = 0.9  # the share of the labels' variance above which a model has not learnt them


class _OnProbabilities(NLL):
    """The cross-entropy of probabilities, which stop at float32's epsilon, as in scikit-learn's `log_loss`."""

    def terms(self, output: Tensor, labels: Tensor) -> Terms:
        return super().terms(functions.log(functions.maximum(output, float(np.finfo(np.float32).eps))), labels)


class Prediction(Task):
    NAME = "prediction"
    NEEDS = "a network or a text encoder, which to answer has a head for whole samples"

    pipeline: Predictor

    def is_suitable(self) -> bool:
        if not isinstance(self.pipeline, Predictor):
            return False
        return self.data.is_labelled or bool(self.pipeline.head(self.data).size)

    def prepare(self, loss: Loss | None) -> Training:
        pipeline = self.pipeline
        labels = pipeline.labels(self.data, with_held_out=False)
        problem = choose_problem_type(labels, pipeline.head(self.data), loss, self.data)
        # Both sets are read together, so that a number means the same class in each.
        targets = problem.targets(pipeline.labels(self.data, with_held_out=True))
        model, fresh = self._with_head(problem) if problem.is_new else (pipeline.model, [])
        model, notes = self._with_scaling(model, problem, targets[: len(labels)])
        is_anonymous = labels.are_indices and problem.is_unnamed
        classes = list(problem.names) if isinstance(problem, Classification) and not is_anonymous else []
        config = {} if is_anonymous and isinstance(problem, SingleLabel) else problem.config()
        model = model.with_metadata({CLASSES: json.dumps(classes), CONFIG: json.dumps(config)})
        data, held_out = pipeline.samples(model, self.data, targets)
        model = model.with_metadata(data.metadata)
        return Training(
            model, data, held_out, pipeline.on_output(loss or problem.loss()), problem.metrics(), fresh, notes
        )

    def prepare_evaluation(self, loss: Loss | None) -> Training:
        pipeline = self.pipeline
        labels = pipeline.labels(self.data, with_held_out=True)
        problem = match_problem_type(labels, pipeline.head(self.data), loss)
        targets = problem.targets(labels)
        data, held_out = pipeline.samples(pipeline.model, self.data, targets)
        metrics = [*problem.metrics(), *problem.further_metrics(targets)]
        classes = problem.names if isinstance(problem, Classification) or problem.size > 1 else ()
        usual = _OnProbabilities() if self._gives_probabilities(problem) else problem.loss()
        on_output = pipeline.on_output(loss or usual)
        return Training(pipeline.model, data, held_out, on_output, metrics, classes=classes)

    def answer(self) -> Answers:
        head = self.pipeline.head(self.data)
        problem = head.stated or head.guessed
        outputs = self.pipeline.run(self.data)
        logits = problem.logits_of(outputs[head.output], head.ending)
        is_worth_lines = isinstance(self.pipeline, Network) and (
            self.data.samples.names or isinstance(problem, SingleLabel) or not problem.is_unnamed
        )
        return Answers(outputs, problem.columns(logits), problem.describe(logits) if is_worth_lines else None)

    def _gives_probabilities(self, problem: ProblemType) -> bool:
        """Whether it is a classifier such as scikit-learn's, which gives them with no Softmax to show it."""
        network = self.pipeline
        if not (isinstance(network, Network) and isinstance(problem, SingleLabel)):
            return False
        if all(op.proto.domain != "ai.onnx.ml" for op in network.model.structure.ops):
            return False
        rows = np.arange(min(len(self.data.samples), 32))
        return are_distributions(network.try_rows(self.data, rows).reshape(len(rows), -1))

    def _with_head(self, problem: ProblemType) -> tuple[Model, list[str]]:
        """The model and its new weights. A head that only adds classes keeps the weights of the others."""
        before = self.pipeline.model
        current = self.pipeline.head(self.data).stated
        model, fresh = self.pipeline.with_head(self.data, problem)
        is_same_type = isinstance(current, Classification) and type(current) is type(problem)
        if current and is_same_type and list(problem.names[: current.size]) == list(current.names):
            model = keep_known_classes(before, model, fresh)
        return model, fresh

    def _with_scaling(self, model: Model, problem: ProblemType, targets: Array) -> tuple[Model, list[str]]:
        """An untrained layer takes and gives numbers near 1, and would take long to reach prices or years."""
        pipeline = self.pipeline
        if self.options.scale is False:
            return model, []
        has_numbers = isinstance(problem, Regression) and not problem.is_logit
        scales_targets = has_numbers and problem.is_new
        notes = []
        if isinstance(pipeline, Network) and pipeline.may_scale(self.data):
            columns = scaling.read_columns(model, self.data.samples)
            has_raw_columns = columns is not None and (self.options.scale or scaling.is_raw(columns))
            has_numbers = has_numbers and not pipeline.head(self.data).ending
            has_raw_targets = has_numbers and (self.options.scale or scaling.is_raw(targets))
            if len(model.inputs[0].shape or ()) > 2 and not self.options.scale:
                # A network for sequences may be pretrained. Raw ones would undo the scale of its targets, though.
                has_raw_columns = has_raw_columns and has_raw_targets and not problem.is_new
            is_forced = self.options.scale or problem.is_new
            if (has_raw_columns or has_raw_targets) and (is_forced or not self._has_learnt(pipeline, problem, targets)):
                scales_targets = scales_targets or bool(has_raw_targets)
                if has_raw_columns and columns is not None:
                    model = scaling.with_input_scale(model, *scaling.statistics(columns))
                    notes.append("the model now standardizes its columns itself")
        if scales_targets:
            model = pipeline.with_output_scale(model, *scaling.statistics(targets))
            notes.append("the model now scales its output to the labels' mean and spread")
        return model, notes

    def _has_learnt(self, network: Network, problem: ProblemType, targets: Array) -> bool:
        """Whether the model answers better than a constant, and so was trained in the data's own units."""
        head = network.head(self.data)
        count = 1024 if len(network.model.inputs[0].shape or ()) <= 2 else 32
        rows = np.unique(np.linspace(0, len(targets) - 1, count).astype(int))
        logits = problem.logits_of(network.try_rows(self.data, rows), head.ending)
        scores = problem.scores(logits).reshape(len(rows), -1)
        wanted = targets[rows] if targets.ndim > 1 else targets[rows, None] == np.arange(scores.shape[1])
        return bool(np.mean((scores - wanted) ** 2) < _UNEXPLAINED * wanted.var(0).mean())


def keep_known_classes(before: Model, model: Model, fresh: list[str]) -> Model:
    """The model with a larger last layer, whose first outputs get the weights that they had before."""
    return load(model, {x: _overlay(before.values(x), model.values(x)) for x in fresh if x in before.weights})


def _overlay(smaller: Array, larger: Array) -> Array:
    result = larger.copy()
    result[tuple(map(slice, smaller.shape))] = smaller
    return result
