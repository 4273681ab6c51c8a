"""Gives a checkpoint's network one of its family's own heads, so that transformers can load the result."""

from pathlib import Path
from typing import Any

from claret.runtime.model.declarations import Role, declare_source_storage
from claret.runtime.model.formats.pretrained import CONFIG, Pretrained
from claret.runtime.model.model import Model
from claret.runtime.model.payloads import Fetched
from claret.runtime.model.transforms.lora.parameters import CLASSIFIERS
from claret.session.architectures import loading, saving

_LABEL_KEYS = "id2label", "label2id", "num_labels", "_num_labels", "problem_type"


def class_with_head(model: Model, ending: str) -> str | None:
    """The class of the model's family that ends like "ForImageClassification"; None if there is no such class."""
    if not saving.is_pretrained(model):
        return None
    return loading.find_class(saving.settings_of(model), CONFIG)[0].class_for(ending)


def class_name(model: Model) -> str:
    return loading.find_class(saving.settings_of(model), CONFIG)[1]


def with_head(model: Model, architecture: str, count: int, seed: int) -> tuple[Model, list[str]]:
    """The network as that class, with `count` labels, and the names of the weights that are new."""
    settings = {key: value for key, value in saving.settings_of(model).items() if key not in _LABEL_KEYS}
    family, _ = loading.find_class(settings, CONFIG)
    known = saving.left_out_tensors(model, family) | saving.merged_weights(model, family)
    kept = Fetched.by(known.__getitem__, (name for name in known if name.partition(".")[0] not in CLASSIFIERS))
    origin = model.extras.origin
    source = Pretrained(settings | label_settings(count), kept, origin.path or Path(), origin.folder or Path())
    result, new = loading.build_as(source, architecture, seed)
    types = {name.removeprefix(f"{family.prefix}."): weight.source_storage for name, weight in model.weights.items()}
    for name, weight in result.weights.items():
        if storage := types.get(name.removeprefix(f"{family.prefix}.")):
            declare_source_storage(weight.tensor, storage)
    result.extras = model.extras.source_only()
    return result, [name for name in new if result.weights[name].role is not Role.STATISTIC]


def label_settings(count: int) -> dict[str, Any]:
    """The entries of config.json for classes that have no names."""
    names = [f"LABEL_{at}" for at in range(count)]
    return {"id2label": {str(at): x for at, x in enumerate(names)}, "label2id": {x: at for at, x in enumerate(names)}}
