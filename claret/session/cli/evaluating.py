"""`claret evaluate`. The job is in tasks/evaluation.py."""

from pathlib import Path
from typing import Annotated, Any

from claret.session.cli.commands import Option
from claret.session.cli.options import Adapter, DeviceName, ModelPath, Precision, with_options
from claret.session.tasks.options import EvaluateOptions


@with_options(EvaluateOptions)
def evaluate(
    model: ModelPath,
    data: Annotated[Path, Option(help="Labelled data, as for `train`.")],
    output: Annotated[Path | None, Option(help="Write the figures to this JSON file.")] = None,
    adapter: Adapter = None,
    device: DeviceName = None,
    precision: Precision = "float32",
    weights: Annotated[str | None, Option(help="Hold the weights as int4, int8, float16 or bfloat16.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with an evaluation that was stopped.")] = False,
    **options: Any,
) -> None:
    """Measure a model on labelled data: its loss, and figures such as accuracy, F1 and perplexity."""
    from claret.session.cli.reports import printable
    from claret.session.tasks import evaluation

    options |= {"device": device, "precision": precision, "weights": weights}
    report = evaluation.evaluate(model, data, output, adapter=adapter, resume=resume, **options)
    print("\n".join(map(printable, report.lines())))
    if output:
        print(f"wrote {output}")
