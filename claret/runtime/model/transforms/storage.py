"""Stores the weights of an export in another type."""

import numpy as np

from claret.geometry import Array
from claret.runtime.model.payloads import Fetched
from claret.runtime.model.transforms.transform import Snapshot, Transform
from claret.runtime.model.transforms.weight_storage import with_storage


class Storage(Transform):
    """The model takes any type of `with_storage`. The bare values take only floating-point types."""

    def __init__(self, storage: str) -> None:
        self._storage = storage

    def to_file(self, snapshot: Snapshot) -> Snapshot:
        values = Fetched.by(lambda name: self._convert(snapshot.values[name]), snapshot.values)
        return Snapshot(values, lambda: with_storage(snapshot.model, self._storage, snapshot.values))

    def _convert(self, values: Array) -> Array:
        """What float16 cannot hold, such as a mask, keeps its type."""
        with np.errstate(over="ignore"):
            narrow = values.astype(self._storage, copy=False)
        return values if (np.isinf(narrow) != np.isinf(values)).any() else narrow
