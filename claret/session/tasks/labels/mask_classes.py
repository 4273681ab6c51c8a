"""Which of a model's outputs each value in the masks stands for."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from claret.errors import InputError, ModelError
from claret.runtime.model.formats.text_files import read_text
from claret.runtime.model.model import Model
from claret.session.data.class_files import MaskClass
from claret.session.data.classes import class_key, known_classes, output_count, pad_classes
from claret.session.data.image_processors import reduces_labels
from claret.session.data.masks import BLACK, WHITE, WIDE_WHITE, Survey, colour, describe_value
from claret.session.data.model_settings import find_setting, settings_file
from claret.session.tasks.job_data import JobData
from claret.session.tasks.labels.choice import confirm_new_head
from claret.session.training.fit.batches import CLASSES, MASKS

LEGEND_FILE = "claret_masks.json"  # in a checkpoint's folder, which has no metadata

_BACKGROUND = "background"
_VOID_NAMES = "void", "ignore", "unlabel"
_MOST_UNUSED_OUTPUTS = 100  # numbers that would leave more are levels of grey
_VOC_CLASSES = 21


def usual_colour(index: int) -> int:
    """PASCAL VOC's palette, which deals an index's bits out to the channels from their top."""
    channels = (sum((index >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(8)) for channel in range(3))
    return int(colour(*channels))


_USUAL_VOID = WHITE, WIDE_WHITE, usual_colour(WHITE)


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
        known = {*self.outputs_for(survey), *self.void, *_USUAL_VOID}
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
    names = [_BACKGROUND, *names] if len(names) == 1 else names
    is_reduced = reduces_labels(model)
    void = [0] if is_reduced else []
    if (found := find_setting(model, "config.json", "semantic_loss_ignore_index")) and found[0] not in (WHITE, *void):
        void.append(found[0])
    return Legend.numbered(names if len(names) == count else list(map(str, range(count))), void, int(is_reduced))


def choose_legend(
    survey: Survey, listed: Sequence[MaskClass], file: Path | None, own: Legend, data: JobData
) -> tuple[Legend, bool]:
    """The legend for these masks, and whether it needs a new head. `listed` are the classes of a `file` beside them."""
    replaces = data.options.replace_head
    is_tuned = recorded_legend(data.model) is not None
    is_binary = survey.is_black_and_white and WHITE not in own.void
    stray = own.find_stray(survey)
    suits_white = is_tuned or (len(own) == 2 and own.is_named)
    if not listed and not replaces and stray is None and (suits_white or not is_binary):
        is_other_job = len(own) > 2 and (is_binary or (own.is_named and 2 * len(survey.values) < len(own)))
        if not is_other_job or replaces is False:
            return own, False
    wanted = _from_list(listed, survey, own, file) if listed else _from_values(survey, own)
    if not replaces and (matched := _match_names(wanted, own)):
        return matched, False
    if data.is_evaluated and stray is not None and not listed and (is_tuned or len(wanted) != len(own)):
        raise InputError(
            f"the mask {survey.values[stray]} has the value {describe_value(stray)}, which is none of the model's "
            f"{len(own)} classes"
        )
    problem = f"the masks have {len(wanted)} classes ({_some(wanted.names)}), but the model has {len(own)}"
    problem += f" ({_some(own.names)})" if own.is_named else ""
    if data.is_evaluated and len(wanted) != len(own):
        raise InputError(problem)
    is_free = len(wanted) == len(own) and not (replaces or own.is_named)
    if not is_free and confirm_new_head(data, problem, can_keep=len(wanted) <= len(own)):
        return wanted, True
    unused = [MaskClass(name) for name in pad_classes(wanted.names, len(own))[len(wanted) :]]
    return replace(wanted, classes=[*wanted.classes, *unused]), False


def _from_values(survey: Survey, own: Legend) -> Legend:
    """The classes of masks that come without names."""
    if survey.has_colours:
        return _from_colours(survey)
    if survey.is_black_and_white and WHITE not in own.void:
        return Legend([MaskClass(_BACKGROUND, 0, BLACK), MaskClass("foreground", 1, colour(WHITE, WHITE, WHITE))])
    values = [x for x in survey.values if x >= 0 and x not in (WHITE, WIDE_WHITE)]
    void = own.void if len(set(values) - set(own.void)) > 1 or 0 not in own.void else []
    values = [x for x in values if x not in void]
    if not values or values == [0]:
        raise InputError(f"the masks, such as {next(iter(survey.values.values()))}, mark no class beside 0")
    if survey.are_indices or values[-1] < max(2 * len(values), _MOST_UNUSED_OUTPUTS):
        first = int(own.is_reduced and bool(void))
        legend = Legend.numbered([str(x) for x in range(first, values[-1] + 1)], void, first)
        shown = survey.colours if survey.are_indices else {}
        classes = [replace(x, colour=shown.get(int(x.name), x.colour)) for x in legend.classes]
        return replace(legend, classes=classes)
    if WHITE in survey.values and values[-1] < WHITE:
        raise InputError(
            f"the masks have the greys {_some(list(map(str, survey.values)))}, so {WHITE} in {survey.values[WHITE]} "
            "may be a class or mark pixels that do not count; put a classes.txt beside them with a line such as "
            f"'{values[-1]} road' for each class"
        )
    return Legend([MaskClass(str(x), x, survey.colours.get(x)) for x in values], void)


def _from_colours(survey: Survey) -> Legend:
    values = [x for x in survey.values if x not in _USUAL_VOID]
    usual = [usual_colour(at) for at in range(_VOC_CLASSES)]
    if set(values) <= set(usual):
        values = usual[: max(1, *map(usual.index, values)) + 1]
    return Legend([MaskClass(describe_value(x), at, x) for at, x in enumerate(values)])


def _from_list(listed: Sequence[MaskClass], survey: Survey, own: Legend, file: Path | None) -> Legend:
    classes = list(listed) if listed[0].number is not None else _number(listed, survey, own)
    others = sorted(x.number for x in classes if x.number is not None and 0 <= x.number < WHITE)
    is_counted = len(others) > 1 and others[-1] <= len(others) < WHITE
    ignored = [x for x in classes if x.number == WHITE and (is_counted or class_key(x.name).startswith(_VOID_NAMES))]
    ignored += [x for x in classes if (x.number or 0) < 0]
    classes = [x for x in classes if x not in ignored]
    void = [x.colour for x in ignored if x.colour]
    if listed[0].number is not None:
        classes.sort(key=lambda x: x.number or 0)
    if listed[0].colour is None:
        shown = survey.colours if survey.are_indices else {}
        classes = [replace(x, colour=shown.get(x.number or 0, usual_colour(x.number or 0))) for x in classes]
    is_unshifted = not own.is_reduced and len(classes) > 2
    void += [x for x in own.void if is_unshifted or x not in (y.number for y in classes)]
    void = [x for x in void if x not in (y.colour for y in classes)]
    legend = Legend(classes, void if len(classes) > 1 else [])
    if legend.find_stray(survey) in (0, BLACK):
        legend = replace(legend, classes=[MaskClass(_BACKGROUND, 0, BLACK), *classes])
    if (stray := legend.find_stray(survey)) is not None:
        advice = "; give each class its colour there" if survey.has_colours and listed[0].colour is None else ""
        raise InputError(
            f"the mask {survey.values[stray]} has the value {describe_value(stray)}, which {file} does not name{advice}"
        )
    if len(legend) < 2:
        raise InputError(f"{file} names only one class, and the masks have no other")
    return legend


def _number(listed: Sequence[MaskClass], survey: Survey, own: Legend) -> list[MaskClass]:
    """Classes without numbers get those of their colours in the masks, or else those of their places."""
    by_colour = {shown: value for value, shown in survey.colours.items()}
    void = () if survey.is_black_and_white else _USUAL_VOID
    needed = {shown for value, shown in survey.colours.items() if value not in void} - {BLACK}
    if not survey.has_colours and listed[0].colour and needed <= {x.colour for x in listed}:
        return [replace(x, number=by_colour.get(x.colour or 0)) for x in listed]
    values = [x for x in survey.values if x >= 0 and not survey.has_colours]
    top = max([int(survey.is_black_and_white), *(x for x in values if x not in _USUAL_VOID)])
    if top > len(listed) and len(listed) in (len(values), len(values) - (WHITE in values)):
        return [replace(x, number=value) for x, value in zip(listed, values, strict=False)]
    has_background = any(word in class_key(listed[0].name) for word in (_BACKGROUND, *_VOID_NAMES))
    is_the_models = own.is_reduced and list(map(class_key, own.names)) == [class_key(x.name) for x in listed]
    first = int(is_the_models or (top == len(listed) and not has_background))
    return [replace(x, number=at) for at, x in enumerate(listed, first)]


def _match_names(wanted: Legend, own: Legend) -> Legend | None:
    """The model's classes with the values that these masks have for them, if it knows them all by name."""
    classes = {class_key(x.name): x for x in wanted.classes}
    known = list(map(class_key, own.names))
    if not (own.is_named and len(classes) == len(wanted) and all(known.count(key) == 1 for key in classes)):
        return None
    return replace(wanted, classes=[classes.get(class_key(name), MaskClass(name)) for name in own.names])


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (", ..." if names[8:] else "")
