"""What PyTorch's dynamo exporter records in a file about the program's tensors.

The graph's metadata lists the parameters and buffers. A tensor that was folded lists what it was computed from. Each
node holds the PyTorch call that it came from, which still names a parameter that was merged with another or dropped.
"""

import re

import onnx

from claret.runtime.model.declarations import property_of
from claret.runtime.model.structure import Op

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_CALL = "pkg.torch.onnx.fx_node"
_SCOPES = "pkg.torch.onnx.name_scopes"

_KIND = r"(?P<kind>PARAMETER|BUFFER|CONSTANT_TENSOR)"
_SIGNATURE_ENTRIES = (
    re.compile(rf"^\s*(?P<argument>\w+): {_KIND} target='(?P<name>[^']*)'", re.MULTILINE),
    re.compile(rf"InputKind\.{_KIND}: \d+>, arg=TensorArgument\(name='(?P<argument>\w+)'\), target='(?P<name>[^']*)'"),
)
_CALL_PARTS = re.compile(r"target=torch\.ops\.aten\.(\w+)[.\w]*\]\(args = \((.*)\), kwargs")
_CALL_NAME = re.compile(r"%(\w+) :")
_QUOTED = re.compile(r"'([^']*)'")

# A value is named after the function that made it.
_FILLING = re.compile(r"(new_)?(zeros|ones|full)(_like)?(_\d+)?")
_ARITHMETIC = re.compile(
    r"(abs|add|addmm|clamp\w*?|div|exp|layer_norm|linalg_\w+?|linear|log|matmul|mm|mul|neg|pow|r?sqrt|r?sub|sigmoid"
    r"|softmax|softplus|tanh|tri[lu]|where)([_.]\d+)*"
)
_INDEXING = re.compile(r"(embedding|gather|index\w*?)(_\d+)?")

LITERAL = ""  # in place of an argument's name: the call has a number there, a tensor filled with one, or nothing
_NO_ARGUMENT = 99
# For the nodes that a call becomes: the call's argument behind each input, where the orders differ.
_ARGUMENT_ORDERS: dict[tuple[str, str], tuple[int | None, ...]] = {
    ("addmm", "Gemm"): (1, 2, 0),
    ("embedding", "Gather"): (0,),
    ("group_norm", "Add"): (None, 3),
    ("group_norm", "GroupNormalization"): (0, 2, 3),
    ("group_norm", "InstanceNormalization"): (0, _NO_ARGUMENT, _NO_ARGUMENT),
    ("group_norm", "Mul"): (None, 2),
    ("gru", "GRU"): (*[None] * 5, 1),
    ("layer_norm", "LayerNormalization"): (0, 2, 3),
    ("linear", "Add"): (None, 2),
    ("linear", "Gemm"): (0, 1, 2),
    ("linear", "MatMul"): (0, 1),
    ("linear", "Transpose"): (1,),
    ("lstm", "LSTM"): (*[None] * 5, 1, 2),
    ("mm", "MatMul"): (0, 1),
    ("rms_norm", "Mul"): (None, 2),
    ("rms_norm", "RMSNormalization"): (0, 2),
    ("scaled_dot_product_attention", "Mul"): (None, _NO_ARGUMENT),
    ("scaled_dot_product_attention", "Where"): (None, _NO_ARGUMENT, _NO_ARGUMENT),
}
_SAME_ORDER = {
    "BatchNormalization": "batch_norm",
    "Concat": "cat",
    "Conv": "conv",
    "ConvTranspose": "conv",
    "InstanceNormalization": "instance_norm",
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Pow", "MatMul", "PRelu", "Where")},
}
_WITH_LITERALS = {"Add", "Clip", "Div", "Greater", "Less", "Max", "Min", "Mul", "Pad", "Pow", "Resize", "Sub", "Where"}


