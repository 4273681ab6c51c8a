"""The table of tasks."""

from claret.errors import InputError, suggest
from claret.session.tasks.job_data import JobData
from claret.session.tasks.kinds.completion import Completion
from claret.session.tasks.kinds.elementwise import Elementwise
from claret.session.tasks.kinds.embedding import Embedding
from claret.session.tasks.kinds.prediction import Prediction
from claret.session.tasks.kinds.preference import Preference
from claret.session.tasks.kinds.segmentation import Segmentation
from claret.session.tasks.kinds.tagging import Tagging
from claret.session.tasks.kinds.task import Task
from claret.session.tasks.kinds.transcription import Transcription
from claret.session.tasks.pipelines.network import Network
from claret.session.tasks.pipelines.pipeline import Pipeline, Predictor
from claret.session.tasks.pipelines.text_model import TextModel

# The first that is suitable does the job, so a task stands before any more general one.
TASKS: list[type[Task]] = [
    Transcription,
    Preference,
    Completion,
    Tagging,
    Embedding,
    Segmentation,
    Elementwise,
    Prediction,
]

# Options that only some tasks or pipelines read.
_OPTIONS: dict[str, tuple[type, str]] = {
    "beta": (Preference, Preference.NEEDS),
    "language": (Transcription, Transcription.NEEDS),
    "tags": (Tagging, "a text encoder, and rows with a tag for each word"),
    **dict.fromkeys(("replace_head", "scale"), (Predictor, "a network or a text encoder")),
    "max_length": (TextModel, "a model with a tokenizer"),
    "labels": (Network, "a model without a tokenizer, and its data in an .npy"),
    **dict.fromkeys(("image_size", "mean", "std"), (Network, "a model for images")),
}


def choose_task(pipeline: Pipeline, data: JobData) -> Task:
    task = _find_task(pipeline, data)
    for name, (users, needs) in _OPTIONS.items():
        value = getattr(data.options, name)
        if value is not None and value is not False and not (isinstance(task, users) or isinstance(pipeline, users)):
            raise InputError(f"--{name.replace('_', '-')} needs {needs}, but the task is {task.NAME}")
    return task


def _find_task(pipeline: Pipeline, data: JobData) -> Task:
    if (name := data.options.task) is None:
        return next(task for kind in TASKS if (task := kind(pipeline, data)).is_suitable())
    kinds = {kind.NAME: kind for kind in reversed(TASKS)}
    if name not in kinds:
        raise InputError(f"there is no task {name!r}; {suggest(name, kinds)}")
    if not (task := kinds[name](pipeline, data)).is_suitable():
        raise InputError(f"--task {name} needs {task.NEEDS}")
    return task
