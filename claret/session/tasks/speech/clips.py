"""The clips of a job, in each form that its data may have."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from claret.errors import InputError
from claret.runtime.model.formats.text_files import format_suffix
from claret.session.data.audio_folders import AudioFolder, Clip, clips_of, clips_of_files
from claret.session.data.row_files import SUFFIXES
from claret.session.tasks.job_data import JobData


@dataclass(frozen=True)
class Clips:
    """A job's clips.

    Attributes:
        held_out: Those of the data's own validation split, or else of its test split.
        notes: Lines for the user.
    """

    main: Sequence[Clip]
    held_out: Sequence[Clip] = ()
    notes: Sequence[str] = ()


def read_clips(data: JobData) -> Clips:
    """From audio files, from a folder of them with or without metadata, or from rows."""
    found = _read_source(data)
    if (validation := data.options.validation_data) is None:
        return found
    other = _read_source(replace(data, source=validation, is_evaluated=True))
    return replace(found, held_out=other.held_out or other.main)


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
    data = replace(data, options=replace(data.options, validation_data=None))
    if not isinstance(source, str | os.PathLike):
        return _files(data, list(map(Path, source))) if _are_paths(source) else Clips(clips_of(data.rows, Path()))
    path = Path(source)
    if not path.is_dir():
        return Clips(clips_of(data.rows, path.parent)) if format_suffix(path) in SUFFIXES else _files(data, [path])
    folder = AudioFolder(path)
    if folder.metadata:
        return _listed(data, folder, path)
    if folder.audio and not data.is_labelled:
        notes = [f"skipped {folder.others} file(s) that are not audio"] if folder.others else []
        return Clips(clips_of_files(folder.audio), notes=notes)
    if not any(path.rglob("*.parquet")):
        wanted = "metadata.jsonl or metadata.csv, with a file_name and a transcription for each clip"
        raise InputError(f"{path} has no {wanted if data.is_labelled else 'audio files'}")
    return Clips(clips_of(data.rows, path), clips_of(data.held_out_rows, path))


def _files(data: JobData, files: Sequence[Path]) -> Clips:
    if data.is_labelled:
        raise InputError(f"{files[0]} has no transcription; name a folder with a metadata.jsonl or a metadata.csv")
    return Clips(clips_of_files(files))


def _listed(data: JobData, folder: AudioFolder, root: Path) -> Clips:
    clips = folder.read_clips(lambda file: replace(data, source=file).rows)
    listed = {os.path.abspath(str(clip.audio)) for clip in clips}
    unlisted = sum(os.path.abspath(file) not in listed for file in folder.audio)
    notes = [f"skipped {unlisted} audio file(s) that no metadata lists"] if unlisted else []
    if not data.is_labelled:
        return Clips(clips, notes=notes)
    splits = folder.split(clips)
    if list(splits) == [None]:
        return Clips(clips, notes=notes)
    if None in splits:
        raise splits[None][0].row.problem(f"names a file outside the splits of {root}; move it into one of them")
    if "train" not in splits and not data.is_evaluated:
        raise InputError(
            f"{root} has the splits {', '.join(map(str, splits))}, but none for training; name one of them"
        )
    return Clips(splits.get("train", []), splits.get("validation") or splits.get("test", []), notes)


def _are_paths(source: Any) -> bool:
    return isinstance(source, list | tuple) and bool(source) and all(isinstance(x, str | os.PathLike) for x in source)
