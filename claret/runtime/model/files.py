"""Reading and writing model files."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError, EncodeError
from onnx import external_data_helper

from claret.errors import InputError, ModelError

FilePath = str | os.PathLike[str]

_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to fetch the model",
    b"PK\x03\x04": "a zip archive, such as a PyTorch or Keras file; export it to ONNX first",
}


def read_model(path: FilePath) -> onnx.ModelProto:
    try:
        contents = Path(path).read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read the model {os.fspath(path)}: {error.strerror}") from error
    proto = parse_model(contents, os.fspath(path))
    try:
        external_data_helper.load_external_data_for_model(proto, str(Path(path).parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(f"cannot read the external data of {os.fspath(path)}: {error}") from error
    return proto


def parse_model(contents: bytes, name: str) -> onnx.ModelProto:
    if not contents:
        raise ModelError(f"{name} is empty")
    for signature, description in _OTHER_FORMATS.items():
        if contents.startswith(signature):
            raise ModelError(f"{name} is not an ONNX model: it is {description}")
    try:
        return onnx.load_model_from_string(contents)
    except DecodeError as error:
        raise ModelError(f"{name} is not an ONNX model, or is cut short: {error}") from error


def serialize(proto: onnx.ModelProto) -> bytes:
    try:
        return bytes(proto.SerializeToString())
    except (EncodeError, ValueError) as error:
        raise ModelError(f"the model cannot be written as one ONNX file, which ends at 2 GiB: {error}") from error


def check_format(path: FilePath | None, format: str | None) -> None:
    if format is None and path is not None and Path(path).suffix.lower() != ".onnx":
        raise InputError(f"cannot tell a format from the name {os.fspath(path)}: end it in .onnx")
    if format not in (None, "onnx"):
        raise InputError(f"format must be 'onnx', but is {format!r}")


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A file that takes the path's place once it is complete, so that a failure leaves the old one whole."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".claret-{uuid.uuid4().hex}.part")
    try:
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.is_file():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)}: {error.strerror}") from error
