"""Pipeline: a model, with the way from a user's data into its inputs, and from a trained session back into files."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

from claret.geometry import Array
from claret.runtime.model.files import FilePath
from claret.runtime.model.model import Model
from claret.session.tasks.options import TrainOptions

if TYPE_CHECKING:  # a pipeline that only answers need not wait for these
    from claret.session.data.dataset import Dataset
    from claret.session.tasks.job_data import JobData
    from claret.session.tasks.labels.problem_types import Head, ProblemType
    from claret.session.tasks.labels.reading import Labels
    from claret.session.training.losses.standard import Loss
    from claret.session.training.session import TrainSession

CONFIG = "claret.config"  # in a model's metadata: the entries that training has changed in config.json


class Pipeline(ABC):
    """The base of the pipelines.

    Attributes:
        DEFAULTS: Values for the options that are None.
    """

    DEFAULTS: ClassVar[Mapping[str, Any]]

    _model: Model

    @property
    def model(self) -> Model:
        """The model with its current weights, and any adapters beside them."""
        return self._model

    def resume(self, checkpoint: Model) -> None:
        """Go on with the model of a saved run."""
        self.close()
        self._model = checkpoint

    @property
    def defaults(self) -> Mapping[str, Any]:
        """`DEFAULTS`, with those that follow from the kind of model."""
        return self.DEFAULTS

    @property
    def head_rate(self) -> float | None:
        """The learning rate of a new head, where claret chooses the rate of the rest."""
        return None

    @abstractmethod
    def check_options(self, options: TrainOptions) -> None:
        """Refuse options that are for other models, and outputs that could not be written."""

    def choose_options(self, options: TrainOptions, prefers_lora: bool) -> dict[str, Any]:
        """Values for options that are None, where they follow from the model and from the other options."""
        return {}

    @abstractmethod
    def adopt(self, trainer: TrainSession) -> None:
        """Go on with the weights that a session has trained."""

    @abstractmethod
    def save(self, path: FilePath, /) -> None: ...

    @abstractmethod
    def save_adapter(self, path: FilePath, /) -> None: ...

    def close(self) -> None:  # noqa: B027
        """Release the device's memory."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Predictor(Pipeline):
    """A pipeline that can have a head, with a row of outputs for each sample."""

    @abstractmethod
    def head(self, data: JobData) -> Head: ...

    @abstractmethod
    def labels(self, data: JobData, with_held_out: bool) -> Labels:
        """Those of the training data, and after them perhaps those of the validation data."""

    @abstractmethod
    def with_head(self, data: JobData, problem: ProblemType) -> tuple[Model, list[str]]:
        """The model with a new last layer, and the names of that layer's weights."""

    @abstractmethod
    def with_output_scale(self, model: Model, mean: Array, std: Array) -> Model: ...

    @abstractmethod
    def samples(self, model: Model, data: JobData, targets: Array) -> tuple[Dataset, Dataset | None]:
        """The training and the validation data as inputs of `model`. `targets` has those of both, in that order."""

    @abstractmethod
    def run(self, data: JobData) -> Mapping[str, Any]:
        """The model's outputs for all the data."""

    def on_output(self, loss: Loss) -> Loss:
        """The loss, set to the output that the head gives."""
        return loss


def head_config(model: Model, published: Mapping[str, Any]) -> dict[str, Any]:
    """config.json as training has changed it. Classes that were recorded by any other training exclude each other."""
    from claret.session.data.model_settings import recorded_names
    from claret.session.tasks.labels.problem_types import SingleLabel
    from claret.session.training.fit.batches import CLASSES

    config = {**published, **json.loads(model.metadata.get(CONFIG, "{}"))}
    if classes := recorded_names(model, CLASSES):
        recorded = SingleLabel(classes).config()
        if CONFIG not in model.metadata or recorded["id2label"] != config.get("id2label"):
            config |= recorded
    return config
