"""The clips of a job, in each form that its data may have."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from claret.errors import InputError, suggest
from claret.runtime.model.formats.text_files import format_suffix
from claret.session.data.audio_folders import AudioFolder, Clip, clips_of, clips_of_files
from claret.session.data.row_files import SUFFIXES
from claret.session.data.splits import split_kind
from claret.session.tasks.job_data import JobData


@dataclass(frozen=True)
class Clips:
    """A job's clips.

    Attributes:
        held_out: For training: the validation data, or the folder's own validation split.
        notes: Lines for the user.
        split: The one that `main` is, where the job may have chosen among several.
    """

    main: Sequence[Clip]
    held_out: Sequence[Clip] = ()
    notes: Sequence[str] = ()
    split: str | None = None


def read_clips(data: JobData) -> Clips:
    """From audio files, from a folder of them with or without metadata, or from rows."""
    found = _read_source(data)
    if (validation := data.options.validation_data) is None:
        return found
    options = replace(data.options, split=None, validation_data=None)
    other = _read_source(replace(data, source=validation, options=options, is_evaluated=True))
    return replace(found, held_out=other.main)


@contextlib.contextmanager
def naming_row(clip: Clip) -> Iterator[None]:
    """Errors say which row they are about."""
    try:
        yield
    except InputError as error:
        if clip.row.place in str(error):
            raise
        raise clip.row.problem(f"cannot be used: {error}") from None


def _read_source(data: JobData) -> Clips:
    source = data.source
    if not isinstance(source, str | os.PathLike):
        return _files(data, list(map(Path, source))) if _are_paths(source) else Clips(clips_of(data.rows, Path()))
    path = Path(source)
    if not path.is_dir():
        return Clips(clips_of(data.rows, path.parent)) if format_suffix(path) in SUFFIXES else _files(data, [path])
    folder = AudioFolder(path)
    if folder.metadata:
        return _listed(data, folder)
    if folder.audio and not data.is_labelled:
        if data.options.split:
            raise InputError(f"--split needs a metadata file, which {path} lacks; name the split's own folder")
        notes = [f"skipped {folder.others} file(s) that are not audio"] if folder.others else []
        return Clips(clips_of_files(folder.audio), notes=notes)
    if not any(path.rglob("*.parquet")):
        wanted = "metadata.jsonl or metadata.csv, with a file_name and a transcription for each clip"
        raise InputError(f"{path} has no {wanted if data.is_labelled else 'audio files'}")
    held_out = data.held_out_rows if data.options.validation_data is None else []
    return Clips(clips_of(data.rows, path), clips_of(held_out, path))


def _files(data: JobData, files: Sequence[Path]) -> Clips:
    if data.is_labelled:
        raise InputError(f"{files[0]} has no transcription; name a folder with a metadata.jsonl or a metadata.csv")
    return Clips(clips_of_files(files))


def _listed(data: JobData, folder: AudioFolder) -> Clips:
    whole = replace(data.options, split=None)
    clips = folder.read_clips(lambda file: replace(data, source=file, options=whole).rows)
    listed = {os.path.abspath(str(clip.file)) for clip in clips}
    unlisted = sum(os.path.abspath(file) not in listed for file in folder.audio)
    notes = [f"skipped {unlisted} audio file(s) that no metadata lists"] if unlisted else []
    splits = folder.split(clips)
    if not data.options.split and (list(splits) == [None] or not data.is_labelled):
        return Clips(clips, notes=notes)
    if None in splits and len(splits) > 1:
        raise splits[None][0].row.problem(f"names a file outside the splits of {data.source}; move it into one")
    usual = ["test", "validation", "train"] if data.is_evaluated else ["train"]
    wanted = [split_kind(data.options.split) or data.options.split] if data.options.split else usual
    if not (name := next((x for x in wanted if x in splits), None)):
        raise InputError(f"{data.source} has no split {wanted[0]!r}; with --split, {suggest('', filter(None, splits))}")
    if data.is_evaluated or not data.is_labelled:
        return Clips(splits[name], notes=notes, split=name)
    return Clips(splits[name], splits.get("validation", []) if name != "validation" else [], notes)


def _are_paths(source: Any) -> bool:
    return isinstance(source, list | tuple) and bool(source) and all(isinstance(x, str | os.PathLike) for x in source)
