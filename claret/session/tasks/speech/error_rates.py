"""The word and the character error rate of transcripts."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")
_INNER_APOSTROPHE = re.compile(r"(?<=\w)['\N{RIGHT SINGLE QUOTATION MARK}](?=\w)")


def normalize(text: str) -> list[str]:
    """The words, in lower case and NFKC form. Punctuation parts words, but an apostrophe inside one is dropped."""
    plain = _INNER_APOSTROPHE.sub("", unicodedata.normalize("NFKC", _TIMESTAMP.sub(" ", text)).casefold())
    return "".join(" " if unicodedata.category(x).startswith("P") else x for x in plain).split()


def error_rates(pairs: Iterable[tuple[str, str]]) -> dict[str, float]:
    """`wer` and `cer` of references with their transcripts: all edits, over the length of all references."""
    edits = np.zeros(2)
    lengths = np.zeros(2)
    for reference, transcript in pairs:
        wanted, found = normalize(reference), normalize(transcript)
        edits += count_edits(wanted, found), count_edits("".join(wanted), "".join(found))
        lengths += len(wanted), len("".join(wanted))
    return dict(zip(("wer", "cer"), (edits / np.maximum(lengths, 1)).tolist(), strict=True))


def count_edits(first: Sequence[str], second: Sequence[str]) -> int:
    """Levenshtein's distance, one row of its table at a time."""
    numbers = {item: at for at, item in enumerate({*first, *second})}
    items = np.array([numbers[item] for item in second], np.int64)
    places = np.arange(len(second) + 1)
    row = places
    for count, item in enumerate(first, 1):
        without_insertions = np.append(count, np.minimum(row[1:] + 1, row[:-1] + (items != numbers[item])))
        row = np.minimum.accumulate(without_insertions - places) + places
    return int(row[-1])
