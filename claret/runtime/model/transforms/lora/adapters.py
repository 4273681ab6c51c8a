"""LoRA as a transform: adapters train beside their layers, and an export adds them into the weights."""

from claret.runtime.model.model import Model
from claret.runtime.model.transforms.lora.adding import Request, add_adapters
from claret.runtime.model.transforms.lora.merging import merge
from claret.runtime.model.transforms.lora.record import adapters_of
from claret.runtime.model.transforms.transform import Snapshot, Transform


class Adapters(Transform):
    """Without a request, it serves only the adapters that the model has."""

    is_visible = True

    def __init__(self, request: Request | None) -> None:
        self._request = request

    def apply(self, model: Model) -> Model:
        return add_adapters(model, self._request) if self._request else model

    def to_file(self, snapshot: Snapshot) -> Snapshot:
        if not adapters_of(snapshot.model):
            return snapshot
        model, merged = merge(snapshot.model, snapshot.values)
        return Snapshot(snapshot.values | merged, lambda: model)
