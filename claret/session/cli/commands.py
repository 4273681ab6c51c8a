"""Makes click's commands from annotated functions. typer does that too, but takes a tenth of a second to start."""

import inspect
import types
import typing
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import Any

import click


class Option:
    """In a parameter's annotation. `settings` go to `click.Option`."""

    def __init__(self, *flags: str, min: float | None = None, **settings: Any) -> None:
        self.flags = flags
        self.least = min
        self.settings = settings


class Argument(typing.NamedTuple):
    metavar: str
    help: str


def command_for(function: Callable[..., None]) -> click.Command:
    parameters = inspect.signature(function).parameters.values()
    notes = [_read_annotation(x)[1] for x in parameters]
    arguments = [f"{note.metavar}: {note.help}" for note in notes if isinstance(note, Argument)]
    text = "\n\n".join([inspect.getdoc(function) or "", *arguments])

    def call(**given: Any) -> None:
        function(**{name: list(x) or None if isinstance(x, tuple) else x for name, x in given.items()})

    return click.Command(function.__name__, params=list(map(_convert, parameters)), callback=call, help=text)


def _read_annotation(parameter: inspect.Parameter) -> tuple[Any, Option | Argument]:
    """The parameter's type, less any None, and how the command line takes it."""
    kind = parameter.annotation
    kind, note = typing.get_args(kind) if typing.get_origin(kind) is typing.Annotated else (kind, Option())
    return typing.get_args(kind)[0] if isinstance(kind, types.UnionType) else kind, note


def _convert(parameter: inspect.Parameter) -> click.Parameter:
    kind, note = _read_annotation(parameter)
    if isinstance(note, Argument):
        return click.Argument([parameter.name], type=_type_of(kind, None), metavar=note.metavar)
    flag = parameter.name.replace("_", "-")
    flags = note.flags or [f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}"]
    settings = (
        {"is_flag": True} if kind is bool else {"type": _type_of(kind, note.least), "multiple": kind == list[str]}
    )
    default = {"required": True} if parameter.default is parameter.empty else {"default": parameter.default}
    return click.Option([parameter.name, *flags], show_default=True, **settings | default | note.settings)


def _type_of(kind: Any, least: float | None) -> Any:
    if least is not None:
        return click.IntRange(int(least)) if kind is int else click.FloatRange(least)
    if isinstance(kind, type) and issubclass(kind, Enum):
        return click.Choice(kind, case_sensitive=False)
    return click.Path(path_type=Path, readable=False) if kind is Path else str if kind == list[str] else kind
