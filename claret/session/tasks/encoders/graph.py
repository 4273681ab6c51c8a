"""Puts a folder's modules, or a new head, on an encoder's graph, and takes the modules off again for saving."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from claret.errors import ModelError, warn
from claret.geometry import Array
from claret.runtime.model import sources
from claret.runtime.model.formats import safetensors_file
from claret.runtime.model.model import Model, load
from claret.runtime.model.tensors import TensorSpec
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.transforms.lora.parameters import Parameters
from claret.runtime.model.transforms.lora.record import adapters_of
from claret.session.architectures import new_head
from claret.session.nn.heads import with_classes
from claret.session.nn.layers import Dense
from claret.session.nn.tensor import Tensor
from claret.session.nn.transfer import attach
from claret.session.tasks.encoders.sentence_modules import (
    EMBEDDING,
    MASK,
    POOLING_MASK,
    SCORES,
    TOKENS,
    Module,
    Pooling,
    apply_modules,
    read_modules,
    unit_length,
)
from claret.session.tasks.encoders.settings import EncoderSettings
from claret.session.tasks.text.folder import Folder

LOGITS = "logits"
STATES = "last_hidden_state", TOKENS
SCALE = "claret.output_scale"  # in the metadata

_TAGGER = "ForTokenClassification"
_UNIT_EMBEDDING, _UNSCALED = "embedding", "unscaled_logits"
_OUTPUTS = "claret.encoder_outputs"  # in the metadata: those that it had before anything was attached


class EncoderGraph:
    """The way from a file's outputs to embeddings or logits.

    Attributes:
        modules: Those that the file lacks. An exporter may have put them all in, or a head in their place.
    """

    def __init__(self, folder: Folder, settings: EncoderSettings, model: Model) -> None:
        self._folder = folder
        self._settings = settings
        outputs = [spec.name for spec in model.outputs]
        self._has_embedding = EMBEDDING in outputs
        self._states = next((name for name in STATES if name in outputs), outputs[0])
        has_tokens = len(model.outputs[outputs.index(self._states)].shape or range(3)) == 3
        self._token_states = self._states if has_tokens else None
        self._has_head = not self._has_embedding and self._is_classifier(model)
        # A graph's own pooling counts the prompt, and training its own layers would outdate the modules' files.
        has_weights = any(x.name == sources.MODULE_WEIGHTS and x.is_file() for x in sources.module_files(folder.top))
        if self._has_embedding and not (has_tokens and (has_weights or settings.excludes_prompt)):
            self._states = EMBEDDING
            has_tokens = False
        if self._has_head and settings.has_own_head and (later := sources.read_modules(folder.top)[1:]):
            raise ModelError(f"{folder.top} lists the module {later[0]['type']} after a classifier's logits")
        self.modules = read_modules(folder.top, settings.default_pooling) if has_tokens and not self._has_head else []

    def score_count(self, model: Model) -> int:
        """The number of logits for each text; 0 for a model that embeds."""
        output = model.outputs[0]
        if not (self._has_head or output.name == LOGITS or _attached_output(model) in (LOGITS, SCORES)):
            return 0
        if isinstance(count := (output.shape or [None])[-1], int):
            return count
        config = self._settings.config
        return len(config.get("id2label") or ()) or int(config.get("num_labels") or 2)

    def tags_words(self, model: Model) -> bool:
        """Whether it has logits for each token."""
        return bool(self.score_count(model)) and self._has_tokens(model.outputs[0].shape)

    def with_modules(self, model: Model) -> Model:
        """The model that runs and trains. Its output is the logits, or else embeddings of length 1."""
        if has_modules(model) or self.score_count(model):
            return model
        if self.modules and self._settings.excludes_prompt:
            model = _with_pooling_mask(model)
        if any(module.output == SCORES for module in self.modules):
            return self._attach(model, self.modules, SCORES, lambda x: {SCORES: x})
        width = self._settings.truncate_dim
        return self._attach(model, self.modules, EMBEDDING, lambda x: {_UNIT_EMBEDDING: unit_length(x[:, :width])})

    def with_head(self, model: Model, count: int, seed: int) -> tuple[Model, list[str]]:
        """The model with a new last layer, and the names of its weights.

        A checkpoint gets its family's own head. On another embedder, the layer reads the pooling.
        """
        if (old := self.score_count(model)) and not (has_modules(model) or self.tags_words(model)):
            return with_classes(with_scale(model, None), old, count, seed)
        if architecture := new_head.class_with_head(model, "ForSequenceClassification"):
            return new_head.with_head(model, architecture, count, seed)
        self._check_attachable("classifier")
        end = next((at for at, module in enumerate(self.modules, 1) if isinstance(module, Pooling)), 0)
        layer = Dense(count, name="classifier")
        model = self._attach(model, self.modules[:end], EMBEDDING, lambda x: {LOGITS: layer(x)}, seed)
        return model, [name for name in model.weights if name.startswith("head.classifier.")]

    def with_token_head(self, model: Model, count: int, seed: int) -> tuple[Model, list[str]]:
        """The same for a layer that reads each token."""
        if self.tags_words(model):
            return with_classes(model, self.score_count(model), count, seed)
        if architecture := new_head.class_with_head(model, _TAGGER):
            return new_head.with_head(with_scale(model, None), architecture, count, seed)
        self._check_attachable("tagger")
        if not self._token_states:
            raise ModelError(f"{self._folder.file} gives no states of its tokens; export it for feature extraction")
        layer = Dense(count, name="classifier")

        def build(states: Tensor) -> dict[str, Tensor]:
            self._check_states(states)
            return {LOGITS: layer(states.astype(np.float32))}

        model = attach(with_scale(model, None), build, self._token_states, seed)
        model = model.with_metadata({_OUTPUTS: json.dumps([self._token_states])})
        return model, [name for name in model.weights if name.startswith("head.classifier.")]

    def for_saving(self, model: Model) -> tuple[Model, dict[Path, bytes]]:
        """The model with the outputs that its file had, and the contents of its modules' weight files."""
        if not has_modules(model):
            return model, {}
        files = {x.weights_file: safetensors_file.to_bytes(_weights_of(x, model)) for x in self.modules if x.weights}
        outputs = json.loads(model.metadata[_OUTPUTS])
        if self._has_embedding and self.modules:
            model = self._attach(model, self.modules, EMBEDDING, lambda x: {EMBEDDING: x})
            outputs.append(EMBEDDING)
        return model.cut(outputs), files

    def _attach(
        self, model: Model, modules: list[Module], result: str, head: Callable[[Tensor], dict[str, Tensor]],
        seed: int = 0,
    ) -> Model:  # fmt: skip
        """The modules keep the weights that they have in `model`, and `head` reads their `result`."""
        weights = {f"{x.name}.{key}": value for x in modules for key, value in _weights_of(x, model).items()}
        if has_modules(model):
            model = model.cut(json.loads(model.metadata[_OUTPUTS]))
        elif self.tags_words(model):
            model = model.cut(self._states)
        masks = [spec.name for spec in model.inputs if spec.name in (MASK, POOLING_MASK)]

        def build(states: Tensor, *given: Tensor) -> dict[str, Tensor]:
            self._check_states(states)
            features = {TOKENS if states.ndim == 3 else EMBEDDING: states.astype(np.float32)}
            return head(apply_modules(modules, features | dict(zip(masks, given, strict=True)), result))

        outputs = [spec.name for spec in model.outputs]
        kept = [name for name in outputs[: outputs.index(self._states) + 1] if name != EMBEDDING or not self.modules]
        attached = attach(model, build, [self._states, *masks], seed)
        attached = load(attached, {_name_in(attached, name): x for name, x in weights.items()})
        present = attached.structure.producers
        return attached.with_metadata({_OUTPUTS: json.dumps([name for name in kept if name in present])})

    def _is_classifier(self, model: Model) -> bool:
        """It refuses a head that scores each token, unless that tags words."""
        output = model.outputs[0]
        if self._has_tokens(output.shape) and self._is_tagger(output):
            return True
        if output.name.endswith(f"_{LOGITS}") or (output.name == LOGITS and len(output.shape or ()) > 2):
            raise self._scores_tokens(output.name)
        shape = output.shape or ()
        is_stated = self._settings.architecture.endswith("ForSequenceClassification")
        is_named = output.name.rpartition(".")[2] == LOGITS
        return is_named or (is_stated and len(shape) == 2 and shape[-1] != self._hidden_size())

    def _has_tokens(self, shape: Sequence[object] | None) -> bool:
        return len(shape) == 3 if shape else self._settings.architecture.endswith(_TAGGER)

    def _is_tagger(self, output: TensorSpec) -> bool:
        """config.json names the class, or as many labels as the logits have."""
        width = (output.shape or [None])[-1]
        is_named = output.name.rpartition(".")[2] == LOGITS
        if self._settings.architecture.endswith(_TAGGER):
            return is_named or (output.name not in STATES and width != self._hidden_size())
        return is_named and width == len(self._settings.config.get("id2label") or ())

    def _check_attachable(self, what: str) -> None:
        if self._folder.checkpoint:
            raise ModelError(
                f"claret builds no {what} of the family of {self._folder.file}; "
                "write it with `claret convert MODEL FOLDER --format onnx`, and train that folder"
            )
        if self._has_head:
            raise ModelError(
                f"{self._folder.file} ends in another kind of head, so it cannot become a {what}; train its "
                "checkpoint, or export it for feature extraction"
            )

    def _check_states(self, states: Tensor) -> None:
        """An output with an unusual name may be a head's. One without a fixed width has a number for each token."""
        has_head = self._settings.architecture.endswith((_TAGGER, "ForMaskedLM"))
        is_doubtful = has_head and self._states not in (*STATES, EMBEDDING) and states.shape[-1] != self._hidden_size()
        if is_doubtful or states.ndim not in (2, 3) or not isinstance(states.shape[-1], int):
            raise self._scores_tokens(self._states)

    def _hidden_size(self) -> object:
        return self._folder.setting("hidden_size", "dim", "d_model")

    def _scores_tokens(self, output: str) -> ModelError:
        return ModelError(
            f"{self._folder.file} scores each token, in {output}, as a model that answers questions or fills in "
            "words does; for embeddings, export it for feature extraction"
        )


