"""Task: one kind of job, from the user's data to a loss, and from a model's outputs to answers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from claret.runtime.model.model import Model
from claret.session.data.dataset import Dataset
from claret.session.tasks.answers import Answers as Answers
from claret.session.tasks.job_data import JobData
from claret.session.tasks.pipelines.pipeline import Pipeline
from claret.session.training.callbacks.base import Callback
from claret.session.training.distributed import ProcessGroup
from claret.session.training.losses.standard import Loss
from claret.session.training.metrics.per_sample import Metric
from claret.session.training.session import TrainSession


@dataclass(frozen=True)
class Training:
    """What a task gives the job to train.

    Attributes:
        held_out: None lets the job hold out a share of `data`.
        fresh: The weights of a new head.
        notes: What the task has done to the model, in lines for the user.
        classes: The names for the metrics' figures by class.
    """

    model: Model
    data: Dataset
    held_out: Dataset | None
    loss: Loss
    metrics: Sequence[Metric] = ()
    fresh: Sequence[str] = ()
    notes: Sequence[str] = ()
    classes: Sequence[str] = ()


class Task(ABC):
    """The base of the tasks.

    Attributes:
        NAME: What `--task` calls it.
        NEEDS: The model and the data that it takes, for a message.
        DEFAULTS: Values for the options that are None. They count before the pipeline's.
        PREFERS_LORA: Whether a text model trains adapters where no option says what trains.
        RATES: The learning rates for "lora" and for "full" training, in place of those that the pipeline would choose.
        GIVES_ARRAYS: Whether its answers have outputs for an .npz file.
        GIVES_FILES: The names of the files and sub-folders that they have for an output folder.
        GENERATES: Whether it takes the options of generation.
    """

    NAME: ClassVar[str]
    NEEDS: ClassVar[str]
    DEFAULTS: ClassVar[Mapping[str, Any]] = {}
    PREFERS_LORA: ClassVar[bool] = False
    RATES: ClassVar[Mapping[str, float]] = {}
    GIVES_ARRAYS: ClassVar[bool] = True
    GIVES_FILES: ClassVar[Sequence[str]] = ()
    GENERATES: ClassVar[bool] = False

    def __init__(self, pipeline: Pipeline, data: JobData) -> None:
        self.pipeline = pipeline
        self.data = data
        self.options = data.options

    @property
    def is_asked(self) -> bool:
        """Whether `--task` names this task, which then need not guess what the data means."""
        return self.options.task == self.NAME

    @abstractmethod
    def is_suitable(self) -> bool:
        """Whether the model and the data are for this task."""

    @abstractmethod
    def prepare(self, loss: Loss | None) -> Training:
        """Fit the model to the data, and the data to the model. `loss` is the user's, which wins over the task's."""

    @abstractmethod
    def answer(self) -> Answers:
        """Run the model on the data, and decode its outputs."""

    def begin_training(
        self, trainer: TrainSession, training: Training, saved: Mapping[str, Any] | None, ranks: ProcessGroup | None
    ) -> Sequence[Callback]:
        """Use the session before its first step, and give callbacks. A run that resumes has their `saved` states."""
        return ()

    def prepare_evaluation(self, loss: Loss | None) -> Training:
        """Fit the data to the model as it is. The options forbid a new head and scaling."""
        return self.prepare(loss)

    def derive_figures(self, figures: Mapping[str, float]) -> dict[str, float]:
        """Figures that follow from the loss and the metrics, such as perplexity."""
        return {}

    def score_answers(self) -> dict[str, float]:
        """Figures that need the model's answers, such as the word error rate. Training does not wait for them."""
        return {}
