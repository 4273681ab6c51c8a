"""Tells one version of claret's own code from another, whatever its version number says."""

import functools
import os
import time

_IMPORTED_AT = time.time_ns()


@functools.cache
def digest() -> str | None:
    """A hash of the package's files. None where they cannot be read, or are not what this process has imported."""
    import xxhash

    hashed = xxhash.xxh3_128()
    try:
        for path in (paths := _paths()):
            with open(path, "rb", buffering=0) as file:
                hashed.update(file.read() + b"\0")
    except OSError:
        return None
    return hashed.hexdigest() if __file__ in paths and is_as_imported() else None


def is_as_imported() -> bool:
    """Whether no file has changed since the import, as an upgrade or an editor may do under a running process."""
    try:
        return all(os.stat(path).st_ctime_ns < _IMPORTED_AT for path in _paths())
    except OSError:
        return False


@functools.cache
def _paths() -> list[str]:
    found = list[str]()
    for parent, folders, names in os.walk(os.path.dirname(__file__)):
        folders[:] = (name for name in folders if name != "__pycache__")
        found += (os.path.join(parent, name) for name in names if name.endswith((".py", ".cl")))
    return sorted(found)
