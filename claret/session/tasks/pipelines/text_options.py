"""Checks the training options of a text model, and chooses what trains and at which rate."""

import fnmatch
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from claret.errors import InputError, warn
from claret.runtime.model.formats.gguf.container import has_gguf_suffix
from claret.runtime.model.model import Model
from claret.session.tasks.options import TrainOptions, as_list
from claret.session.tasks.pipelines import checkpoint_folder, gguf_output
from claret.session.tasks.text.folder import Folder
from claret.session.tasks.text.tokenizer import Tokenizer
from claret.session.training import lora
from claret.storage import storage_type

_LORA_RATE = 2e-4
_FULL_RATE = 5e-5


def check(options: TrainOptions, model: Model, folder: Folder, tokenizer: Tokenizer) -> None:
    """Refuse options that are for other models, and outputs that could not be written."""
    if options.augment or options.flip or options.restore_batch_norm:
        raise InputError("--augment, --flip and --restore-batch-norm are for images")
    if options.output and has_gguf_suffix(options.output):
        gguf_output.prepare(model, options.output, tokenizer=tokenizer)
    elif options.output:
        output = Path(options.output)
        if output.suffix.lower() in (".onnx", ".claret"):
            raise InputError(f"a text model is written as a folder, with its tokenizer; try --output {output.stem}")
        if folder.checkpoint:
            checkpoint_folder.check_target(model, output)
        else:
            folder.check_target(output)
    for target in (Path(x) for x in (options.output, options.adapter) if x and not has_gguf_suffix(x)):
        nearest = next(x for x in (target, *target.absolute().parents) if x.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"cannot write the folder {target}: {nearest} is a file, or read-only")


def choose(options: TrainOptions, model: Model, prefers_lora: bool) -> dict[str, Any]:
    chosen: dict[str, Any] = {}
    has_adapters = options.lora or lora.adapter_names(model)
    if not has_adapters:
        is_asked = options.adapter or options.lora_rank or options.lora_alpha or options.lora_dropout
        if is_asked or (options.trainable is None and (prefers_lora or _is_quantized(model, options.weights))):
            chosen["lora"] = lora.ALL_LINEAR
        elif fixed := _quantized_choices(options, model):
            chosen["lora"] = fixed
            warn(f"{len(fixed)} layers that `trainable` names are quantized, so LoRA adapters train beside them")
    if options.lr is None and isinstance(options.optimizer, str):
        chosen["lr"] = _LORA_RATE if has_adapters or chosen else _FULL_RATE
    return chosen


def _quantized_choices(options: TrainOptions, model: Model) -> list[str]:
    """The nodes of the quantized layers that `trainable` asks for and `freeze` does not."""

    def is_among(names: list[str], patterns: Sequence[str] | None) -> bool:
        return any(fnmatch.filter(names, pattern) for pattern in as_list(patterns))

    chosen = []
    for layer in lora.quantized_layers(model) if options.trainable else ():
        names = [layer.weight, *(f"{part.module}.weight" for part in layer.parts)]
        if is_among(names, options.trainable) and not is_among(names, options.freeze):
            chosen.append(layer.op.name)
    return chosen


def _is_quantized(model: Model, held_as: str | None) -> bool:
    return model.is_quantized or bool(held_as and storage_type(held_as).is_quantized)
