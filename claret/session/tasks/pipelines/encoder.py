"""Encoder: the pipeline of a model that embeds, classifies or scores texts."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from claret.errors import InputError
from claret.geometry import Array
from claret.runtime.model.files import FilePath
from claret.runtime.model.formats.peft_folder import PeftAdapter
from claret.runtime.model.formats.pretrained import Pretrained
from claret.runtime.model.model import Model, load
from claret.session.architectures import loading
from claret.session.core.options import check_whole
from claret.session.data.classes import are_placeholders
from claret.session.data.dataset import Dataset
from claret.session.data.model_settings import recorded_names
from claret.session.data.row import Row
from claret.session.data.rows import text_fields
from claret.session.tasks.encoders.graph import SCALE, EncoderGraph, has_modules, with_scale, with_scale_folded
from claret.session.tasks.encoders.inputs import EncoderInputs, Tokens, check_inputs
from claret.session.tasks.encoders.settings import MODEL_FILE, EncoderSettings
from claret.session.tasks.job_data import JobData
from claret.session.tasks.labels.choice import confirm_new_head
from claret.session.tasks.labels.problem_types import Head, ProblemType
from claret.session.tasks.labels.reading import Labels, RowLabels
from claret.session.tasks.options import as_list
from claret.session.tasks.pipelines import checkpoint_folder
from claret.session.tasks.pipelines.pipeline import CONFIG, Predictor, head_config
from claret.session.tasks.pipelines.text_model import TextModel
from claret.session.tasks.progress import track
from claret.session.tasks.text.examples import Texts
from claret.session.tasks.text.folder import Folder
from claret.session.training.fit.batches import CLASSES, COLUMNS

_PRETRAINING = "ForMaskedLM", "ForPreTraining", "ForCausalLM", "LMHeadModel"
_TAGS_WORDS = "claret.tags_words"  # in an adapter's metadata


class Encoder(TextModel, Predictor):
    """A BERT-like model, with the settings and modules of its folder."""

    _head_metadata = CLASSES, COLUMNS, CONFIG, SCALE, _TAGS_WORDS

    def __init__(self, folder: FilePath, adapter: FilePath | None = None, **options: Any) -> None:
        place = Folder(folder)
        model = _build_from_checkpoint(place.checkpoint) if place.checkpoint else load(place.file)
        check_inputs(model, place.file)
        self.settings = EncoderSettings(place)
        self.graph = EncoderGraph(place, self.settings, model)
        if any(module.weights for module in self.graph.modules):  # an adapter may hold those weights too
            model = self.graph.with_modules(model)
        super().__init__(place, model, adapter, options)
        self.inputs = EncoderInputs(self.tokenizer, self.settings, model)
        self.max_length = self.settings.max_length(self.tokenizer.settings.get("model_max_length"))

    @property
    def has_head(self) -> bool:
        """Whether it classifies or scores texts, rather than embeds them."""
        return bool(self.graph.score_count(self._model))

    @property
    def tags_words(self) -> bool:
        """Whether its head scores each token, rather than the whole text."""
        return self.graph.tags_words(self._model)

    def tag_names(self) -> list[str]:
        if not self.tags_words:
            raise InputError(f"{self.folder.file} tags no words yet; `fit` it on rows with `tokens` and `ner_tags`")
        named = head_config(self._model, self.settings.config).get("id2label") or {}
        return [str(named.get(str(at), f"LABEL_{at}")) for at in range(self.graph.score_count(self._model))]

    def check_embeds(self) -> None:
        if self.has_head:
            raise InputError(f"{self.folder.file} is a classifier, a tagger or a reranker, which gives no embeddings")

    def head(self, data: JobData | None = None) -> Head:
        """The head for whole texts. One that has only numbered its classes takes the names that a file lists."""
        size = 0 if self.tags_words else self.graph.score_count(self._model)
        config = head_config(self._model, self.settings.config)
        names = _listed_classes(data) if data and data.is_labelled else ()
        if size == len(names) > 1 and are_placeholders(list((config.get("id2label") or {}).values())):
            config |= {"id2label": {str(at): name for at, name in enumerate(names)}}
        return Head(size, config, self.folder.root / "config.json", "logits")

    def labels(self, data: JobData, with_held_out: bool) -> Labels:
        if data.options.prompt_name:
            raise InputError("prompt_name is for pairs of texts without labels")
        return RowLabels(data.rows + data.held_out_rows if with_held_out else data.rows, _label_columns(data))

    def with_head(self, data: JobData, problem: ProblemType) -> tuple[Model, list[str]]:
        if self.tags_words:
            confirm_new_head(data, "the data has labels for whole texts, but the model tags words", can_keep=False)
        return self.graph.with_head(self._model, problem.size, data.options.seed or 0)

    def with_output_scale(self, model: Model, mean: Array, std: Array) -> Model:
        return with_scale(model, [std.tolist(), mean.tolist()])

    def samples(self, model: Model, data: JobData, targets: Array) -> tuple[Dataset, Dataset | None]:
        fields = self._text_columns(data, _label_columns(data))
        sides = [(fields, self._default_prompt(has_head=True))]
        whole = self.encode(
            model, data.rows + data.held_out_rows, sides, data.options.max_length, data.options.progress
        )
        whole = replace(whole, labels=targets, metadata={COLUMNS: json.dumps(fields)})
        own, rest = np.split(whole.rows, [len(data.rows)])
        return replace(whole, rows=own), replace(whole, rows=rest) if len(rest) else None

    def run(self, data: JobData) -> Mapping[str, Any]:
        fields = self._text_columns(data, ["label"])
        outputs = self._outputs(data.rows, fields, data.options.batch_size or 32, data=data)
        return {"logits" if self.has_head else "embedding": outputs}

    def encode(
        self, model: Model, rows: Sequence[Row], sides: Sequence[tuple[list[str], str]], limit: int | None,
        progress: bool = False,
    ) -> Texts:  # fmt: skip
        """Each side is the fields of a text, and its prompt. A batch holds its rows' tokens from each side in turn."""
        limit = min(self.max_length, check_whole("max_length", limit or self.max_length, 3))
        encoded = []
        for fields, prompt in sides:
            with contextlib.closing(track(rows, len(rows), "tokenizing", progress)) as tracked:
                encoded.append(self.inputs.encode(tracked, fields, limit, prompt))
        return Texts(
            lambda at: self.inputs.batch(model, [side[x] for side in encoded for x in at]),
            np.arange(len(rows)),
            token_counts=np.sum([[len(tokens.ids) for tokens in side] for side in encoded], 0),
        )

    def run_tokens(
        self, encoded: Sequence[Tokens], batch_size: int, data: JobData | None = None
    ) -> Iterator[tuple[int, Array]]:
        """Each input's place, and its output. Inputs of like length run together."""
        size = check_whole("batch_size", batch_size, 1)
        size = 1 if self.inputs.mixes_rows else size
        order = np.argsort([len(tokens.ids) for tokens in encoded], kind="stable")
        for start in range(0, len(order), size):
            places = order[start : start + size].tolist()
            with self._lock:
                if not self._sessions:
                    self._open((self.graph.with_modules(self.model), None))
                session = self._sessions[0]
                inputs = self.inputs.batch(session._core.model, [encoded[at] for at in places])
                outputs = data.partial_batches.run(session.run, inputs) if data else session.run(inputs)
            yield from zip(places, next(iter(outputs.values())), strict=True)

    def _text_columns(self, data: JobData, ignored: list[str]) -> list[str]:
        """Those that the user names, or that the model was trained on. Else `text`, unless that is half of a pair."""
        row = data.rows[0]
        usual = recorded_names(self._model, COLUMNS) or []
        named = as_list(data.options.text) or (usual if all(map(row.has, usual)) else [])
        if not named and row.has("text"):
            query = next(filter(row.has, ("query", "question")), None)
            if row.has("text_pair"):  # as transformers' pipelines name it
                named = ["text", "text_pair"]
            elif query and self.head().size == 1:
                raise row.problem(f"has a {query!r} and a 'text'; give --text {query} --text text, or only --text text")
        fields = text_fields(row, named, 1, ignored)
        if len(fields) > 2:
            raise InputError(f"this model takes one or two texts a row, not {fields}")
        return fields

    def _with_head_for(self, model: Model, count: int, adapter: PeftAdapter) -> Model:
        tags_words = adapter.config.get("task_type") == "TOKEN_CLS" or adapter.metadata.get(_TAGS_WORDS) == "true"
        if self.graph.score_count(model) != count or has_modules(model) or self.graph.tags_words(model) != tags_words:
            numbered = Head(count, {}, self.folder.root, "logits").stated  # the old head's names no longer hold
            assert numbered
            model = (self.graph.with_token_head if tags_words else self.graph.with_head)(model, count, 0)[0]
            model = model.with_metadata({CLASSES: "[]", CONFIG: json.dumps(numbered.config())})
        return with_scale(model, json.loads(adapter.metadata.get(SCALE, "null")))

    def _for_adapter(self, model: Model) -> Model:
        return with_scale_folded(model).with_metadata({_TAGS_WORDS: json.dumps(self.graph.tags_words(model))})

    def _default_prompt(self, has_head: bool) -> str:
        """An embedder's prompts do not pass to a classifier made from it, whose other runtimes would not add them."""
        return self.settings.prompt(None) if not has_head or self.settings.is_cross_encoder else ""

    def _outputs(
        self, rows: Sequence[Row], fields: Sequence[str], batch_size: int, prompt: str | None = None,
        data: JobData | None = None,
    ) -> Array:  # fmt: skip
        """The logits, or else the embeddings. Without `fields`, all those of a row are text."""
        with self._lock:
            prompt = self._default_prompt(self.has_head) if prompt is None else prompt
            progress = bool(data and data.options.progress)
            with contextlib.closing(track(rows, len(rows), "tokenizing", progress)) as tracked:
                encoded = self.inputs.encode(tracked, fields, self.max_length, prompt)
            outputs = None
            for at, row in track(self.run_tokens(encoded, batch_size, data), len(rows), "answering", progress):
                outputs = np.empty((len(rows), *row.shape), row.dtype) if outputs is None else outputs
                outputs[at] = row
        assert outputs is not None
        return outputs

    def _write(self, folder: FilePath, model: Model) -> None:
        changes = {}
        entries = json.loads(model.metadata.get(CONFIG, "{}"))
        if entries and not self.folder.checkpoint:  # so that config.json alone states the head
            model = model.with_metadata({CONFIG: "{}"})
        elif not entries and recorded_names(model, CLASSES) and (stated := self.head().stated):
            entries = stated.config()
        if entries:
            activation = entries.get("sentence_transformers", {"activation_fn": "torch.nn.modules.linear.Identity"})
            outdated = {
                "num_labels": len(entries["id2label"]),
                "_num_labels": len(entries["id2label"]),
                "sentence_transformers": activation,
                "sbert_ce_default_activation_function": activation["activation_fn"],
            }
            changes["config.json"] = {key: x for key, x in outdated.items() if key in self.settings.config} | entries
            if self.settings.is_cross_encoder:
                changes[MODEL_FILE] = activation
        model, files = self.graph.for_saving(model)
        if self.folder.checkpoint:
            checkpoint_folder.write(with_scale_folded(model), folder, changes, files)
        else:
            self.folder.write(folder, {self.folder.file: model}, changes, files)


def _build_from_checkpoint(checkpoint: Pretrained) -> Model:
    """The head that a network was pretrained with is left out."""
    family, name = loading.class_of(checkpoint)
    return loading.build_as(checkpoint, family.base)[0] if name.endswith(_PRETRAINING) else loading.build(checkpoint)


def _listed_classes(data: JobData) -> Sequence[str]:
    row: Row = data.rows[0]
    return row.class_names(_label_columns(data)[0])


def _label_columns(data: JobData) -> list[str]:
    """A name that is no field may list several, with commas."""
    row = data.rows[0]
    label = data.options.label or next(filter(row.has, ("label", "labels")), None)
    if not label:
        raise InputError("name the column of labels with --label, or pass --loss contrastive for pairs of texts")
    if isinstance(label, str) and row.get(label) is None:
        return [name.strip() for name in label.split(",")]
    return as_list(label)
