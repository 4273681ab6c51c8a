"""Which weights train."""

import fnmatch
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from claret.errors import InputError, ModelError, suggest
from claret.runtime.model import ties
from claret.runtime.model.formats import safetensors_file
from claret.runtime.model.merged import find_merges
from claret.runtime.model.model import Model
from claret.runtime.model.weights import Role
from claret.session.arrays import as_array
from claret.session.weights import NewWeights

Patterns = Sequence[str] | str | None

_MOST_NAMED = 20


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
    if frozen is not None:
        chosen = chosen.difference(*matches("frozen", frozen, list(roles)).values())
    if not chosen:
        raise InputError("no weight is left to train: check `trainable` and `frozen`")
    return [name for name in roles if name in chosen]


@dataclass(frozen=True)
class Selection:
    model: Model  # with its tied weights tied again
    trainable: list[str]
    warning: str  # about all that the file leaves open and no option decides; empty if there is nothing


def select(
    source: Model,
    prepared: Model,
    trainable: Patterns,
    frozen: Patterns,
    adapters: Sequence[str],
    separate_merged: bool | None,
    tie_weights: bool | None,
) -> Selection:
    """`prepared` is the training form of `source`. Two copies of a weight are tied only if both are to train."""
    chosen = select_trainable(prepared, trainable, frozen, adapters)
    found = [] if tie_weights is False else ties.find_ties(prepared, chosen)
    guesses = []
    if trainable is None and not adapters:
        guesses += _guessed_roles(prepared, frozen)
    if separate_merged is None:
        guesses += _guessed_merges(source, set(chosen))
    if tie_weights is None and (pairs := [f"{tie.original} = {tie.copy}" for tie in found if tie.is_guess]):
        guesses.append(
            f"These look like one weight stored twice, and are tied: {_some(pairs, '; ')}. Pass tie_weights=False "
            "(--no-tie-weights) to train each by itself, or True if they are meant to be tied."
        )
    opening = "the file does not show all that is meant to train; `claret inspect` gives each tensor's role."
    copies = {tie.copy for tie in found}
    return Selection(
        ties.tied(prepared, found),
        [name for name in chosen if name not in copies],
        "\n".join([opening, *guesses]) if guesses else "",
    )


def _guessed_roles(model: Model, frozen: Patterns) -> list[str]:
    decided = set[str]().union(*matches("frozen", frozen or (), list(model.weights)).values())
    guessed = [weight for name, weight in model.weights.items() if weight.is_guess and name not in decided]
    lines = []
    if names := [weight.name for weight in guessed if weight.role is Role.PARAMETER]:
        lines.append(
            f"These may be buffers, but train: {_some(names)}. Name them in `frozen` (--freeze) to fix them, or pass "
            'trainable=["*"] to agree.'
        )
    if names := [weight.name for weight in guessed if weight.role is not Role.PARAMETER]:
        lines.append(
            f"These may be parameters, but stay fixed: {_some(names)}. Name them in `trainable` (--trainable), beside "
            '"*", to train them, or in `frozen` to agree.'
        )
    return lines


def _guessed_merges(source: Model, chosen: set[str]) -> list[str]:
    groups: dict[bool, list[str]] = {True: [], False: []}
    for merge in find_merges(source):
        names = [merge.name, *(part.name for part in merge.parts)]
        if merge.is_guess and not chosen.isdisjoint(names):
            groups[merge.is_accident].append(" = ".join(names))
    return [
        f"The exporter stored these once because they were equal, and they will train {how}: {_some(found, '; ')}. "
        "Pass separate_merged=True (--separate-merged) to train each by itself, or False if they are meant to be tied."
        for how, found in (("apart", groups[True]), ("as one", groups[False]))
        if found
    ]


def _some(items: Sequence[str], separator: str = ", ") -> str:
    rest = len(items) - _MOST_NAMED
    return separator.join(items[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def without_copies(tied: Sequence[ties.Tie], weights: NewWeights) -> NewWeights:
    """New values for weights, with those for a tied copy given to its original."""
    if tied and isinstance(weights, str | bytes | os.PathLike):
        weights = safetensors_file.read(weights)
    if not tied or not isinstance(weights, Mapping):
        return weights
    values = dict(weights)
    for tie in tied:
        given = {x: as_array(values.pop(x), f"the weight {x!r}") for x in (tie.original, tie.copy) if x in values}
        for name, value in given.items():
            oriented = tie.oriented(value) if name == tie.copy else value
            agrees = tie.original not in values or np.array_equal(values[tie.original], oriented)
            values[tie.original] = oriented
            if not agrees:
                raise InputError(
                    f"the weights {tie.original!r} and {tie.copy!r} are tied, so they must get the same values; "
                    "to change one alone, open the session with tie_weights=False"
                )
    return values


def matches(
    argument: str, patterns: Sequence[str] | str, names: list[str], kind: str = "weight"
) -> dict[str, list[str]]:
    found, known = {}, set(names)
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise InputError(f"{argument} must be a list of name patterns, but holds {pattern!r}")
        # A checkpoint lists every weight, so a plain name is looked up.
        is_plain = pattern in known and set(pattern).isdisjoint("*?[")
        candidates = [pattern] if is_plain else names
        # An exact name counts too, since names may hold brackets.
        found[pattern] = [name for name in candidates if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not found[pattern]:
            raise InputError(f"{argument} pattern {pattern!r} matches no {kind}; {suggest(pattern, names)}")
    return found
