"""Writes a language model as one GGUF file: its settings, its tokenizer and its weights."""

import functools
import math
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from claret.errors import InputError, warn
from claret.geometry import Array
from claret.runtime.model.files import FilePath, check_writable
from claret.runtime.model.formats import pretrained
from claret.runtime.model.formats.gguf import container, rotary, settings
from claret.runtime.model.formats.gguf.container import Entry, GgufFile
from claret.runtime.model.model import Model
from claret.session.architectures import gguf_weights, saving
from claret.session.tasks.generation.config import GenerationConfig
from claret.session.tasks.text.folder import Folder
from claret.session.training.session import TrainSession
from claret.storage import STORAGE_TYPES

if TYPE_CHECKING:
    from claret.session.tasks.text.tokenizer import Tokenizer

_VOCABULARIES = "tokenizer.json", "tokenizer.model", "vocab.json"


def write(model: Model, path: FilePath, storage: str | None = None, tokenizer: "Tokenizer | None" = None) -> None:
    """Write the file. Without a `tokenizer`, it is that of the checkpoint which the model was read from."""
    container.write(path, *prepare(model, path, storage, tokenizer))


def prepare(
    model: Model, path: FilePath, storage: str | None = None, tokenizer: "Tokenizer | None" = None
) -> tuple[dict[str, Any], dict[str, Entry]]:
    """The metadata and the lazy tensors. All that would keep the file from being written is refused here."""
    check_writable(path)
    model.extras.origin.check_unneeded(path)
    exported = gguf_weights.GgufWeights(model, storage)
    tensors = exported.entries()
    folder = tokenizer.folder if tokenizer else _source_of(model)
    if folder and container.is_gguf(folder.file):
        metadata, tables = _copy_settings(container.read(folder.file))
    else:
        metadata, tables = _convert_settings(exported.config)
        metadata["tokenizer.ggml.model"] = "none"
    if folder and ("tokenizer.ggml.tokens" in metadata or _has_vocabulary(folder)):
        metadata |= _text_metadata(folder, tokenizer, metadata, exported.config["vocab_size"])
    else:
        warn(f"the model has no tokenizer, so {path} will take only the ids of tokens")
    metadata |= {"general.file_type": _file_type(tensors), "general.quantization_version": np.uint32(2)}
    for name, table in tables.items():
        tensors[name] = Entry(table.shape, STORAGE_TYPES["float32"], functools.partial(np.asarray, table, np.float32))
    return metadata, tensors


def check_run(trainer: TrainSession, output: FilePath | None, adapter: FilePath | None) -> None:
    """Refuse before the first step to train what its GGUF files could not hold."""
    model = trainer._core.model
    if container.has_gguf_suffix(output):
        gguf_weights.check_merging(model)
    if adapter and container.has_gguf_suffix(adapter):
        check_writable(adapter)
        gguf_weights.check_adapter(model, trainer.trainable)


def _source_of(model: Model) -> Folder | None:
    folder = saving.source_folder(model)
    file = saving.source_gguf(model) or (folder and pretrained.weights_in(folder))
    return Folder(file) if file else None


def _has_vocabulary(folder: Folder) -> bool:
    return any((folder.root / name).is_file() for name in _VOCABULARIES)


def _copy_settings(source: GgufFile) -> tuple[dict[str, Any], dict[str, Array]]:
    """Training changes none, and a copy keeps what claret has no use for, such as the licence."""
    names = rotary.TENSORS.get(source.metadata["general.architecture"], ())
    return dict(source.metadata), {name: np.asarray(source.tensors[name]) for name in names if name in source.tensors}


def _convert_settings(config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Array]]:
    try:
        metadata, tables = settings.write_config(config)
    except ValueError as error:
        raise InputError(
            f"cannot write this {config['model_type']} as GGUF: llama.cpp has none with {error}"
        ) from error
    return metadata | {"general.type": "model"}, tables


def _text_metadata(
    folder: Folder, tokenizer: "Tokenizer | None", known: Mapping[str, Any], size: int
) -> dict[str, Any]:
    from claret.session.tasks.text.gguf_tokenizer import end_metadata, tokenizer_metadata
    from claret.session.tasks.text.tokenizer import Tokenizer

    tokenizer = tokenizer or Tokenizer(folder)
    metadata = {}
    if "tokenizer.ggml.tokens" not in known:
        metadata = tokenizer_metadata(tokenizer, size, folder.root)
        metadata |= settings.write_generation(folder.json("generation_config.json"))
    ends = [*GenerationConfig(folder).end_ids, *tokenizer.turn_end_ids]
    return metadata | end_metadata(GgufFile(folder.root, {**known, **metadata}, {}, []), list(dict.fromkeys(ends)))


def _file_type(tensors: Mapping[str, Entry]) -> np.uint32:
    """The type of most of the layers' weights. Programs show it, and compute nothing by it."""
    from gguf import LlamaFileType

    sizes = Counter[str]()
    for name, entry in tensors.items():
        sizes[entry.storage.gguf_name] += math.prod(entry.shape) if name.startswith("blk.") else 0
    usual = sizes.most_common(1)[0][0]
    names = f"MOSTLY_{usual}", f"MOSTLY_{usual}_M", "ALL_F32"
    return np.uint32(next(LlamaFileType[name] for name in names if name in LlamaFileType.__members__))
