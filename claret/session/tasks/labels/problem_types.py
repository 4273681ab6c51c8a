"""What a head predicts. Each problem type holds its outputs' names, its loss and metrics, and its decoding."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from claret.cpu_kernels.elementwise import sigmoid
from claret.errors import InputError, ModelError, suggest
from claret.geometry import Array
from claret.session.data.classes import class_key, class_names, is_number
from claret.session.tasks.encoders.sentence_modules import activation_name
from claret.session.tasks.labels.reading import IGNORED, Labels, numbered_names
from claret.session.training.losses import standard as losses
from claret.session.training.metrics.agreement import MeanError, Spearman, SubsetAccuracy
from claret.session.training.metrics.per_sample import Accuracy, Metric
from claret.session.training.metrics.whole_set import AUC, F1, softmax

_sigmoid = np.errstate(over="ignore")(sigmoid)
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"Identity": np.asarray, "Sigmoid": _sigmoid, "Tanh": np.tanh}
_NO_CLASS = "no class, since its scores are NaN or infinite; check its input"


@dataclass(frozen=True)
class ProblemType(ABC):
    """The meaning of a head. `names` has one for each of its outputs. `is_new` says that it needs a new layer."""

    PROBLEM_TYPE: ClassVar[str]  # transformers' name

    names: Sequence[str]
    is_new: bool = field(default=False, kw_only=True)

    @property
    def size(self) -> int:
        return len(self.names)

    @property
    def is_unnamed(self) -> bool:
        return list(self.names) == numbered_names(len(self.names))

    @classmethod
    @abstractmethod
    def for_labels(cls, labels: Labels, loss: losses.Loss | None) -> Self:
        """The problem type of a new head for these labels."""

    @abstractmethod
    def targets(self, labels: Labels) -> Array:
        """What the loss takes. It raises InputError for labels that this head cannot learn."""

    @abstractmethod
    def loss(self) -> losses.Loss: ...

    @abstractmethod
    def metrics(self) -> list[Metric]: ...

    @abstractmethod
    def scores(self, logits: Array) -> Array: ...

    @abstractmethod
    def columns(self, logits: Array) -> dict[str, Any]:
        """The answers, for a table."""

    @abstractmethod
    def describe(self, logits: Array) -> Iterator[str]:
        """The answers, for a terminal."""

    @abstractmethod
    def further_metrics(self, targets: Array) -> list[Metric]:
        """Those that an evaluation adds to `metrics`."""

    def continued_on(self, labels: Labels, loss: losses.Loss | None) -> Self:
        """The problem type of the same head, once it has trained on these labels."""
        self.targets(labels)
        return self

    def logits_of(self, output: Array, ending: str) -> Array:
        """A row for each sample, without the activation that the model itself ends in."""
        values = output.reshape(len(output), -1).astype(float)
        if ending != "Sigmoid":
            return values
        probabilities = values.clip(1e-12, 1 - 1e-12)
        return np.asarray(np.log(probabilities / (1 - probabilities)))

    def config(self) -> dict[str, Any]:
        """The head's entries for config.json."""
        return {
            "id2label": {str(at): name for at, name in enumerate(self.names)},
            "label2id": {name: at for at, name in enumerate(self.names)},
            "problem_type": self.PROBLEM_TYPE,
        }


@dataclass(frozen=True)
class Classification(ProblemType):
    @abstractmethod
    def classify(self, logits: Array) -> list[Any]: ...

    def columns(self, logits: Array) -> dict[str, Any]:
        scores = self.scores(logits)
        best = scores.max(1)
        names = ["" if np.isnan(score) else self.names[at] for at, score in zip(scores.argmax(1), best, strict=True)]
        return {"label": names, "score": best}

    def _indices(self, labels: Labels, items: list[list[str]]) -> list[list[int]]:
        """Labels are the classes' names. If a number among them is none, the numbers count the classes from 0."""
        places = {class_key(name): at for at, name in enumerate(self.names)}
        keys = {text: class_key(text) for text in set(itertools.chain.from_iterable(items))}
        if labels.are_indices:
            places[str(IGNORED)] = IGNORED
        numbers = {key for key in keys.values() if is_number(key)}
        counted = {str(at): at for at in range(len(self.names))}
        if not self.is_new and not numbers <= places.keys() and numbers - {str(IGNORED)} <= counted.keys():
            places |= counted
        if strays := {text for text, key in keys.items() if key not in places}:
            at, text = next((at, text) for at, row in enumerate(items) for text in row if text in strays)
            raise labels.problem(at, f"has the unknown class {text!r}; {suggest(text, self.names)}")
        return [[places[keys[text]] for text in row] for row in items]


