"""ONNX files, with external data where they need it."""

import glob
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError, EncodeError
from numpy.typing import ArrayLike

from claret.errors import ModelError
from claret.geometry import Array
from claret.runtime.model import payloads as stores
from claret.runtime.model.files import Contents, FilePath, map_file, replacing
from claret.runtime.model.formats import external_data
from claret.runtime.model.formats.splicing import splice
from claret.runtime.model.mapping import MappedFile
from claret.runtime.model.origins import Origin
from claret.runtime.model.payloads import Payloads

LARGEST_FILE = 2**31 - 2**20  # protobuf's limit, less room for the lengths of the tensors
_ALIGNMENT = 4096


def read(
    contents: Contents, name: str, path: Path | None, weights: Mapping[str, ArrayLike]
) -> tuple[onnx.ModelProto, Payloads, Origin]:
    """The skeleton, the payloads, and the origin, which has the files that held external data."""
    try:
        with memoryview(contents) as view:
            proto = onnx.ModelProto.FromString(view)
    except (DecodeError, UnicodeDecodeError) as error:
        raise ModelError(f"{name} is not an ONNX model, or is cut short: {error}") from error
    if isinstance(contents, MappedFile):
        contents.close()  # or its pages would be a third copy of the weights
    stores.supply(proto, weights, payloads := dict[str, Array]())
    origin = Origin()
    if path is not None:
        try:
            origin = external_data.read(proto, path, payloads)
        except (OSError, ValueError, TypeError, OverflowError) as error:
            raise ModelError(f"cannot read the external data of {name}: {error}") from error
    return stores.split(proto, payloads), payloads, origin


def to_bytes(skeleton: onnx.ModelProto, payloads: Payloads) -> bytes:
    skeleton, payloads = stores.in_own_types(skeleton, payloads)
    if _size(skeleton, payloads) > LARGEST_FILE:
        raise ModelError("the model does not fit the 2 GiB of one ONNX message; export it to a path, or as 'claret'")
    _write_whole(buffer := io.BytesIO(), skeleton, payloads)
    return buffer.getvalue()


def write(path: FilePath, skeleton: onnx.ModelProto, payloads: Payloads, data_name: str | None = None) -> None:
    """By default a data file is named after its contents, so the old model stays whole until it is replaced."""
    skeleton, payloads = stores.in_own_types(skeleton, payloads)
    if _size(skeleton, payloads) <= LARGEST_FILE:
        with replacing(path) as file:
            _write_whole(file, skeleton, payloads)
        return
    target = Path(os.path.realpath(path))
    used = stores.used_by(skeleton, payloads)
    data = target.with_name(data_name or f"{target.name}.{stores.content_key(np.array(list(used)))[:16]}.data")
    contents = _serialize(_with_external_data(skeleton, used, data))
    with replacing(path) as file:
        file.write(contents)
    for old in target.parent.glob(f"{glob.escape(target.name)}.{'[0-9a-f]' * 16}.data"):
        if old != data and not _is_named_by_a_model(old):
            old.unlink(missing_ok=True)


def _is_named_by_a_model(data: Path) -> bool:
    """Whether a file beside it has it as external data, as a renamed or copied model does."""
    models = (x for x in data.parent.iterdir() if ".onnx" in x.name.lower() and x.suffix != ".data" and x.is_file())
    try:
        return any(map_file(model).find(os.fsencode(data.name)) >= 0 for model in models)
    except ModelError:
        return True


def _write_whole(file: BinaryIO, skeleton: onnx.ModelProto, payloads: Payloads) -> None:
    """The bytes that protobuf would give. It would hold every tensor three times over to make them."""
    proto = stores.copy_proto(skeleton)
    marker = os.urandom(16)
    for tensor in stores.tensors_in(proto):
        if key := stores.key_of(tensor):
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            tensor.raw_data = marker + key.encode()
    for part in splice(_serialize(proto), marker, lambda key: payloads[key.decode()]):
        file.write(part if isinstance(part, bytes) else stores.fetch_bytes(part).data)


def _with_external_data(skeleton: onnx.ModelProto, used: Payloads, data: Path) -> onnx.ModelProto:
    offsets = {}
    proto = stores.copy_proto(skeleton)
    with replacing(data) as file:
        for key, raw in used.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offsets[key] = file.tell()
            file.write(stores.fetch_bytes(raw).data)
    for tensor in stores.tensors_in(proto):
        if found := stores.key_of(tensor):
            del tensor.external_data[:]
            for entry, value in {"location": data.name, "offset": offsets[found], "length": used[found].size}.items():
                tensor.external_data.add(key=entry, value=str(value))
    return proto


def _size(skeleton: onnx.ModelProto, payloads: Payloads) -> int:
    keys = filter(None, map(stores.key_of, stores.tensors_in(skeleton)))
    return int(skeleton.ByteSize()) + sum(payloads[key].size for key in keys)


def _serialize(proto: onnx.ModelProto) -> bytes:
    try:
        return bytes(proto.SerializeToString())
    except (EncodeError, ValueError) as error:
        raise ModelError(f"the model cannot be written as ONNX: {error}") from error
