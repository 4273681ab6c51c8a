"""Runs a model on sample data, and keeps what its tensors held."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash
import yaml

from claret.errors import InputError
from claret.runtime.model import payloads
from claret.runtime.model.files import FilePath, replacing
from claret.runtime.model.model import Model, ModelSource, load
from claret.runtime.opencl import cache
from claret.session.core.arrays import Inputs, prepare_inputs
from claret.session.core.observing import NodeEvent, Observer
from claret.session.core.session import Session
from claret.session.core.yaml_files import Entry, read_yaml
from claret.session.quantization.ranges import BINS, Histogram

VERSION = 1


@dataclass
class Profile:
    """The range and histogram of each floating-point tensor of one model.

    Example:
        >>> claret.calibrate("model.onnx", [{"x": x}]).save("profile.yaml")
        >>> profile = claret.Profile.load("profile.yaml")
    """

    graph_hash: str
    weights_hash: str
    tensors: dict[str, Histogram]
    source: str = field(default="the profile", compare=False)

    def save(self, path: FilePath | None = None) -> None:
        """Write the profile as YAML. Without a path it goes to claret's cache, where `quantize` looks for it."""
        if path is None:
            with contextlib.suppress(OSError):  # `replacing` reports it
                (path := _cache_path(self.graph_hash, self.weights_hash)).parent.mkdir(parents=True, exist_ok=True)
        tensors = {
            name: {"min": x.low, "max": x.high, "reach": x.reach, "histogram": " ".join(map(str, x.counts.tolist()))}
            for name, x in self.tensors.items()
        }
        document = {
            "version": VERSION,
            "graph_hash": self.graph_hash,
            "weights_hash": self.weights_hash,
            "tensors": tensors,
        }
        with replacing(path or "") as file:
            yaml.dump(
                document,
                file,
                getattr(yaml, "CSafeDumper", yaml.SafeDumper),
                sort_keys=False,
                encoding="utf-8",
                width=120,
            )

    @staticmethod
    def load(path: FilePath) -> "Profile":
        """Read a file that `save` wrote.

        Raises:
            InputError: The file is damaged. The message gives the line.
        """
        document = read_yaml(path)
        if (version := document["version"].number()) > VERSION:
            raise InputError(f"the profile {path} has version {version:g}, newer than this claret reads")
        tensors = {name: _histogram(entry) for name, entry in document["tensors"].entries.items()}
        graph_hash, weights_hash = (document[key].text().strip().lower() for key in ("graph_hash", "weights_hash"))
        return Profile(graph_hash, weights_hash, tensors, f"the profile {path}")


def _histogram(entry: Entry) -> Histogram:
    low, high, reach = (entry[key].number() for key in ("min", "max", "reach"))
    is_unseen = (low, high) == (math.inf, -math.inf)
    if not is_unseen and not -math.inf < low <= high < math.inf:
        raise entry.problem(f"must have a finite min and max, in that order, but has {low:g} and {high:g}")
    if not 0 <= reach < math.inf:
        raise entry["reach"].problem(f"must be finite and not negative, but is {reach:g}")
    with contextlib.suppress(ValueError, OverflowError):
        counts = np.array(entry["histogram"].text().split(), np.int64).reshape(BINS)
        if counts.min() >= 0:
            return Histogram(low, high, reach, counts)
    raise entry["histogram"].problem(f"must be {BINS} counts with spaces between them")


def calibrate(model: ModelSource, batches: Iterable[Inputs], device: str | None = None) -> Profile:
    """Measure each tensor's range on sample data, for `quantize`. The profile is also kept in claret's cache.

    Args:
        model: As for `Session`.
        batches: An iterable of inputs.
        device: As for `Session`.

    Raises:
        InputError: There is no batch, or one does not fit the model.

    Example:
        >>> profile = claret.calibrate("model.onnx", [{"x": x[:6]}, {"x": x[6:]}])
    """
    loaded = load(model)
    tensors = defaultdict[str, Histogram](Histogram)
    count = 0

    def note(arrays: Iterable[tuple[str, object]]) -> None:
        for name, array in arrays:
            if name and isinstance(array, np.ndarray) and array.dtype.kind == "f":
                tensors[name].add(array)

    def after(event: NodeEvent) -> None:
        note(zip(event.output_names, event.outputs, strict=False))

    with Session(loaded, device) as session:
        session._core.observe(Observer(None, after, with_inputs=False))
        for batch in [batches] if isinstance(batches, Mapping) else batches:
            note(prepare_inputs(loaded, batch).items())
            session.run(batch)
            count += 1
    if not count:
        raise InputError("calibrate needs at least one batch")
    profile = Profile(*hashes_of(loaded), dict(tensors))
    with contextlib.suppress(InputError):
        profile.save()
    return profile


def profile_for(model: Model, given: Profile | FilePath | None) -> Profile:
    graph_hash, weights_hash = hashes_of(model)
    if given is None and not _cache_path(graph_hash, weights_hash).exists():
        raise InputError(
            f"there is no profile of this model at {_cache_path(graph_hash, weights_hash)}; run `calibrate` on it first"
        )
    profile = given if isinstance(given, Profile) else Profile.load(given or _cache_path(graph_hash, weights_hash))
    if profile.graph_hash != graph_hash:
        raise InputError(
            f"{profile.source} is of another graph ({profile.graph_hash}, not {graph_hash}); calibrate this model"
        )
    if profile.weights_hash != weights_hash:
        raise InputError(f"{profile.source} is of this graph with other weights; calibrate again")
    return profile


def hashes_of(model: Model) -> tuple[str, str]:
    """They do not depend on the file's format or metadata."""
    graph, weights = xxhash.xxh3_64(), xxhash.xxh3_64()
    for op in model.structure.main.walk():
        graph.update(repr((op.op_type, op.inputs, op.outputs)).encode() + op.standalone().SerializeToString())
    for name, stored in sorted(model.structure.stored.items()):
        graph.update(repr((name, list(stored.tensor.dims))).encode())
        if name in model.weights or payloads.key_of(stored.tensor):
            weights.update((payloads.key_of(stored.tensor) or payloads.content_key(stored.array)).encode())
        else:
            graph.update(repr(stored.array.tolist()).encode())
    return graph.hexdigest(), weights.hexdigest()


def _cache_path(graph_hash: str, weights_hash: str) -> Path:
    return cache.folder() / "profiles" / f"{graph_hash}{weights_hash}.yaml"
