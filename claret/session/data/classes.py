"""The names of a model's classes, and which of its outputs each class of the data gets."""

import math
import re
from collections.abc import Iterable, Sequence

from claret.errors import InputError, suggest, warn
from claret.runtime.model.formats.text_files import name_key
from claret.runtime.model.model import Model
from claret.session.data.model_settings import find_setting, recorded_names
from claret.session.training.fit.batches import CLASSES

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


def class_key(name: str) -> str:
    """Equal for the spellings of one class. pandas writes 1.0 for 1 once a column has held a blank."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", name_key(name))


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text)) and math.isfinite(float(text))


def class_names(texts: Iterable[str]) -> list[str]:
    """Each class in its first spelling. They are sorted, and numbers by their values."""
    first = {class_key(text): text for text in reversed(dict.fromkeys(texts))}
    if all(map(is_number, first)):
        return sorted(first, key=float)
    return [first[key] for key in sorted(first)]


def known_classes(model: Model, outputs: int | None = None) -> list[str]:
    """The names of the model's outputs, from its metadata, its graph or config.json. Empty if none has any."""
    if (recorded := recorded_names(model, CLASSES)) is not None:
        return recorded
    names = _classes_in_graph(model) or _published_classes(model)
    outputs = outputs or output_count(model)
    fits_head = outputs in (None, len(names)) or (outputs, len(names)) == (1, 2)
    are_unnamed = all(name == f"LABEL_{at}" for at, name in enumerate(names))
    return names if fits_head and not are_unnamed else []


def are_placeholders(names: Sequence[str]) -> bool:
    """Whether these names only count the outputs."""
    return all(name in (f"LABEL_{at}", str(at)) for at, name in enumerate(names))


def output_count(model: Model) -> int | None:
    """How many scores the model gives for a sample, a token or a pixel, if its file says."""
    shape = next((spec.shape for spec in model.outputs if "float" in spec.type_text), None) or ()
    count = None if len(shape) < 2 else shape[-1] if len(shape) == 3 else shape[1]
    return count if isinstance(count, int) else None


def pad_classes(classes: Sequence[str], outputs: int) -> list[str]:
    """The classes, and a placeholder for each further output."""
    return [*classes, *(f"class {at}" for at in range(len(classes), outputs))]


def order_classes(names: Sequence[str], known: Sequence[str], outputs: int | None = None) -> list[str]:
    """A name for each output, for training on the classes `names`. The outputs keep the meanings that they have."""
    places = {class_key(name): at for at, name in enumerate(known)}
    new = [name for name in names if class_key(name) not in places]
    if not new:
        return list(known)
    named = list(known)
    while named and named == pad_classes(named[:-1], len(named)):
        named.pop()
    by_number = {number: name for name in names if (number := _number(name)) is not None}
    if len(by_number) == len(names) and max(by_number) < (outputs or len(known)) and _allow_numbers(named):
        return named + [by_number.get(at, str(at)) for at in range(len(named), max(by_number) + 1)]
    if 2 * (len(names) - len(new)) >= len(named):
        return named + new
    # Most of the model's classes are gone, so this is another job. Those that remain stay in place where they can.
    kept = {at: name for name in names if (at := places.get(class_key(name), len(names))) < len(names)}
    others = (name for name in names if name not in kept.values())
    return [kept[at] if at in kept else next(others) for at in range(len(names))]


def class_numbers(names: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """The output for each of these names. A whole number that is no class's name is that of an output."""
    places: dict[str, list[int]] = {}
    for at, name in enumerate(classes):
        places.setdefault(class_key(name), []).append(at)
    numbers = {}
    for name in names:
        found = places.get(class_key(name), [])
        found = [at for at in found if classes[at] == name] or found
        if len(found) > 1:
            raise InputError(
                f"the class {name!r} could be the model's output {found[0]} or {found[1]}; call the classes by number"
            )
        number = found[0] if found else _number(name) if _allow_numbers(classes) else None
        if number is None or number >= len(classes):
            raise InputError(f"the class {name!r} is unknown; {suggest(name, classes)}")
        numbers[name] = number
    return numbers


def _number(name: str) -> int | None:
    return int(name) if re.fullmatch("[0-9]{1,9}", name) else None


def _allow_numbers(classes: Sequence[str]) -> bool:
    """Whether a number can stand for an output: no class is called by another number than its own."""
    return all(_number(name) in (None, at) for at, name in enumerate(classes))


def _classes_in_graph(model: Model) -> list[str]:
    """skl2onnx looks the best output's number up in a list of the classes."""
    structure = model.structure
    for op in structure.ops:
        if op.proto.op_type == "ArrayFeatureExtractor" and op.inputs[0] in structure.stored:
            source = structure.producers.get(op.inputs[1])
            names = [str(x) for x in model.values(op.inputs[0]).ravel().tolist()]
            if source and source.op_type == "ArgMax" and names != list(map(str, range(len(names)))):
                return names
    return []


def _published_classes(model: Model) -> list[str]:
    """transformers' id2label, or timm's label_names."""
    found = find_setting(model, "config.json", "id2label") or find_setting(model, "config.json", "label_names")
    if not found:
        return []
    names, file = found
    if isinstance(names, dict) and set(names) == set(map(str, range(len(names)))):
        names = [names[str(at)] for at in range(len(names))]
    if not isinstance(names, list):
        warn(f"the classes in {file} are not numbered from 0 without gaps, so their names are not used")
        return []
    return list(map(str, names))
