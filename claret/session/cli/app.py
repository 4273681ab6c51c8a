"""The command line. Heavy imports wait until a command runs, so that --help is quick."""

import atexit
import gc
import io
import signal
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import click

from claret.errors import ClaretError
from claret.session.cli import converting, drivers, evaluating, generating, running, tools, training
from claret.session.cli.commands import Option, command_for
from claret.session.cli.options import DeviceName
from claret.session.training.fit.interrupts import handling


def devices() -> None:
    """List the OpenCL devices, and show which one `auto` picks."""
    from claret.session.cli import reports

    reports.print_devices()
    drivers.offer_install("auto")


def demo(
    output: Annotated[Path | None, Option(help="Keep the trained model in this file.")] = None,
    epochs: Annotated[int, Option(min=1)] = 8,
    device: DeviceName = None,
) -> None:
    """Train a small CNN on scikit-learn's digits, export it, reload it and test it."""
    from claret.session.cli.demo import run_demo

    run_demo(output, epochs, device)


_COMMANDS: tuple[Callable[..., None], ...] = (
    devices, demo, running.run, generating.generate, generating.chat, training.train, evaluating.evaluate,
    converting.convert, converting.quantize, tools.inspect, tools.compare, running.bench, tools.tune,
)  # fmt: skip
app = click.Group(
    help="Run, fine-tune and export ONNX models on any OpenCL device.",
    commands=[
        *map(command_for, _COMMANDS),
        click.Group("driver", [command_for(drivers.install)], help="Manage OpenCL drivers."),
    ],
    context_settings={"token_normalize_func": str.lower},
)


def main() -> None:
    # Imports and plans make many objects and little garbage, which the collector would walk again and again.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {_printable(message)}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model's answer may have characters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # An exception, unlike the default action, lets a half-written file be removed.
        with handling(signal.SIGTERM, lambda number, _: sys.exit(128 + number)):
            app(prog_name="claret")
    except ClaretError as error:
        sys.exit(f"error: {_printable(error)}")
    except MemoryError:
        sys.exit("error: out of memory; try a smaller batch")


def _printable(message: object) -> str:
    from claret.session.cli.reports import printable

    return "\n".join(map(printable, str(message).split("\n")))
