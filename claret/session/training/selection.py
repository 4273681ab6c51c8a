"""Which weights train."""

import fnmatch
from collections.abc import Container, Sequence

from claret.errors import InputError, ModelError, suggest, warn
from claret.runtime.model.model import Model
from claret.runtime.model.training_form import merged_weights
from claret.runtime.model.weights import Role

Patterns = Sequence[str] | str | None


def select_trainable(model: Model, trainable: Patterns, frozen: Patterns, adapters: Sequence[str] = ()) -> list[str]:
    """A wildcard picks among the parameters, so that "bn1.*" leaves that layer's statistics alone.

    Settings and Constant nodes train only under a pattern that matches no parameter. Where there are LoRA adapters,
    they train, and other weights only if named.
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
        raise ModelError("the model has no floating-point weights to train")
    if frozen is not None:
        chosen = chosen.difference(*matches("frozen", frozen, list(roles)).values())
    if not chosen:
        raise InputError("no weight is left to train: check `trainable` and `frozen`")
    return [name for name in roles if name in chosen]


def warn_of_merged(model: Model, trainable: Container[str]) -> None:
    if groups := [" = ".join([name, *others]) for name, others in merged_weights(model).items() if name in trainable]:
        warn(
            f"the exporter stored these weights once because they were equal, so they will train as one: "
            f"{'; '.join(groups)}. Pass separate_merged=True (--separate-merged) to train each by itself, or False if "
            "they are meant to be tied"
        )


def matches(
    argument: str, patterns: Sequence[str] | str, names: list[str], kind: str = "weight"
) -> dict[str, list[str]]:
    found = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise InputError(f"{argument} must be a list of name patterns, but holds {pattern!r}")
        # An exact name counts too, since names may hold brackets.
        found[pattern] = [name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not found[pattern]:
            raise InputError(f"{argument} pattern {pattern!r} matches no {kind}; {suggest(pattern, names)}")
    return found