@dataclass(frozen=True)
class SingleLabel(Classification):
    """One class for each sample. A binary head has one output, the logit of the second of its two classes."""

    PROBLEM_TYPE = "single_label_classification"

    is_binary: bool = False

    @property
    def size(self) -> int:
        return 1 if self.is_binary else len(self.names)

    @classmethod
    def for_labels(cls, labels: Labels, loss: losses.Loss | None) -> Self:
        is_table = labels.table is not None and labels.table.shape[1] > 1
        names = labels.output_names() if is_table else labels.classes()
        if losses.predicts(loss) == "binary":
            names = class_names(labels.singles())
        if len(names) < 2:
            raise InputError(f"the data has only the class {names[0]!r}, but a classifier needs two")
        return cls(names, losses.predicts(loss) == "binary", is_new=True)

    def targets(self, labels: Labels) -> Array:
        table = labels.table_for(self.names)
        if table is not None and are_distributions(table):
            return table.astype(np.float32)
        return np.array(self._indices(labels, [[text] for text in labels.singles()]))[:, 0]

    def loss(self) -> losses.Loss:
        return losses.BCEWithLogits() if self.is_binary else losses.CrossEntropy()

    def metrics(self) -> list[Metric]:
        return [Accuracy()]

    def further_metrics(self, targets: Array) -> list[Metric]:
        return [F1("macro")]

    def scores(self, logits: Array) -> Array:
        return softmax(np.hstack([np.zeros_like(logits), logits]) if self.is_binary else logits)

    def classify(self, logits: Array) -> list[str]:
        return list(self.columns(logits)["label"])

    def describe(self, logits: Array) -> Iterator[str]:
        for name, score in zip(*self.columns(logits).values(), strict=True):
            yield _NO_CLASS if np.isnan(score) else f"{name} ({score:.1%})"

    def logits_of(self, output: Array, ending: str) -> Array:
        """A softmax shows by its values, also where an exporter has spelled it out."""
        values = super().logits_of(output, ending)
        if self.is_binary or ending == "Sigmoid" or not are_distributions(values[np.isfinite(values).all(1)]):
            return values
        return np.asarray(np.log(values.clip(1e-30)))


@dataclass(frozen=True)
class MultiLabel(Classification):
    """Any number of labels for each sample, each with a probability of its own."""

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
            if table is None or not are_probabilities(table):
                raise InputError(f"{labels} must be a number from 0 to 1 for each of {list(self.names)}")
            return table.astype(np.float32)
        if labels.table is not None and not labels.are_lists and not self.is_new:
            raise InputError(f"{labels} are single numbers, but the model gives each sample a list of labels")
        result = np.zeros((len(labels), len(self.names)), np.float32)
        for row, indices in zip(result, self._indices(labels, labels.sets(self.names)), strict=True):
            row[indices] = 1
        return result

    def loss(self) -> losses.Loss:
        return losses.BCEWithLogits()

    def metrics(self) -> list[Metric]:
        return [Accuracy(), F1("micro")]

    def further_metrics(self, targets: Array) -> list[Metric]:
        return [SubsetAccuracy()]

    def scores(self, logits: Array) -> Array:
        return _sigmoid(logits)

    def classify(self, logits: Array) -> list[list[str]]:
        return [list(itertools.compress(self.names, row > 0)) for row in logits]

    def columns(self, logits: Array) -> dict[str, Any]:
        chosen = {"labels": self.classify(logits)}
        return super().columns(logits) | chosen | _score_columns(self.names, self.scores(logits))

    def describe(self, logits: Array) -> Iterator[str]:
        for row in self.scores(logits):
            found = [f"{name} ({score:.1%})" for name, score in zip(self.names, row, strict=True) if score > 0.5]
            yield _NO_CLASS if np.isnan(row).any() else ", ".join(found) or "no label"


