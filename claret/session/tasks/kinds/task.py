"""Task: one kind of job, from the user's data to a loss, and from a model's outputs to answers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from claret.runtime.model.model import Model
from claret.session.data.dataset import Dataset
from claret.session.tasks.job_data import JobData
from claret.session.tasks.pipelines.pipeline import Pipeline
from claret.session.training.losses.standard import Loss
from claret.session.training.metrics.per_sample import Metric


@dataclass(frozen=True)
class Training:
    """What a task gives the job to train.

    Attributes:
        held_out: None lets the job hold out a share of `data`.
        fresh: The weights of a new head.
        notes: What the task has done to the model, in lines for the user.
    """

    model: Model
    data: Dataset
    held_out: Dataset | None
    loss: Loss
    metrics: Sequence[Metric] = ()
    fresh: Sequence[str] = ()
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Answers:
    """What a task makes of a model's outputs.

    Attributes:
        outputs: The arrays, for an .npz or .npy file.
        columns: A value for each sample, for a table. Without any, a table holds the outputs.
        lines: A short answer for each sample, for a terminal.
    """

    outputs: Mapping[str, Any]
    columns: Mapping[str, Any] = field(default_factory=dict)
    lines: Iterable[str] | None = None


class Task(ABC):
    """The base of the tasks.

    Attributes:
        DEFAULTS: Values for the options that are None. They count before the pipeline's.
        PREFERS_LORA: Whether a text model trains adapters where no option says what trains.
    """

    DEFAULTS: ClassVar[Mapping[str, Any]] = {}
    PREFERS_LORA: ClassVar[bool] = False

    def __init__(self, pipeline: Pipeline, data: JobData) -> None:
        self.pipeline = pipeline
        self.data = data
        self.options = data.options

    @abstractmethod
    def is_suitable(self) -> bool:
        """Whether the model and the data are for this task."""

    @abstractmethod
    def prepare(self, loss: Loss | None) -> Training:
        """Fit the model to the data, and the data to the model. `loss` is the user's, which wins over the task's."""

    @abstractmethod
    def answer(self) -> Answers:
        """Run the model on the data, and decode its outputs."""
