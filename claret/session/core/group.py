"""Sessions that share weights, state and one workspace."""

import fnmatch
from collections.abc import Sequence

from claret.runtime.execution.kv_cache import StateValues
from claret.runtime.execution.state import Slot
from claret.runtime.execution.workspace import Workspace
from claret.session.core.engines import open_workspace


class Group:
    """Sessions that share weights and state. Pass it to each as `group=`; they run on its device and take turns.

    State is shared by input name. The memory goes with the last member.

    Args:
        device: As for `Session`.
        kernels: As for `Session`.
        share: Patterns over the names of the weights that are one tensor for all members.

    Example:
        >>> group = claret.Group()
        >>> trainer, server = claret.TrainSession("model.onnx", group=group), claret.Session("model.onnx", group=group)
    """

    def __init__(self, device: str | None = None, kernels: str | None = None, share: Sequence[str] | str = "*") -> None:
        self._options = (device, kernels)
        self._patterns = [share] if isinstance(share, str) else list(share)
        self._open()

    def shares(self, name: str) -> bool:
        """Whether the weight of this name is shared."""
        return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in self._patterns)

    def _join(self) -> Workspace:
        if self.workspace.closed:
            self._open()
        return self.workspace

    def _open(self) -> None:
        self.workspace = open_workspace(*self._options)
        self.workspace.may_skip_device = False  # the members' weights are to lie in one place
        self.state = StateValues(self.workspace)
        self.weights: dict[str, tuple[Slot, str]] = {}  # with the token that each was loaded with
