"""Gives each weight the optimizer of its group: a copy with that group's settings."""

import copy
import fnmatch
from collections.abc import Collection, Hashable, Mapping

from claret.errors import InputError, suggest
from claret.session.training.optimizers.standard import Optimizer
from claret.session.training.selection import matches


class Groups:
    """The groups of an optimizer. A weight belongs to the first pattern that matches it, or else to group 0."""

    def __init__(self, optimizer: Optimizer, trainable: Collection[str]) -> None:
        groups = optimizer.groups or {}
        if not isinstance(groups, Mapping) or not all(isinstance(own, Mapping) for own in groups.values()):
            raise InputError(f'groups must be like {{"head.*": {{"lr": 1e-3}}}}, but is {groups!r}')
        self.optimizers = [optimizer]
        self._patterns = list(groups)
        self._trainable = trainable
        for pattern, own in groups.items():
            known = [name for name in vars(optimizer) if name not in ("groups", "schedule_factor")]
            if strays := [name for name in own if name not in known]:
                raise InputError(
                    f"the group {pattern!r} sets {strays[0]!r}, which is no setting; {suggest(strays[0], known)}"
                )
            vars(member := copy.copy(optimizer)).update(own)
            member.settings()
            member.lr *= optimizer.schedule_factor if "lr" in own else 1
            self.optimizers.append(member)

    def check(self) -> None:
        matches("groups", self._patterns, list(self._trainable), "weight that trains")

    def number_of(self, weight: str) -> int:
        found = (at for at, x in enumerate(self._patterns, 1) if x == weight or fnmatch.fnmatchcase(weight, x))
        return next(found, 0)

    def settings(self) -> dict[str, float]:
        """The settings of all groups, each with its group's number and a slash in front."""
        return {f"{at}/{name}": x for at, own in enumerate(self.optimizers) for name, x in own.settings().items()}

    def structure(self) -> Hashable:
        return (*self._patterns, *(optimizer.structure() for optimizer in self.optimizers))

    def moment_names(self) -> list[str]:
        return list(dict.fromkeys(name for optimizer in self.optimizers for name in optimizer.moment_names()))
