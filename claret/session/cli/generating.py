"""`claret generate`."""

import sys
from pathlib import Path
from typing import Annotated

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
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 256,
    temperature: Annotated[float | None, typer.Option(min=0, help="Default: 0, the likeliest token each time.")] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="Draw among so many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, help="Draw among those that have this share.")] = None,
    seed: Annotated[int | None, typer.Option(min=0)] = None,
    stop: Annotated[list[str] | None, typer.Option(help="A string that ends the answer.")] = None,
    adapter: Adapter = None,
    device: DeviceName = None,
    precision: Precision = "float32",
) -> None:
    """Print a language model's answer. Its speed goes to standard error."""
    from claret.session.cli.reports import printable

    text = sys.stdin.read() if prompt == "-" else prompt
    asked = [{"role": "system", "content": system}, {"role": "user", "content": text}] if system else text
    with claret.text.LanguageModel(model, adapter, device=device, precision=precision) as language_model:
        drawing = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        for piece in language_model.stream(asked, chat=chat, max_new_tokens=max_new_tokens, stop=stop, **drawing):
            safe = "".join(x if x in "\n\t" else printable(x) for x in piece) if sys.stdout.isatty() else piece
            print(safe, end="", flush=True)
        print(flush=True)
        usage = language_model.usage
    speed = f" at {usage.tokens_per_second:.1f} tokens/s" * (usage.new_tokens > 1)
    print(
        f"{usage.prompt_tokens} tokens read in {usage.prompt_seconds:.1f} s, {usage.new_tokens} made{speed}",
        file=sys.stderr,
    )
