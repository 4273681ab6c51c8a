"""Chooses the classes for a set of masks, and whether the model needs a new head for them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from claret.errors import InputError
from claret.session.data.classes import class_key, pad_classes
from claret.session.data.mask_legend import BACKGROUND, USUAL_VOID, Legend, MaskClass, recorded_legend, usual_colour
from claret.session.data.masks import BLACK, WHITE, WIDE_WHITE, Survey, colour, describe_value
from claret.session.tasks.job_data import JobData
from claret.session.tasks.labels.choice import confirm_new_head

_VOID_NAMES = "void", "ignore", "unlabel"
_MOST_UNUSED_OUTPUTS = 100  # numbers that would leave more are levels of grey
_VOC_CLASSES = 21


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
        return Legend([MaskClass(BACKGROUND, 0, BLACK), MaskClass("foreground", 1, colour(WHITE, WHITE, WHITE))])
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
    values = [x for x in survey.values if x not in USUAL_VOID]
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
        legend = replace(legend, classes=[MaskClass(BACKGROUND, 0, BLACK), *classes])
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
    void = () if survey.is_black_and_white else USUAL_VOID
    needed = {shown for value, shown in survey.colours.items() if value not in void} - {BLACK}
    if not survey.has_colours and listed[0].colour and needed <= {x.colour for x in listed}:
        return [replace(x, number=by_colour.get(x.colour or 0)) for x in listed]
    values = [x for x in survey.values if x >= 0 and not survey.has_colours]
    top = max([int(survey.is_black_and_white), *(x for x in values if x not in USUAL_VOID)])
    if top > len(listed) and len(listed) in (len(values), len(values) - (WHITE in values)):
        return [replace(x, number=value) for x, value in zip(listed, values, strict=False)]
    has_background = any(word in class_key(listed[0].name) for word in (BACKGROUND, *_VOID_NAMES))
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
