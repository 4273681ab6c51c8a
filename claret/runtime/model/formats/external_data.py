"""Reads the tensors that an ONNX file keeps in other files."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from claret.geometry import Array
from claret.runtime.model import payloads as stores
from claret.runtime.model.files import map_file
from claret.runtime.model.origins import Origin, Place, origin_at

_SHARED_BLOBS_MARKER = ".huggingface-shared-blobs"


def read(proto: onnx.ModelProto, path: Path, payloads: dict[str, Array]) -> Origin:
    """Returns the model's origin, with the files that it read. `path` is that of the model's file.

    onnx's own reader refuses every link, and copies each tensor twice.
    """
    folders = _own_folders(path)
    files = dict[str, Path]()
    places = dict[str, Place]()

    def place_of(tensor: TensorProto) -> Place:
        place = ExternalDataInfo(tensor)
        if place.location not in files:
            files[place.location] = _resolve(place.location, path, folders)
        file = files[place.location]
        offset = place.offset or 0
        size = file.stat().st_size
        end = max(size, offset) if place.length is None else offset + place.length
        if not 0 <= offset <= end <= size:
            raise ValueError(
                f"{tensor.name!r} is at bytes {offset:,} to {end:,} of {file.resolve()}, which has {size:,}"
            )
        return Place(os.path.abspath(file), offset, end - offset)

    def bytes_at(place: Place) -> Array:
        return np.fromfile(place.path, np.uint8, place.size, offset=place.offset)

    for tensor in filter(uses_external_data, _other_tensors(proto)):
        tensor.raw_data = bytes_at(place_of(tensor)).tobytes()
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    for tensor in filter(uses_external_data, stores.tensors_in(proto)):
        if stores.key_of(tensor) not in payloads:  # or else the caller has supplied it
            stores.set_bytes(tensor, bytes_at(place := place_of(tensor)), payloads)
            if key := stores.key_of(tensor):
                places[key] = place
    return replace(origin_at(path, files.values()), places=places)


def files_of(path: Path) -> set[Path]:
    """The data files that the model at `path` names inside its folder. What is no ONNX file names none."""
    contents = map_file(path) if path.is_file() else b""
    if contents.find(b"location") < 0:  # spares parsing the weights
        return set()
    try:
        proto = onnx.ModelProto.FromString(contents[:])
    except (DecodeError, UnicodeDecodeError):
        return set()
    tensors = filter(uses_external_data, (*_other_tensors(proto), *stores.tensors_in(proto)))
    locations = {str(entry.value) for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return {path.parent / os.path.normpath(location) for location in locations if not _is_outside(location)}


def _is_outside(location: str) -> bool:
    return bool(Path(location).anchor) or os.pardir in Path(os.path.normpath(location)).parts


def _own_folders(path: Path) -> list[Path]:
    """Where the model's data may lie. A snapshot in Hugging Face's cache links to its repository's or shared blobs."""
    folder = Path(os.path.realpath(path.parent))
    folders = [folder, Path(os.path.realpath(path)).parent]
    for repository in (parent.parent for parent in folder.parents if parent.name == "snapshots"):
        folders.append(repository / "blobs")
        if (repository.parent / "blobs" / _SHARED_BLOBS_MARKER).is_file():
            folders.append(repository.parent / "blobs")
    return folders


def _resolve(location: str, path: Path, folders: list[Path]) -> Path:
    """Beside the model's path or, if that is a link, beside its target."""
    if _is_outside(location):
        raise ValueError(f"{location!r} is outside the model's folder")
    named = next(filter(os.path.lexists, (folder / location for folder in folders[:2])), path.parent / location)
    file = Path(os.path.realpath(named))
    if not any(map(file.is_relative_to, folders)):
        raise ValueError(f"{location!r} links to {file}, outside the model's folder; copy it beside the model")
    if not file.is_file():
        raise ValueError(f"{named} is {'not a file' if file.exists() else 'missing'}")
    return named


def _other_tensors(proto: onnx.ModelProto) -> Iterator[TensorProto]:
    """The tensors that stay inside the skeleton."""
    for graph in (graph for top in (proto.graph, *proto.functions) for graph in stores.graphs_in(top)):
        sparse = list(getattr(graph, "sparse_initializer", ()))
        for node in graph.node:
            for attribute in node.attribute:
                yield from attribute.tensors
                if (node.op_type, attribute.name) != ("Constant", "value"):
                    yield attribute.t
                sparse += [attribute.sparse_tensor, *attribute.sparse_tensors]
        yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))
