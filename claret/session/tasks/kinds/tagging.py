"""Tagging: an encoder gives each word a tag, and so finds entities such as names."""

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from claret.errors import InputError, suggest, warn
from claret.runtime.model.model import Model
from claret.session.data.classes import are_placeholders, class_key, class_names, order_classes
from claret.session.data.row import Row
from claret.session.data.rows import text_fields
from claret.session.data.spool import Spool
from claret.session.tasks.encoders.inputs import Tokens
from claret.session.tasks.kinds.prediction import keep_known_classes
from claret.session.tasks.kinds.task import Answers, Task, Training
from claret.session.tasks.labels.choice import confirm_new_head
from claret.session.tasks.labels.problem_types import SingleLabel
from claret.session.tasks.labels.reading import IGNORED
from claret.session.tasks.labels.tags import EntityScore, Scheme, find_list, order_tags, read_items, read_words
from claret.session.tasks.options import as_list
from claret.session.tasks.pipelines.encoder import Encoder
from claret.session.tasks.pipelines.entities import WORD_COLUMNS, read_sentence, tag_rows
from claret.session.tasks.pipelines.pipeline import CONFIG
from claret.session.tasks.progress import track
from claret.session.tasks.text.examples import Texts
from claret.session.tasks.text.padding import pad_rows
from claret.session.training.fit.batches import CLASSES
from claret.session.training.losses.standard import CrossEntropy, Loss
from claret.session.training.metrics.per_sample import Accuracy, Metric
from claret.session.training.metrics.whole_set import F1

_TAGS = "ner_tags", "tags", "labels", "label", "pos_tags", "upos"
_MOST_NUMBERED = 10_000  # tags without names, so that a stray number makes no huge head
_MOST_LISTED = 12


