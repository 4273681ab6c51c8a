"""Opens a model that has been opened before from the cache, without parsing or building it, or importing onnx.

An entry has the skeleton and the small tensors. For the others it has their places in the model's own files.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from claret import errors, limits
from claret.geometry import Array
from claret.runtime.execution import saved_plans
from claret.runtime.model import sources
from claret.runtime.model.extras import Extras
from claret.runtime.model.files import Contents, map_file
from claret.runtime.model.formats import pretrained
from claret.runtime.model.mapping import check_readable, file_behind, release_pages
from claret.runtime.model.model import Model, ModelSource, load
from claret.runtime.model.origins import Dependency, Origin, Place
from claret.runtime.model.tensors import TensorSpec

_CHUNK = 1 << 18  # bytes; it stays in the processor's cache between the read and the hash
_LARGEST_HASHED = 1 << 24  # bytes
_COARSEST_CLOCK_NS = 2 * 10**9  # FAT's; two writes within it may get one time stamp


class _Description(NamedTuple):
    """What a model says of itself without its graph, as plain data."""

    digest: str
    specs: list[list[tuple[Any, ...]]]  # the inputs, the overridable initializers and the outputs
    metadata: dict[str, str]
    op_types: frozenset[str]
    caches: dict[str, str]
    skeleton: Array


class SavedModel(Model):
    """It parses its graph, and reads its payloads, when something first needs them."""

    is_saved = True

    def __init__(self, description: _Description, read: Callable[[], Mapping[str, Array]], extras: Extras) -> None:
        self._description = description
        self._read = read
        self.extras = extras
        self.digest = description.digest
        self.op_types = description.op_types
        self.caches = description.caches
        self.inputs, self.overridable, self.outputs = ([TensorSpec(*x) for x in some] for some in description.specs)

    def __getattr__(self, name: str) -> Any:
        if name == "payloads":
            self.payloads = self._read()
            self._read = dict  # lets go of the files
        elif name in ("skeleton", "opsets", "structure", "weights"):
            import onnx

            skeleton = onnx.ModelProto.FromString(self._description.skeleton.tobytes())
            vars(self).update(vars(Model(skeleton, self.payloads, extras=self.extras)))
        return super().__getattribute__(name)

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._description.metadata)

    def with_payloads(self, keys: Iterable[str]) -> SavedModel:
        """The same graph, which keeps only these alive."""
        kept = {key: np.asarray(self.payloads[key]) for key in keys}
        return SavedModel(self._description, kept.copy, self.extras)


def read_payloads(model: Model) -> Model:
    """The model, with the tensors that `load` would have copied, so that overwriting their file no longer matters."""
    _ = model.payloads
    return model


def open_model(source: ModelSource) -> Model:
    """`load`, through the cache."""
    if not isinstance(source, str | os.PathLike) or not (file := sources.locate(source)).is_file():
        return load(source)
    settings = sources.companions(sources.top_folder(file.parent)) if pretrained.is_weights(file) else []
    return remember(functools.partial(load, file), "load", [file, *settings])


def remember(make: Callable[[], Model], recipe: object, files: Sequence[Path] = (), base: Model | None = None) -> Model:
    """The model that `make` gives.

    Args:
        recipe: Plain data that tells this `make` from any other.
        files: Those that it reads, but for the ones that they name, such as shards.
        base: The model that it edits.
    """
    if (base and not base.is_saved) or not (name := _name_of(recipe, files, base)):
        return make()
    if restored := _restore(name, base):
        return restored
    began, warnings_given = time.time_ns(), errors.warnings_given
    model = make()
    is_plain = model.extras == Extras(origin=model.extras.origin) and errors.warnings_given == warnings_given
    if is_plain and name == _name_of(recipe, files, base):  # or a file has just been edited
        model.is_saved = _save(name, model, base, began)
    return model


def remember_text(make: Callable[[], str], recipe: object, files: Sequence[Path]) -> str:
    """As `remember`, for a text that is made from a model's files."""
    if not (name := _name_of(recipe, files, None)):
        return make()
    if (entry := saved_plans.read(name, {})) and (text := entry.value(0)):
        entry.mark_used()
        return text  # type: ignore[no-any-return]
    warnings_given = errors.warnings_given
    text = make()
    if errors.warnings_given == warnings_given and name == _name_of(recipe, files, None):
        saved_plans.write(name, [text], {})
    return text


