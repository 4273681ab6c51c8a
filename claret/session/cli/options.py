"""Options that several commands have."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from claret.errors import InputError
from claret.session.cli.commands import Argument, Option
from claret.session.cli.drivers import offer_install
from claret.session.tasks.options import DataOptions, GenerationOptions

_Command = Callable[..., None]


class BackendName(StrEnum):
    cpu = "cpu"
    gpu = "gpu"


ModelPath = Annotated[
    Path,
    Argument(metavar="MODEL", help="An .onnx, .claret, .gguf or .ms file, a folder, or hf://OWNER/REPO[/PATH]."),
]
DeviceName = Annotated[
    str | None,
    Option(
        help="auto, opencl, opencl:N, or cpu for numpy. Default: CLARET_DEVICE, else auto.",
        callback=lambda _, __, request: offer_install(request),
    ),
]
OpenCLName = Annotated[str, Option(envvar="CLARET_DEVICE", help="opencl, or opencl:N.")]
Kernels = Annotated[BackendName | None, Option(help="The back end. Default: by the device's type.")]
SampleFile = Annotated[Path | None, Option(help="A file of inputs, as for `run`. Default: made-up ones.")]
SampleShapes = Annotated[
    list[str] | None, Option(help="For made-up inputs: image=1,3,224,224, or batch=8 for a named axis.")
]
PinOptions = Annotated[list[str] | None, Option(help="Pin a node or an op type to a device: Conv=cpu.")]
Precision = Annotated[str, Option(help="float32, tf32, bfloat16, float16, or for training mixed.")]
Adapter = Annotated[Path | None, Option(help="A LoRA adapter: PEFT's folder, or llama.cpp's .gguf file.")]
Weights = Annotated[str | None, Option(help="Hold them as int4, int8, float16 or bfloat16. Default: as they came.")]
Encoding = Annotated[str | None, Option(help="Of a CSV file, such as cp1251. Default: Unicode, else cp1252.")]


def with_options(
    options: type[DataOptions | GenerationOptions], without: Sequence[str] = ()
) -> Callable[[_Command], _Command]:
    """Give a command that ends in `**options` an option for each field of the class that has a help text."""

    def decorate(command: _Command) -> _Command:
        signature = inspect.signature(command)
        own = [x for x in signature.parameters.values() if x.kind is not x.VAR_KEYWORD]
        added = [_parameter_for(x) for x in dataclasses.fields(options) if x.metadata and x.name not in without]
        vars(command)["__signature__"] = signature.replace(parameters=[*own, *added])
        return command

    return decorate


def _parameter_for(field: "dataclasses.Field[Any]") -> inspect.Parameter:
    """A switch that is off by default has no `--no-` form."""
    kind = list[str] if field.metadata["kind"] is list else field.metadata["kind"]
    flags = [f"--{field.name.replace('_', '-')}"] if field.default is False else []
    choices = "|".join(field.metadata["choices"])
    metavar = f"[{choices}]" if choices else None
    option = Option(*flags, help=field.metadata["help"], metavar=metavar)
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)


def pins(options: list[str] | None) -> dict[str, str]:
    if strays := [option for option in options or () if "=" not in option]:
        raise InputError(f"--pin must be like Conv=cpu, but is {strays[0]!r}")
    return {name: device for name, _, device in (option.rpartition("=") for option in options or ())}
