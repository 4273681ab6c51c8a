"""An encoder's kinds of job. Each holds its head's outputs, its loss and metrics, and how its answers are read."""

import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from scipy import special

from claret.errors import InputError, ModelError, suggest
from claret.geometry import Array
from claret.runtime.model.model import Model
from claret.session.tasks.encoders.graph import with_scale
from claret.session.tasks.encoders.sentence_modules import activation_name
from claret.session.tasks.labels import Labels, class_key, class_names, is_number
from claret.session.training.losses import standard as losses
from claret.session.training.metrics import per_sample as metrics

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"Identity": np.asarray, "Sigmoid": special.expit, "Tanh": np.tanh}


@dataclass(frozen=True)
class Embedding:
    """A vector for each text, learnt from pairs that belong together."""

    def loss(self) -> losses.Loss:
        return losses.Contrastive()

    def columns(self, outputs: Array) -> dict[str, Any]:
        return {f"embedding_{at}": column for at, column in enumerate(outputs.T)}


@dataclass(frozen=True)
class Prediction(ABC):
    """A job with a head. `names` has one for each of its outputs. In a new head, their numbers mean nothing yet."""

    PROBLEM_TYPE: ClassVar[str]  # transformers' name

    names: Sequence[str]
    is_new: bool = field(default=False, kw_only=True)

    @classmethod
    @abstractmethod
    def for_labels(cls, labels: Labels, loss: losses.Loss | None) -> Self:
        """With a new head."""

    @abstractmethod
    def targets(self, labels: Labels) -> Array:
        """What the loss takes. It raises InputError for labels that this head cannot learn."""

    @abstractmethod
    def loss(self) -> losses.Loss: ...

    @abstractmethod
    def metrics(self) -> list[metrics.Metric]: ...

    @abstractmethod
    def scores(self, logits: Array) -> Array: ...

    @abstractmethod
    def columns(self, logits: Array) -> dict[str, Any]:
        """The answers, for a table."""

    def continued_on(self, labels: Labels, loss: losses.Loss | None) -> Self:
        """The job of the same head, once it has trained on these labels."""
        self.targets(labels)
        return self

    def finish_head(self, model: Model, targets: Array) -> Model:
        """Called on a model whose last layer is new."""
        return model

    def config(self) -> dict[str, Any]:
        """Its entries for config.json."""
        return {
            "id2label": {str(at): name for at, name in enumerate(self.names)},
            "label2id": {name: at for at, name in enumerate(self.names)},
            "problem_type": self.PROBLEM_TYPE,
        }


@dataclass(frozen=True)
class Classification(Prediction):
    @abstractmethod
    def classify(self, logits: Array) -> list[Any]: ...

    def columns(self, logits: Array) -> dict[str, Any]:
        return {"label": [self.names[at] for at in logits.argmax(1)], "score": self.scores(logits).max(1)}

    def _indices(self, labels: Labels, items: list[list[str]]) -> list[list[int]]:
        """Labels are the classes' names. If a number among them is none, the numbers count the classes from 0."""
        places = {class_key(name): at for at, name in enumerate(self.names)}
        keys = {text: class_key(text) for row in items for text in row}
        numbers = {key for key in keys.values() if is_number(key)}
        counted = {str(at): at for at in range(len(self.names))}
        if not self.is_new and not numbers <= places.keys() and numbers <= counted.keys():
            places |= counted
        for row, texts in zip(labels.rows, items, strict=True):
            if strays := [text for text in texts if keys[text] not in places]:
                raise row.problem(f"has the unknown class {strays[0]!r}; {suggest(strays[0], self.names)}")
        return [[places[keys[text]] for text in row] for row in items]


