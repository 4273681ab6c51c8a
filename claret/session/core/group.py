"""Sessions that share weights, state and one workspace."""

import fnmatch
from collections.abc import Sequence

from claret.runtime.execution.engine import Workspace
from claret.runtime.execution.kv_cache import StateValues
from claret.runtime.execution.state import Slot
from claret.session.core.engines import open_workspace


class Group:
    """Pass it to sessions as `group=`. They run on its device and take turns.

    Weights whose names match a pattern in `share` are one tensor for all members, so that a session serves what a
    trainer has just learnt. State is shared by input name. The memory goes with the last member.
    """

    def __init__(self, device: str | None = None, kernels: str | None = None, share: Sequence[str] | str = "*") -> None:
        self._options, self._patterns = (device, kernels), [share] if isinstance(share, str) else list(share)
        self._open()

    def shares(self, name: str) -> bool:
        return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in self._patterns)

    def join(self) -> Workspace:
        if self.workspace.closed:
            self._open()
        return self.workspace

    def _open(self) -> None:
        self.workspace = open_workspace(*self._options)
        self.state = StateValues(self.workspace)
        self.weights: dict[str, tuple[Slot, str]] = {}  # with the token that each was loaded with
