"""Network: a model that takes arrays, tables or images, and is written as one file, or as a checkpoint's folder."""

import contextlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from claret.errors import InputError, ModelError
from claret.geometry import Array, Shape
from claret.runtime.model.files import FORMATS, FilePath, check_writable, format_for
from claret.runtime.model.formats.gguf.container import has_gguf_suffix
from claret.runtime.model.model import Model
from claret.runtime.model.structure import Op
from claret.runtime.model.tensors import TensorSpec
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.weights import walk_back
from claret.session.architectures import new_head
from claret.session.architectures.saving import is_pretrained
from claret.session.core.batches import join_outputs
from claret.session.core.session import Session
from claret.session.data.classes import class_key, known_classes
from claret.session.data.dataset import Dataset
from claret.session.data.image_settings import published_preparation
from claret.session.data.mask_legend import published_legend
from claret.session.data.model_settings import find_setting
from claret.session.data.rows import Rows
from claret.session.nn import functions
from claret.session.nn.heads import with_classes, without_slice
from claret.session.nn.layers import Conv2d, Dense
from claret.session.nn.tensor import Tensor
from claret.session.nn.transfer import attach
from claret.session.serving import batching
from claret.session.tasks.job_data import JobData
from claret.session.tasks.labels.choice import ambiguous
from claret.session.tasks.labels.image_rows import ImageLabels
from claret.session.tasks.labels.problem_types import Head, MultiLabel, ProblemType, SingleLabel
from claret.session.tasks.labels.reading import ArrayLabels, Labels
from claret.session.tasks.options import TrainOptions
from claret.session.tasks.pipelines import checkpoint_folder, gguf_output, scaling
from claret.session.tasks.pipelines.pipeline import CONFIG, Predictor, head_config
from claret.session.tasks.progress import track
from claret.session.training import lora
from claret.session.training.defaults import USUAL_RATE
from claret.session.training.fit.batches import CLASSES
from claret.session.training.fit.prefetch import prefetch
from claret.session.training.losses import standard as losses
from claret.session.training.session import TrainSession

_FEATURES = re.compile(r"last_hidden_state|pooler_output|(\w+_)?(embeds|embeddings?|features?)")  # a backbone's outputs
_RESHAPING = "Identity", "Cast", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Transpose"
_FILE_SUFFIXES = ".onnx", ".claret", ".safetensors", ".ms", ".gguf"
_RELATIVE_RATE = 0.05  # of the filters' spread: the usual rate, at the usual spread of 0.02
_HIGHEST_RATE = 0.01
_ENDINGS = "Softmax", "LogSoftmax", "Sigmoid"


