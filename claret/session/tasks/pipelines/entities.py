"""Runs an encoder that tags words, and groups its tags into entities."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from claret.errors import InputError
from claret.session.data.classes import class_key
from claret.session.data.row import Row
from claret.session.tasks.encoders.words import Sentence
from claret.session.tasks.job_data import JobData
from claret.session.tasks.labels.tags import OUTSIDE, Scheme, read_words
from claret.session.tasks.pipelines.encoder import Encoder
from claret.session.training.metrics.whole_set import softmax

WORD_COLUMNS = "tokens", "words"

_SORTED_BATCHES = 16  # whose texts are tokenized at once, and share batches by their length


def read_sentence(encoder: Encoder, row: Row, column: str, words: Sequence[str] | None) -> Sentence:
    """Of these words, or else of the row's text."""
    text = row.text(column) if words is None else " ".join(words)
    try:
        return Sentence(encoder.tokenizer, text, encoder.inputs.encode_whole(text), words)
    except InputError as error:
        raise row.problem(f"cannot be used: {error}") from None


def _has_words(row: Row, column: str) -> bool:
    """Any other column's text stays a text, even if it looks like a list."""
    return isinstance(row.get(column), list | tuple) or class_key(column) in WORD_COLUMNS


def tag_rows(
    encoder: Encoder, rows: Iterable[Row], column: str, batch_size: int, data: JobData | None = None
) -> Iterator[dict[str, Any]]:
    """The `entities` of each row, and if it is a list of words, their `tags`."""
    names = encoder.tag_names()
    scheme = Scheme(names)
    waiting = iter(rows)
    while chunk := list(itertools.islice(waiting, batch_size * _SORTED_BATCHES)):
        given = [read_words(row, column) if _has_words(row, column) else None for row in chunk]
        sentences = [read_sentence(encoder, row, column, words) for row, words in zip(chunk, given, strict=True)]
        windows = [(at, window) for at, sentence in enumerate(sentences) for window in sentence.cut(encoder.max_length)]
        scores = [np.empty((len(sentence.words), len(names))) for sentence in sentences]
        for index, logits in encoder.run_tokens([window.tokens for _, window in windows], batch_size, data):
            at, window = windows[index]
            scores[at][window.words] = softmax(logits[window.places].astype(float))
        for row, words, sentence, table in zip(chunk, given, sentences, scores, strict=True):
            if np.isnan(table).any():
                raise row.problem("gets no tags, since the model's scores for it are NaN or infinite")
            best = table.argmax(1).tolist()
            entities = [
                {"entity_group": kind, "score": float(table[start:stop].max(1).mean())}
                | sentence.describe(slice(start, stop))
                for kind, start, stop in scheme.find_spans(best)
            ]
            if words is None:
                yield {"entities": entities}
            else:  # a word of which the tokenizer makes nothing is outside
                found = {word.number: names[tag] for word, tag in zip(sentence.words, best, strict=True)}
                yield {"entities": entities, "tags": [found.get(at, OUTSIDE) for at in range(len(words))]}
