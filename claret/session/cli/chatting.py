"""The turns of `claret chat`: at a terminal, or on the lines of standard input."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from claret.errors import InputError
from claret.session.cli.reports import printable
from claret.session.tasks.conversation import Conversation
from claret.session.tasks.generation.reply import Reply
from claret.session.training.fit.interrupts import handling

_GREETING = "Ctrl-C stops an answer, /clear forgets the chat, and /exit or Ctrl-D ends it. End a line in \\ to go on."


def hold_chat(
    conversation: Conversation,
    print_pieces: Callable[[Iterable[str]], None],
    print_reply: Callable[[Reply], None] | None,
) -> None:
    """With `print_reply`, an answer is printed once it is whole."""

    def show(pieces: Iterable[str]) -> None:
        if not print_reply:
            print_pieces(pieces)
            return
        for _ in pieces:
            pass
        if conversation.reply:
            print_reply(conversation.reply)

    if sys.stdin.isatty() and sys.stdout.isatty():
        _chat_at_terminal(conversation, show)
    else:
        _chat_on_lines(conversation, show)


def _chat_on_lines(conversation: Conversation, show: Callable[[Iterable[str]], None]) -> None:
    lines = _read_lines()
    with contextlib.suppress(EOFError):
        while True:
            show(conversation.stream(_read_turn(conversation, lambda _: _next_line(lines))))


def _read_lines() -> Iterator[str]:
    try:
        for line in sys.stdin:
            if (text := line.removeprefix("\N{BYTE ORDER MARK}").rstrip("\r\n")).strip():
                yield text
    except UnicodeDecodeError as error:
        raise InputError(f"standard input is not text in {error.encoding}") from None


def _next_line(lines: Iterator[str]) -> str:
    if (line := next(lines, None)) is None:
        raise EOFError
    return line


def _read_turn(conversation: Conversation, read: Callable[[str], str]) -> Any:
    """A user's message or, after an answer with tool calls, a result for each."""
    calls = conversation.messages[-1].get("tool_calls") if conversation.messages else None
    if not calls:
        return read("")
    return [
        {"role": "tool", "tool_call_id": x["id"], "name": (name := x["function"]["name"]), "content": read(name)}
        for x in calls
    ]


def _chat_at_terminal(conversation: Conversation, show: Callable[[Iterable[str]], None]) -> None:
    with contextlib.suppress(ImportError):  # Windows's console edits lines by itself
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines are one message
    opening = list(conversation.messages)
    print(_GREETING)
    while True:
        try:
            message = _read_turn(conversation, _ask)
            if message == "/clear":
                conversation.messages = list(opening)
                continue
            show(_until_interrupted(conversation, message))
            if conversation.reply and conversation.reply.finish_reason == "length":
                print("(the answer was cut; see --max-new-tokens)", file=sys.stderr)
        except InputError as error:
            print(f"error: {printable(str(error))}", file=sys.stderr)
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return


def _ask(name: str) -> str:
    text = ""
    while not text.strip():
        text = input(f"{printable(name)}> ")
        while text.endswith("\\"):
            text = f"{text[:-1]}\n{input('. ')}"
    if text.strip() == "/exit":
        raise EOFError
    return text.rstrip()


def _until_interrupted(conversation: Conversation, message: Any) -> Iterator[str]:
    """The first Ctrl-C lets the token in hand end, so that the caches stay of use. A second does not wait."""
    heard: list[bool] = []

    def hear(*_: object) -> None:
        if heard:
            raise KeyboardInterrupt
        heard.append(True)

    with handling(signal.SIGINT, hear), contextlib.closing(conversation.stream(message)) as pieces:
        for piece in pieces:
            yield piece
            if heard:
                return
