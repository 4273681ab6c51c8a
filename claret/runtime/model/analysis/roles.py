"""Gives each stored floating-point tensor a role and a reason.

A declared role stands. For the rest, `_RULES` lists the evidence, strongest first: the exporter's record, then
what the graph does with a tensor, then its values and its name. The first rule with a finding decides.
"""

import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import onnx

from claret.geometry import Array
from claret.runtime.model.analysis import value_patterns as patterns
from claret.runtime.model.analysis.torch_record import LITERAL, TorchRecord, argument_of
from claret.runtime.model.analysis.usage import Usage, is_initial_state, is_layer_weight, is_linear, kind_of
from claret.runtime.model.declarations import Role, declared_role, property_of
from claret.runtime.model.structure import Stored, Structure, Use
from claret.runtime.model.tensors import is_float
from claret.runtime.model.weights import Finding, Weight, final_uses, is_statistic

# What exporters call a tensor that has no name in the source code: a literal, or the result of folding.
_GENERATED_NAME = re.compile(
    r"^\d+$|^val_\d|^onnx::|(?<![a-z])const|scalar_tensor|lifted_tensor|/[xy](:\d+)?$", re.IGNORECASE
)
_TENSORFLOW_OPERAND = re.compile(r"/[xy]:\d+$")
_TENSORFLOW_FILL = re.compile(r"/(zeros|ones)(_like)?(_\d+)?(:\d+)?$")
# Words of the last part of a name, as people use them.
_PARAMETER_WORDS = {
    "alpha", "b", "beta", "bias", "cls", "emb", "embed", "embedding", "embeddings", "gamma", "lambda", "latents",
    "layer", "log", "logit", "lora", "original", "projection", "queries", "query", "table", "temperature", "token",
    "tokens", "w", "weight", "weights",
}  # fmt: skip
_BUFFER_WORDS = {"anchor", "anchors", "buffer", "cached", "mean", "priors", "running", "std", "stddev", "variance"}


def find_weights(skeleton: onnx.ModelProto, structure: Structure) -> dict[str, Weight]:
    """A session's own model lacks its weights' values, and may take a buffer for a parameter."""
    floats = {name: stored for name, stored in structure.stored.items() if is_float(stored.tensor)}
    usage = Usage(structure)
    has_initializers = _has_initializers(skeleton, structure, floats, usage)
    file = _File(usage, TorchRecord(skeleton.graph), is_from_pytorch(skeleton), has_initializers)
    return {name: Weight(name, x.tensor, functools.partial(_find_role, name, x, file)) for name, x in floats.items()}


def is_from_pytorch(skeleton: onnx.ModelProto) -> bool:
    return skeleton.producer_name == "pytorch"


def is_generated(name: str) -> bool:
    return bool(_GENERATED_NAME.search(name))


def _has_initializers(skeleton: onnx.ModelProto, structure: Structure, floats: dict[str, Stored], usage: Usage) -> bool:
    """Whether the exporter kept the weights in initializers. Some keep every weight in a Constant node.

    What was added later does not count. It declares itself, or else is a BatchNorm, is in the record of adapters, or
    follows the unnamed Identity that joins a head to its backbone.
    """
    guessed = {name: stored for name, stored in floats.items() if not declared_role(stored.tensor)}
    initializers = [name for name, stored in guessed.items() if stored.is_initializer]
    if not initializers or is_from_pytorch(skeleton):
        return bool(initializers)

    def count_layers(names: Iterable[str]) -> int:
        return sum(any(map(is_linear, usage.readers(name))) for name in names)

    if not (constant_layers := count_layers(guessed.keys() - initializers)):
        return True
    if constant_layers > max(count_layers(initializers), 2):  # more than a fixed filter, even if the Identity is gone
        return False
    adapters = property_of(skeleton, "claret.lora")
    head = set(itertools.dropwhile(lambda op: op.op_type != "Identity" or op.proto.name, structure.ops))
    return not all(
        json.dumps(name) in adapters
        or not guessed[name].tensor.dims
        or all(op in head or op.op_type == "BatchNormalization" for op, _ in usage.uses[name])
        for name in initializers
    )


