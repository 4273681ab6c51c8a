"""What a model carries beside its graph and its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from claret.geometry import Array
from claret.runtime.model.origins import Origin


@dataclass(frozen=True)
class TrainingState:
    """See the table Training in claret.fbs."""

    loss: dict[str, Any]
    optimizer: dict[str, Any]
    options: dict[str, Any]
    progress: dict[str, Any]
    tensors: Mapping[str, Array]


@dataclass(frozen=True)
class Extras:
    training: TrainingState | None = None
    programs: Mapping[str, Mapping[tuple[str, ...], Any]] = field(default_factory=dict)  # by device and kernel keys
    mindspore: tuple[bytes, Sequence[str] | None] | None = None  # the .ms file that it came from, and its loss names
    origin: Origin = field(default_factory=Origin)

    def source_only(self) -> "Extras":
        """What stays true of a model that is made from this one."""
        return Extras(mindspore=self.mindspore, origin=self.origin)
