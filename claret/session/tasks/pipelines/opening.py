"""Opens the pipeline that suits a model and its data."""

import os
from pathlib import Path
from typing import Any

from claret.errors import InputError
from claret.runtime.model.files import FilePath
from claret.runtime.model.formats.text_files import format_suffix
from claret.runtime.model.model import Model, ModelSource
from claret.runtime.model.sources import locate, read_pretrained
from claret.session.architectures.loading import class_of
from claret.session.core.saved_models import open_model
from claret.session.data.image_input import takes_images
from claret.session.data.row_files import JSON_SUFFIXES
from claret.session.tasks.encoders.graph import STATES
from claret.session.tasks.generation.decoder import is_decoder
from claret.session.tasks.options import DataOptions
from claret.session.tasks.pipelines.decoding_model import GENERATING_CLASSES
from claret.session.tasks.pipelines.encoder import Encoder
from claret.session.tasks.pipelines.generator import Generator
from claret.session.tasks.pipelines.network import Network
from claret.session.tasks.pipelines.pipeline import Pipeline
from claret.session.tasks.pipelines.text_model import TextModel
from claret.session.tasks.pipelines.transcriber import Transcriber
from claret.session.tasks.text.folder import Folder, tokenizer_folder


def open_pipeline(
    source: ModelSource, data: Any, options: DataOptions, adapter: FilePath | None = None,
    checkpoint: Model | None = None, **session_options: Any,
) -> Pipeline:  # fmt: skip
    """A network that resumes from a `checkpoint` needs nothing of its source."""
    if isinstance(source, str | os.PathLike) and (options.text or is_text_job(source, data)):
        if session_options.keys() & {"trace", "dump"}:
            raise InputError("--trace and --dump take a model's input arrays, not texts")
        return open_text_model(source, adapter, **session_options)
    if adapter:
        raise InputError("--adapter is for text models; export any other with its adapters merged")
    return Network(checkpoint or open_model(source), **session_options)


def is_text_job(source: ModelSource, data: Any) -> bool:
    """A model with a tokenizer takes any data but arrays as text, so that a file it cannot read is refused by name."""
    if not isinstance(source, str | os.PathLike):
        return False
    suffix = format_suffix(Path(data)) if isinstance(data, str | os.PathLike) else ""
    if suffix in (".npz", ".npy"):
        return False
    if checkpoint := read_pretrained(file := locate(source)):
        return "vocab_size" in checkpoint.config or bool(tokenizer_folder(file))
    if suffix in JSON_SUFFIXES:  # whose rows may also list images
        return bool(tokenizer_folder(file)) or not takes_images(open_model(file))
    return bool(tokenizer_folder(file)) and any(spec.name == "input_ids" for spec in open_model(file).inputs)


def open_text_model(source: FilePath, adapter: FilePath | None = None, **options: Any) -> TextModel:
    folder = Folder(source)
    if folder.setting("model_type") == "whisper":
        return Transcriber(folder.file, adapter, **options)
    if folder.checkpoint:
        generates = class_of(folder.checkpoint)[1].endswith(GENERATING_CLASSES)
    else:
        model = open_model(folder.file)
        generates = is_decoder(model, folder) and model.outputs[0].name not in STATES
    return (Generator if generates else Encoder)(folder.file, adapter, **options)
