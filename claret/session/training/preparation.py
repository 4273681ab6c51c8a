"""Brings a file's model into the form that trains, by a list of transforms."""

from dataclasses import dataclass

from claret.errors import InputError
from claret.runtime.model.model import Model
from claret.runtime.model.transforms.batch_norm import RestoredBatchNorm
from claret.runtime.model.transforms.lora.adapters import Adapters
from claret.runtime.model.transforms.lora.adding import Request
from claret.runtime.model.transforms.ties import Ties
from claret.runtime.model.transforms.training_form import TrainingForm
from claret.runtime.model.transforms.transform import Transform
from claret.session.training.lora import adapter_names
from claret.session.training.selection import Patterns, kept_for_group, select

_GUESSES = "the file does not show all that is meant to train; `claret inspect` gives each tensor's role."
_NOTHING_RESTORED = (
    "restore_batch_norm has no effect: no hidden convolution without a normalization has a weight and a bias of its "
    "own that train"
)


@dataclass(frozen=True)
class Prepared:
    model: Model
    transforms: list[Transform]  # in the order in which they were applied
    restored: RestoredBatchNorm
    trainable: list[str]
    warnings: list[str]


def prepare(
    model: Model,
    trainable: Patterns,
    frozen: Patterns,
    lora: Request | None,
    *,
    separate_merged: bool | None,
    tie_weights: bool | None,
    restore_batch_norm: bool,
    is_in_group: bool,
) -> Prepared:
    """The arguments are those of `TrainSession`."""
    transforms: list[Transform] = []

    def apply(transform: Transform) -> None:
        nonlocal model
        model = transform.apply(model)
        transforms.append(transform)

    kept = []
    if is_in_group:
        kept = kept_for_group(model, separate_merged, tie_weights)
        separate_merged = bool(separate_merged)
        tie_weights = bool(tie_weights)
    if separate_merged is None and trainable is None and (lora or adapter_names(model)):
        separate_merged = False  # the base is frozen, and adapters go by the file's names

    form = TrainingForm(separate_merged)
    apply(form)
    apply(Adapters(lora))
    merges = form.merges if separate_merged is None else []
    selection = select(model, merges, trainable, frozen, adapter_names(model), tie_weights)
    apply(Ties(selection.ties))
    restored = RestoredBatchNorm(set(selection.trainable) if restore_batch_norm else ())
    apply(restored)

    if restored.layers and adapter_names(model):
        raise InputError("restored BatchNorm layers change the base weights, so they cannot train beside LoRA")
    warnings = [_NOTHING_RESTORED] if restore_batch_norm and not restored.layers else []
    if guesses := [*selection.guesses, *kept]:
        warnings.append("\n".join([_GUESSES, *guesses]))
    names = list(selection.trainable)
    for transform in transforms:
        names = transform.with_parameters(names)
    return Prepared(model, transforms, restored, names, warnings)