def with_scale(model: Model, scale: list[list[float]] | None) -> Model:
    """The model, whose last layer is followed by these factors and offsets in place of any earlier ones."""
    if _UNSCALED in model.structure.producers:
        model = _with_output_name(model.cut(_UNSCALED), LOGITS)
    if scale:
        inner = _with_output_name(model.cut(model.outputs[0].name), _UNSCALED)
        model = attach(inner, lambda x: {LOGITS: x.astype(np.float32) * scale[0] + scale[1]})
    return model.with_metadata({SCALE: json.dumps(scale)})


def with_scale_folded(model: Model) -> Model:
    """The model, with the factors and offsets of `with_scale` in its last layer, which is all that PyTorch has."""
    if not (scale := json.loads(model.metadata.get(SCALE, "null"))):
        return model
    factors, offsets = np.asarray(scale)
    inner = with_scale(model, None)
    parameters = Parameters(inner)
    last = list(parameters.layers)[-1]
    matrix, bias = (parameters.by_name.get(f"{last}.{name}") for name in ("weight", "bias"))
    if not (matrix and matrix.is_plain and bias) or matrix.shape[0] != len(factors):
        warn(f"the layer {last!r} cannot hold the scale of the model's numbers, so PEFT will give them unscaled")
        return model
    values = {x.up: inner.values(x.up) * factors for x in adapters_of(inner) if x.module == last}
    values |= {matrix.weight: np.array(inner.values(matrix.weight))}
    matrix.view(values[matrix.weight])[...] *= factors[:, None]
    return load(inner, values | {bias.weight: inner.values(bias.weight) * factors + offsets})


