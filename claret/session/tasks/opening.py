"""Tells a text model from others, and a language model from an encoder."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from claret.runtime.model.files import FilePath
from claret.runtime.model.model import load
from claret.runtime.model.sources import locate
from claret.session.data import rows
from claret.session.tasks.text.folder import Folder, tokenizer_folder

if TYPE_CHECKING:
    from claret.session.tasks.language_model import LanguageModel
    from claret.session.tasks.text_encoder import TextEncoder


def is_text_job(source: FilePath, data: Path) -> bool:
    if data.suffix.lower() in rows.JSON_SUFFIXES:
        return True
    return (
        data.suffix.lower() in rows.SUFFIXES
        and bool(tokenizer_folder(locate(source)))
        and any(spec.name == "input_ids" for spec in load(source).inputs)
    )


def open_text_model(source: FilePath, adapter: FilePath | None = None, **options: Any) -> "LanguageModel | TextEncoder":
    # Every `claret run` and `claret train` asks is_text_job, but only a text job needs tokenizers and jinja2.
    from claret.session.tasks.encoders.graph import STATES
    from claret.session.tasks.generation.decoder import is_decoder
    from claret.session.tasks.language_model import LanguageModel
    from claret.session.tasks.text_encoder import TextEncoder

    folder = Folder(source)
    model = load(folder.file)
    generates = is_decoder(model, folder) and model.outputs[0].name not in STATES
    return (LanguageModel if generates else TextEncoder)(folder.file, adapter, **options)
