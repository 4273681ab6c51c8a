"""Reads the file beside a set of masks that names their classes."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from claret.errors import InputError
from claret.runtime.model.formats.text_files import name_key, read_text
from claret.session.data.mask_legend import MaskClass
from claret.session.data.masks import colour
from claret.session.data.rows import read_rows
from claret.session.data.splits import words_in

_NAMES = re.compile(
    r"_?(classes|class_?(names|dict|map|list|labels)|label_class_dict|label_?map|id2label|label2id)\.(txt|json|csv|tsv)"
    r"|(labels|label_names)\.(txt|json)"
)
# The words of a column's title, in the order in which they count.
_NUMBER_WORDS = "value", "id", "index", "idx", "number"
_NAME_WORDS = "name", "names", "title", "class", "label", "category"
_COLOUR_WORDS = "color", "colour", "rgb", "hex"
_NUMBER = re.compile(r"-?[0-9]{1,9}(\.0+)?")
_CHANNELS = r"(\d{1,3})[, ]+(\d{1,3})[, ]+(\d{1,3})"
_LINES = (
    re.compile(rf"(?P<name>[^:]+):(?P<colour>{_CHANNELS}):.*"),  # CVAT's
    re.compile(rf"(?P<colour>{_CHANNELS})\s+(?P<name>.+)"),
    re.compile(rf"(?P<name>.+?)[\s:,]+(?P<colour>{_CHANNELS})"),
    re.compile(r"(?P<id>-?\d+)[\s:,;=]+(?P<name>.+)"),
    re.compile(r"(?P<name>.+?)\s*[\t:,;=]\s*(?P<id>-?\d+)"),
    re.compile("(?P<name>.+)"),
)
_LABELME_VOID = "__ignore__"  # its first line, which has the number -1


def find_class_file(folders: Iterable[Path]) -> Path | None:
    """That of the first folder that has one."""
    files = (file for folder in folders for file in sorted(folder.iterdir()))
    return next((file for file in files if _NAMES.fullmatch(name_key(file.name)) and file.is_file()), None)


def read_classes(path: Path, encoding: str | None = None) -> list[MaskClass]:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        entries = [(row.place, row.fields) for row in read_rows(path, encoding)]
    else:
        text = read_text(path, encoding, "name its encoding with --encoding")
        entries = _from_json(text, path) if suffix == ".json" else _from_lines(text, path)
    classes = [_to_class(place, fields) for place, fields in entries]
    if not classes:
        raise InputError(f"{path} names no classes")
    for kind in "number", "colour":
        given = [getattr(x, kind) for x in classes]
        if None in given and any(x is not None for x in given):
            raise InputError(f"{entries[given.index(None)][0]} has no {kind}, though other classes have one")
    key = "colour" if classes[0].number is None else "number"
    seen = set()
    for (place, _), value in zip(entries, (getattr(x, key) for x in classes), strict=True):
        if value is not None and value in seen and value not in (-1, 255):
            raise InputError(f"{place} repeats the {key} of another class")
        seen.add(value)
    return classes


def _from_lines(text: str, path: Path) -> list[tuple[str, Mapping[str, Any]]]:
    lines = {f"{path}: line {at}": line.strip() for at, line in enumerate(text.splitlines(), 1)}
    lines = {place: line for place, line in lines.items() if line and line[0] != "#" and line != _LABELME_VOID}
    form = next(form for form in _LINES if all(map(form.fullmatch, lines.values())))
    return [(place, found.groupdict()) for place, line in lines.items() if (found := form.fullmatch(line))]


def _from_json(text: str, path: Path) -> list[tuple[str, Mapping[str, Any]]]:
    """A list of names or of objects, or an object that pairs each name with a number or a colour, either way round."""
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from error
    if isinstance(found, dict):
        inner = (found.get(key) for key in ("id2label", "classes", "labels", "categories", "names", "label2id"))
        found = next((x for x in inner if isinstance(x, list | dict)), found)
    if isinstance(found, list):
        return [(f"{path}: item {at}", x if isinstance(x, dict) else {"name": x}) for at, x in enumerate(found, 1)]
    if not isinstance(found, dict):
        raise InputError(f"{path} must hold a list of names, or an object with a name for each number")
    has_numbers = all(map(_NUMBER.fullmatch, found))
    entries: list[tuple[str, Mapping[str, Any]]] = []
    for key, value in found.items():
        kind = "name" if has_numbers else "id" if _NUMBER.fullmatch(str(value)) else "colour"
        rest = value if isinstance(value, dict) else {kind: value}
        entries.append((f"{path}: the entry {key!r}", {"id" if has_numbers else "name": key, **rest}))
    return entries


def _to_class(place: str, fields: Mapping[str, Any]) -> MaskClass:
    rest = {name_key(str(title)): x for title, x in fields.items() if x is not None and str(x).strip()}

    def take(words: Iterable[str]) -> Any:
        title = next((title for word in words for title in rest if word in words_in(title)), None)
        return None if title is None else rest.pop(title)

    channels = [take(words) for words in (("r", "red"), ("g", "green"), ("b", "blue"))]
    shown = take(_COLOUR_WORDS) if None in channels else channels
    number = take(_NUMBER_WORDS)
    name = take(_NAME_WORDS)
    if number is None and (others := [x for x in map(str, rest.values()) if _NUMBER.fullmatch(x.strip())]):
        number = others[0] if any(word in rest for word in _NAME_WORDS) else None
    if name is None or isinstance(name, list | dict):
        raise InputError(f"{place} has no class under 'name' or 'class'")
    if number is not None and not _NUMBER.fullmatch(str(number).strip()):
        raise InputError(f"{place} has {number!r:.40} where the number of a class is needed")
    return MaskClass(
        str(name).strip(),
        None if number is None else int(float(number)),
        None if shown is None else _parse_colour(shown, place),
    )


def _parse_colour(given: Any, place: str) -> int:
    text = (",".join(map(str, given[:3])) if isinstance(given, list) else str(given)).strip(" ()[]")
    if re.fullmatch("#?[0-9a-fA-F]{6}", text):
        return int(colour(*bytes.fromhex(text.lstrip("#"))))
    if (found := re.fullmatch(_CHANNELS, re.sub(r"\.0+\b", "", text))) and max(map(int, found.groups())) < 256:
        return int(colour(*map(int, found.groups())))
    raise InputError(f"{place} has {given!r:.40} where a colour such as #ff8000 or 255,128,0 is needed")
