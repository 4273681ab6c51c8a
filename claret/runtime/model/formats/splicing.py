"""Replaces values inside a serialized protobuf message, so that large ones never have to enter the message."""

import itertools
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type


class Sized(Protocol):
    @property
    def size(self) -> int: ...


_Value = TypeVar("_Value", bound=Sized)


def splice(message: bytes, marker: bytes, value_for: Callable[[bytes], _Value]) -> list[bytes | _Value]:
    """The message in parts. A field that starts with `marker` becomes the value for the rest of that field."""
    if message.startswith(marker):
        return [value_for(message.removeprefix(marker))]
    parts = list[bytes | _Value]()
    done = 0
    at = 0
    while (wanted := message.find(marker, at)) >= 0:
        while at <= wanted:  # to the end of the field that holds it
            tag, length_at = _read_varint(message, at)
            if (wire_type := tag & 7) in _FIXED_SIZES:
                at = length_at + _FIXED_SIZES[wire_type]
            else:
                number, start = _read_varint(message, length_at)
                at = start if wire_type == _VARINT else start + number
        assert wire_type == _LENGTH_DELIMITED
        inner = splice(message[start:at], marker, value_for)
        parts += [message[done:length_at] + _varint(size_of(inner)), *inner]
        done = at
    return [*parts, message[done:]]


def size_of(parts: Sequence[bytes | Sized]) -> int:
    return sum(len(part) if isinstance(part, bytes) else part.size for part in parts)


def _read_varint(message: bytes, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    end = 1 + next(index for index in itertools.count(at) if message[index] < 128)
    return sum((byte & 127) << 7 * place for place, byte in enumerate(message[at:end])), end


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
