"""Options that several commands have."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from claret.errors import InputError
from claret.session.cli.drivers import offer_install


class BackendName(StrEnum):
    cpu = "cpu"
    gpu = "gpu"


ModelPath = Annotated[
    Path, typer.Argument(metavar="MODEL", help="An .onnx, .claret or .ms file, a folder, or hf://OWNER/REPO/PATH.")
]
DeviceName = Annotated[
    str | None,
    typer.Option(
        help="auto, opencl, opencl:N, or cpu for numpy. Default: CLARET_DEVICE, else auto.", callback=offer_install
    ),
]
OpenCLName = Annotated[str, typer.Option(envvar="CLARET_DEVICE", help="opencl, or opencl:N.")]
Kernels = Annotated[BackendName | None, typer.Option(help="The back end. Default: by the device's type.")]
SampleFile = Annotated[Path | None, typer.Option(help="A file of inputs, as for `run`. Default: made-up ones.")]
SampleShapes = Annotated[
    list[str] | None, typer.Option(help="For made-up inputs: image=1,3,224,224, or batch=8 for a named axis.")
]
PinOptions = Annotated[list[str] | None, typer.Option(help="Pin a node or an op type to a device: Conv=cpu.")]
Precision = Annotated[str, typer.Option(help="float32, tf32, bfloat16, float16, or for training mixed.")]
Label = Annotated[str | None, typer.Option(help="The column of a CSV file, or the array of an .npz, with the labels.")]
TextColumns = Annotated[list[str] | None, typer.Option(help="The column of text; give it twice for pairs.")]
Adapter = Annotated[Path | None, typer.Option(help="A folder with a LoRA adapter, as PEFT writes it.")]
IgnoredColumns = Annotated[
    list[str] | None, typer.Option(help="A column of a CSV file that is no input, such as an ID.")
]
ImageSize = Annotated[int | None, typer.Option(min=1, help="For a model that takes images of any size. Default: 224.")]
Mean = Annotated[
    str | None, typer.Option(help="Taken off pixels of 0 to 1, as 0.5 or 0.4,0.5,0.6. Default: ImageNet's for colour.")
]
Encoding = Annotated[str | None, typer.Option(help="Of a CSV file, such as cp1251. Default: Unicode, else cp1252.")]
Std = Annotated[str | None, typer.Option(help="What they are then divided by.")]


def numbers(option: str | None) -> list[float] | None:
    try:
        return None if option is None else [float(part) for part in option.split(",")]
    except ValueError:
        raise InputError(f"--mean and --std take numbers with commas between them, not {option!r}") from None


def pins(options: list[str] | None) -> dict[str, str]:
    if strays := [option for option in options or () if "=" not in option]:
        raise InputError(f"--pin must be like Conv=cpu, but is {strays[0]!r}")
    return {name: device for name, _, device in (option.rpartition("=") for option in options or ())}
