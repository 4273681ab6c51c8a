"""A GGUF file as typed metadata and named tensors, whatever they mean.

The `gguf` package writes them. Its reader makes two arrays for each token of a vocabulary, which takes seconds, and
trusts the header's counts, so the header is read here.
"""

import math
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from claret.errors import ModelError
from claret.geometry import Array, Shape
from claret.runtime.model import files
from claret.runtime.model.files import Contents, FilePath
from claret.runtime.model.mapping import release_pages
from claret.runtime.model.payloads import raw_of
from claret.storage import STORAGE_TYPES, Quantized, StorageType

MAGIC = b"GGUF"

# By their numbers in a file.
_NUMBERS = {0: "u1", 1: "i1", 2: "u2", 3: "i2", 4: "u4", 5: "i4", 6: "f4", 7: "?", 10: "u8", 11: "i8", 12: "f8"}
_STRING, _ARRAY = 8, 9
_TENSOR_TYPES = {
    0: "float32", 1: "float16", 30: "bfloat16", 8: "Q8_0", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 10: "Q2_K",
    11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K",
}  # fmt: skip
_LENGTH = struct.Struct("<Q")
_MOST_AXES = 4
_SHARD_NAME = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)

Stored = Array | Quantized


@dataclass(frozen=True)
class Strings:
    """An array of strings as the file holds it. Most readers of a model need none of its tokens."""

    raw: bytes
    count: int

    @classmethod
    def of(cls, texts: Sequence[str]) -> Self:
        return cls(b"".join(_LENGTH.pack(len(item)) + item for item in map(str.encode, texts)), len(texts))

    def split(self) -> list[bytes]:
        raw = self.raw
        items = []
        end = 0
        for _ in range(self.count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(raw, end)[0]
            items.append(raw[start:end])
        return items

    def decode(self) -> list[str]:
        return [item.decode(errors="backslashreplace") for item in self.split()]


@dataclass(frozen=True)
class GgufFile:
    """A file, with its other shards.

    Attributes:
        metadata: Each value is a str, a `Strings`, or a scalar or an array of numpy, in the type that the file gives.
        tensors: Views of the mapped files. Their axes are in numpy's order, which is the reverse of ggml's.
    """

    path: Path
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Stored]
    shards: list[Path]

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        """An entry as an int, a float, a bool or a str, or as a list."""
        if key not in self.metadata:
            return default
        value = to_python(self.metadata[key])
        if type(value) is not kind and (type(value), kind) != (int, float):
            raise ModelError(f"{self.path} sets {key} to {value!r:.80}, but claret needs one {kind.__name__} there")
        return value

    def require(self, key: str, kind: type) -> Any:
        if key not in self.metadata:
            raise ModelError(f"{self.path} lacks the metadata {key}")
        return self.get(key, kind)


class Entry(NamedTuple):
    """A tensor to write. It is made when its turn comes."""

    shape: Shape
    storage: StorageType
    fetch: Callable[[], Stored]