@dataclass(frozen=True)
class SingleLabel(Classification):
    """One class for each text."""

    PROBLEM_TYPE = "single_label_classification"

    @classmethod
    def for_labels(cls, labels: Labels, loss: losses.Loss | None) -> Self:
        is_table = labels.table is not None and labels.table.shape[1] > 1
        names = labels.output_names() if is_table else class_names(labels.singles())
        if len(names) < 2:
            raise InputError(f"the data has only the class {names[0]!r}, but a classifier needs two")
        return cls(names, is_new=True)

    def targets(self, labels: Labels) -> Array:
        table = labels.table_for(self.names)
        if table is not None and _are_probabilities(table) and np.allclose(table.sum(1), 1, atol=1e-2):
            return table.astype(np.float32)
        return np.array(self._indices(labels, [[text] for text in labels.singles()]))[:, 0]

    def loss(self) -> losses.Loss:
        return losses.CrossEntropy()

    def metrics(self) -> list[metrics.Metric]:
        return [metrics.Accuracy()]

    def scores(self, logits: Array) -> Array:
        return np.asarray(special.softmax(logits, 1))

    def classify(self, logits: Array) -> list[str]:
        return [self.names[at] for at in logits.argmax(1)]


@dataclass(frozen=True)
class MultiLabel(Classification):
    """Any number of labels for each text, each with a probability of its own."""

    PROBLEM_TYPE = "multi_label_classification"

    @classmethod
    def for_labels(cls, labels: Labels, loss: losses.Loss | None) -> Self:
        if _has_flags(labels):
            return cls(labels.output_names(), is_new=True)
        names = class_names(text for row in labels.sets() for text in row)
        if len(names) < 2:
            raise InputError(f"{labels} name the classes {names}, but a classifier needs two")
        return cls(names, is_new=True)

    def targets(self, labels: Labels) -> Array:
        if _has_flags(labels):
            table = labels.table_for(self.names)
            if table is None or not _are_probabilities(table):
                raise InputError(f"{labels} must be a number from 0 to 1 for each of {list(self.names)}")
            return table.astype(np.float32)
        if labels.table is not None and not labels.are_lists and not self.is_new:
            raise InputError(f"{labels} are single numbers, but the model gives each text a list of labels")
        result = np.zeros((len(labels.rows), len(self.names)), np.float32)
        for row, indices in zip(result, self._indices(labels, labels.sets(self.names)), strict=True):
            row[indices] = 1
        return result

    def loss(self) -> losses.Loss:
        return losses.BCEWithLogits()

    def metrics(self) -> list[metrics.Metric]:
        return [metrics.Custom(_f1, "f1")]

    def scores(self, logits: Array) -> Array:
        return np.asarray(special.expit(logits))

    def classify(self, logits: Array) -> list[list[str]]:
        return [list(itertools.compress(self.names, row > 0)) for row in logits]

    def columns(self, logits: Array) -> dict[str, Any]:
        chosen = {"labels": [json.dumps(names, ensure_ascii=False) for names in self.classify(logits)]}
        return super().columns(logits) | chosen | _score_columns(self.names, self.scores(logits))