def has_modules(model: Model) -> bool:
    return _attached_output(model) in (_UNIT_EMBEDDING, SCORES)


def _attached_output(model: Model) -> str:
    """The name that the output was attached under, if it was. Where that was taken, it has a prefix."""
    name = model.outputs[0].name
    is_attached = _OUTPUTS in model.metadata and name not in json.loads(model.metadata[_OUTPUTS])
    return name.rpartition(".")[2] if is_attached else ""


def _weights_of(module: Module, model: Model) -> dict[str, Array]:
    """As the model has them, or else as they were read."""
    names = {key: _name_in(model, f"{module.name}.{key}") for key in module.weights}
    return module.weights | {key: model.values(name) for key, name in names.items() if name}


def _name_in(model: Model, name: str) -> str:
    """With the prefix that `attach` has put before it; empty if the model lacks it."""
    return next((full for full in model.weights if full.endswith(f"head.{name}")), "")


def _with_pooling_mask(model: Model) -> Model:
    editor = Editor(model)
    inputs = editor.graph.input
    inputs.append(next(value for value in inputs if value.name == MASK))
    inputs[-1].name = POOLING_MASK
    return editor.finish(prune=False)


def _with_output_name(model: Model, name: str) -> Model:
    editor = Editor(model)
    editor.rename({model.outputs[0].name: name})
    return editor.finish(prune=False)
