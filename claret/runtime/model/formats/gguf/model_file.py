"""A GGUF file that holds a model, as a checkpoint in the terms of transformers."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from claret.errors import ModelError
from claret.runtime.model.formats.gguf import container, rotary, settings
from claret.runtime.model.formats.gguf.layouts import Layout
from claret.runtime.model.formats.gguf.tokenizer import Vocabulary
from claret.runtime.model.formats.pretrained import CONFIG, Pretrained
from claret.runtime.model.mapping import check_readable, release_pages
from claret.runtime.model.payloads import Fetched, raw_of


def read(path: Path) -> Pretrained:
    """The file stands for its folder too, so that no file beside it counts. Its tokens are read at need."""
    file = container.read(path)
    config = settings.read_config(file)
    layout = Layout(config)

    def fetch(file_name: str) -> container.Stored:
        check_readable(raw := raw_of(file.tensors[file_name]))
        value = layout.from_file(file_name, file.tensors[file_name])
        release_pages(raw)
        return value

    makers: dict[str, Callable[[], Any]] = {}
    for file_name in file.tensors:
        if name := layout.model_name(file_name):
            makers[name] = functools.partial(fetch, file_name)
        elif file_name not in rotary.TENSORS.get(layout.architecture.name, ()):
            raise ModelError(f"{path} has the tensor {file_name!r:.80}, which a {layout.architecture.name} does not")
    for file_name, length in settings.zero_biases(file, config).items():
        makers[str(layout.model_name(file_name))] = functools.partial(np.zeros, length, np.float32)
    vocabulary = functools.cache(lambda: Vocabulary(file))
    embedded = {
        CONFIG: lambda: dict(config),
        "generation_config.json": lambda: settings.read_generation(file) | vocabulary().generation_settings(),
        "tokenizer_config.json": lambda: vocabulary().settings(),
        "tokenizer.json": lambda: vocabulary().tokenizer(),
    }
    return Pretrained(
        config, Fetched(makers), path, Path(os.path.abspath(path)), file.shards, embedded, layout.file_name
    )
