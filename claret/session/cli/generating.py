"""`claret generate`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import claret
from claret.session.cli.options import Adapter, DeviceName, Precision


def generate(
    model: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="A language model's folder, or hf://OWNER/REPO/PATH.")
    ],
    prompt: Annotated[str, typer.Option(help="A user's message; - reads it from standard input.")],
    system: Annotated[str | None, typer.Option(help="A system message to put before it.")] = None,
    chat: Annotated[bool, typer.Option(help="Use the model's chat template, if it has one.")] = True,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="Default: the model's own limit, or 256.")] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(help="Above 1, tokens that have come are less likely. Default: the model's, or 1.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="Default: 0, the likeliest token each time.")] = None,
    top_k: Annotated[
        int | None, typer.Option(min=0, help="Draw among so many of the likeliest tokens; 0 is no limit.")
    ] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, help="Draw among those that have this share.")] = None,
    min_p: Annotated[
        float | None, typer.Option(min=0, max=1, help="Draw among those at least this likely, relative to the best.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0)] = None,
    stop: Annotated[list[str] | None, typer.Option(help="A string that ends the answer.")] = None,
    adapter: Adapter = None,
    device: DeviceName = None,
    precision: Precision = "float32",
    weights: Annotated[
        str | None, typer.Option(help="Hold them as int4, int8, float16 or bfloat16. Default: as they came.")
    ] = None,
) -> None:
    """Print a language model's answer. Its speed goes to standard error."""
    from claret.session.cli.reports import printable

    text = sys.stdin.read() if prompt == "-" else prompt
    asked = [{"role": "system", "content": system}, {"role": "user", "content": text}] if system else text
    settings: dict[str, Any] = {
        "max_new_tokens": max_new_tokens, "stop": stop or None, "repetition_penalty": repetition_penalty,
        "temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p, "seed": seed,
    }  # fmt: skip
    with claret.text.LanguageModel(
        model, adapter, device=device, precision=precision, weights=weights
    ) as language_model:
        for piece in language_model.stream(asked, chat=chat, **settings):
            safe = "".join(x if x in "\n\t" else printable(x) for x in piece) if sys.stdout.isatty() else piece
            print(safe, end="", flush=True)
        print(flush=True)
        usage = language_model.usage
    speed = f" at {usage.tokens_per_second:.1f} tokens/s" if usage.new_tokens > 1 else ""
    print(
        f"{usage.prompt_tokens} tokens read in {usage.prompt_seconds:.1f} s, {usage.new_tokens} made{speed}",
        file=sys.stderr,
    )
