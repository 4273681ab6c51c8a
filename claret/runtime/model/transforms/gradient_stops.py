"""Where PyTorch passed no gradient although ONNX's ops have one: at `detach`, and to an embedding's padding row."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from claret.runtime.model.analysis.roles import is_from_pytorch
from claret.runtime.model.analysis.torch_record import TorchRecord, argument_of, arguments_of, call_of, padding_index_of
from claret.runtime.model.analysis.usage import REARRANGING
from claret.runtime.model.analysis.value_patterns import stored_values
from claret.runtime.model.declarations import PADDING_ROW, declared_number, declared_role
from claret.runtime.model.model import Model
from claret.runtime.model.structure import Op, Use
from claret.runtime.model.transforms.editor import Editor

_DETACH = re.compile(r"detach(_copy)?_*\d*")
_OF_LITERAL = re.compile(r"detach_(_\d+)?")  # in place, as `torch.tensor` does it
_NUMBER = re.compile(r"_\d+$")
_PADDING_MARK = re.compile(r"claret: the padding row is (\d+)")


def padding_rows(model: Model) -> dict[Op, int]:
    """For each Gather of an embedding that has a padding row: that row."""
    rows = {}
    for op in _lookups(model):
        mark = _PADDING_MARK.search(op.proto.doc_string)
        row = declared_number(op.proto, PADDING_ROW)
        if row is None:
            row = int(mark[1]) if mark else padding_index_of(op)
        if row is not None and 0 <= row < 2**31:
            rows[op] = int(row)
    return rows


def _unrecorded_padding_rows(model: Model) -> dict[Op, int]:
    """PyTorch's older exporter drops `padding_idx`. That is the only row of zeros, as the others start random."""
    rows = {}
    for op in _lookups(model) if is_from_pytorch(model.skeleton) else ():
        is_known = padding_index_of(op) is not None or _PADDING_MARK.search(op.proto.doc_string)
        weight = model.weights.get(op.inputs[0])
        if is_known or not weight or declared_role(weight.tensor) or not weight.name.endswith("weight"):
            continue
        table = stored_values(model.structure.stored[op.inputs[0]])
        if table.ndim == 2 and min(table.shape) > 1:
            empty = [row for row in np.flatnonzero(table[:, 0] == 0) if not table[row].any()]
            if len(empty) == 1:
                rows[op] = int(empty[0])
    return rows


def mark_padding_rows(model: Model) -> Model:
    """A tied head moves the row away from zero, so a checkpoint needs the mark."""
    if not _unrecorded_padding_rows(model):
        return model
    editor = Editor(model)
    for op, row in _unrecorded_padding_rows(editor.model).items():
        op.proto.doc_string = f"{op.proto.doc_string}\nclaret: the padding row is {row}".lstrip()
    return editor.finish(prune=False)


@dataclass
class Detached:
    positions: dict[Op, list[int]]  # of each node's inputs that were detached
    unclear: list[str]  # the nodes for which the record does not settle that


def find_detached(model: Model) -> Detached:
    """The dynamo exporter writes `detach` as an Identity, which its optimizer removes. The calls that read it name it.

    A `detach` that only makes an output was meant for serving, and does not count.
    """
    record = TorchRecord(model.skeleton.graph)
    calls = defaultdict[tuple[str, ...], list[Op]](list)
    for op in model.structure.main.walk():
        if any(map(_DETACH.fullmatch, arguments := arguments_of(op))):
            calls[call_of(op), *arguments].append(op)
    found = Detached({}, [])
    for (_, *arguments), ops in calls.items():
        uses = _detached_uses(ops, model.structure.producers, record)
        for op, position in uses:
            found.positions.setdefault(op, []).append(position)
        if not uses and not all(map(_OF_LITERAL.fullmatch, filter(_DETACH.fullmatch, arguments))):
            found.unclear.append(ops[-1].name)
    found.unclear += _merged_after_detach(model, found.positions)
    return found


def _merged_after_detach(model: Model, detached: Mapping[Op, list[int]]) -> list[str]:
    """The nodes that also stand for a second call, which differed from theirs in what it detached, or may have."""
    producers = model.structure.producers
    behind = set[str]()
    merged = dict[str, None]()
    for op in model.structure.main.walk() if detached else ():
        arguments = arguments_of(op)
        for producer in (producers[name] for name in op.inputs if name in behind):
            call = call_of(producer)
            if call != call_of(op) and call not in arguments and producer.op_type not in REARRANGING:
                others = set(arguments) - {call_of(producers[name]) for name in op.inputs if name in producers}
                if _NUMBER.sub("", call) in {_NUMBER.sub("", other) for other in others}:
                    merged[producer.name] = None
        if op in detached or not behind.isdisjoint(op.inputs):
            behind.update(filter(None, op.outputs))
    return list(merged)


def _lookups(model: Model) -> list[Op]:
    gathers = (op for op in model.structure.main.walk() if op.op_type == "Gather")
    return [op for op in gathers if not op.attributes.get("axis")]


def _detached_uses(ops: list[Op], producers: Mapping[str, Op], record: TorchRecord) -> list[Use]:
    """The inputs of one call's nodes that were detached.

    The optimizer also removes views and copies, so an argument need not name the call that made its input. Inputs that
    are left over are the detached ones only if every other argument has been found.
    """
    inner = {name for op in ops for name in op.outputs}
    uses = [(op, at) for op in ops for at, name in enumerate(op.inputs) if name and name not in inner]
    arguments = arguments_of(ops[0])
    if not (missing := {argument for argument in arguments if not _DETACH.fullmatch(argument)}):
        return uses
    detached = []
    left_over = []
    for op, position in uses:
        name = op.inputs[position]
        source = call_of(producers[name]) if name in producers else ""
        origins = record.sources(name) or [name]
        named = next((x for x in arguments if x == source or record.names.get(x, x) in origins), "")
        by_position = argument_of(op, position) or _in_same_order(op, arguments, position)
        argument = source if _DETACH.fullmatch(source) else by_position or named
        if _DETACH.fullmatch(argument):
            detached.append((op, position))
        elif not argument and (name in producers or record.sources(name)):
            left_over.append((op, position))
        missing.discard(argument)
    return detached if missing else detached + left_over


def _in_same_order(op: Op, arguments: list[str], position: int) -> str | None:
    has_all = op.op_type in ("Clip", "Einsum", "Max", "Min") and len(arguments) == len(op.inputs)
    return arguments[position] if has_all else None
