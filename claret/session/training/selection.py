"""Which weights train."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass

from claret.errors import InputError, ModelError, suggest
from claret.runtime.model.model import Model
from claret.runtime.model.transforms.merged import Merge, find_merges
from claret.runtime.model.transforms.ties import Tie, find_ties
from claret.runtime.model.weights import Role, Weight

Patterns = Sequence[str] | str | None

_MOST_NAMED = 20
_QUANTIZED_WEIGHT_INPUTS = {
    **dict.fromkeys(["DequantizeLinear", "GatherBlockQuantized"], 0),
    **dict.fromkeys(["ConvInteger", "MatMulBnb4", "MatMulInteger", "MatMulNBits", "QAttention"], 1),
    **dict.fromkeys(["DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"], 1),
    **dict.fromkeys(["QGemm", "QLinearConv", "QLinearMatMul"], 3),
}


def select_trainable(model: Model, trainable: Patterns, frozen: Patterns, adapters: Sequence[str] = ()) -> list[str]:
    """A wildcard picks among the parameters, so that "bn1.*" leaves that layer's statistics alone.

    Buffers, settings and Constant nodes train only under a pattern that matches no parameter. Where there are LoRA
    adapters, they train, and other weights only if named.
    """
    roles = {name: weight.role for name, weight in model.weights.items()}
    chosen = {name for name, role in roles.items() if role is Role.PARAMETER}
    chosen = set(adapters) if adapters or trainable is not None else chosen
    if trainable is not None:
        for pattern, names in matches("trainable", trainable, list(roles)).items():
            others = [name for name in names if roles[name] is not Role.STATISTIC]
            if not others:
                raise InputError(
                    f"trainable pattern {pattern!r} matches only BatchNorm statistics, which have no gradient"
                )
            chosen.update([name for name in others if roles[name] is Role.PARAMETER] or others)
    elif not chosen:
        fixed = [name for name, role in roles.items() if role in (Role.BUFFER, Role.SETTING)]
        advice = f"; `trainable` can name those that are fixed by default: {_some(fixed)}" if fixed else ""
        raise ModelError(f"the model has no floating-point weights to train{advice}")
    chosen -= _matching_weights("frozen", frozen, model)
    if not chosen:
        raise InputError("no weight is left to train: check `trainable` and `frozen`")
    return [name for name in roles if name in chosen]


@dataclass(frozen=True)
class Selection:
    ties: list[Tie]  # to be made
    trainable: list[str]
    guesses: list[str]  # a sentence on each thing that the file leaves open and no option decides


def select(
    model: Model,
    merges: Sequence[Merge],
    trainable: Patterns,
    frozen: Patterns,
    adapters: Sequence[str],
    tie_weights: bool | None,
) -> Selection:
    """`model` is in its training form, and `merges` are those of its file that no option has decided.

    A tied weight trains if either of its names is chosen, and is frozen if either is.
    """
    trainable, frozen = (x if x is None or isinstance(x, str) else list(x) for x in (trainable, frozen))
    chosen = set(select_trainable(model, trainable, frozen, adapters))
    fixed = _matching_weights("frozen", frozen, model)
    found = [] if tie_weights is False else find_ties(model)
    wanted = {tie.original for tie in found if not chosen.isdisjoint(tie.names)}
    found = [tie for tie in found if tie.original in wanted]
    held = {tie.original for tie in found if not fixed.isdisjoint(tie.names)}
    chosen = (chosen | wanted) - held - {tie.copy for tie in found}
    if not chosen:
        raise InputError("no weight is left to train: check `trainable` and `frozen`, or pass tie_weights=False")

    undecided = [model.weights[name] for name in _by_default(model, trainable, bool(adapters)) if name not in fixed]
    guesses = [*_guessed_roles(undecided, chosen), *_guessed_merges(merges, chosen)]
    if trainable is None and not adapters and (quantized := _quantized_weights(model)):
        guesses.append(
            f"These are stored as integers, so their layers do not train: {_some(quantized)}. Pass `lora` (--lora) to "
            'adapt those layers, or trainable=["*"] to train only the floating-point weights.'
        )
    if tie_weights is None and (pairs := [" = ".join(tie.names) for tie in found if tie.is_guess]):
        guesses.append(
            f"These look like one weight stored twice, and are tied: {_some(pairs, '; ')}. Pass tie_weights=False "
            "(--no-tie-weights) to train each by itself, or True if they are meant to be tied."
        )
    return Selection(
        [tie for tie in found if tie.original not in held],
        [name for name in model.weights if name in chosen],
        guesses,
    )


def kept_for_group(file: Model, separate_merged: bool | None, tie_weights: bool | None) -> list[str]:
    """What a session in a group leaves as the file has it, since the other sessions read those very tensors."""
    names = [merge.name for merge in find_merges(file) if merge.is_accident] if separate_merged is None else []
    names += [tie.original for tie in find_ties(file)] if tie_weights is None else []
    sentence = (
        f"In a group, these merged or twice stored weights train as the file holds them: {_some(names)}. Pass "
        "separate_merged and tie_weights to decide."
    )
    return [sentence] if names else []


def _matching_weights(argument: str, patterns: Patterns, model: Model) -> set[str]:
    return set[str]().union(*matches(argument, () if patterns is None else patterns, list(model.weights)).values())


def _by_default(model: Model, trainable: Patterns, has_adapters: bool) -> list[str]:
    """The weights whose role decides whether they train. "*" accepts every role, and so does a weight's own name."""
    if trainable is None:
        return [] if has_adapters else list(model.weights)
    found = matches("trainable", trainable, list(model.weights))
    with_a_known_role = (names for names in found.values() if not all(model.weights[x].finding.is_guess for x in names))
    mixed = set[str]().union(*with_a_known_role)
    return [] if "*" in found else [name for name in model.weights if name in mixed and name not in found]


