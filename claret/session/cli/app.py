"""The commands and their options. Heavy imports wait until a command runs, so that --help is quick."""

import sys
import warnings
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import claret
from claret.errors import ClaretError, InputError
from claret.session.cli import options, tools
from claret.session.cli.options import DeviceName, ModelPath, PinOptions

app = typer.Typer(
    help="Run, fine-tune and export ONNX models on any OpenCL device.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


class LossName(StrEnum):
    CrossEntropy = "cross-entropy"
    NLL = "nll"
    BinaryCrossEntropy = "binary-cross-entropy"
    BCEWithLogits = "bce-with-logits"
    MSE = "mse"
    L1 = "l1"
    SmoothL1 = "smooth-l1"


class OptimizerName(StrEnum):
    SGD = "sgd"
    Adam = "adam"
    AdamW = "adamw"


@app.command()
def devices() -> None:
    """List the OpenCL devices, and show which one `auto` picks."""
    from claret.session.cli import reports

    reports.print_devices()


@app.command()
def run(
    model: ModelPath,
    input: Annotated[Path, typer.Option(help="An .npz with an array for each model input, or an .npy.")],
    output: Annotated[Path | None, typer.Option(help="The .npz to write the outputs to.")] = None,
    device: DeviceName = None,
    pin: PinOptions = None,
) -> None:
    """Run a model on arrays from a file."""
    from claret.session.cli import data, reports

    if output is not None:
        data.check_writable(output)
    with claret.Session(model, device=device, pin=options.pins(pin)) as session:
        outputs = session.run(data.read_inputs(input, session.model))
        reports.print_outputs(outputs, with_values=output is None)
    if output is not None:
        data.write_arrays(output, outputs)
        print(f"wrote {output}")


@app.command()
def train(
    model: ModelPath,
    data: Annotated[Path, typer.Option(help="An .npz with an array for each model input, and `labels`.")],
    output: Annotated[Path, typer.Option(help="The ONNX file to write.")] = Path("tuned.onnx"),
    loss: LossName = LossName.CrossEntropy,
    optimizer: OptimizerName = OptimizerName.Adam,
    lr: Annotated[float, typer.Option(help="The learning rate.")] = 1e-3,
    momentum: Annotated[float | None, typer.Option(help="For sgd.")] = None,
    weight_decay: Annotated[float | None, typer.Option(help="Default: 0.01 for adamw, else 0.")] = None,
    epochs: Annotated[int, typer.Option(min=1)] = 3,
    batch_size: Annotated[int, typer.Option(min=1)] = 32,
    validation_data: Annotated[Path | None, typer.Option(help="An .npz to evaluate after each epoch.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Fixes shuffling and Dropout.")] = 0,
    separate_merged: Annotated[
        bool | None, typer.Option(help="Whether weights that the exporter merged, being equal, train separately.")
    ] = None,
    device: DeviceName = None,
) -> None:
    """Fine-tune a model on labelled data, and write it as a plain ONNX file."""
    from claret.runtime.model.files import check_format
    from claret.session.cli import data as files
    from claret.session.cli import reports

    check_format(output, None)
    files.check_writable(output)
    if momentum is not None and optimizer is not OptimizerName.SGD:
        raise InputError(f"--momentum is for --optimizer sgd, not {optimizer}")
    given = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
    stepper = getattr(claret.optim, optimizer.name)(**{key: value for key, value in given.items() if value is not None})
    thresholds = {"CrossEntropy": None, "NLL": None, "BinaryCrossEntropy": 0.5, "BCEWithLogits": 0.0}
    metrics = [claret.metrics.Accuracy(thresholds[loss.name])] if loss.name in thresholds else []

    with claret.TrainSession(
        model, getattr(claret.losses, loss.name)(), stepper, seed=seed, separate_merged=separate_merged, device=device
    ) as session:
        inputs, labels = files.read_labelled(data, session.model)
        held_out = files.read_labelled(validation_data, session.model) if validation_data else None
        print(f"training {len(session.trainable)} weight tensors on {reports.device_name(session)}", flush=True)
        session.fit(inputs, labels, epochs, batch_size, held_out, metrics, [claret.callbacks.ProgressBar()])
        reports.print_fallbacks(session)
        session.export(output)
    print(f"wrote {output}")


@app.command()
def demo(
    output: Annotated[Path | None, typer.Option(help="Keep the trained model in this ONNX file.")] = None,
    epochs: Annotated[int, typer.Option(min=1)] = 8,
    device: DeviceName = None,
) -> None:
    """Train a small CNN on scikit-learn's digits, export it, reload it and test it."""
    from claret.session.cli.demo import run_demo

    run_demo(output, epochs, device)


for _tool in tools.inspect, tools.compare, tools.tune:
    app.command()(_tool)


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="claret")
    except ClaretError as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: out of memory; try a smaller batch")