@dataclass(frozen=True)
class _File:
    usage: Usage
    record: TorchRecord
    is_from_pytorch: bool  # whose initializers are parameters and buffers alike
    has_initializers: bool


@dataclass(frozen=True)
class _Tensor:
    name: str
    stored: Stored
    file: _File
    readers: list[Use]

    @functools.cached_property
    def values(self) -> Array:
        return patterns.stored_values(self.stored)

    @functools.cached_property
    def sample(self) -> Array:
        return patterns.sample_of(self.values)

    @functools.cached_property
    def words(self) -> set[str]:
        last = re.split("[./]", re.sub(r"(\.\d+)+$", "", self.name))[-1]
        words = set(re.findall("[a-z]+", last.lower()))
        return words if self.is_vector else words - {"b"}  # a matrix B is no bias

    @functools.cached_property
    def is_in_layer(self) -> bool:
        return any(is_linear(use) or is_layer_weight(use) for use in self.readers)

    @property
    def is_single(self) -> bool:
        return math.prod(self.stored.tensor.dims) == 1

    @property
    def is_vector(self) -> bool:
        return sum(extent > 1 for extent in self.stored.tensor.dims) <= 1

    @property
    def is_module_state(self) -> bool:
        """Whether it was a parameter or a buffer of a PyTorch module."""
        return self.file.is_from_pytorch and self.stored.is_initializer and not is_generated(self.name)

    @property
    def is_filler(self) -> bool:
        """Whether it looks like what the dynamo exporter fills in for an input that a call did not have."""
        return self.name.startswith("val_") and patterns.is_uniform(self.sample)

    @property
    def is_setting(self) -> bool:
        uses = final_uses(self.name, self.file.usage.uses)
        return bool(uses) and all(self.file.usage.is_setting(use, self.is_single) for use in uses)

    def is_only(self, test: Callable[[Use], bool]) -> bool:
        return bool(self.readers) and all(map(test, self.readers))


def _find_role(name: str, stored: Stored, file: _File) -> Finding:
    if role := declared_role(stored.tensor):
        return Finding(role, f"declared as a {role.name.lower()}")
    tensor = _Tensor(name, stored, file, file.usage.readers(name))
    return next(finding for rule in _RULES if (finding := rule(tensor)))


def _statistic(x: _Tensor) -> Finding | None:
    if any(map(is_statistic, final_uses(x.name, x.file.usage.uses))):
        return Finding(Role.STATISTIC, "BatchNorm's running mean or variance")
    return None


def _constant_node(x: _Tensor) -> Finding | None:
    if not x.stored.is_initializer and (x.file.has_initializers or not x.stored.tensor.dims or x.is_setting):
        return Finding(Role.CONSTANT, "a literal in a Constant node")
    return None


def _additive_mask(x: _Tensor) -> Finding | None:
    """Even where it was declared as a parameter, since weight decay would turn an infinity into NaN."""
    if x.is_in_layer or not patterns.is_additive_mask(x.sample):
        return None
    # The exporter may have folded a learned position bias into it.
    sources = x.file.record.sources(x.name)
    is_guess = len(set(x.sample.tolist())) > 2 if sources is None else any(map(x.file.record.is_parameter, sources))
    return Finding(Role.SETTING if x.is_single else Role.BUFFER, "a mask", is_guess)