def _guessed_roles(weights: Sequence[Weight], chosen: set[str]) -> list[str]:
    lines = []
    guessed = [x for x in weights if x.finding.is_guess]
    if names := [x.name for x in guessed if x.name in chosen]:
        lines.append(
            f"These may be buffers, but train: {_some(names)}. Name them in `frozen` (--freeze) to fix them, or in "
            '`trainable` (--trainable) to agree; "*" stands for all that train by default.'
        )
    if names := [x.name for x in guessed if x.name not in chosen and x.role is not Role.PARAMETER]:
        lines.append(
            f"These may be parameters, but stay fixed: {_some(names)}. Name them in `trainable` (--trainable), beside "
            '"*", to train them, or in `frozen` to agree.'
        )
    if names := [x.name for x in weights if x.finding.is_computed and x.name in chosen]:
        lines.append(
            f"The exporter computed these from parameters, and they train in their place: {_some(names)}. Export with "
            'optimize=False to train the parameters, name these in `frozen` (--freeze), or pass trainable=["*"] to '
            "agree."
        )
    return lines


def _quantized_weights(model: Model) -> list[str]:
    stored = model.structure.stored
    names = dict[str, None]()
    for op in model.structure.ops:
        position = _QUANTIZED_WEIGHT_INPUTS.get(op.op_type, len(op.inputs))
        for name in op.inputs[position : position + 1]:
            if name in stored and (op.op_type != "DequantizeLinear" or len(stored[name].tensor.dims) > 1):
                names[name] = None
    return list(names)


def _guessed_merges(merges: Sequence[Merge], chosen: set[str]) -> list[str]:
    groups: dict[bool, list[str]] = {True: [], False: []}
    for merge in merges:
        names = [merge.name, *(part.name for part in merge.parts)]
        if merge.is_guess and not chosen.isdisjoint(names):
            groups[merge.is_accident].append(_some(names, " = "))
    return [
        f"The exporter stored these once because they were equal, and they will train {how}: {_some(found, '; ')}. "
        "Pass separate_merged=True (--separate-merged) to train each by itself, or False if they are meant to be tied."
        for how, found in (("apart", groups[True]), ("as one", groups[False]))
        if found
    ]


def _some(items: Sequence[str], separator: str = ", ") -> str:
    rest = len(items) - _MOST_NAMED
    return separator.join(items[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def matches(
    argument: str, patterns: Sequence[str] | str, names: list[str], kind: str = "weight"
) -> dict[str, list[str]]:
    found = {}
    known = set(names)
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise InputError(f"{argument} must be a list of name patterns, but holds {pattern!r}")
        # A name may hold brackets, and a checkpoint lists thousands of names.
        found[pattern] = [pattern] if pattern in known else [x for x in names if fnmatch.fnmatchcase(x, pattern)]
        if not found[pattern]:
            raise InputError(f"{argument} pattern {pattern!r} matches no {kind}; {suggest(pattern, names)}")
    return found
