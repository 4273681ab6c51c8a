"""What the sessions of a group have in common."""

import threading

from claret.runtime.execution.shared import SharedBuffers
from claret.runtime.execution.state import Clock
from claret.runtime.opencl.runtime import Runtime


class Workspace:
    """A queue with its memory, or numpy. The engines on one take turns, and the last to close closes it."""

    def __init__(
        self, runtime: Runtime | None, no_device: str = "there is no device", may_skip_device: bool = False
    ) -> None:
        self.runtime = runtime
        self.no_device = no_device
        self.may_skip_device = may_skip_device  # for a graph that is too small, since nobody has asked for the device
        self.shared = SharedBuffers(runtime.allocator, runtime.programs) if runtime else None
        self.clock = Clock()
        self.lock = threading.RLock()
        self.users = 0
        self.closed = False
        self.is_running = False  # whether a run has tensors in the device's temporaries

    def leave(self) -> None:
        self.users -= 1
        self.closed = not self.users
        if self.closed and self.runtime and self.shared:
            self.shared.close()
            self.runtime.close()
