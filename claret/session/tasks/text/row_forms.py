"""Puts the forms in which chats are published, such as ShareGPT's and Alpaca's, into TRL's."""

import json
from dataclasses import replace
from typing import Any

from claret.session.data.row import Row, name_key
from claret.session.tasks.text.messages import holds_messages

_CHAT_FIELDS = "messages", "conversations", "conversation"


def standardize(row: Row, needs_answer: bool = True) -> Row:
    """The row with `messages`, `prompt` and `completion`, or `text`. A column that the user has named counts first."""
    if "text" in row.columns.renamed:
        return as_plain_text(row, "text")
    fields = {name_key(name): row.get(name) for name in row.names}
    if "prompt" in row.columns.renamed:
        return replace(row, columns=replace(row.columns, ignored=[*row.columns.ignored, "messages"]))
    if row.has("messages") or (row.has("prompt") and row.has("completion")):
        return row
    if chat := next(filter(row.has, _CHAT_FIELDS), None):
        return Row(row.place, fields | {"messages": fields[chat]})
    answer = next((name for name in ("completion", "output", "response") if name in fields), None)
    if row.has("instruction") and (answer or not (row.has("text") or row.has("prompt"))):
        return Row(row.place, fields | _from_alpaca(row, answer or "output", needs_answer))
    return row


def as_plain_text(row: Row, column: str) -> Row:
    """The row with that column as its `text`, and with no chat."""
    dropped = {*_CHAT_FIELDS, "prompt", "completion", "instruction", "text", name_key(column)}
    fields = {name: row.get(name) for name in row.names if name_key(name) not in dropped}
    return Row(row.place, fields | {"text": "" if is_blank(row.get(column)) else row.text(column)})


def has_listed_prompt(row: Row) -> bool:
    """Whether a table holds its `prompt` as messages. Beside a plain `completion`, they are a text to talk about."""
    return holds_messages(row.get("prompt")) and (holds_messages(row.get("completion")) or not row.has("completion"))


def read_alpaca_prompt(row: Row) -> list[dict[str, str]]:
    """The turns of its `history`, and then its instruction."""
    prompt = "\n\n".join(row.text(name) for name in ("instruction", "context", "input") if row.has(name))
    turns = [*_read_history(row), prompt]
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]


def _from_alpaca(row: Row, answer: str, needs_answer: bool) -> dict[str, Any]:
    """The answers in a `history` are learnt too, as in LLaMA-Factory."""
    messages = read_alpaca_prompt(row)
    if needs_answer:
        messages.append({"role": "assistant", "content": row.text(answer)})
    return {"messages": messages, "prompt": None, "completion": None}


def _read_history(row: Row) -> list[str]:
    history = row.get("history") or []
    try:
        pairs = json.loads(history) if isinstance(history, str) else history
        if all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs):
            return [text for pair in pairs for text in pair]
    except (ValueError, TypeError, RecursionError):
        pass
    raise row.problem('needs a `history` like [["a question", "its answer"]]')


def is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()
