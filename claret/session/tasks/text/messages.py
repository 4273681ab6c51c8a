"""Checks a chat's messages and tools, and puts them into the form that templates take."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from claret.errors import InputError
from claret.runtime.model.formats.text_files import name_key
from claret.session.tasks.text.chat_template import Message, Messages, function_of

_EXAMPLE = '[{"role": "user", "content": "Hello"}]'
_OPENING = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")
_ROLE_KEY = re.compile(r"""["'](role|from)["']\s*:""")
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|}\s++{""")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}


def check_messages(given: Any) -> Messages:
    """The messages, without the null fields that Arrow gives each for the fields of the others."""
    try:
        listed = _parse_messages(given) if isinstance(given, str) else given
        messages = [_standardize(message) for message in listed]
        is_padded = any(value is None and key != "content" for x in messages for key, value in x.items())
        if not messages:
            raise TypeError
        return [_check_message(x, is_padded) for x in messages]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, SyntaxError, MemoryError):
        raise InputError(f"messages must be a list like {_EXAMPLE}") from None


def holds_messages(cell: Any) -> bool:
    """Whether it is the text that a table has in place of a list of messages."""
    return isinstance(cell, str) and bool((cell.startswith("[{") or _OPENING.match(cell)) and _ROLE_KEY.search(cell))


def _parse_messages(text: str) -> Any:
    """JSON, or as pandas writes a list into a CSV file: in Python's spelling, or in numpy's, which has no commas."""
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(_STRING_OR_GAP.sub(lambda found: found[1] or "}, {", text.strip()))


def check_tools(tools: Any) -> list[Any]:
    try:
        schemas = [json.loads(x) if isinstance(x, str) else x for x in tools]
    except (ValueError, TypeError, RecursionError):
        schemas = [None]
    if not all(isinstance(x, Mapping) for x in schemas):
        raise InputError(
            'tools must be a list like [{"type": "function", "function": {"name": ..., "parameters": ...}}]'
        )
    return schemas


def _check_message(given: Message, is_padded: bool) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    if "function_call" in message:
        raise InputError("a message has a `function_call`; give it in `tool_calls`")
    if calls := message.pop("tool_calls", None):
        listed = json.loads(calls) if isinstance(calls, str) else calls
        message["tool_calls"] = [without_nulls(x) if is_padded else x for x in listed]
        if not all(isinstance(function_of(x).get("name"), str) for x in message["tool_calls"]):
            raise InputError("a message has a tool call without a `name`")
    content = message.get("content")
    if message["role"] == "tool" and content is not None and not _has_text_parts(content):
        return message  # a tool's result may be any JSON
    if isinstance(content, list):
        message["content"] = [_check_part(x) for x in content]
    elif not isinstance(content, str) and not (content is None and calls):
        raise TypeError
    return message


def _has_text_parts(content: Any) -> bool:
    return isinstance(content, list) and any(isinstance(x, Mapping) and x.get("type") == "text" for x in content)


def _check_part(given: Any) -> Mapping[str, Any]:
    part: Mapping[str, Any] = without_nulls({"type": "text", "text": given} if isinstance(given, str) else given)
    if part["type"] not in ("text", "thinking"):
        raise InputError(f"a message has a part of the type {part['type']!r}, but the model reads only text")
    if not isinstance(part[part["type"]], str):
        raise TypeError
    return part


def without_nulls(value: Any, kept: tuple[str, ...] = ()) -> Any:
    if isinstance(value, Mapping):
        return {key: without_nulls(x, kept) for key, x in value.items() if x is not None or key in kept}
    return [without_nulls(x, kept) for x in value] if isinstance(value, list) else value


def _standardize(given: Mapping[str, Any]) -> dict[str, Any]:
    """The message with a `role` and a `content`. In ShareGPT's form, a tool call is a turn with a role of its own."""
    message = {name_key(key): value for key, value in given.items()}
    for theirs, ours in ("from", "role"), ("value", "content"):
        if theirs in message and message.get(ours) is None:
            message[ours] = message.pop(theirs)
    role = name_key(message["role"])
    if role == "function_call":
        calls = json.loads(message.pop("content"))
        message["tool_calls"] = [
            {"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])
        ]
        role = "assistant"
    return message | {"role": _ROLES.get(role, role)}
