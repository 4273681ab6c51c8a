"""Elementwise: a network learns arrays that line up with its output, such as sequences or images."""

from dataclasses import replace

import numpy as np

from claret.geometry import Array, Shape
from claret.runtime.model.model import Model
from claret.session.tasks.kinds.task import Answers, Task, Training
from claret.session.tasks.labels.choice import confirm_new_head
from claret.session.tasks.labels.reading import IGNORED
from claret.session.tasks.pipelines import scaling
from claret.session.tasks.pipelines.network import Network
from claret.session.training.losses import standard as losses
from claret.session.training.losses.labels import same_but_for_ones, without
from claret.session.training.metrics.agreement import MeanError
from claret.session.training.metrics.per_sample import Accuracy, Metric
from claret.session.training.metrics.whole_set import F1

_WHITE = 255


class Elementwise(Task):
    """This task also takes a loss without `predicts`, and gives the plain outputs of a network that states no head."""

    NAME = "elementwise"
    NEEDS = "a network without a tokenizer, and labels that are numbers"

    pipeline: Network

    def is_suitable(self) -> bool:
        network = self.pipeline
        if not isinstance(network, Network):
            return False
        if not self.data.is_labelled:
            return self.is_asked or not (network.config or self.data.samples.names) or not network.head(self.data).size
        labels = self._labels
        loss = self.options.loss
        assert not isinstance(loss, str)
        shape = network.output_shape(self.data)
        if labels.dtype.kind == "U":
            return False
        if self.is_asked or (loss and not loss.predicts):
            return True
        if network.head(self.data).size:
            is_on_classes = losses.predicts(loss) == "class"
            are_weights = is_on_classes and labels.shape[1:] == shape[1:] and not _sum_to_one(labels)
            return are_weights or sum(extent > 1 for extent in labels.shape[1:]) > 1
        return labels.size > len(labels) and not (labels.ndim == 2 and network.gives_features)

    def prepare(self, loss: losses.Loss | None) -> Training:
        network = self.pipeline
        shape = (len(self._labels), *network.output_shape(self.data)[1:])
        notes = self._read_flags(loss) if len(shape) > 3 else []
        loss = loss or self._choose_loss(shape)
        model = network.model
        fresh = list[str]()
        has, needs = self._count_channels(shape, loss)
        problem = f"the labels need {needs} channels, but the model has {has}"
        if needs != has and confirm_new_head(self.data, problem, can_keep=False):
            model, fresh = network.with_channels(has, needs, loss, self.options.seed or 0)
        if not fresh and loss.predicts == "number" and self._needs_scaling(shape):
            model = self._with_scaling(model, shape)
            notes.append("the model now standardizes its sequences, and scales its output to the labels")
        metrics = [Accuracy()] if loss.predicts in ("class", "binary") else []
        model = model.with_metadata(self.data.samples.metadata)
        return Training(
            model, self.data.samples, self.data.held_out_samples, network.on_output(loss), metrics, fresh, notes
        )

    def prepare_evaluation(self, loss: losses.Loss | None) -> Training:
        training = self.prepare(loss)
        further: dict[str | None, list[Metric]] = {
            "class": [F1("macro")],
            "binary": [F1()],
            "number": [MeanError(), MeanError("rmse")],
        }
        return replace(training, metrics=[*training.metrics, *further.get(training.loss.predicts, ())])

    def answer(self) -> Answers:
        return Answers(self.pipeline.run(self.data))

    @property
    def _labels(self) -> Array:
        assert self.data.samples.labels is not None
        return self.data.samples.labels

    def _needs_scaling(self, shape: Shape) -> bool:
        """Whether a model from sequences to sequences has yet to learn numbers that are far from 1."""
        network = self.pipeline
        labels = self._labels
        if self.options.scale is False or len(shape) != 3 or not same_but_for_ones(shape, labels.shape):
            return False
        if len(network.model.outputs) > 1 or network.head(self.data).ending or not network.may_scale(self.data):
            return False
        if scaling.read_columns(network.model, self.data.samples) is None:
            return False
        if self.options.scale or not scaling.is_raw(labels):
            return bool(self.options.scale)
        rows = np.unique(np.linspace(0, len(labels) - 1, 32).astype(int))
        errors = network.try_rows(self.data, rows) - labels.reshape(shape)[rows]
        return bool(np.mean(errors**2) > labels.var(0).mean())

    def _with_scaling(self, model: Model, shape: Shape) -> Model:
        columns = scaling.read_columns(model, self.data.samples)
        assert columns is not None
        output = model.outputs[0]
        targets = scaling.steps_as_rows(self._labels.reshape(shape), output.shape or (None,) * 3)
        model = scaling.with_input_scale(model, *scaling.statistics(columns))
        return scaling.with_output_scale(model, output.name, *scaling.statistics(targets))

    def _read_flags(self, loss: losses.Loss | None) -> list[str]:
        """Turn a black and white image for each channel into yes and no."""
        if (loss and loss.predicts not in ("class", "binary")) or set(np.unique(self._labels)) != {0, _WHITE}:
            return []
        for part in filter(None, (self.data.samples, self.data.held_out_samples)):
            assert part.labels is not None
            part.labels = (part.labels > 0).astype(np.uint8)
        return [f"the labels are black and white, so {_WHITE} counts as 1"]

    def _choose_loss(self, shape: Shape) -> losses.Loss:
        labels = self._labels
        are_classes = _class_axis(shape, labels.shape) is not None and not same_but_for_ones(shape, labels.shape)
        if (are_classes and not (labels % 1).any()) or _sum_to_one(labels):
            return losses.CrossEntropy()
        return losses.BCEWithLogits() if np.isin(labels, (0, 1)).all() else losses.MSE()

    def _count_channels(self, shape: Shape, loss: losses.Loss) -> tuple[int, int]:
        """Those of the model, and those that the labels need. Both are 0 where the shapes do not tell."""
        labels = self._labels
        is_replaced = self.options.replace_head
        if (axis := _class_axis(shape, labels.shape)) is not None and loss.predicts == "class":
            count = int(np.nan_to_num(labels)[labels != getattr(loss, "ignore_index", IGNORED)].max(initial=1)) + 1
            return shape[axis], count if is_replaced else max(count, shape[axis])
        if axis is not None and is_replaced:
            return shape[axis], 1
        for axis in (1, len(shape) - 1) if labels.ndim == len(shape) > 1 and is_replaced else ():
            if without(shape, axis) == without(labels.shape, axis):
                return shape[axis], labels.shape[axis]
        return 0, 0


def _class_axis(output: Shape, labels: Shape) -> int | None:
    """The axis of the output that the labels lack: the first after the batch, or else the last."""
    axes = (1, len(output) - 1) if len(output) > 2 else ()
    return next((axis for axis in axes if without(output, axis) == labels), None)


def _sum_to_one(labels: Array) -> bool:
    axes = [axis for axis in (1, -1) if labels.ndim > 1 and labels.shape[axis] > 1]
    return labels.min() >= 0 and any(np.allclose(labels.sum(axis), 1, atol=1e-2) for axis in axes)
