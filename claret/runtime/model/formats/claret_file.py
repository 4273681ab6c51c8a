"""The .claret file: a header, a FlatBuffer of metadata, and aligned blobs that are used where they are mapped.

FlatBuffers has no verifier in Python, so a checksum vouches for the metadata before any of it is read. Each blob has
one too, which is checked at its first use so that opening a file does not read its weights.
"""

import functools
import itertools
import json
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import xxhash
from google.protobuf.message import DecodeError
from onnx import helper

from claret.errors import ModelError
from claret.geometry import Array, ceil_div
from claret.runtime.model import payloads as stores
from claret.runtime.model.extras import Extras, TrainingState
from claret.runtime.model.files import Contents
from claret.runtime.model.formats.claret_graph import Decoder, Encoder
from claret.runtime.model.formats.flatbuffer import Record, Schema
from claret.runtime.model.mapping import MappedFile, check_readable
from claret.runtime.model.payloads import Payloads

MAGIC = b"\x89CLARET\n"
VERSION = 1
SCHEMA = Schema(Path(__file__).with_name("claret.fbs").read_text())

_HEADER = struct.Struct("<8sQQQ")  # the magic, the version, the size of the metadata and that of the file
_CHECKSUM_BYTES = 16
_METADATA_AT = _HEADER.size + _CHECKSUM_BYTES
_ALIGNMENT = 64
_SECTIONS = ("loss", "optimizer", "options", "progress")
# What a file with a right checksum and wrong contents can raise.
_MALFORMED = (struct.error, DecodeError, LookupError, ValueError, TypeError, AttributeError, RecursionError)


def _lazy(makers: Mapping[Any, Callable[[], Array]]) -> Mapping[Any, Array]:
    """Arrays that are made, and so checked, at their first use."""
    return stores.Fetched({key: functools.cache(make) for key, make in makers.items()})


def write(file: BinaryIO, skeleton: onnx.ModelProto, payloads: Payloads, extras: Extras) -> None:
    encoder = Encoder()
    blobs = stores.used_by(skeleton, payloads)
    root = encoder.model(skeleton)
    if state := extras.training:
        root["training"] = {"tensors": [], **{name: json.dumps(getattr(state, name)) for name in _SECTIONS}}
        for name in state.tensors:
            tensor = onnx.TensorProto(name=name, data_type=helper.np_dtype_to_tensor_dtype(state.tensors[name].dtype))
            blobs |= stores.defer(tensor, functools.partial(state.tensors.__getitem__, name))
            root["training"]["tensors"].append(encoder.tensor(tensor))
    root["programs"] = []
    for device, binaries in extras.programs.items():
        for kernels, binary in binaries.items():
            check_readable(binary)
            raw = np.frombuffer(binary, np.uint8)
            blobs[key := stores.content_key(raw)] = raw
            root["programs"].append({"device": device, "kernels": kernels, "blob": encoder.blob(key)})
    root["blobs"] = []
    end = 0
    for key in encoder.blobs:
        root["blobs"].append({"checksum": key, "offset": end, "size": blobs[key].size})
        end += _align(blobs[key].size)

    metadata = SCHEMA.write("Model", root, b"CLRT")
    header = _HEADER.pack(MAGIC, VERSION, len(metadata), _align(_METADATA_AT + len(metadata)) + end)
    head = memoryview(header + xxhash.xxh3_128_digest(header + metadata) + metadata)
    for part in itertools.chain([head], (stores.fetch_bytes(blobs[key]).data for key in encoder.blobs)):
        file.write(part)
        file.write(bytes(-len(part) % _ALIGNMENT))


def read(contents: Contents, name: str) -> tuple[onnx.ModelProto, Payloads, Extras]:
    metadata = _checked_metadata(contents, name)
    start = _align(_METADATA_AT + len(metadata))

    def blob(key: str, offset: int, raw: Array) -> Array:
        if stores.content_key(stores.fetch_bytes(raw)) != key:
            raise ModelError(f"{name} is damaged: the {raw.size:,} bytes at {offset:,} do not match their checksum")
        return raw

    try:
        root = SCHEMA.read("Model", metadata)
        # A checkpoint's blobs are copied: a resumed run replaces the file, which Windows refuses while it is mapped.
        source = memoryview(contents) if root.training is None else contents
        places = []
        for item in root.blobs:
            at = start + item.offset
            places.append((item.checksum, at, np.frombuffer(source[at : at + item.size], np.uint8)))
        if isinstance(contents, MappedFile):
            contents.checksums = {(at, at + raw.size): key for key, at, raw in places}
        payloads = _lazy({place[0]: functools.partial(blob, *place) for place in places})
        decoder = Decoder([key for key, *_ in places])
        programs = dict[str, dict[tuple[str, ...], Any]]()
        for program in root.programs:
            binaries = programs.setdefault(program.device, {})
            binaries[tuple(program.kernels)] = functools.partial(blob, *places[program.blob])
        training = (table := root.training) and _training_state(table, decoder, payloads)
        return decoder.model(root), payloads, Extras(training, {key: _lazy(own) for key, own in programs.items()})
    except _MALFORMED as error:
        raise ModelError(f"{name} is not a valid .claret file: {error}") from error


def _training_state(table: Record, decoder: Decoder, payloads: Payloads) -> TrainingState:
    tensors = [decoder.tensor(onnx.TensorProto(), item) for item in table.tensors]
    sections = {name: json.loads(getattr(table, name)) for name in _SECTIONS}
    return TrainingState(
        **sections, tensors=_lazy({x.name: functools.partial(stores.values_of, x, payloads) for x in tensors})
    )


def _checked_metadata(contents: Contents, name: str) -> bytes:
    if len(contents) < _METADATA_AT:
        raise ModelError(f"{name} is cut short: it has {len(contents)} bytes")
    header = contents[: _HEADER.size]
    _, version, metadata_size, file_size = _HEADER.unpack(header)
    if version > VERSION:
        raise ModelError(f"{name} has format version {version}, newer than this claret's {VERSION}; upgrade claret")
    if len(contents) != file_size:
        problem = "cut short" if len(contents) < file_size else "damaged"
        raise ModelError(f"{name} is {problem}: it has {len(contents):,} bytes, not {file_size:,}")
    metadata = contents[_METADATA_AT : _METADATA_AT + min(metadata_size, file_size)]
    if xxhash.xxh3_128_digest(header + metadata) != contents[_HEADER.size : _METADATA_AT]:
        raise ModelError(f"{name} is damaged: its graph does not match its checksum")
    return metadata


def _align(size: int) -> int:
    return ceil_div(size, _ALIGNMENT) * _ALIGNMENT
