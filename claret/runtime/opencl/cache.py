"""Files on disk that only save time. Any of them may be missing, damaged or being written by another process."""

import contextlib
import functools
import hashlib
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import platformdirs
import xxhash

from claret import limits
from claret.geometry import Array

_DIGEST_BYTES = 16
_BLOCK_BYTES = 4096  # what even the smallest file takes on disk
_LENGTH = np.dtype("<u8")
_PRIVATE = ("plans", "models")  # the folders whose entries hold parts of a model, which only their owner may read
_BOUNDED = ("programs", *_PRIVATE)
_TRIMS_TO_FILL_THE_CACHE = 32  # a trim lists every file, which is too slow to do for each entry

_added_since_trim = math.inf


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
    return _store(name, [_digest(contents), contents])


def remove(name: str) -> None:
    with contextlib.suppress(OSError):
        (folder() / name).unlink()


def read_parts(name: str) -> list[Array] | None:
    """Each part's bytes, in an array of its own. None if the entry is missing, damaged or was stored as another."""
    try:
        with (folder() / name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            checksum = file.read(_DIGEST_BYTES)
            count = int.from_bytes(file.read(_LENGTH.itemsize), "little")
            lengths = np.frombuffer(file.read(min(count * _LENGTH.itemsize, size)), _LENGTH).tolist()
            if len(lengths) != count or file.tell() + sum(lengths) != size:
                return None
            parts = [np.empty(length, np.uint8) for length in lengths]
            for part in parts:
                file.readinto(part.data)
    except (OSError, ValueError):
        return None
    return parts if checksum == _checksum(name, [_lengths(parts), *parts]) else None


def write_parts(name: str, parts: Sequence[Array]) -> bool:
    """As `write`, for vectors of bytes, which may be large."""
    contents = [_lengths(parts), *parts]
    is_stored = _store(name, [_checksum(name, contents), *(part.data for part in contents)])
    note_growth(sum(part.size for part in contents))
    return is_stored


def mark_used(name: str) -> None:
    with contextlib.suppress(OSError):
        os.utime(folder() / name)


def note_growth(nbytes: int) -> None:
    """Trims the cache at a process's first write, and whenever it has added a fair share of the limit."""
    global _added_since_trim
    _added_since_trim += max(nbytes, _BLOCK_BYTES)
    if _added_since_trim > limits.max_cache_bytes // _TRIMS_TO_FILL_THE_CACHE:
        _added_since_trim = 0
        _trim()


def _trim() -> None:
    """Deletes the entries that were used longest ago, until the others fit."""
    found = []
    for parent, _, names in (place for subfolder in _BOUNDED for place in os.walk(folder() / subfolder)):
        for path in (os.path.join(parent, name) for name in names):
            with contextlib.suppress(OSError):
                status = os.stat(path)
                found.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), path))
    room = limits.max_cache_bytes
    for _, size, path in sorted(found, reverse=True):
        if (room := room - size) < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)
                os.rmdir(os.path.dirname(path))  # if that was its last entry


def _store(name: str, chunks: Iterable[bytes | memoryview]) -> bool:
    target = folder() / name
    draft = target.with_name(f".{os.urandom(16).hex()}.part")
    mode = 0o600 if name.startswith(_PRIVATE) else 0o666
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "wb", opener=functools.partial(os.open, mode=mode)) as file:
            file.writelines(chunks)
        draft.replace(target)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        return False
    return True


def _lengths(parts: Sequence[Array]) -> Array:
    return np.array([len(parts), *(part.size for part in parts)], _LENGTH).view(np.uint8)


def _checksum(name: str, parts: Iterable[Array]) -> bytes:
    hashed = xxhash.xxh3_128(name.encode())
    for part in parts:
        hashed.update(part.data)
    return hashed.digest()


def _digest(contents: bytes) -> bytes:
    return hashlib.blake2b(contents, digest_size=_DIGEST_BYTES).digest()
