"""`claret train`. Its options are those of TrainOptions, and the job is in tasks/job.py."""

import sys
from pathlib import Path
from typing import Annotated, Any

import click

from claret.session.cli.commands import Option
from claret.session.cli.options import DeviceName, ModelPath, with_options
from claret.session.tasks.options import TrainOptions


@with_options(TrainOptions)
def train(
    model: ModelPath,
    data: Annotated[
        Path,
        Option(help="An .npz with each input and `labels`, a CSV or JSONL file, or a folder of images by class."),
    ],
    device: DeviceName = None,
    **options: Any,
) -> None:
    """Fine-tune a model on labelled data, and write it as it came. Ctrl-C or SIGTERM saves a checkpoint."""
    from claret.session.cli.reports import printable
    from claret.session.cli.stopping import SaveOnSignal
    from claret.session.tasks.job import Job

    def say(text: str) -> None:
        print(printable(text), flush=True)

    def confirm(question: str) -> bool | None:
        return click.confirm(question, default=True) if sys.stdin is not None and sys.stdin.isatty() else None

    job = Job(model, data, TrainOptions(device=device, **options), say, confirm)
    job.run(SaveOnSignal(job))
