"""Reads the tool calls in an answer. Their form is learnt from how the chat template writes a few sample calls."""

import ast
import contextlib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from claret.errors import InputError
from claret.session.tasks.text.answers import find_answer
from claret.session.tasks.text.chat_template import CALL, QUESTION, TOOLS, ChatTemplate, function_of
from claret.session.tasks.text.chats import Chat

_NAME = "zqtool"  # of the tool in TOOLS
_STRINGS = {"zqkey": "zqvalue", "zqlast": "zqend"}
_NUMBERS = {"zqkey": 12345, "zqlast": 67890}
_END_THINK = "</think>"
_MARKER = re.compile(r"<[^<>\n]+>|\[[A-Z_]+\]|.*")
_UNREADABLE = ValueError, SyntaxError, TypeError, RecursionError, MemoryError

_Schemas = Mapping[str, Mapping[str, Any]]  # of each tool's parameters, by name
# Reads a call that begins at a place in a text, and gives its name, its arguments and its end.
_Reader = Callable[[str, int, _Schemas], tuple[str, Any, int]]


def split_calls(template: ChatTemplate, text: str, tools: Sequence[Any]) -> tuple[str, list[dict[str, Any]]]:
    """The text before an answer's calls, and the calls as a message holds them. Unknown tools are left as text."""
    schemas = {str(x.get("name")): x.get("parameters") or {} for x in map(function_of, tools)}
    try:
        sample = _write_call(template, _STRINGS)
        lead, first_character, read = _learn_form(template, sample)
    except (InputError, ValueError):  # the template writes no calls
        return text, []
    marker = _MARKER.match(lead.rpartition(_END_THINK)[2].strip())[0]  # type: ignore[index]
    thought = len(text) - len(text.rpartition(_END_THINK)[2])
    if (begin := text.find(marker, thought)) < 0:
        return text, []
    starts = re.compile(first_character or "|".join(rf"(?<![\w-]){re.escape(name)}" for name in schemas))
    calls: list[dict[str, Any]] = []
    end = begin + len(marker)
    for found in starts.finditer(text, end):
        with contextlib.suppress(*_UNREADABLE, KeyError):
            if found.start() >= end:
                name, arguments, after = read(text, found.start(), schemas)
                if name in schemas and isinstance(arguments, dict):
                    calls.append({"type": "function", "function": {"name": name, "arguments": arguments}})
                    begin = begin if marker or len(calls) > 1 else found.start()
                    end = after
    return (text[:begin].rstrip(), calls) if calls else (text, [])


def _write_call(template: ChatTemplate, arguments: Mapping[str, Any]) -> str:
    call = CALL["tool_calls"][0] | {"function": {"name": _NAME, "arguments": arguments}}
    return find_answer(template, Chat([QUESTION, {**CALL, "tool_calls": [call]}], [1], TOOLS), 1).text


def _learn_form(template: ChatTemplate, sample: str) -> tuple[str, str, _Reader]:
    """What leads up to the first call, the pattern that begins each if that is not its name, and their reader."""
    for brace in re.finditer(r"\{", sample):
        with contextlib.suppress(ValueError, KeyError, SyntaxError):
            value, _ = _read_json(sample, brace.start())
            if value == _STRINGS:
                return sample[: sample.index(_NAME)], "", _json_after_name(sample[: brace.start()].split(_NAME)[-1])
            keys = {json.dumps(x): key for key, x in value.items()}
            lead = sample[: brace.start()].partition(_NAME)[0]
            return lead, r"\{", _json_object(keys[json.dumps(_NAME)], keys[json.dumps(_STRINGS)])
    lead = sample[: sample.index(_NAME)]
    if f"{_NAME}(" in sample:
        return lead, "", _read_python_call
    return lead, "", _tagged_pairs(sample, _write_call(template, _NUMBERS), _write_call(template, {}))


def _read_json(text: str, at: int) -> tuple[Any, int]:
    return json.JSONDecoder(strict=False).raw_decode(text, at)


def _pattern(literal: str) -> str:
    """Models are less strict about spaces than their templates."""
    return "".join(r"\s?" if x.isspace() else re.escape(x) for x in literal)