def _name_of(recipe: object, files: Sequence[Path], base: Model | None) -> str | None:
    if not limits.max_plan_bytes or (prints := _fingerprints(map(os.path.abspath, files))) is None:
        return None
    key = saved_plans.key_of(None, recipe, prints, list(map(os.path.realpath, files)), base and base.digest)
    return key and f"models/{key}"


def _save(name: str, model: Model, base: Model | None, began: int) -> bool:
    origin = model.extras.origin
    inherited = [key for key in model.payloads if base and key in base.payloads]
    own = {key: model.payloads[key] for key in model.payloads.keys() - set(inherited)}
    if any((file := file_behind(raw)) is not None and file.checksums for raw in own.values()):
        return False  # a .claret file, which is quick to open and checks its own tensors
    mapped = {key: place for key, raw in own.items() if (place := _place_of(raw))}
    copied = {key: origin.places[key] for key in own.keys() - mapped.keys() if key in origin.places}
    held = {key: own[key] for key in own.keys() - mapped.keys() - copied.keys()}
    needed = [] if base else [os.fspath(x.needed) for x in origin.dependencies]
    paths = list(dict.fromkeys([*needed, *(x.path for x in (*mapped.values(), *copied.values()))]))
    prints = _fingerprints(paths, unchanged_since=began)
    description = _Description(
        model.digest,
        [list(map(dataclasses.astuple, specs)) for specs in (model.inputs, model.overridable, model.outputs)],
        model.metadata,
        model.op_types,
        model.caches,
        np.frombuffer(model.skeleton.SerializeToString(), np.uint8),
    )
    places = [{key: tuple(place) for key, place in some.items()} for some in (mapped, copied)]
    saved = tuple(description), _origin_to_plain(origin), prints, *places, held, inherited
    return prints is not None and saved_plans.write(name, [saved], {})


def _restore(name: str, base: Model | None) -> SavedModel | None:
    if not ((entry := saved_plans.read(name, {})) and (saved := entry.value(0))):
        return None
    description, origin, prints, mapped, copied, held, inherited = saved
    try:
        files = {path: map_file(path) for path in prints}
    except errors.ModelError:
        return None
    if prints != _fingerprints(prints):
        return None
    entry.mark_used()

    def read() -> dict[str, Array]:
        payloads = held | {key: base.payloads[key] for key in inherited if base}
        payloads |= {key: _view(files, Place(*place)) for key, place in mapped.items()}
        for key, place in copied.items():
            payloads[key] = np.array(view := _view(files, Place(*place)))
            release_pages(view)
        for payload in payloads.values():
            payload.flags.writeable = False
        return payloads  # type: ignore[no-any-return]

    return SavedModel(_Description(*description), read, base.extras if base else Extras(origin=_origin_of(*origin)))


def _place_of(raw: Any) -> Place | None:
    if (file := file_behind(raw)) is None:
        return None
    return Place(os.path.abspath(file.name), raw.ctypes.data - np.frombuffer(file, np.uint8).ctypes.data, raw.size)


def _view(files: Mapping[str, Contents], place: Place) -> Array:
    view = np.frombuffer(files[place.path], np.uint8, place.size, place.offset)
    check_readable(view)
    return view


def _origin_to_plain(origin: Origin) -> tuple[Any, ...]:
    paths = (path and os.fspath(path) for path in (origin.path, origin.folder))
    return *paths, [tuple(map(os.fspath, dependency)) for dependency in origin.dependencies]


def _origin_of(path: str | None, folder: str | None, dependencies: list[tuple[str, str]]) -> Origin:
    needs = tuple(Dependency(*map(Path, pair)) for pair in dependencies)
    return Origin(Path(path) if path else None, needs, Path(folder) if folder else None)


def _fingerprints(paths: Iterable[str], unchanged_since: float = float("inf")) -> dict[str, object] | None:
    """Something for each file that changes with its contents. None if a file has nothing of the kind."""
    prints: dict[str, object] = {}
    try:
        for path in dict.fromkeys(paths):
            status = os.stat(path)
            if status.st_ctime_ns >= unchanged_since:
                return None
            # An edit can keep the size and the time of modification, but not POSIX's time of change.
            if status.st_size <= _LARGEST_HASHED or os.name != "posix":
                prints[path] = _hash_file(path)
            elif time.time_ns() - status.st_ctime_ns > _COARSEST_CLOCK_NS:
                prints[path] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            else:
                return None
    except OSError:
        return None
    return prints


def _hash_file(path: str) -> str:
    hashed = xxhash.xxh3_128()
    chunk = memoryview(bytearray(_CHUNK))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(chunk):
            hashed.update(chunk[:count])
    return hashed.hexdigest()
