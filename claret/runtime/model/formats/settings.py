"""The rule for a publisher's settings file: each key is honoured, has no effect on the result, or is refused."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from claret.errors import ClaretError, ModelError, warn
from claret.runtime.model.files import FilePath


@dataclass(frozen=True)
class SettingsKeys:
    """The keys of one kind of file. `refused` gives each of its keys the values, besides null, that ask for nothing."""

    honoured: Collection[str]
    no_effect: Collection[str] = ()
    refused: Mapping[str, Collection[Any]] = field(default_factory=dict)

    def __contains__(self, key: str) -> bool:
        return key in self.honoured or key in self.no_effect or key in self.refused

    def check(self, settings: Mapping[str, Any], file: FilePath, error: type[ClaretError] = ModelError) -> None:
        """Raise for a key that asks for what claret cannot do, and warn of those that it does not know."""
        for key, harmless in self.refused.items():
            if settings.get(key) is not None and settings[key] not in harmless:
                raise error(f"{file} sets {key} to {settings[key]!r:.80}, which claret does not support")
        if unknown := [key for key, value in settings.items() if key not in self and value is not None]:
            warn(f"{file} has settings that claret does not know, and so ignores: {', '.join(unknown)}")
