"""TextEncoder: embeds, classifies, scores or tags texts, and learns to."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from claret.errors import InputError
from claret.geometry import Array
from claret.session.core.options import check_whole
from claret.session.data.row import Row
from claret.session.data.rows import Data, read_rows
from claret.session.tasks.evaluation import evaluate_text_model
from claret.session.tasks.job import Job
from claret.session.tasks.job_data import JobData
from claret.session.tasks.kinds.embedding import USUAL_LABELS
from claret.session.tasks.kinds.tagging import has_tagged_words
from claret.session.tasks.labels.problem_types import Classification, ProblemType
from claret.session.tasks.options import as_list
from claret.session.tasks.pipelines.encoder import Encoder
from claret.session.tasks.pipelines.entities import tag_rows
from claret.session.tasks.report import Report
from claret.session.training.fit.history import History
from claret.session.training.losses.standard import Contrastive, Loss

Text = str | tuple[str, str]


class TextEncoder(Encoder):
    """A BERT-like model that embeds texts or, with a head, classifies or scores them, or tags their words.

    It takes the arguments of `LanguageModel`, and follows the settings that transformers and sentence-transformers
    have written into its folder.

    Example:
        >>> encoder = claret.text.TextEncoder("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")  # doctest: +SKIP
        >>> encoder.embed(["A first text.", "Another."]).shape  # doctest: +SKIP
        (2, 384)
    """

    @property
    def classes(self) -> list[str]:
        """The classes' names, in the order of the logits. Empty for a model that embeds, or that gives numbers."""
        if self.tags_words:
            return self.tag_names()
        problem = self.head().stated
        return list(problem.names) if isinstance(problem, Classification) else []

    def embed(
        self, texts: Sequence[str], batch_size: int = 32, *, prompt_name: str | None = None, prompt: str | None = None
    ) -> Array:
        """A row of length 1 for each text.

        Args:
            prompt_name: The folder's prompt to put before each text, such as "query". By default its default one.
            prompt: A text to put there instead.
        """
        self.check_embeds()
        if prompt is not None and prompt_name is not None:
            raise InputError("pass prompt or prompt_name, not both")
        prompt = self.settings.prompt(prompt_name) if prompt is None else prompt
        return self._outputs(_rows_of(texts), (), batch_size, prompt)

    def classify(self, texts: Sequence[Text], batch_size: int = 32) -> list[Any]:
        """The likeliest class of each text, or pair of texts. With several labels, a list of those above one half."""
        problem = self._problem_type()
        if not isinstance(problem, Classification):
            raise InputError(f"{self.folder.file} gives numbers rather than classes; call `score`")
        return problem.classify(self._outputs(_rows_of(texts), (), batch_size))

    def score(self, texts: Sequence[Text], batch_size: int = 32) -> Array:
        """For each text or pair: a reranker's score, the predicted numbers, or the probability of each class."""
        return self._problem_type().scores(self._outputs(_rows_of(texts), (), batch_size))

    def entities(self, texts: Sequence[str], batch_size: int = 32) -> list[list[dict[str, Any]]]:
        """The entities in each text, with `entity_group`, `score`, `word`, `start` and `end`.

        They are those of transformers' pipeline with `aggregation_strategy="first"`. A text may have any length.
        """
        if strays := [text for text in texts if not isinstance(text, str)]:
            raise InputError(
                f"each text must be a string, but one is {strays[0]!r:.60}; for lists of words, call `tag`"
            )
        return [answer["entities"] for answer in self._tag_rows(_rows_of(texts), batch_size)]

    def tag(self, sentences: Sequence[Sequence[str]], batch_size: int = 32) -> list[list[str]]:
        """The tag of each word, for sentences that are lists of words."""
        if strays := [words for words in sentences if not isinstance(words, list | tuple | np.ndarray)]:
            raise InputError(f"each sentence must be a list of words, but one is {strays[0]!r:.60}")
        rows = read_rows([{"text": list(words)} for words in sentences])
        return [answer["tags"] for answer in self._tag_rows(rows, batch_size)]

    def fit(
        self,
        data: Data,
        text: Sequence[str] | str = (),
        label: Sequence[str] | str | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        validation: Data | None = None,
        max_length: int | None = None,
        *,
        loss: Loss | None = None,
        prompt_name: Sequence[str] | str | None = None,
        **options: Any,
    ) -> History:
        """With `label`, learn to predict it; a head is added or replaced as needed. Otherwise, to embed pairs alike.

        Rows with `tokens` and `ner_tags` teach it to tag words. By default all weights train for 3 epochs, on batches
        of 16, with AdamW at a rate that falls from 5e-5.

        Args:
            data: A JSONL or CSV file, or a list of dicts.
            text: The field with the texts, or the two with pairs. By default "text", or all the other fields.
            label: The field with a class, a list of labels or a number. Or several fields, with a number in each.
            loss: By default it follows from the labels. Where they could mean two things, it says which.
            prompt_name: For an embedder: the prompt for both texts of a pair, or one for each.
            **options: As in `LanguageModel.fit`.
        """
        reading = options | {"validation_data": None, "text": text, "label": label}
        rows = JobData(data, self._model, self._options_for_fit(reading)).rows
        is_chosen = label or loss or options.get("task") or has_tagged_words(rows[0], as_list(text), [])
        if not is_chosen:
            if column := next(filter(rows[0].has, USUAL_LABELS), None):
                raise InputError(
                    f"the rows have a {column!r}; pass label={column!r} to learn it, or loss=losses.Contrastive() if "
                    "the two texts of every row belong together"
                )
            loss = Contrastive()
        named = {
            "text": text, "label": label, "epochs": epochs, "batch_size": batch_size, "lr": lr, "loss": loss,
            "validation_data": validation, "max_length": max_length, "prompt_name": prompt_name,
        }  # fmt: skip
        with self._lock:
            source = data if isinstance(data, str | os.PathLike) and os.path.isdir(data) else rows  # with its splits
            return Job(self, source, self._options_for_fit(options | named), confirm=lambda _: True).run()

    def evaluate(self, data: Data, **options: Any) -> Report:
        """The loss and the task's figures on labelled rows, or on pairs. It takes the options of `claret.evaluate`."""
        with self._lock:
            return evaluate_text_model(self, data, self._options, options)

    def _tag_rows(self, rows: Sequence[Row], batch_size: int) -> list[dict[str, Any]]:
        with self._lock:
            return list(tag_rows(self, rows, "text", check_whole("batch_size", batch_size, 1)))

    def _problem_type(self) -> ProblemType:
        if self.tags_words:
            raise InputError(f"{self.folder.file} tags words; call `entities` or `tag`")
        if not (problem := self.head().stated):
            raise InputError(f"{self.folder.file} has no classes yet; `fit` it on labelled texts")
        return problem


def _rows_of(texts: Sequence[Text]) -> Sequence[Row]:
    if isinstance(texts, str):
        raise InputError("pass a list of texts, not one string")
    items = [[x] if isinstance(x, str) else x for x in texts]
    for at, item in enumerate(items, 1):
        if not isinstance(item, list | tuple | np.ndarray) or len(item) not in (1, 2):
            raise InputError(f"row {at} must be a text or a pair of texts, but is {item!r:.60}")
    return read_rows([dict(zip(("text", "pair"), item, strict=False)) for item in items])
