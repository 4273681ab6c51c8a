"""The held-out figures as a run begins, to compare with those at its end."""

from typing import Any

from claret.session.training.callbacks.base import Callback, Progress


class HeldOutStart(Callback):
    """It uses the plan that validates each epoch. Checkpoints hold its state under this name, so a resume keeps it."""

    def __init__(self, has_new_head: bool) -> None:
        self.figures: dict[str, float] = {}
        self.has_new_head = has_new_head

    def on_epoch_begin(self, progress: Progress) -> None:
        if not progress.total_steps:
            self.figures = progress.validate()

    def state(self) -> dict[str, Any]:
        return {"figures": self.figures, "has_new_head": self.has_new_head} if self.figures else {}

    def restore(self, state: dict[str, Any]) -> None:
        self.figures = dict(state["figures"])
        self.has_new_head = state["has_new_head"]
