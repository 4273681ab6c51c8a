"""Reads a YAML file so that every error can name its line.

Values stay text until they are asked for as numbers, so a name like `on` or a hash like `12e45` needs no quotes.
"""

import functools
from dataclasses import dataclass

import yaml

from claret.errors import InputError
from claret.runtime.model.files import FilePath
from claret.runtime.model.formats.text_files import read_text


@dataclass(frozen=True)
class Entry:
    """A value in the file, with the key that it stands under."""

    path: FilePath
    name: str
    line: int
    node: yaml.Node

    def __getitem__(self, key: str) -> "Entry":
        """The value of a key in any letter case."""
        found = [entry for name, entry in self.entries.items() if name.strip().lower() == key]
        if not found:
            raise self.problem(f"lacks {key!r}")
        if len(found) > 1:
            raise found[1].problem("is given twice")
        return found[0]

    @functools.cached_property
    def entries(self) -> dict[str, "Entry"]:
        if not isinstance(self.node, yaml.MappingNode):
            raise self.problem("must hold keys with values")
        entries: dict[str, Entry] = {}
        for key, value in self.node.value:
            name = Entry(self.path, "a key", line := key.start_mark.line + 1, key).text()
            entry = Entry(self.path, repr(name), line, value)
            if entries.setdefault(name, entry) is not entry:
                raise entry.problem("is given twice")
        return entries

    def text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode):
            raise self.problem("must be a single value")
        return str(self.node.value)

    def number(self) -> float:
        try:
            return float(self.text().lower().replace(".inf", "inf").replace("\u2212", "-"))
        except ValueError:
            raise self.problem(f"must be a number, but is {self.text()!r}") from None

    def problem(self, text: str) -> InputError:
        return InputError(f"{self.path}: line {self.line}: {self.name} {text}")


def read_yaml(path: FilePath) -> Entry:
    text = read_text(path)
    try:
        node = yaml.compose(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        place = f": line {mark.line + 1}, column {mark.column + 1}" if (mark := error.problem_mark) else ""
        context = f" ({error.context} on line {mark.line + 1})" if (mark := error.context_mark) else ""
        hint = "; replace tabs and no-break spaces with plain spaces" if "\t" in text or "\u00a0" in text else ""
        raise InputError(f"{path}{place} is not YAML: {error.problem}{context}{hint}") from error
    except yaml.reader.ReaderError as error:
        line = 1 + text.count("\n", 0, text.find(chr(error.character)))
        raise InputError(f"{path}: line {line} is not YAML: {error.reason}") from error
    if node is None:
        raise InputError(f"{path} is empty")
    return Entry(path, "the file", node.start_mark.line + 1, node)