def _expect(pattern: str, text: str, at: int) -> re.Match[str]:
    if found := re.compile(pattern, re.DOTALL).match(text, at):
        return found
    raise ValueError


def _expect_name(text: str, at: int, schemas: _Schemas, after: str) -> re.Match[str]:
    return _expect(f"({'|'.join(map(re.escape, sorted(schemas, key=len, reverse=True)))})(?:{after})", text, at)


def _json_object(name_key: str, arguments_key: str) -> _Reader:
    """As in `{"name": "add", "arguments": {"x": 1}}`."""

    def read(text: str, at: int, _: _Schemas) -> tuple[str, Any, int]:
        value, end = _read_json(text, at)
        arguments: Any = next((value[key] for key in (arguments_key, "arguments", "parameters") if key in value), {})
        return value[name_key], json.loads(arguments) if isinstance(arguments, str) else arguments, end

    return read


def _json_after_name(between: str) -> _Reader:
    """As in `add[ARGS]{"x": 1}`."""

    def read(text: str, at: int, schemas: _Schemas) -> tuple[str, Any, int]:
        head = _expect_name(text, at, schemas, _pattern(between) + r"\s*")
        return head[1], *_read_json(text, head.end())

    return read


def _read_python_call(text: str, at: int, schemas: _Schemas) -> tuple[str, Any, int]:
    """As in `add(x=1)`."""
    head = _expect_name(text, at, schemas, r"\(")
    for bracket in re.compile(r"\)").finditer(text, head.end()):
        with contextlib.suppress(SyntaxError):
            source = f"f({text[head.end() : bracket.end()]}"
            call = ast.parse(source, mode="eval").body
            if not isinstance(call, ast.Call) or call.args:
                break
            values = {x.arg: _parse_value(ast.get_source_segment(source, x.value) or "") for x in call.keywords}
            return head[1], values, bracket.end()
    raise ValueError


def _parse_value(text: str) -> Any:
    """JSON, or the same in Python's notation."""
    try:
        return json.loads(text, strict=False)
    except ValueError:
        return json.loads(json.dumps(ast.literal_eval(text.strip())))


def _separators(sample: str, arguments: Mapping[str, Any]) -> tuple[str, str, str, str]:
    """The patterns before the first key, before a value, before the next key, and as much of the end as differs."""
    words = (str(x) for pair in arguments.items() for x in pair)
    found = _expect("(.*?)" + "(.*?)".join(words) + "(.*)", sample.rpartition(_NAME)[2], 0)
    opening, middle, between, _, closing = found.groups()
    shared = len(os.path.commonprefix([between, closing]))  # noqa: RUF071
    return _pattern(opening), _pattern(middle), _pattern(between), _pattern(closing[: shared + 1])


def _tagged_pairs(with_strings: str, with_numbers: str, without: str) -> _Reader:
    """As in `<function=add><parameter=x>1</parameter></function>`. Unless strings are marked, the schema tells them."""
    opening, string_middle, *string_ends = _separators(with_strings, _STRINGS)
    _, middle, *ends = _separators(with_numbers, _NUMBERS)
    empty = _pattern(_MARKER.match(rest := without.rpartition(_NAME)[2].lstrip())[0][:2] or rest)  # type: ignore[index]

    def read(text: str, at: int, schemas: _Schemas) -> tuple[str, Any, int]:
        head = _expect_name(text, at, schemas, rf"(?P<more>{opening})(?=[\w.-])|\s*{empty}")
        properties = schemas[head[1]].get("properties") or {}
        arguments = {}
        step = head
        while step["more"] is not None:
            key = _expect(rf"([\w.-]+)(?:(?P<string>{string_middle})|{middle})", text, step.end())
            if key["string"] is None:
                arguments[key[1]], end = _read_json(text, key.end())
                step = _expect("(?P<more>{})|{}".format(*ends), text, end)
                continue
            step = _expect("(.*?)(?:(?P<more>{})|{})".format(*string_ends), text, key.end())
            arguments[key[1]] = step[1]
            if string_middle == middle and "string" not in str(properties.get(key[1], {}).get("type")):
                with contextlib.suppress(*_UNREADABLE):
                    arguments[key[1]] = _parse_value(step[1])
        return head[1], arguments, step.end()

    return read
