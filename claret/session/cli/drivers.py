"""`claret driver install`, and the offer of it where no driver works."""

import os
import sys
from typing import Annotated

import click

from claret.errors import DeviceError
from claret.session.cli.commands import Option

_CHANNEL = "conda-forge"


def install(
    force: Annotated[bool, Option("--force", help="Install it even though a driver works.")] = False,
    channel: Annotated[str, Option(help="The URL or folder of a mirror of conda-forge.")] = _CHANNEL,
) -> None:
    """Install an OpenCL driver for the CPU in your data folder, unless a driver works already."""
    from claret.runtime.opencl import devices, icd
    from claret.runtime.opencl import install as installer
    from claret.session.cli import reports

    if not force and (device := devices.best()):
        print(f"{device} works, so nothing was installed")
    else:
        default = installer.install(channel, lambda text: print(text, flush=True))
        print(f"installed PoCL in {icd.install_folder()}; the default device is {default}")
    reports.print_gpus_without_a_driver()


def offer_install(request: str | None) -> str | None:
    """Checks a --device option. If the user accepts, the command starts again, since drivers load only once."""
    if not all(stream and stream.isatty() for stream in (sys.stdin, sys.stderr)):
        return request
    from claret.runtime.opencl import devices, driver, icd

    if devices.resolve(request) not in ("auto", "opencl") or devices.best():
        return request
    from claret.runtime.opencl import install as installer

    if installer.unsupported_reason():
        return request
    question = (
        f"No OpenCL driver works here, and {devices.NUMPY_COST}. "
        f"Download PoCL, a driver for the CPU (about 130 MB), into {icd.install_folder()}?"
    )
    if click.confirm(question, default=True, err=True):
        try:
            installer.install(_CHANNEL, lambda text: click.echo(text, err=True))
        except DeviceError as error:
            click.echo(f"warning: {error}", err=True)
            return request
        driver.remove_scratch()
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    return request