class Network(Predictor):
    """A model without a tokenizer.

    Args:
        trace: A file for the Chrome trace of `run`.
        **options: Those of the `Session` that `run` opens.

    Attributes:
        config: What the model's metadata and its folder state of its head, in config.json's terms.
    """

    DEFAULTS: ClassVar = {"output": "tuned.onnx", "optimizer": "adam", "schedule": "constant", "batch_size": 32}

    def __init__(self, model: Model, trace: FilePath | None = None, **options: Any) -> None:
        self._model = model
        self._trace = trace
        self._options = options
        self._shape: Shape | None = None
        self._results: Mapping[str, Any] | None = None
        # skl2onnx puts the label before the probabilities, and transformers the tokens before their pooling.
        floats = sorted(filter(_has_floats, model.outputs), key=lambda spec: spec.name.lower().startswith("aux"))
        pooled = [spec for spec in floats if spec.name == "pooler_output" and _FEATURES.fullmatch(floats[0].name)]
        self._output = (pooled or floats or model.outputs)[0]
        self.config = head_config(model, {} if CLASSES in model.metadata else _published_config(model))
        self.gives_features = bool(_FEATURES.fullmatch(self._output.name)) and not self.config

    @property
    def defaults(self) -> Mapping[str, Any]:
        """A checkpoint's rate falls, so that its weights settle and BatchNorm's statistics catch up with them."""
        return self.DEFAULTS | ({"output": "tuned", "schedule": "cosine"} if is_pretrained(self._model) else {})

    @property
    def output(self) -> TensorSpec:
        """The one that the head gives."""
        return self._output

    @property
    def ending(self) -> str:
        """The type of the activation that turns the head's logits into that output, if one does."""
        op = _find_ending(self._model, self._output.name)
        return op.op_type if op else ""

    @property
    def head_rate(self) -> float | None:
        return USUAL_RATE if is_pretrained(self._model) and not _has_batch_norm(self._model) else None

    def choose_options(self, options: TrainOptions, prefers_lora: bool) -> dict[str, Any]:
        """BatchNorm hides the size of a layer's filters, so Adam's steps must grow with it to have the same effect."""
        model = self._model
        is_open = options.lr is None and options.optimizer in ("adam", "adamw") and not options.lora
        if not (is_open and is_pretrained(model) and _has_batch_norm(model)):
            return {}
        size = np.median([model.values(name).std() for name, weight in model.weights.items() if len(weight.shape) == 4])
        rate = round(min(_RELATIVE_RATE * float(size), _HIGHEST_RATE), 3)
        return {"lr": rate} if rate > USUAL_RATE else {}

    def check_options(self, options: TrainOptions) -> None:
        if options.max_length or isinstance(options.loss, losses.Contrastive):
            raise InputError(
                "--max-length and --loss contrastive are for a model with a tokenizer, and a file of texts"
            )
        if not _has_floats(self._output):
            raise ModelError("no output of the model is a tensor of floats; from skl2onnx, export it with zipmap=False")
        if options.adapter and not (options.lora or options.resume):
            raise InputError("--adapter needs --lora")
        if options.output and self._is_folder(options.output):
            checkpoint_folder.check_target(self._model, options.output)
        elif options.output and has_gguf_suffix(options.output):
            gguf_output.prepare(self._model, options.output)
        elif options.output:
            format_for(options.output, None, ("onnx", "claret", "ms") if self._model.extras.mindspore else FORMATS)
            check_writable(options.output)
        if options.adapter and not self._is_folder(options.adapter):
            check_writable(options.adapter)

    def adopt(self, trainer: TrainSession) -> None:
        self._trainer = trainer

    def save(self, path: FilePath) -> None:
        self._trainer.export(path, "transformers" if self._is_folder(path) else None)

    def save_adapter(self, path: FilePath) -> None:
        self._trainer.save_adapter(path, "peft" if self._is_folder(path) else None)

    def output_shape(self, data: JobData) -> Shape:
        """The output's shape for one sample. Where the file leaves an extent open, a run shows it."""
        if self._shape is None:
            extents = [x for x in (self._output.shape or ())[1:] if isinstance(x, int)]
            if len(extents) + 1 == len(self._output.shape or ()):
                self._shape = (1, *extents)
            elif data.is_labelled:
                self._shape = np.shape(self.try_rows(data, np.arange(1)))
            else:
                whole = np.shape(self.run(data)[self._output.name])
                self._shape = (1, *whole[1:]) if whole[:1] == (len(data.samples),) else ()
        return self._shape

    def try_rows(self, data: JobData, rows: Array) -> Any:
        return self.try_inputs(data.samples.take(rows)[0])

    def try_inputs(self, inputs: Mapping[str, Array]) -> Any:
        with Session(self._model, "cpu") as session:
            return session.run(inputs)[self._output.name]

    def head(self, data: JobData) -> Head:
        input_axes = {axis for spec in self._model.inputs for axis in spec.shape or () if isinstance(axis, str)}
        is_fixed = input_axes.isdisjoint((self._output.shape or ())[1:])  # unlike an output for each time step
        shape = self.output_shape(data) if is_fixed and _has_floats(self._output) else ()
        size = math.prod(shape) if shape[:1] == (1,) and sum(extent > 1 for extent in shape) <= 1 else 0
        labels = data.samples.labels if data.is_labelled else None
        if self.gives_features and (labels is None or labels.size != size * len(labels)):
            size = 0
        count = len(self.config.get("id2label") or ())
        is_its_own = count in (0, size) or (size, count) == (1, 2) or (CLASSES in self._model.metadata and count < size)
        config = self.config if self.config and is_its_own else None
        return Head(size, config, Path("config.json"), self._output.name, self.ending)

    def labels(self, data: JobData, with_held_out: bool) -> Labels:
        parts = [data.samples, data.held_out_samples] if with_held_out else [data.samples]
        present = [part for part in parts if part is not None]
        if not all(part.table for part in present):
            return ArrayLabels(present)
        labels = ImageLabels(Rows(*(part.table for part in present)), data.samples.label_names)
        known = set(map(class_key, known_classes(self._model)))
        if (cell := labels.word_list) and not data.options.loss and known.isdisjoint([cell, *cell.split()]):
            raise ambiguous(labels, f"have {cell!r}, which may be one class or several", SingleLabel, MultiLabel)
        return labels

    def with_head(self, data: JobData, problem: ProblemType) -> tuple[Model, list[str]]:
        """A backbone whose last layer cannot be replaced gets one more."""
        seed = data.options.seed or 0
        if size := self.head(data).size:
            with contextlib.suppress(ModelError):
                return self.with_channels(size, problem.size, problem.loss(), seed)
        if architecture := new_head.class_with_head(self._model, "ForImageClassification"):
            model, fresh = new_head.with_head(self._model, architecture, problem.size, seed)
            self._output = model.outputs[0]
            self._shape = (1, problem.size)
            return model, fresh
        layer = Dense(problem.size, name="classifier")
        model = attach(self._without_ending(None), lambda x: {"logits": layer(_pool(x))}, seed=seed)
        self._output = model.outputs[0]
        self._shape = (1, problem.size)
        return model, [name for name in model.weights if name not in self._model.weights and ".classifier." in name]

    def with_pixel_head(self, class_ending: str, channels: int, seed: int) -> tuple[Model, list[str]]:
        """A backbone gets its family's head for segmentation, or else a linear layer for each place in its features."""
        if architecture := new_head.class_with_head(self._model, class_ending):
            model, fresh = new_head.with_head(self._model, architecture, channels, seed)
        else:
            layer = Conv2d(channels, 1, name="classifier")
            model = attach(self._model, lambda x: {"logits": layer(x)}, self._output.name, seed)
            fresh = [name for name in model.weights if name not in self._model.weights and ".classifier." in name]
        self._output = model.outputs[0]
        return model, fresh

    def with_channels(
        self, old: int, new: int, loss: losses.Loss, seed: int, drops_auxiliary: bool = False
    ) -> tuple[Model, list[str]]:
        model = self._without_ending(loss)
        if drops_auxiliary and model.outputs[1:]:
            model = model.cut(self._output.name)
        if not (whole := without_slice(model)) or whole[1] == new == 1:
            return with_classes(model, old, new, seed)
        model, fresh = with_classes(*whole, new, seed)
        self._shape = (1, new)
        return model, fresh

    def may_scale(self, data: JobData) -> bool:
        """Not where the options rely on trained weights, or the result must fit the model as it came."""
        options = data.options
        model = self._model
        is_fixed = options.lora or lora.adapter_names(model) or model.extras.mindspore or model.opsets.get("", 7) < 7
        if is_fixed and options.scale:
            raise InputError("--scale changes the graph, so it is not for adapters, .ms files or opsets before 7")
        is_trained = self.config or options.trainable or options.freeze
        return not (is_fixed or scaling.OUTPUT_WEIGHTS[0] in model.weights) and bool(options.scale or not is_trained)

    def with_output_scale(self, model: Model, mean: Array, std: Array) -> Model:
        shape = self._row_shape(len(mean))
        return scaling.with_output_scale(model, self._output.name, mean.reshape(shape), std.reshape(shape))

    def samples(self, model: Model, data: JobData, targets: Array) -> tuple[Dataset, Dataset | None]:
        if targets.ndim > 1:
            targets = targets.reshape(-1, *self._row_shape(targets.shape[1]))
        count = len(data.samples)
        held_out = data.held_out_samples
        return replace(data.samples, labels=targets[:count]), held_out and replace(held_out, labels=targets[count:])

    def on_output(self, loss: losses.Loss) -> losses.Loss:
        is_first = self._output.name == self._model.outputs[0].name
        return loss if is_first or loss.output else replace(loss, output=self._output.name)

    def run(self, data: JobData) -> Mapping[str, Any]:
        if self._results is None:
            self._results = self._run_in_batches(data)
        return self._results

    def run_batches(self, batches: Iterable[Mapping[str, Array]]) -> Iterator[dict[str, Any]]:
        with self._open_session() as session:
            yield from map(session.run, batches)

    @contextlib.contextmanager
    def _open_session(self) -> Iterator[Session]:
        with (
            Session(self._model, **self._options) as session,
            session.trace(self._trace) if self._trace else contextlib.nullcontext(),
        ):
            yield session

    def _run_in_batches(self, data: JobData) -> Mapping[str, Any]:
        samples = data.samples
        with self._open_session() as session:
            if samples.names:
                size = data.options.batch_size or batching.SMALLEST_BATCH
                parts = [slice(at, at + size) for at in range(0, len(samples), size)]
                batches: Iterable[Mapping[str, Array]] = prefetch(samples.inputs_at, parts)
            else:
                inputs = samples.inputs_at(batching.ALL_ROWS)
                if self._options.get("dump"):  # which should hold one run, and no check of batching
                    return session.run(inputs)
                parts = batching.split(session, inputs, data.options.batch_size)
                batches = (batching.take(inputs, rows) for rows in parts)
            outputs = (data.partial_batches.run(session.run, batch) for batch in batches)
            return join_outputs(track(outputs, len(parts), "answering", data.options.progress and len(parts) > 1))

    def _is_folder(self, path: FilePath) -> bool:
        """A checkpoint is written as one again, unless the name is that of a file."""
        return is_pretrained(self._model) and Path(path).suffix.lower() not in _FILE_SUFFIXES

    def _row_shape(self, size: int) -> Shape:
        """That of one sample's output, which may have further axes of extent 1."""
        assert self._shape is not None
        axis = max(1, int(np.argmax(self._shape)))
        return tuple(size if at == axis else 1 for at in range(1, len(self._shape)))

    def _without_ending(self, loss: losses.Loss | None) -> Model:
        """The model up to its output, without its old targets' scale or an activation that the loss cannot take."""
        model = self._model if self._output.name == self._model.outputs[0].name else self._model.cut(self._output.name)
        editor = Editor(model)
        removed = [op for op in editor.ops if set(op.inputs) & set(scaling.OUTPUT_WEIGHTS)]
        if ending := _find_ending(editor.model, self._output.name):
            suited = "binary" if ending.op_type == "Sigmoid" else "class"
            if losses.predicts(loss) != suited:
                removed.append(ending)
        for op in removed:
            editor.replace(op, "Identity", op.inputs[:1])
        return editor.finish() if removed else model


