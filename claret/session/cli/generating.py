"""`claret generate` and `claret chat`."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from claret.session.cli.commands import Argument, Option
from claret.session.cli.options import Adapter, DeviceName, Precision, Weights, with_options
from claret.session.tasks.options import GenerationOptions

if TYPE_CHECKING:
    from claret.session.tasks.generation.reply import Reply

LanguageModelPath = Annotated[
    Path, Argument(metavar="MODEL", help="A language model's folder or .gguf file, or hf://OWNER/REPO[/PATH].")
]
AsJson = Annotated[bool, Option("--json", help="Print each answer as a line of JSON, as --tools and --logprobs do.")]


@with_options(GenerationOptions)
def generate(
    model: LanguageModelPath,
    prompt: Annotated[str, Option(help="A user's message; - reads it from standard input.")],
    as_json: AsJson = False,
    adapter: Adapter = None,
    device: DeviceName = None,
    precision: Precision = "float32",
    weights: Weights = None,
    **given: Any,
) -> None:
    """Print a language model's answer. Its speed goes to standard error."""
    from claret.session.tasks.language_model import LanguageModel  # claret.text would import all of training too

    options = GenerationOptions(**given)
    text = sys.stdin.read() if prompt == "-" else prompt
    system = options.system
    asked = [{"role": "system", "content": system}, {"role": "user", "content": text}] if system else text
    with LanguageModel(model, adapter, device=device, precision=precision, weights=weights) as language_model:
        if as_json or options.asks_for_details:
            print_reply(language_model.respond(asked, chat=options.chat, **options.settings))
        else:
            print_pieces(language_model.stream(asked, chat=options.chat, **options.settings))
        usage = language_model.usage
    speed = f" at {usage.tokens_per_second:.1f} tokens/s" if usage.new_tokens > 1 else ""
    print(
        f"{usage.prompt_tokens} tokens read in {usage.prompt_seconds:.1f} s, {usage.new_tokens} made{speed}",
        file=sys.stderr,
    )


@with_options(GenerationOptions, without=["chat"])
def chat(
    model: LanguageModelPath,
    as_json: AsJson = False,
    adapter: Adapter = None,
    device: DeviceName = None,
    precision: Precision = "float32",
    weights: Weights = None,
    **given: Any,
) -> None:
    """Hold a conversation. Without a terminal, each line is a message, and only the answers are printed."""
    from claret.session.cli.chatting import hold_chat
    from claret.session.tasks.language_model import LanguageModel

    options = GenerationOptions(**given)
    with LanguageModel(model, adapter, device=device, precision=precision, weights=weights) as language_model:
        conversation = language_model.chat(options.system, **options.settings)
        hold_chat(conversation, print_pieces, print_reply if as_json or options.asks_for_details else None)


def print_pieces(pieces: Iterable[str]) -> None:
    from claret.session.cli.reports import printable

    for piece in pieces:
        safe = "".join(x if x in "\n\t" else printable(x) for x in piece) if sys.stdout.isatty() else piece
        print(safe, end="", flush=True)
    print(flush=True)


def print_reply(reply: "Reply") -> None:
    import json

    print(json.dumps(reply.to_dict()), flush=True)
