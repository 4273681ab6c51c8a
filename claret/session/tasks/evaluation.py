"""The job of evaluating, which the command and `claret.evaluate` share."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from claret.errors import InputError
from claret.geometry import Array
from claret.runtime.model.files import FilePath, check_outputs, check_writable, replacing
from claret.runtime.model.model import ModelSource
from claret.session.data.rows import Data
from claret.session.data.split_files import PARTIAL_SUFFIX
from claret.session.tasks.answer_files import partial_files, to_json
from claret.session.tasks.job_data import JobData
from claret.session.tasks.kinds.table import choose_task
from claret.session.tasks.memory import check_fits
from claret.session.tasks.options import EvaluateOptions, GenerationOptions, TrainOptions, split_keywords
from claret.session.tasks.partial_answers import PartialAnswers, check_resumable, keeping
from claret.session.tasks.partial_batches import PartialBatches
from claret.session.tasks.pipelines.opening import open_pipeline
from claret.session.tasks.pipelines.pipeline import Pipeline
from claret.session.tasks.progress import track
from claret.session.tasks.report import BY_CLASS, Report
from claret.session.tasks.run_settings import describe_run
from claret.session.training.evaluator import Evaluator

_MOST_KEPT_BYTES = 2**20  # of a batch's outputs; a segmentation's logits would fill the disk


def evaluate(
    model: ModelSource,
    data: Data,
    output: FilePath | None = None,
    *,
    adapter: FilePath | None = None,
    resume: bool = False,
    **keywords: Any,
) -> Report:
    """Measure a model on labelled data, as the command `claret evaluate` does and with the same defaults.

    Args:
        model: A file or a folder, `hf://OWNER/REPO/PATH`, or a `Model`.
        data: As for `train`. Of a folder with splits, that for tests or for validation is taken.
        output: A JSON file to write the figures to.
        adapter: PEFT's folder, or llama.cpp's .gguf file.
        resume: Go on from what an evaluation has left beside `output`, when it was stopped.
        **keywords: The command's options, such as `label` and `loss`, `progress`, and those of `Session`.

    Raises:
        InputError: An option or the data is wrong, or the data has a label that the model does not know.

    Example:
        >>> 0 <= claret.evaluate("model.onnx", "data.npz")["accuracy"] <= 1
        True
    """
    options = split_keywords(EvaluateOptions, keywords)
    if output:
        check_writable(output)
    check_resumable(resume, output)
    for_batches = partial_files(Path(output))[1] if output else None
    for_rows = for_batches and Path(f"{output}.answers{PARTIAL_SUFFIX}")
    partials = PartialAnswers(for_rows, resume), PartialBatches(for_batches, resume, _MOST_KEPT_BYTES)
    written = [output, for_rows, for_batches]
    check_outputs(written, [x for x in (model, data, options.labels) if isinstance(x, str | os.PathLike)])
    with open_pipeline(model, data, options, adapter, **options.session) as pipeline, keeping(partials):
        check_outputs(written, pipeline.model.extras.origin.files)
        for partial in partials:
            partial.describe_run = functools.partial(describe_run, pipeline, options, GenerationOptions())
        partials[1].open()
        report = evaluate_pipeline(pipeline, data, options, written, partials)
        if output:
            with replacing(output) as file:
                file.write(f"{to_json(report, indent=1)}\n".encode(errors="backslashreplace"))
    return report


def evaluate_text_model(
    pipeline: Pipeline, data: Data, session_options: Mapping[str, Any], keywords: Mapping[str, Any]
) -> Report:
    """For a text model's `evaluate`, which is quiet, and runs as the model was opened to."""
    given = {"progress": False, **session_options, **keywords}
    return evaluate_pipeline(pipeline, data, split_keywords(EvaluateOptions, given, also=list(session_options)))


def evaluate_pipeline(
    pipeline: Pipeline,
    data: Data,
    options: TrainOptions,
    written: Sequence[FilePath | None] = (),
    partials: tuple[PartialAnswers, PartialBatches] | None = None,
) -> Report:
    options = replace(options, replace_head=False, scale=False, seed=0, loss=options.make_loss())
    job_data = JobData(data, pipeline.model, options, is_evaluated=True, outputs=written)
    if partials:
        job_data.partial_answers, job_data.partial_batches = partials
    task = choose_task(pipeline, job_data)
    options = options.with_defaults({"batch_size": {**pipeline.defaults, **task.DEFAULTS}["batch_size"]})
    task.options = task.data.options = options
    training = task.prepare_evaluation(options.make_loss())
    if training.fresh:
        raise InputError("the model has no head for these labels; train it first")
    samples = training.data if training.held_out is None else training.held_out
    pipeline.close()
    figures: dict[str, float] = {}
    by_class: Mapping[str, Array] = {}
    if len(samples):  # long recordings have only answers to score
        with Evaluator(training.model, training.loss, **options.session) as evaluator:
            check_fits(evaluator)
            watch = functools.partial(track, description="evaluating", is_shown=options.progress)
            figures, by_class = evaluator.evaluate(
                samples, training.metrics, options.batch_size or 1, watch, job_data.partial_batches.run
            )
    split = {"split": task.data.split.name} if task.data.split else {}
    report = Report(task=task.NAME, **split, samples=len(samples))
    report |= figures | task.derive_figures(figures) | task.score_answers()
    if classes := _name_classes(by_class, training.classes):
        report[BY_CLASS] = classes
    return report


def _name_classes(by_class: Mapping[str, Array], names: Sequence[str]) -> dict[str, dict[str, float]]:
    """A class that is neither a label nor an answer has no figures, and is left out."""
    classes = {}
    for at, values in enumerate(zip(*(column.tolist() for column in by_class.values()), strict=True)):
        if not any(map(math.isnan, values)):
            name = names[at] if at < len(names) else str(at)
            classes[f"{name} ({at})" if name in classes else name] = dict(zip(by_class, values, strict=True))
    return classes
