"""Finds the splits in a folder of data files, by the names that Hugging Face's datasets goes by."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from claret.errors import InputError, suggest, warn
from claret.runtime.model.formats.text_files import format_suffix, name_key
from claret.session.data.row_files import JSON_SUFFIXES, SUFFIXES
from claret.session.data.splits import split_kind, words_in

PARTIAL_SUFFIX = ".partial.jsonl"  # of the answers of a run that was stopped

_NO_DATA = {"config", "dataset_info", "dataset_infos", "dataset_dict", "state", "readme", "license", "requirements"}
_SHARD = re.compile(r"-\d+-of-\d+.*|[-._ ]*\d*$")


@dataclass(frozen=True)
class Split:
    name: str
    files: tuple[Path, ...]

    def __str__(self) -> str:
        more = f" and {len(self.files) - 1} more file(s)" if len(self.files) > 1 else ""
        return f"the split {self.name!r} ({self.files[0]}{more})"


class SplitFolder:
    """A folder's data files, by split. Where no name tells a split, all are one."""

    def __init__(self, root: Path) -> None:
        self._root = root
        files = [path for path in root.rglob("*") if _is_data(path.relative_to(root)) and path.is_file()]
        self._files: dict[str, list[Path]] = defaultdict(list)
        for path in sorted(files, key=_natural_order):
            self._files[_split_name(path.relative_to(root))].append(path)
        if not any(map(_kind_of, self._files)):
            self._files = {"train": sorted(files, key=_natural_order)} if files else {}

    @property
    def has_tables(self) -> bool:
        return any(_format_of(path) not in (".json", ".txt") for files in self._files.values() for path in files)

    def has(self, kind: str) -> bool:
        return bool(self._names_of(kind))

    def choose(self, name: str | None, *kinds: str) -> Split:
        """The split of that name, or else that of the first of these kinds that the folder has."""
        if not self._files:
            raise InputError(f"{self._root} holds no .jsonl, .json, .csv, .tsv, .parquet or .txt file")
        if name:
            found = [x for x in self._files if x == name_key(name)] or self._names_of(split_kind(name) or name)
        else:
            found = next(filter(None, map(self._names_of, kinds)), [])
        if not found:
            wanted = name or kinds[0]
            raise InputError(f"{self._root} has no split {wanted!r}; with --split, {suggest('', self._files)}")
        if len(found) > 1:
            raise InputError(f"{self._root} has the splits {', '.join(found)}; choose one with --split")
        return self._split(found[0])

    def validation_for(self, training: Split) -> Split | None:
        found = [] if _kind_of(training.name) == "validation" else self._names_of("validation")
        found = [x for x in found if words_in(x)[1:] == words_in(training.name)[1:]] or found
        if len(found) > 1:
            warn(f"{self._root} has the splits {', '.join(found)}; none is held out unless --validation-data names it")
        return self._split(found[0]) if len(found) == 1 else None

    def _names_of(self, kind: str) -> list[str]:
        """A name that is only the kind's word counts before longer ones, such as train_small."""
        names = [name for name in self._files if _kind_of(name) == kind]
        return [name for name in names if split_kind(name)] or names

    def _split(self, name: str) -> Split:
        files = self._files[name]
        files = [path for path in files if format_suffix(path) != ".txt"] or files
        for path in files:
            if _subset_of(path.relative_to(self._root)) != _subset_of(files[0].relative_to(self._root)):
                raise InputError(f"{self._root} holds several data sets, as {files[0]} and {path}; name one's folder")
            if _format_of(path) != _format_of(files[0]):
                raise InputError(f"{files[0]} and {path} may be the same data in two formats; name one of them")
        if (shard := re.search(r"-\d+-of-(\d+)", files[0].name)) and len(files) < int(shard[1]):
            warn(f"{files[0].parent} has only {len(files)} of the {int(shard[1])} files of the split {name!r}")
        return Split(name, tuple(files))


def _is_data(path: Path) -> bool:
    is_hidden = any(part.startswith((".", "__", "cache-")) for part in path.parts)
    is_other = name_key(path.stem) in _NO_DATA or path.name.endswith(PARTIAL_SUFFIX)
    return format_suffix(path) in SUFFIXES and not (is_hidden or is_other)


def _split_name(path: Path) -> str:
    """The folder's name or the file's, without its shard's number. A folder's counts first, but for a full shard."""
    own = _SHARD.sub("", name_key(path.name).rpartition(format_suffix(path))[0], count=1)
    folders = [name for name in map(name_key, path.parent.parts) if _kind_of(name)]
    return folders[0] if folders and not ("-of-" in path.name and _kind_of(own)) else own


def _subset_of(path: Path) -> tuple[str, ...]:
    """The folders above the split's own, such as GLUE's sst2."""
    parts = path.parent.parts
    return parts[: next((at for at, name in enumerate(parts) if _kind_of(name_key(name))), len(parts))]


def _format_of(path: Path) -> str:
    return ".json" if format_suffix(path) in JSON_SUFFIXES else format_suffix(path)


def _kind_of(name: str) -> str | None:
    """In a name with two such words, as train_eval, the last one counts."""
    return next(filter(None, map(split_kind, reversed(words_in(name)))), None)


def _natural_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), path.as_posix())
