"""Writes checkpoints and adapters without destroying the files that they need."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from claret.errors import InputError
from claret.runtime.model import bases
from claret.runtime.model.files import FilePath, is_same_file
from claret.runtime.model.model import Model, load
from claret.runtime.model.origins import Origin
from claret.runtime.model.payloads import used_by
from claret.session.core.core import SessionCore


def write_checkpoint(
    core: SessionCore, checkpoint: Model, path: FilePath | None, base: FilePath | None
) -> bytes | None:
    """Leaves out the weights that `base` has. Without a path, the bytes are returned."""
    needed = []
    if base:
        base_model = load(base)
        needed = base_model.extras.origin.files
        skeleton = bases.without(checkpoint.skeleton, base_model.payloads, bases.name_for(base, path))
        checkpoint = Model(skeleton, used_by(skeleton, checkpoint.payloads), extras=checkpoint.extras)
    if path is None:
        return checkpoint.to_bytes("claret")
    check_spares(core.source.origin, path, needed)
    checkpoint.save(path)
    core.note_saved(path, needed)
    return None


def check_target(core: SessionCore, path: FilePath, base: FilePath | None) -> None:
    """Refuses before a run what `write_checkpoint` would refuse during it."""
    check_spares(core.source.origin, path, load(base).extras.origin.files if base else [])


@contextmanager
def writing_adapter(core: SessionCore, path: FilePath) -> Iterator[None]:
    """An adapter of any format needs its base, which neither this write nor a later one may replace."""
    needed = list(filter(None, [core.source.origin.path]))
    check_spares(core.source.origin, path, needed)
    yield
    core.note_saved(path, needed)


def check_spares(origin: Origin, path: FilePath, needed: list[Path]) -> None:
    if any(is_same_file(path, file) for file in needed):
        raise InputError(
            f"cannot write {os.fspath(path)}: it holds the base weights, which the new file leaves out; "
            "choose another name"
        )
    origin.check_unneeded(path)
