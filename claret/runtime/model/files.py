"""Telling model files apart, and writing any file so that a failure leaves the old one whole."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from claret.errors import InputError, ModelError
from claret.runtime.model.mapping import MappedFile

FilePath = str | os.PathLike[str]
Contents = bytes | MappedFile

FORMATS = ("onnx", "claret")
FOLDER_FORMAT = "transformers"

_BY_START = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to fetch the model",
    b"PK\x03\x04": "a zip archive, such as a PyTorch or Keras file; export it to ONNX first",
    b"\x80\x02": "a pickle, such as an older PyTorch file; export it to ONNX first",
    b"\x89HDF": "an HDF5 file, such as a Keras model; export it to ONNX first",
    b"GGUF": "a GGUF file, which is read only by its path",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"<!DOCTYPE": "a web page; the download went wrong",
    b"<!doctype": "a web page; the download went wrong",
}
_BY_FLATBUFFER_IDENTIFIER = {
    b"TFL3": "a TFLite file; convert it to ONNX first",
    b"ORTM": "in onnxruntime's own format; use the .onnx file that it was made from",
    b"MSL1": "in the format of MindSpore Lite 1.1 and older (MSL1); convert its source again with a newer one",
}
_MINDSPORE_ENCRYPTED = (0x7F3A5ED8, 0x7F3A5ED9, 0x7F3A5EDA)  # AES-GCM, AES-CBC and SM4


def map_file(path: FilePath) -> Contents:
    try:
        with open(path, "rb") as file:
            try:
                return MappedFile(file.fileno(), os.fspath(path))
            except (ValueError, OSError):  # it is empty, or a pipe
                return file.read()
    except OSError as error:
        raise ModelError(f"cannot read the model {os.fspath(path)}: {error.strerror}") from error


def refuse_other_formats(contents: Contents, name: str) -> None:
    head = bytes(contents[:32])
    if not head:
        raise ModelError(f"{name} is empty")
    found = next((text for start, text in _BY_START.items() if head.startswith(start)), None)
    found = found or _BY_FLATBUFFER_IDENTIFIER.get(head[4:8])
    if int.from_bytes(head[:4], "little") in _MINDSPORE_ENCRYPTED:
        found = "an encrypted MindSpore file; decrypt it with MindSpore first"
    if head[8:10] == b'{"':
        found = "a safetensors file, which has weights but no graph; pass it to `update_weights`"
    if found:
        raise ModelError(f"{name} is not a model that claret reads: it is {found}")


def format_for(path: FilePath | None, format: str | None, choices: tuple[str, ...] = FORMATS) -> str:
    if format is None:
        format = "onnx" if path is None else Path(path).suffix.lower().removeprefix(".")
        if format not in choices:
            endings = " or ".join(f".{choice}" for choice in choices if choice != FOLDER_FORMAT)
            other = f", or give the format {FOLDER_FORMAT!r}" if FOLDER_FORMAT in choices else ""
            raise InputError(f"cannot tell a format from the name {path}: end it in {endings}{other}")
    if str(format).lower() not in choices:
        raise InputError(f"format must be {' or '.join(map(repr, choices))}, but is {format!r}")
    return format.lower()


def check_writable(path: FilePath) -> None:
    """Fail before the work, not after it."""
    target = Path(path)
    if target.is_dir():
        raise InputError(f"cannot write {target}: it is a folder")
    if not target.parent.is_dir():
        raise InputError(f"cannot write {target}: the folder {target.parent} does not exist")
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"cannot write {target}: the folder {target.parent} is read-only")


def is_same_file(first: FilePath, second: FilePath) -> bool:
    """Whether two paths name one file, by any spelling or link, and also if it does not exist yet."""
    try:
        return os.path.samefile(first, second)
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)


def check_outputs(outputs: Iterable[FilePath | None], inputs: Iterable[FilePath | None] = ()) -> None:
    """Refuses a job's outputs if one would replace an input or another output. Folders and devices may be shared."""
    taken = [(path, "is read") for path in inputs if path]
    for output in filter(None, outputs):
        if not (os.path.isfile(output) or Path(output).suffix):
            continue
        for other, use in taken:
            if is_same_file(output, other):
                raise InputError(f"cannot write {os.fspath(output)}: it {use} by the same command; choose another name")
        taken.append((output, "is written twice"))


def make_folder(path: FilePath) -> None:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {os.fspath(path)}: {error.strerror}") from error


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A file that takes the path's place once it is complete. Whoever has the old one open or mapped keeps it."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".claret-{uuid.uuid4().hex}.part")
    try:
        if target.exists() and not (target.is_file() or target.is_dir()):  # such as /dev/null, which must stay
            with target.open("wb") as file:
                yield file
            return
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
        raise InputError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from error