class TorchRecord:
    """False for a file without such a record."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        signature = property_of(graph, _SIGNATURE)
        entries = [entry for pattern in _SIGNATURE_ENTRIES for entry in pattern.finditer(signature)]
        self.kinds = {entry["name"]: entry["kind"] for entry in entries}  # by the name in the program
        self.names = {entry["argument"]: entry["name"] for entry in entries}  # by the name in a call
        described = graph.value_info if entries else ()
        self._folded = {x.name: property_of(x, _FOLDED_FROM) for x in described if x.metadata_props}

    def __bool__(self) -> bool:
        return bool(self.kinds)

    def is_parameter(self, name: str) -> bool:
        return self.kinds.get(name) == "PARAMETER"

    def sources(self, tensor: str) -> list[str] | None:
        """The program's tensors that a stored one was made from: none for a literal, None if there is no record."""
        if tensor in self.kinds:
            return [tensor]
        if self._folded.get(tensor):
            return [name for name in self.folded_from(tensor) if name in self.kinds]
        return None

    def folded_from(self, tensor: str) -> list[str]:
        """The same with the values in between, which are named after the functions that made them."""
        return _QUOTED.findall(self._folded.get(tensor, ""))

    def is_computed(self, tensor: str) -> bool:
        """Whether folding did arithmetic, and not only picked or moved values. That on indices does not count."""
        steps = [] if any(map(_INDEXING.fullmatch, self.folded_from(tensor))) else self.folded_from(tensor)
        return any(_ARITHMETIC.fullmatch(step) for step in (tensor, *steps) if step not in self.kinds)


def argument_of(op: Op, position: int) -> str | None:
    """The name in the PyTorch call for an input of a node, or LITERAL, or None if the call does not show it."""
    if not (call := _CALL_PARTS.search(property_of(op.proto, _CALL))):
        return None
    function = call[1].lstrip("_").removeprefix("native_")
    listed = re.sub(r"[\[\]]", "", call[2]) if function in ("cat", "lstm") else re.sub(r"\[[^\]]*\]", "list", call[2])
    arguments = [argument.strip() for argument in listed.split(",")]
    if order := _ARGUMENT_ORDERS.get((function, op.op_type)):
        at = order[position] if position < len(order) else None
    elif op.op_type in _SAME_ORDER and function.startswith(_SAME_ORDER[op.op_type]):
        at = position
    elif op.op_type in _WITH_LITERALS and call[2].count("%") == 1 and (position > 0 or "%p_" not in call[2]):
        at = _NO_ARGUMENT  # a function of one tensor, such as GELU, has only literals beside it
    else:
        at = None
    if at is None:
        return None
    is_value = at < len(arguments) and arguments[at].startswith("%") and not _FILLING.fullmatch(arguments[at][1:])
    return arguments[at][1:] if is_value else LITERAL


def arguments_of(op: Op) -> list[str]:
    return re.findall(r"%(\w+)", property_of(op.proto, _CALL).partition("args = ")[2])


def has_call(op: Op) -> bool:
    return bool(property_of(op.proto, _CALL))


def call_of(op: Op) -> str:
    """The name that later calls have for the result of the node's call, such as "linear_2"; "" without a record."""
    name = _CALL_NAME.match(property_of(op.proto, _CALL))
    return name[1] if name else ""


def padding_index_of(op: Op) -> int | None:
    """The `padding_idx` of an embedding's Gather: -1 if it has none, and None without a record."""
    call = _CALL_PARTS.search(property_of(op.proto, _CALL))
    if not call:
        return None
    arguments = call[2].split(", ")
    has_index = call[1] == "embedding" and len(arguments) > 2 and arguments[2].isdecimal()
    return int(arguments[2]) if has_index else -1


def module_of(op: Op) -> str:
    """The path of the innermost module that made the call."""
    scopes = _QUOTED.findall(property_of(op.proto, _SCOPES))
    return scopes[-2] if len(scopes) > 1 else ""


def note_sources(graph: onnx.GraphProto, tensor: onnx.TensorProto, sources: list[str]) -> None:
    """Record a new initializer as the exporter records one that it has folded."""
    described = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, list(tensor.dims))
    described.metadata_props.add(key=_FOLDED_FROM, value=repr(sources))
    graph.value_info.append(described)