def published_metadata(model: Model, with_head: bool = True) -> dict[str, str]:
    """What a network's folder states of its images and its head, for a copy that is written without that folder."""
    entries = published_preparation(model) | published_legend(model)
    is_text = any(spec.name == "input_ids" for spec in model.inputs)  # which needs its folder anyway
    if with_head and not is_text and CLASSES not in model.metadata | entries and (config := _published_config(model)):
        entries |= {CLASSES: json.dumps(known_classes(model)), CONFIG: json.dumps(config)}
    return entries


def _has_floats(spec: TensorSpec) -> bool:
    return spec.kind == "tensor" and "float" in spec.dtype.name


def _published_config(model: Model) -> dict[str, Any]:
    names = known_classes(model)
    config = SingleLabel(names).config() if names else {}
    found = find_setting(model, "config.json", "problem_type")
    return config | {"problem_type": found[0]} if found else config


def _find_ending(model: Model, output: str) -> Op | None:
    """The activation that turns a head's logits into this output."""
    producers = model.structure.producers
    op = producers.get(walk_back(output, producers, (*_RESHAPING, "Resize"))[0])
    return op if op and op.op_type in _ENDINGS else None


def _has_batch_norm(model: Model) -> bool:
    """Whether most of its convolutions have one. SegFormer's only one is in its head."""
    kinds = [op.op_type for op in model.structure.ops]
    return 2 * kinds.count("BatchNormalization") > kinds.count("Conv")


def _pool(features: Tensor) -> Tensor:
    """The mean over the pixels of a feature map, or over the tokens of a sequence."""
    features = features.astype(np.float32)
    if features.ndim == 1:
        return features[:, None]
    if features.ndim == 3:
        return functions.mean(features, 1)
    return functions.mean(features, list(range(2, features.ndim))) if features.ndim > 3 else features
