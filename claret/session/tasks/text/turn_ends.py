"""Finds how a chat template ends an assistant's turn, by rendering a small chat."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from claret.errors import InputError
from claret.session.tasks.text.answers import find_answer
from claret.session.tasks.text.chat_template import (
    ANSWER,
    CALL,
    QUESTION,
    RESULT,
    SYSTEM,
    TOOLS,
    ChatTemplate,
    Messages,
)
from claret.session.tasks.text.chats import Chat


@dataclass(frozen=True)
class TurnEnd:
    """The end of an answer. Where a template writes none, the next turn's first token may serve, as in GLM's."""

    stops: Sequence[str]  # the tokens at which the model's settings stop
    token: str = ""  # the end that the template writes, if any
    after: str = ""  # what follows that token at the end of a chat
    opening: str = ""  # of a further answer, with which some templates end every chat
    before_question: str = ""  # the one of `stops` that opens a user's turn, if any
    before_result: str = ""  # and a tool's

    def split(self, answer: str) -> tuple[str, str] | None:
        """An answer up to and including its end token, and the rest; None if it has no end."""
        for token in filter(None, (self.token, *self.stops)):
            head, found, rest = answer.rpartition(token)
            if found and rest.strip() in ("", self.after.strip()):
                return head + token, rest
        return None


def find_turn_end(
    template: ChatTemplate, stops: Sequence[str], special: Sequence[str], others: Sequence[str]
) -> TurnEnd:
    """How the template ends an answer. `special` and `others` are the tokenizer's added tokens."""
    answer = find_answer(template, Chat([QUESTION, ANSWER], [1]), 1)
    _check_only_answer(template, answer.text)
    closing = answer.text.rpartition(ANSWER["content"])[2]
    going_on = _text_after(template, ANSWER["content"], [QUESTION, ANSWER, QUESTION]) or closing

    def is_opening(text: str) -> bool:
        return bool(text.strip()) and answer.prompt.endswith(text)

    found = _find_tokens(closing, [*stops, *special]) or _find_tokens(closing, others)
    # Earlier tokens close only a part of the turn, and those that only the end of a chat has come too late.
    in_every_turn = [x for x in found if going_on.startswith(closing[: x.end()])]
    candidates = in_every_turn or ([] if is_opening(closing) else found)
    ends = [x for x in candidates if x[0] in stops] or [x for x in candidates if is_opening(closing[x.end() :])]
    end = next(iter(ends or candidates[-1:]), None)
    rest = closing[end.end() :] if end else closing
    after, opening = ("", rest) if is_opening(rest) else (rest, "")
    if end:
        return TurnEnd(stops, end[0], after, opening)
    after_call = _text_after(template, "zqvalue", [QUESTION, CALL, RESULT], TOOLS).partition(RESULT["content"])[0]
    before_question, before_result = (
        next((x[0] for x in _find_tokens(text, stops)), "")
        for text in (going_on.partition(QUESTION["content"])[0], after_call)
    )
    return TurnEnd(stops, opening=opening, before_question=before_question, before_result=before_result)


def _check_only_answer(template: ChatTemplate, text: str) -> None:
    with contextlib.suppress(InputError):  # many templates take no system message
        text += find_answer(template, Chat([SYSTEM, QUESTION, ANSWER], [2]), 2).text
    if QUESTION["content"] in text or SYSTEM["content"] in text:
        raise InputError(
            f"{template.name} writes other messages after its prompt, so an answer's tokens cannot be told"
        )


def _text_after(template: ChatTemplate, word: str, messages: Messages, tools: object = None) -> str:
    """What the template writes after the word; empty if it refuses the messages."""
    try:
        return template.render(messages, True, tools).partition(word)[2]
    except InputError:
        return ""


def _find_tokens(text: str, tokens: Sequence[str]) -> list[re.Match[str]]:
    present = sorted((x for x in tokens if x.strip() and x in text), key=len, reverse=True)
    return list(re.finditer("|".join(map(re.escape, present)), text)) if present else []
