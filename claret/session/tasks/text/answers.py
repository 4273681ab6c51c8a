"""Finds the text that a model must write for an answer of a chat, and the prompt that it will then have read.

The prompt is the messages before the answer, rendered as for generation. The answer is what the template adds when
that message comes last. The rendering of the whole chat is no guide, since many templates rewrite earlier turns.
"""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from claret.errors import InputError
from claret.session.tasks.text.chat_template import QUESTION, ChatTemplate, Message, function_of, reasoning_of, text_of
from claret.session.tasks.text.chats import Chat

_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_PIECE = re.compile(rf"{_TAG.pattern}|\w+|\S")
_MARK = "zqmark"
_THINK, _END_THINK = "<think>", "</think>"
_THINKING_ON = {"enable_thinking": True, "thinking": True}


@dataclass(frozen=True)
class Answer:
    prompt: str
    text: str  # with whatever the template writes after it
    lacks_reasoning: bool = False  # the message has some, which the template does not write


def find_answer(template: ChatTemplate, chat: Chat, at: int) -> Answer:
    """The answer for the message at that place. One with reasoning gets the prompt of the template's thinking mode."""
    message = chat.messages[at]
    answer = _answer(template, chat, at, chat.switches)
    is_mode_open = not _THINKING_ON.keys() & chat.switches.keys()
    if (answer is None or answer.lacks_reasoning) and is_mode_open and _reasoning(message):
        thinking = _answer(template, chat, at, {**chat.switches, **_THINKING_ON})
        if thinking and not thinking.lacks_reasoning:
            answer = thinking
    if answer is None:
        raise InputError(
            f"{template.name} writes message {at + 1} in a way that does not continue its own prompt for it, "
            "so the answer's tokens cannot be told"
        )
    _check_complete(template, message, answer.text)
    return answer


def _answer(template: ChatTemplate, chat: Chat, at: int, switches: Mapping[str, Any]) -> Answer | None:
    if at == 0:
        return _greeting(template, chat, switches)
    prompt = template.render(chat.messages[:at], True, chat.tools, switches)
    through = template.render(chat.messages[: at + 1], False, chat.tools, switches)
    if through.startswith(prompt):
        text: str | None = through[len(prompt) :]
    else:
        text = _after_last_message(template, replace(chat, switches=switches), at)
    if text is None or not through.endswith(text):
        return None
    return _with_reasoning(Answer(prompt, text), chat.messages[at])


def _greeting(template: ChatTemplate, chat: Chat, switches: Mapping[str, Any]) -> Answer | None:
    """An answer that opens the chat. Few templates take no messages, so it is written as if after a question."""
    answer = _answer(template, replace(chat, messages=[QUESTION, chat.messages[0]]), 1, switches)
    if answer is None:
        return None
    closed = template.render([QUESTION], False, chat.tools, switches)
    opening = answer.prompt[len(os.path.commonprefix([closed, answer.prompt])) :]  # noqa: RUF071
    alone = template.render(chat.messages[:1], False, chat.tools, switches)
    starts = [opening[: x.end()] for x in _PIECE.finditer(opening) if opening[: x.end()] in alone]
    return replace(answer, prompt=alone.partition(starts[-1])[0] + opening) if starts else None


def _after_last_message(template: ChatTemplate, chat: Chat, at: int) -> str | None:
    """The answer, where the prompt is no prefix. Only what follows the earlier messages' texts is compared."""
    marked = [_with_mark(x) for x in chat.messages[:at]]
    closed, prompt, through = (
        template.render(messages, opens, chat.tools, chat.switches).rpartition(_MARK)[2]
        for messages, opens in ((marked, False), (marked, True), ([*marked, chat.messages[at]], False))
    )
    opening = prompt[len(os.path.commonprefix([closed, prompt])) :]  # noqa: RUF071
    in_prompt = in_through = 0
    for ours, theirs in zip(_PIECE.finditer(prompt), _PIECE.finditer(through), strict=False):
        if ours[0] != theirs[0]:
            break
        in_prompt, in_through = ours.end(), theirs.end()
    rest = prompt[in_prompt:]
    extra = rest.strip()
    text = through[in_through:].removeprefix(rest[: len(rest) - len(rest.lstrip())])
    # The prompt may open the answer with tags, such as <think>, that the template leaves out of a finished turn.
    is_opening = (extra in opening or closed == prompt) and _TAG.match(extra)
    if not extra or (is_opening and not any(tag in text for tag in _TAG.findall(extra))):
        return text.lstrip() if prompt[-1:].isspace() else text
    if opening.strip() and opening in text:
        return text.partition(opening)[2]
    return None


def _with_mark(message: Message) -> Message:
    content = message.get("content")
    if isinstance(content, list) and text_of(message):
        last = max(at for at, x in enumerate(content) if x["type"] == "text")
        marked = {**content[last], "text": content[last]["text"] + _MARK}
        return {**message, "content": [*content[:last], marked, *content[last + 1 :]]}
    return {**message, "content": content + _MARK} if content and isinstance(content, str) else message


def _reasoning(message: Message) -> str:
    inside = text_of(message).rpartition(_END_THINK)[0].strip().removeprefix(_THINK)
    return str(reasoning_of(message) or inside).strip()


def _with_reasoning(answer: Answer, message: Message) -> Answer:
    """Templates such as DeepSeek-R1's drop the reasoning even of the last answer, though the model writes it."""
    reasoning = _reasoning(message)
    if reasoning in answer.text:
        return answer
    is_open = answer.prompt.rstrip().endswith(_THINK)
    is_closed = answer.prompt.rstrip().endswith(_END_THINK) or _THINK in answer.text
    inside, end, visible = text_of(message).rpartition(_END_THINK)
    if is_closed or not (is_open or end):
        return replace(answer, lacks_reasoning=True)
    rest = answer.text.lstrip().removeprefix(_END_THINK)
    if not end:
        return replace(answer, text=f"{reasoning}\n{_END_THINK}\n\n{rest}")
    if is_open:
        inside = inside.lstrip().removeprefix(_THINK)
        inside = inside.lstrip() if answer.prompt[-1].isspace() else inside
    gap = visible[: len(visible) - len(visible.lstrip())]
    return replace(answer, text=inside + end + gap + rest.lstrip())


def find_omissions(chat: Chat, at: int, answer: Answer) -> set[str]:
    """What the chat has for the answer at that place, but the template does not write."""
    given = (x for x in chat.messages[:at] if x["role"] != "assistant")
    found = {f"a {x['role']} message" for x in given if not _is_written(text_of(x), answer.prompt)}
    if not all(str(function_of(x).get("name", "")) in answer.prompt for x in chat.tools or ()):
        found.add("tools")
    if answer.lacks_reasoning:
        found.add("reasoning")
    return found


def _check_complete(template: ChatTemplate, message: Message, text: str) -> None:
    """A model must not learn to be silent where the data has an answer."""
    calls = Counter(function_of(call)["name"] for call in message.get("tool_calls", ()))
    if any(text.count(name) < count for name, count in calls.items()):
        raise InputError(f"{template.name} does not write all of a message's tool calls, so they cannot be learnt")
    if not calls and not _is_written(text_of(message).rpartition(_END_THINK)[2], text):
        raise InputError(f"{template.name} does not write an answer's content, so it cannot be learnt")


def _is_written(content: str, text: str) -> bool:
    """Templates trim and escape a content, so only its last word is looked for."""
    words = re.findall(r"[A-Za-z0-9]+|[^\W_]", content[-200:])
    return not words or words[-1].casefold() in text.casefold()