@dataclass(frozen=True)
class Regression(Prediction):
    """Numbers for each text, such as a reranker's score.

    Attributes:
        activation: What makes a score of an output.
        is_logit: Whether the output is the logit of a probability, rather than the number itself.
    """

    PROBLEM_TYPE = "regression"

    activation: str = "Identity"
    is_logit: bool = False

    @classmethod
    def for_labels(cls, labels: Labels, loss: losses.Loss | None) -> Self:
        _check_numbers(labels)
        return cls(labels.output_names(), is_new=True).continued_on(labels, loss)

    def continued_on(self, labels: Labels, loss: losses.Loss | None) -> Self:
        """A logit stays one, unless the labels are no probabilities or the loss is for plain numbers."""
        targets = self.targets(labels)
        if isinstance(loss, losses.BCEWithLogits):
            return self if self.is_logit else replace(self, activation="Sigmoid", is_logit=True)
        if self.is_logit and loss is None and _are_probabilities(targets):
            return self
        return replace(self, activation="Identity", is_logit=False)

    def targets(self, labels: Labels) -> Array:
        _check_numbers(labels)
        if (table := labels.table_for(self.names)) is None:
            raise InputError(f"{labels} do not give a number for each of the model's outputs, {list(self.names)}")
        return table.astype(np.float32)

    def finish_head(self, model: Model, targets: Array) -> Model:
        """A new layer gives numbers near 1, and would take long to reach prices or years."""
        if self.is_logit:
            return model
        spread = targets.std(0, dtype=np.float64)
        return with_scale(model, [np.where(spread > 0, spread, 1).tolist(), targets.mean(0, dtype=np.float64).tolist()])

    def loss(self) -> losses.Loss:
        return losses.BCEWithLogits() if self.is_logit else losses.MSE()

    def metrics(self) -> list[metrics.Metric]:
        as_label = _ACTIVATIONS["Sigmoid" if self.is_logit else "Identity"]
        return [metrics.Custom(lambda logits, targets: abs(as_label(logits) - targets).mean(1), "mae")]

    def scores(self, logits: Array) -> Array:
        return _ACTIVATIONS[self.activation](logits[:, 0] if len(self.names) == 1 else logits)

    def columns(self, logits: Array) -> dict[str, Any]:
        scores = self.scores(logits)
        return {"score": scores} if scores.ndim == 1 else _score_columns(self.names, scores)

    def config(self) -> dict[str, Any]:
        module = "linear" if self.activation == "Identity" else "activation"
        return super().config() | {
            "problem_type": None if self.is_logit else self.PROBLEM_TYPE,
            "sentence_transformers": {"activation_fn": f"torch.nn.modules.{module}.{self.activation}"},
        }


def stated_task(config: Mapping[str, Any], count: int, file: Path) -> Prediction:
    """The job of a head with `count` outputs, as transformers' pipeline and sentence-transformers read config.json."""
    named = config.get("id2label") or {}
    names = [str(named.get(str(at), at)) for at in range(count)]
    kinds = {kind.PROBLEM_TYPE: kind for kind in (SingleLabel, MultiLabel, Regression)}
    if (problem_type := config.get("problem_type") or SingleLabel.PROBLEM_TYPE) not in kinds:
        raise ModelError(f"{file} sets problem_type to {problem_type!r}; {suggest(str(problem_type), kinds)}")
    if count > 1:
        return kinds[problem_type](names)
    is_logit = problem_type != Regression.PROBLEM_TYPE
    path = (config.get("sentence_transformers") or {}).get("activation_fn")
    if path := path or config.get("sbert_ce_default_activation_function"):
        return Regression(names, activation_name(path, _ACTIVATIONS, file), is_logit)
    return Regression(names, "Sigmoid" if is_logit else "Identity", is_logit)


def _are_probabilities(table: Array) -> bool:
    return bool(((table >= 0) & (table <= 1)).all())


def _has_flags(labels: Labels) -> bool:
    """Whether a row has a number for each class, rather than the numbers of its classes."""
    table = labels.table
    return len(labels.columns) > 1 or (table is not None and table.shape[1] > 1 and _are_probabilities(table))


def _check_numbers(labels: Labels) -> None:
    if labels.table is not None:
        return
    for row, items in zip(labels.rows, labels.items, strict=True):
        if not items or len(items) != len(labels.items[0]) or not all(map(is_number, items)):
            found = repr(", ".join(items)) if items else "nothing"
            raise row.problem(f"has {found:.40} in {labels.columns[0]!r}, where numbers such as 0.5 are needed")


def _score_columns(names: Sequence[str], scores: Array) -> dict[str, Array]:
    return {f"score_{name}": column for name, column in zip(names, scores.T, strict=True)}


def _f1(logits: Array, targets: Array) -> float:
    """Over all pairs of a text and a label. Most are no's, so the share of right answers would say little."""
    found, wanted = logits > 0, targets > 0.5
    total = found.sum() + wanted.sum()
    return float(2 * (found & wanted).sum() / total) if total else 1.0
