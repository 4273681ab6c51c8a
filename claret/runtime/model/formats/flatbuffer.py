"""Reads FlatBuffers, and writes them by a schema. flatc's code for one small schema would take 3,000 lines."""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
from flatbuffers import number_types

from claret.geometry import Array

# The schema's types of numbers: struct's letter for each, and the builder's name.
_NUMBERS = {
    "ubyte": ("B", number_types.Uint8Flags),
    "int": ("i", number_types.Int32Flags),
    "uint": ("I", number_types.Uint32Flags),
    "long": ("q", number_types.Int64Flags),
    "ulong": ("Q", number_types.Uint64Flags),
}
_TABLE = re.compile(r"table (\w+) \{(.*?)\}", re.DOTALL)
_FIELD = re.compile(r"(\w+): (\[?)(\w+)\]?(?: = (\S+))?;")


class Table:
    """A table, read by the numbers of its fields. Each read is checked against the end, as Python has no verifier."""

    def __init__(self, contents: bytes, position: int) -> None:
        self._contents = contents
        self._position = position
        self._fields = position - self._read("i", position)

    @staticmethod
    def root(contents: bytes) -> "Table":
        return Table(contents, struct.unpack_from("<I", contents)[0])

    def has(self, field: int) -> bool:
        return bool(self._place(field))

    def scalar(self, field: int, kind: str, default: Any = 0) -> Any:
        return self._read(kind, at) if (at := self._place(field)) else default

    def vector(self, field: int, kind: str) -> Array:
        if not (at := self._target(field)):
            return np.zeros(0, kind)
        return np.frombuffer(self._contents, f"<{kind}", self._read("I", at), at + 4)

    def ints(self, field: int) -> list[int]:
        return list(self.vector(field, "q").tolist())

    def text(self, field: int) -> str:
        return self.vector(field, "B").tobytes().decode(errors="replace")

    def table(self, field: int) -> "Table | None":
        return Table(self._contents, at) if (at := self._target(field)) else None

    def tables(self, field: int) -> list["Table"]:
        return [Table(self._contents, at) for at in self._targets(field)]

    def texts(self, field: int) -> list[str]:
        return [self._contents[at + 4 : at + 4 + self._read("I", at)].decode() for at in self._targets(field)]

    def _place(self, field: int) -> int:
        slot = 4 + 2 * field
        offset = self._read("H", self._fields + slot) if slot < self._read("H", self._fields) else 0
        return offset and self._position + offset

    def _target(self, field: int) -> int:
        return (at := self._place(field)) and at + int(self._read("I", at))

    def _targets(self, field: int) -> list[int]:
        first = self._target(field) + 4
        return [first + 4 * at + step for at, step in enumerate(self.vector(field, "I").tolist())]

    def _read(self, kind: str, at: int) -> Any:
        if at < 0:
            raise ValueError("an offset leads out of the file")
        return struct.unpack_from(f"<{kind}", self._contents, at)[0]


@dataclass(frozen=True)
class Field:
    number: int
    kind: str  # its type, or that of its elements
    is_vector: bool
    default: int | None  # of a number


class Schema:
    """The tables of an .fbs file, whose fields are integers, strings, tables, and vectors of those."""

    def __init__(self, source: str) -> None:
        self.tables: dict[str, dict[str, Field]] = {}
        for table, body in _TABLE.findall(re.sub("//.*", "", source)):
            self.tables[table] = {
                name: Field(number, kind, bool(bracket), None if default == "null" else int(default or 0))
                for number, (name, bracket, kind, default) in enumerate(_FIELD.findall(body))
            }

    def read(self, kind: str, contents: bytes) -> "Record":
        return Record(self, kind, Table.root(contents))

    def write(self, kind: str, values: Mapping[str, Any], identifier: bytes) -> bytes:
        """`values` has a dict for each table. A field that it lacks, or has as None, is absent."""
        builder = flatbuffers.Builder()
        builder.Finish(self._write_object(builder, kind, values), file_identifier=identifier)
        return bytes(builder.Output())

    def _write_object(self, builder: Any, kind: str, values: Any) -> Any:
        if kind == "string":
            return builder.CreateString(values)
        fields = self.tables[kind]
        offsets = {}
        numbers = {}
        for name, value in values.items():
            field = fields[name]
            if value is None:
                continue
            if field.is_vector:
                offsets[field] = self._write_vector(builder, field.kind, value)
            elif field.kind in _NUMBERS:
                numbers[field] = value
            else:
                offsets[field] = self._write_object(builder, field.kind, value)
        builder.StartObject(len(fields))
        for field, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(field.number, offset, 0)
        for field, value in numbers.items():
            builder.PrependSlot(_NUMBERS[field.kind][1], field.number, value, field.default)
        return builder.EndObject()

    def _write_vector(self, builder: Any, kind: str, values: Any) -> Any:
        if kind == "ubyte":
            return builder.CreateByteVector(values)
        if kind in _NUMBERS:
            return builder.CreateNumpyVector(np.fromiter(values, _NUMBERS[kind][0]))
        offsets = [self._write_object(builder, kind, value) for value in values]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()


class Record:
    """A table with its fields as attributes. An absent vector is empty, and an absent string or table is None."""

    def __init__(self, schema: Schema, kind: str, table: Table) -> None:
        self._schema = schema
        self._fields = schema.tables[kind]
        self._table = table

    def has(self, name: str) -> bool:
        return self._table.has(self._fields[name].number)

    def __getattr__(self, name: str) -> Any:
        field = self._fields[name]
        if field.is_vector:
            return self._read_vector(field)
        if field.kind in _NUMBERS:
            return self._table.scalar(field.number, _NUMBERS[field.kind][0], field.default)
        if field.kind == "string":
            return self._table.text(field.number) if self.has(name) else None
        table = self._table.table(field.number)
        return table and Record(self._schema, field.kind, table)

    def _read_vector(self, field: Field) -> Any:
        if field.kind in _NUMBERS:
            values = self._table.vector(field.number, _NUMBERS[field.kind][0])
            return values.tobytes() if field.kind == "ubyte" else values.tolist()
        if field.kind == "string":
            return self._table.texts(field.number)
        return [Record(self._schema, field.kind, table) for table in self._table.tables(field.number)]