class Tagging(Task):
    NAME = "tagging"
    NEEDS = "a text encoder, which to answer has a head that tags words"
    GIVES_ARRAYS = False

    pipeline: Encoder

    def is_suitable(self) -> bool:
        if not isinstance(self.pipeline, Encoder):
            return False
        if not self.data.is_labelled:
            return self.pipeline.tags_words
        if self.is_asked or self.options.tags or (self.data.is_evaluated and self.pipeline.tags_words):
            return True
        return has_tagged_words(self.data.rows[0], as_list(self.options.text), as_list(self.options.label))

    def prepare(self, loss: Loss | None) -> Training:
        if loss and type(loss) is not CrossEntropy:
            raise InputError("tags of words train with --loss cross-entropy")
        model, fresh, names = self._choose_head()
        model = model.with_metadata({CLASSES: json.dumps(names), CONFIG: json.dumps(SingleLabel(names).config())})
        data = self._encode(model, self.data.rows, names)
        held_out = self._encode(model, self.data.held_out_rows, names) if self.data.held_out_rows else None
        on_words = replace(loss if isinstance(loss, CrossEntropy) else CrossEntropy(), axis=-1, ignore_index=IGNORED)
        scheme = Scheme(names)
        metrics: list[Metric] = [Accuracy(), EntityScore(scheme) if scheme.marks_entities else F1("macro")]
        if self.data.is_evaluated and scheme.marks_entities:
            metrics += [EntityScore(scheme, "precision"), EntityScore(scheme, "recall")]
        classes = scheme.kinds if scheme.marks_entities else names
        return Training(model, data, held_out, on_words, metrics, fresh, classes=classes)

    def answer(self) -> Answers:
        rows = self.data.rows
        named = as_list(self.options.text) or [name for name in ("text", *WORD_COLUMNS) if rows[0].has(name)][:1]
        column = _only(text_fields(rows[0], named, 1, _TAGS), "--text")
        with contextlib.closing(track(rows, len(rows), "tagging", self.options.progress)) as shown:
            found = list(tag_rows(self.pipeline, shown, column, self.options.batch_size or 32, self.data))
        columns = dict.fromkeys(name for answer in found for name in answer)
        return Answers({}, {name: [answer.get(name) for answer in found] for name in columns})

    @functools.cached_property
    def _columns(self) -> tuple[str, str]:
        """Those of the words and of the tags."""
        row = self.data.rows[0]
        words, tags = _find_columns(row, as_list(self.options.text), as_list(self.options.label))
        if not (words and tags):
            raise row.problem(
                f"needs 'tokens' and 'ner_tags', with a tag for each word; name other columns with --text and "
                f"--label; {suggest('', row.names)}"
            )
        return _only(words, "--text"), _only(tags, "--label")

    @functools.cached_property
    def _declared(self) -> list[str]:
        """The names that the user or the file gives the tags' numbers."""
        given = [x.strip() for text in as_list(self.options.tags) for x in text.split(",")]
        if not all(given) or len(set(map(class_key, given))) < len(given):
            raise InputError(f"--tags takes distinct names with commas between them, not {self.options.tags!r}")
        return given or list(self.data.rows[0].class_names(self._columns[1]))

    @functools.cached_property
    def _known(self) -> list[str]:
        """The model's tags. One that has only numbered them takes the declared names."""
        names = self.pipeline.tag_names() if self.pipeline.tags_words else []
        return self._declared if are_placeholders(names) and len(names) == len(self._declared) else names

    @functools.cached_property
    def _numbered(self) -> list[str]:
        """What numbers stand for. The model's order need not be the data's, so the user hears of it."""
        if self._declared:
            return self._declared
        if self._known and not self.options.replace_head:
            if not are_placeholders(self._known):
                warn(f"the tags are numbers, and are read in the model's order, {self._known}; --tags gives another")
            return self._known
        warn("the tags are numbers without names, so they mark no entities; name them as in --tags O,B-PER,I-PER")
        return [f"LABEL_{at}" for at in range(_MOST_NUMBERED)]

    def _choose_head(self) -> tuple[Model, list[str], list[str]]:
        """The model, its new weights, and the names of its outputs."""
        encoder = self.pipeline
        known = self._known
        if self.data.is_evaluated:
            if not known:
                raise InputError("the model has no head that tags words; train it on such rows first")
            return encoder.model, [], known
        rows = self.data.rows + self.data.held_out_rows
        used = class_names(dict.fromkeys(tag for row in rows for tag in self._read_tags(row) if tag))
        if known and set(map(class_key, used)) <= set(map(class_key, known)):
            return encoder.model, [], known
        names = order_classes(self._order(used), known) if known else self._order(used)
        if len(names) < 2:
            raise InputError(f"the data has only the tags {names}, but a model needs two to choose from")
        if encoder.has_head:
            new = [name for name in used if class_key(name) not in set(map(class_key, known))][:_MOST_LISTED]
            problem = f"has the tags {new}, which the model lacks" if known else "tags words, but the model whole texts"
            confirm_new_head(self.data, f"the data {problem}", can_keep=False)
        model, fresh = encoder.graph.with_token_head(encoder.model, len(names), self.options.seed or 0)
        if known and names[: len(known)] == known:
            model = keep_known_classes(encoder.model, model, fresh)
        return model, fresh, names

    def _order(self, used: list[str]) -> list[str]:
        """A number in the data is that of its output, where it can be."""
        if self._declared and set(map(class_key, used)) <= set(map(class_key, self._declared)):
            return self._declared
        numbers = [int(found[1]) for name in used if (found := re.fullmatch(r"LABEL_(\d{1,4})", name))]
        if used and len(numbers) == len(used):
            return [f"LABEL_{at}" for at in range(max(numbers) + 1)]
        return order_tags(used)

    def _read_tags(self, row: Row) -> list[str | None]:
        """None for a word that does not count."""
        column = self._columns[1]
        return [self._name_tag(tag, row) for tag in read_items(row, column)]

    def _name_tag(self, tag: Any, row: Row) -> str | None:
        column = self._columns[1]
        if tag is None and row.class_names(column):
            return None
        if not isinstance(tag, str | int | float) or isinstance(tag, bool) or not (text := str(tag).strip()):
            raise row.problem(f"has {tag!r:.40} among its {column!r}, which is no tag")
        if not (found := re.fullmatch(r"(-?\d{1,9})(\.0+)?", text)) or row.class_names(column):
            return text
        if (number := int(found[1])) == IGNORED:
            return None
        if not 0 <= number < len(self._numbered):
            raise row.problem(f"has the tag {number}, but the tags count from 0 to {len(self._numbered) - 1}")
        return self._numbered[number]

    def _encode(self, model: Model, rows: Sequence[Row], names: list[str]) -> Texts:
        """A long row gives several samples, which stay together when a share is held out."""
        encoder = self.pipeline
        limit = min(encoder.max_length, self.options.max_length or encoder.max_length)
        scheme = Scheme(names)
        places = {class_key(name): at for at, name in enumerate(names)} | {name: at for at, name in enumerate(names)}
        samples = Spool[tuple[Tokens, list[int]]]()
        groups = []
        lengths = []
        for number, row in enumerate(track(rows, len(rows), "tokenizing", self.options.progress)):
            words = read_words(row, self._columns[0])
            tags = _number_tags(row, self._read_tags(row), places, names)
            if len(words) != len(tags):
                raise row.problem(f"has {len(words)} words, but {len(tags)} tags")
            sentence = read_sentence(encoder, row, self._columns[0], words)
            tags = [tags[word.number] for word in sentence.words]
            joined = {
                at for at in range(1, len(tags)) if min(two := tags[at - 1 : at + 1]) >= 0 and scheme.continues(*two)
            }
            for window in sentence.cut(limit, joined):
                labels = np.full(len(window.tokens.ids), IGNORED)
                labels[window.places] = [tags[at] for at in window.words]
                if (labels != IGNORED).any():
                    samples.append((window.tokens, labels.tolist()))
                    groups.append(number)
                    lengths.append(len(labels))
        if not samples:
            raise rows[0].problem("has no word with a tag, and nor has any row after it")
        return Texts(
            lambda at: encoder.inputs.batch(model, [samples[x][0] for x in at]),
            np.arange(len(samples)),
            token_counts=np.array(lengths),
            labels_at=lambda at: pad_rows([samples[x][1] for x in at], IGNORED),
            groups=np.array(groups),
        )


def has_tagged_words(row: Row, text: list[str], label: list[str]) -> bool:
    """A list of labels beside a whole text is for several labels, unless its name says otherwise."""
    words, tags = _find_columns(row, text, label)
    if len(words) != 1 or len(tags) != 1:
        return False
    are_lists = find_list(row, words[0]) is not None and find_list(row, tags[0]) is not None
    return are_lists or class_key(tags[0]) in ("ner_tags", "pos_tags")


def _find_columns(row: Row, text: list[str], label: list[str]) -> tuple[list[str], list[str]]:
    tags = label or list(filter(row.has, _TAGS))[:1]
    return text or list(filter(row.has, (*WORD_COLUMNS, "text")))[:1], tags


def _only(columns: list[str], option: str) -> str:
    if len(columns) > 1:
        raise InputError(f"tagging words takes one column as {option}, not {columns}")
    return columns[0]


def _number_tags(row: Row, tags: Iterable[str | None], places: Mapping[str, int], names: list[str]) -> list[int]:
    numbers = []
    for tag in tags:
        number = IGNORED if tag is None else places[tag] if tag in places else places.get(class_key(tag))
        if number is None:
            raise row.problem(f"has the unknown tag {tag!r}; {suggest(str(tag), names)}")
        numbers.append(number)
    return numbers
