"""Finds tensors that an exporter stored once because they were equal, and gives each its own copy again."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass

from claret.runtime.model.analysis import torch_record
from claret.runtime.model.analysis import value_patterns as patterns
from claret.runtime.model.analysis.roles import is_from_pytorch, is_generated
from claret.runtime.model.analysis.torch_record import LITERAL, TorchRecord
from claret.runtime.model.analysis.usage import is_layer_weight
from claret.runtime.model.declarations import declared_role
from claret.runtime.model.model import Model
from claret.runtime.model.names import FreshNames
from claret.runtime.model.structure import Op, Use, Uses
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.weights import Role, final_uses, is_statistic


@dataclass(frozen=True)
class Part:
    """One of the tensors that were merged into another."""

    name: str  # for its copy; an Identity node that has this name gives way
    uses: Sequence[Use] = ()  # to be pointed at the copy
    sources: list[str] | None = None  # for the dynamo exporter's record


@dataclass(frozen=True)
class Merge:
    name: str
    parts: list[Part]
    is_accident: bool  # as far as the file shows
    is_guess: bool = True


def find_merges(model: Model) -> list[Merge]:
    uses = model.structure.uses
    record = TorchRecord(model.skeleton.graph)
    names = [x.name for x in model.skeleton.graph.initializer if x.name in model.weights and not declared_role(x)]
    shared = Uses({name: uses[name] for name in names if len(uses[name]) > 1})
    fresh = names_for_copies(model)
    if record and any(map(torch_record.arguments_of, model.structure.ops)):  # an optimizer may have dropped the calls
        return list(_by_record(model, shared, record, fresh))
    return [*_behind_identity(model, shared, uses), *_under_one_name(model, shared, fresh)]


def separate(model: Model, find: Callable[[Model], Sequence[Merge]]) -> Model:
    """Give each part of the merges that `find` finds a weight of its own."""
    if not find(model):
        return model
    editor = Editor(model)
    for merge in find(editor.model):
        for part in merge.parts:
            copy = editor.copy_weight(merge.name, part.name)
            if part.sources is not None:
                torch_record.note_sources(editor.graph, copy, part.sources)
            if part.name in editor.producers:
                editor.remove(editor.producers[part.name])
            editor.redirect(part.uses, part.name)
    return editor.finish(prune=False)


def names_for_copies(model: Model) -> FreshNames:
    """Copies are numbered ".1", ".2" and so on, as saved files have them."""
    return FreshNames(model.structure.names, separator=".", first=1)


def aliases_of(name: str, uses: Uses, main: Container[Op]) -> list[Op]:
    """The Identity nodes that give an initializer other names. One in front of its only use merges nothing."""
    return [
        op
        for op, _ in uses[name]
        if op.op_type == op.proto.op_type == "Identity"
        and len(uses[name]) > 1
        and op.proto.output[:] == list(op.outputs)  # not inside a function
        and op in main
    ]


def _behind_identity(model: Model, shared: Uses, uses: Uses) -> Iterator[Merge]:
    """The older PyTorch exporter gives a tied parameter one name, but folds a weight anew for each of its uses."""
    main = set(model.structure.main.ops)
    found = {name: aliases for name in shared if (aliases := aliases_of(name, uses, main))}
    # Layers that began as deep copies, as in TransformerEncoder, show by a random parameter that has two names.
    has_clones = any(
        not is_generated(aliases[0].outputs[0]) and not _is_uniform(model, name) for name, aliases in found.items()
    )
    for name, aliases in found.items():
        if any(map(is_statistic, final_uses(name, uses))):
            continue
        layers = {_scope(op): name for op, _ in uses[name] if op.op_type != "Identity"}
        calls: dict[str, list[Use]] = {}  # for each layer's first alias, the aliases of its later calls
        for alias in sorted(aliases, key=lambda op: len(_reader_scope(op, uses))):
            scope = _reader_scope(alias, uses)
            own = alias.outputs[0]
            first_call = re.sub(r"_\d+(?=/|$)", "", scope)
            if is_generated(own) and first_call != scope and first_call in layers:
                calls.get(layers[first_call], []).append((alias, 0))
            else:
                layers[scope] = own
                calls[own] = []
        if calls:
            has_own_names = not any(map(is_generated, calls))
            is_new = _is_uniform(model, name)
            parts = [Part(own, later) for own, later in calls.items()]
            is_accident = is_from_pytorch(model.skeleton) and (has_own_names or has_clones or is_new)
            yield Merge(name, parts, is_accident, is_guess=not (is_accident and has_own_names and is_new))


def _scope(op: Op) -> str:
    """The module's path in a node's name. A second call of "/fc" is "/fc_1"."""
    return op.name.rpartition("/")[0]


def _reader_scope(alias: Op, uses: Uses) -> str:
    return next((_scope(op) for op, _ in uses[alias.outputs[0]]), "")


def _under_one_name(model: Model, shared: Uses, fresh: FreshNames) -> Iterator[Merge]:
    """These exporters leave no trace of merging, but a shared weight that is still all zeros or ones is suspect.

    It was shared on purpose if a layer is applied twice, which shows by other weights that the nodes of one op share.
    """
    is_dynamo = is_from_pytorch(model.skeleton) and any(op.name.startswith("node_") for op in model.structure.ops)
    if not is_dynamo and model.skeleton.producer_name != "tf2onnx":
        return
    parameters = {name: uses for name, uses in shared.items() if model.weights[name].role is Role.PARAMETER}
    new = {name for name in parameters if _is_uniform(model, name)}
    repeats_layers = any(len({op.op_type for op, _ in parameters[name]}) == 1 for name in parameters.keys() - new)
    for name, uses in parameters.items():
        if name in new and (parts := [Part(fresh.take(name), [use]) for use in uses[1:] if _can_edit(use)]):
            yield Merge(name, parts, is_accident=not repeats_layers)


def _by_record(model: Model, shared: Uses, record: TorchRecord, fresh: FreshNames) -> Iterator[Merge]:
    """The dynamo exporter merges without an Identity, but each node's call still names what it was given."""
    stored = {source for name in model.weights for source in record.sources(name) or ()}
    called = {record.names.get(x, "") for op in model.structure.ops for x in torch_record.arguments_of(op)}
    unstored = _parameters_by_module(record, stored)
    lost = _parameters_by_module(record, stored | called)
    for name, uses in shared.items():
        if (sources := record.sources(name)) is None:
            sources = [] if model.weights[name].role is not Role.PARAMETER else [name]
        owners: dict[str, str] = {}  # for each value that was folded: the parameter behind it
        groups: dict[str | None, list[Use]] = defaultdict(list)  # by owner; None for the tensor itself
        for use in filter(_can_edit, uses):
            argument = torch_record.argument_of(*use)
            module = torch_record.module_of(use[0])
            owner = record.names.get(argument or "")
            if argument and not owner and argument not in (name, *record.folded_from(name)):
                candidates = lost[module] or lost[module.rpartition(".")[0]]
                if argument not in owners and candidates and _is_uniform(model, name):
                    owners[argument] = candidates.pop(0)
                owner = owners.get(argument)
            elif argument == LITERAL:
                owner = LITERAL
            elif argument is None and is_layer_weight(use) and len(unstored[module]) == 1 and len(use[0].inputs) == 2:
                owner = unstored[module][0]  # a fused node keeps only one of its calls
            is_own = owner is None or owner in sources or not any(map(record.is_parameter, [owner, *sources]))
            groups[None if is_own else owner].append(use)
        if parts := [
            Part(fresh.take(owner), found)
            if owner and name in record.kinds and owner not in owners.values()
            else Part(fresh.take(name), found, [owner] if owner else [])
            for owner, found in groups.items()
            if owner is not None and (None in groups or owner != next(iter(groups)))
        ]:
            yield Merge(name, parts, is_accident=True, is_guess=False)


def _parameters_by_module(record: TorchRecord, excluded: Container[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in record.kinds:
        if record.is_parameter(name) and name not in excluded:
            found[name.rpartition(".")[0]].append(name)
    return found


def _can_edit(use: Use) -> bool:
    """A node in a function cannot be edited, since several calls may share it."""
    return tuple(use[0].proto.input) == use[0].inputs


def _is_uniform(model: Model, name: str) -> bool:
    return patterns.is_uniform(patterns.sample_of(patterns.stored_values(model.structure.stored[name])))
