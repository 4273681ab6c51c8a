"""Where a graph holds the parameters of the PyTorch model that it was exported from."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from claret.geometry import Array, Shape
from claret.runtime.model.analysis.layers import EMBEDDINGS, EXACT, PACKED, Finder, Layer, Part, permutation
from claret.runtime.model.analysis.roles import is_generated
from claret.runtime.model.model import Model
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.transforms.lora.record import stacks_of

CLASSIFIERS = ("classifier", "pre_classifier", "score")
ATTACHED_HEAD = "head"  # as `nn.attach` names it

_HEADS = (*CLASSIFIERS, ATTACHED_HEAD, "lm_head", "proj_out", "cls", "qa_outputs")
_CALL_NUMBER = re.compile(r"_\d+(?=\.|$)")

# onnxruntime-genai's builder gives every family the names of a Llama. These tables lead back to transformers' names.
_BUILDERS_NODE = re.compile(r"/model/layers\.\d+/attn/")
_BUILDERS_WEIGHTS = {
    r"\.attn\.": ".self_attn.",
    r"\.Add\.bias$": ".bias",
    r"_norm\.layernorm\.": "_norm.",
    r"layers\.\d+\.final_norm_layernorm": "norm",
}
_FAMILY_NAMES = {
    "phi": {"self_attn.o_proj": "self_attn.dense", "model.norm.": "model.final_layernorm."},
    "lfm2": {
        "self_attn.o_proj": "self_attn.out_proj",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
        "mlp.up_proj": "feed_forward.w3",
    },
}
_PACKED_FAMILIES = ("phi3", "phi3v")
_REARRANGED_FAMILIES = ("chatglm", "granitemoehybrid", "internlm2", "phi3small")  # no table leads back
_FAMILIES_WITH_SHIFTED_NORMS = ("gemma", "nemotron", "qwen3_5")  # stored as 1 + weight


def is_from_builder(model: Model) -> bool:
    return any(_BUILDERS_NODE.match(op.name) for op in model.structure.ops)


def is_head(name: str) -> bool:
    return name.partition(".")[0] in _HEADS


@dataclass(frozen=True)
class Parameter:
    """One of PyTorch's, as a stored weight or a part of one."""

    weight: str
    shape: Shape  # in PyTorch
    is_transposed: bool = False
    rows: tuple[int, ...] = ()  # the first and the end, within a packed layer
    is_plain: bool = True  # neither quantized nor computed
    is_named: bool = True  # the file tells PyTorch's name for it

    def view(self, stored: Array) -> Array:
        """The parameter in PyTorch's layout, sharing the memory."""
        whole = stored.T if self.is_transposed else stored
        return whole[slice(*self.rows)] if self.rows else whole


