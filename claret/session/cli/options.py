"""Options that several commands have."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import typer

from claret.errors import InputError


class FamilyName(StrEnum):
    cpu = "cpu"
    gpu = "gpu"


ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")]
DeviceName = Annotated[
    str | None, typer.Option(help="auto, opencl, opencl:N, or cpu for numpy. Default: CLARET_DEVICE, else auto.")
]
OpenCLName = Annotated[str, typer.Option(envvar="CLARET_DEVICE", help="opencl, or opencl:N.")]
Kernels = Annotated[FamilyName | None, typer.Option(help="The kernel family. Default: by the device's type.")]
SampleFile = Annotated[Path | None, typer.Option(help="An .npz or .npy of inputs. Default: made-up ones.")]
SampleShapes = Annotated[
    list[str] | None, typer.Option(help="For made-up inputs: image=1,3,224,224, or batch=8 for a named axis.")
]
PinOptions = Annotated[list[str] | None, typer.Option(help="Pin a node or an op type to a device: Conv=cpu.")]


def family(kernels: FamilyName | None) -> Literal["cpu", "gpu"] | None:
    return None if kernels is None else "cpu" if kernels is FamilyName.cpu else "gpu"


def pins(options: list[str] | None) -> dict[str, str]:
    if strays := [option for option in options or () if "=" not in option]:
        raise InputError(f"--pin must be like Conv=cpu, but is {strays[0]!r}")
    return {name: device for name, _, device in (option.rpartition("=") for option in options or ())}
