"""Legend: which of a model's outputs each value in a mask stands for, as the model records it."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Self

from claret.errors import ModelError
from claret.runtime.model.formats.text_files import read_text
from claret.runtime.model.model import Model
from claret.session.data.classes import known_classes, output_count
from claret.session.data.image_processors import reduces_labels
from claret.session.data.masks import WHITE, WIDE_WHITE, Survey, colour
from claret.session.data.model_settings import find_setting, settings_file
from claret.session.training.fit.batches import CLASSES, MASKS

LEGEND_FILE = "claret_masks.json"  # in a checkpoint's folder, which has no metadata

BACKGROUND = "background"


def usual_colour(index: int) -> int:
    """PASCAL VOC's palette, which deals an index's bits out to the channels from their top."""
    channels = (sum((index >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(8)) for channel in range(3))
    return int(colour(*channels))


USUAL_VOID = WHITE, WIDE_WHITE, usual_colour(WHITE)


@dataclass(frozen=True)
class MaskClass:
    """A class, with what stands for it in masks of numbers and in masks of colours."""

    name: str
    number: int | None = None
    colour: int | None = None


@dataclass(frozen=True)
class Legend:
    """A class for each output, or two for a single one.

    Attributes:
        void: The values that do not count, beside the usual ones.
    """

    classes: Sequence[MaskClass]
    void: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.classes)

    @property
    def names(self) -> list[str]:
        return [x.name for x in self.classes]

    @property
    def is_named(self) -> bool:
        return not all(name.isdigit() for name in self.names)

    @property
    def is_reduced(self) -> bool:
        """Whether 0 does not count and the classes start at 1, as transformers' do_reduce_labels says."""
        return 0 in self.void and self.classes[0].number == 1

    def outputs_for(self, survey: Survey) -> dict[int, int]:
        """By value."""
        keys = [x.colour if survey.has_colours else x.number for x in self.classes]
        outputs = {key: at for at, key in enumerate(keys) if key is not None and key not in self.void}
        if survey.is_black_and_white and len(self) == 2 and WHITE not in self.void:
            outputs.setdefault(WHITE, 1)
        return outputs

    def find_stray(self, survey: Survey) -> int | None:
        """A value that is no class, and not void either."""
        known = {*self.outputs_for(survey), *self.void, *USUAL_VOID}
        return next((value for value in survey.values if value not in known and value >= 0), None)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def numbered(cls, names: Sequence[str], void: Sequence[int] = (), first: int = 0) -> Self:
        numbers = [None if at + first == WHITE >= len(names) else at + first for at in range(len(names))]
        return cls([MaskClass(name, numbers[at], usual_colour(at)) for at, name in enumerate(names)], void)


def recorded_legend(model: Model) -> Legend | None:
    file = settings_file(model, LEGEND_FILE)
    if not (text := model.metadata.get(MASKS) or (file and read_text(file))):
        return None
    try:
        entries = json.loads(text)
        return Legend([MaskClass(**x) for x in entries["classes"]], list(entries["void"]))
    except (ValueError, TypeError, LookupError) as error:
        raise ModelError(f"the model's record of its masks' classes is damaged: {error}") from error


def segments(model: Model) -> bool:
    """Whether training has recorded that it does, or config.json names such a class."""
    if len(model.outputs[0].shape or ()) == 2:  # it has been given a head for whole images since
        return False
    found = find_setting(model, "config.json", "architectures")
    return recorded_legend(model) is not None or bool(found and "ForSemanticSegmentation" in str(found[0]))


def published_legend(model: Model) -> dict[str, str]:
    """The metadata that keeps what its folder says of its masks with a model that is written elsewhere."""
    channels = output_count(model)
    if MASKS in model.metadata or len(model.outputs[0].shape or ()) != 4 or not channels or not segments(model):
        return {}
    found = find_setting(model, "config.json", "id2label")
    if channels != (len(found[0]) if found else 2):  # it has been cut, or has another head
        return {}
    legend = legend_of(model, channels)
    return {MASKS: legend.to_json(), CLASSES: json.dumps(legend.names)}


def legend_of(model: Model, channels: int) -> Legend:
    """What the model's metadata or its folder's settings say of its outputs."""
    count = max(2, channels)
    if (recorded := recorded_legend(model)) and len(recorded) == count:
        return recorded
    names = known_classes(model, channels)
    names = [BACKGROUND, *names] if len(names) == 1 else names
    is_reduced = reduces_labels(model)
    void = [0] if is_reduced else []
    if (found := find_setting(model, "config.json", "semantic_loss_ignore_index")) and found[0] not in (WHITE, *void):
        void.append(found[0])
    return Legend.numbered(names if len(names) == count else list(map(str, range(count))), void, int(is_reduced))
