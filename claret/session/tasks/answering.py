"""The job of answering, which the command and `claret.run` share."""

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from claret.errors import InputError
from claret.runtime.model.files import FilePath, check_outputs
from claret.runtime.model.model import ModelSource
from claret.session.data.rows import Data, RowFields
from claret.session.tasks import answer_files
from claret.session.tasks.answers import Answers
from claret.session.tasks.job_data import JobData, describe_skipped
from claret.session.tasks.kinds.table import choose_task
from claret.session.tasks.kinds.task import Task
from claret.session.tasks.options import DataOptions, GenerationOptions, split_keywords
from claret.session.tasks.partial_answers import PartialAnswers, check_resumable, keeping
from claret.session.tasks.partial_batches import PartialBatches
from claret.session.tasks.pipelines.network import Network
from claret.session.tasks.pipelines.opening import open_pipeline
from claret.session.tasks.run_settings import describe_run


def run(
    model: ModelSource,
    data: Data,
    output: FilePath | None = None,
    *,
    adapter: FilePath | None = None,
    resume: bool = False,
    **keywords: Any,
) -> Answers:
    """Answer each input, as the command `claret run` does and with the same defaults.

    Args:
        model: A file or a folder, `hf://OWNER/REPO/PATH`, or a `Model`.
        data: A file or a folder, as for the command. For a text model, a list of texts or of dicts serves too.
        output: A .jsonl, .csv, .tsv, .npz or .npy file to write. For answers that are files, a folder.
        adapter: PEFT's folder, or llama.cpp's .gguf file.
        resume: Go on from the answers that a run has left at `output`, when it was stopped. The model, the adapter and
            the options must be the same.
        **keywords: The command's options, such as `text` and `temperature`, `progress`, and those of `Session`.

    Raises:
        InputError: An option or the data is wrong.

    Example:
        >>> answers = claret.run("model.onnx", "data.npz", "answers.jsonl")
        >>> len(answers), answers.outputs["output"].shape
        (90, (90, 3))
    """
    generation = GenerationOptions(
        **{x.name: keywords.pop(x.name) for x in fields(GenerationOptions) if x.name in keywords}
    )
    check_resumable(resume, output)
    for_rows, for_batches = answer_files.partial_files(Path(output)) if output else (None, None)
    partials = PartialAnswers(for_rows, resume), PartialBatches(for_batches, resume)
    options = split_keywords(DataOptions, keywords, also=["trace"])
    written = [output, *{for_rows, for_batches}, options.session.get("trace")]
    check_outputs(written, [x for x in (model, data, options.session.get("dump")) if isinstance(x, str | os.PathLike)])
    with open_pipeline(model, data, options, adapter, **options.session) as pipeline, keeping(partials):
        check_outputs(written, pipeline.model.extras.origin.files)
        for partial in partials:
            partial.describe_run = functools.partial(describe_run, pipeline, options, generation)
        job_data = JobData(data, pipeline.model, options, False, generation=generation, outputs=written)
        job_data.partial_answers, job_data.partial_batches = partials
        task = choose_task(pipeline, job_data)
        _check_generation(generation, task)
        if output:
            answer_files.check_target(Path(output), task.GIVES_ARRAYS, task.GIVES_FILES)
        if output and task.GIVES_FILES and answer_files.is_folder(Path(output)) and job_data.images:
            answer_files.check_apart(Path(output), job_data.images.names)
        answers = _with_inputs(task.answer(), task)
        if split := task.data.split:
            answers = replace(answers, notes=[*answers.notes, f"answered {split}"])
        if output and task.GIVES_FILES and answer_files.is_folder(Path(output)):
            answer_files.write_folder(answers, Path(output))
        elif output:
            answer_files.write_file(answers, Path(output))
    return answers


def _check_generation(options: GenerationOptions, task: Task) -> None:
    given = [x.name for x in fields(options) if getattr(options, x.name) != x.default]
    if given and not task.GENERATES:
        raise InputError(f"--{given[0].replace('_', '-')} is for language models, but the task is {task.NAME}")


def _with_inputs(answers: Answers, task: Task) -> Answers:
    """The answers with the rows or the files that they are for, unless the task has named those."""
    if answers.rows or answers.names:
        return answers
    if not isinstance(task.pipeline, Network):
        return replace(answers, rows=RowFields(task.data.rows))
    samples = task.data.samples
    notes = [*answers.notes, *describe_skipped(samples)]
    read_table = tuple if samples.names else functools.partial(_read_table, task.data, len(samples))
    return replace(answers, rows=RowFields(samples.table), names=samples.names, notes=notes, read_table=read_table)


def _read_table(data: JobData, count: int) -> Sequence[Mapping[str, Any]]:
    """Nothing for arrays, or for a table whose columns have no names."""
    with contextlib.suppress(InputError):
        if (data.split or Path(data.source).suffix.lower() in (".csv", ".tsv", ".parquet")) and len(data.rows) == count:
            return RowFields(data.rows)
    return []
