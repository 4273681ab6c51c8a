"""TextEncoder: embeds or classifies texts, and learns to."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from claret.errors import InputError, ModelError
from claret.geometry import Array
from claret.runtime.model.files import FilePath
from claret.runtime.model.model import Model, load
from claret.session.building import functions
from claret.session.building.graph import Tensor
from claret.session.building.heads import with_classes
from claret.session.building.layers import Dense
from claret.session.building.transfer import attach
from claret.session.core.options import check_whole
from claret.session.datasets import loading
from claret.session.text.base import Task, TextModel
from claret.session.text.examples import Texts, mask_of, padded, report_long_rows
from claret.session.text.folder import Folder
from claret.session.text.rows import Data, Row, read_rows, text_fields
from claret.session.training.data import CLASSES, COLUMNS
from claret.session.training.history import History
from claret.session.training.losses import Contrastive, CrossEntropy
from claret.session.training.metrics import Accuracy

_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_OUTPUTS = "claret.encoder_outputs"  # in the metadata: those that it had before a pooling was attached
_LONGEST_TEXT = 512  # tokens, where the folder gives no smaller limit
_BATCH_SIZE = 16

Text = str | tuple[str, str]


class TextEncoder(TextModel):
    """A BERT-like model that embeds texts or, with a head, classifies them.

    It takes the arguments of `LanguageModel`. An embedding is the mean over a text's tokens, or its first token where
    the folder's pooling settings say so, with a length of 1.

    Example:
        >>> encoder = claret.text.TextEncoder("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")  # doctest: +SKIP
        >>> encoder.embed(["A first text.", "Another."]).shape  # doctest: +SKIP
        (2, 384)
    """

    def __init__(self, folder: FilePath, adapter: FilePath | None = None, **options: Any) -> None:
        place = Folder(folder)
        model = load(place.file)
        names = [spec.name for spec in model.inputs]
        if not set(_INPUTS[:2]) <= set(names) <= set(_INPUTS):
            raise ModelError(f"a text encoder takes input_ids and attention_mask, but {place.file} takes {names}")
        if model.outputs[0].name == "logits" and len(model.outputs[0].shape or ()) == 3:
            raise ModelError(f"{place.file} scores each token; export the model for feature extraction instead")
        super().__init__(place, model, adapter, options)
        limits = (
            place.json("sentence_bert_config.json").get("max_seq_length"),
            self.tokenizer.settings.get("model_max_length"),
        )
        self.max_length = int(min(filter(None, (*limits, place.setting("max_position_embeddings") or _LONGEST_TEXT))))

    @property
    def classes(self) -> list[str]:
        """Their names, in the order of the logits. Empty for a model that embeds."""
        if (output := self._model.outputs[0]).name != "logits":
            return []
        named, count = self.folder.setting("id2label") or {}, (output.shape or [0])[-1]
        numbers = map(str, range(count if isinstance(count, int) else len(named)))
        return loading.stored(self._model, CLASSES) or [named.get(number, number) for number in numbers]

    def embed(self, texts: Sequence[str], batch_size: int = 32) -> Array:
        """A row of length 1 for each text."""
        if self.classes:
            raise InputError(f"{self.folder.file} is a classifier, which gives no embeddings")
        return self.outputs_for(_rows_of(texts), batch_size)

    def classify(self, texts: Sequence[Text], batch_size: int = 32) -> list[str]:
        """The likeliest class of each text, or pair of texts."""
        if not (classes := self.classes):
            raise InputError(f"{self.folder.file} has no classes yet; `fit` it on labelled texts")
        return [classes[at] for at in self.outputs_for(_rows_of(texts), batch_size).argmax(1)]

    def outputs_for(self, rows: list[Row], batch_size: int = 32, fields: Sequence[str] = ()) -> Array:
        """The logits, or else the embeddings, of rows of text. By default all their fields are text."""
        if not self._sessions:
            self._open((self.model if self.classes else self._pooled(self.model), None))
        encoded, size = (
            self._encoded(rows, fields or list(rows[0].fields), self.max_length),
            check_whole("batch_size", batch_size, 1),
        )
        order = np.argsort([len(ids) for ids, _ in encoded], kind="stable")
        runs = (
            self._sessions[0].run(self._inputs([encoded[x] for x in order[at : at + size]]))
            for at in range(0, len(order), size)
        )
        return np.concatenate([next(iter(outputs.values())) for outputs in runs])[np.argsort(order)]

    def fit(
        self,
        data: Data,
        text: Sequence[str] | str = (),
        label: str | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        validation: Data | None = None,
        max_length: int | None = None,
        **options: Any,
    ) -> History:
        """With `label`, learn to classify; a head is added or replaced as needed. Otherwise learn to embed pairs alike.

        By default all weights train for 3 epochs, on batches of 16, with AdamW at a rate that falls from 5e-5.

        Args:
            data: A JSONL or CSV file, or a list of dicts.
            text: The field with the texts, or the two with pairs. By default "text", or all the other fields.
            label: The field with the classes.
            **options: As in `LanguageModel.fit`.
        """
        rows = read_rows(data), None if validation is None else read_rows(validation)
        task = self.task(*rows, max_length, [text] if isinstance(text, str) else text, label, options.get("seed", 0))
        return self._fit(task, epochs, batch_size, lr, options)

    def task(
        self, rows: list[Row], held_out: list[Row] | None, max_length: int | None, text: Sequence[str],
        label: str | None, seed: int, keeps_head: bool = False,
    ) -> Task:  # fmt: skip
        """What `fit` gives its TrainSession."""
        limit = min(self.max_length, check_whole("max_length", max_length or self.max_length, 3))
        fields = text_fields(rows[0], text, 1 if label else 2, [label] if label else [])
        if len(fields) not in ((1, 2) if label else (2,)):
            raise InputError(
                f"{'a classifier takes one or' if label else 'contrastive training takes'} two texts, not {fields}"
            )
        if not label:
            if self.classes:
                raise InputError(f"{self.folder.file} is a classifier, which gives no embeddings")
            pairs = [self._pairs(part, fields, limit) if part else None for part in (rows, held_out)]
            assert pairs[0]
            return Task(self._pooled(self.model), Contrastive(), pairs[0], pairs[1], _BATCH_SIZE, prefers_lora=False)
        data, known = self._labelled(rows, fields, label, limit), self.classes
        names = data.class_names()
        if known and set(names) <= set(map(str, range(len(known)))) and not set(names) <= set(known):
            data.labels = np.array([known[int(row.text(label))] for row in rows])  # given by their numbers
        classes = known if keeps_head else data.classes_given(known)
        if len(classes) < 2:
            raise InputError(f"the data has only the class {classes[0]!r}, but a classifier needs two")
        model, fresh = (self.model, []) if classes == known else self._with_head(len(classes), seed)
        model = model.with_metadata({CLASSES: json.dumps(classes), COLUMNS: json.dumps(fields)})
        rest = self._labelled(held_out, fields, label, limit).numbered(classes) if held_out else None
        return Task(model, CrossEntropy(), data.numbered(classes), rest, _BATCH_SIZE, False, [Accuracy()], fresh)

    def _write(self, folder: FilePath, model: Model) -> None:
        if classes := self.classes:
            labels = {"id2label": dict(enumerate(classes)), "label2id": {name: at for at, name in enumerate(classes)}}
            self.folder.write(folder, {self.folder.file: model}, {"config.json": labels})
        else:
            self.folder.write(folder, {self.folder.file: _unpooled(model)})

    def _pool(self, states: Tensor, mask: Tensor) -> Tensor:
        if states.ndim == 2:
            return states
        if self.folder.json("1_Pooling/config.json").get("pooling_mode_cls_token"):
            return states[:, 0]
        weights = mask.astype(states.dtype)[:, :, None]
        return functions.sum(states * weights, 1) / functions.sum(weights, 1)

    def _attached(self, model: Model, name: str, head: Any, seed: int = 0) -> Model:
        model = _unpooled(model)
        outputs = [spec.name for spec in model.outputs]
        states = "sentence_embedding" if "sentence_embedding" in outputs else outputs[0]
        result = attach(model, lambda *given: {name: head(self._pool(*given))}, [states, "attention_mask"], seed)
        return result.with_metadata({_OUTPUTS: json.dumps(outputs[: outputs.index(states) + 1])})

    def _pooled(self, model: Model) -> Model:
        return self._attached(
            model, "embedding", lambda x: x / functions.sqrt(functions.sum(x * x, 1, keepdims=True) + 1e-24)
        )

    def _with_head(self, count: int, seed: int) -> tuple[Model, list[str]]:
        if self.classes:
            return with_classes(self.model, len(self.classes), count, seed)
        model = self._attached(self.model, "logits", Dense(count, name="classifier"), seed)
        return model, [name for name in model.weights if name.startswith("head.classifier.")]

    def _encoded(self, rows: list[Row], fields: Sequence[str], limit: int) -> list[tuple[list[int], list[int]]]:
        """The tokens of each row, and their types."""
        self.tokenizer.library.enable_truncation(limit)
        found = [self.tokenizer.encode(*map(row.text, fields)) for row in rows]  # type: ignore[arg-type]
        report_long_rows(
            [row.place for row, x in zip(rows, found, strict=True) if x.overflowing], len(rows), limit, "were cut there"
        )
        return [(x.ids, x.type_ids) for x in found]

    def _inputs(self, encoded: Sequence[tuple[list[int], list[int]]]) -> dict[str, Array]:
        ids, types = zip(*encoded, strict=True)
        mask = mask_of(ids)
        known = padded(ids, self.tokenizer.id_of("pad_token") or 0), mask, padded(types, 0), mask.cumsum(1) - 1
        return {spec.name: known[_INPUTS.index(spec.name)] for spec in self._model.inputs}

    def _labelled(self, rows: list[Row], fields: Sequence[str], label: str, limit: int) -> Texts:
        encoded, labels = self._encoded(rows, fields, limit), np.array([row.text(label).strip() for row in rows])
        counts = np.array([len(ids) for ids, _ in encoded])
        return Texts(
            lambda at: self._inputs([encoded[x] for x in at]), np.arange(len(rows)), labels, token_counts=counts
        )

    def _pairs(self, rows: list[Row], fields: Sequence[str], limit: int) -> Texts:
        sides = [self._encoded(rows, [field], limit) for field in fields]
        counts = np.array([len(first) + len(second) for (first, _), (second, _) in zip(*sides, strict=True)])
        return Texts(
            lambda at: self._inputs([side[x] for side in sides for x in at]), np.arange(len(rows)), token_counts=counts
        )


def _unpooled(model: Model) -> Model:
    return (
        model.cut(json.loads(model.metadata[_OUTPUTS]))
        if model.outputs[0].name == "embedding" and _OUTPUTS in model.metadata
        else model
    )


def _rows_of(texts: Sequence[Text]) -> list[Row]:
    if isinstance(texts, str):
        raise InputError("pass a list of texts, not one string")
    return read_rows(
        [{"text": x} if isinstance(x, str) else dict(zip(("text", "pair"), x, strict=False)) for x in texts]
    )
