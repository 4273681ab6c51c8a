"""Turns rows of text into tokens, with labels on the answers only."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np

from claret.errors import InputError, warn
from claret.geometry import Array
from claret.session.data.dataset import Dataset
from claret.session.data.row import Row
from claret.session.data.spool import Spool
from claret.session.tasks.text.answers import Answer, find_answer, find_omissions
from claret.session.tasks.text.chat_template import text_of
from claret.session.tasks.text.chats import Chat, chat_of
from claret.session.tasks.text.row_forms import is_blank, standardize

if TYPE_CHECKING:
    from claret.session.tasks.text.tokenizer import Tokenizer

IGNORED = -100


@dataclass(frozen=True)
class Example:
    ids: list[int]
    labels: list[int]  # for each place of `ids`: the token to write there, or IGNORED
    source: Sequence[int] = ()  # what an encoder reads
    row: int = 0  # the index of the row that it comes from


@dataclass(eq=False, repr=False)
class Texts(Dataset):
    """Tokenized texts, whose batches are padded to their own longest row."""

    token_counts: Array = field(default_factory=lambda: np.zeros(0))
    labels_at: Callable[[Array], Array] | None = None  # where they are padded too
    groups: Array | None = None  # for each sample, the row of the user's data that it comes from

    def split(self, share: float, seed: int = 0) -> tuple[Self, Self | None]:
        """The samples of one chat stay together, since each holds the answers of those before it."""
        if self.groups is None:
            return super().split(share, seed)
        own = self.groups[self.rows]
        held_out = Dataset(self.inputs_at, np.unique(own)).split(share, seed)[1]
        if held_out is None:
            return self, None
        is_held_out = np.isin(own, held_out.rows)
        return self._with(rows=self.rows[~is_held_out]), self._with(rows=self.rows[is_held_out])

    def lengths(self) -> Array:
        return self.token_counts[self.rows]

    def take(self, rows: Array) -> tuple[dict[str, Array], Array | None]:
        inputs, labels = super().take(rows)
        return inputs, self.labels_at(self.rows[rows]) if self.labels_at else labels


def report_long_rows(places: Sequence[str], total: int, limit: int, fate: str) -> None:
    if places:
        warn(
            f"{len(places):,} of {total:,} rows are longer than {limit:,} tokens, and {fate}; the first is {places[0]}"
        )


def examples_of(
    rows: Iterable[Row], tokenizer: Tokenizer, end: int, start: int | None, limit: int
) -> Sequence[Example]:
    """The examples of all rows. A chat gives several where its template rewrites earlier turns.

    Args:
        end: The token that ends an answer, where no template gives one.
        start: The first token of an encoder-decoder's answers; None for a decoder.
        limit: How many tokens the model reads of an example.
    """
    kept = Spool[Example]()
    cut = Spool[str]()
    dropped = Spool[str]()
    omissions = defaultdict[str, Spool[str]](Spool)
    total = 0
    for index, row in enumerate(map(standardize, rows)):
        total += 1
        if is_blank(row.get("text")) and not any(map(row.has, ("messages", "prompt", "completion"))):
            continue  # as between the paragraphs of a corpus
        try:
            found = encode_row(row, tokenizer, end, start, limit)
        except InputError as error:
            raise error if str(error).startswith(row.place) else row.problem(f"cannot be used: {error}") from None
        examples = [Example(x.ids[: limit + 1], x.labels[: limit + 1], x.source, index) for x in found.examples]
        examples = [x for x in examples if max(x.labels[1:], default=IGNORED) != IGNORED]
        is_cut = found.is_cut or any(len(x.ids) > limit + 1 for x in found.examples)
        if is_cut:
            (cut if examples else dropped).append(row.place)
        elif not examples:
            raise row.problem("has no answer to learn")
        for example in examples:
            kept.append(example)
        for what in sorted(found.omissions):
            omissions[what].append(row.place)
    if not (kept or dropped):
        raise InputError("every row's text is empty")
    if not kept:
        raise InputError(f"every row's answer starts after {limit:,} tokens; raise --max-length")
    report_long_rows(cut, total, limit, "were cut there")
    report_long_rows(dropped, total, limit, "were left out, since their answers start later")
    for what, places in omissions.items():
        warn(
            f"{len(places):,} of {total:,} rows have {what} that the model's chat template does not write, so the "
            f"model never sees that; the first is {places[0]}"
        )
    return kept


@dataclass
class EncodedRow:
    examples: list[Example] = field(default_factory=list)
    is_cut: bool = False  # already, in a way that its examples' lengths do not show
    omissions: set[str] = field(default_factory=set)


def encode_row(row: Row, tokenizer: Tokenizer, end: int, start: int | None, limit: int) -> EncodedRow:
    chat = chat_of(row)
    if start is not None:
        if not (chat and chat.is_pair):
            raise row.problem("needs `prompt` and `completion` alone, since the model is an encoder-decoder")
        return _encode_for_encoder_decoder(chat, tokenizer, end, start, limit)
    if chat is None:
        prompt = []
        answer = tokenizer.text_ids(row.text("text"), limit)
    elif chat.is_pair and not tokenizer.template:
        prompt = tokenizer.text_ids(text_of(chat.messages[0]), limit)
        answer = tokenizer.text_ids(text_of(chat.messages[1]), limit, special=False)
    else:
        return _encode_chat(chat, tokenizer, end, limit)
    answer = _with_end(answer, end)
    return EncodedRow([Example(prompt + answer, [IGNORED] * len(prompt) + answer)])


def _encode_for_encoder_decoder(chat: Chat, tokenizer: Tokenizer, end: int, start: int, limit: int) -> EncodedRow:
    side = tokenizer.truncation_side
    source = tokenizer.encode(tokenizer.shorten(text_of(chat.messages[0]), limit, side), special=False)
    room = max(limit - tokenizer.library.num_special_tokens_to_add(False), 1)
    is_cut = len(source) > room
    source.truncate(room, direction=side)
    answer = _with_end(tokenizer.target_ids(text_of(chat.messages[1]), limit), end)
    return EncodedRow(
        [Example([start, *answer], [IGNORED, *answer], tokenizer.library.post_process(source).ids)], is_cut
    )


def _encode_chat(chat: Chat, tokenizer: Tokenizer, end: int, limit: int) -> EncodedRow:
    """Each answer follows the very prompt that generation would give it. Those whose prompts nest share an example."""
    template = tokenizer.require_template()
    found = EncodedRow()
    last_end = 0  # the place of the end token in the last example
    for at in chat.answers:
        answer = find_answer(template, chat, at)
        prompt = tokenizer.text_ids(answer.prompt, limit, special=False)
        if len(prompt) > limit + 1:
            found.is_cut = True
            break
        ids, end_at = _answer_ids(answer, bool(chat.messages[at].get("tool_calls")), tokenizer, end, limit)
        # A token may span the prompt's last characters and the answer's first.
        begin = _common_length(prompt, ids)
        labels = [IGNORED] * begin + ids[begin:]
        if found.examples and last_end < begin:
            earlier = found.examples[-1]
            # The end token is written but need not be read: gpt-oss's template has another in earlier turns.
            if (shared := _common_length(earlier.ids, ids[:begin])) >= last_end:
                count = max(shared, last_end + 1)
                labels[:count] = earlier.labels[:count]
                found.examples.pop()
        found.examples.append(Example(ids, labels))
        found.omissions |= find_omissions(chat, at, answer)
        last_end = end_at
    return found


def _answer_ids(answer: Answer, is_call: bool, tokenizer: Tokenizer, end: int, limit: int) -> tuple[list[int], int]:
    """The tokens of a prompt and its answer, and the place of the end token. One is added if there is none."""
    turn_end = tokenizer.turn_end
    text = answer.text.removesuffix(turn_end.opening)
    if parts := turn_end.split(text):
        ended = tokenizer.text_ids(answer.prompt + parts[0], limit, special=False)
        # A model never writes what follows its end token, unless its own settings stop only at a later token.
        stops_later = not parts[0].endswith(tuple(turn_end.stops)) and any(x in parts[1] for x in turn_end.stops)
        return tokenizer.text_ids(answer.prompt + text, limit, special=False) if stops_later else ended, len(ended) - 1
    token = turn_end.token or (turn_end.before_result if is_call else turn_end.before_question)
    ids = tokenizer.text_ids(answer.prompt + text.rstrip(), limit, special=False)
    own = tokenizer.library.token_to_id(token) if token else None
    return [*ids, end if own is None else own], len(ids)


def _with_end(ids: list[int], end: int) -> list[int]:
    return ids if ids[-1:] == [end] else [*ids, end]


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