class Parameters:
    """A model's parameters and layers, by the names that its graph suggests.

    Attributes:
        layers: By module, every use of it.
        widths: By module, the number of its outputs.
    """

    def __init__(self, model: Model, family: str = "") -> None:
        """`family` is transformers' model_type."""
        self.editor = Editor(model)
        self._family = family
        self._finder = Finder(self.editor.model.structure)
        self._is_built = is_from_builder(model)
        self.layers = dict[str, list[Layer]]()
        self.widths = dict[str, int]()
        self.by_name: dict[str, Parameter] = {}
        for layer in self._finder.layers(self.editor.ops):
            for part in layer.parts:
                self.layers.setdefault(part.module, []).append(layer)
                self.by_name[f"{part.module}.weight"] = self._matrix(layer, part)
                self.widths[part.module] = layer.width_of(part)
        for module, stacks in stacks_of(model).items():  # a node without a name goes by its output, now renamed
            up_shape = model.weights[stacks[0][0].up].shape
            self.widths[module] = up_shape[1 if len(up_shape) == 2 else 0]
        matrices = {x.weight for x in self.by_name.values()}
        for name, weight in model.weights.items():
            if name not in matrices and ".lora_" not in name:
                self.by_name = self._others(name, weight.shape) | self.by_name
        self._sharers = defaultdict[tuple[str, Shape], list[str]](list)
        for name, x in self.by_name.items():
            self._sharers[x.weight, x.rows].append(name)

    @property
    def has_pytorchs_layers(self) -> bool:
        return not (self._is_built and self._family in _REARRANGED_FAMILIES)

    def sharers(self, name: str) -> list[str]:
        """All parameters that are stored as the same numbers as this one, itself among them."""
        x = self.by_name[name]
        aliases = (op.outputs[0] for op, _ in self._finder.uses[x.weight] if op.op_type == "Identity")
        is_matrix = name.removesuffix(".weight") in self.layers
        return [*self._sharers[x.weight, x.rows], *([] if is_matrix else aliases)]

    def places(self, name: str) -> list[str]:
        """The parameters here that make up PyTorch's of this name, in order. Empty if the graph lacks any."""
        tables = _FAMILY_NAMES.values() if self._is_built else ()
        for spelling in (name, *(name.replace(theirs, ours) for x in tables for ours, theirs in x.items())):
            module, _, last = spelling.rpartition(".")
            parent, dot, child = module.rpartition(".")
            for names in [spelling], [f"{parent}{dot}{part}.{last}" for part in PACKED.get(child, ())]:
                if names and all(x in self.by_name or x.removesuffix(".weight") in self.widths for x in names):
                    return names
        return []

    def pytorch_name(self, name: str) -> str:
        """The reverse of `places`."""
        for ours, theirs in _FAMILY_NAMES.get(self._family, {}).items() if self._is_built else ():
            name = name.replace(ours, theirs)
        module, _, last = name.rpartition(".")
        parent, dot, child = module.rpartition(".")
        if self._is_built:
            is_packed = self._family in _PACKED_FAMILIES
        else:
            is_packed = any(len(layer.parts) > 1 for layer in self.layers.get(module, ()))
        packed = next((x for x, parts in PACKED.items() if child in parts), None)
        return f"{parent}{dot}{packed}.{last}" if packed and is_packed else name

    def uses_of(self, module: str) -> list[str]:
        """All names of a module. TorchScript's exporter numbers it each time that it is called again."""
        weight = self.by_name.get(f"{module}.weight")
        names = [x.removesuffix(".weight") for x in self._sharers[weight.weight, weight.rows]] if weight else [module]
        return [
            x for x in names if x == module or _CALL_NUMBER.sub("", x) == module or _CALL_NUMBER.sub("", module) == x
        ]

    def _matrix(self, layer: Layer, part: Part) -> Parameter:
        op = layer.op
        shape = layer.shape
        flips = sum(step.op_type == "Transpose" and permutation(step, 2) == [1, 0] for step in layer.path)
        is_flipped = bool((flips + op.attributes.get("transB", 0)) % 2)
        if not (layer.is_conv1d or layer.kind in ("Conv", *EMBEDDINGS)):
            shape = (layer.width_of(part), shape[0])
            is_flipped = not is_flipped
        is_plain = not layer.is_quantized and all(step.op_type in EXACT for step in layer.path)
        is_plain &= op.attributes.get("alpha", 1) == 1 and not layer.has_folded_norm
        return Parameter(layer.weight, shape, is_flipped, part.columns, is_plain, layer.is_named)

    def _others(self, weight: str, shape: Shape) -> dict[str, Parameter]:
        """A bias, or a norm's weight."""
        name = weight
        for pattern, replacement in _BUILDERS_WEIGHTS.items() if self._is_built else ():
            name = re.sub(pattern, replacement, name)
        may_be_shifted = self._is_built and (not self._family or self._family.startswith(_FAMILIES_WITH_SHIFTED_NORMS))
        if is_generated(name) or (may_be_shifted and name.endswith("norm.weight")):
            return {}
        module, _, last = name.rpartition(".")
        parent, _, child = module.rpartition(".")
        packed = self.layers.get(f"{parent}.{PACKED[child][0]}", []) if child in PACKED and last == "bias" else []
        parts = _columns_by_module(packed[0]) if packed else {}
        split = {f"{x}.bias": Parameter(weight, (end - start,), rows=(start, end)) for x, (start, end) in parts.items()}
        return split or {name: Parameter(weight, shape)}


def _columns_by_module(layer: Layer) -> Mapping[str, tuple[int, ...]]:
    return {part.module: part.columns for part in layer.parts if part.columns}
