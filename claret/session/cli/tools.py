"""The commands that examine a model on a device."""

from typing import Annotated

import claret
from claret.session.cli import options
from claret.session.cli.commands import Option
from claret.session.cli.drivers import offer_install
from claret.session.cli.options import (
    DeviceName,
    Encoding,
    Kernels,
    ModelPath,
    OpenCLName,
    PinOptions,
    Precision,
    SampleFile,
    SampleShapes,
)


def inspect(
    model: ModelPath,
    input: SampleFile = None,
    shape: SampleShapes = None,
    device: DeviceName = None,
    pin: PinOptions = None,
    encoding: Encoding = None,
) -> None:
    """Show a model's inputs, outputs and weights, and where each op would run."""
    from claret.session.cli import data, inspection

    loaded = claret.load(model)
    inputs = data.read_or_make_inputs(input, shape, loaded, encoding)
    inspection.print_model(loaded)
    with claret.Session(loaded, device=device, pin=options.pins(pin)) as session:
        inspection.print_placement(session, inputs, made_up=input is None and not shape)


def compare(
    model: ModelPath,
    input: SampleFile = None,
    shape: SampleShapes = None,
    device: OpenCLName = "opencl",
    kernels: Kernels = None,
    gradients: bool = True,
    tolerance: Annotated[float, Option(min=0, help="Relative to an element plus a typical one.")] = 1e-3,
    pin: PinOptions = None,
    encoding: Encoding = None,
) -> None:
    """Run numpy and a device node by node, and name the first node that differs."""
    from claret.session.cli import data, reports

    offer_install(device)
    loaded = claret.load(model)
    inputs = data.read_or_make_inputs(input, shape, loaded, encoding)
    result = claret.compare(loaded, inputs, device, kernels, gradients, tolerance, options.pins(pin))
    ranked = sorted(result.differences, key=lambda item: -item.error)[:5]
    rows = [(f"{item.error:.1e}", item.op, item.node, f"{item.stage} {item.tensor}") for item in ranked]
    reports.print_table(f"The largest differences between numpy and {result.device}", rows)
    if result.skipped:
        print(reports.printable(f"Gradients were not compared: {result.skipped}"))
    if first := result.first_failure:
        print(f"The first node that differs is {first.op} {first.node!r}, in the {first.stage} {first.tensor!r}.")
        print(reports.printable(f"To run it on numpy meanwhile, pin it: --pin '{first.node}=cpu'"))
        raise SystemExit(1)
    print(f"All {len(result.differences):,} tensors agree.")


def tune(
    model: ModelPath,
    input: SampleFile = None,
    shape: SampleShapes = None,
    device: OpenCLName = "opencl",
    kernels: Kernels = None,
    training: Annotated[bool, Option("--training", help="Tune the gradients' kernels too.")] = False,
    precision: Precision = "float32",
    encoding: Encoding = None,
) -> None:
    """Time a few tiles on a model's matmuls and convolutions, and store the winners for later runs."""
    from claret.session.cli import data, reports

    offer_install(device)
    loaded = claret.load(model)
    inputs = data.read_or_make_inputs(input, shape, loaded, encoding)
    result = claret.tune(loaded, inputs, device, kernels, training, precision=precision)
    rows = [
        (
            item.shape,
            f"{item.default_seconds * 1e3:.3f} -> {item.seconds * 1e3:.3f} ms",
            "x".join(map(str, item.tile or ["default"])),
        )
        for item in result.shapes
    ]
    reports.print_table("Shapes (batches x M x K x N), times and tiles", rows)
    for tile, reason in result.rejected.items():
        print(f"The tile {'x'.join(map(str, tile))} was rejected: {reason}")
    print(f"Stored {sum(bool(item.tile) for item in result.shapes)} tiles that beat the default.")
