"""A Transform is an edit that a session makes to its model, with the ways back to the file and from it."""

import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from claret.geometry import Array
from claret.runtime.model.model import Model
from claret.runtime.model.payloads import Fetched


class Snapshot:
    """A session's model with its current weights. Nothing is read or built until it is asked for.

    Attributes:
        values: The weights, before the model's types round them. Each is fetched anew at each use.
    """

    def __init__(self, values: Fetched, make_model: Callable[[], Model]) -> None:
        self.values = values
        self._make_model = make_model

    @functools.cached_property
    def model(self) -> Model:
        return self._make_model()

    def edit(self, edit: Callable[[Model], Model], changed: Fetched, removed: Container[str] = ()) -> "Snapshot":
        """The snapshot after an edit of its graph, in which some weights are new or changed, and some are gone."""
        kept = Fetched.by(self.values.__getitem__, (name for name in self.values if name not in removed))
        return Snapshot(kept | changed, lambda: edit(self.model).with_weights(changed))


class Transform:
    """Each method changes nothing unless a subclass overrides it.

    A checkpoint holds the model as `apply` left it, so `apply` must also recognise its own earlier work.
    """

    is_visible = False  # whether a session's `weights` and `model` show the edit, so that only `export` undoes it

    def apply(self, model: Model) -> Model:
        """The model that the session runs."""
        return model

    def with_parameters(self, trainable: Iterable[str]) -> list[str]:
        """The names of the weights that train after the edit, given those that were selected."""
        return list(trainable)

    def to_file(self, snapshot: Snapshot) -> Snapshot:
        """The model and the weights as they leave the session."""
        return snapshot

    def from_file(self, weights: dict[str, Array], current: Mapping[str, Array]) -> dict[str, Array]:
        """The update for the session's `current` weights, given new ones under the file's names."""
        return weights


def to_file(transforms: Sequence[Transform], snapshot: Snapshot) -> Snapshot:
    for transform in reversed(transforms):
        snapshot = transform.to_file(snapshot)
    return snapshot


def from_file(
    transforms: Iterable[Transform], weights: dict[str, Array], current: Mapping[str, Array]
) -> dict[str, Array]:
    for transform in transforms:
        weights = transform.from_file(weights, current)
    return weights
