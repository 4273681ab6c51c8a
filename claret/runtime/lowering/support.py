"""What can be told about a model without tracing it: which ops are missing, and which weights can have a gradient."""

from collections import defaultdict

from onnx import defs

from claret.errors import ModelError
from claret.runtime.lowering.registry import LOWERINGS
from claret.runtime.model.model import Model
from claret.runtime.model.structure import Op

OLDEST_OPSET = 7


def check_supported(model: Model) -> None:
    """Raise one error that lists every op without a lowering."""
    opset = model.opsets.get("", OLDEST_OPSET)
    newest = defs.onnx_opset_version()
    if opset > newest:
        raise ModelError(f"the model has opset {opset}, but claret reads opsets {OLDEST_OPSET} to {newest}")
    missing: dict[str, list[str]] = defaultdict(list)
    for op in model.structure.main.walk():
        if op.op_type not in LOWERINGS:
            missing[op.op_type].append(repr(op.name))
        elif _is_outdated(op):
            missing[f"{op.op_type} of opset {op.opset}, before {OLDEST_OPSET}"].append(repr(op.name))
    if missing:
        listed = (f"{op} ({_some(nodes)})" for op, nodes in missing.items())
        raise ModelError(f"the model uses ops that claret does not support: {'; '.join(listed)}")


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _is_outdated(op: Op) -> bool:
    """An older file still runs if its ops meant the same then."""
    if op.opset >= OLDEST_OPSET or not defs.has(op.op_type, OLDEST_OPSET):
        return False
    return bool(defs.get_schema(op.op_type, OLDEST_OPSET).since_version > op.opset)


def may_have_gradient(model: Model, output: str) -> set[str]:
    """The tensors from which a chain of differentiable ops leads to an output. A trace may rule out more."""
    sources: dict[str, tuple[str, ...]] = {}
    for op in model.structure.main.walk():
        if LOWERINGS[op.op_type].gradient:
            inside = [name for body in op.bodies.values() for name in body.outputs]
            operands = op.inputs[1:] if op.op_type == "If" else op.inputs
            sources |= dict.fromkeys(op.outputs, (*operands, *inside))
    reached = set()
    pending = [output]
    while pending:
        if (name := pending.pop()) and name not in reached:
            reached.add(name)
            pending += sources.get(name, ())
    return reached
