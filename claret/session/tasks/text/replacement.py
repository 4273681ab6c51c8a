"""Replaces several files of a folder together, so that a failure leaves the old ones."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from claret.errors import InputError
from claret.runtime.model.files import FilePath, make_folder


@contextlib.contextmanager
def replacing_files(target: FilePath, obsolete: Iterable[Path]) -> Iterator[Path]:
    """An empty folder to write in. Once that is done its files move to `target`, and the `obsolete` ones there go."""
    folder = Path(target)
    make_folder(folder)
    work = folder / f".claret-{uuid.uuid4().hex}.part"
    new, old = work / "new", work / "old"
    try:
        new.mkdir(parents=True)
        yield new
        fresh = [path.relative_to(new) for path in new.rglob("*") if path.is_file()]
        names = dict.fromkeys([*fresh, *(path.relative_to(folder) for path in obsolete)])
        present = [name for name in names if (folder / name).is_file() or (folder / name).is_symlink()]
        for name in fresh:
            if (folder / name).is_file():
                shutil.copymode(folder / name, new / name)
        _move_all([(folder / x, old / x) for x in present] + [(new / x, folder / x) for x in fresh])
        shutil.rmtree(old, ignore_errors=True)
        _remove_if_empty((folder / name).parent for name in present)
    except OSError as error:
        raise InputError(f"cannot write the folder {folder}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(new, ignore_errors=True)
        if not any(not path.is_dir() for path in old.rglob("*")):  # or they could not be put back, and must stay
            shutil.rmtree(work, ignore_errors=True)


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Move each file to its new place or, on an error or an interrupt, none."""
    begun = []
    try:
        for source, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            begun.append((source, destination))
            os.replace(source, destination)
    except BaseException:
        for source, destination in reversed(begun):
            if not os.path.lexists(source):
                os.replace(destination, source)
        raise


def _remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()