@dataclass(frozen=True)
class Regression(ProblemType):
    """Numbers for each sample, such as a reranker's score.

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
        if losses.predicts(loss) == "binary":
            if not are_probabilities(targets):
                raise InputError(
                    f"{labels} run from {targets.min():g} to {targets.max():g}, but this loss needs 0 to 1"
                )
            return self if self.is_logit else replace(self, activation="Sigmoid", is_logit=True)
        if self.is_logit and loss is None and are_probabilities(targets):
            return self
        return replace(self, activation="Identity", is_logit=False)

    def targets(self, labels: Labels) -> Array:
        _check_numbers(labels)
        if (table := labels.table_for(self.names)) is None:
            raise InputError(f"{labels} do not give a number for each of the model's outputs, {list(self.names)}")
        return table.astype(np.float32)

    def loss(self) -> losses.Loss:
        return losses.BCEWithLogits() if self.is_logit else losses.MSE()

    def metrics(self) -> list[Metric]:
        return [Accuracy()] if self.is_logit else [MeanError()]

    def further_metrics(self, targets: Array) -> list[Metric]:
        if self.is_logit and np.isin(targets, (0, 1)).all():
            return [F1(), AUC()]
        errors = [] if self.is_logit else [MeanError("rmse")]
        return [*errors, *([Spearman()] if self.size == 1 else [])]

    def logits_of(self, output: Array, ending: str) -> Array:
        return super().logits_of(output, ending if self.is_logit else "")

    def describe(self, logits: Array) -> Iterator[str]:
        for row in self.scores(logits).reshape(len(logits), -1):
            yield ", ".join(
                f"{x:.6g}" if self.size == 1 else f"{name} {x:.6g}" for name, x in zip(self.names, row, strict=True)
            )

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


@dataclass(frozen=True)
class Head:
    """What is known of a model's last layer.

    Attributes:
        size: The number of its outputs for each sample; 0 for a backbone.
        config: What config.json or the metadata state of it; None if nothing.
        file: The place of that statement, for messages.
        output: The name of the model's output.
        ending: The type of the op that turns its logits into that output, if one does.
    """

    size: int
    config: Mapping[str, Any] | None
    file: Path
    output: str
    ending: str = ""

    @property
    def stated(self) -> ProblemType | None:
        """As transformers' pipeline and sentence-transformers read config.json."""
        if self.config is None or not self.size:
            return None
        named = self.config.get("id2label") or {}
        names = [str(named.get(str(at), f"class {at}" if named else at)) for at in range(self.size)]
        types = {kind.PROBLEM_TYPE: kind for kind in (SingleLabel, MultiLabel, Regression)}
        if (problem_type := self.config.get("problem_type") or SingleLabel.PROBLEM_TYPE) not in types:
            raise ModelError(f"{self.file} sets problem_type to {problem_type!r}; {suggest(str(problem_type), types)}")
        if self.size > 1:
            return types[problem_type](names)
        if len(named) == 2 and self.config.get("problem_type") == SingleLabel.PROBLEM_TYPE:
            return SingleLabel([named[key] for key in sorted(named)], is_binary=True)
        is_logit = problem_type != Regression.PROBLEM_TYPE
        path = (self.config.get("sentence_transformers") or {}).get("activation_fn")
        if path := path or self.config.get("sbert_ce_default_activation_function"):
            return Regression(names, activation_name(path, _ACTIVATIONS, self.file), is_logit)
        return Regression(names, "Sigmoid" if is_logit else "Identity", is_logit)

    @property
    def guessed(self) -> ProblemType:
        """For the answers of a model that states nothing."""
        if self.size == 1:
            return Regression(numbered_names(1))
        return (MultiLabel if self.ending == "Sigmoid" else SingleLabel)([f"class {at}" for at in range(self.size)])


def are_distributions(table: Array) -> bool:
    return table.shape[1] > 1 and are_probabilities(table) and np.allclose(table.sum(1), 1, atol=1e-2)


def are_probabilities(table: Array) -> bool:
    return bool(((table >= 0) & (table <= 1)).all())


def _has_flags(labels: Labels) -> bool:
    """Whether a row has a number for each class, rather than the numbers of its classes."""
    table = labels.table
    return len(labels.columns) > 1 or (table is not None and table.shape[1] > 1 and are_probabilities(table))


def _check_numbers(labels: Labels) -> None:
    if labels.table is not None:
        return
    for at, items in enumerate(labels.items):
        if not items or len(items) != len(labels.items[0]) or not all(map(is_number, items)):
            found = repr(", ".join(items)) if items else "nothing"
            raise labels.problem(at, f"has {found:.40} among {labels}, where numbers such as 0.5 are needed")


def _score_columns(names: Sequence[str], scores: Array) -> dict[str, Array]:
    return {f"score_{name}": column for name, column in zip(names, scores.T, strict=True)}