def _exporter_record(x: _Tensor) -> Finding | None:
    if not (record := x.file.record):
        return None
    sources = record.sources(x.name)
    if sources != [x.name] and (sources is not None or is_generated(x.name)):
        # Folding also lists tensors that gave only their shape, and misses those that were merged away.
        arguments = [argument_of(*use) for use in x.file.usage.uses.get(x.name, ())]
        if arguments and all(argument == LITERAL for argument in arguments):
            sources = []
        elif not sources:
            sources = [record.names[argument] for argument in arguments if argument in record.names] or sources
    if sources is None:
        return None
    if not sources:
        return Finding(Role.SETTING if x.is_single else Role.BUFFER, "the exporter computed it from literals")
    parameters = list(filter(record.is_parameter, sources))
    role, origin = (Role.PARAMETER, parameters[-1]) if parameters else (Role.BUFFER, sources[0])
    if parameters and not x.is_in_layer and patterns.is_sinusoidal(x.values):
        # The record does not say whether a parameter requires a gradient. An Embedding of sinusoids seldom does.
        role = Role.BUFFER if origin.endswith(".weight") else Role.PARAMETER
        return Finding(role, "a table of sines and cosines that was declared as a parameter", is_guess=True)
    if parameters and record.is_computed(x.name):
        return Finding(role, f"computed from the parameter {origin}", is_computed=True)
    kind = role.name.lower()
    return Finding(role, f"the exporter lists it as a {kind}" if origin == x.name else f"from the {kind} {origin}")


def _setting(x: _Tensor) -> Finding | None:
    if x.is_only(x.file.usage.is_quantization_scale):
        return Finding(Role.SETTING, "a quantization scale")
    if not x.is_setting:
        return None
    kinds = {kind_of(op) for op, _ in x.readers}
    if kinds <= {"Add", "Max"}:
        return Finding(Role.SETTING, "an epsilon")
    may_be_learned = x.is_module_state and kinds <= {"Clip", "Pow"}
    return Finding(Role.SETTING, f"a setting of {min(kinds)}", may_be_learned)


def _frequencies(x: _Tensor) -> Finding | None:
    if not x.is_only(x.file.usage.makes_angles):
        return None
    if x.is_vector and patterns.are_frequencies(x.sample):
        return Finding(Role.BUFFER, "frequencies of sines and cosines")
    if x.is_module_state and not x.words & _PARAMETER_WORDS:  # such as random Fourier features
        return Finding(Role.BUFFER, "frequencies of sines and cosines", is_guess=True)
    return None


def _named_buffer(x: _Tensor) -> Finding | None:
    if x.name.endswith("final_logits_bias"):  # of BART and its relatives
        return Finding(Role.BUFFER, "named as a buffer")
    is_learned = x.words & _PARAMETER_WORDS or any(map(is_layer_weight, x.readers))
    if x.words & _BUFFER_WORDS and not is_learned:
        is_plain = "buffer" in x.words or x.is_only(x.file.usage.standardizes_input)
        return Finding(Role.BUFFER, "named as a buffer or as statistics of the data", is_guess=not is_plain)
    return None


def _initial_state(x: _Tensor) -> Finding | None:
    """Exporters store equal literals once, so other nodes may read it too."""
    usage = x.file.usage
    if x.is_module_state or any(map(is_layer_weight, x.readers)):
        return None
    if any(map(is_initial_state, x.readers)) and patterns.is_uniform(x.sample):
        is_also_bias = not x.is_single and any(map(usage.follows_layer, x.readers))
        if not is_also_bias and (not x.sample.any() or not x.words & _PARAMETER_WORDS):
            return Finding(Role.BUFFER, f"an initial state of {'one number' if x.sample.any() else 'zeros'}")
    if x.words & _PARAMETER_WORDS:
        return None
    if x.is_single and usage.is_repeated(x.name) and (is_generated(x.name) or not x.sample.any()):
        return Finding(Role.SETTING, "a literal that fills a tensor")
    if (_TENSORFLOW_FILL.search(x.name) or any(map(usage.is_layer_input, x.readers))) and patterns.is_uniform(x.sample):
        return Finding(Role.BUFFER, "a tensor that is filled with one number")
    return None


