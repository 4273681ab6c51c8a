"""What a run's answers depend on beside its rows, so that `--resume` can tell that it is the same run."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import xxhash

from claret.errors import InputError
from claret.session.tasks.options import EvaluateOptions, GenerationOptions, TrainOptions
from claret.session.tasks.pipelines.pipeline import Pipeline
from claret.session.tasks.pipelines.text_model import TextModel

_FILES = (
    "config.json", "generation_config.json", "genai_config.json", "preprocessor_config.json", "processor_config.json",
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json",
)  # fmt: skip
_FREE = "batch_size", "task", "split", "encoding", "labels"  # they change no answer, or show in the rows


def describe_run(pipeline: Pipeline, options: TrainOptions, generation: GenerationOptions) -> dict[str, Any]:
    """As JSON has it. The model is known by its contents, so it may move, but not be trained again in its place."""
    chosen = {x.name: getattr(options, x.name) for x in fields(EvaluateOptions) if x.name not in _FREE} | vars(
        generation
    )
    chosen |= {"precision": options.session.get("precision", "float32"), "weights": options.session.get("weights")}
    model = pipeline.model
    base = pipeline.base_model if isinstance(pipeline, TextModel) else model
    description = {
        "options": {name: x for name, x in chosen.items() if x not in (None, [], ())},
        "model": base.digest,
        "adapter": None if model is base else model.digest,
        "files": {name: digest for name in _FILES if (digest := _hash_settings(pipeline, name))},
    }
    return dict(json.loads(json.dumps(description, default=str)))


def hash_contents(contents: Path | bytes) -> str:
    """Tells a file from another of the same name."""
    if isinstance(contents, bytes):
        return xxhash.xxh3_64_hexdigest(contents)
    digest = xxhash.xxh3_64()
    try:
        with contents.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    except OSError as error:
        raise InputError(f"cannot read {contents}: {error.strerror or error}") from error
    return digest.hexdigest()


def _hash_settings(pipeline: Pipeline, name: str) -> str | None:
    if not isinstance(pipeline, TextModel):
        file = pipeline.model.extras.origin.settings_file(name)
        return hash_contents(file) if file else None
    folder = pipeline.folder
    if text := folder.embedded_text(name):
        return hash_contents(text.encode())
    return hash_contents(folder.root / name) if (folder.root / name).is_file() else None
