"""The LoRA option, and the layers that its patterns choose."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from claret.errors import InputError
from claret.runtime.model.analysis.layers import EMBEDDINGS, Finder, Layer, Part
from claret.runtime.model.formats.peft_folder import scores_tokens
from claret.runtime.model.model import Model
from claret.runtime.model.transforms.lora.adding import Place, Request
from claret.runtime.model.transforms.lora.record import adapters_of
from claret.session.core.options import check_real, check_whole
from claret.session.training.selection import matches

ALL_LINEAR = "all-linear"


@dataclass(frozen=True)
class LoRA:
    """Low-rank adapters, for the `lora` argument of a TrainSession.

    An adapter adds `alpha / rank` times the product of two thin matrices to its layer.

    Args:
        targets: Glob patterns over the names of matmul, convolution and fused attention nodes, of their weights, or of
            their PyTorch modules. A module's last name, such as "q_proj", serves too, and "all-linear" stands for
            every matmul but the one that makes the logits. An embedding is chosen only by a name without wildcards.
        rank: The width of the thin matrices.
        alpha: By default the rank.
        dropout: The share of an adapter's inputs that a training step drops.

    Example:
        >>> lora = claret.LoRA("dense1*", rank=2, alpha=4)
        >>> claret.TrainSession("model.onnx", lora=lora).trainable
        ['dense1.weight.lora_A', 'dense1.weight.lora_B']
    """

    targets: Sequence[str] | str
    rank: int = 8
    alpha: float | None = None
    dropout: float = 0.0


def adapter_names(model: Model) -> list[str]:
    return list(dict.fromkeys(name for adapter in adapters_of(model) for name in (adapter.down, adapter.up)))


def quantized_layers(model: Model) -> list[Layer]:
    """The layers that only an adapter can change."""
    finder = Finder(model.structure)
    return [x for x in finder.layers(list(model.structure.main.walk())) if x.is_quantized and x.kind not in EMBEDDINGS]


def request_for(lora: LoRA, random: np.random.Generator) -> Request:
    if not isinstance(lora, LoRA):
        raise InputError(f"lora must be a claret.LoRA, but is {lora!r}")
    rank = check_whole("rank", lora.rank, 1)
    scale = 1.0 if lora.alpha is None else check_real("alpha", lora.alpha) / rank
    dropout = check_real("dropout", lora.dropout, below=1)
    return Request(functools.partial(_choose, lora.targets), rank, scale, dropout, random)


def _choose(targets: Sequence[str] | str, layers: list[Layer], finder: Finder) -> set[Place]:
    def names_of(layer: Layer, part: Part) -> list[str]:
        names = [*layer.names, part.module, part.module.rpartition(".")[2]]
        if layer.kind in EMBEDDINGS:
            return [name for name in names if name in patterns]
        is_inner = layer.kind != "Conv" and finder.uses[layer.op.outputs[0]] and not scores_tokens(part.module)
        return [*names, ALL_LINEAR] if is_inner else names

    places = [((x.identity, part.columns), x, part) for x in layers for part in x.parts]
    patterns = [targets] if isinstance(targets, str) else list(targets)
    chosen = set[Place]()
    known = list(dict.fromkeys(name for _, layer, part in places for name in names_of(layer, part)))
    for pattern, found in matches("LoRA", patterns, known, "MatMul, Gemm or Conv with a weight").items():
        names = set(found) - {ALL_LINEAR} if pattern != ALL_LINEAR else {pattern}
        chosen |= {place for place, layer, part in places if not names.isdisjoint(names_of(layer, part))}
    return chosen
