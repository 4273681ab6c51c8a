"""How each element type is stored and computed in OpenCL C."""

import numpy as np

from claret.geometry import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32, Combine, DType, identity_of
from claret.storage import StorageType

STORED_AS: dict[DType, str] = {
    np.dtype(name): stored
    for name, stored in {
        "bool": "uchar",
        "int8": "char",
        "uint8": "uchar",
        "int16": "short",
        "uint16": "ushort",
        "int32": "int",
        "uint32": "uint",
        "int64": "long",
        "uint64": "ulong",
        "float16": "half",
        "float32": "float",
    }.items()
} | {BFLOAT16: "bf16"}

ELEMENT_TYPES = frozenset(STORED_AS)

# Vector `?:` needs its condition and values to have one lane size, so only these are computed as vectors.
VECTOR_TYPES = frozenset({FLOAT32, INT32, BOOL})

LOADED_AS_FLOAT = frozenset({FLOAT16, BFLOAT16, np.dtype(np.int8), np.dtype(np.uint8)})  # narrow weights

HALF_OVERFLOW = 65520.0  # the least value that float16 rounds to infinity

_COMPUTED_AS = {**STORED_AS, BOOL: "int", FLOAT16: "float", BFLOAT16: "float"}

COMBINE_MACROS: dict[Combine, str] = {"sum": "PLUS", "product": "TIMES", "max": "LARGER", "min": "SMALLER"}


def c_type(dtype: DType, width: int = 1) -> str:
    """The type of a value in registers."""
    return _COMPUTED_AS[dtype] + (str(width) if width > 1 else "")


def c_ggml_type(row: StorageType) -> str:
    """A `ggml_type` of ggml.cl."""
    fields = (f"{{{field.offset}, {field.bits}, {field.run}}}" for field in (row.low, row.high))
    offset_at = -1 if row.offset_at is None else row.offset_at
    members = (row.block_size, row.block_bytes, *fields, row.zero, row.scale_at, offset_at, row.sub_size)
    return f"((ggml_type){{{', '.join(map(str, members))}, GGML_{row.sub_scales}}})"


def c_literal(value: int, dtype: DType) -> str:
    """An integer of any width, written so that C's most negative one parses."""
    if dtype.kind == "u":
        return f"{value}UL" if dtype.itemsize == 8 else f"{value}U"
    return f"({value + 1}{'L' if dtype.itemsize == 8 else ''} - 1)"


def c_identity(combine: Combine, dtype: DType) -> str:
    value = identity_of(combine, dtype)
    if value in (0, 1):
        return str(value)
    return {np.inf: "INFINITY", -np.inf: "-INFINITY"}.get(value) or c_literal(int(value), dtype)
