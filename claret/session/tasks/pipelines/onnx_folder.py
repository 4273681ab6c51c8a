"""Writes a checkpoint as a folder of ONNX files, with its tokenizer and settings."""

import copy
from pathlib import Path

from claret.errors import InputError
from claret.runtime.model.files import FilePath
from claret.runtime.model.model import Model
from claret.runtime.model.sources import encoder_beside
from claret.runtime.model.transforms.weight_storage import with_storage
from claret.session.architectures import loading
from claret.session.tasks.generation import genai, joining
from claret.session.tasks.pipelines.decoding_model import GENERATING_CLASSES, DecodingModel, read_model
from claret.session.tasks.text.folder import Folder

_USUAL_CONTEXT = 2048  # for a model that states none


def write(source: FilePath, target: FilePath, storage: str | None = None) -> None:
    """A decoder gets its caches and onnxruntime-genai's settings, and an encoder-decoder a file for each half."""

    def store(model: Model) -> Model:
        return with_storage(model, storage) if storage else model

    folder = Folder(source)
    if not folder.checkpoint:
        raise InputError(f"{source} is no checkpoint; end the name {target} in .onnx")
    if not loading.class_of(folder.checkpoint)[1].endswith(GENERATING_CLASSES):
        export = _with_file(folder, "model.onnx")
        export.write(target, {export.file: store(loading.build(folder.checkpoint))})
        return
    generator = DecodingModel(folder, read_model(folder), None, {})
    encoder, decoder = joining.split(generator.model)
    export = _with_file(folder, "decoder_model.onnx" if encoder else "model.onnx")
    export.check_target(target)
    models = {export.file: store(decoder)} | ({export.encoder_file: store(encoder)} if encoder else {})
    context = generator.context_length if generator.context_length < 2**31 else _USUAL_CONTEXT
    changes = {} if encoder else {genai.FILE: genai.genai_settings(decoder, export, generator.all_end_ids, context)}
    files = {}
    if not (tokenizer := folder.root / "tokenizer.json").is_file():
        files[tokenizer] = generator.tokenizer.library.to_str().encode()
    export.write(target, models, changes, files)


def _with_file(folder: Folder, name: str) -> Folder:
    """The folder as it would be with this ONNX file in place of its weights."""
    export = copy.copy(folder)
    export.file = folder.root / name
    export.encoder_file = folder.root / encoder_beside(Path(name))
    return export