def to_python(value: Any) -> Any:
    """A float32 gets the shortest decimal that means it: 1e-05, and not 9.999999747378752e-06."""
    if isinstance(value, Strings):
        return value.decode()
    if isinstance(value, np.float32):
        return float(str(value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def is_gguf(path: FilePath) -> bool:
    """By its contents, since Ollama's files have no suffix."""
    if not Path(path).is_file():
        return False
    try:
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def has_gguf_suffix(path: FilePath | None) -> bool:
    return path is not None and Path(path).suffix.lower() == ".gguf"


def shards_of(path: Path) -> list[Path]:
    """All files of a model, given any of them, as llama-gguf-split names them."""
    if not (match := _SHARD_NAME.fullmatch(path.name)):
        return [path]
    numbers = range(1, int(match["count"]) + 1)
    return [path.with_name(f"{match['stem']}-{n:05}-of-{match['count']}{match['suffix']}") for n in numbers] or [path]


def read(path: Path) -> GgufFile:
    given = _read_shard(path)
    count = given.get("split.count", int, 1)
    if count <= 1:
        return given
    if len(shards := shards_of(path)) != count:
        raise ModelError(f"{path} is one of {count} shards, so its name must end like -00001-of-{count:05}.gguf")
    if missing := [shard for shard in shards if not shard.is_file()]:
        raise ModelError(f"{path} needs the shard {missing[0].name}, which is missing")
    parts = [given if shard == path else _read_shard(shard) for shard in shards]
    tensors = {name: x for part in parts for name, x in part.tensors.items()}
    if len(tensors) != (listed := given.get("split.tensors.count", int, len(tensors))):
        raise ModelError(f"the shards of {path} do not belong together: they have {len(tensors)} of {listed} tensors")
    return GgufFile(path, parts[0].metadata, tensors, shards)


def write(path: FilePath, metadata: Mapping[str, Any], tensors: Mapping[str, Entry]) -> None:
    """`metadata` is as `GgufFile` has it. Empty arrays are left out."""
    import gguf

    writer = gguf.GGUFWriter(None, metadata["general.architecture"])
    numbers = {np.dtype(code): gguf.GGUFValueType(number) for number, code in _NUMBERS.items()}
    for key, value in metadata.items():
        if key in ("general.architecture", "general.alignment") or key.startswith("split."):
            continue
        if isinstance(value, np.generic):
            writer.add_key_value(key, value.item(), numbers[value.dtype])
        elif isinstance(value, str):
            writer.add_key_value(key, value, gguf.GGUFValueType.STRING)
        elif items := value.split() if isinstance(value, Strings) else to_python(value):
            kind = numbers[value.dtype] if isinstance(value, np.ndarray) else gguf.GGUFValueType.STRING
            writer.add_key_value(key, items, gguf.GGUFValueType.ARRAY, kind)
    for name, (shape, storage, _) in tensors.items():
        size = math.prod(shape) // storage.block_size * storage.block_bytes
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, gguf.GGMLQuantizationType[storage.gguf_name])
    with files.replacing(path) as file:
        writer.fout = [file]  # type: ignore[list-item]
        writer.state = gguf.WriterState.EMPTY
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for entry in tensors.values():
            raw = raw_of(entry.fetch())
            writer.write_padding(file, file.tell())
            file.write(np.ascontiguousarray(raw).view(np.uint8).data)  # `tofile` would hide why a write has failed
            release_pages(raw)
        writer.write_padding(file, file.tell())


class _Cursor:
    """Reads a header from its start. No count is believed unless the file has room for that much."""

    def __init__(self, contents: Contents, path: Path) -> None:
        self.position = 0
        self.subject = "its header"
        self._contents = contents
        self._path = path

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self._path} is damaged or cut short: {self.subject} {problem}")

    def check_room(self, size: int) -> None:
        if size > (left := len(self._contents) - self.position):
            raise self.error(f"claims at least {size:,} more bytes, but the file has {left:,}")

    def take(self, size: int) -> bytes:
        self.check_room(size)
        self.position += size
        return self._contents[self.position - size : self.position]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def string(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def value(self) -> Any:
        kind = self.integer(4)
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self._numbers(kind, 1)[0]
        kind = self.integer(4)
        count = self.integer(8)
        return self._strings(count) if kind == _STRING else self._numbers(kind, count)

    def _numbers(self, kind: int, count: int) -> Array:
        if kind not in _NUMBERS:
            raise self.error(f"has the unknown type {kind}")
        dtype = np.dtype(_NUMBERS[kind])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def _strings(self, count: int) -> Strings:
        self.check_room(count * _LENGTH.size)
        contents = self._contents
        unpack = _LENGTH.unpack_from
        end = self.position
        try:
            for _ in range(count):
                end += 8 + unpack(contents, end)[0]
        except (struct.error, OverflowError):
            raise self.error("runs past the end of the file") from None
        return Strings(self.take(end - self.position), count)


def _read_shard(path: Path) -> GgufFile:
    contents = files.map_file(path)
    cursor = _Cursor(contents, path)
    if cursor.take(len(MAGIC)) != MAGIC:
        raise ModelError(f"{path} is not a GGUF file")
    if (version := cursor.integer(4)) not in (2, 3):
        what = "is big-endian" if version and not version & 0xFFFF else f"has the version {version}"
        raise ModelError(f"{path} {what}; claret reads little-endian GGUF files of the versions 2 and 3")
    tensor_count = cursor.integer(8)
    entry_count = cursor.integer(8)
    cursor.check_room(24 * tensor_count + 13 * entry_count)

    def read_name(kind: str, taken: Mapping[str, Any]) -> str:
        cursor.subject = f"the name of {kind} number {len(taken) + 1:,}"
        name = cursor.string()
        cursor.subject = f"the {kind} {name!r:.80}"
        if name in taken:
            raise cursor.error("is there twice")
        return name

    metadata: dict[str, Any] = {}
    for _ in range(entry_count):
        key = read_name("metadata", metadata)
        metadata[key] = cursor.value()
    places: dict[str, tuple[Shape, StorageType, int]] = {}
    for _ in range(tensor_count):
        name = read_name("tensor", places)
        if not 0 < (axes := cursor.integer(4)) <= _MOST_AXES:
            raise cursor.error(f"has {axes:,} axes")
        shape = tuple(reversed([cursor.integer(8) for _ in range(axes)]))
        places[name] = shape, _storage_of(cursor.integer(4), name, path), cursor.integer(8)

    tensors: dict[str, Stored] = {}
    file = GgufFile(path, metadata, tensors, [path])
    alignment = file.get("general.alignment", int, 32)
    if alignment < 1 or alignment.bit_count() != 1:
        raise ModelError(f"{path} is damaged: its general.alignment is {alignment}, which is no power of two")
    first = cursor.position + -cursor.position % alignment
    for name, (shape, storage, offset) in sorted(places.items(), key=lambda item: item[1][2]):
        cursor.subject = f"the tensor {name!r:.80} of shape {list(shape)}"
        if not all(shape) or shape[-1] % storage.block_size:
            raise cursor.error(f"has no whole blocks of {storage.gguf_name}")
        if offset % alignment or first + offset < cursor.position:
            raise cursor.error("overlaps another, or is not aligned")
        size = math.prod(shape) // storage.block_size * storage.block_bytes
        cursor.check_room(first + offset + size - cursor.position)
        cursor.position = first + offset + size
        raw = np.frombuffer(contents, np.uint8, size, first + offset).reshape(*shape[:-1], -1)
        if storage.is_quantized and raw.ndim != 2:  # only mixtures of experts have such tensors
            raw = raw.reshape(-1, raw.shape[-1])
        tensors[name] = Quantized(storage, raw) if storage.is_quantized else raw.view(storage.dtype)
    return file


def _storage_of(number: int, name: str, path: Path) -> StorageType:
    if number in _TENSOR_TYPES:
        return STORAGE_TYPES[_TENSOR_TYPES[number]]
    import gguf

    kind = next((x.name for x in gguf.GGMLQuantizationType if x == number), f"the unknown type {number}")
    known = ", ".join(STORAGE_TYPES[x].gguf_name for x in _TENSOR_TYPES.values())
    raise ModelError(f"{path} holds {name!r:.80} as {kind}, which claret does not read; take a file of {known}")
