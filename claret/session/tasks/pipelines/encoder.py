"""Encoder: the pipeline of a model that embeds, classifies or scores texts."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from claret.errors import InputError
from claret.geometry import Array
from claret.runtime.model.files import FilePath
from claret.runtime.model.formats.pretrained import Pretrained
from claret.runtime.model.model import Model, load
from claret.session.architectures import loading
from claret.session.core.options import check_whole
from claret.session.data.dataset import Dataset
from claret.session.data.model_settings import recorded_names
from claret.session.data.rows import Row, text_fields
from claret.session.tasks.encoders.graph import SCALE, EncoderGraph, has_modules, with_scale, with_scale_folded
from claret.session.tasks.encoders.inputs import EncoderInputs, check_inputs
from claret.session.tasks.encoders.settings import MODEL_FILE, EncoderSettings
from claret.session.tasks.job_data import JobData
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


class Encoder(TextModel, Predictor):
    """A BERT-like model, with the settings and modules of its folder."""

    _head_metadata = CLASSES, COLUMNS, CONFIG, SCALE

    def __init__(self, folder: FilePath, adapter: FilePath | None = None, **options: Any) -> None:
        place = Folder(folder)
        model = _build_from_checkpoint(place.checkpoint) if place.checkpoint else load(place.file)
        check_inputs(model, place.file)
        self.settings = EncoderSettings(place)
        self.graph = EncoderGraph(place, self.settings, model)
        if any(module.weights for module in self.graph.modules):  # an adapter may hold those weights too
            model = self.graph.with_modules(model)
        super().__init__(place, model, adapter, options)
        self._inputs = EncoderInputs(self.tokenizer, self.settings, model)
        self.max_length = self.settings.max_length(self.tokenizer.settings.get("model_max_length"))

    @property
    def has_head(self) -> bool:
        """Whether it classifies or scores texts, rather than embeds them."""
        return bool(self.graph.score_count(self._model))

    def check_embeds(self) -> None:
        if self.has_head:
            raise InputError(f"{self.folder.file} is a classifier or a reranker, which gives no embeddings")

    def head(self, data: JobData | None = None) -> Head:
        config = head_config(self._model, self.settings.config)
        return Head(self.graph.score_count(self._model), config, self.folder.root / "config.json", "logits")

    def labels(self, data: JobData, with_held_out: bool) -> Labels:
        if data.options.prompt_name:
            raise InputError("prompt_name is for pairs of texts without labels")
        return RowLabels(data.rows + data.held_out_rows if with_held_out else data.rows, _label_columns(data))

    def with_head(self, data: JobData, problem: ProblemType) -> tuple[Model, list[str]]:
        return self.graph.with_head(self._model, problem.size, data.options.seed or 0)

    def with_output_scale(self, model: Model, mean: Array, std: Array) -> Model:
        return with_scale(model, [std.tolist(), mean.tolist()])

    def samples(self, model: Model, data: JobData, targets: Array) -> tuple[Dataset, Dataset | None]:
        fields = _text_columns(data, recorded_names(self._model, COLUMNS) or [], _label_columns(data))
        sides = [(fields, self._default_prompt(has_head=True))]
        whole = self.encode(
            model, data.rows + data.held_out_rows, sides, data.options.max_length, data.options.progress
        )
        whole = replace(whole, labels=targets, metadata={COLUMNS: json.dumps(fields)})
        own, rest = np.split(whole.rows, [len(data.rows)])
        return replace(whole, rows=own), replace(whole, rows=rest) if len(rest) else None

    def run(self, data: JobData) -> Mapping[str, Any]:
        fields = _text_columns(data, recorded_names(self._model, COLUMNS) or [], ["label"])
        outputs = self._outputs(data.rows, fields, data.options.batch_size or 32)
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
                encoded.append(self._inputs.encode(tracked, fields, limit, prompt))
        return Texts(
            lambda at: self._inputs.batch(model, [side[x] for side in encoded for x in at]),
            np.arange(len(rows)),
            token_counts=np.sum([[len(tokens.ids) for tokens in side] for side in encoded], 0),
        )

    def _with_head_for(self, model: Model, count: int, metadata: Mapping[str, str]) -> Model:
        if self.graph.score_count(model) != count or has_modules(model):
            numbered = Head(count, {}, self.folder.root, "logits").stated  # the old head's names no longer hold
            assert numbered
            model = self.graph.with_head(model, count, 0)[0]
            model = model.with_metadata({CLASSES: "[]", CONFIG: json.dumps(numbered.config())})
        return with_scale(model, json.loads(metadata.get(SCALE, "null")))

    def _for_adapter(self, model: Model) -> Model:
        return with_scale_folded(model)

    def _default_prompt(self, has_head: bool) -> str:
        """An embedder's prompts do not pass to a classifier made from it, whose other runtimes would not add them."""
        return self.settings.prompt(None) if not has_head or self.settings.is_cross_encoder else ""

    def _outputs(self, rows: Sequence[Row], fields: Sequence[str], batch_size: int, prompt: str | None = None) -> Array:
        """The logits, or else the embeddings. Without `fields`, all those of a row are text."""
        size = check_whole("batch_size", batch_size, 1)
        size = 1 if self._inputs.mixes_rows else size
        with self._lock:
            if not self._sessions:
                self._open((self.graph.with_modules(self.model), None))
            session = self._sessions[0]
            prompt = self._default_prompt(self.has_head) if prompt is None else prompt
            encoded = self._inputs.encode(rows, fields, self.max_length, prompt)
            order = np.argsort([len(tokens.ids) for tokens in encoded], kind="stable")
            batches = ([encoded[x] for x in order[at : at + size]] for at in range(0, len(order), size))
            runs = [session.run(self._inputs.batch(session._core.model, batch)) for batch in batches]
        return np.concatenate([next(iter(outputs.values())) for outputs in runs])[np.argsort(order)]

    def _write(self, folder: FilePath, model: Model) -> None:
        changes = {}
        if entries := json.loads(model.metadata.get(CONFIG, "{}")):
            model = model.with_metadata({CONFIG: "{}"})
        elif recorded_names(model, CLASSES) and (stated := self.head().stated):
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


def _label_columns(data: JobData) -> list[str]:
    """A name that is no field may list several, with commas."""
    row = data.rows[0]
    label = data.options.label or next(filter(row.has, ("label", "labels")), None)
    if not label:
        raise InputError("name the column of labels with --label, or pass --loss contrastive for pairs of texts")
    if isinstance(label, str) and row.get(label) is None:
        return [name.strip() for name in label.split(",")]
    return as_list(label)


def _text_columns(data: JobData, usual: list[str], ignored: list[str]) -> list[str]:
    row = data.rows[0]
    fields = text_fields(row, as_list(data.options.text) or (usual if all(map(row.has, usual)) else []), 1, ignored)
    if len(fields) > 2:
        raise InputError(f"this model takes one or two texts a row, not {fields}")
    return fields
