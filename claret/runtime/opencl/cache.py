"""Files on disk that only save time. Any of them may be missing, damaged or being written by another process."""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

import platformdirs

_DIGEST_BYTES = 16
_BLOCK_BYTES = 4096  # what even the smallest file takes on disk


def folder() -> Path:
    return Path(os.environ.get("CLARET_CACHE_DIR") or platformdirs.user_cache_dir("claret", appauthor=False))


def key_of(*parts: object) -> str:
    return _digest("\0".join(map(str, parts)).encode()).hex()


def entries(subfolder: str) -> list[str]:
    """Oldest first."""
    try:
        paths = sorted((folder() / subfolder).glob("[!.]*"), key=lambda path: path.stat().st_mtime_ns)
    except OSError:
        return []
    return [f"{subfolder}/{path.name}" for path in paths]


def read(name: str) -> bytes | None:
    """An entry's contents; None if it is missing or damaged."""
    try:
        stored = (folder() / name).read_bytes()
    except OSError:
        return None
    contents = stored[_DIGEST_BYTES:]
    return contents if stored[:_DIGEST_BYTES] == _digest(contents) else None


def write(name: str, contents: bytes) -> bool:
    """Whether the entry could be stored. Readers see all of it or none."""
    target = folder() / name
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_digest(contents) + contents)
        draft.replace(target)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        return False
    return True


def mark_used(name: str) -> None:
    with contextlib.suppress(OSError):
        os.utime(folder() / name)


def trim(subfolder: str, most_bytes: int) -> None:
    """Deletes the entries that were used longest ago, until the others fit."""
    found = []
    for parent, _, names in os.walk(folder() / subfolder):
        for path in (os.path.join(parent, name) for name in names):
            with contextlib.suppress(OSError):
                status = os.stat(path)
                found.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), path))
    for _, size, path in sorted(found, reverse=True):
        if (most_bytes := most_bytes - size) < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _digest(contents: bytes) -> bytes:
    return hashlib.blake2b(contents, digest_size=_DIGEST_BYTES).digest()
