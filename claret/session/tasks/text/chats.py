"""Reads the chat in a row: its messages, its tools, and which answers count."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from claret.errors import InputError
from claret.session.data.loss_fields import IGNORE, as_number, check_weight
from claret.session.data.row import Row
from claret.session.tasks.text.chat_template import Message, Messages, reasoning_of, text_of
from claret.session.tasks.text.messages import check_messages, check_tools, without_nulls
from claret.session.tasks.text.row_forms import has_listed_prompt, standardize

# Masks over another tokenizer's tokens, with which other trainers change the loss.
_TOKEN_MASKS = "completion_mask", "assistant_masks", "assistant_mask", "loss_mask", "loss_masks", "loss_weights"
_ROW_VERDICTS = "label", "kto_tag"  # KTO's mark of a bad answer
_MEDIA = "image", "images", "video", "videos", "audio", "audios"
# What OpenAI, axolotl, ms-swift and others call a message's share of the loss. torchtune's `masked` is the opposite.
_TRAIN_FLAGS = "train", "training", "trainable"
_MESSAGE_WEIGHTS = "weight", "loss", "loss_mask", "step_loss_mask", "loss_scale", "loss_weight", *_TRAIN_FLAGS
_SPAN_MASKS = "train_detail", "training_detail", "reasoning_train_detail"


@dataclass(frozen=True)
class Chat:
    messages: Messages
    answers: list[int]  # the places of the messages to learn
    tools: Any = None
    switches: Mapping[str, Any] = field(default_factory=dict)  # further variables of the template

    @property
    def is_pair(self) -> bool:
        """Whether it is one prompt and its completion, which need no template."""
        roles = [x["role"] for x in self.messages]
        has_more = self.tools or any(x.get("tool_calls") or reasoning_of(x) for x in self.messages)
        return roles == ["user", "assistant"] and self.answers == [1] and not has_more


def chat_of(row: Row) -> Chat | None:
    """The row's chat; None for a row of plain `text`."""
    row = standardize(row)
    _check_loss_fields(row)
    if row.has("messages"):
        prompt: Messages = []
        rest = check_messages(row.get("messages"))
        if row.has("completion") and rest[-1]["role"] != "assistant":
            prompt = rest
            rest = _messages_in(row, "completion", "assistant", False)
    elif row.has("prompt") or row.has("completion"):
        are_listed = has_listed_prompt(row)
        prompt = _messages_in(row, "prompt", "user", are_listed)
        rest = _messages_in(row, "completion", "assistant", are_listed)
    elif row.has("text"):
        return None
    else:
        raise row.problem(
            f"needs `messages`, `prompt` and `completion`, or `text`, but has {list(filter(row.has, row.names))}; "
            "name its columns as in --column prompt=question --column completion=answer"
        )
    _check_chat_fields(row)

    prompt = [*_system_message(row, [*prompt, *rest][0]), *prompt]
    answers = [at for at, x in enumerate(rest, len(prompt)) if _is_learnt(x)]
    messages = [{key: value for key, value in x.items() if key not in _MESSAGE_WEIGHTS} for x in (*prompt, *rest)]
    switches = dict(_json_field(row, "chat_template_kwargs", dict) or {})
    if documents := _json_field(row, "documents", list):
        switches["documents"] = documents
    tools = _json_field(row, "tools", list) or _json_field(row, "functions", list) or switches.get("tools")
    for name in "messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template":
        if switches.pop(name, None) and name != "tools":
            raise row.problem(f"sets {name} in `chat_template_kwargs`, which claret sets itself")
    return Chat(messages, answers, check_tools(tools) if tools else None, switches)


def _messages_in(row: Row, name: str, role: str, is_listed: bool) -> Messages:
    value = row.get(name)
    if isinstance(value, list) or (is_listed and value):
        return check_messages(value)
    return [{"role": role, "content": row.text(name)}]


def _system_message(row: Row, first: Message) -> Messages:
    name = next((x for x in ("system", "system_prompt") if row.has(x)), None)
    if name is None:
        return []
    if first["role"] != "system":
        return [{"role": "system", "content": row.text(name)}]
    if text_of(first).strip() != row.text(name).strip():
        raise row.problem(f"has a system message, and another text in `{name}`; keep one of them")
    return []


def _json_field(row: Row, name: str, kind: type) -> Any:
    """A field's list or object. A table holds it as JSON. In a schema, a `default` of null is meant."""
    if not row.has(name):
        return None
    value = row.get(name)
    try:
        value = json.loads(value) if isinstance(value, str) else without_nulls(value, ("default", "const"))
    except (ValueError, RecursionError):
        raise row.problem(f"has no valid JSON in `{name}`") from None
    if value is not None and not isinstance(value, kind):
        raise row.problem(f"has a {type(value).__name__} in `{name}`, which must be a {kind.__name__}")
    return value


def _is_learnt(message: Message) -> bool:
    content = message.get("content")
    parts = content if isinstance(content, list) and message["role"] != "tool" else []
    in_parts = (name for name in _MESSAGE_WEIGHTS for part in parts if part.get(name, 1) != 1)
    if name := next(filter(message.get, _SPAN_MASKS), None) or next(in_parts, None):
        raise InputError(f"a message has `{name}` for a part of its text, but claret learns an answer whole")
    weights = {name: as_number(message[name]) for name in _MESSAGE_WEIGHTS if name in message}
    if "masked" in message:
        weights["masked"] = 1 - as_number(message["masked"])
    if message["role"] != "assistant":
        if name := next(filter(weights.get, _TRAIN_FLAGS), None):
            raise InputError(f"a {message['role']} message has `{name}` set, but claret learns only the assistant's")
        return False
    if name := next((name for name, weight in weights.items() if weight not in (0, 1)), None):
        raise InputError(f"a message's `{name}` must be 0 or 1, but is {message[name]!r:.40}")
    return all(weights.values())


def _check_loss_fields(row: Row) -> None:
    if name := next(filter(row.has, _TOKEN_MASKS), None):
        raise row.problem(f"has `{name}`, but claret finds the tokens to learn itself; {IGNORE.format(name)}")
    if row.has("labels") and row.has("input_ids"):
        raise row.problem(f"has `input_ids` and `labels`, but claret makes both itself; {IGNORE.format('labels')}")
    check_weight(row)


def _check_chat_fields(row: Row) -> None:
    if name := next((x for x in _ROW_VERDICTS if as_number(row.get(x)) == 0), None):
        raise row.problem(
            f"has a false `{name}`, but claret learns every answer as a good one; leave such rows out, or if that "
            f"is the number of a class, pass --ignore-column {name}"
        )
    if name := next((x for x in _MEDIA if row.has(x) and row.get(x) not in ([], "[]")), None):
        raise row.problem(f"has `{name}`, but the model reads only text; {IGNORE.format(name)}")
