"""The tags of words: reading them from rows, and the entities that they mark."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from claret.geometry import Array
from claret.session.data.row import Row
from claret.session.tasks.labels.reading import IGNORED, parse_list
from claret.session.training.metrics.per_sample import Metric
from claret.session.training.metrics.whole_set import F1, Precision, Recall

OUTSIDE = "O"

_PREFIXED = re.compile("([BIESLU])-(.+)", re.IGNORECASE)


class Span(NamedTuple):
    """An entity, over the words from `start` up to `stop`."""

    kind: str
    start: int
    stop: int


class Scheme:
    """Reads a model's tags as IOB, BIOES or BILOU. Neighbours with the same plain tag make one span.

    Attributes:
        kinds: The kinds of entities.
        marks_entities: False for tags such as parts of speech, which are about single words.
    """

    def __init__(self, tags: Sequence[str]) -> None:
        are_bare = set(tags) <= set("BIOES") and "B" in tags
        self._parts = [(tag, "_") if are_bare and tag != OUTSIDE else _split(tag) for tag in tags]
        self.kinds = sorted({kind for _, kind in self._parts if kind})
        self.marks_entities = OUTSIDE in tags or any(map(_PREFIXED.fullmatch, tags))

    def find_spans(self, tags: Sequence[int]) -> Iterator[Span]:
        """As seqeval does by default, an inner tag may begin an entity too."""
        start = 0
        for at, tag in enumerate(tags, 1):
            if at == len(tags) or not self.continues(tag, tags[at]):
                if kind := self._parts[tag][1]:
                    yield Span(kind, start, at)
                start = at

    def continues(self, earlier: int, tag: int) -> bool:
        """Whether two neighbouring words belong to one entity."""
        (before, kind), (prefix, other) = self._parts[earlier], self._parts[tag]
        return bool(kind) and kind == other and before in "BI" and prefix in "IEL"


@dataclass
class EntityScore(Metric):
    """Precision, recall or F1 over all entities. One counts as found if its kind and both its ends are right."""

    scheme: Scheme
    name: Literal["precision", "recall", "f1"] = "f1"

    def measure(self, output: Array, labels: Array) -> tuple[float, int]:
        return 0.0, 0

    def keep(self, output: Array, labels: Array, earlier: list[tuple[Array, Array]]) -> tuple[Array, Array]:
        """The counts that `F1` keeps, with the kinds for classes."""
        scheme = self.scheme
        counts = np.zeros((3, len(scheme.kinds)), int)
        for answers, truth in zip(output.argmax(-1), labels, strict=True):
            found, wanted = (set(scheme.find_spans(x[truth != IGNORED].tolist())) for x in (answers, truth))
            for row, spans in zip(counts, (found & wanted, found, wanted), strict=True):
                for span in spans:
                    row[scheme.kinds.index(span.kind)] += 1
        return counts[None], np.array([False])

    def compute(self, first: Array, second: Array) -> float:
        scores = {"precision": Precision("micro"), "recall": Recall("micro"), "f1": F1("micro")}
        return scores[self.name].compute(first, second)

    def by_class(self, first: Array, second: Array) -> dict[str, Array]:
        return F1().by_class(first, second)


def order_tags(tags: Sequence[str]) -> list[str]:
    """O comes first, and then the tags of each kind."""
    return sorted(tags, key=lambda tag: _split(tag)[::-1])


def find_list(row: Row, column: str) -> list[Any] | None:
    """The list in a field. A CSV file holds it as text, in JSON's, Python's or numpy's spelling."""
    value = row.get(column)
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parse_list(value.strip())
    return list(value) if isinstance(value, list | tuple) else None


def read_items(row: Row, column: str) -> list[Any]:
    """A row's words or tags: a list, or a text with spaces between them."""
    items = find_list(row, column)
    return row.text(column).split() if items is None else items


def read_words(row: Row, column: str) -> list[str]:
    words = read_items(row, column)
    if strays := [word for word in words if not isinstance(word, str | int | float)]:
        raise row.problem(f"has {strays[0]!r:.40} among its {column!r}, which is no word")
    return list(map(str, words))


def _split(tag: str) -> tuple[str, str]:
    """Its prefix, and its kind, which is empty outside any entity."""
    if tag == OUTSIDE:
        return OUTSIDE, ""
    return (found[1].upper(), found[2]) if (found := _PREFIXED.fullmatch(tag)) else ("I", tag)
