"""What a language model and a speech model share: a decoder with its caches, and perhaps an encoder before it."""

import functools
from pathlib import Path
from typing import Any

from claret.errors import ModelError
from claret.runtime.model import sources
from claret.runtime.model.files import FilePath
from claret.runtime.model.model import Model, load
from claret.session.core.saved_models import read_payloads, remember
from claret.session.tasks.generation.config import GenerationConfig
from claret.session.tasks.generation.decoder import ENCODER_FEATURES, ENCODER_IDS, ENCODER_STATES, Decoder
from claret.session.tasks.generation.loop import Runtime, Usage
from claret.session.tasks.pipelines.text_model import TextModel
from claret.session.tasks.text.folder import Folder

GENERATING_CLASSES = "ForCausalLM", "LMHeadModel", "ForConditionalGeneration"  # the ends of transformers' names

_CONTEXT_KEYS = "context_length", "max_position_embeddings", "n_positions", "max_target_positions"


def read_model(folder: Folder) -> Model:
    """The form with caches. An encoder and its decoder are joined."""
    files = [folder.file, *filter(Path.is_file, [folder.encoder_file]), *sources.companions(folder.top)]
    return read_payloads(remember(functools.partial(_build_model, folder), "with caches", files))


def _build_model(folder: Folder) -> Model:
    from claret.session.architectures import loading
    from claret.session.tasks.generation import joining

    if checkpoint := folder.checkpoint:
        if not (name := loading.class_of(checkpoint)[1]).endswith(GENERATING_CLASSES):
            raise ModelError(f"{checkpoint.path} is a {name}, which generates no text")
        model = loading.build(checkpoint, with_caches=True)
        return joining.mark_encoder(model) if any(spec.name == ENCODER_STATES for spec in model.outputs) else model
    model = load(folder.file)
    if all(spec.name != ENCODER_STATES for spec in model.inputs):
        return model
    if folder.encoder_file == folder.file or not folder.encoder_file.is_file():
        raise ModelError(f"{folder.file} needs an encoder, but there is no encoder_model.onnx beside it")
    return joining.join(load(folder.encoder_file), model)


def _split(model: Model) -> tuple[Model | None, Model]:
    """The encoder, if it has one, and the decoder."""

    @functools.cache
    def split() -> Any:
        from claret.session.tasks.generation import joining

        return joining.split(model)

    if all(spec.name not in (ENCODER_IDS, ENCODER_FEATURES) for spec in model.inputs):
        return None, model
    return remember(lambda: split()[0], "encoder", base=model), remember(lambda: split()[1], "decoder", base=model)


def takes_audio(model: Model) -> bool:
    return any(spec.name == ENCODER_FEATURES for spec in model.inputs)


class DecodingModel(TextModel):
    """A model that writes tokens one by one, with its generation settings."""

    def __init__(self, folder: Folder, model: Model, adapter: FilePath | None, options: dict[str, Any]) -> None:
        Decoder(model, folder)
        self._config = GenerationConfig(folder)
        super().__init__(folder, model, adapter, options)
        self.usage = Usage()
        self.context_length: int = folder.setting(*_CONTEXT_KEYS) or 2**31

    @functools.cached_property
    def end_ids(self) -> list[int]:
        """The tokens that end any text. The last is the one that training appends."""
        own = self.tokenizer.id_of("eos_token")
        return self._config.end_ids if own is None else [*self._config.end_ids, own]

    @property
    def all_end_ids(self) -> list[int]:
        """The tokens at which another runtime must stop, in a text or in a chat."""
        return list(dict.fromkeys([*self.end_ids, *self.tokenizer.turn_end_ids]))

    def _write(self, folder: FilePath, model: Model) -> None:
        from claret.session.tasks.generation import joining
        from claret.session.tasks.pipelines import checkpoint_folder

        changes = self._config.changes_for(self.all_end_ids)
        if self.folder.checkpoint:
            checkpoint_folder.write(model, folder, changes)
            return
        encoder, decoder = joining.split(model)
        models = {self.folder.file: decoder} | ({self.folder.encoder_file: encoder} if encoder else {})
        self.folder.write(folder, models, changes)

    def _open_runtime(self) -> Runtime:
        if not self._sessions:
            encoder, decoder = _split(self.model)
            interface = Decoder(decoder, self.folder)
            models = [(decoder, interface.caches), (encoder, None)] if encoder else [(decoder, interface.caches)]
            self._open(*models)
            self._runtime = Runtime(interface, self._sessions[0], self._sessions[1] if encoder else None)
        return self._runtime
