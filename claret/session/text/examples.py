"""Turns rows of text into tokens, with labels on the answers only."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from claret.errors import InputError, warn
from claret.geometry import Array
from claret.session.core.text_files import folded
from claret.session.datasets.dataset import Dataset
from claret.session.text.rows import Row
from claret.session.text.tokenizer import Messages, Tokenizer

IGNORED = -100


@dataclass(frozen=True)
class Example:
    ids: list[int]
    labels: list[int]  # for each of `ids`: itself, or IGNORED
    source: Sequence[int] = ()  # what an encoder reads


@dataclass(eq=False, repr=False)
class Texts(Dataset):
    """Its batches are padded to their own longest row."""

    token_counts: Array = field(default_factory=lambda: np.zeros(0))
    labels_at: Callable[[Array], Array] | None = None  # where they are padded too

    def lengths(self) -> Array:
        return self.token_counts[self.rows]

    def take(self, rows: Array) -> tuple[dict[str, Array], Array | None]:
        inputs, labels = super().take(rows)
        return inputs, self.labels_at(self.rows[rows]) if self.labels_at else labels


def padded(rows: Sequence[Sequence[int]], fill: int, on_the_left: bool = False) -> Array:
    result = np.full((len(rows), max(map(len, rows))), fill, np.int64)
    for line, row in zip(result, rows, strict=True):
        line[len(line) - len(row) if on_the_left else 0 :][: len(row)] = row
    return result


def mask_of(rows: Sequence[Sequence[int]], on_the_left: bool = False) -> Array:
    return padded([[1] * len(row) for row in rows], 0, on_the_left)


def report_long_rows(places: Sequence[str], total: int, limit: int, fate: str) -> None:
    if places:
        warn(
            f"{len(places):,} of {total:,} rows are longer than {limit:,} tokens, and {fate}; the first is {places[0]}"
        )


def examples_of(rows: list[Row], tokenizer: Tokenizer, end: int, start: int | None, limit: int) -> list[Example]:
    """`start` is the first token of an encoder-decoder's answers."""
    kept, cut, dropped = [], [], []
    for row in rows:
        try:
            whole = (
                _for_decoder(row, tokenizer, end) if start is None else _for_encoder_decoder(row, tokenizer, end, start)
            )
        except InputError as error:
            raise error if str(error).startswith(row.place) else row.problem(f"cannot be used: {error}") from None
        source = [*whole.source[:-1][: limit - 1], *whole.source[-1:]]
        example = Example(whole.ids[: limit + 1], whole.labels[: limit + 1], source)
        if max(whole.labels[1:], default=IGNORED) == IGNORED:
            raise row.problem("has no answer to learn")
        if max(example.labels[1:]) == IGNORED:
            dropped.append(row.place)
            continue
        kept.append(example)
        cut += [row.place] * (len(whole.ids) > limit + 1 or len(whole.source) > limit)
    if not kept:
        raise InputError(f"every row's answer starts after {limit:,} tokens; raise --max-length")
    report_long_rows(cut, len(rows), limit, "were cut there")
    report_long_rows(dropped, len(rows), limit, "were left out, since their answers start later")
    return kept


def checked_messages(given: Any) -> Messages:
    try:
        messages = json.loads(given) if isinstance(given, str) else given
        fields = [{folded(key): value for key, value in message.items()} for message in messages]
        if not fields or any(not isinstance(x["content"], str) and "tool_calls" not in x for x in fields):
            raise TypeError
        return [x | {"role": folded(x["role"])} for x in fields]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError('messages must be a list like [{"role": "user", "content": "Hello"}]') from None


def _messages(row: Row) -> Messages | None:
    if row.has("messages"):
        return checked_messages(row.get("messages"))
    if isinstance(row.get("prompt"), list):
        return [*checked_messages(row.get("prompt")), *checked_messages(row.get("completion"))]
    if row.has("prompt") or row.has("completion"):
        return [
            {"role": "user", "content": row.text("prompt")},
            {"role": "assistant", "content": row.text("completion")},
        ]
    if not row.has("text"):
        raise row.problem(
            f"needs `messages`, `prompt` and `completion`, or `text`, but has {[x for x in row.fields if row.has(x)]}"
        )
    return None


def _for_decoder(row: Row, tokenizer: Tokenizer, end: int) -> Example:
    messages = _messages(row)
    if messages and (tokenizer.template or row.has("messages")):
        text = tokenizer.render(messages, opens_answer=False)
        spans = [_span(tokenizer, messages, at, text) for at, x in enumerate(messages) if x["role"] == "assistant"]
        encoding = tokenizer.encode(text, special=False)
        is_answer = (any(first < stop and start < last for start, stop in spans) for first, last in encoding.offsets)
        return Example(
            encoding.ids, [x if counts else IGNORED for x, counts in zip(encoding.ids, is_answer, strict=True)]
        )
    prompt = tokenizer.encode(messages[0]["content"]).ids if messages else []
    answer = (
        tokenizer.encode(messages[1]["content"], special=False).ids
        if messages
        else tokenizer.encode(row.text("text")).ids
    )
    answer += [end] * (answer[-1:] != [end])
    return Example(prompt + answer, [IGNORED] * len(prompt) + answer)


def _span(tokenizer: Tokenizer, messages: Messages, at: int, text: str) -> tuple[int, int]:
    """The characters of one answer, with its end mark."""
    before, through = tokenizer.render(messages[:at], True) if at else "", tokenizer.render(messages[: at + 1], False)
    start, stop = (len(os.path.commonprefix([part, text])) for part in (before, through))  # noqa: RUF071
    content = (messages[at]["content"] or "").strip()
    if content in text[start:stop] or (found := text.find(content, start)) < 0:
        return start, stop
    # The template writes the last answer in another way than earlier ones.
    return found, found + len(content) + len(through.rpartition(content)[2])


def _for_encoder_decoder(row: Row, tokenizer: Tokenizer, end: int, start: int) -> Example:
    if not (messages := _messages(row)) or [x["role"] for x in messages] != ["user", "assistant"]:
        raise row.problem("needs `prompt` and `completion`, since the model is an encoder-decoder")
    source, answer = (tokenizer.encode(message["content"]).ids for message in messages)
    answer += [end] * (answer[-1:] != [end])
    return Example([start, *answer], [IGNORED, *answer], source)
