"""TextEncoder: embeds, classifies or scores texts, and learns to."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from claret.errors import InputError
from claret.geometry import Array
from claret.runtime.model.files import FilePath
from claret.runtime.model.model import Model, load
from claret.session.core.options import check_whole
from claret.session.data import loading
from claret.session.data.rows import Data, Row, read_rows, text_fields
from claret.session.tasks.encoder_tasks import Classification, Embedding, Prediction, stated_task
from claret.session.tasks.encoders.graph import SCALE, EncoderGraph, has_modules, with_scale, with_scale_folded
from claret.session.tasks.encoders.inputs import EncoderInputs, Tokens, check_inputs
from claret.session.tasks.encoders.settings import MODEL_FILE, EncoderSettings
from claret.session.tasks.labels import Labels
from claret.session.tasks.task_choice import choose_task
from claret.session.tasks.text.examples import Texts
from claret.session.tasks.text.folder import Folder
from claret.session.tasks.text_model import Task, TextModel
from claret.session.training.fit.batches import CLASSES, COLUMNS
from claret.session.training.fit.history import History
from claret.session.training.losses.standard import Contrastive, Loss

_USUAL_LABELS = "label", "labels", "score"
_CONFIG = "claret.config"  # in the metadata: the entries that training has changed in config.json, until it is saved
_BATCH_SIZE = 16

Text = str | tuple[str, str]


class TextEncoder(TextModel):
    """A BERT-like model that embeds texts or, with a head, classifies or scores them.

    It takes the arguments of `LanguageModel`, and follows the settings that transformers and sentence-transformers
    have written into its folder.

    Example:
        >>> encoder = claret.text.TextEncoder("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")  # doctest: +SKIP
        >>> encoder.embed(["A first text.", "Another."]).shape  # doctest: +SKIP
        (2, 384)
    """

    _head_metadata = CLASSES, COLUMNS, _CONFIG, SCALE

    def __init__(self, folder: FilePath, adapter: FilePath | None = None, **options: Any) -> None:
        place = Folder(folder)
        model = load(place.file)
        check_inputs(model, place.file)
        self._settings = EncoderSettings(place)
        self._graph = EncoderGraph(place, self._settings, model)
        if any(module.weights for module in self._graph.modules):  # an adapter may hold those weights too
            model = self._graph.with_modules(model)
        super().__init__(place, model, adapter, options)
        self._inputs = EncoderInputs(self.tokenizer, self._settings, model)
        self.max_length = self._settings.max_length(self.tokenizer.settings.get("model_max_length"))

    @property
    def has_head(self) -> bool:
        """Whether it classifies or scores texts, rather than embeds them."""
        return isinstance(self._current_task(), Prediction)

    @property
    def classes(self) -> list[str]:
        """Their names, in the order of the logits. Empty for a model that embeds, or that gives numbers."""
        task = self._current_task()
        return list(task.names) if isinstance(task, Classification) else []

    def embed(
        self, texts: Sequence[str], batch_size: int = 32, *, prompt_name: str | None = None, prompt: str | None = None
    ) -> Array:
        """A row of length 1 for each text.

        Args:
            prompt_name: The folder's prompt to put before each text, such as "query". By default its default one.
            prompt: A text to put there instead.
        """
        self._check_embeds()
        if prompt is not None and prompt_name is not None:
            raise InputError("pass prompt or prompt_name, not both")
        prompt = self._settings.prompt(prompt_name) if prompt is None else prompt
        return self._outputs(_rows_of(texts), (), batch_size, prompt)

    def classify(self, texts: Sequence[Text], batch_size: int = 32) -> list[Any]:
        """The likeliest class of each text, or pair of texts. With several labels, a list of those above one half."""
        task = self._prediction()
        if not isinstance(task, Classification):
            raise InputError(f"{self.folder.file} gives numbers rather than classes; call `score`")
        return task.classify(self._outputs(_rows_of(texts), (), batch_size))

    def score(self, texts: Sequence[Text], batch_size: int = 32) -> Array:
        """For each text or pair: a reranker's score, the predicted numbers, or the probability of each class."""
        return self._prediction().scores(self._outputs(_rows_of(texts), (), batch_size))

    def answers(self, rows: list[Row], fields: Sequence[str], batch_size: int) -> tuple[Array, dict[str, Any]]:
        """What `claret run` writes: the logits or embeddings, and the columns of a table."""
        outputs = self._outputs(rows, fields, batch_size)
        return outputs, self._current_task().columns(outputs)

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

        By default all weights train for 3 epochs, on batches of 16, with AdamW at a rate that falls from 5e-5.

        Args:
            data: A JSONL or CSV file, or a list of dicts.
            text: The field with the texts, or the two with pairs. By default "text", or all the other fields.
            label: The field with a class, a list of labels or a number. Or several fields, with a number in each.
            loss: By default it follows from the labels. Where they could mean two things, it says which.
            prompt_name: For an embedder: the prompt for both texts of a pair, or one for each.
            **options: As in `LanguageModel.fit`.
        """
        rows = read_rows(data)
        held_out = None if validation is None else read_rows(validation)
        seed = options.get("seed", 0)
        task = self.task(rows, held_out, max_length, _listed(text), label, seed, loss=loss, prompt_name=prompt_name)
        return self._fit(task, epochs, batch_size, lr, options)

    def task(
        self, rows: list[Row], held_out: list[Row] | None, max_length: int | None, text: Sequence[str],
        label: Sequence[str] | str | None, seed: int, keeps_head: bool = False, loss: Loss | None = None,
        prompt_name: Sequence[str] | str | None = None,
    ) -> Task:  # fmt: skip
        """What `fit` gives its TrainSession."""
        limit = min(self.max_length, check_whole("max_length", max_length or self.max_length, 3))
        if not label:
            return self._pair_task(rows, held_out, limit, text, loss, _listed(prompt_name))
        if prompt_name or isinstance(loss, Contrastive):
            raise InputError("prompt_name and a contrastive loss are for pairs of texts without labels")
        columns = _label_columns(rows[0], label)
        fields = text_fields(rows[0], text, 1, columns)
        if len(fields) > 2:
            raise InputError(f"a classifier takes one or two texts, not {fields}")
        task = choose_task(Labels(rows, columns), self._current_task(), loss, keeps_head)
        every_row = rows + (held_out or [])  # read together, so that a number means the same class in both
        targets = task.targets(Labels(every_row, columns))
        model, fresh = self._model_for(task, targets[: len(rows)], seed)
        classes = list(task.names) if isinstance(task, Classification) else []
        recorded = {CLASSES: classes, COLUMNS: fields, _CONFIG: task.config()}
        model = model.with_metadata({key: json.dumps(value) for key, value in recorded.items()})
        whole = self._examples(model, [self._inputs.encode(every_row, fields, limit, self._default_prompt(task))])
        whole = replace(whole, labels=targets, classes=classes)
        data = replace(whole, rows=whole.rows[: len(rows)])
        rest = replace(whole, rows=whole.rows[len(rows) :]) if held_out else None
        return Task(model, loss or task.loss(), data, rest, _BATCH_SIZE, False, task.metrics(), fresh)

    def _pair_task(
        self, rows: list[Row], held_out: list[Row] | None, limit: int, text: Sequence[str], loss: Loss | None,
        prompt_names: list[str],
    ) -> Task:  # fmt: skip
        self._check_embeds()
        if loss is None and (column := next(filter(rows[0].has, _USUAL_LABELS), None)):
            raise InputError(
                f"the rows have a {column!r}; pass label={column!r} to learn it, or loss=losses.Contrastive() if the "
                "two texts of every row belong together"
            )
        if loss and loss.needs_labels:
            raise InputError(f"{type(loss).__name__} needs labels; name their column")
        if len(fields := text_fields(rows[0], text, 2)) != 2 or len(prompt_names) > 2:
            raise InputError(f"contrastive training takes two texts, each with one prompt at most, not {fields}")
        prompts = [self._settings.prompt(name) for name in prompt_names] or [self._settings.prompt(None)]
        model = self._graph.with_modules(self.model)

        def pairs(part: list[Row]) -> Texts:
            sides = zip(fields, (prompts[0], prompts[-1]), strict=True)
            return self._examples(model, [self._inputs.encode(part, [name], limit, x) for name, x in sides])

        rest = pairs(held_out) if held_out else None
        return Task(model, loss or Embedding().loss(), pairs(rows), rest, _BATCH_SIZE, prefers_lora=False)

    def _model_for(self, task: Prediction, targets: Array, seed: int) -> tuple[Model, list[str]]:
        """With the names of a new head's weights. One that only adds classes keeps the weights of the others."""
        current, before = self._current_task(), self.model
        if not task.is_new:
            return before, []
        model, fresh = self._graph.with_head(before, len(task.names), seed)
        is_same_kind = isinstance(current, Classification) and type(current) is type(task)
        if is_same_kind and list(task.names[: len(self.classes)]) == self.classes:
            model = load(model, {x: _overlay(before.values(x), model.values(x)) for x in fresh if x in before.weights})
        return task.finish_head(model, targets), fresh

    def _with_head_for(self, model: Model, count: int, metadata: Mapping[str, str]) -> Model:
        if self._graph.score_count(model) != count or has_modules(model):
            numbered = stated_task({}, count, self.folder.root).config()  # the old head's names no longer hold
            model = self._graph.with_head(model, count, 0)[0]
            model = model.with_metadata({CLASSES: "[]", _CONFIG: json.dumps(numbered)})
        return with_scale(model, json.loads(metadata.get(SCALE, "null")))

    def _for_adapter(self, model: Model) -> Model:
        return with_scale_folded(model)

    def _examples(self, model: Model, sides: Sequence[Sequence[Tokens]]) -> Texts:
        """A batch holds its rows' tokens from each side in turn."""
        counts = np.sum([[len(tokens.ids) for tokens in side] for side in sides], 0)
        return Texts(
            lambda at: self._inputs.batch(model, [side[x] for side in sides for x in at]),
            np.arange(len(counts)),
            token_counts=counts,
        )

    def _current_task(self) -> Embedding | Prediction:
        """The model's metadata counts before config.json, which knows nothing of training."""
        if not (count := self._graph.score_count(self._model)):
            return Embedding()
        config = self._settings.config | json.loads(self._model.metadata.get(_CONFIG, "{}"))
        if classes := loading.stored(self._model, CLASSES):
            config |= {"id2label": {str(at): name for at, name in enumerate(classes)}}
            if _CONFIG not in self._model.metadata:  # any other training of classes gives each text one
                config |= {"problem_type": None}
        return stated_task(config, count, self.folder.root / "config.json")

    def _prediction(self) -> Prediction:
        if not isinstance(task := self._current_task(), Prediction):
            raise InputError(f"{self.folder.file} has no classes yet; `fit` it on labelled texts")
        return task

    def _check_embeds(self) -> None:
        if self.has_head:
            raise InputError(f"{self.folder.file} is a classifier or a reranker, which gives no embeddings")

    def _default_prompt(self, task: Embedding | Prediction) -> str:
        """An embedder's prompts do not pass to a classifier made from it, whose other runtimes would not add them."""
        return self._settings.prompt(None) if isinstance(task, Embedding) or self._settings.is_cross_encoder else ""

    def _outputs(self, rows: list[Row], fields: Sequence[str], batch_size: int, prompt: str | None = None) -> Array:
        """The logits, or else the embeddings. Without `fields`, all those of a row are text."""
        size = check_whole("batch_size", batch_size, 1)
        size = 1 if self._inputs.mixes_rows else size
        with self._lock:
            if not self._sessions:
                self._open((self._graph.with_modules(self.model), None))
            session = self._sessions[0]
            prompt = self._default_prompt(self._current_task()) if prompt is None else prompt
            encoded = self._inputs.encode(rows, fields, self.max_length, prompt)
            order = np.argsort([len(tokens.ids) for tokens in encoded], kind="stable")
            batches = ([encoded[x] for x in order[at : at + size]] for at in range(0, len(order), size))
            runs = [session.run(self._inputs.batch(session._core.model, batch)) for batch in batches]
        return np.concatenate([next(iter(outputs.values())) for outputs in runs])[np.argsort(order)]

    def _write(self, folder: FilePath, model: Model) -> None:
        changes = {}
        if entries := json.loads(model.metadata.get(_CONFIG, "{}")):
            model = model.with_metadata({_CONFIG: "{}"})
        elif self.classes and loading.stored(model, CLASSES):
            entries = self._prediction().config()
        if entries:
            activation = entries.get("sentence_transformers", {"activation_fn": "torch.nn.modules.linear.Identity"})
            outdated = {
                "num_labels": len(entries["id2label"]),
                "_num_labels": len(entries["id2label"]),
                "sentence_transformers": activation,
                "sbert_ce_default_activation_function": activation["activation_fn"],
            }
            changes["config.json"] = {key: x for key, x in outdated.items() if key in self._settings.config} | entries
            if self._settings.is_cross_encoder:
                changes[MODEL_FILE] = activation
        model, files = self._graph.for_saving(model)
        self.folder.write(folder, {self.folder.file: model}, changes, files)


def _overlay(smaller: Array, larger: Array) -> Array:
    result = larger.copy()
    result[tuple(map(slice, smaller.shape))] = smaller
    return result


def _listed(names: Sequence[str] | str | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _label_columns(row: Row, label: Sequence[str] | str) -> list[str]:
    """A name that is no field may list several, with commas."""
    if isinstance(label, str) and row.get(label) is None:
        return [name.strip() for name in label.split(",")]
    return _listed(label)


def _rows_of(texts: Sequence[Text]) -> list[Row]:
    if isinstance(texts, str):
        raise InputError("pass a list of texts, not one string")
    items = [[x] if isinstance(x, str) else x for x in texts]
    for at, item in enumerate(items, 1):
        if not isinstance(item, list | tuple | np.ndarray) or len(item) not in (1, 2):
            raise InputError(f"row {at} must be a text or a pair of texts, but is {item!r:.60}")
    return read_rows([dict(zip(("text", "pair"), item, strict=False)) for item in items])