def _layer_weight(x: _Tensor) -> Finding | None:
    if use := next(filter(is_layer_weight, x.readers), None):
        if kind_of(use[0]).endswith("Normalization") and x.is_filler:
            return Finding(Role.BUFFER, "ones or zeros for a normalization without parameters")
        return Finding(Role.PARAMETER, f"a weight of {kind_of(use[0])}")
    if use := next(filter(is_linear, x.readers), None):
        # A fixed filter or projection looks the same, but for its name.
        is_guess = x.is_module_state and not x.words & _PARAMETER_WORDS
        return (is_guess and _round_numbers(x)) or Finding(Role.PARAMETER, f"a weight of {kind_of(use[0])}", is_guess)
    return None


def _fixed_table(x: _Tensor) -> Finding | None:
    if (not x.is_vector or "mask" in x.words) and patterns.is_binary_mask(x.sample):
        return Finding(Role.BUFFER, "a mask")
    if not x.is_vector and patterns.is_sinusoidal(x.values):
        return Finding(Role.BUFFER, "a table of sines and cosines", is_guess=bool(x.words & _PARAMETER_WORDS))
    return None


def _bias(x: _Tensor) -> Finding | None:
    if x.is_vector and x.stored.tensor.dims and not x.is_module_state and x.is_only(x.file.usage.follows_layer):
        is_literal = _TENSORFLOW_OPERAND.search(x.name)
        return None if is_literal else Finding(Role.PARAMETER, "a layer's bias or scale", is_guess=x.is_filler)
    return None


def _literal(x: _Tensor) -> Finding | None:
    if (x.is_single and is_generated(x.name)) or x.is_filler or _TENSORFLOW_OPERAND.search(x.name):
        # The older exporter keeps its literals in Constant nodes, and gives this name to what it folds.
        is_folded = x.file.is_from_pytorch and x.name.startswith("onnx::")
        return Finding(Role.SETTING, "a literal, by its name", is_guess=is_folded)
    return None


def _named_parameter(x: _Tensor) -> Finding | None:
    if not (words := x.words & _PARAMETER_WORDS):
        return None
    may_be_fixed_scores = x.is_module_state and words == {"bias"} and not x.is_vector  # as in ALiBi
    return Finding(Role.PARAMETER, "named as a parameter", may_be_fixed_scores)


def _scale(x: _Tensor) -> Finding | None:
    usage = x.file.usage
    if x.is_single and x.is_only(usage.scales_attention) and patterns.is_root_of_size(x.sample):
        return Finding(Role.SETTING, "an attention scale", is_guess=x.is_module_state)
    if x.is_single and x.is_only(lambda use: use[0].op_type in ("Mul", "Div")) and patterns.is_pixel_range(x.sample):
        return Finding(Role.SETTING, "the range of a pixel")
    has_colours = x.file.is_from_pytorch and tuple(x.stored.tensor.dims[-3:]) == (3, 1, 1)
    if x.is_vector and x.is_only(usage.rescales_input if has_colours else usage.standardizes_input):
        return Finding(Role.BUFFER, "it standardizes an input", is_guess=True)
    return None


def _round_numbers(x: _Tensor) -> Finding | None:
    if x.file.is_from_pytorch and patterns.are_round(x.sample):
        return Finding(Role.BUFFER, "it holds only round numbers", is_guess=True)
    return None


def _anything_else(x: _Tensor) -> Finding:
    is_guess = bool(x.readers) and (x.file.is_from_pytorch or x.is_single)
    return Finding(Role.PARAMETER, "nothing marks it as fixed", is_guess)


_RULES: tuple[Callable[[_Tensor], Finding | None], ...] = (
    _statistic,
    _constant_node,
    _additive_mask,
    _exporter_record,
    _setting,
    _frequencies,
    _named_buffer,
    _initial_state,
    _layer_weight,
    _fixed_table,
    _bias,
    _literal,
    _named_parameter,
    _scale,
    _round_numbers,
    _anything_else,
)
