"""The job of answering, which the command and `claret.run` share."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from claret.runtime.model.files import FilePath, check_outputs
from claret.runtime.model.model import ModelSource
from claret.session.data.rows import Data
from claret.session.tasks import answer_files
from claret.session.tasks.answers import Answers
from claret.session.tasks.job_data import JobData, describe_skipped
from claret.session.tasks.kinds.table import choose_task
from claret.session.tasks.kinds.task import Task
from claret.session.tasks.options import DataOptions, split_keywords
from claret.session.tasks.pipelines.network import Network
from claret.session.tasks.pipelines.opening import open_pipeline


def run(
    model: ModelSource, data: Data, output: FilePath | None = None, *, adapter: FilePath | None = None, **keywords: Any
) -> Answers:
    """Answer each input, as the command `claret run` does and with the same defaults.

    Args:
        model: A file or a folder, `hf://OWNER/REPO/PATH`, or a `Model`.
        data: A file or a folder, as for the command. For a text model, a list of texts or of dicts serves too.
        output: A .jsonl, .csv, .tsv, .npz or .npy file to write. For answers that are files, a folder.
        adapter: PEFT's folder, or llama.cpp's .gguf file.
        **keywords: The command's options, such as `text` and `batch_size`, `progress`, and those of `Session`.

    Raises:
        InputError: An option or the data is wrong.

    Example:
        >>> answers = claret.run("model.onnx", "data.npz", "answers.jsonl")
        >>> len(answers), answers.outputs["output"].shape
        (12, (12, 3))
    """
    options = split_keywords(DataOptions, keywords, also=["trace"])
    written = [output, options.session.get("trace")]
    check_outputs(written, [x for x in (model, data, options.session.get("dump")) if isinstance(x, str | os.PathLike)])
    with open_pipeline(model, data, options, adapter, **options.session) as pipeline:
        check_outputs(written, pipeline.model.extras.origin.files)
        task = choose_task(pipeline, JobData(data, pipeline.model, options, is_labelled=False))
        if output:
            answer_files.check_target(Path(output), task.GIVES_ARRAYS, task.GIVES_FILES)
        answers = _with_inputs(task.answer(), task)
        if output and answer_files.is_folder(Path(output), task.GIVES_FILES):
            answer_files.write_folder(answers, Path(output))
        elif output:
            answer_files.write_file(answers, Path(output))
    return answers


def _with_inputs(answers: Answers, task: Task) -> Answers:
    """The answers with the rows or the files that they are for, unless the task has named those."""
    if answers.rows or answers.names:
        return answers
    if not isinstance(task.pipeline, Network):
        return replace(answers, rows=[row.fields for row in task.data.rows])
    samples = task.data.samples
    return replace(answers, names=samples.names, notes=[*answers.notes, *describe_skipped(samples)])
