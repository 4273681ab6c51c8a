"""Reads clips of speech from rows that name their files, such as the metadata.jsonl of Hugging Face's audio folders."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from claret.errors import InputError, suggest
from claret.runtime.model.formats.text_files import format_suffix, name_key
from claret.session.data.audio_files import Audio, Embedded, File, has_audio_suffix
from claret.session.data.clip_times import choose_part
from claret.session.data.image_files import is_hidden
from claret.session.data.row import Row
from claret.session.data.row_files import SUFFIXES
from claret.session.data.splits import split_kind

_AUDIO_COLUMNS = "file_name", "audio", "audio_filepath", "audio_path", "path", "file", "filename"
_TEXT_COLUMNS = "transcription", "sentence", "transcript", "text"


@dataclass(frozen=True, slots=True)
class Clip:
    """One of `rows`, which is read anew at each use, since it may hold the audio itself. Names start at `folder`."""

    rows: Sequence[Row]
    at: int
    folder: Path

    @property
    def row(self) -> Row:
        return self.rows[self.at]

    @property
    def audio(self) -> Audio:
        """The part of `file` that the row means."""
        return choose_part(self.row, self.file)

    @property
    def file(self) -> File:
        row = self.row
        column = _find_column(row, _AUDIO_COLUMNS)
        name = value = row.get(column)
        if isinstance(value, dict):  # as Parquet files have it
            name = value.get("path")
            if isinstance(value.get("bytes"), bytes):
                return Embedded(str(name or f"in {column!r}"), value["bytes"])
        if not isinstance(name, str | os.PathLike) or not str(name).strip() or "\0" in str(name):
            raise row.problem(f"has no name of an audio file in {column!r}")
        path = self.folder / name
        return path if os.path.exists(path) else self.folder / str(name).strip().replace("\\", "/")

    @property
    def fields(self) -> dict[str, Any]:
        """The row's own, without the bytes of any audio."""
        return {
            name: x.get("path") if isinstance(x, dict) and "bytes" in x else x for name, x in self.row.fields.items()
        }

    def transcription(self, column: str | None = None) -> str:
        """The text, with plain spaces. Line breaks and the like cannot be heard, so they must not be learnt."""
        row = self.row
        return " ".join(row.text(column or _find_column(row, _TEXT_COLUMNS)).split())


def clips_of(rows: Sequence[Row], folder: Path) -> list[Clip]:
    return [Clip(rows, at, folder) for at in range(len(rows))]


def clips_of_files(files: Sequence[Path]) -> list[Clip]:
    return clips_of([Row(str(file), {"file": str(file)}) for file in files], Path())


class AudioFolder:
    """A folder's files, at any depth.

    Attributes:
        audio: In a fixed order.
        metadata: The files of rows that are called so.
        others: How many more there are.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        found = (x for x in root.rglob("*") if not any(map(is_hidden, x.relative_to(root).parts)) and not x.is_dir())
        files = sorted(found)
        self.audio = list(filter(has_audio_suffix, files))
        self.metadata = [x for x in files if name_key(x.name).startswith("metadata.") and format_suffix(x) in SUFFIXES]
        self.others = len(files) - len(self.audio) - len(self.metadata)

    def read_clips(self, read_rows: Callable[[Path], Sequence[Row]]) -> list[Clip]:
        """Those that the metadata lists."""
        for first, second in zip(self.metadata, self.metadata[1:], strict=False):
            if first.parent == second.parent:
                raise InputError(f"{first.parent} has both {first.name} and {second.name}; name one of them")
        return [clip for file in self.metadata for clip in clips_of(read_rows(file), file.parent)]

    def split(self, clips: Sequence[Clip]) -> dict[str | None, list[Clip]]:
        """The clips by the split that their sub-folders name: "train", "validation", "test", or None."""
        splits = defaultdict(list)
        for clip in clips:
            place = file.parent if isinstance(file := clip.file, Path) else clip.folder
            inside = place if place.is_relative_to(self._root) else clip.folder
            kinds = map(split_kind, inside.relative_to(self._root).parts)
            splits[next(filter(None, kinds), None)].append(clip)
        return dict(splits)


def _find_column(row: Row, usual: Sequence[str]) -> str:
    present = {name_key(name).replace(" ", "_"): name for name in row.names}
    if found := next((present[name] for name in usual if name in present), None):
        return found
    raise row.problem(f"has no {usual[0]!r}; {suggest(usual[0], row.names)}")
