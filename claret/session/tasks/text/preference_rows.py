"""Turns rows with a `chosen` and a `rejected` answer into pairs of examples."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from claret.errors import InputError, warn
from claret.session.data.row import Row, name_key
from claret.session.data.spool import Spool
from claret.session.tasks.text.chat_template import Messages
from claret.session.tasks.text.examples import IGNORED, Example, encode_row, report_long_rows
from claret.session.tasks.text.messages import check_messages, holds_messages
from claret.session.tasks.text.row_forms import read_alpaca_prompt

if TYPE_CHECKING:
    from claret.session.tasks.text.tokenizer import Tokenizer

SIDES = "chosen", "rejected"
_PROMPTS = "prompt", "question", "instruction", "input", "messages", "conversations"
_OTHER_ANSWERS = "completion", "conversation", "output", "response", "text"
_NO_PROMPT = "has no `prompt`, and its answers do not begin alike; name its column as in --column prompt=query"


@dataclass(frozen=True)
class Pair:
    chosen: Example
    rejected: Example
    place: str


def pairs_of(rows: Iterable[Row], tokenizer: Tokenizer, end: int, start: int | None, limit: int) -> Sequence[Pair]:
    """The pairs of all rows. The arguments are those of `examples_of`."""
    pairs = Spool[Pair]()
    cut, dropped, tied = Spool[str](), Spool[str](), Spool[str]()
    omissions: dict[str, str] = {}
    total = 0
    for row in rows:
        total += 1
        try:
            sides, is_cut, omitted = _encode_pair(row, tokenizer, end, start, limit)
        except InputError as error:
            raise error if str(error).startswith(row.place) else row.problem(f"cannot be used: {error}") from None
        is_cut |= any(len(x.ids) > limit + 1 for x in sides)
        sides = [replace(x, ids=x.ids[: limit + 1], labels=x.labels[: limit + 1]) for x in sides]
        sides = [x for x in sides if max(x.labels[1:], default=IGNORED) != IGNORED]
        omissions = dict.fromkeys(omitted, row.place) | omissions
        if len(sides) == 2 and sides[0].ids != sides[1].ids:
            pairs.append(Pair(sides[0], sides[1], row.place))
            if is_cut:
                cut.append(row.place)
        elif is_cut:
            dropped.append(row.place)
        elif len(sides) == 2:
            tied.append(row.place)
        else:
            raise row.problem("needs an assistant's answer in both `chosen` and `rejected`")
    if not pairs:
        advice = f" in its first {limit:,} tokens; raise --max-length" if dropped else ""
        raise InputError(f"no row has answers that differ{advice}")
    report_long_rows(cut, total, limit, "were cut there")
    report_long_rows(dropped, total, limit, "were left out, since their answers differ only later")
    if tied:
        warn(f"{len(tied):,} of {total:,} rows were left out, since both answers are the same; the first is {tied[0]}")
    for what, place in sorted(omissions.items()):
        warn(f"rows have {what} that the model's chat template does not write; the first is {place}")
    return pairs


def _encode_pair(
    row: Row, tokenizer: Tokenizer, end: int, start: int | None, limit: int
) -> tuple[list[Example], bool, set[str]]:
    """The examples, whether a text was cut already, and what the template leaves out."""
    answers = [_read_turns(row, side) for side in SIDES]
    prompt = _read_prompt(row)
    if prompt is None and all(isinstance(x, str) for x in answers):
        if start is not None:
            raise row.problem("needs a `prompt`, since the model is an encoder-decoder")
        if name := next(filter(row.has, ("system", "system_prompt", "tools")), None):
            raise row.problem(f"has `{name}`, which whole texts have no place for; give it a `prompt`")
        return _encode_whole_texts(row, tokenizer, end, limit), False, set()
    prompt, answers = _split_off_prompt(row, prompt, answers)
    hidden = {*_PROMPTS, *SIDES, *_OTHER_ANSWERS}
    fields = {name: row.get(name) for name in row.names if name_key(name) not in hidden} | {"prompt": prompt}
    found = [encode_row(Row(row.place, fields | {"completion": x}), tokenizer, end, start, limit) for x in answers]
    if any(len(x.examples) > 1 for x in found):
        raise row.problem("has several answers on one side, but the chat template rewrites earlier ones; keep the last")
    ends = {end, *(tokenizer.turn_end_ids if tokenizer.template else ())}
    examples = [_until_end(x, ends, tokenizer) for side in found for x in side.examples]
    return examples, any(x.is_cut for x in found), found[0].omissions | found[1].omissions


def _read_turns(row: Row, name: str) -> str | Messages:
    """A text or messages. A table holds messages as JSON."""
    value = row.get(name)
    if holds_messages(value):
        return check_messages(value)
    if isinstance(value, list | Mapping):
        return check_messages([value] if isinstance(value, Mapping) else value)
    return row.text(name)


def _read_prompt(row: Row) -> str | Messages | None:
    name = next(filter(row.has, _PROMPTS), None)
    if name == "instruction":
        return read_alpaca_prompt(row)
    return name and _read_turns(row, name)


def _split_off_prompt(row: Row, prompt: Any, answers: list[Any]) -> tuple[Any, list[Any]]:
    """Answers that are whole chats hold their prompt: the messages that they share. A `prompt` may repeat it."""
    is_whole = all(not isinstance(x, str) and x[0]["role"] != "assistant" for x in answers)
    if prompt is not None and not is_whole:
        return prompt, answers
    if any(isinstance(x, str) for x in answers):
        raise row.problem(_NO_PROMPT)
    chosen, rejected = answers
    most = min(len(chosen), len(rejected)) - 1
    count = next((at for at in range(most) if chosen[at] != rejected[at]), most)
    if not count or any(x[count]["role"] != "assistant" for x in answers):
        raise row.problem("needs `chosen` and `rejected` to be the same chat, up to an assistant's answer")
    shared = chosen[:count]
    if isinstance(prompt, list) and prompt[0] != shared[0]:  # which the answers go on from
        shared = [*prompt, *shared]
    return shared, [x[count:] for x in answers]


def _encode_whole_texts(row: Row, tokenizer: Tokenizer, end: int, limit: int) -> list[Example]:
    """Texts that hold their prompt may part in the middle of an answer, so no chat template is applied."""
    texts = [row.text(side) for side in SIDES]
    if not os.path.commonprefix(texts).strip():  # noqa: RUF071
        raise row.problem(_NO_PROMPT)
    sides = [tokenizer.text_ids(text, limit) for text in texts]
    sides = [ids if ids[-1:] == [end] else [*ids, end] for ids in sides]
    most = min(map(len, sides)) - 1
    if not (count := next((at for at in range(most) if sides[0][at] != sides[1][at]), most)):
        raise row.problem(_NO_PROMPT)
    return [Example(ids, [IGNORED] * count + ids[count:]) for ids in sides]


def _until_end(example: Example, ends: set[int], tokenizer: Tokenizer) -> Example:
    """Without the line break that a template writes after the end token, which the model never generates."""
    last = max((at for at, label in enumerate(example.labels) if label in ends), default=None)
    if last is None or tokenizer.decode(example.ids[last + 1 :], keeps_special=True).strip():
        return example
    return replace(example, ids=example.ids[: last + 1], labels=example.labels[: last + 1])
